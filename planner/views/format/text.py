"""Numbers and tables for a terminal of 80 columns."""

import re
from collections.abc import Iterable

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

# What a terminal would obey and not show: control characters but for tab and newline, and changes of direction.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Control characters as their escapes."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class _Console(Console):
    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        """Control characters were given no width, so leaving them out keeps the columns in line."""
        for part in super().render(renderable, options):
            yield part if part.control else Segment(CONTROLS.sub("", part.text), part.style)


def console(stderr: bool = False) -> Console:
    """Users' text stays text: nothing is read as markup, or reaches the terminal as a command."""
    return _Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def figure(value: float) -> str:
    """Three significant digits, or all of the whole part: 0.303, 27.8, 2,356."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def seconds(value: float) -> str:
    return f"{figure(value * 1000)} ms" if 0 < value < 0.1 else f"{figure(value)} s"


def scaled(value: float, units: Iterable[str]) -> str:
    """The value in the first of `units`, each a thousand times the last, that keeps it under a thousand."""
    *smaller, largest = units
    for unit in smaller:
        if value < 999.5:
            return figure(value) + unit
        value /= 1000
    return figure(value) + largest


def count(value: float) -> str:
    return f"{value:.0f}" if value < 1000 else scaled(value, ("", "K", "M", "B", "T"))


def data(size: float) -> str:
    return scaled(size, (" B", " kB", " MB", " GB", " TB"))


def flops(value: float) -> str:
    return scaled(value / 1e6, (" MFLOP", " GFLOP", " TFLOP", " PFLOP", " EFLOP"))


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def bar(share: float, width: int = 10) -> Text:
    return Text("█" * round(share * width) or ("▏" if share > 0 else ""), style="cyan")


def labelled(rows: Iterable[tuple[str, str | Text]]) -> Table:
    """Bold labels, each beside text that wraps."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def small_print(notes: Iterable[tuple[str, str]]) -> Table:
    return labelled((label, Text(text, style="yellow" * (label == "Warning"))) for label, text in notes)


def columns(*headers: str) -> Table:
    """A table without rules. A header that starts with ">" marks a column of numbers."""
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for header in headers:
        table.add_column(
            header.removeprefix(">"), justify="right" if header.startswith(">") else "left", overflow="fold"
        )
    return table
