"""The parts that take too long for a redraw: advice, the timeline, a search, launch settings and downloads."""

from dataclasses import replace

import tomli_w

from planner.sim.result import Result
from planner.spec.files import flattened
from planner.studies.advice import advice_on
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.searches import Searches
from planner.views.dashboard.state import State
from planner.views.export import TARGETS, export
from planner.views.figures import answer, search
from planner.views.figures.style import Panel
from planner.views.figures.views import along_time
from planner.views.report import html, pages

INVITATION = "It chooses the mesh, the micro-batch and the recompute policy, and keeps everything else."


def advice(site: Pages, state: State) -> str:
    found = advice_on(site.result(state))
    return html.part("panels", [answer.advice(found, [state.changed(one.changes).query for one in found])])


def timeline(site: Pages, state: State) -> str:
    return html.part("panels", along_time(site.result(state)))


def launch(site: Pages, state: State) -> str:
    panels = []
    for to, target in TARGETS.items():
        made, address = export(site.result(state).scenario, to), f"/download/{to}{state.job.query}"
        panels.append(Panel(f"launch-{to}", target.title, made.filename, code=made.summary, download=address))
    return html.part("panels", panels)


PARTS = {"advice": advice, "timeline": timeline, "launch": launch}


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
    if what == "report":
        report = pages.run(result, advice_on(result), site.baseline(state))
        return "report.html", html.document(replace(report, command="dashboard"), version)
    made = export(result.scenario, what)
    return made.filename, made.text
