"""A scenario (one model, on one cluster, in one layout) and the tables that describe its training job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PlainValidator

from planner.files.errors import either
from planner.files.read import plain
from planner.files.tree import Tree, flattened, merged
from planner.spec.inference import Inference
from planner.spec.loading.defaults import marked, marks, without_defaults
from planner.spec.loading.origins import Origins
from planner.spec.model import Model
from planner.spec.programme import Checkpoints, Failures, Rl
from planner.spec.stack import ScheduleName, Stack, Switches
from planner.spec.system import Precision, System
from planner.spec.values import BINARY, DECIMAL, NAME, OR_NONE, Flag, Length, Table, canonical, choice, real, whole

if TYPE_CHECKING:
    from planner.spec.search import Search

FORMAT = 1
MAX_GPUS = 2**24

# The values of `training.recompute`, which is activation checkpointing: a policy, or a list of Megatron's modules.
RECOMPUTE_POLICIES = ("none", "full", "per-op")
RECOMPUTE_MODULES = ("attention", "mla_up_proj", "layernorm", "moe_act", "moe", "mlp")
MEGATRON_ATTENTION = "core_attn"

# The values of `training.routing`: a word, or the busiest EP rank's load over the mean.
ROUTINGS = ("natural", "balanced", "untrained")
LOAD_IMBALANCE = real(1, 4096)

DOCUMENT_FIGURES = ("document_len", "document_sigma")  # what a file of lengths supplies
LORA_TARGETS = ("attention", "mlp", "experts")
OFFLOADS = ("optimizer", "weights", "activations")

# The tables that a training step does not depend on. `to_dict` fills in none of their defaults.
AS_WRITTEN = ("search", "failures", "checkpoints", "inference", "rl")
# The figures of a system that `to_dict` always writes out, since they differ from one site to the next.
CLUSTER_KEYS = ("nic_gbps", "oversubscription", "gpus_per_domain", "usd_per_gpu_hour")
# The keys whose defaults `planner.load` works out from the rest of the scenario.
WORKED_OUT = (
    "layout.dense_shard",
    "layout.expert_shard",
    "layout.expert_split",
    "layout.reshard_after_forward",
    "layout.schedule",
    "layout.stage_layers",
    "layout.vpp",
    "optimizer.distribution",
    "simulation.unfolded",
)

Gpus = Annotated[int, whole(1, MAX_GPUS)]
Degree = Annotated[int, whole(1, 4096)]
StateDtype = Annotated[Literal["fp32", "bf16"], NAME]


def recompute_module(word: object) -> str:
    """Our spelling of the name of a module to recompute. It does not check that there is such a module."""
    name = str(canonical(word)).replace("-", "_")
    if name == MEGATRON_ATTENTION:
        return "attention"
    return name


def _parse_recompute(value: object) -> str | tuple[str, ...]:
    """A policy's name, or a tuple of modules in the order of `RECOMPUTE_MODULES`. An empty list is "none"."""
    policy = choice(value)
    if policy in RECOMPUTE_POLICIES:
        return str(policy)
    if policy == "selective":
        raise ValueError("means two things. Write per-op for torchtitan's, or [\"attention\"] for Megatron's")
    if isinstance(value, str):
        value = value.strip("[]").split(",")
    if isinstance(value, list | tuple):
        modules = {recompute_module(word) for word in value}
        if not modules:
            return "none"
        if modules.issubset(RECOMPUTE_MODULES):
            return tuple(sorted(modules, key=RECOMPUTE_MODULES.index))
    raise ValueError(f"must be {', '.join(RECOMPUTE_POLICIES)}, or a list of {either(RECOMPUTE_MODULES)}")


def _some_of(names: tuple[str, ...]) -> Callable[[object], tuple[str, ...]]:
    """A parser of a list of those names, or of one, which puts them in their order. "none" is the empty list."""

    def parse(value: object) -> tuple[str, ...]:
        if isinstance(value, str):
            value = [word for word in value.strip("[]").split(",") if word.strip()]
        if isinstance(value, list | tuple):
            chosen = {str(canonical(word)) for word in value}
            if chosen == {"none"} or chosen.issubset(names):
                return tuple(name for name in names if name in chosen)
        raise ValueError(f"must be a list of {either(names)}")

    return parse


