"""What takes too long for a redraw, and so is asked for separately: advice, the slow tabs, and downloads."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import tomli_w

from planner.files.errors import ScenarioError
from planner.files.tree import Tree, flattened, without
from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.studies.frameworks.targets import TARGETS
from planner.studies.programme.result import Plan
from planner.studies.serving.result import Serving
from planner.studies.step.advice import advice_on
from planner.studies.step.details import step_details, step_timeline
from planner.studies.step.mesh_study import empty_grid, why_not_applicable, with_next_cell
from planner.studies.step.optimizer_study import study_optimizer
from planner.views.dashboard import alternatives
from planner.views.dashboard.pages import Pages, shown_panels, slow_part
from planner.views.dashboard.searches import bears_on_search
from planner.views.dashboard.state import State
from planner.views.export import render_export
from planner.views.figures import headline, inference_search, mesh_grid, search, tabs
from planner.views.figures.panel import Panel
from planner.views.report import pages as reports
from planner.views.report.html import Report, document, fragment

SEARCH_DESCRIPTION = "It chooses the mesh, the micro-batch and the recompute policy, and keeps everything else."
MESH_WORK_S = 1.5  # between two drawings of the mesh grid, which fills as the browser keeps asking


class PartReply(NamedTuple):
    """A deferred part's HTML. While `progress` is not empty, the browser keeps asking for the part."""

    html: str
    progress: str = ""


def advice_part(pages: Pages, state: State) -> PartReply:
    suggestions = advice_on(pages.result(state))
    links = [state.changed(advice.changes).query for advice in suggestions]
    return PartReply(fragment("panels", [headline.advice_panel(suggestions, links)]))


def timeline_part(pages: Pages, state: State) -> PartReply:
    result = pages.result(state)
    return PartReply(fragment("panels", tabs.timeline_tab(result, step_timeline(result.scenario))))


def optimizer_part(pages: Pages, state: State) -> PartReply:
    result = pages.result(state)
    return PartReply(fragment("panels", tabs.optimizer_tab(result, study_optimizer(result.scenario))))


def mesh_part(pages: Pages, state: State) -> PartReply:
    """The grid after some more simulating. The first call stops at the scenario's own cell."""
    result = pages.result(state)
    if why := why_not_applicable(result.scenario):
        return PartReply(fragment("panels", [mesh_grid.not_applicable_panel(why)]))
    key = f"mesh{state.job.query}"
    grid = pages.shelf.get(key)
    if grid is None:
        grid = with_next_cell(result.scenario, empty_grid(result))
    else:
        deadline_s = time.monotonic() + MESH_WORK_S
        while not grid.is_complete and time.monotonic() < deadline_s:
            grid = with_next_cell(result.scenario, grid)
    pages.shelf.put(key, grid)
    return PartReply(fragment("panels", [mesh_grid.grid_panel(grid)]), "" if grid.is_complete else "simulating")


def launch_part(pages: Pages, state: State) -> PartReply:
    """A framework that refuses the job says so in its own panel."""
    scenario = pages.result(state).scenario
    panels = []
    for name, target in TARGETS.items():
        try:
            exported = render_export(plan_launch(scenario, name))
        except ScenarioError as error:
            panels.append(Panel(f"launch-{name}", target.title, notes=[("Refused", str(error))]))
            continue
        address = f"/download/{name}{state.job.query}"
        panels.append(Panel(f"launch-{name}", target.title, exported.filename, code=exported.summary, download=address))
    return PartReply(fragment("panels", panels))


def deployments_part(pages: Pages, state: State) -> PartReply:
    return PartReply(fragment("panels", alternatives.deployment_panels(state, pages.deployments(state))))


def modes_part(pages: Pages, state: State) -> PartReply:
    return PartReply(fragment("panels", alternatives.mode_panels(state, pages.rl_modes(state))))


def sensitivity_part(pages: Pages, state: State) -> PartReply:
    return _inset("sensitivity", reports.sensitivity_report(pages.sensitivity(state)))


def diagnosis_part(pages: Pages, state: State) -> PartReply:
    return _inset("diagnosis", reports.diagnosis_report(pages.diagnoses.of(state)))


