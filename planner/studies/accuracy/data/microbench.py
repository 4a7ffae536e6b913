"""Microbenchmarks of kernels and collectives: each measured time, paired with a function that predicts it.

hardware/microbench/README.md says what a row of each file is.
"""

import csv
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from planner.machine.collectives import Placement, transfer
from planner.machine.fabric import Fabric, fabric_of
from planner.machine.kernels import US, Kernels
from planner.spec.cached import cached_property
from planner.spec.dtypes import ELEMENT_BYTES
from planner.spec.loading.catalog import data_path
from planner.spec.system import System
from planner.workload.ops import CollectiveKind, FusedAttention, Routing

CsvRow = dict[str, str]

# By their names in nccl-tests.
COLLECTIVES: dict[str, CollectiveKind] = {
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_reduce",
    "alltoall": "all_to_all",
    "sendrecv": "send",
}
ATTENTION_CURVE_KINDS = {"mha": "gqa", "gqa": "gqa", "mla": "mla"}
DIRECTIONS = {"fwd": "forward", "bwd": "backward"}
RACK_DOMAIN_GPUS = 64  # of each NVLink domain, in the tests across GB200 and GB300 racks
FUSED_MOE_LAUNCHES = 6  # of the memory-bound kernels around a fused MoE forward's two GEMMs

DEEPEP_SYSTEMS = {"sm90": "h100", "sm100": "b200"}  # for rows that name only an architecture
DEEPEP_EXPERTS = 256  # its benchmarks use DeepSeek V3's shape
DEEPEP_GPUS_PER_NODE = 8
DEEPEP_DTYPES = {"dispatch": "fp8-block", "combine": "bf16"}


class Bench:
    """A system as a microbenchmark sees it: kernels run unthrottled, and the fabric is as large as any test needs."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.kernels = Kernels(system, sustained=False)

    def transfer_s(
        self, kind: CollectiveKind, size_bytes: float, placement: Placement, routing: Routing | None = None
    ) -> float:
        return transfer(self.system.curves, self.fabric, kind, size_bytes, placement, routing).seconds

    @cached_property
    def fabric(self) -> Fabric:
        """A benchmark has the GPUs and the network to itself, and keeps a ring full even with small chunks."""
        return replace(fabric_of(self.system, 2**20), ring_chunk_bytes=0.0)


@dataclass(frozen=True)
class Timing:
    """A measured time on a named system, and a function that predicts it from that system's curves.

    `predict` takes a `Bench` and a nuisance parameter, which stands for what the benchmark does besides the kernel of
    interest, such as quantising its input. The fit estimates that parameter with the curve, and then drops it.
    """

    system: str
    seconds: float
    predict: Callable[[Bench, float], float]


@cache
def read_rows(name: str) -> list[CsvRow]:
    """The rows of a CSV file in hardware/microbench. Callers must not change them."""
    with data_path(f"hardware/microbench/{name}.csv").open(newline="") as lines:
        return list(csv.DictReader(lines))


def dtype_of(row: CsvRow) -> str:
    return row["dtype"].replace("_", "-")


def _seconds(row: CsvRow) -> float:
    return float(row["time_us"]) * US


def _gemm_shape(row: CsvRow) -> tuple[int, int, int]:
    return int(row["m"]), int(row["n"]), int(row["k"])


def gemm_timing(system: str, m: int, n: int, k: int, dtype: str, seconds: float) -> Timing:
    """A dense GEMM. In low precision the time includes quantising the activations, at an unknown cost per element."""

    def predict(bench: Bench, bytes_per_element: float) -> float:
        gemm_s = bench.kernels.gemm_s(m, n, k, dtype)
        if dtype in ("bf16", "fp16"):
            return gemm_s
        return gemm_s + bench.kernels.memory_bound_s(bytes_per_element * m * k)

    return Timing(system, seconds, predict)


def from_gemm_row(row: CsvRow) -> Timing:
    m, n, k = _gemm_shape(row)
    if row["source"] == "aiter":  # its operands are quantised beforehand
        return Timing(row["system"], _seconds(row), lambda bench, _: bench.kernels.gemm_s(m, n, k, dtype_of(row)))
    return gemm_timing(row["system"], m, n, k, dtype_of(row), _seconds(row))


def from_looped_gemm_row(row: CsvRow) -> Timing:
    """A loop of one GEMM for each expert. These ran throttled, as in training, by an unknown factor."""
    groups = int(row["groups"])
    tokens, out_features, in_features = _gemm_shape(row)
    shape_by_pass = {
        "fwd": (tokens, out_features, in_features),
        "dgrad": (tokens, in_features, out_features),
        "wgrad": (out_features, in_features, tokens),
    }
    m, n, k = shape_by_pass[row["pass"]]
    out_bytes = 8 if row["pass"] == "wgrad" else 2  # a weight gradient is read and written in FP32

    def predict(bench: Bench, slowdown: float) -> float:
        return bench.kernels.grouped_gemm_s(m, n, k, "bf16", groups, out_bytes, looped=True, scale=1 / slowdown)

    return Timing(row["system"], _seconds(row), predict)


def from_moe_row(row: CsvRow) -> Timing:
    """The fused forward of one rank's experts. It also permutes and quantises, at an unknown cost per element."""
    tokens = int(row["tokens"])
    hidden = int(row["hidden"])
    ffn = int(row["ffn"])
    experts = int(row["experts"])
    dtype = dtype_of(row)
    tokens_per_expert = tokens * int(row["topk"]) / experts
    local_experts = experts // int(row["ep"])
    elements = tokens * hidden + local_experts * tokens_per_expert * (hidden + ffn)

    def predict(bench: Bench, bytes_per_element: float) -> float:
        kernels = bench.kernels
        up_s = kernels.grouped_gemm_s(tokens_per_expert, 2 * ffn, hidden, dtype, local_experts, 2, looped=False)
        down_s = kernels.grouped_gemm_s(tokens_per_expert, hidden, ffn, dtype, local_experts, 2, looped=False)
        memory_bound_s = kernels.memory_bound_s(bytes_per_element * elements, launches=FUSED_MOE_LAUNCHES)
        return up_s + down_s + memory_bound_s

    return Timing(row["system"], _seconds(row), predict)


