"""One scenario without its layout, to be searched at any GPU count."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner.files.errors import ScenarioError, either, refuse
from planner.files.read import plain
from planner.files.tree import flattened
from planner.mesh.job import legal_job
from planner.sim.result import Result
from planner.spec.loading.aliases import respelt_overrides
from planner.spec.loading.scenario import Source, changed, read_scenario
from planner.spec.scenario import Layout, Scenario
from planner.spec.search import AXES, KEYS, VARIANTS
from planner.studies.common.progress import StatusCallback
from planner.studies.frameworks import support
from planner.studies.search import space as defaults
from planner.studies.search.bounds.cache import LoadCache
from planner.studies.search.branch_and_bound import BranchAndBound
from planner.studies.search.screen import Limits, screen
from planner.studies.search.space import Space

CHOSEN = (*(f"layout.{key}" for key in Layout.model_fields), "training.micro_batch", "training.recompute")
CHOSEN += ("training.recompute_layers",)
PINS = {key: f"search.{axis}" for axis, key in KEYS.items()}


def _as_pins(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Whoever overrides a key that the search chooses means to pin it."""
    pinned = {}
    for key, value in overrides.items():
        table = key in ("layout", "training") and isinstance(value, Mapping)
        for name, item in (flattened({key: dict(value)}) if table else {key: value}).items():
            if name in CHOSEN and name not in PINS and item != "auto":
                raise refuse(name, item, "the search leaves it at its default. Set it on the winner", ['"auto"'])
            pinned[PINS.get(name, name)] = item
    return pinned


class SearchProblem:
    """`own` is the scenario as it was written, if it had a legal layout."""

    def __init__(
        self,
        source: Source | Scenario,
        overrides: Mapping[str, Any] | None,
        progress: StatusCallback | None,
        any_count: bool = False,
    ) -> None:
        overrides = respelt_overrides(plain(overrides or {}))
        if any_count and "cluster.gpus" in overrides:
            raise ScenarioError("cluster.gpus: `size` chooses it. Leave it out, or use `search` for a given count.")
        overrides = _as_pins(overrides) | ({"cluster.gpus": 1} if any_count else {})
        given = changed(source, overrides) if isinstance(source, Scenario) else read_scenario(source, overrides)
        if asked := [key for key, value in given.simulation if value]:
            raise ScenarioError(f"simulation.{asked[0]}: a search does not simulate every rank. Set it on the winner.")
        self.replaced = [key for key in flattened(given.written) if key in CHOSEN]
        self.scenario = changed(given, dict.fromkeys(self.replaced, "auto"))
        self.own: Scenario | None = None
        self.own_layout = given.layout if given.written["layout"] else None
        with suppress(ScenarioError):
            self.own = legal_job(given).scenario if self.own_layout else None
        self.progress: StatusCallback = progress or (lambda _: None)
        self.tables = LoadCache(self.space(self.scenario.cluster.gpus))
        self.memory_gib = self.scenario.system.memory_gib * (1 - self.scenario.search.headroom)

    def space(self, gpus: int) -> Space:
        cluster = self.scenario.cluster.model_copy(update={"gpus": gpus})
        return Space(replace(self.scenario, cluster=cluster))

    def is_legal(self, gpus: int) -> bool:
        space = self.space(gpus)
        return any(
            space.shard_widths(b)
            and any(
                space.runs(b.pp, p, s.microbatches) and space.launches(b, s)
                for p in space.pipes(b.pp)
                for s in b.shapes
            )
            for b in space.branches()
        )

    def hunt(self, gpus: int, limits: Limits, near: bool = False, parallel: bool = False) -> BranchAndBound:
        space = self.space(gpus)
        space.check_size()
        self.progress(f"{gpus:,} GPUs: screening")
        scenario = changed(self.scenario, {"cluster.gpus": gpus})
        return BranchAndBound(scenario, screen(space, self.tables, limits, near, parallel), self.progress)

    @property
    def pins(self) -> list[str]:
        return [f"search.{axis}" for axis in AXES if getattr(self.scenario.search, axis)]

    def left_out(self) -> Iterator[str]:
        """What the search did not try, in a few words each."""
        search, stack, model = self.scenario.search, self.scenario.stack, self.scenario.model
        limits = {
            "tp": f"tp over {min(defaults.MOST_TP, self.scenario.system.gpus_per_domain)}",
            "vpp": f"vpp over {defaults.MOST_VPP}",
            "cp": f"cp that leaves a rank under {defaults.LEAST_CP_TOKENS:,} tokens of a sequence",
            "micro_batch": f"microbatches over {defaults.MOST_TOKENS:,} tokens a rank",
            "recompute": "some lists of modules to recompute",
        } | ({"etp": "etp over 1"} if model.experts else {})
        yield from (words for axis, words in limits.items() if not getattr(search, axis))
        fixed = [key for key in VARIANTS if not getattr(search, key)]
        yield f"other values of {either([*fixed, 'stage_layers', 'recompute_layers'])}"
        if stack.like != "custom":
            yield f"what the stack {stack.like or 'of this profile'} cannot run"
        if self.pins:
            yield f"what {either(self.pins)} rules out"

    def notes(self, winner: Result | None) -> Iterator[str]:
        if winner:
            for axis, value in self.space(gpus := winner.scenario.cluster.gpus).unmet():
                yield f"No legal layout on {gpus:,} GPUs has search.{axis} = {value}."
            if switches := [gap.key for gap in support.gaps(legal_job(winner.scenario))]:
                framework = self.scenario.stack.supports.limits_of
                yield f"{framework} cannot express {either(switches)} as set here; `planner export` gives the cost."
        if self.replaced:
            keys = ", ".join(key.partition(".")[2] for key in self.replaced)
            yield f"The scenario's own {keys} did not bind the search. To pin one, set it under [search]."
        if self.scenario.search.expert_shard and not self.scenario.model.experts:
            yield "search.expert_shard: no effect with a dense model."
        yield f"Left out: {'; '.join(self.left_out())}."
