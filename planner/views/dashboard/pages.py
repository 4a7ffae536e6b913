"""The main area for a state: the answer, and the panels of one tab."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from planner.files.errors import ScenarioError, refuse
from planner.mesh.job import legal_job
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.studies.common.repair import repair
from planner.views.dashboard.state import Offered, State, spelt
from planner.views.figures.style import Panel
from planner.views.figures.tabs import VIEWS, overview
from planner.views.report.html import Headline, part
from planner.views.report.pages import headline

TABS = (*VIEWS, "Plan", "Serving", "Search", "Launch")
WAITING = {  # the tabs that are slow as a whole
    "timeline": ("Streams and stages", "Tracing the step…"),
    "plan": ("The programme", "Simulating the calendar…"),
    "serving": ("Serving", "Simulating prefill and decode…"),
    "launch": ("Launch settings", "Writing them…"),
}


class Later(NamedTuple):
    """A slow part of a page, which the browser asks for once the rest is drawn."""

    part: str
    query: str
    meanwhile: Sequence[Panel] = ()


@dataclass(frozen=True)
class Page:
    problem: str
    remedy: dict[str, str]  # words, and the address that applies them
    headline: Headline
    actions: dict[str, str]
    downloads: dict[str, str]
    view: str
    tabs: dict[str, str]
    panels: Sequence[Panel]
    later: Later | None


class Pages:
    """Results are kept for the latest addresses, so a tab or a baseline costs no second simulation."""

    def __init__(self, offered: Offered) -> None:
        self.offered = offered
        self._simulated = lru_cache(maxsize=64)(self._simulate)

    def _simulate(self, query: str) -> Result:
        return simulate(legal_job(State.parse(query).read(self.offered)).scenario)

    def result(self, state: State) -> Result:
        return self._simulated(state.job.query)

    def legal_result(self, state: State) -> Result | None:
        try:
            return self.result(state)
        except ScenarioError:
            return None

    def baseline(self, state: State) -> Result | None:
        try:
            return self.result(State.parse(state.baseline)) if state.baseline else None
        except ScenarioError as error:
            raise ScenarioError(f"The baseline: {error}") from None

    def html(self, state: State, earlier: Sequence[State], problem: str) -> tuple[str, State]:
        """The page, and the state whose answer it shows: this one, or else the first good one of those `earlier`."""
        result = baseline = None
        for good in (state, *earlier, State()):
            try:
                result = self.result(good)
                break
            except ScenarioError as error:
                problem = problem or str(error)
        try:
            baseline = self.baseline(state)
        except ScenarioError as error:
            problem = problem or str(error)
        if state.view not in (views := [tab.lower() for tab in TABS]):
            problem = problem or str(refuse("view", state.view, "no such tab", views))
            state = replace(state, view=State.view)
        assert result
        return part("live", self._page(state, good.job, result, baseline, problem)), good.job

    def _page(self, state: State, good: State, result: Result, baseline: Result | None, problem: str) -> Page:
        shown = replace(good, view=state.view, baseline=state.baseline if baseline else "")
        actions = {"Back to it": shown.query} if good != state.job else {}
        actions |= {"Reset": replace(state, changes={}).query} if state.changes else {}
        actions |= {"Pin as baseline": replace(state, baseline=good.query).query}
        actions |= {"Unpin": replace(state, baseline="").query} if state.baseline else {}
        downloads = {name: f"/download/{name.lower()}{shown.query}" for name in ("Scenario", "Report")}
        tabs = {tab: replace(state, view=tab.lower()).query for tab in TABS}
        remedy = self._remedy(state) if good != state.job else {}
        panels, later = self._tab(state, shown, result, baseline)
        return Page(problem, remedy, headline(result, baseline), actions, downloads, state.view, tabs, panels, later)

    def _remedy(self, state: State) -> dict[str, str]:
        """What else would make the latest change legal."""
        with suppress(ScenarioError):
            if changes := repair(state.read(self.offered), next(reversed(list(state.changes)), "")):
                words = ", ".join(f"{key.partition('.')[2]} = {spelt(value)}" for key, value in changes.items())
                return {f"Set {words}": state.changed(changes).query}
        return {}

    def _tab(
        self, state: State, shown: State, result: Result, baseline: Result | None
    ) -> tuple[Sequence[Panel], Later | None]:
        if state.view == "overview":
            meanwhile = Panel("waiting", "Advice", "Simulating changes…")
            return overview(result, baseline), Later("advice", shown.query, [meanwhile])
        if state.view in WAITING:
            return (), Later(state.view, shown.query, [Panel("waiting", *WAITING[state.view])])
        if state.view == "search":
            return (), Later("search", state.query)
        return VIEWS[state.view.title()](result), None
