"""Other ways to run what the Serving and Plan views show, each with a link that loads it."""

from dataclasses import replace

from planner.studies.programme.result import Plan
from planner.studies.serving.result import ServingSearch
from planner.views.dashboard.state import State
from planner.views.figures import inference_search
from planner.views.figures.panel import DataTable, Panel
from planner.views.terminal.inference_search import HEADERS, INSTANCE_KEYS, ranking_rows
from planner.views.terminal.plan import MODE_HEADERS, mode_rows


def deployment_panels(state: State, found: ServingSearch) -> list[Panel]:
    """The page's own deployment is the last row, unless it is one of the cheapest."""
    links = []
    for serving in found.best or [found.featured]:
        changes = {f"inference.{key}": serving.settings.get(key) for key in (*INSTANCE_KEYS, "batch")}
        links.append(state.changed(changes).query)
    rows = ranking_rows(found)
    links += [state.query] * (len(rows) - len(links))
    *charts, ranking = inference_search.panels(found)
    return [replace(ranking, table=DataTable(HEADERS, rows, links)), *charts]


def mode_panels(state: State, programme: Plan) -> list[Panel]:
    """`programme` was planned with its RL modes."""
    panels = []
    for number, phase in enumerate(programme.phases):
        if phase.rl is None or phase.scenario.rl is None:
            continue
        prefix = f"phase.{phase.name}.rl" if "phase" in programme.scenario.written else "rl"
        links = []
        for split in phase.rl.modes:
            changes: dict[str, object] = {f"{prefix}.mode": split.mode, f"{prefix}.colocated": split.colocated}
            if phase.scenario.rl.rollout_gpus:
                changes[f"{prefix}.rollout_gpus"] = None
            if phase.scenario.rl.weight_sync and split.colocated:
                changes[f"{prefix}.weight_sync"] = None
            links.append(state.query if split == phase.rl.chosen else state.changed(changes).query)
        table = DataTable(MODE_HEADERS, mode_rows(phase.rl), links)
        caption = "Each other mode has its own best split of the GPUs."
        panels.append(Panel(f"modes-{number}", f"Modes side by side: {phase.name}", caption, table=table))
    return panels
