"""A search problem: one scenario with its layout taken out, to be searched at any GPU count."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

from planner.files.errors import ScenarioError, refuse, shown
from planner.files.read import plain
from planner.files.tree import Tree, flattened
from planner.mesh.job import Job
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.cached import cached_property
from planner.spec.loading.aliases import resolve_override_aliases
from planner.spec.loading.scenario import Source, changed, read_scenario
from planner.spec.scenario import OFFLOADS, Layout, Scenario
from planner.spec.search import AXES, KEYS, is_chosen_by_search
from planner.studies.common.progress import StatusCallback
from planner.studies.frameworks import support
from planner.studies.frameworks.launchable import Base, bases_for, with_implied_settings
from planner.studies.search import seeds
from planner.studies.search.bounds.cache import LoadCache
from planner.studies.search.branch_and_bound import BranchAndBound
from planner.studies.search.limits import Limits
from planner.studies.search.space import Space
from planner.studies.search.tree import SearchTree
from planner.workload.legality import legal_job

PIN_OF_KEY = {key: f"search.{axis}" for axis, key in KEYS.items()}


def _overrides_as_pins(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides, with each one of a key that the search chooses turned into a pin under `[search]`."""
    pinned = {}
    for name, given in overrides.items():
        settings = {name: given}
        if name in ("layout", "training") and isinstance(given, Mapping):
            settings = flattened({name: dict(given)})
        for key, value in settings.items():
            if is_chosen_by_search(key) and key not in PIN_OF_KEY and value != "auto":
                raise refuse(key, value, "the search leaves it at its default. Set it on the winner", ['"auto"'])
            pinned[PIN_OF_KEY.get(key, key)] = value
    return pinned


def _read(source: Source | Scenario, overrides: Mapping[str, Any] | None, chooses_gpus: bool) -> Scenario:
    """The scenario as the user gave it, with the pins that the overrides stand for."""
    overrides = resolve_override_aliases(plain(overrides or {}))
    if chooses_gpus and "cluster.gpus" in overrides:
        raise ScenarioError("cluster.gpus: `size` chooses it. Leave it out, or use `search` for a given count.")
    overrides = _overrides_as_pins(overrides)
    if chooses_gpus:
        overrides["cluster.gpus"] = 1  # a scenario cannot be read without one
    scenario = changed(source, overrides) if isinstance(source, Scenario) else read_scenario(source, overrides)
    for key, value in scenario.simulation:
        if value:
            raise ScenarioError(f"simulation.{key}: a search does not simulate every rank. Set it on the winner.")
    return scenario


def own_layout_keys(scenario: Scenario) -> Tree:
    """The keys that the scenario sets and a search would choose, with their values."""
    return {key: value for key, value in flattened(scenario.written).items() if is_chosen_by_search(key)}


