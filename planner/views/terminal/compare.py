"""The screen of `planner compare`: alternatives in columns, with the settings that differ and then their figures."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import PurePath
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.sim.result import Result
from planner.studies.common.metrics import is_searched
from planner.studies.step.lead import Lead
from planner.studies.sweeps.compare_result import Alternative, Case, Comparison
from planner.views.format import costs
from planner.views.format.gaps import gap_percent
from planner.views.format.leads import chance, change, change_interval
from planner.views.format.phrases import needed_memory, only_host_is_full
from planner.views.format.settings import key_names, layout_phrases, value_text
from planner.views.format.text import (
    LabelledRow,
    bold,
    columns,
    data,
    figure,
    labelled,
    seconds,
    small_print,
    warning_row,
)
from planner.views.format.verdicts import no_effect_texts, tally, unproven_text, verdict_text
from planner.views.terminal.run import TIME_LABELS

# For each figure of an alternative, its label and the function that formats it.
FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "fewest_gpus": ("Fewest GPUs that fit", value_text),
    "min_gpus": ("Smallest mesh, GPUs", value_text),
    "needed_gib": ("Memory, GiB a GPU", "{:,.1f}".format),
    "time_s": ("Step", seconds),
    "tokens_per_s_per_gpu": ("Tokens/s/GPU", figure),
    "mfu": ("MFU", "{:.1%}".format),
    "optimizer_time_s": ("Optimizer step", seconds),
    "usd_per_billion_tokens": ("$ a billion tokens", figure),
    "days": ("Days", figure),
    "cost_usd": ("Cost, $", figure),
    "power_kw": ("Power, kW", figure),
    "kv_bytes_per_token": ("FP8 KV, bytes a token", "{:,.0f}".format),
    "kv_bytes_per_sequence": ("FP8 KV, a sequence", data),
}
# The rows under the step time, on its change from the baseline's.
LEAD_ROWS: dict[str, Callable[[Lead], str]] = {
    "80% interval, change": change_interval,
    "chance it is shorter": lambda lead: chance(lead.chance_faster),
}
SEARCH_LABEL = "Search, and its gap"
ONLY_IF_DIFFERENT = ("min_gpus", "power_kw", "kv_bytes_per_token", "kv_bytes_per_sequence")
LABEL_WIDTH = 22
COLUMN_WIDTH = 18
MISSING = "-"
MAX_CASES_NAMED = 3  # in a warning, for one alternative


def compare_screen(comparison: Comparison, width: int) -> RenderableType:
    """A table for each case, or several if its alternatives need more than `width` characters. Then brief cases."""
    parts: list[RenderableType] = []
    if comparison.description:
        parts += [bold(comparison.description), ""]
    if caveat := unproven_text(comparison):
        parts += [Text(caveat, style="bold yellow"), ""]
    max_columns = max(2, (width - LABEL_WIDTH) // COLUMN_WIDTH)
    if comparison.of != "run":
        return Group(*parts, *_costs_screen(comparison, max_columns))
    for case in comparison.cases:
        if case.brief:
            continue
        for alternatives in _column_groups(case, max_columns):
            parts += [_table(case, alternatives, comparison.search), ""]
        parts += [labelled(_case_remarks(case, comparison.size)), ""]
    for case in comparison.cases:
        if case.brief:
            parts += [bold(case.name), labelled([*_brief_rows(case), *_case_remarks(case, sized=False)]), ""]
    if len(comparison.cases) > 1:
        parts += [_summary(comparison), "", tally(comparison), ""]
    return Group(*parts, labelled(_notes(comparison)))


def _costs_screen(comparison: Comparison, max_columns: int) -> Iterator[RenderableType]:
    """For plans and deployments."""
    for case in comparison.cases:
        if case.brief:
            yield bold(case.name)
        for alternatives in [] if case.brief else _column_groups(case, max_columns):
            table = columns("", *(f">{alternative.name}" for alternative in alternatives))
            table.columns[0].header = case.name
            for row in costs.case_table(comparison.of, case, alternatives, MISSING):
                table.add_row(*row, style="dim" if row[0].startswith(" ") else "")
            yield from (table, "")
        yield from (labelled(costs.case_rows(case)), "")
    if len(comparison.cases) > 1:
        yield from (tally(comparison), "")
    yield small_print(costs.comparison_rows(comparison))


def _brief_rows(case: Case) -> Iterator[LabelledRow]:
    """A line for each alternative: its step, its memory, and its sharding."""
    for alternative in case.alternatives:
        if result := alternative.result:
            _, sharding, *_ = layout_phrases(result)
            text = f"{seconds(result.step.time_s)}, {needed_memory(result.memory)}, {sharding}"
            yield alternative.name, text + (", not proven" if alternative.proven is False else "")


def _summary(comparison: Comparison) -> Table:
    """A line for each case. A leader whose lead is too close to call has a question mark."""
    table = columns("Case", "Winner", ">Lead", ">Chance", "Mostly in")
    for case in comparison.cases:
        lead = sureness = part = MISSING
        if case.verdict and case.verdict.difference.part:
            gap = case.verdict.difference
            part = TIME_LABELS.get(str(gap.part), str(gap.part))
            if gap.part != "memory":
                lead = f"{gap.speedup - 1:.1%}"
                sureness = chance(case.verdict.lead.chance_faster)
        winner = case.winner or (f"{case.verdict.leader}?" if case.verdict else "none")
        table.add_row(case.name, winner, lead, sureness, part)
    return table


def _column_groups(case: Case, max_columns: int) -> Iterator[list[Alternative]]:
    """The alternatives for each table. Every table repeats the baseline as its first column."""
    baseline, *others = case.alternatives
    per_table = max_columns - 1
    for start in range(0, len(others), per_table):
        yield [baseline, *others[start : start + per_table]]


def _table(case: Case, alternatives: list[Alternative], searched: bool) -> Table:
    table = columns("", *(f">{alternative.name}" for alternative in alternatives))
    table.columns[0].header = case.name

    keys = list(alternatives[0].settings)
    if searched:
        table.add_row("Layout", *map(_layout_cell, alternatives), style="cyan")
        table.add_row(SEARCH_LABEL, *(search_cell(one) or MISSING for one in alternatives), style="cyan")
        keys = [key for key in keys if not is_searched(key)]
    for key, name in zip(keys, key_names(keys), strict=True):
        cells = [_setting_cell(alternative.settings[key]) for alternative in alternatives]
        table.add_row(name, *cells, style="cyan")

    table.add_row("Fits", *map(_fits_cell, alternatives))
    for key, (label, _) in FIGURES.items():
        if not _is_worth_showing(case, key):
            continue
        cells = [_figure_cell(case, alternative, key) for alternative in alternatives]
        table.add_row(label, *cells)
        if key == "time_s":
            table.add_row("  80% interval, s", *map(_interval_cell, alternatives), style="dim")
            for lead_label, cell in LEAD_ROWS.items():
                table.add_row(f"  {lead_label}", *(lead_cell_or_blank(case, one, cell) for one in alternatives))
    return table


def lead_cell_or_blank(case: Case, alternative: Alternative, cell: Callable[[Lead], str]) -> str:
    if alternative.lead is None or alternative.name == case.baseline:
        return ""
    return cell(alternative.lead)


def search_cell(alternative: Alternative) -> str:
    if alternative.gap is None:
        return ""
    return f"{'proven' if alternative.proven else 'not proven'}, {gap_percent(alternative.gap)}"


def _is_worth_showing(case: Case, key: str) -> bool:
    values = {alternative.figures[key] for alternative in case.alternatives if key in alternative.figures}
    if key in ONLY_IF_DIFFERENT:
        return len(values) > 1
    return bool(values)


def _layout_cell(alternative: Alternative) -> str:
    if alternative.result is None:
        return MISSING
    return "\n".join(layout_phrases(alternative.result))


def _setting_cell(value: object) -> str:
    """An absolute path is cut down to its folder and file."""
    if value is None:
        return MISSING
    if isinstance(value, str) and PurePath(value).is_absolute():
        return "/".join(PurePath(value).parts[-2:])
    return value_text(value)


def _fits_cell(alternative: Alternative) -> Text:
    if alternative.result is None:
        return Text("illegal", style="yellow")
    if alternative.result.fits:
        return Text("yes", style="green")
    return Text("no", style="bold red")


def _figure_cell(case: Case, alternative: Alternative, key: str) -> str:
    """The figure, and how it compares with the baseline's."""
    if key not in alternative.figures:
        return MISSING
    _, format_value = FIGURES[key]
    text = format_value(alternative.figures[key])
    if alternative.name != case.baseline and key in alternative.ratios:
        text += f" {_change(alternative.ratios[key]):>7}"
    return text