def _inset(view: str, report: Report) -> PartReply:
    """Another command's report, with its own headline under the step's."""
    cards = [card._replace(id=f"{view}-{card.id}") for card in report.headline.cards]  # apart from the step's ids
    return PartReply(
        fragment("inset", replace(report.headline, cards=cards)) + fragment("panels", shown_panels(report))
    )


def search_part(pages: Pages, state: State) -> PartReply:
    """The Search tab, whose box the browser shows a running search in. The scenario's own layout need not be legal."""
    scenario = state.read(pages.offered)
    found = pages.search(state)
    if found is None:
        return PartReply(fragment("searching", SEARCH_DESCRIPTION))
    panels = search.panels(found, partial(_address_of_layout, state, scenario), current=found.own)
    again = fragment("searching", "The search was stopped.") if found.interrupted else ""
    return PartReply(again + fragment("panels", panels))


def _address_of_layout(state: State, scenario: Scenario, result: Result) -> str:
    """The address that changes the state's scenario into that of one of a search's results."""
    before = flattened(scenario.written)
    after = flattened(result.scenario.written)
    changes = {}
    for key in before | after:
        if before.get(key) != after.get(key) and bears_on_search(key):
            changes[key] = after.get(key)
    return state.changed(changes).query


PARTS: dict[str, Callable[[Pages, State], PartReply]] = {
    "advice": advice_part,
    "timeline": timeline_part,
    "optimizer": optimizer_part,
    "mesh": mesh_part,
    "launch": launch_part,
    "deployments": deployments_part,
    "modes": modes_part,
    "sensitivity": sensitivity_part,
    "diagnosis": diagnosis_part,
    "search": search_part,
}


def download(pages: Pages, state: State, what: str, version: str) -> tuple[str, str]:
    """A file's name and its text. `what` is "scenario", "report" or a launch target."""
    if what == "scenario":
        tree = _scenario_file(pages, state)
        if "about" in tree and _has_another_model_or_system(state):
            tree["about"] = without(tree["about"], "description")
        return "scenario.toml", tomli_w.dumps(tree)
    if what == "report":
        name, report = _report(pages, state)
        return f"{name}.html", document(report, version)
    exported = render_export(plan_launch(pages.result(state).scenario, what))
    return exported.filename, exported.text


def _has_another_model_or_system(state: State) -> bool:
    """Than its scenario, whose description is then likely to be untrue."""
    has_upload = "scenario" not in state.uploads and bool(state.uploads.keys() & {"model", "system"})
    return has_upload or bool(state.changes.keys() & {"model", "cluster.system"})


def _scenario_file(pages: Pages, state: State) -> Tree:
    """A plan or a deployment can do without a legal training step."""
    try:
        return pages.result(state).scenario.as_given()
    except ScenarioError:
        answer = pages.for_view(state)
    if isinstance(answer, Serving):
        return answer.scenario
    return dict(answer.to_dict()["scenario"])


def _report(pages: Pages, state: State) -> tuple[str, Report]:
    """The name and the report of what the view shows. A view that has nothing of its own yet shows the step."""
    if state.view == "search" and (found := pages.search(state)):
        featured = reports.featured_in_search(found)
        return "search", reports.search_report(found, step_details(featured.scenario) if featured else None)
    if state.view == "diagnosis" and state.measured:
        return "diagnosis", reports.diagnosis_report(pages.diagnoses.of(state))
    if state.view == "sensitivity":
        return "sensitivity", reports.sensitivity_report(pages.sensitivity(state))
    answer = pages.for_view(state)
    if isinstance(answer, Plan):
        has_modes = slow_part(state.view, answer) == "modes"
        return "plan", pages.report(state, pages.rl_modes(state) if has_modes else answer)
    if isinstance(answer, Serving):
        report = pages.report(state, answer)
        with suppress(ScenarioError):  # as for measured rates, which no search can use
            cheapest = {"Search": inference_search.panels(pages.deployments(state))}
            report = replace(report, sections={**report.sections, **cheapest})
        return "serving", report
    baseline = pages.baseline(state)
    report = reports.run_report(answer, advice_on(answer), step_details(answer.scenario), baseline)
    return "report", replace(report, command="dashboard")
