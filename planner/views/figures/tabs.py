"""One step's panels, in the groups that are the dashboard's tabs and the report's sections."""

from planner.sim.result import Result
from planner.studies.step.details_result import OptimizerStudy, StepDetails, StepTimeline
from planner.studies.step.rank_placement import rank_placement
from planner.views.figures import headline, memory_timeline, mesh, optimizer, racks, step, timeline
from planner.views.figures.panel import Panel


def all_tabs(result: Result, details: StepDetails, baseline: Result | None = None) -> dict[str, list[Panel]]:
    return {
        "Overview": overview_tab(result, baseline),
        "Timeline": timeline_tab(result, details.timeline),
        "Optimizer": optimizer_tab(result, details.optimizer),
        "Mesh": mesh_tab(result),
        "Network": network_tab(result),
    }


def overview_tab(result: Result, baseline: Result | None = None) -> list[Panel]:
    panels = [step.time_panel(result, baseline), step.memory_panel(result, baseline)]
    if baseline:
        panels.append(headline.differences_panel(result, baseline))
    return panels


def timeline_tab(result: Result, recorded: StepTimeline) -> list[Panel]:
    if recorded.refusal:
        return [Panel("streams", "Streams and stages", f"This step is too long to draw. {recorded.refusal}")]
    return [
        timeline.streams_panel(result, recorded.lanes),
        memory_timeline.memory_panel(result, recorded.lanes),
    ]


def optimizer_tab(result: Result, study: OptimizerStudy) -> list[Panel]:
    panels = [optimizer.timeline_panel(result, study.spans)]
    if len(study.by_expert_shard) > 1:
        panels.append(optimizer.shard_widths_panel(result, study.by_expert_shard))
    if result.optimizer.matrices:
        panels.append(optimizer.matrices_panel(result))
    return panels


def mesh_tab(result: Result) -> list[Panel]:
    placement = rank_placement(result.scenario)
    panels = []
    if mesh.has_two_kinds(result.scenario.layout):
        panels.append(mesh.smallest_mesh_panel(result))
    panels.append(racks.groups_panel(result, placement))
    if result.cluster.nodes > 1:
        panels.append(racks.replicas_panel(result, placement))
    return panels


def network_tab(result: Result) -> list[Panel]:
    return [step.links_panel(result)]
