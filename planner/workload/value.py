"""A dataclass for the small values of which a search makes millions."""

from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

Class = TypeVar("Class")


@dataclass_transform(frozen_default=True)
def value(cls: type[Class]) -> type[Class]:
    """Hashable, and frozen for the type checker alone: frozen at run time, it is several times slower to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)
