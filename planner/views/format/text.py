"""Numbers as text, and tables for a terminal of 80 columns."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

# What a terminal would obey and not show: control characters but for tab and newline, and changes of direction.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

LabelledRow = tuple[str, str | Text]
"""A label and its text, as `labelled` shows them."""
Rows = list[LabelledRow]
PlainRows = list[tuple[str, str]]
"""Rows without styles, which a page can show too."""

BLANK_ROW = ("", "")


# The console


def visible(text: str) -> str:
    """The text with its control characters written as escapes."""
    return CONTROLS.sub(lambda match: ascii(match[0]).strip("'"), text)


class _SafeConsole(Console):
    """A console that drops control characters from text. Rich gives them no width, so columns stay in line."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            if segment.control:
                yield segment
            else:
                yield Segment(CONTROLS.sub("", segment.text), segment.style)


def console(stderr: bool = False) -> Console:
    """A console on which a user's text stays text: it is not read as markup, and cannot command the terminal."""
    return _SafeConsole(markup=False, highlight=False, emoji=False, stderr=stderr)


# Numbers


def figure(value: float) -> str:
    """Three significant digits, or all of the whole part: 0.303, 27.8, 2,356."""
    if abs(value) >= 99.95 or value == 0:
        return f"{value:,.0f}"
    return f"{value:#.3g}"


def seconds(value: float) -> str:
    if 0 < value < 0.1:
        return f"{figure(value * 1000)} ms"
    return f"{figure(value)} s"


def scaled(value: float, units: Iterable[str]) -> str:
    """The value in the first of `units`, each a thousand times the last, that keeps it under a thousand."""
    *smaller, largest = units
    for unit in smaller:
        if value < 999.5:
            return figure(value) + unit
        value /= 1000
    return figure(value) + largest


def count(value: float) -> str:
    """Such as 950, 32.0K or 1.03T."""
    if value < 1000:
        return f"{value:.0f}"
    return scaled(value, ("", "K", "M", "B", "T"))


def data(size: float) -> str:
    """A number of bytes, in decimal units."""
    return scaled(size, (" B", " kB", " MB", " GB", " TB"))


def flops(value: float) -> str:
    return scaled(value / 1e6, (" MFLOP", " GFLOP", " TFLOP", " PFLOP", " EFLOP"))


def plural(number: int, noun: str) -> str:
    """Such as "1 GPU" or "1,024 microbatches"."""
    if number == 1:
        return f"{number:,} {noun}"
    if noun.endswith("ch"):
        return f"{number:,} {noun}es"
    return f"{number:,} {noun}s"


def shell_lines(words: Sequence[str], width: int) -> str:
    """A command that can be pasted into a shell, on lines of at most `width`. Its words are already quoted."""
    lines = [words[0]]
    for word in words[1:]:
        if len(f"{lines[-1]} {word} \\") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(f"    {word}")
    return " \\\n".join(lines)


# Styled text and tables


def bold(text: str) -> Text:
    return Text(text, style="bold")


def fit_verdict(fits: bool) -> tuple[str, str]:
    """The words and their style, as a part for `Text.assemble`."""
    if fits:
        return "fits", "bold green"
    return "does not fit", "bold red"


def bar(share: float, width: int = 10) -> Text:
    """A bar that is `share` of `width` long. Any share above zero shows at least a sliver."""
    blocks = "█" * round(share * width)
    if not blocks and share > 0:
        blocks = "▏"
    return Text(blocks, style="cyan")


def warning_row(warning: str) -> LabelledRow:
    return "Warning", Text(warning, style="yellow")


def labelled(rows: Iterable[LabelledRow]) -> Table:
    """Bold labels, each beside text that wraps."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def small_print(notes: Iterable[tuple[str, str]]) -> Table:
    """Labelled notes, with the warnings among them in colour."""
    rows: Rows = []
    for label, text in notes:
        if label == "Warning":
            rows.append(warning_row(text))
        else:
            rows.append((label, Text(text)))
    return labelled(rows)


def columns(*headers: str) -> Table:
    """An empty table without rules. A header that starts with ">" marks a column of numbers, aligned right."""
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for header in headers:
        if header.startswith(">"):
            table.add_column(header.removeprefix(">"), justify="right", overflow="fold")
        else:
            table.add_column(header, justify="left", overflow="fold")
    return table


def side_by_side(
    left_headers: Sequence[str],
    left_rows: Iterable[Sequence[str | Text]],
    right_headers: Sequence[str],
    right_rows: Iterable[Sequence[str | Text]],
) -> Table:
    """Two tables as one. Either may have more rows than the other."""
    table = columns(*left_headers, *right_headers)
    blank_left = [""] * len(left_headers)
    for left, right in zip_longest(left_rows, right_rows):
        table.add_row(*(left or blank_left), *(right or ()))
    return table
