"""Every legal layout that a search may offer, as branches that are each a grid of the remaining axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from planner.files.errors import ScenarioError, refuse
from planner.mesh.job import MAX_MICROBATCHES, Job, check_hardware, legal_job
from planner.mesh.mesh import DENSE, EXPERT, min_gpus, widths
from planner.mesh.schedules import SCHEDULES, schedule_named
from planner.mesh.stages import check_pipeline
from planner.spec.scenario import Layout, Scenario
from planner.spec.search import VARIANTS
from planner.spec.values import divisors
from planner.studies.frameworks import support
from planner.workload.recompute import RecomputePolicy

MAX_LAYOUTS = 500_000_000
# The default limits, which any pin or limit on the axis replaces.
MOST_TP = 16
MOST_PP = 256
MOST_VPP = 16
LEAST_CP_TOKENS = 1024  # of a sequence, on one rank
MOST_TOKENS = 2**18  # of a microbatch of several sequences, on one rank
DEGREES = [f"layout.{key}" for key in ("tp", "etp", "pp", "cp", "mesh", "cp_mode", "sequence_parallel")]
OUTER = ("tp", "etp", "ep", "pp", "cp", "vpp", "micro_batch", "sharding", "schedule")

KeyValues = tuple[tuple[str, Any], ...]
Widths = list[tuple[int, int | None]]


class Shape(NamedTuple):
    cp: int
    micro_batch: int
    microbatches: int


class PipelineChoice(NamedTuple):
    schedule: str
    vpp: int


@dataclass(frozen=True)
class Branch:
    """Layouts that store the same weights on a rank before sharding. `variant` has the keys that are seldom varied."""

    variant: KeyValues
    tp: int
    etp: int
    ep: int
    pp: int
    sharding: str
    shapes: tuple[Shape, ...]

    @property
    def shared(self) -> bool:
        return ("mesh", "shared") in self.variant

    @property
    def layout(self) -> dict[str, Any]:
        return dict(self.variant, tp=self.tp, etp=self.etp, ep=self.ep, pp=self.pp, sharding=self.sharding)


class Space:
    """The layouts of a scenario that has no layout of its own."""

    def __init__(self, scenario: Scenario) -> None:
        check_hardware(scenario)
        self.scenario, self.search, self.gpus = scenario, scenario.search, scenario.cluster.gpus
        self.policies: list[RecomputePolicy] = list(self.search.recompute or support.policies(scenario))
        self.shardings, self.schedules = self._supported("sharding"), self._supported("schedule")
        for policy in self.policies:
            if not support.runs_policy(scenario, policy):
                raise self._not_run("recompute", policy)
        self.shapes, self.pipes, self.runs = cache(self._shapes), cache(self._pipes), cache(self._runs)
        self.refusal: ScenarioError | None = None  # why some branch is not legal
        self.barred: ScenarioError | None = None  # why the stack does not run some
        self._launches: dict[tuple[object, ...], bool] = {}

    def _supported(self, axis: str) -> tuple[str, ...]:
        offered: tuple[str, ...] = getattr(self.scenario.stack.supports, axis)
        for value in getattr(self.search, axis) or ():
            if value not in offered:
                raise self._not_run(axis, value)
        return getattr(self.search, axis) or offered

    def _not_run(self, axis: str, value: object) -> ScenarioError:
        stack = self.scenario.stack
        rule = f"the stack {stack.like} does not run it (stack.supports.{axis})"
        return refuse(f"search.{axis}", value, rule, getattr(stack.supports, axis))

    @cached_property
    def variants(self) -> list[KeyValues]:
        given = [[(key, value) for value in values] for key in VARIANTS if (values := getattr(self.search, key))]
        return list(product(*given))

    def _shapes(self, tp: int, pp: int) -> tuple[Shape, ...]:
        training, shapes = self.scenario.training, []
        ranks = self.gpus // (tp * pp)
        for cp in self.search.among("cp", divisors(ranks), max(1, training.seq_len // LEAST_CP_TOKENS)):
            each, left = divmod(training.global_batch, ranks // cp)
            if not left and (cp == 1 or training.seq_len % (2 * cp) == 0):
                sizes = self.search.among("micro_batch", divisors(each), max(1, MOST_TOKENS * cp // training.seq_len))
                shapes += [Shape(cp, size, each // size) for size in sizes if each // size <= MAX_MICROBATCHES]
        return tuple(shapes)

    def _pipes(self, pp: int) -> list[PipelineChoice]:
        """The schedules and chunk counts to try with `pp` stages."""
        names, pipes = [name for name in SCHEDULES if name in self.schedules], []
        for vpp in self.search.among("vpp", range(1, (self.scenario.model.layers + 2) // pp + 1), MOST_VPP):
            for name in names:
                if schedule_named(name, pp, vpp).worth_searching(vpp_asked_for=bool(self.search.vpp)):
                    pipes.append(PipelineChoice(name, vpp))
        return pipes

    def _runs(self, pp: int, pipe: PipelineChoice, microbatches: int) -> bool:
        layout = self.scenario.layout.model_copy(update={"pp": pp, **pipe._asdict()})
        try:
            check_pipeline(replace(self.scenario, layout=layout), microbatches)
        except ScenarioError:
            return False
        return schedule_named(pipe.schedule, pp, pipe.vpp).frameworks_run(microbatches)

    def branches(self, variants: list[KeyValues] | None = None) -> Iterator[Branch]:
        model, among, parts = self.scenario.model, self.search.among, divisors(self.gpus)
        widest = min(MOST_TP, self.scenario.system.gpus_per_domain)
        tps, pps = among("tp", divisors(model.heads), widest), among("pp", parts, MOST_PP)
        eps, etps = among("ep", divisors(model.experts or 1)), among("etp", parts if model.experts else [1], 1)
        for tp, pp in product(tps, pps):
            if self.gpus % (tp * pp) or not self.pipes(pp):
                continue
            shardings = [name for name in self.shardings if support.runs_sharding(self.scenario, name, pp)]
            for variant, ep, etp in product(variants or self.variants, eps, etps):
                for shapes in self._meshes(dict(variant, tp=tp, pp=pp, ep=ep, etp=etp)):
                    yield from (Branch(variant, tp, etp, ep, pp, sharding, shapes) for sharding in shardings)

    def _meshes(self, degrees: dict[str, Any]) -> list[tuple[Shape, ...]]:
        """The shapes, grouped by the expert groups that they give: in a shared mesh those depend on cp."""
        shapes = self.shapes(degrees["tp"], degrees["pp"])
        if not shapes or self.gpus % (degrees["pp"] * degrees["ep"] * degrees["etp"]):
            return []
        if degrees.get("mesh") != "shared":
            return [shapes]
        cps = dict.fromkeys(shape.cp for shape in shapes)
        whole = [cp for cp in cps if self.gpus % min_gpus(Layout.model_construct(cp=cp, **degrees)) == 0]
        return [tuple(shape for shape in shapes if shape.cp == cp) for cp in whole]

    def unmet(self) -> Iterator[tuple[str, object]]:
        """The user's choices that no layout has."""
        shards = ("dense_shard", "expert_shard")[: 1 + bool(self.scenario.model.experts)]
        if not any(isinstance(getattr(self.search, axis), tuple) for axis in (*OUTER, *shards)):
            return
        found: set[tuple[str, object]] = set()
        for b in self.branches():
            found.update(b.layout.items())
            if self.search.dense_shard or self.search.expert_shard:
                found.update(item for pair in self.shard_widths(b) for item in zip(shards, pair, strict=False))
            for shape, pipe in product(b.shapes, self.pipes(b.pp)):
                if self.runs(b.pp, pipe, shape.microbatches):
                    found.update(zip((*shape._fields, *pipe._fields), (*shape, *pipe), strict=True))
        for axis in (*OUTER, *shards) if found else ():
            given = getattr(self.search, axis)
            yield from ((axis, v) for v in (given if isinstance(given, tuple) else ()) if (axis, v) not in found)

    def check_size(self) -> None:
        """Counts every pair of shard widths with every schedule, so some of what it counts is not legal."""
        ways = cache(lambda ranks: len(divisors(ranks)))
        meshes: list[KeyValues] = [(("mesh", mesh),) for mesh in self.search.mesh or ("independent",)]
        size = len(self.variants) // len(meshes) * len(self.policies)
        size *= sum(
            len(b.shapes)
            * len(self.pipes(b.pp))
            * math.prod(
                1 if b.sharding == "ddp" else ways(self.gpus // (b.pp * inner))
                for inner in (b.tp, *[b.ep * b.etp] * bool(self.scenario.model.experts))
            )
            for b in self.branches(meshes)
        )
        if size > MAX_LAYOUTS:
            raise ScenarioError(
                f"The search has about {size:,} layouts, and the limit is {MAX_LAYOUTS:,}. "
                "Pin or limit some axes, such as search.pp.max = 16 or search.sharding = fsdp."
            )

    def job(self, branch: Branch, shape: Shape, **layout: Any) -> Job:
        scenario = self.scenario
        return legal_job(
            replace(
                scenario,
                layout=scenario.layout.model_copy(update=branch.layout | {"cp": shape.cp} | layout),
                training=scenario.training.model_copy(update={"micro_batch": shape.micro_batch}),
            )
        )

    def launches(self, branch: Branch, shape: Shape) -> bool:
        """Whether the framework has these degrees. Its limits on widths and schedules are met layout by layout."""
        if not self.scenario.stack.supports.limits_of:
            return True
        if (key := (*branch.layout.values(), shape.cp)) not in self._launches:
            barred = [gap for gap in support.obstacles(self.job(branch, shape)) if gap.key in DEGREES]
            self._launches[key] = not barred
            for gap in barred[:1]:
                self.barred = refuse(gap.key, gap.value, f"{self.scenario.stack.like} does not run it: {gap.reason}")
        return self._launches[key]

    def shard_widths(self, branch: Branch) -> Widths:
        """The legal pairs of dense and expert shard widths, narrowest first. A dense model has no expert width."""
        try:
            mesh = self.job(branch, branch.shapes[0]).mesh
        except ScenarioError as error:
            self.refusal = error
            return []
        dense, expert = mesh.pool(DENSE), mesh.pool(EXPERT)
        ddp = branch.sharding == "ddp"
        wide = self.search.among("dense_shard", [1] if ddp else widths(dense))
        if not self.scenario.model.experts:
            return [(d, None) for d in wide if not branch.shared or ddp or d * expert.size % dense.size == 0]
        free = ddp or (self.scenario.stack.supports.two_replica_counts and not branch.shared)
        pairs = product(wide, self.search.among("expert_shard", [1] if ddp else widths(expert)))
        return [(d, e) for d, e in pairs if free or dense.size // d == expert.size // e]