def _change(ratio: float) -> str:
    return "(same)" if ratio == 1 else f"({change(ratio)})"


def _interval_cell(alternative: Alternative) -> str:
    if alternative.result is None:
        return MISSING
    return f"{figure(alternative.figures['time_low_s'])} to {figure(alternative.figures['time_high_s'])}"


def _case_remarks(case: Case, sized: bool) -> Iterator[LabelledRow]:
    """Who wins a case, and which alternatives are illegal, or over the memory."""
    yield "Verdict", verdict_text(case)
    for text in no_effect_texts(case):
        yield "No effect", text
    for alternative in case.alternatives:
        name = alternative.name
        result = alternative.result
        if result is None:
            yield "Illegal", f"{name}: {alternative.error}"
        elif not result.fits:
            over = f"{result.memory.over_gib:,.1f} GiB a GPU over"
            if only_host_is_full(result.memory):
                over += " in the host"
            yield "Memory", f"{name} is {over}; its speed is as if it had the memory."
        if sized and "fewest_gpus" not in alternative.figures:
            yield "Size", f"{name}: no number of GPUs was found on which it fits."


class _LegalColumn(NamedTuple):
    """One alternative in one case, with its result."""

    alternative: str
    case: str
    result: Result


def _legal_columns(comparison: Comparison) -> Iterator[_LegalColumn]:
    for case in comparison.cases:
        for alternative in case.alternatives:
            if alternative.result:
                yield _LegalColumn(alternative.name, case.name, alternative.result)