def _parse_routing(value: Any) -> str | float:
    name = canonical(value)
    if name in ROUTINGS:
        return str(name)
    try:
        return float(LOAD_IMBALANCE.func(value))  # type: ignore[call-arg]
    except ValueError:
        raise ValueError(
            "must be natural, balanced, untrained, or the busiest EP rank's load over the mean, from 1"
        ) from None


class About(Table):
    """`[about]`: what the scenario is, and which of its keys are published or assumed."""

    description: str = Field("", description="What the scenario is, for the reader.")
    sources: tuple[str, ...] = Field((), description="Where its figures come from.")
    published: tuple[str, ...] = Field(
        (), description="Dotted keys whose values are published. Overriding a key removes it from the list."
    )
    assumed: tuple[str, ...] = Field(
        (), description="Dotted keys whose values are assumed, which `run` prints. Overriding a key removes it too."
    )


class Cluster(Table):
    """The keys of `[cluster]` that belong to the job. Its other keys override those of `System`."""

    system: str = Field(description="The name of a shipped system, or a path to a hardware profile.")
    gpus: Gpus = Field(description="How many GPUs the job has.")

    @property
    def system_name(self) -> str:
        """A shipped system's name, or a profile's file name without its folders."""
        return PurePath(self.system).name


class Training(Table):
    """`[training]`: the batch, the precision, activation checkpointing and expert load."""

    seq_len: Length = Field(description="Tokens in a sequence.")
    global_batch: Annotated[int, whole(1, 2**32, BINARY)] = Field(
        description="Sequences in one optimizer step, over all data-parallel ranks."
    )
    micro_batch: Annotated[int, whole(1, 2**20)] = Field(
        1,
        description="Sequences in a microbatch. A step has global_batch / (dp · micro_batch) microbatches, which are "
        "its gradient accumulation steps.",
    )
    tokens: Annotated[int, whole(1, 10**18, DECIMAL)] | None = Field(
        None, description="Tokens in the whole run. With it, the answer has the run's days and cost, without failures."
    )
    document_len: Length | None = Field(
        None, description="The mean document length in packed sequences. Attention stays inside a document."
    )
    document_sigma: Annotated[float, real(0, 4)] = Field(
        0.0, description="The standard deviation of the logarithm of a document's length. `document_len` is the mean."
    )
    document_lengths: str | None = Field(
        None,
        description="A file of documents' lengths in tokens, which supplies `document_len` and `document_sigma`: one "
        "on each line, a JSON list, or a CSV file with a column `length`. At most 4 MiB, so take a random sample.",
    )
    precision: Precision = Field("bf16", description="The precision of the GEMMs.")
    expert_forward_precision: Annotated[Literal["nvfp4"], NAME] | None = Field(
        None, description="A precision for the experts' forward pass alone."
    )
    recompute: Annotated[Any, PlainValidator(_parse_recompute)] = Field(
        "none",
        description="Activation checkpointing: what the backward pass recomputes. `per-op` is torchtitan's selective "
        "policy, and a list names Megatron's modules.",
    )
    recompute_layers: Annotated[int, whole(0, 2048)] | None = Field(
        None, description="With `full`, how many layers of each stage are recomputed. By default, all."
    )
    routing: Annotated[Any, PlainValidator(_parse_routing)] = Field(
        "natural",
        description="Expert load imbalance. `natural` is a trained router on real data, and `untrained` the first few "
        "hundred steps from scratch. A number is the busiest EP rank's load over the mean.",
    )
    capacity_factor: Annotated[Annotated[float, real(0.1, 4096)] | None, OR_NONE] = Field(
        None,
        description="The most tokens that an expert takes, over the mean. The rest are dropped. By default none is.",
    )
    mtp_layers: Annotated[int, whole(0, 16)] = Field(0, description="Multi-token prediction (MTP) layers.")
    indexer_loss: Annotated[Literal["sparse", "dense", "none"], NAME] = Field(
        "sparse",
        description="What a sparse-attention indexer learns from: the keys that it picked, all, or none.",
    )
    lora_rank: Annotated[Annotated[int, whole(1, 4096)] | None, OR_NONE] = Field(
        None, description="The rank of LoRA's adapters. With it, every other weight is frozen."
    )
    lora_targets: Annotated[Any, PlainValidator(_some_of(LORA_TARGETS))] = Field(
        (), description="Which matrices get adapters: a list from `attention`, `mlp` and `experts`. By default, all."
    )
    frozen_dtype: Annotated[Literal["bf16", "fp32", "fp8"], NAME] = Field(
        "bf16", description="The dtype in which LoRA's frozen weights are stored."
    )
    offload: Annotated[Any, PlainValidator(_some_of(OFFLOADS))] = Field(
        (), description="What is kept in the host's memory: a list from `optimizer`, `weights` and `activations`."
    )
    offload_fraction: Annotated[float, real(0.001, 1)] = Field(
        1.0, description="The share of the state, or of the layers, that is offloaded."
    )

    @property
    def step_tokens(self) -> int:
        """Tokens in one optimizer step."""
        return self.global_batch * self.seq_len

    @property
    def steps(self) -> int | None:
        """Optimizer steps in the whole run, rounded up, or None if `tokens` is not given."""
        if self.tokens is None:
            return None
        return (self.tokens + self.step_tokens - 1) // self.step_tokens


