"""The pieces that a page is made of. The templates in `planner.views.report` turn them into HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.views.figures.plots import Spec

MISSING = "–"  # in place of a value that there is none of


class Card(NamedTuple):
    """One headline number."""

    id: str
    label: str
    value: str
    note: str
    tone: str = ""  # whether the value is "good", "bad" or neither
    change: str = ""  # from a baseline
    trend: str = ""  # whether that change is "good", "bad" or neither


class DataTable(NamedTuple):
    """A table of text."""

    headers: Sequence[str]  # one that starts with ">" marks a column of numbers
    rows: Sequence[Sequence[str]]
    links: Sequence[str] = ()  # a dashboard address for each row, or none at all


@dataclass(frozen=True)
class Panel:
    """A titled box that holds any of a figure, a table, notes and a code listing."""

    id: str
    title: str
    caption: str = ""
    figure: Spec | None = None
    table: DataTable | None = None
    code: str = ""
    folded: bool = False  # the code is hidden until it is clicked
    download: str = ""  # the address of a file to offer
    legend: Mapping[str, str] = field(default_factory=dict)  # a colour for each label
    notes: Sequence[tuple[str, str]] = ()  # small print, as a label and its text
    wide: bool = True  # it takes the page's whole width, and not half


def labelled_notes(label: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    return [(label, text) for text in texts]
