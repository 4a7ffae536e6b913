"""A search problem: one scenario with its layout taken out, to be searched at any GPU count."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.files.read import plain
from planner.files.tree import flattened
from planner.spec.loading.aliases import resolve_override_aliases
from planner.spec.loading.scenario import Source, changed, read_scenario
from planner.spec.scenario import Layout, Scenario
from planner.spec.search import AXES, KEYS
from planner.studies.common.progress import StatusCallback
from planner.studies.search.bounds.cache import LoadCache
from planner.studies.search.branch_and_bound import BranchAndBound
from planner.studies.search.candidates import Limits
from planner.studies.search.screen import screen
from planner.studies.search.space import Space
from planner.workload.legality import legal_job

# The keys that a search chooses or leaves at their defaults, whatever the scenario says.
SEARCHED_KEYS = (
    *(f"layout.{key}" for key in Layout.model_fields),
    "training.micro_batch",
    "training.recompute",
    "training.recompute_layers",
)
PIN_OF_KEY = {key: f"search.{axis}" for axis, key in KEYS.items()}


def _overrides_as_pins(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides, with each one of a key that the search chooses turned into a pin under `[search]`."""
    pinned = {}
    for name, given in overrides.items():
        settings = {name: given}
        if name in ("layout", "training") and isinstance(given, Mapping):
            settings = flattened({name: dict(given)})
        for key, value in settings.items():
            if key in SEARCHED_KEYS and key not in PIN_OF_KEY and value != "auto":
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


class SearchProblem:
    """What `search` and `size` start from. With `chooses_gpus`, the scenario's GPU count is taken out too."""

    scenario: Scenario
    """With every searched key back at its default."""
    replaced_keys: list[str]
    """The searched keys that the user's scenario had set."""
    own_layout: Layout | None
    """The user's `[layout]`, if there was one."""
    own_scenario: Scenario | None
    """The user's scenario, if it had a layout and that was legal."""
    memory_gib: float
    """A GPU's capacity less the headroom."""

    def __init__(
        self,
        source: Source | Scenario,
        overrides: Mapping[str, Any] | None,
        progress: StatusCallback | None,
        chooses_gpus: bool = False,
    ) -> None:
        given = _read(source, overrides, chooses_gpus)
        self.replaced_keys = [key for key in flattened(given.written) if key in SEARCHED_KEYS]
        self.scenario = changed(given, dict.fromkeys(self.replaced_keys, "auto"))
        self.own_layout = None
        self.own_scenario = None
        if given.written["layout"]:
            self.own_layout = given.layout
            with suppress(ScenarioError):
                self.own_scenario = legal_job(given).scenario
        self.memory_gib = self.scenario.system.memory_gib * (1 - self.scenario.search.headroom)
        self.loads = LoadCache(self.space(self.scenario.cluster.gpus))
        self._progress: StatusCallback = progress or (lambda _: None)

    @property
    def pins(self) -> list[str]:
        """The keys of `[search]` that pin or limit an axis."""
        return [f"search.{axis}" for axis in AXES if getattr(self.scenario.search, axis)]

    def space(self, gpus: int) -> Space:
        cluster = self.scenario.cluster.model_copy(update={"gpus": gpus})
        return Space(replace(self.scenario, cluster=cluster))

    def has_layouts(self, gpus: int) -> bool:
        return self.space(gpus).has_layouts()

    def solver(
        self,
        gpus: int,
        limits: Limits,
        keep_near_misses: bool = False,
        parallel: bool = False,
    ) -> BranchAndBound:
        """Screen the layouts on a GPU count, and return the branch and bound over them, with nothing simulated yet."""
        space = self.space(gpus)
        space.check_size()
        self._progress(f"{gpus:,} GPUs: screening")
        scenario = changed(self.scenario, {"cluster.gpus": gpus})
        candidates = screen(space, self.loads, limits, keep_near_misses, parallel)
        return BranchAndBound(scenario, candidates, self._progress)