class Layout(Table):
    """`[layout]`: the parallelism. None means a default that depends on other keys, which `planner.load` fills in."""

    tp: Degree = Field(1, description="The tensor-parallel degree.")
    pp: Annotated[int, whole(1, 256)] = Field(1, description="The pipeline-parallel degree: the number of stages.")
    vpp: Annotated[int, whole(1, 64)] = Field(
        1, description="The virtual pipeline degree: chunks of layers on each stage."
    )
    cp: Degree = Field(1, description="The context-parallel degree.")
    ep: Degree = Field(1, description="The expert-parallel degree.")
    etp: Degree = Field(1, description="The tensor-parallel degree of the routed experts. It never follows `tp`.")
    sharding: Annotated[Literal["fsdp", "zero2", "zero1", "ddp"], NAME] = Field(
        "fsdp",
        description="What data-parallel ranks shard. `fsdp` (ZeRO-3) shards weights, gradients and optimizer state, "
        "`zero2` the last two, `zero1` only optimizer state, and `ddp` nothing.",
    )
    dense_shard: Gpus | None = Field(
        None,
        description="The size of the shard group of non-expert weights. By default, every rank that holds the same "
        "weights; fewer is hybrid sharding (HSDP).",
    )
    expert_shard: Gpus | None = Field(
        None,
        description="The size of the shard group of an EP rank's experts. By default, every rank that holds the same "
        "experts.",
    )
    mesh: Annotated[Literal["independent", "shared"], NAME] = Field(
        "independent",
        description="`independent` draws EP groups from the ranks of CP and DP (parallel folding). `shared` makes EP "
        "an axis beside CP, with one replica count for all weights.",
    )
    expert_split: Annotated[Literal["experts", "rows"], NAME] | None = Field(
        None,
        description="The dimension along which FSDP shards stacked expert weights. By default `experts` while ep · "
        "expert_shard ≤ experts, else `rows`.",
    )
    reshard_after_forward: Flag | None = Field(
        None,
        description="Whether FSDP frees gathered weights after the forward pass. By default true, or false when pp > "
        "1.",
    )
    schedule: Annotated[ScheduleName, NAME] | None = Field(
        None,
        description="The pipeline schedule. By default `1f1b`, or `interleaved` when vpp > 1. `zero-bubble` is ZB-H1. "
        "`dualpipe-v` has two chunks a rank, and so sets `vpp` to 2.",
    )
    stage_layers: tuple[Annotated[int, whole(0, 2048)], ...] | None = Field(
        None, description="Layers in each of the pp·vpp chunks, in model order. By default, balanced."
    )
    microbatches_per_flush: Annotated[int, whole(1, 2**20)] | None = Field(
        None, description="Microbatches between two flushes of the pipeline. By default, all of them."
    )
    sequence_parallel: Flag = Field(
        True, description="Whether TP also splits the sequence, outside attention and the MLP."
    )
    cp_mode: Annotated[Literal["all-gather", "ring", "all-to-all"], NAME] = Field(
        "all-gather",
        description="How CP ranks exchange attention's inputs. `ring` is ring attention, and `all-to-all` is Ulysses.",
    )


