"""One step's panels, in the groups that are the dashboard's tabs and the report's sections."""

from collections.abc import Callable, Sequence

from planner.files.errors import ScenarioError
from planner.sim.result import Result
from planner.sim.timeline import timeline
from planner.studies.step import optimizer_study
from planner.studies.step.rank_placement import placement
from planner.views.figures import headline, mesh, muon, step
from planner.views.figures.style import Panel
from planner.views.figures.timeline import memory_over_time, streams


def overview(result: Result, baseline: Result | None = None) -> list[Panel]:
    changes = [headline.differences(result, baseline)] if baseline else []
    return [step.time(result, baseline), step.memory(result, baseline), *changes]


def along_time(result: Result) -> list[Panel]:
    try:
        lanes = timeline(result.scenario)
    except ScenarioError as error:
        return [Panel("streams", "Streams and stages", f"This step is too long to draw. {error}")]
    return [streams(result, lanes), memory_over_time(result, lanes)]


def optimizer(result: Result) -> list[Panel]:
    scenario = result.scenario
    panels = [muon.update_timeline(result, optimizer_study.spans(scenario))]
    if scenario.model.experts and len(steps := optimizer_study.by_expert_shard(scenario)) > 1:
        panels.append(muon.shard_widths(result, steps))
    return panels + [muon.matrices(result)] * bool(result.optimizer.matrices)


def meshes(result: Result) -> list[Panel]:
    where = placement(result.scenario)
    whole = mesh.replicas(result, where) if result.cluster.nodes > 1 else None
    return [panel for panel in (mesh.smallest(result), mesh.groups(result, where), whole) if panel]


def network(result: Result) -> list[Panel]:
    return [step.links(result)]


VIEWS: dict[str, Callable[[Result], Sequence[Panel]]] = {
    "Overview": overview,
    "Timeline": along_time,
    "Optimizer": optimizer,
    "Mesh": meshes,
    "Network": network,
}
