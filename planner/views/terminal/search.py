"""The screens of `planner search` and `planner size`."""

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.sim.result import Result, Step
from planner.spec.scenario import Scenario
from planner.studies.search.result import SearchResult, Sizing
from planner.views.format.phrases import gpus_and_system, price
from planner.views.format.settings import layout_phrases, parallelism_text
from planner.views.format.text import (
    LabelledRow,
    Rows,
    bold,
    columns,
    count,
    figure,
    labelled,
    plural,
    seconds,
    warning_row,
)


def _heading(scenario: Scenario, cluster: str) -> Text:
    training = scenario.training
    batch = f"{training.global_batch:,} × {training.seq_len:,} tokens, {training.precision}"
    return bold(f"{scenario.model.name} on {cluster}: {batch}")


def _short_interval(step: Step) -> str:
    return f"{figure(step.time_low_s)}-{figure(step.time_high_s)}"


def _note_rows(notes: Iterable[str], winner: Result | None) -> Rows:
    rows: Rows = [("Note", note) for note in notes]
    if winner:
        rows += map(warning_row, winner.warnings)
    return rows


# planner search


def search_screen(found: SearchResult) -> RenderableType:
    heading = _heading(found.scenario, gpus_and_system(found.scenario))
    if found.closest:
        rows: Rows = [("Fix", fix) for fix in found.fixes]
        rows += [_effort_row(found), *_note_rows(found.notes, winner=None)]
        table = _layouts_table([("closest", found.closest)])
        return Group(heading, Text("Nothing fits.", style="bold red"), table, "", labelled(rows))

    winner = found.best[0]
    ranked = [(str(place), result) for place, result in enumerate(found.best, start=1)]
    parts: list[RenderableType] = [heading, _layouts_table(ranked)]
    smaller = [(f"{_slowdown(result, winner):+.0%}", result) for result in found.tradeoff[1:]]
    if smaller:
        parts.append(bold("\nLess memory, for a longer step"))
        parts.append(_layouts_table(smaller))
    rows = [*_winner_rows(found), _effort_row(found), *_note_rows(found.notes, winner)]
    return Group(*parts, "", labelled(rows))


def _slowdown(result: Result, winner: Result) -> float:
    return result.step.time_s / winner.step.time_s - 1


def _layouts_table(rows: Iterable[tuple[str, Result]]) -> Table:
    """A row for each label and result. Only the layout's column wraps."""
    table = columns("", "Layout; dense/expert shard widths", ">Step s", ">80% interval", ">MFU", ">GiB")
    for column in (table.columns[0], *table.columns[2:]):
        column.no_wrap = True
    for label, result in rows:
        parallelism, *details = layout_phrases(result)
        table.add_row(
            label,
            Text.assemble(parallelism, "\n", ("; ".join(details), "dim")),
            figure(result.step.time_s),
            _short_interval(result.step),
            f"{result.step.mfu:.1%}",
            figure(result.memory.needed_gib),
        )
    return table


def _winner_rows(found: SearchResult) -> Iterator[LabelledRow]:
    winner = found.best[0]
    summary = f"{seconds(winner.step.time_s)} a step, {figure(winner.step.tokens_per_s_per_gpu)} tokens/s/GPU"
    if winner.run:
        summary += f"; {figure(winner.run.days)} days and ${figure(winner.run.cost_usd)} with no failures"
    yield "Winner", summary

    if found.too_close:
        yield "Ties", f"The first {found.too_close + 1} are too close to call: time them on the cluster."

    own = found.own
    if own:
        outcome = "does not fit"
        if own.fits:
            outcome = f"takes {seconds(own.step.time_s)}, {_slowdown(own, winner):+.1%}"
        yield "Own layout", f"{parallelism_text(own)} {outcome}"


