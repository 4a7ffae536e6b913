"""The screen of `planner diagnose`: the verdict, the runs, the evidence, the causes and the advice."""

from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from planner.studies.diagnosis.result import Diagnosis
from planner.views.format import diagnosis as words
from planner.views.format.text import bold, columns, small_print


def diagnosis_screen(found: Diagnosis) -> RenderableType:
    blocks: list[RenderableType] = [small_print([("Verdict", words.verdict(found))])]
    if found.runs:
        blocks.append(_table(words.RUN_HEADERS, map(words.run_cells, found.runs)))
    if found.links:
        blocks.append(small_print(map(words.link_row, found.links)))
    for gap in found.traces:
        table = _table(words.trace_headers(gap), words.trace_cells(gap))
        blocks.append(Group(bold(words.trace_title(gap)), table, Text(words.unclassed_text(gap))))
    if warning := words.separation(found):
        blocks.append(Text(warning, style="yellow"))
    for number, cause in enumerate(found.causes, 1):
        title = bold(words.cause_title(number, cause))
        blocks.append(Group(title, Padding(small_print(words.cause_rows(found, cause)), (0, 0, 0, 3), expand=False)))
    if found.advice:
        lines = [Text(words.advice_text(advice)) for advice in found.advice]
        blocks.append(Group(bold(words.advice_heading(found)), *lines))
    if found.notes:
        blocks.append(small_print(("Note", note) for note in found.notes))
    return Group(blocks[0], *(Group("", block) for block in blocks[1:]))


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = columns(*headers)
    for column in table.columns[1:]:
        column.no_wrap = True
    for row in rows:
        table.add_row(*row)
    return table
