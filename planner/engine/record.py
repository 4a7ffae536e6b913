"""What a rank did and when, for a trace."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAIN = "compute"
"""The name of the compute stream."""


class Span(NamedTuple):
    """One task, or one wait, on one stream."""

    stream: str
    name: str
    account: str
    start_s: float
    seconds: float
    where: str = ""  # its place in the program, for people


@dataclass
class Record:
    """A rank's spans, and its bytes by category after each allocation."""

    spans: list[Span] = field(default_factory=list)
    memory: list[tuple[float, dict[str, float]]] = field(default_factory=list)
