"""The parts that take too long for a redraw: advice, the slow tabs, and downloads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import tomli_w

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.programme import plan as programme
from planner.studies.serving.inference import serve
from planner.studies.step.advice import advice_on
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.searches import Searches
from planner.views.dashboard.state import State
from planner.views.export import TARGETS, export
from planner.views.figures import headline, search
from planner.views.figures.style import Panel
from planner.views.figures.tabs import along_time
from planner.views.report import html, pages

INVITATION = "It chooses the mesh, the micro-batch and the recompute policy, and keeps everything else."


def advice(site: Pages, state: State) -> str:
    found = advice_on(site.result(state))
    return html.part("panels", [headline.advice(found, [state.changed(one.changes).query for one in found])])


def timeline(site: Pages, state: State) -> str:
    return html.part("panels", along_time(site.result(state)))


def launch(site: Pages, state: State) -> str:
    panels = []
    for to, target in TARGETS.items():
        made, address = export(site.result(state).scenario, to), f"/download/{to}{state.job.query}"
        panels.append(Panel(f"launch-{to}", target.title, made.filename, code=made.summary, download=address))
    return html.part("panels", panels)


def _plan_report(scenario: Scenario) -> html.Report:
    if not (scenario.training.tokens or scenario.rl or "phase" in scenario.written):
        raise ScenarioError("A plan needs a length. Choose Tokens to train, or the scenario composer-2.5-programme.")
    return pages.plan(programme.plan(scenario))


def _serving_report(scenario: Scenario) -> html.Report:
    return pages.inference(serve(scenario))


OWN_REPORTS = {"plan": _plan_report, "serving": _serving_report}


def own_report(view: str, site: Pages, state: State) -> str:
    """A tab that answers another question than the step does, and so has its own headline."""
    report = OWN_REPORTS[view](site.result(state).scenario)
    top = replace(report.headline, cards=[card._replace(id=f"{view}-{card.id}") for card in report.headline.cards])
    shown = [panel for name, some in report.sections.items() if name != "Scenario" for panel in some]
    return html.part("inset", top) + html.part("panels", shown)


PARTS: dict[str, Callable[[Pages, State], str]] = {"advice": advice, "timeline": timeline, "launch": launch}
PARTS |= {view: partial(own_report, view) for view in OWN_REPORTS}


def searching(site: Pages, searches: Searches, state: State, command: str) -> tuple[str, str]:
    """The search's part of the page, and its line of progress while it runs. The layout need not be legal."""
    scenario = state.read(site.offered)
    running = searches.of(scenario, command)
    if running is None:
        return html.part("searching", INVITATION, False), ""
    if not running.done:
        return html.part("searching", running.line, True), running.line or "searching"
    if running.found is None:
        return html.part("searching", running.line, False), ""
    before = flattened(scenario.written)

    def link(result: Result) -> str:
        after = flattened(result.scenario.written)
        keys = [key for key in before | after if before.get(key) != after.get(key) and not key.startswith("about.")]
        return state.changed({key: after.get(key) for key in keys}).query

    return html.part("panels", search.panels(running.found, link, site.legal_result(state))), ""


def download(site: Pages, state: State, what: str, version: str) -> tuple[str, str]:
    """A file's name and text. `what` is "scenario", "report" or a launch target."""
    result = site.result(state)
    if what == "scenario":
        return "scenario.toml", tomli_w.dumps(result.scenario.to_file())
    if what == "report" and state.view in OWN_REPORTS:
        return f"{state.view}.html", html.document(OWN_REPORTS[state.view](result.scenario), version)
    if what == "report":
        report = pages.run(result, advice_on(result), site.baseline(state))
        return "report.html", html.document(replace(report, command="dashboard"), version)
    made = export(result.scenario, what)
    return made.filename, made.text
