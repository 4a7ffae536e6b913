"""The answers of `search` and `size`, each on one screen."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.views.format.phrases import gpus_and_system, price
from planner.views.format.settings import degrees, described
from planner.views.format.text import columns, count, figure, labelled, plural, seconds

if TYPE_CHECKING:
    from planner.studies.search.result import SearchResult, Sizing


def _heading(scenario: Scenario, cluster: str) -> Text:
    training = scenario.training
    batch = f"{training.global_batch:,} × {training.seq_len:,} tokens, {training.precision}"
    return Text(f"{scenario.model.name} on {cluster}: {batch}", style="bold")


def _table(rows: Iterable[tuple[str, Result]]) -> Table:
    table = columns("", "Layout; dense/expert shard widths", ">Step s", ">80% interval", ">MFU", ">GiB")
    for column in (table.columns[0], *table.columns[2:]):
        column.no_wrap = True
    for label, result in rows:
        step, (first, *rest) = result.step, described(result)
        table.add_row(
            label,
            Text.assemble(first, "\n", ("; ".join(rest), "dim")),
            figure(step.time_s),
            f"{figure(step.time_low_s)}-{figure(step.time_high_s)}",
            f"{step.mfu:.1%}",
            figure(result.memory.needed_gib),
        )
    return table


def _notes(notes: Iterable[str], result: Result | None) -> list[tuple[str, str | Text]]:
    warnings = [("Warning", Text(warning, style="yellow")) for warning in (result.warnings if result else ())]
    return [*(("Note", note) for note in notes), *warnings]


def _verdicts(found: "SearchResult") -> Iterable[tuple[str, str | Text]]:
    winner = found.best[0]
    rate = f"{figure(winner.step.tokens_per_s_per_gpu)} tokens/s/GPU"
    run = f"; {figure(winner.run.days)} days and ${figure(winner.run.cost_usd)} with no failures" if winner.run else ""
    yield "Winner", f"{seconds(winner.step.time_s)} a step, {rate}{run}"
    if found.too_close:
        yield "Ties", f"The first {found.too_close + 1} are too close to call: time them on the cluster."
    if own := found.own:
        gain = f"takes {seconds(own.step.time_s)}, {own.step.time_s / winner.step.time_s - 1:+.1%}"
        yield "Own layout", f"{degrees(own)} {gain if own.fits else 'does not fit'}"


def search_screen(found: "SearchResult") -> RenderableType:
    scenario = found.scenario
    limit = f"{found.limit_gib:,.1f} of {scenario.system.memory_gib:,.1f} GiB ({scenario.search.headroom:.0%} headroom)"
    work = f"{found.screened:,} layouts screened and {found.simulated:,} simulated, for at most {limit}. "
    if found.unexplored:
        work += f"Bounds do not rule out {plural(found.unexplored, 'other')}; --budget simulates more."
    else:
        work += "Bounds rule out the rest."
    heading = _heading(scenario, gpus_and_system(scenario))
    notes = [("Searched", work), *_notes(found.notes, found.best[0] if found.best else None)]
    if found.closest:
        fixes = labelled([*(("Fix", fix) for fix in found.fixes), *notes])
        return Group(heading, Text("Nothing fits.", style="bold red"), _table([("closest", found.closest)]), "", fixes)
    parts: list[RenderableType] = [heading, _table((str(place), result) for place, result in enumerate(found.best, 1))]
    if leaner := found.tradeoff[1:]:
        slower = ((f"{r.step.time_s / found.best[0].step.time_s - 1:+.0%}", r) for r in leaner)
        parts += [Text("\nLess memory, for a longer step", style="bold"), _table(slower)]
    return Group(*parts, "", labelled([*_verdicts(found), *notes]))


def targets(sizing: "Sizing") -> str:
    wishes = [f"fit with {sizing.scenario.search.headroom:.0%} headroom"]
    if sizing.days:
        wishes.append(f"train on {count(sizing.scenario.training.tokens or 0)} tokens in {sizing.days:g} days")
    if sizing.optimizer_time_s:
        wishes.append(f"bring the optimizer step under {sizing.optimizer_time_s:g} s")
    return " and ".join(wishes)


def counts(sizing: "Sizing") -> dict[str, Result]:
    targeted = sizing.result if sizing.days or sizing.optimizer_time_s else None
    named = {"Smallest that fits": sizing.smallest_fit, "Meets the target": targeted, "Cheapest": sizing.cheapest}
    return {name: result for name, result in named.items() if result}


def size_screen(sizing: "Sizing") -> RenderableType:
    results = counts(sizing)
    rows: dict[str, Callable[[Result], str]] = {
        "GPUs": lambda r: f"{r.scenario.cluster.gpus:,} in {plural(r.cluster.nodes, 'node')}",
        "Memory": lambda r: f"{figure(r.memory.needed_gib)} of {figure(r.memory.capacity_gib)} GiB",
        "Step": lambda r: f"{seconds(r.step.time_s)} ({figure(r.step.time_low_s)}-{figure(r.step.time_high_s)})",
        "Optimizer": lambda r: seconds(r.optimizer.time_s),
        "Tokens/s/GPU": lambda r: figure(r.step.tokens_per_s_per_gpu),
    }
    if sizing.scenario.training.tokens:
        rows["Days"] = lambda r: figure(r.run.days if r.run else 0)
        rows["Cost"] = lambda r: f"${figure(r.run.cost_usd if r.run else 0)}"
    table = columns("", "Smallest mesh", *results)
    mesh = {"GPUs": f"{sizing.smallest_mesh:,}" if sizing.smallest_mesh else "", "Memory": "not counted"}
    mesh["Layout"] = " ".join(f"{axis}={degree}" for axis, degree in sizing.mesh_degrees.items())
    for label, cell in (rows | {"Layout": lambda r: "\n".join(described(r))}).items():
        table.add_row(Text(label, style="bold"), mesh.get(label, ""), *map(cell, results.values()))
    if sizing.gpus:
        answer = Text.assemble((f"{sizing.gpus:,} GPUs", "bold green"), f" are the fewest that {targets(sizing)}.")
    else:
        answer = Text.assemble(("No GPU count", "bold red"), f" will {targets(sizing)}.")
    notes = list(sizing.notes)
    if sizing.scenario.training.tokens:
        notes.insert(0, f"No failures, and {price(sizing.scenario)}.")
    body: list[RenderableType] = ["", table] if results else []
    return Group(
        _heading(sizing.scenario, sizing.scenario.cluster.system_name),
        answer,
        *body,
        "",
        labelled(_notes(notes, sizing.result)),
    )