MESH_DEGREES = ("tp", "cp", "ep", "etp", "pp")


def split_by(layout: Mapping[str, Any], axes: tuple[str, ...] = (*MESH_DEGREES, "vpp")) -> dict[str, int]:
    """Those of the layout's degrees among `axes` that are above 1, by name."""
    return {axis: layout[axis] for axis in axes if layout[axis] > 1}


class Optimizer(Table):
    """`[optimizer]`: AdamW or Muon, and how Muon's Newton-Schulz work is distributed."""

    name: Annotated[Literal["adamw", "muon"], NAME] = Field(
        "adamw", description="The optimizer. The keys from `distribution` on are Muon's."
    )
    state_dtype: StateDtype = Field("fp32", description="The dtype of the moments.")
    master_dtype: Annotated[Literal["fp32", "bf16", "fp16"], NAME] = Field(
        "fp32", description="The dtype of the master weights."
    )
    distribution: Annotated[Literal["all-to-all", "owner", "redundant"], NAME] | None = Field(
        None,
        description="How matrices reach the ranks that orthogonalise them. By default `all-to-all`, or `owner` "
        "without FSDP.",
    )
    ns_steps: Annotated[int, whole(1, 100)] = Field(5, description="Newton-Schulz iterations.")
    ns_variant: Annotated[Literal["standard", "symmetric", "gram"], NAME] = Field(
        "standard", description="The form of the Newton-Schulz iteration."
    )
    in_flight: Annotated[int, whole(1, 1024)] = Field(
        3, description="How many Newton-Schulz tasks are in flight at once."
    )
    fuse_gate_up: Flag = Field(
        False, description="Whether an MLP's gate and up matrices are orthogonalised as one matrix."
    )
    share_across_replicas: Flag = Field(
        False, description="Whether replicas divide the Newton-Schulz work. Otherwise each repeats it."
    )
    per_head: Flag = Field(True, description="Whether each attention head's matrix is orthogonalised separately.")
    layers_per_task: Annotated[int, whole(1, 2048)] = Field(
        3, description="A Newton-Schulz task batches the matrices of one shape from this many layers."
    )


Speeds = dict[Annotated[int, whole(0, MAX_GPUS)], Annotated[float, real(0.01, 1)]]
"""For a rank's number, a speed as a share of the normal one."""