def attention_curve(row: CsvRow) -> str:
    """The name of the curve that a row of attention.csv measures, such as `bf16-gqa-forward`."""
    kind = ATTENTION_CURVE_KINDS[row["kind"]]
    return f"{row['dtype']}-{kind}-{DIRECTIONS[row['pass']]}"


def from_attention_row(row: CsvRow) -> Timing:
    """A causal attention kernel, in which a query sees half of the sequence on average."""
    seq_len = int(row["seq"])
    op = FusedAttention(
        name="attention",
        queries=int(row["batch"]) * seq_len * int(row["heads"]),
        keys=seq_len / 2,
        qk_dim=int(row["qk_dim"]),
        v_dim=int(row["v_dim"]),
        dtype=row["dtype"],
        backward=row["pass"] == "bwd",
    )
    is_mla = op.qk_dim > op.v_dim

    def predict(bench: Bench, _: float) -> float:
        return bench.kernels.attention_s(op.flops, op.keys, op.dtype, is_mla, op.backward)

    return Timing(row["system"], _seconds(row), predict)


def collective_timing(
    system: str, kind: CollectiveKind, size_bytes: float, gpus: int, gpus_in_domain: int, seconds: float
) -> Timing:
    """A collective over `gpus`, of which `gpus_in_domain` share each NVLink domain."""
    placement = Placement(size=gpus, in_domain=gpus_in_domain, in_unit=gpus)

    def predict(bench: Bench, _: float) -> float:
        return bench.transfer_s(kind, size_bytes, placement)

    return Timing(system, seconds, predict)


def from_collective_row(row: CsvRow) -> Timing:
    gpus = int(row["gpus"])
    if row["fabric"] == "nvlink":
        gpus_in_domain = gpus
    elif row["system"].startswith("gb"):
        gpus_in_domain = RACK_DOMAIN_GPUS
    else:
        gpus_in_domain = gpus // int(row["nodes"])
    return collective_timing(
        row["system"],
        COLLECTIVES[row["op"]],
        size_bytes=float(row["bytes"]),
        gpus=gpus,
        gpus_in_domain=gpus_in_domain,
        seconds=_seconds(row),
    )


def from_deepep_row(row: CsvRow) -> Timing:
    """A DeepEP dispatch or combine, published either as a time or as a logical bandwidth."""
    ep = int(row["ep"])
    routing = Routing(DEEPEP_EXPERTS, int(row["topk"]))
    placement = Placement(size=ep, in_domain=min(ep, DEEPEP_GPUS_PER_NODE), in_unit=ep)
    size_bytes = int(row["tokens"]) * int(row["hidden"]) * ELEMENT_BYTES[DEEPEP_DTYPES[row["phase"]]]

    if row["time_us"]:
        seconds = _seconds(row)
    else:
        # A logical bandwidth counts a token once for each GPU (on NVLink) or node (on the network) that it goes to.
        destinations = ep if row["link"] == "nvlink" else ep // DEEPEP_GPUS_PER_NODE
        logical_bytes = size_bytes * destinations * routing.reaches(1 / destinations)
        seconds = logical_bytes / float(row["logical_gb_per_s"]) / 1e9

    def predict(bench: Bench, _: float) -> float:
        return bench.transfer_s("dispatch", size_bytes, placement, routing)

    return Timing(DEEPEP_SYSTEMS.get(row["system"], row["system"]), seconds, predict)
