"""A scenario: one model, on one cluster, in one layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import PlainValidator

from planner.files.errors import either
from planner.files.read import plain
from planner.files.tree import Tree, flattened, merged, nested
from planner.spec.inference import Inference
from planner.spec.loading.origins import Origins
from planner.spec.model import Model
from planner.spec.programme import Checkpoints, Failures, Rl
from planner.spec.stack import ScheduleName, Stack, Switches
from planner.spec.system import Precision, System
from planner.spec.values import BINARY, DECIMAL, NAME, Flag, Length, Table, canonical, choice, real, whole

if TYPE_CHECKING:
    from planner.spec.search import Search

FORMAT = 1
MAX_GPUS = 2**24
RECOMPUTE_POLICIES = ("none", "full", "per-op")
RECOMPUTE_MODULES = ("attention", "mla_up_proj", "layernorm", "moe_act", "moe", "mlp")
ROUTINGS = ("natural", "balanced")
SKEW = real(1, 4096)
MEGATRON_ATTENTION = "core_attn"
AS_WRITTEN = ("search", "failures", "checkpoints", "inference", "rl")  # the tables that a step does not depend on
CLUSTER_KEYS = ("nic_gbps", "oversubscription", "gpus_per_domain", "usd_per_gpu_hour")

Gpus = Annotated[int, whole(1, MAX_GPUS)]
Degree = Annotated[int, whole(1, 4096)]
StateDtype = Annotated[Literal["fp32", "bf16"], NAME]


def recompute_module(word: object) -> str:
    name = str(canonical(word)).replace("-", "_")
    return "attention" if name == MEGATRON_ATTENTION else name


def _recompute(value: object) -> str | tuple[str, ...]:
    if choice(value) in RECOMPUTE_POLICIES:
        return str(choice(value))
    if choice(value) == "selective":
        raise ValueError("means two things. Write per-op for torchtitan's, or [\"attention\"] for Megatron's")
    words = value.strip("[]").split(",") if isinstance(value, str) else value
    if isinstance(words, list | tuple):
        modules = {recompute_module(word) for word in words}
        if modules <= set(RECOMPUTE_MODULES):
            return tuple(module for module in RECOMPUTE_MODULES if module in modules) or "none"
    raise ValueError(f"must be {', '.join(RECOMPUTE_POLICIES)}, or a list of {either(RECOMPUTE_MODULES)}")


def _routing(value: Any) -> str | float:
    if canonical(value) in ROUTINGS:
        return str(canonical(value))
    try:
        return float(SKEW.func(value))  # type: ignore[call-arg]
    except ValueError:
        raise ValueError("must be natural, balanced, or the busiest EP rank's load over the mean, from 1") from None


class About(Table):
    """Words for the reader: what the scenario is, and which of its keys are published or assumed."""

    description: str = ""
    """What the scenario is, for the reader."""
    sources: tuple[str, ...] = ()
    """Where its figures come from."""
    published: tuple[str, ...] = ()
    """Dotted keys whose values are published. A key loses its mark when you override it."""
    assumed: tuple[str, ...] = ()
    """Dotted keys whose values are assumed, which `run` prints. They lose their mark likewise."""


class Cluster(Table):
    system: str
    """A shipped system, or a path to a profile."""
    gpus: Gpus
    """How many GPUs the job has."""

    @property
    def system_name(self) -> str:
        """Without a profile's folders."""
        return PurePath(self.system).name