class SimulationSettings(Table):
    """`[simulation]`: stragglers, slow links and a hot expert."""

    unfolded: Flag | None = Field(
        None,
        description="Whether to simulate every rank, on up to 256 GPUs, and not only those that set the pace. By "
        "default false.",
    )
    slow_gpus: Speeds = Field(
        {}, description="Stragglers: for a rank's number, its GPU's speed as a share of the normal one."
    )
    slow_nics: Speeds = Field({}, description="For a rank's number, its NIC's speed as a share of the normal one.")
    slow_nvlinks: Speeds = Field(
        {}, description="For a rank's number, its NVLink's speed as a share of the normal one."
    )
    hot_expert: Annotated[float, real(1, 2**16)] | None = Field(
        None, description="Load imbalance from one hot expert: its load over the mean."
    )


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
    """The file that each of those keys came from."""

    @property
    def price_is_assumed(self) -> bool:
        """Whether the price of a GPU-hour is the system's, and not the scenario's own."""
        return "usd_per_gpu_hour" not in self.written["cluster"]

    def to_dict(self) -> dict[str, Any]:
        """The scenario with every default written out. Loaded again, it answers any change as this one does."""
        tree: Tree = {"format": FORMAT}
        about = self.about.model_dump(mode="json", exclude_defaults=True)
        if about:
            tree["about"] = about
        tree["model"] = self._model_name_or_table()
        tree["cluster"] = self._cluster_table()
        tree["training"] = self.training.model_dump(exclude_none=True)
        if lengths_file := self.written["training"].get("document_lengths"):  # its figures depend on seq_len
            tree["training"]["document_lengths"] = lengths_file
        tree["layout"] = self.layout.model_dump(exclude_none=True)
        tree["optimizer"] = self.optimizer.model_dump(exclude_none=True)
        switches = self.stack.model_dump(include=set(Switches.model_fields))
        tree["stack"] = merged(self.written["stack"], switches)
        if self.simulation.unfolded or self.written["simulation"]:
            tree["simulation"] = _given_or_changed(self.simulation, self.written["simulation"])
        tree = plain(tree)
        defaults = self._defaults_in(tree)
        for section in (*AS_WRITTEN, "phase"):
            if self.written.get(section):
                tree[section] = plain(self.written[section])
        return marked(tree, defaults)

    def to_file(self) -> dict[str, Any]:
        """As `to_dict`, but without the system's own figures."""
        tree = self.to_dict()
        defaults = {key: value for key, value in marks(tree).items() if not key.startswith("cluster.")}
        return marked(tree | {"cluster": self.as_given()["cluster"]}, defaults)

    def as_given(self) -> dict[str, Any]:
        """As `to_dict`, but without any default: a file for people to edit."""
        return without_defaults(self.to_dict())

    def _model_name_or_table(self) -> str | Tree:
        """A preset's name. Any other model is written in full, so that the result needs no other file for it."""
        written = self.written["model"]
        if written in (self.model.name, {"base": self.model.name}):
            return self.model.name
        keys = written if isinstance(written, dict) else {"base": written}
        table = _given_or_changed(self.model, keys)
        if "base" not in keys:
            return table
        if PurePath(keys["base"]).is_absolute():
            return table | {"head_dim": self.model.nope_dim}  # as a base, the file would keep it through a change
        return {"base": keys["base"]} | table

    def _cluster_table(self) -> Tree:
        written = self.written["cluster"]
        keys = {*CLUSTER_KEYS, *written} - {"curves"}
        figures = self.system.model_dump(mode="json", include=keys)
        return merged(written, self.cluster.model_dump() | figures)

    def _defaults_in(self, tree: Tree) -> Tree:
        """The values in `tree` that came from a default, a profile or a preset, by dotted key."""
        written = flattened(self.written)
        if str(written.get("layout.vpp")) == "1" and self.layout.vpp > 1:  # the schedule has supplied its own
            del written["layout.vpp"]
        from_files: tuple[str, ...] = ("cluster.", "stack.")
        if "model.base" in flattened(tree):
            from_files += ("model.",)
        if written.get("training.document_lengths"):
            from_files += tuple(f"training.{name}" for name in DOCUMENT_FIGURES)
        fixed_defaults = _fixed_defaults()
        return {
            key: value
            for key, value in flattened(tree).items()
            if written.get(key) is None
            and (key.startswith(from_files) or key in WORKED_OUT or fixed_defaults.get(key) == value)
        }


def _given_or_changed(table: Table, written: Tree) -> Tree:
    """The keys of a table that the user gave, and any other that is not at its default."""
    return table.model_dump(exclude_defaults=True) | table.model_dump(include=set(written), exclude_none=True)


@cache
def _fixed_defaults() -> Tree:
    """By dotted key, the defaults that depend on nothing."""
    tables: dict[str, type[Table]] = {"training": Training, "layout": Layout, "optimizer": Optimizer}
    return {
        f"{section}.{name}": plain(key.default)
        for section, table in tables.items()
        for name, key in table.model_fields.items()
        if not key.is_required()
    }
