"""Alternatives in columns: the settings that differ, then each figure against the first."""

from collections.abc import Callable, Iterator
from pathlib import PurePath

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.studies.common.metrics import is_searched
from planner.studies.search.result import TIE_MARGIN
from planner.studies.sweeps.compare_result import Alternative, Case, Comparison
from planner.views.format.settings import described, key_names, value_text
from planner.views.format.text import columns, data, figure, labelled, seconds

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
ONLY_IF_DIFFERENT = ("min_gpus", "power_kw", "kv_bytes_per_token", "kv_bytes_per_sequence")
LABEL_WIDTH, COLUMN_WIDTH = 22, 18


def compare_screen(found: Comparison, width: int) -> RenderableType:
    parts: list[RenderableType] = [Text(found.description, style="bold"), ""] if found.description else []
    for case in found.cases:
        for group in _groups(case, max(2, (width - LABEL_WIDTH) // COLUMN_WIDTH)):
            parts += [_table(case, group, found.search), ""]
        if remarks := list(_remarks(case, found.size)):
            parts += [labelled(remarks), ""]
    return Group(*parts, labelled(_notes(found)))


def _groups(case: Case, most: int) -> Iterator[list[Alternative]]:
    """As many columns as there is room for, with the first repeated."""
    first, *others = case.alternatives
    for start in range(0, len(others), most - 1):
        yield [first, *others[start : start + most - 1]]


def _table(case: Case, group: list[Alternative], searched: bool) -> Table:
    table = columns("", *(f">{one.name}" for one in group))
    table.columns[0].header = case.name
    keys = [key for key in group[0].settings if not (searched and is_searched(key))]
    if searched:
        layouts = ("\n".join(described(one.result)) if one.result else "-" for one in group)
        table.add_row("Layout", *layouts, style="cyan")
    for key, name in zip(keys, key_names(keys), strict=True):
        table.add_row(name, *(_setting(one.settings[key]) for one in group), style="cyan")
    table.add_row("Fits", *map(_verdict, group))
    for key, (label, show) in FIGURES.items():
        values = {one.figures[key] for one in case.alternatives if key in one.figures}
        if len(values) > (key in ONLY_IF_DIFFERENT):
            table.add_row(label, *(_figure(one, key, show, one.name == case.baseline) for one in group))
        if key == "time_s" and values:
            table.add_row("  80% interval, s", *map(_interval, group), style="dim")
    return table


def _setting(value: object) -> str:
    if isinstance(value, str) and PurePath(value).is_absolute():
        return "/".join(PurePath(value).parts[-2:])
    return "-" if value is None else value_text(value)


def _verdict(one: Alternative) -> Text:
    if one.result is None:
        return Text("illegal", style="yellow")
    return Text("yes", style="green") if one.result.fits else Text("no", style="bold red")


def _figure(one: Alternative, key: str, show: Callable[[float], str], is_baseline: bool) -> str:
    if key not in one.figures:
        return "-"
    if is_baseline or key not in one.ratios:
        return show(one.figures[key])
    return f"{show(one.figures[key])} {_change(one.ratios[key]):>7}"


def _change(ratio: float) -> str:
    if ratio == 1:
        return "(same)"
    if ratio >= 2:
        return f"({ratio:.3g}×)" if ratio < 100 else f"({ratio:,.0f}×)"
    return f"({ratio - 1:+.{int(abs(ratio - 1) < 0.0995)}%})"


def _interval(one: Alternative) -> str:
    return f"{figure(one.figures['time_low_s'])} to {figure(one.figures['time_high_s'])}" if one.result else "-"


def _remarks(case: Case, sized: bool) -> Iterator[tuple[str, str | Text]]:
    rates = [one.ratios.get("tokens_per_s_per_gpu", 1) for one in case.alternatives]
    if close := [one.name for one, rate in zip(case.alternatives, rates, strict=True) if 0 < abs(rate - 1) <= TIE_MARGIN]:
        yield "Ties", f"{case.baseline} against {', '.join(close)}: too close in speed to call."
    for one in case.alternatives:
        if one.result is None:
            yield "Illegal", f"{one.name}: {one.error}"
        elif not one.result.fits:
            over = one.result.memory.needed_gib - one.result.memory.capacity_gib
            yield "Memory", f"{one.name} is {over:,.1f} GiB a GPU over; its speed is as if it had the memory."
        if sized and "fewest_gpus" not in one.figures:
            yield "Size", f"{one.name}: no number of GPUs was found on which it fits."


def _notes(found: Comparison) -> Iterator[tuple[str, str | Text]]:
    results = [(one.name, case.name, one.result) for case in found.cases for one in case.alternatives if one.result]
    if found.search:
        yield "Layouts", "each is the best that the search found for it"
    default_price = any(result.scenario.price_is_assumed for *_, result in results)
    assumed = dict.fromkeys([*found.assumed, *["cluster.usd_per_gpu_hour"] * default_price])
    if assumed:
        yield "Assumed", ", ".join(key_names(assumed))
    for note in found.notes:
        yield "Note", note
    for warning in dict.fromkeys(warning for *_, result in results for warning in result.warnings):
        given = [(name, case) for name, case, result in results if warning in result.warnings]
        yield "Warning", Text(_whose(given, [(name, case) for name, case, _ in results]) + warning, style="yellow")


def _whose(given: list[tuple[str, str]], everyone: list[tuple[str, str]]) -> str:
    """Nothing if it is everyone's; an alternative's name alone if it holds in all of its cases."""
    if len(given) == len(everyone):
        return ""
    partly = {name for name, case in everyone if (name, case) not in given}
    return ", ".join(dict.fromkeys(f"{name} ({case})" if name in partly else name for name, case in given)) + ": "
