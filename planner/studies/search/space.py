"""The search space: every legal layout that a search may offer.

It is split into branches. Within a branch, layouts form a grid of batch shapes, pipelines, activation checkpointing
policies and shard widths. A family is the layouts that differ only in their shard widths.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from planner.files.errors import ScenarioError, refuse
from planner.mesh.job import Job
from planner.mesh.mesh import DENSE, EXPERT, min_gpus, widths
from planner.mesh.schedules import SCHEDULES, schedule_named
from planner.mesh.stages import check_pipeline
from planner.spec.cached import cached_property
from planner.spec.scenario import Layout, Scenario
from planner.spec.search import KEYS, VARIANTS
from planner.spec.values import divisors
from planner.studies.frameworks import support
from planner.studies.frameworks.launchable import obstacles, with_derived_layout
from planner.studies.frameworks.limits import framework_named
from planner.studies.frameworks.unsupported import Unsupported
from planner.workload.finetuning_rules import check_lora, check_offload, offload_allows
from planner.workload.legality import MAX_MICROBATCHES, broken_split, check_hardware, largest_degree, legal_job
from planner.workload.recompute import RecomputePolicy

MAX_LAYOUTS = 500_000_000

# The default limits. Any pin or limit that the user puts on an axis replaces its default.
DEFAULT_MAX_TP = 16
DEFAULT_MAX_PP = 256
DEFAULT_MAX_VPP = 16
DEFAULT_MIN_CP_TOKENS = 1024  # of one sequence, on one rank
DEFAULT_MAX_MICROBATCH_TOKENS = 2**18  # on one rank, where a microbatch has several sequences

# A framework's limit on one of these keys holds for every pipeline and shard width.
DEGREE_KEYS = [f"layout.{key}" for key in ("tp", "etp", "pp", "cp", "mesh", "cp_mode", "sequence_parallel", "sharding")]
DEGREE_KEYS += ["optimizer.distribution", "optimizer.master_dtype"]  # whose limits follow from the sharding
# A limit on one of these may not hold for other shard widths.
WIDTH_KEYS = [f"layout.{key}" for key in ("dense_shard", "expert_shard", "expert_split")]

KeyValues = tuple[tuple[str, Any], ...]


class Widths(NamedTuple):
    """The shard widths of the two meshes. A dense model has no expert width."""

    dense_shard: int
    expert_shard: int | None


class Shape(NamedTuple):
    """How the global batch is cut. `microbatches` is the number of gradient accumulation steps."""

    cp: int
    micro_batch: int
    microbatches: int


class PipelineChoice(NamedTuple):
    """A schedule, and the chunks that each stage has."""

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
    shapes: tuple[Shape, ...] = field(hash=False)

    @property
    def shared(self) -> bool:
        return ("mesh", "shared") in self.variant

    @property
    def layout(self) -> dict[str, Any]:
        return dict(self.variant, tp=self.tp, etp=self.etp, ep=self.ep, pp=self.pp, sharding=self.sharding)


class Family(NamedTuple):
    """Layouts that differ only in their shard widths."""

    branch: Branch
    shape: Shape
    pipeline: PipelineChoice
    policy: RecomputePolicy

    def overrides(self, widths: Widths) -> dict[str, Any]:
        """The keys of the scenario that make one of them."""
        settings = self.branch.layout | self.pipeline._asdict() | widths._asdict()
        settings |= {"cp": self.shape.cp, "micro_batch": self.shape.micro_batch, "recompute": self.policy}
        return {KEYS[axis]: value for axis, value in settings.items() if value is not None}


class Space:
    """The layouts of one scenario on its GPU count, within the limits of `[search]`, of the stack and of a framework.

    The framework is the export target `to`, or else the one that the stack names, if any.
    """

    def __init__(self, scenario: Scenario, to: str | None = None) -> None:
        check_hardware(scenario)
        check_lora(scenario)
        check_offload(scenario)
        self.scenario = scenario
        self.framework = to or scenario.stack.supports.limits_of
        self.search = scenario.search
        self.gpus = scenario.cluster.gpus
        self._is_for_a_target = to is not None
        supports = scenario.stack.supports
        self.policies: list[RecomputePolicy] = self._supported_values(
            "recompute", support.recompute_policies(scenario), partial(support.supports_recompute, scenario)
        )
        usual = [name for name in supports.sharding if name != "zero2"] or supports.sharding
        self.shardings = self._supported_values("sharding", usual, supports.sharding.__contains__)
        self.shardings = [name for name in self.shardings if offload_allows(scenario, name)]
        if not self.shardings:
            raise refuse("training.offload", list(scenario.training.offload), "weights need fsdp, which is ruled out")
        self.schedules = self._supported_values("schedule", supports.schedule, supports.schedule.__contains__)

        # The latest reasons for dropping a branch, to explain a space that turns out to be empty.
        self.illegal_error: ScenarioError | None = None
        self.framework_error: ScenarioError | None = None
        self.layout_error: ScenarioError | None = None  # the framework's, beyond the degrees

        self.shapes = cache(self._shapes)
        self.pipelines = cache(self._pipelines)
        self.shard_widths = cache(self._shard_widths)
        self.pipeline_runs = cache(self._pipeline_runs)
        self.pipelines_that_run = cache(self._pipelines_that_run)
        self._framework_verdicts: dict[tuple[object, ...], bool] = {}

    def _supported_values(self, axis: str, default: Sequence[Any], is_supported: Callable[[Any], bool]) -> list[Any]:
        """The user's choices on an axis. A search for an export target takes those of them that its stack has."""
        chosen = getattr(self.search, axis) or default
        supported = list(filter(is_supported, chosen))
        for value in chosen:
            if value not in supported and not (self._is_for_a_target and supported):
                raise self._unsupported_choice(axis, value)
        return supported

    def _unsupported_choice(self, axis: str, value: object) -> ScenarioError:
        stack = self.scenario.stack
        rule = f"the stack {stack.like} does not run it (stack.supports.{axis})"
        return refuse(f"search.{axis}", value, rule, getattr(stack.supports, axis))

    # The values of each axis

    @cached_property
    def variants(self) -> list[KeyValues]:
        """Each combination of the values that the user lists for the seldom varied keys."""
        choices = []
        for key in VARIANTS:
            values = getattr(self.search, key)
            if values:
                choices.append([(key, value) for value in values])
        return list(product(*choices))

    def _shapes(self, tp: int, pp: int) -> tuple[Shape, ...]:
        """The ways to cut the global batch over the ranks that TP and PP leave."""
        seq_len = self.scenario.training.seq_len
        global_batch = self.scenario.training.global_batch
        ranks = self.gpus // (tp * pp)
        max_cp = max(1, seq_len // DEFAULT_MIN_CP_TOKENS)
        shapes = []
        for cp in self.search.among("cp", divisors(ranks), max_cp):
            dp = ranks // cp
            if global_batch % dp:
                continue
            if cp > 1 and seq_len % (2 * cp):
                continue
            local_batch = global_batch // dp
            max_micro_batch = max(1, DEFAULT_MAX_MICROBATCH_TOKENS * cp // seq_len)
            for micro_batch in self.search.among("micro_batch", divisors(local_batch), max_micro_batch):
                microbatches = local_batch // micro_batch
                if microbatches <= MAX_MICROBATCHES:
                    shapes.append(Shape(cp, micro_batch, microbatches))
        return tuple(shapes)

    def _pipelines(self, pp: int) -> list[PipelineChoice]:
        """The schedules and chunk counts to try with `pp` stages."""
        names = [name for name in SCHEDULES if name in self.schedules]
        max_chunks = self.scenario.model.layers + 2  # the embedding and the head can each be a chunk
        vpps = self.search.among("vpp", range(1, max_chunks // pp + 1), DEFAULT_MAX_VPP)
        pipelines = []
        for vpp, name in product(vpps, names):
            schedule = schedule_named(name, pp, vpp)
            if schedule.worth_searching(user_chose_vpp=bool(self.search.vpp)):
                with suppress(ScenarioError):
                    schedule.check_stages()
                    pipelines.append(PipelineChoice(name, vpp))
        return pipelines

    def _shard_widths(self, branch: Branch) -> list[Widths]:
        """The legal pairs of shard widths, narrowest first. There are none if the branch is illegal."""
        try:
            mesh = self.job(branch, branch.shapes[0]).mesh
        except ScenarioError as error:
            self.illegal_error = error
            return []
        dense_pool = mesh.pool(DENSE)
        expert_pool = mesh.pool(EXPERT)
        is_ddp = branch.sharding == "ddp"
        dense_widths = self.search.among("dense_shard", [1] if is_ddp else widths(dense_pool))

        if not self.scenario.model.experts:
            if branch.shared and not is_ddp:
                dense_widths = [width for width in dense_widths if width * expert_pool.size % dense_pool.size == 0]
            return [Widths(width, None) for width in dense_widths]

        expert_widths = self.search.among("expert_shard", [1] if is_ddp else widths(expert_pool))
        replicas_may_differ = is_ddp or (self.scenario.stack.supports.two_replica_counts and not branch.shared)
        return [
            Widths(dense, expert)
            for dense, expert in product(dense_widths, expert_widths)
            if replicas_may_differ or dense_pool.size // dense == expert_pool.size // expert
        ]

    # The branches

    def branches(self, variants: list[KeyValues] | None = None) -> Iterator[Branch]:
        """Every branch of the given variants, or of all of them."""
        model = self.scenario.model
        among = self.search.among
        gpu_divisors = divisors(self.gpus)
        max_tp = min(DEFAULT_MAX_TP, self.scenario.system.gpus_per_domain)
        tps = among("tp", divisors(largest_degree(model, "tp") or self.gpus), max_tp)
        pps = among("pp", gpu_divisors, DEFAULT_MAX_PP)
        eps = among("ep", divisors(model.experts or 1))
        etps = among("etp", gpu_divisors if model.experts else [1], 1)

        for tp, pp in product(tps, pps):
            if self.gpus % (tp * pp) or not self.pipelines(pp):
                continue
            shardings = [name for name in self.shardings if support.supports_sharding(self.scenario, name, pp)]
            for variant, ep, etp in product(variants or self.variants, eps, etps):
                degrees = dict(variant, tp=tp, pp=pp, ep=ep, etp=etp)
                for shapes, sharding in product(self._shape_groups(degrees), shardings):
                    yield Branch(variant, tp, etp, ep, pp, sharding, shapes)

    def _shape_groups(self, degrees: dict[str, Any]) -> list[tuple[Shape, ...]]:
        """The shapes, grouped by the expert groups that they give. In a shared mesh those depend on cp."""
        shapes = self.shapes(degrees["tp"], degrees["pp"])
        legal_cps = {
            cp for cp in {shape.cp for shape in shapes} if not broken_split(self.scenario.model, degrees | {"cp": cp})
        }
        shapes = tuple(shape for shape in shapes if shape.cp in legal_cps)
        expert_ranks = degrees["pp"] * degrees["ep"] * degrees["etp"]
        if not shapes or self.gpus % expert_ranks:
            return []
        if degrees.get("mesh") != "shared":
            return [shapes]
        groups = []
        for cp in dict.fromkeys(shape.cp for shape in shapes):
            layout = Layout.model_construct(cp=cp, **degrees)
            if self.gpus % min_gpus(layout) == 0:
                groups.append(tuple(shape for shape in shapes if shape.cp == cp))
        return groups

    # What is legal, and what the stack runs

    def job(self, branch: Branch, shape: Shape, policy: RecomputePolicy = "none", **layout_keys: Any) -> Job:
        """The job for a branch and a shape, with any further keys of `[layout]`. Raises if it is illegal."""
        layout = self.scenario.layout.model_copy(update=branch.layout | {"cp": shape.cp} | layout_keys)
        training = self.scenario.training.model_copy(update={"micro_batch": shape.micro_batch, "recompute": policy})
        return legal_job(replace(self.scenario, layout=layout, training=training))

    def job_of(self, family: Family, widths: Widths | None = None) -> Job:
        """The job for one layout, as the framework would run it. Without `widths`, the shards are the widest."""
        branch, shape, pipeline, policy = family
        layout_keys = pipeline._asdict() | (widths._asdict() if widths else {})
        return self.as_launched(self.job(branch, shape, policy, **layout_keys))

    def as_launched(self, job: Job) -> Job:
        return with_derived_layout(job, framework_named(self.framework)) if self.framework else job

    def runs_family(self, job: Job) -> bool:
        """Whether the framework may run some layout of a family, given its job with the default shard widths."""
        for obstacle in self.obstacles(job):
            if obstacle.key not in WIDTH_KEYS:
                self.layout_error = self._error_for(obstacle)
                return False
        return True

    def supports(self, job: Job) -> bool:
        """Whether the stack and the framework run a layout, which need not be one of the space."""
        return support.is_supported(job) and not self.obstacles(job)

    def runs_layout(self, job: Job) -> bool:
        for obstacle in self.obstacles(job):
            self.layout_error = self._error_for(obstacle)
            return False
        return True

    def obstacles(self, job: Job) -> list[Unsupported]:
        """Why the framework cannot run a layout."""
        return obstacles(job, self.framework) if self.framework else []

    def _error_for(self, obstacle: Unsupported) -> ScenarioError:
        return refuse(obstacle.key, obstacle.value, f"{self.framework} does not run it: {obstacle.reason}")

    def _pipeline_runs(self, pp: int, pipeline: PipelineChoice, microbatches: int) -> bool:
        """Whether the pipeline is legal with this many microbatches, and real frameworks run it."""
        layout = self.scenario.layout.model_copy(update={"pp": pp, **pipeline._asdict()})
        try:
            check_pipeline(replace(self.scenario, layout=layout), microbatches)
        except ScenarioError:
            return False
        return schedule_named(pipeline.schedule, pp, pipeline.vpp).frameworks_run(microbatches)

    def _pipelines_that_run(self, pp: int, pipelines: tuple[PipelineChoice, ...], microbatches: int) -> list[bool]:
        return [self.pipeline_runs(pp, pipeline, microbatches) for pipeline in pipelines]

    def framework_runs(self, branch: Branch, shape: Shape) -> bool:
        """Whether the stack's framework has these degrees.

        Its limits on shard widths and schedules are checked later, for each layout that might win.
        """
        if not self.framework:
            return True
        key = (*branch.layout.values(), shape.cp)
        if key not in self._framework_verdicts:
            self._framework_verdicts[key] = self._framework_has_degrees(self.job(branch, shape))
        return self._framework_verdicts[key]

    def _framework_has_degrees(self, job: Job) -> bool:
        for obstacle in self.obstacles(job):
            if obstacle.key in DEGREE_KEYS:
                self.framework_error = self._error_for(obstacle)
                return False
        return True

    def has_layouts(self) -> bool:
        """Whether some layout is legal, and has degrees that the framework runs."""
        for branch in self.branches():
            if not self.shard_widths(branch):
                continue
            for pipeline, shape in product(self.pipelines(branch.pp), branch.shapes):
                if self.pipeline_runs(branch.pp, pipeline, shape.microbatches) and self.framework_runs(branch, shape):
                    return True
        return False

    def check_size(self) -> None:
        """Refuse a space that is too large to screen.

        The estimate counts every pair of shard widths with every schedule, so it includes some illegal layouts.
        """
        width_count = cache(lambda ranks: len(divisors(ranks)))
        meshes: list[KeyValues] = [(("mesh", mesh),) for mesh in self.search.mesh or ("independent",)]
        size = 0
        for branch in self.branches(meshes):
            layouts = len(branch.shapes) * len(self.pipelines(branch.pp))
            if branch.sharding != "ddp":
                stage_ranks = self.gpus // branch.pp
                layouts *= width_count(stage_ranks // branch.tp)
                if self.scenario.model.experts:
                    layouts *= width_count(stage_ranks // (branch.ep * branch.etp))
            size += layouts
        size *= len(self.variants) // len(meshes) * len(self.policies)
        if size > MAX_LAYOUTS:
            raise ScenarioError(
                f"The search has about {size:,} layouts, and the limit is {MAX_LAYOUTS:,}. "
                "Pin or limit some axes, such as search.pp.max = 16 or search.sharding = fsdp."
            )