class Training(Table):
    seq_len: Length
    """Tokens in a sequence."""
    global_batch: Annotated[int, whole(1, 2**32, BINARY)]
    """Sequences in a step."""
    micro_batch: Annotated[int, whole(1, 2**20)] = 1
    """Sequences in a microbatch."""
    tokens: Annotated[int, whole(1, 10**18, DECIMAL)] | None = None
    """The whole run's tokens. It adds days and cost, with no failures, to the answer."""
    document_len: Length | None = None
    """The mean document length in packed sequences. Attention stays inside a document."""
    precision: Precision = "bf16"
    """The precision of the GEMMs."""
    expert_forward_precision: Annotated[Literal["nvfp4"], NAME] | None = None
    """Runs the experts' forward pass alone in this precision."""
    recompute: Annotated[Any, PlainValidator(_recompute)] = "none"
    """What the backward pass recomputes. `per-op` is torchtitan's selective policy; a list has Megatron's modules."""
    recompute_layers: Annotated[int, whole(0, 2048)] | None = None
    """With `full`, how many layers of each stage are recomputed. By default, all."""
    routing: Annotated[Any, PlainValidator(_routing)] = "natural"
    """How evenly tokens reach the experts. A number is the busiest EP rank's load over the mean."""
    mtp_layers: Annotated[int, whole(0, 16)] = 0
    """Layers of multi-token prediction."""

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len

    @property
    def steps(self) -> int | None:
        """Of the whole run, if its tokens are given. The last step is a full one."""
        return None if self.tokens is None else -(-self.tokens // self.step_tokens)


class Layout(Table):
    """None stands for a default that depends on other keys; a loaded scenario has them filled in."""

    tp: Degree = 1
    """The tensor-parallel degree."""
    pp: Annotated[int, whole(1, 256)] = 1
    """Pipeline stages."""
    vpp: Annotated[int, whole(1, 64)] = 1
    """Chunks of layers on each stage."""
    cp: Degree = 1
    """The context-parallel degree."""
    ep: Degree = 1
    """The expert-parallel degree."""
    etp: Degree = 1
    """The tensor-parallel degree of the routed experts. It never follows `tp`."""
    sharding: Annotated[Literal["fsdp", "zero1", "ddp"], NAME] = "fsdp"
    """What data-parallel ranks shard: weights, gradients and optimizer state; that state alone; or nothing."""
    dense_shard: Gpus | None = None
    """Ranks that share one copy of the non-expert weights' sharded state. By default, all that can."""
    expert_shard: Gpus | None = None
    """Ranks that share one copy of an EP rank's experts' sharded state. By default, all that can."""
    mesh: Annotated[Literal["independent", "shared"], NAME] = "independent"
    """Whether EP groups are drawn from the ranks of CP and DP, or EP is an axis beside CP, with one replica count."""
    expert_split: Annotated[Literal["experts", "rows"], NAME] | None = None
    """What FSDP cuts in a stack of experts. By default `experts` while ep · expert_shard ≤ experts, else `rows`."""
    reshard_after_forward: Flag | None = None
    """Whether FSDP frees gathered weights after the forward pass. By default true, or false when pp > 1."""
    schedule: Annotated[ScheduleName, NAME] | None = None
    """The pipeline's schedule. By default `1f1b`, or `interleaved` when vpp > 1. `zero-bubble` is ZB-H1.

    `dualpipe-v` has two chunks a rank, and so sets `vpp` to 2.
    """
    stage_layers: tuple[Annotated[int, whole(0, 2048)], ...] | None = None
    """Layers in each of the pp·vpp chunks, in model order. By default, balanced."""
    microbatches_per_flush: Annotated[int, whole(1, 2**20)] | None = None
    """Microbatches between two flushes of the pipeline. By default, all of them."""
    sequence_parallel: Flag = True
    """Whether TP also splits the sequence, outside attention and the MLP."""
    cp_mode: Annotated[Literal["all-gather", "ring", "all-to-all"], NAME] = "all-gather"
    """How CP ranks exchange what attention needs."""


MESH_DEGREES = ("tp", "cp", "ep", "etp", "pp")


def split_by(layout: Mapping[str, Any], axes: tuple[str, ...] = (*MESH_DEGREES, "vpp")) -> dict[str, int]:
    """The degrees that are over 1."""
    return {axis: layout[axis] for axis in axes if layout[axis] > 1}


class Optimizer(Table):
    name: Annotated[Literal["adamw", "muon"], NAME] = "adamw"
    """The optimizer. The keys from `distribution` on are Muon's."""
    state_dtype: StateDtype = "fp32"
    """The dtype of the moments."""
    master_dtype: StateDtype = "fp32"
    """The dtype of the stored weights."""
    distribution: Annotated[Literal["all-to-all", "owner", "redundant"], NAME] | None = None
    """How matrices reach the ranks that orthogonalise them. By default `all-to-all`, or `owner` without FSDP."""
    ns_steps: Annotated[int, whole(1, 100)] = 5
    """Newton-Schulz iterations."""
    ns_variant: Annotated[Literal["standard", "symmetric", "gram"], NAME] = "standard"
    """The form of the Newton-Schulz iteration."""
    in_flight: Annotated[int, whole(1, 1024)] = 3
    """Tasks that are open at once."""
    fuse_gate_up: Flag = False
    """Whether an MLP's gate and up matrices are orthogonalised as one, and not apart."""
    share_across_replicas: Flag = False
    """Whether replicas divide the work. Otherwise each repeats it."""
    per_head: Flag = True
    """Whether Newton-Schulz takes each attention head alone."""
    layers_per_task: Annotated[int, whole(1, 2048)] = 3
    """A task holds the matrices of one shape from this many layers."""


Speeds = dict[Annotated[int, whole(0, MAX_GPUS)], Annotated[float, real(0.01, 1)]]


class SimulationSettings(Table):
    """Simulate every rank, so that some can differ. The tables give a speed, from 0.01 to 1, for a rank's number."""

    unfolded: Flag | None = None
    """Whether to simulate every rank. By default false, unless another key of this table is set."""
    slow_gpus: Speeds = {}  # noqa: RUF012
    """For a rank's number, the speed of its GPU."""
    slow_nics: Speeds = {}  # noqa: RUF012
    """For a rank's number, the speed of its NIC."""
    slow_nvlinks: Speeds = {}  # noqa: RUF012
    """For a rank's number, the speed of its NVLink."""
    hot_expert: Annotated[float, real(1, 2**16)] | None = None
    """One expert's load over the mean."""


@dataclass(frozen=True)
class Scenario:
    """Everything that one simulation needs. Get one from `planner.load`."""

    about: About
    model: Model
    cluster: Cluster
    system: System
    training: Training
    layout: Layout
    optimizer: Optimizer
    stack: Stack
    simulation: SimulationSettings
    search: "Search"
    failures: Failures
    checkpoints: Checkpoints
    inference: Inference
    rl: Rl | None
    written: Tree = field(repr=False)
    """The keys as the user gave them, after `extends` and overrides, with paths made absolute."""
    origins: Origins = field(default_factory=dict, repr=False, compare=False)
    """The file that gave each of those keys."""

    @property
    def price_is_assumed(self) -> bool:
        """Whether the price of a GPU-hour is the system's, and not the scenario's own."""
        return "usd_per_gpu_hour" not in self.written["cluster"]

    def to_dict(self) -> dict[str, Any]:
        """The scenario with every default written out. It loads again and gives the same result."""
        model = self.written["model"]
        if model != self.model.name:
            model = self.model.model_dump(exclude_defaults=True)
        figures = self.system.model_dump(mode="json", include={*CLUSTER_KEYS, *self.written["cluster"]} - {"curves"})
        switches = self.stack.model_dump(include=set(Switches.model_fields))
        about = self.about.model_dump(mode="json", exclude_defaults=True)
        tree: Tree = {
            "format": FORMAT,
            **({"about": about} if about else {}),
            "model": model,
            "cluster": merged(self.written["cluster"], self.cluster.model_dump() | figures),
            "training": self.training.model_dump(exclude_none=True),
            "layout": self.layout.model_dump(exclude_none=True),
            "optimizer": self.optimizer.model_dump(exclude_none=True),
            "stack": merged(self.written["stack"], switches),
            **({"simulation": self.simulation.model_dump(exclude_defaults=True)} if self.simulation.unfolded else {}),
            **{section: self.written[section] for section in AS_WRITTEN if self.written[section]},
        }
        if "phase" in self.written:
            tree["phase"] = [merged(self._resets(plain(tree)), phase) for phase in self.written["phase"]]
        return dict(plain(tree))

    def _resets(self, resolved: Tree) -> Tree:
        """Keeps a phase from taking, as its own, the defaults that were worked out for the base."""
        resets: Tree = {}
        written = flattened(self.written)
        for key in flattened(resolved):
            if key not in written and key.startswith(("layout.", "optimizer.", "stack.", "cluster.")):
                resets = merged(resets, nested(key, "auto"))
        return resets

    def to_file(self) -> dict[str, Any]:
        """As `to_dict`, less the figures that are the system's own, so that the file can move to another system."""
        return self.to_dict() | {"cluster": plain(self.written["cluster"] | self.cluster.model_dump())}
