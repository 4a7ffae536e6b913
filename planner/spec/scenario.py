"""A scenario: one model, on one cluster, in one layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import PlainValidator

from planner.spec.errors import either
from planner.spec.files import Tree, flattened, merged, nested, plain
from planner.spec.inference import Inference
from planner.spec.model import Model
from planner.spec.origins import Origins
from planner.spec.programme import Checkpoints, Failures, Rl
from planner.spec.stack import Stack, Switches
from planner.spec.system import Precision, System
from planner.spec.values import BINARY, DECIMAL, FLAG, NAME, Table, canonical, choice, real, whole

if TYPE_CHECKING:
    from planner.spec.search import Search

FORMAT = 1
MAX_GPUS = 2**24
RECOMPUTE_POLICIES = ("none", "full", "per-op")
RECOMPUTE_MODULES = ("attention", "mla_up_proj", "layernorm", "moe_act", "moe", "mlp")
MEGATRON_ATTENTION = "core_attn"
AS_WRITTEN = ("search", "failures", "checkpoints", "inference", "rl")  # the tables that a step does not depend on
CLUSTER_KEYS = ("nic_gbps", "oversubscription", "gpus_per_domain", "usd_per_gpu_hour")

Flag = Annotated[bool, FLAG]
Gpus = Annotated[int, whole(1, MAX_GPUS)]
Degree = Annotated[int, whole(1, 4096)]
Length = Annotated[int, whole(1, 2**26, BINARY)]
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
    if canonical(value) in ("natural", "balanced"):
        return str(canonical(value))
    try:
        return float(real(1, 4096).func(value))  # type: ignore[call-arg]
    except ValueError:
        raise ValueError("must be natural, balanced, or the busiest EP rank's load over the mean, from 1") from None


class About(Table):
    """Words for the reader: what the scenario is, and which of its keys are published or assumed."""

    description: str = ""
    sources: tuple[str, ...] = ()
    published: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()


class Cluster(Table):
    system: str
    gpus: Gpus


class Training(Table):
    seq_len: Length
    global_batch: Annotated[int, whole(1, 2**32, BINARY)]
    micro_batch: Annotated[int, whole(1, 2**20)] = 1
    tokens: Annotated[int, whole(1, 10**18, DECIMAL)] | None = None
    document_len: Length | None = None
    precision: Precision = "bf16"
    expert_forward_precision: Annotated[Literal["nvfp4"], NAME] | None = None
    recompute: Annotated[Any, PlainValidator(_recompute)] = "none"
    recompute_layers: Annotated[int, whole(0, 2048)] | None = None
    routing: Annotated[Any, PlainValidator(_routing)] = "natural"
    mtp_layers: Annotated[int, whole(0, 16)] = 0


class Layout(Table):
    """None stands for a default that depends on other keys; a loaded scenario has them filled in."""

    tp: Degree = 1
    pp: Annotated[int, whole(1, 256)] = 1
    vpp: Annotated[int, whole(1, 64)] = 1
    cp: Degree = 1
    ep: Degree = 1
    etp: Degree = 1
    sharding: Annotated[Literal["fsdp", "zero1", "ddp"], NAME] = "fsdp"
    dense_shard: Gpus | None = None
    expert_shard: Gpus | None = None
    mesh: Annotated[Literal["independent", "shared"], NAME] = "independent"
    expert_split: Annotated[Literal["experts", "rows"], NAME] | None = None
    reshard_after_forward: Flag | None = None
    schedule: Annotated[Literal["1f1b", "interleaved", "gpipe", "zero-bubble", "dualpipe"], NAME] | None = None
    stage_layers: tuple[Annotated[int, whole(0, 2048)], ...] | None = None
    microbatches_per_flush: Annotated[int, whole(1, 2**20)] | None = None
    sequence_parallel: Flag = True
    cp_mode: Annotated[Literal["all-gather", "ring", "all-to-all"], NAME] = "all-gather"


MESH_DEGREES = ("tp", "cp", "ep", "etp", "pp")


def split_by(layout: Mapping[str, Any], axes: tuple[str, ...] = (*MESH_DEGREES, "vpp")) -> dict[str, int]:
    """The degrees that are over 1."""
    return {axis: layout[axis] for axis in axes if layout[axis] > 1}


class Optimizer(Table):
    name: Annotated[Literal["adamw", "muon"], NAME] = "adamw"
    state_dtype: StateDtype = "fp32"
    master_dtype: StateDtype = "fp32"
    distribution: Annotated[Literal["all-to-all", "owner", "redundant"], NAME] | None = None
    ns_steps: Annotated[int, whole(1, 100)] = 5
    ns_variant: Annotated[Literal["standard", "symmetric", "gram"], NAME] = "standard"
    in_flight: Annotated[int, whole(1, 1024)] = 3
    fuse_gate_up: Flag = False
    share_across_replicas: Flag = False
    per_head: Flag = True
    layers_per_task: Annotated[int, whole(1, 2048)] = 3


Speeds = dict[Annotated[int, whole(0, MAX_GPUS)], Annotated[float, real(0.01, 1)]]


class Simulation(Table):
    """Simulate every rank, so that some can differ. The tables give a speed, from 0.01 to 1, for a rank's number."""

    unfolded: Flag | None = None
    slow_gpus: Speeds = {}  # noqa: RUF012
    slow_nics: Speeds = {}  # noqa: RUF012
    slow_nvlinks: Speeds = {}  # noqa: RUF012
    hot_expert: Annotated[float, real(1, 2**16)] | None = None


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
    simulation: Simulation
    search: "Search"
    failures: Failures
    checkpoints: Checkpoints
    inference: Inference
    rl: Rl | None
    written: Tree = field(repr=False)
    """The keys as the user gave them, after `extends` and overrides, with paths made absolute."""
    origins: Origins = field(default_factory=dict, repr=False, compare=False)
    """The file that gave each of those keys."""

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
            tree["phase"] = [merged(self._resets(tree), phase) for phase in self.written["phase"]]
        return dict(plain(tree))

    def _resets(self, resolved: Tree) -> Tree:
        """Keeps a phase from taking, as its own, the defaults that were worked out for the base."""
        resets: Tree = {}
        for key in flattened(resolved):
            if key not in flattened(self.written) and key.startswith(("layout.", "optimizer.", "stack.", "cluster.")):
                resets = merged(resets, nested(key, "auto"))
        return resets

    def to_file(self) -> dict[str, Any]:
        """As `to_dict`, less the figures that are the system's own, so that the file can move to another system."""
        return self.to_dict() | {"cluster": plain(self.written["cluster"] | self.cluster.model_dump())}
