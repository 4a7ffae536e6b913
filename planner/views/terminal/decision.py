"""The screen of a decision: the verdict, a table for each part, and the caveats."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from planner.studies.decision.result import Decision
from planner.views.format import memo, memo_tables
from planner.views.format.memo_tables import Grid
from planner.views.format.text import bold, columns, labelled, plural


def decision_screen(decision: Decision) -> RenderableType:
    return Group(*_parts(decision))


def _parts(decision: Decision) -> Iterator[RenderableType]:
    if decision.description:
        yield bold(decision.description)
    yield from (Text(memo.programme_text(decision)), "", bold(memo.verdict(decision)), "")
    summary = memo_tables.summary(decision)
    yield _table(summary.only("Candidate", "To train", "80% interval", "Days", "To serve 1M tokens", "Margin"))
    yield from (_remarks(summary.only("Candidate", "Caveats")), "")
    yield from (labelled(memo.key_points(decision)), "")

    for title, grid in memo_tables.phases(decision).items():
        yield from (bold(title), _table(grid.only("Candidate", "Days", "Cost", "Cost interval", "Runs on")))
        yield from (_remarks(grid.only("Candidate", "Layout")), "")
    serving = memo_tables.serving(decision)
    if serving.rows:
        yield from (bold("serving, a million tokens"), Text(memo.requests_text(decision)))
        yield _table(serving.only("Candidate", "Input", "Output", "Both", "Margin", "Margin interval"))
        if floors := [header.removeprefix(">") for header in serving.headers if header.startswith(">Both, at")]:
            yield _table(serving.only("Candidate", *floors))
        yield from (_remarks(serving.only("Candidate", "Deployment")), "")

    if (caveats := memo_tables.grave_caveats(decision)).rows:
        yield from (_table(caveats), "")
    rows = []
    if others := len(memo_tables.lesser_caveats(decision).rows):
        rows.append(("Further", f"--report and --json have {plural(others, 'more caveat')}."))
    yield labelled([*rows, *memo.method_rows(decision)])


def _table(grid: Grid) -> Table:
    table = columns(*grid.headers)
    for row in grid.rows:
        table.add_row(*row)
    return table


def _remarks(grid: Grid) -> RenderableType:
    return Padding(labelled((name, Text(text, style="dim")) for name, text in grid.rows if text), (0, 0, 0, 2))