class SearchProblem:
    """What `search` and `size` start from. With `chooses_gpus`, the scenario's GPU count is taken out too."""

    given: Scenario
    """As the user gave it."""
    scenario: Scenario
    """With every searched key back at its default."""
    own_keys: Tree
    """The searched keys that the user's scenario had set, with their values."""
    limits: Limits
    """A GPU's capacity less the headroom."""
    to: str | None = None
    """The export target whose layouts alone are searched."""
    changes: tuple[str, ...]
    """What had to change in the scenario for that target, or else the stack's own framework, to run it."""

    def __init__(
        self,
        source: Source | Scenario,
        overrides: Mapping[str, Any] | None,
        progress: StatusCallback | None,
        chooses_gpus: bool = False,
    ) -> None:
        self.given = _read(source, overrides, chooses_gpus)
        self.own_keys = own_layout_keys(self.given)
        without_layout = changed(self.given, dict.fromkeys(self.own_keys, "auto"))
        self._unchanged = changed(without_layout, support.required_layout(without_layout))
        base = with_implied_settings(self._unchanged)
        self.scenario, self.changes = base.scenario, _in_words(base)
        self.limits = Limits(self.scenario.system.memory_gib * (1 - self.scenario.search.headroom))
        self.loads = LoadCache(self.space(self.scenario.cluster.gpus))
        self.progress: StatusCallback = progress or (lambda _: None)

    @property
    def pins(self) -> list[str]:
        """The keys of `[search]` that pin or limit an axis."""
        return [f"search.{axis}" for axis in AXES if getattr(self.scenario.search, axis)]

    @property
    def own_layout(self) -> Layout | None:
        """The user's `[layout]`, if there was one."""
        return self.given.layout if self.given.written["layout"] else None

    @cached_property
    def own_result(self) -> Result | None:
        """The user's scenario, if it had a layout and that was legal."""
        if self.own_layout is None:
            return None
        try:
            return simulate(self.given)
        except ScenarioError:
            return None

    # Offload

    @cached_property
    def with_each_offload(self) -> list["SearchProblem"]:
        """This problem, and then one for each legal way to add parts of `search.offload`, the fewest parts first."""
        own, framework = self.given.training.offload, self.scenario.stack.supports.limits_of
        free = [part for part in self.given.search.offload if part not in own]
        problems = [self]
        for added in (parts for count in range(len(free)) for parts in combinations(free, count + 1)):
            offload = [part for part in OFFLOADS if part in own or part in added]
            with suppress(ScenarioError):
                problem = SearchProblem(changed(self.given, {"training.offload": offload}), None, self.progress)
                if not framework or problem._offload_runs_on(framework):
                    problems.append(problem)
        return problems

    def _offload_runs_on(self, to: str) -> bool:
        changes = [change for base in bases_for(self._unchanged, to) for change in base.changes]
        return not any(change.key.startswith("training.offload") for change in changes)

    # Export targets

    def for_target(self, to: str) -> list["SearchProblem"]:
        """The problem on each stack that stands for an export target, with each offload that the target has.

        Raises if the target cannot run the model.
        """
        offloading = [one for one in self.with_each_offload[1:] if one._offload_runs_on(to)]
        return [problem for one in (self, *offloading) for problem in one._on_stacks_of(to)]

    def _on_stacks_of(self, to: str) -> list["SearchProblem"]:
        problems = []
        for base in bases_for(self._unchanged, to):
            problem = copy.copy(self)
            problem.scenario, problem.to = base.scenario, to
            problem.changes = _in_words(base)
            problem.progress = lambda status: self.progress(f"for {to}, {status}")
            if base.changes or self.changes or self.scenario.stack.supports.limits_of not in ("", to):
                problem.loads = LoadCache(problem.space(base.scenario.cluster.gpus))
            problems.append(problem)
        return problems

    def is_a_search_for(self, to: str) -> bool:
        """Whether this problem's layouts are those that an export target runs as they are."""
        if self.to or self.scenario.stack.supports.limits_of != to:
            return self.to == to
        return self._suits(to)

    def includes_search_for(self, to: str) -> bool:
        """Whether the layouts that an export target runs are among this problem's, on the same stack."""
        return not self.to and not self.scenario.stack.supports.limits_of and self._suits(to)

    def _suits(self, to: str) -> bool:
        try:
            return not any(base.changes for base in bases_for(self.scenario, to))
        except ScenarioError:
            return False

    # GPU counts

    def space(self, gpus: int) -> Space:
        cluster = self.scenario.cluster.model_copy(update={"gpus": gpus})
        return Space(replace(self.scenario, cluster=cluster), self.to)

    def has_layouts(self, gpus: int) -> bool:
        return self.space(gpus).has_layouts()

    def solver(self, gpus: int, limits: Limits) -> BranchAndBound:
        """The branch and bound over the layouts on a GPU count that may be within the limits, before any work."""
        space = self.space(gpus)
        space.check_size()
        self.progress(f"{gpus:,} GPUs: bounding")
        scenario = changed(self.scenario, {"cluster.gpus": gpus})
        return BranchAndBound(scenario, SearchTree(space, self.loads, limits), self.progress)

    def seed(self, solver: BranchAndBound) -> None:
        """Give a solver its first incumbents. With any pin, they come only from its own tree."""
        if not self.pins:
            if self.own_layout and (job := _job_that_runs(solver, self.own_keys)):
                solver.offer(job, is_free=True)
            for layout in seeds.published_layouts(solver.scenario):
                if solver.spent < solver.budget / 2 and (job := _job_that_runs(solver, layout)):
                    solver.offer(job)
        if not solver.simulated.ranked(self.limits):
            solver.start_from(seeds.first_branches(solver.tree), self.limits)


def _job_that_runs(solver: BranchAndBound, layout: Tree) -> Job | None:
    """The solver's scenario with a layout, if that is legal, and the stack and the framework run it."""
    space = solver.tree.space
    try:
        job = space.as_launched(legal_job(changed(solver.scenario, layout)))
    except ScenarioError:
        return None
    return job if space.supports(job) else None


def _in_words(base: Base) -> tuple[str, ...]:
    return tuple(
        f"{change.key} = {shown(change.value)}" + (", which changes the numerics" * (change in base.changed_numerics))
        for change in base.changes
    )