def _notes(comparison: Comparison) -> Iterator[LabelledRow]:
    """What holds across the cases: assumptions, the study's own notes, and each warning once."""
    legal = list(_legal_columns(comparison))
    if comparison.search:
        yield "Layouts", "each is the best that the search found for it"

    assumed = list(comparison.assumed)
    if any(column.result.scenario.price_is_assumed for column in legal):
        assumed.append("cluster.usd_per_gpu_hour")
    if assumed:
        yield "Assumed", ", ".join(key_names(dict.fromkeys(assumed)))

    for note in comparison.notes:
        yield "Note", note

    warnings = chain.from_iterable(column.result.warnings for column in legal)
    for warning in dict.fromkeys(warnings):
        yield warning_row(_warning_prefix(warning, legal) + warning)


def _warning_prefix(warning: str, legal: list[_LegalColumn]) -> str:
    """The alternatives that have a warning, unless all do. A case is named only if the warning depends on it."""
    unwarned = {column.alternative for column in legal if warning not in column.result.warnings}
    if not unwarned:
        return ""
    warned_cases: dict[str, list[str]] = {}
    for column in legal:
        if warning in column.result.warnings:
            warned_cases.setdefault(column.alternative, []).append(column.case)
    names = []
    for alternative, cases in warned_cases.items():
        if alternative not in unwarned:
            names.append(alternative)
        elif len(cases) > MAX_CASES_NAMED:
            names.append(f"{alternative} ({len(cases)} cases)")
        else:
            names += [f"{alternative} ({case})" for case in cases]
    return ", ".join(names) + ": "
