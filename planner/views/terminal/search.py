"""The screen of `planner search`: the layouts, the small print, and last of all what to launch."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.search.result import SearchResult
from planner.views.format import search as words
from planner.views.format.phrases import gpus_and_system
from planner.views.format.search import Labels
from planner.views.format.settings import degrees_text, layout_phrases, value_text
from planner.views.format.text import PlainRows, bold, figure, labelled, shell_lines, small_print

HEADERS = ("Step s", "Against 1", "Chance", "GiB")
NO_TARGET_MARK = "*"
COMMAND_INDENT = " " * len("Recommended  ")


def heading(scenario: Scenario, cluster: str) -> Text:
    training = scenario.training
    batch = f"{training.global_batch:,} × {training.seq_len:,} tokens, {training.precision}"
    return bold(f"{scenario.model.name} on {cluster}: {batch}")


def note_rows(notes: Iterable[str], winner: Result | None) -> PlainRows:
    warnings = winner.warnings if winner else ()
    return [("Note", note) for note in notes] + [("Warning", warning) for warning in warnings]


def search_screen(found: SearchResult, command: Sequence[str], width: int) -> RenderableType:
    """`command` has the words of the command that gave this answer, without its files."""
    top = heading(found.scenario, gpus_and_system(found.scenario))
    searched = ("Searched", words.effort_text(found))
    if not found.best:
        fixes = [("Fix", fix) for fix in found.fixes]
        notes = small_print([*fixes, *words.change_rows(found), searched, *note_rows(found.notes, winner=None)])
        return Group(
            top, Text(f"{words.nothing_fits(found)}.", style="bold red"), *_closest_table(found.closest), "", notes
        )

    labels = Labels(found)
    header = _Row("", "Layout", HEADERS)
    layouts = [header, *_best_rows(found, labels), *_target_rows(found, labels), *_smaller_rows(found, labels)]
    trials = list(_trial_rows(found, labels)) if words.has_a_choice(found) else []
    columns = _Columns([*layouts, *trials])
    commands = [_command_text(launch, width) for launch in words.launch_commands(found, command)]
    return Group(
        top,
        Text(words.headline(found), style="bold green" if found.proven else "bold yellow"),
        "",
        *columns.lines(layouts),
        "",
        small_print([("Key", _key(found)), searched, *note_rows(found.notes, found.best[0])]),
        "",
        labelled(words.conclusion_rows(found, labels)),
        *commands,
        *columns.lines(trials),
    )


def _command_text(command: Sequence[str], width: int) -> Text:
    """It is not a table's cell, whose padding would follow a line's backslash."""
    return Text(textwrap.indent(shell_lines(command, width - len(COMMAND_INDENT)), COMMAND_INDENT), style="cyan")


class _Row(NamedTuple):
    """A line with a cell under each header, and then lines that run across the columns."""

    label: str
    title: str
    cells: Sequence[str]
    details: Sequence[Text] = ()


def _section(title: str) -> Text:
    return bold(f"\n{title}")


def _best_rows(found: SearchResult, labels: Labels) -> Iterator[_Row]:
    for result, chance in zip(found.best, words.chances(found), strict=True):
        yield _layout_row(found, result, labels, chance)


def _target_rows(found: SearchResult, labels: Labels) -> Iterator[_Row | Text]:
    """One of the best layouts is not described again."""
    if targets := words.targets_by_speed(found):
        yield _section(words.LAUNCH_TITLE)
    for to, target in targets.items():
        remarks = [Text(remark) for remark in words.target_remarks(found, target)]
        if target.result is None:
            yield _Row("", f"{to}: none", [""] * len(HEADERS), remarks)
            continue
        row = _layout_row(found, target.result, labels)
        if labels.is_ranked(target.result):
            yield row._replace(title=f"{to}: as above", details=remarks)
        else:
            yield row._replace(title=f"{to}: {row.title}", details=[*row.details, *remarks])


def _smaller_rows(found: SearchResult, labels: Labels) -> Iterator[_Row | Text]:
    if smaller := words.smaller(found):
        yield _section(words.SMALLER_TITLE)
    for result in smaller:
        yield _layout_row(found, result, labels)


def _trial_rows(found: SearchResult, labels: Labels) -> Iterator[_Row | Text]:
    yield _section(words.TRIALS_TITLE)
    for trial in found.trials:
        row = _layout_row(found, trial.result, labels)
        yield row._replace(details=[*row.details, Text(f"settles {trial.settles}")])


def _key(found: SearchResult) -> str:
    phrases = ["Brackets: the 80% interval."]
    if any(words.chances(found)):
        phrases.append("Chance: of really being the fastest of the numbered rows.")
    if found.scenario.model.experts:
        phrases.append("Shard widths: dense/expert.")
    phrases.append("mb: micro_batch.")
    shown = [*found.best, *words.smaller(found), *(trial.result for trial in found.trials)]
    if not all(map(words.runs_on, shown)):
        phrases.insert(0, f"{NO_TARGET_MARK} {words.NO_TARGET}")
    return " ".join(phrases)


def _layout_row(found: SearchResult, result: Result, labels: Labels, fastest: str = "") -> _Row:
    label = labels.of(result) + ("" if words.runs_on(result) else NO_TARGET_MARK)
    cells = [figure(result.step.time_s), words.against_winner(found, result), fastest, figure(result.memory.needed_gib)]
    return _row(result, label, cells)


def _row(result: Result, label: str, cells: Sequence[str]) -> _Row:
    """The degrees go beside the figures, and the rest of the layout under them."""
    parallelism, sharding, *_ = layout_phrases(result)
    training = result.scenario.training
    degrees = degrees_text(result)
    details = [
        parallelism.removeprefix(degrees).strip(),
        sharding,
        f"mb={training.micro_batch}",
        f"recompute {value_text(training.recompute)}",
    ]
    return _Row(label, degrees, cells, [Text("; ".join(filter(None, details)), style="dim")])


def _closest_table(closest: Result | None) -> list[RenderableType]:
    if closest is None:
        return []
    cells = [figure(closest.step.time_s), figure(closest.memory.needed_gib)]
    rows = [_Row("", "The closest layout", ("Step s", "GiB")), _row(closest, "", cells)]
    return list(_Columns(rows).lines(rows))


class _Columns:
    """Rows in common columns, with the first as their header. Rich's tables have no cells that span columns."""

    def __init__(self, parts: Sequence[_Row | Text]) -> None:
        rows = [part for part in parts if isinstance(part, _Row)]
        self.header = rows[0]
        self.indent = max(len(row.label) for row in rows) + 1
        self.widths = [max(map(len, column)) for column in zip(*(row.cells for row in rows), strict=True)]

    def lines(self, parts: Sequence[_Row | Text]) -> Iterator[RenderableType]:
        for part in parts:
            if isinstance(part, Text):
                yield part
                continue
            line = Table.grid(expand=True)
            line.add_column(width=self.indent, style="bold")
            line.add_column(ratio=1, overflow="fold")
            line.add_column(no_wrap=True)
            cells = "".join(cell.rjust(width + 2) for cell, width in zip(part.cells, self.widths, strict=True))
            line.add_row(part.label, part.title, cells, style="bold" if part is self.header else "")
            yield line
            for detail in part.details:
                yield Padding(detail, (0, 0, 0, self.indent), expand=False)
