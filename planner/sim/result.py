"""The answer for one training step. Each name carries its unit."""

from dataclasses import asdict, dataclass
from typing import Any

from planner.files.read import plain
from planner.spec.scenario import FORMAT, Scenario


@dataclass(frozen=True)
class ModelSize:
    name: str
    total_params: int
    routed_expert_params: int
    active_params: int
    trained_params: int = 0


@dataclass(frozen=True)
class MeshSize:
    min_gpus: int
    dp: int
    dense_shard: int
    dense_replicas: int
    expert_shard: int
    expert_replicas: int
    microbatches: int


@dataclass(frozen=True)
class Footprint:
    nodes: int
    racks: int
    power_kw: float


@dataclass(frozen=True)
class Memory:
    """On the fullest GPU, which is in pipeline stage `stage`. `needed_gib` leaves out cache that would give way.

    `host_gib` is the most that any GPU offloads, and `host_capacity_gib` a GPU's share of its host's memory.
    """

    allocated_gib: float
    reserved_gib: float
    peak_gib: float
    needed_gib: float
    capacity_gib: float
    breakdown_gib: dict[str, float]
    stage: int
    host_gib: float = 0.0
    host_capacity_gib: float = 0.0

    @property
    def fits_gpu(self) -> bool:
        return self.peak_gib <= self.capacity_gib

    @property
    def fits_host(self) -> bool:
        return self.host_gib <= self.host_capacity_gib

    @property
    def judged_gib(self) -> float:
        """What is held against a limit on memory: `needed_gib`, and over a GPU's worth more if the host is overfull."""
        if self.fits_host:
            return self.needed_gib
        return self.needed_gib + self.capacity_gib * self.host_gib / self.host_capacity_gib

    @property
    def needs_text(self) -> str:
        """What it needs of the GPU and, if it offloads, of the host."""
        text = f"{self.needed_gib:,.1f} of {self.capacity_gib:,.1f} GiB a GPU"
        if self.host_gib:
            text += f", and {self.host_gib:,.1f} of {self.host_capacity_gib:,.1f} GiB in the host"
        return text

    @property
    def over_gib(self) -> float:
        """By how much it does not fit, in the GPU or else in the host."""
        if self.fits_gpu and not self.fits_host:
            return self.host_gib - self.host_capacity_gib
        return self.needed_gib - self.capacity_gib


@dataclass(frozen=True)
class Transfers:
    """All of one step's collectives of one kind, on one GPU. They took `time_s`, and alone would take `alone_s`."""

    ranks: int
    links: list[str]
    calls: int
    sent_bytes_per_gpu: float
    time_s: float
    alone_s: float


@dataclass(frozen=True)
class Step:
    """The breakdowns are for the GPU that computes longest."""

    time_s: float
    time_low_s: float
    time_high_s: float
    tokens: int
    tokens_per_s_per_gpu: float
    model_tflops_per_gpu: float
    mfu: float
    breakdown_s: dict[str, float]
    kernels_s: dict[str, float]
    executed_flops_per_gpu: float
    link_busy_s: dict[str, float]
    communication: dict[str, Transfers]


@dataclass(frozen=True)
class Matrices:
    """Muon's work on one shape: `count` matrices in a shard group, of which the busiest GPU takes `owned`."""

    weights: str
    rows: int
    columns: int
    count: int
    owned: int
    tasks: int
    ns_flops_per_gpu: int
    ns_s: float
    sent_bytes_per_gpu: float


@dataclass(frozen=True)
class OptimizerStep:
    name: str
    time_s: float
    compute_s: float
    communication_s: float
    expert_ns_flops: int
    all_to_all_bytes_per_gpu: float
    expert_all_to_all_bytes_per_gpu: float
    matrices: list[Matrices]


@dataclass(frozen=True)
class WholeRun:
    """Training on `training.tokens`, with no failures and no checkpoints."""

    steps: int
    days: float
    gpu_hours: float
    cost_usd: float


@dataclass(frozen=True)
class NearRun:
    """A published run. `error` is the cross-validated step time over the measured one, less 1."""

    id: str
    source: str
    error: float


@dataclass(frozen=True)
class ThinSupport:
    """Something that only a few timed runs have. `error` is that of their step times, with each source left out.

    80% of those runs are within `factor_80` of their predictions, either way.
    """

    what: str
    runs: int
    sources: int
    error: float
    factor_80: float = 1.0


@dataclass(frozen=True)
class Evidence:
    """The timed runs that are most like this job, nearest first, what no timed run has, and what only a few have."""

    nearest: list[NearRun]
    unmeasured: list[str]
    thin: list[ThinSupport]


@dataclass(frozen=True)
class Result:
    """What `planner.simulate` returns. Attributes are named as the keys of `to_dict`."""

    scenario: Scenario
    model: ModelSize
    mesh: MeshSize
    cluster: Footprint
    fits: bool
    memory: Memory
    step: Step
    optimizer: OptimizerStep
    run: WholeRun | None
    bottleneck: str
    warnings: list[str]
    evidence: Evidence

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner run --json` prints them. `run` is there only with `training.tokens`."""
        tree: dict[str, Any] = {"format": FORMAT, "scenario": self.scenario.to_dict()}
        for name, part in vars(self).items():
            if name not in tree and part is not None:
                tree[name] = asdict(part) if hasattr(part, "__dataclass_fields__") else plain(part)
        return tree


GIB = 2**30


LIVE_MEMORY = ("weights", "gradients", "optimizer", "activations", "gathered", "buffers")