def _effort_row(found: SearchResult) -> LabelledRow:
    """How much was searched, and whether the lower bounds prove the winner to be the best."""
    capacity_gib = found.scenario.system.memory_gib
    headroom = found.scenario.search.headroom
    limit = f"{found.limit_gib:,.1f} of {capacity_gib:,.1f} GiB ({headroom:.0%} headroom)"
    text = f"{found.screened:,} layouts screened and {found.simulated:,} simulated, for at most {limit}. "
    if found.unexplored:
        text += f"Bounds do not rule out {plural(found.unexplored, 'other')}; --budget simulates more."
    else:
        text += "Bounds rule out the rest."
    return "Searched", text


# planner size


def targets_text(sizing: Sizing) -> str:
    """What the GPUs were asked to do, such as "fit with 10% headroom and train on 1.00T tokens in 30 days"."""
    phrases = [f"fit with {sizing.scenario.search.headroom:.0%} headroom"]
    if sizing.days:
        tokens = count(sizing.scenario.training.tokens or 0)
        phrases.append(f"train on {tokens} tokens in {sizing.days:g} days")
    if sizing.optimizer_time_s:
        phrases.append(f"bring the optimizer step under {sizing.optimizer_time_s:g} s")
    return " and ".join(phrases)


def results_by_title(sizing: Sizing) -> dict[str, Result]:
    """The results on the GPU counts that were found, by their titles."""
    results = {}
    if sizing.smallest_fit:
        results["Smallest that fits"] = sizing.smallest_fit
    if sizing.result and (sizing.days or sizing.optimizer_time_s):
        results["Meets the target"] = sizing.result
    if sizing.cheapest:
        results["Cheapest"] = sizing.cheapest
    return results


def size_screen(sizing: Sizing) -> RenderableType:
    scenario = sizing.scenario
    if sizing.gpus:
        answer = Text.assemble((f"{sizing.gpus:,} GPUs", "bold green"), f" are the fewest that {targets_text(sizing)}.")
    else:
        answer = Text.assemble(("No GPU count", "bold red"), f" will {targets_text(sizing)}.")
    parts: list[RenderableType] = [_heading(scenario, scenario.cluster.system_name), answer]
    if results_by_title(sizing):
        parts += ["", _counts_table(sizing)]

    notes = list(sizing.notes)
    if scenario.training.tokens:
        notes.insert(0, f"No failures, and {price(scenario)}.")
    return Group(*parts, "", labelled(_note_rows(notes, sizing.result)))


def _counts_table(sizing: Sizing) -> Table:
    """A column for the smallest mesh, and one for each of the `counts`."""
    results = results_by_title(sizing)
    mesh_cells = _mesh_cells(sizing)
    result_columns = [_result_cells(result) for result in results.values()]
    table = columns("", "Smallest mesh", *results)
    for label in result_columns[0]:
        cells = [column[label] for column in result_columns]
        table.add_row(bold(label), mesh_cells.get(label, ""), *cells)
    return table


def _mesh_cells(sizing: Sizing) -> dict[str, str]:
    cells = {
        "Memory": "not counted",
        "Layout": " ".join(f"{axis}={degree}" for axis, degree in sizing.mesh_degrees.items()),
    }
    if sizing.smallest_mesh:
        cells["GPUs"] = f"{sizing.smallest_mesh:,}"
    return cells


def _result_cells(result: Result) -> dict[str, str]:
    cells = {
        "GPUs": f"{result.scenario.cluster.gpus:,} in {plural(result.cluster.nodes, 'node')}",
        "Memory": f"{figure(result.memory.needed_gib)} of {figure(result.memory.capacity_gib)} GiB",
        "Step": f"{seconds(result.step.time_s)} ({_short_interval(result.step)})",
        "Optimizer": seconds(result.optimizer.time_s),
        "Tokens/s/GPU": figure(result.step.tokens_per_s_per_gpu),
    }
    if result.run and result.scenario.training.tokens:
        cells["Days"] = figure(result.run.days)
        cells["Cost"] = f"${figure(result.run.cost_usd)}"
    cells["Layout"] = "\n".join(layout_phrases(result))
    return cells
