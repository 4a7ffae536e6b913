"""The answer of each command for a state. Answers are kept, so that another tab or a baseline needs no new work."""

from dataclasses import replace
from typing import NamedTuple

from planner.files.errors import ScenarioError
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading import phases
from planner.spec.loading.scenario import phases_of
from planner.studies.assumptions.result import Sensitivity
from planner.studies.assumptions.sensitivity import sensitivity
from planner.studies.programme.failures import goodput_by_size
from planner.studies.programme.plan import plan
from planner.studies.programme.result import Plan
from planner.studies.search.result import SearchResult
from planner.studies.serving.inference import inference
from planner.studies.serving.result import Serving, ServingSearch
from planner.studies.serving.search import search_scenario
from planner.views.dashboard.diagnoses import Diagnoses
from planner.views.dashboard.searches import Searches
from planner.views.dashboard.shelf import Shelf
from planner.views.dashboard.state import LocalScenarios, State
from planner.views.figures.plan import GoodputCurves, largest_phase
from planner.workload.legality import legal_job

ONLY_SERVED = "This scenario only serves its model, and so has no training step."

Answer = Result | Plan | Serving


class Baseline(NamedTuple):
    """The pinned job's answer in one view, or why it has none there. Both are empty if nothing is pinned."""

    answer: Answer | None = None
    why_none: str = ""


class Answers:
    def __init__(self, offered: LocalScenarios, shelf: Shelf | None = None) -> None:
        self.offered = offered
        self.shelf = shelf or Shelf()
        self.diagnoses = Diagnoses(offered, self.shelf)
        self.searches = Searches(offered, self.shelf)

    def for_view(self, state: State) -> Answer:
        """What the state's view is about. The Plan view of a scenario without a length still shows its step."""
        if state.view == "serving":
            return self.serving(state)
        if state.is_only_served(self.offered):
            raise ScenarioError(ONLY_SERVED)
        if state.view == "plan" and self._has_length(state):
            return self.plan(state)
        return self.result(state)

    def baseline_for_view(self, state: State) -> Baseline:
        if not state.baseline:
            return Baseline()
        try:
            pinned = State.parse(state.baseline).in_view(state.view)
            answer = self.for_view(pinned)
        except ScenarioError as error:
            return Baseline(why_none=str(error))
        return Baseline(answer)

    def result(self, state: State) -> Result:
        return self.shelf.kept(f"step{state.job.query}", lambda: simulate(legal_job(state.read(self.offered)).scenario))

    def legal_result(self, state: State) -> Result | None:
        """The result, or None if the state's scenario is illegal."""
        try:
            return self.result(state)
        except ScenarioError:
            return None

    def search(self, state: State) -> SearchResult | None:
        """The state's search, if it has had one, against the layout that the state has now."""
        found = self.searches.found(state)
        return replace(found, own=self.legal_result(state)) if found else None

    def baseline(self, state: State) -> Result | None:
        if not state.baseline:
            return None
        try:
            return self.result(State.parse(state.baseline))
        except ScenarioError as error:
            raise ScenarioError(f"The baseline: {error}") from None

    def _has_length(self, state: State) -> bool:
        scenario = state.read(self.offered)
        return bool(scenario.training.tokens or scenario.rl or "phase" in scenario.written)

    def plan(self, state: State) -> Plan:
        return self.shelf.kept(f"plan{state.job.query}", lambda: self._plan(state))

    def _plan(self, state: State) -> Plan:
        """An illegal phase is refused before any is planned. The changes are overrides, which the warnings name."""
        for name, phase in phases_of(state.read(self.offered)).items():
            if not phase.rl:
                with phases.inside(name):
                    legal_job(phase)
        return plan(*state.inputs(self.offered))

    def goodput(self, state: State, programme: Plan) -> GoodputCurves:
        """The curves of the state's plan."""
        return self.shelf.kept(f"goodput{state.job.query}", lambda: goodput_by_size(largest_phase(programme).exposure))

    def serving(self, state: State) -> Serving:
        return self.shelf.kept(f"serving{state.job.query}", lambda: inference(*state.inputs(self.offered)))

    def deployments(self, state: State) -> ServingSearch:
        """The cheapest ways to serve the state's load, with no key pinned."""
        scenario = state.in_view("serving").read_for_view(self.offered)
        return self.shelf.kept(f"deployments{state.job.query}", lambda: search_scenario(scenario))

    def rl_modes(self, state: State) -> Plan:
        return self.shelf.kept(f"modes{state.job.query}", lambda: plan(*state.inputs(self.offered), rl_modes=True))

    def sensitivity(self, state: State) -> Sensitivity:
        """Of the state's job or, if another is pinned, of the choice between that one and this."""
        scenario = self.result(state).scenario
        pinned = self.baseline(state)
        if pinned is None or State.parse(state.baseline).job == state.job:
            return self.shelf.kept(f"sensitivity{state.job.query}", lambda: sensitivity(scenario))
        key = f"sensitivity{state.job.query} against {state.baseline}"
        return self.shelf.kept(key, lambda: sensitivity(pinned.scenario, versus=scenario))
