"""The screen of `planner size`."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.sim.result import Result
from planner.studies.search.result import Sizing
from planner.views.format.gaps import gap_percent, sizing_caveat
from planner.views.format.phrases import price
from planner.views.format.settings import layout_phrases
from planner.views.format.text import PlainRows, bold, columns, count, figure, plural, seconds, small_print
from planner.views.terminal.search import heading, note_rows


def targets_text(sizing: Sizing) -> str:
    """What the GPUs were asked to do, such as "fit with 10% headroom and train on 1.00T tokens in 30 days"."""
    phrases = [f"fit with {sizing.scenario.search.headroom:.0%} headroom"]
    if sizing.days:
        tokens = count(sizing.scenario.training.tokens or 0)
        phrases.append(f"train on {tokens} tokens in {sizing.days:g} days")
    if sizing.optimizer_time_s:
        phrases.append(f"bring the optimizer step under {sizing.optimizer_time_s:g} s")
    return " and ".join(phrases)


def verdict_parts(sizing: Sizing) -> tuple[str, str]:
    """The GPU count, and what is said of it."""
    so_far = " so far" if sizing.interrupted else ""
    if sizing.gpus:
        return f"{sizing.gpus:,} GPUs", f"are the fewest{so_far} that {targets_text(sizing)}"
    return f"No GPU count{so_far}", f"will {targets_text(sizing)}"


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


def gap_rows(sizing: Sizing) -> PlainRows:
    """The gap of an answer that is proven. One that is not has it in the headline."""
    if not sizing.proven or not results_by_title(sizing):
        return []
    return [("Searched", f"Each count's layout is proven to a gap of {gap_percent(sizing.gap)}.")]


def size_screen(sizing: Sizing) -> RenderableType:
    scenario = sizing.scenario
    subject, claim = verdict_parts(sizing)
    answer = Text.assemble((subject, "bold green" if sizing.gpus else "bold red"), f" {claim}.")
    parts: list[RenderableType] = [heading(scenario, scenario.cluster.system_name), answer]
    if caveat := sizing_caveat(sizing):
        parts.append(Text(caveat, style="bold yellow"))
    if results_by_title(sizing):
        parts += ["", _counts_table(sizing)]

    notes = list(sizing.notes)
    if scenario.training.tokens:
        notes.insert(0, f"No failures, and {price(scenario)}.")
    return Group(*parts, "", small_print([*gap_rows(sizing), *note_rows(notes, sizing.result)]))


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
        "Step": f"{figure(result.step.time_s)} s ({figure(result.step.time_low_s)}-{figure(result.step.time_high_s)})",
        "Optimizer": seconds(result.optimizer.time_s),
        "Tokens/s/GPU": figure(result.step.tokens_per_s_per_gpu),
    }
    if result.run and result.scenario.training.tokens:
        cells["Days"] = figure(result.run.days)
        cells["Cost"] = f"${figure(result.run.cost_usd)}"
    cells["Layout"] = "\n".join(layout_phrases(result))
    return cells
