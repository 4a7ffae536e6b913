"""What a rank did and when, for a trace."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAIN = "compute"


class Span(NamedTuple):
    stream: str
    name: str
    account: str
    start_s: float
    seconds: float


@dataclass
class Record:
    """What a rank did, for a trace."""

    spans: list[Span] = field(default_factory=list)
    memory: list[tuple[float, dict[str, float]]] = field(default_factory=list)
