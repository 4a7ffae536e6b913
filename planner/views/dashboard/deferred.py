"""What takes too long for a redraw, and so is asked for separately: advice, the slow tabs, and downloads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import tomli_w

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.studies.frameworks.targets import TARGETS
from planner.studies.programme.failures import goodput_by_size
from planner.studies.programme.plan import plan
from planner.studies.serving.inference import serve
from planner.studies.step.advice import advice_on
from planner.studies.step.details import step_details, step_timeline
from planner.studies.step.mesh_study import why_not_applicable
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.searches import Searches
from planner.views.dashboard.state import State
from planner.views.export import render_export
from planner.views.figures import headline, mesh_grid, search, tabs
from planner.views.figures.panel import Panel
from planner.views.figures.plan import largest_phase
from planner.views.report.html import Report, document, fragment
from planner.views.report.pages import diagnosis_report, inference_report, plan_report, run_report, sensitivity_report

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


def mesh_part(pages: Pages, state: State) -> PartReply:
    if why := why_not_applicable(pages.result(state).scenario):
        return PartReply(fragment("panels", [mesh_grid.not_applicable_panel(why)]))
    grid = pages.mesh_grid(state, MESH_WORK_S)
    return PartReply(
        fragment("panels", [mesh_grid.grid_panel(grid)]), progress="" if grid.is_complete else "simulating"
    )


def launch_part(pages: Pages, state: State) -> PartReply:
    scenario = pages.result(state).scenario
    panels = []
    for name, target in TARGETS.items():
        exported = render_export(plan_launch(scenario, name))
        address = f"/download/{name}{state.job.query}"
        panels.append(Panel(f"launch-{name}", target.title, exported.filename, code=exported.summary, download=address))
    return PartReply(fragment("panels", panels))


def _sensitivity_report(pages: Pages, state: State) -> Report:
    return sensitivity_report(pages.sensitivity(state))


def _plan_report(pages: Pages, state: State) -> Report:
    scenario = pages.result(state).scenario
    if not (scenario.training.tokens or scenario.rl or "phase" in scenario.written):
        raise ScenarioError("A plan needs a length. Choose Tokens to train, or the scenario composer-2.5-programme.")
    programme = plan(scenario)
    goodput = goodput_by_size(largest_phase(programme).exposure)
    return plan_report(programme, goodput)


def _serving_report(pages: Pages, state: State) -> Report:
    return inference_report(serve(pages.result(state).scenario))


def _diagnosis_report(pages: Pages, state: State) -> Report:
    return diagnosis_report(pages.diagnoses.of(state))


# The tabs that show another command's report, and not a view of the training step.
REPORT_TABS = {
    "sensitivity": _sensitivity_report,
    "plan": _plan_report,
    "serving": _serving_report,
    "diagnosis": _diagnosis_report,
}


def report_part(view: str, pages: Pages, state: State) -> PartReply:
    """One of `REPORT_TABS`, with its own headline under the step's and without its scenario."""
    report = REPORT_TABS[view](pages, state)
    cards = [card._replace(id=f"{view}-{card.id}") for card in report.headline.cards]  # apart from the step's ids
    panels: list[Panel] = []
    for heading, section in report.sections.items():
        if heading != "Scenario":
            panels += section
    return PartReply(fragment("inset", replace(report.headline, cards=cards)) + fragment("panels", panels))


PARTS: dict[str, Callable[[Pages, State], PartReply]] = {
    "advice": advice_part,
    "timeline": timeline_part,
    "mesh": mesh_part,
    "launch": launch_part,
    **{view: partial(report_part, view) for view in REPORT_TABS},
}


def search_part(pages: Pages, searches: Searches, state: State, command: str) -> PartReply:
    """The Search tab, after "start", "stop" or no command. The scenario's own layout need not be legal."""
    scenario = state.read(pages.offered)
    task = searches.task_for(scenario, command)
    if task is None:
        return PartReply(_search_box(SEARCH_DESCRIPTION, running=False))
    if not task.done:
        return PartReply(_search_box(task.status, running=True), progress=task.status or "searching")
    if task.found is None:
        return PartReply(_search_box(task.status, running=False))
    address_of = partial(_address_of_layout, state, scenario)
    panels = search.panels(task.found, address_of, current=pages.legal_result(state))
    again = _search_box("The search was stopped.", running=False) if task.found.interrupted else ""
    return PartReply(again + fragment("panels", panels))


def _search_box(status: str, running: bool) -> str:
    return fragment("searching", status, running)


def _address_of_layout(state: State, scenario: Scenario, result: Result) -> str:
    """The address that changes the state's scenario into that of one of a search's results."""
    before = flattened(scenario.written)
    after = flattened(result.scenario.written)
    changes = {}
    for key in before | after:
        if before.get(key) != after.get(key) and not key.startswith("about."):
            changes[key] = after.get(key)
    return state.changed(changes).query


def download(pages: Pages, state: State, what: str, version: str) -> tuple[str, str]:
    """A file's name and its text. `what` is "scenario", "report" or a launch target."""
    result = pages.result(state)
    if what == "scenario":
        return "scenario.toml", tomli_w.dumps(result.scenario.to_file())
    if what == "report" and state.view in REPORT_TABS:
        report = REPORT_TABS[state.view](pages, state)
        return f"{state.view}.html", document(report, version)
    if what == "report":
        baseline = pages.baseline(state)
        report = run_report(result, advice_on(result), step_details(result.scenario), baseline)
        return "report.html", document(replace(report, command="dashboard"), version)
    exported = render_export(plan_launch(result.scenario, what))
    return exported.filename, exported.text
