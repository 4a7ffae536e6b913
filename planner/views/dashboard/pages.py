"""The dashboard's main area for a state: the headline, and the panels of the open tab."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from planner.files.errors import ScenarioError, refuse
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.studies.assumptions.result import Sensitivity
from planner.studies.assumptions.sensitivity import sensitivity
from planner.studies.common.repair import repair
from planner.studies.step.mesh_study import empty_grid, with_next_cell
from planner.studies.step.mesh_study_result import MeshGrid
from planner.studies.step.optimizer_study import study_optimizer
from planner.views.dashboard.diagnoses import Diagnoses
from planner.views.dashboard.state import LocalScenarios, State, setting_text
from planner.views.figures import mesh_grid, tabs
from planner.views.figures.panel import Panel
from planner.views.report.html import Headline, fragment
from planner.views.report.pages import step_headline
from planner.workload.legality import legal_job

TABS = (
    "Overview",
    "Timeline",
    "Optimizer",
    "Mesh",
    "Network",
    "Sensitivity",
    "Plan",
    "Serving",
    "Search",
    "Launch",
    "Diagnosis",
)
VIEWS = [tab.lower() for tab in TABS]  # as an address names them
MESH_GRIDS_KEPT = 8
SENSITIVITIES_KEPT = 8
# What is shown while a deferred part is being computed.
PLACEHOLDERS = {
    "advice": Panel("waiting", "Advice", "Simulating changes…"),
    "timeline": Panel("waiting", "Streams and stages", "Tracing the step…"),
    "mesh": Panel("waiting", mesh_grid.TITLE, "Simulating shard widths…"),
    "sensitivity": Panel("waiting", "What the cost turns on", "Varying each assumption…"),
    "plan": Panel("waiting", "The programme", "Simulating the calendar…"),
    "serving": Panel("waiting", "Serving", "Simulating prefill and decode…"),
    "launch": Panel("waiting", "Launch settings", "Writing them…"),
    "diagnosis": Panel("waiting", "Diagnosis", "Simulating each cause…"),
}


class DeferredPart(NamedTuple):
    """A slow part of a page, which the browser asks for once the rest is drawn."""

    part: str
    query: str
    placeholder: Sequence[Panel] = ()


@dataclass(frozen=True)
class Page:
    """What the `live` macro of parts.html draws. Each dictionary has an address for each label."""

    problem: str
    remedy: dict[str, str]
    headline: Headline
    actions: dict[str, str]
    downloads: dict[str, str]
    view: str
    tabs: dict[str, str]
    panels: Sequence[Panel]
    deferred: DeferredPart | None


class Pages:
    """Renders states. It caches the latest results, so that another tab or a baseline needs no second simulation."""

    def __init__(self, offered: LocalScenarios) -> None:
        self.offered = offered
        self._cached_result = lru_cache(maxsize=64)(self._simulate)
        self._cached_sensitivity = lru_cache(maxsize=SENSITIVITIES_KEPT)(self._vary)
        self.diagnoses = Diagnoses(offered)
        self._mesh_grids: dict[str, MeshGrid] = {}

    def _simulate(self, query: str) -> Result:
        scenario = State.parse(query).read(self.offered)
        return simulate(legal_job(scenario).scenario)

    def result(self, state: State) -> Result:
        return self._cached_result(state.job.query)

    def _vary(self, query: str, baseline_query: str) -> Sensitivity:
        scenario = self._cached_result(query).scenario
        if baseline_query in ("", query):
            return sensitivity(scenario)
        return sensitivity(self._cached_result(baseline_query).scenario, versus=scenario)

    def sensitivity(self, state: State) -> Sensitivity:
        """Of the state's job or, if another is pinned, of the choice between that one and this."""
        baseline_query = State.parse(state.baseline).job.query if self.baseline(state) else ""
        return self._cached_sensitivity(state.job.query, baseline_query)

    def mesh_grid(self, state: State, work_s: float) -> MeshGrid:
        """The state's grid after about `work_s` more of simulating. The first call stops at the scenario's own cell."""
        result = self.result(state)
        grid = self._mesh_grids.pop(state.job.query, None)
        if grid is None:
            grid = with_next_cell(result.scenario, empty_grid(result))
        else:
            deadline_s = time.monotonic() + work_s
            while not grid.is_complete and time.monotonic() < deadline_s:
                grid = with_next_cell(result.scenario, grid)
        latest = list(self._mesh_grids.items())[-MESH_GRIDS_KEPT:]
        self._mesh_grids = dict(latest) | {state.job.query: grid}
        return grid

    def legal_result(self, state: State) -> Result | None:
        """The result, or None if the state's scenario is illegal."""
        try:
            return self.result(state)
        except ScenarioError:
            return None

    def baseline(self, state: State) -> Result | None:
        if not state.baseline:
            return None
        try:
            return self.result(State.parse(state.baseline))
        except ScenarioError as error:
            raise ScenarioError(f"The baseline: {error}") from None

    def html(self, state: State, fallbacks: Sequence[State], problem: str) -> tuple[str, State]:
        """The main area, and the state whose result it shows: this one, or else the first legal one of `fallbacks`.

        The page gives one message: `problem` if there is one, or else the first error that is met here.
        """
        good, result, error_text = self._first_legal([state, *fallbacks, State()])
        problem = problem or error_text
        baseline = None
        try:
            baseline = self.baseline(state)
        except ScenarioError as error:
            problem = problem or str(error)
        if state.view not in VIEWS:
            problem = problem or str(refuse("view", state.view, "no such tab", VIEWS))
            state = replace(state, view=State.view)
        page = self._page(state, good, result, baseline, problem)
        return fragment("live", page), good

    def _first_legal(self, states: Sequence[State]) -> tuple[State, Result, str]:
        """The job of the first state that is legal, its result, and the error of the first that is not."""
        first_error = ""
        for state in states:
            try:
                return state.job, self.result(state), first_error
            except ScenarioError as error:
                first_error = first_error or str(error)
        raise AssertionError(f"not even the default scenario is legal: {first_error}")

    def _page(self, state: State, good: State, result: Result, baseline: Result | None, problem: str) -> Page:
        """`state` is what was asked for, and `good` is the job whose `result` is drawn."""
        drawn = replace(good, view=state.view, baseline=state.baseline if baseline else "", measured=state.measured)
        remedy = {}
        actions = {}
        if good != state.job:
            remedy = self._remedy(state)
            actions["Back to it"] = drawn.query
        if state.changes:
            actions["Reset"] = replace(state, changes={}).query
        actions["Pin as baseline"] = replace(state, baseline=good.query).query
        if state.baseline:
            actions["Unpin"] = replace(state, baseline="").query
        return Page(
            problem=problem,
            remedy=remedy,
            headline=step_headline(result, baseline),
            actions=actions,
            downloads={"Scenario": f"/download/scenario{drawn.query}", "Report": f"/download/report{drawn.query}"},
            view=state.view,
            tabs={tab: replace(state, view=tab.lower()).query for tab in TABS},
            panels=_immediate_panels(state.view, result, baseline),
            deferred=_deferred_part(state, drawn),
        )

    def _remedy(self, state: State) -> dict[str, str]:
        """A link to the further changes that would make the latest change legal, if there are any."""
        latest_key = next(reversed(list(state.changes)), "")
        try:
            changes = repair(state.read(self.offered), latest_key)
        except ScenarioError:
            return {}
        if not changes:
            return {}
        settings = ", ".join(f"{key.partition('.')[2]} = {setting_text(value)}" for key, value in changes.items())
        return {f"Set {settings}": state.changed(changes).query}


def _immediate_panels(view: str, result: Result, baseline: Result | None) -> list[Panel]:
    """The panels that are quick enough to come with the page. Only what the open tab needs is simulated."""
    match view:
        case "overview":
            return tabs.overview_tab(result, baseline)
        case "optimizer":
            return tabs.optimizer_tab(result, study_optimizer(result.scenario))
        case "mesh":
            return tabs.mesh_tab(result)
        case "network":
            return tabs.network_tab(result)
        case "timeline" | "sensitivity" | "plan" | "serving" | "search" | "launch" | "diagnosis":
            return []
    raise ValueError(f"unknown view {view!r}")


def _deferred_part(state: State, drawn: State) -> DeferredPart | None:
    if state.view == "search":  # a search replaces the layout, so it can start from a state that is illegal
        return DeferredPart("search", state.query)
    part = "advice" if state.view == "overview" else state.view
    if part not in PLACEHOLDERS:
        return None
    return DeferredPart(part, drawn.query, [PLACEHOLDERS[part]])
