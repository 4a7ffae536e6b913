"""Measured kernels and collectives, and what the curves predict for each."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from planner.machine.collectives import Placement, transfer
from planner.machine.fabric import Fabric, fabric_of
from planner.machine.kernels import US, Kernels
from planner.spec.dtypes import ELEMENT_BYTES
from planner.spec.loading.catalog import data_path
from planner.spec.system import System
from planner.workload.ops import CollectiveKind, FusedAttention, Routing

CsvRow = dict[str, str]
COLLECTIVES: dict[str, CollectiveKind] = {
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_reduce",
    "alltoall": "all_to_all",
    "sendrecv": "send",
}
DEEPEP_HOSTS = {"sm90": "h100", "sm100": "b200"}
DEEPEP_EXPERTS = 256  # its benchmarks use DeepSeek V3's shape


class Bench:
    """A system on a test bench: kernels run in short bursts, and the fabric is as large as any test needs."""

    def __init__(self, system: System) -> None:
        self.system, self.kernels = system, Kernels(system, sustained=False)

    def transfer_s(self, kind: CollectiveKind, size: float, where: Placement, routing: Routing | None = None) -> float:
        return transfer(self.system.curves, self.fabric, kind, size, where, routing).seconds

    @cached_property
    def fabric(self) -> Fabric:
        return fabric_of(self.system, 2**20)


@dataclass(frozen=True)
class Timing:
    """`predict` also takes the bytes that the benchmark moves for each element that it quantises or permutes."""

    system: str
    seconds: float
    predict: Callable[[Bench, float], float]


@cache
def rows(file: str) -> list[CsvRow]:
    with data_path(f"hardware/microbench/{file}.csv").open(newline="") as lines:
        return list(csv.DictReader(lines))


def dtype_of(row: CsvRow) -> str:
    return row["dtype"].replace("_", "-")


def gemm(system: str, m: int, n: int, k: int, dtype: str, seconds: float) -> Timing:
    def predict(bench: Bench, extra_bytes: float) -> float:
        quantise = 0 if dtype in ("bf16", "fp16") else bench.kernels.sweep_s(extra_bytes * m * k)
        return bench.kernels.gemm_s(m, n, k, dtype) + quantise

    return Timing(system, seconds, predict)


def gemm_row(row: CsvRow) -> Timing:
    return gemm(row["system"], int(row["m"]), int(row["n"]), int(row["k"]), dtype_of(row), float(row["time_us"]) * US)


def looped_row(row: CsvRow) -> Timing:
    """These kernels ran throttled, as in training, so here the benchmark's own constant scales the arithmetic."""
    groups, m, n, k = (int(row[key]) for key in ("groups", "m", "n", "k"))
    m, n, k, out_bytes = {"fwd": (m, n, k, 2), "dgrad": (m, k, n, 2), "wgrad": (n, k, m, 8)}[row["pass"]]

    def predict(bench: Bench, slowdown: float) -> float:
        return bench.kernels.grouped_gemm_s(m, n, k, "bf16", groups, out_bytes, looped=True, scale=1 / slowdown)

    return Timing(row["system"], float(row["time_us"]) * US, predict)


def moe_row(row: CsvRow) -> Timing:
    tokens, hidden, ffn, experts, top_k, ep = (
        int(row[key]) for key in ("tokens", "hidden", "ffn", "experts", "topk", "ep")
    )
    each, groups = tokens * top_k / experts, experts // ep

    def predict(bench: Bench, extra_bytes: float) -> float:
        shapes = ((2 * ffn, hidden), (hidden, ffn))
        gemms = sum(bench.kernels.grouped_gemm_s(each, n, k, dtype_of(row), groups, 2, looped=False) for n, k in shapes)
        return gemms + bench.kernels.sweep_s(
            extra_bytes * (tokens * hidden + groups * each * (hidden + ffn)), launches=6
        )

    return Timing(row["system"], float(row["time_us"]) * US, predict)


def attention_curve(row: CsvRow) -> str:
    return (
        f"{row['dtype']}-{'mla' if row['kind'] == 'mla' else 'gqa'}-{'forward' if row['pass'] == 'fwd' else 'backward'}"
    )


def attention_row(row: CsvRow) -> Timing:
    batch, seq, heads, qk, v = (int(row[key]) for key in ("batch", "seq", "heads", "qk_dim", "v_dim"))
    a = FusedAttention("attention", batch * seq * heads, seq / 2, qk, v, row["dtype"], row["pass"] == "bwd")
    seconds = float(row["time_us"]) * US
    return Timing(
        row["system"], seconds, lambda bench, _: bench.kernels.attention_s(a.flops, a.keys, a.dtype, qk > v, a.backward)
    )


def collective(system: str, kind: CollectiveKind, size: float, gpus: int, in_domain: int, seconds: float) -> Timing:
    where = Placement(gpus, in_domain, gpus)
    return Timing(system, seconds, lambda bench, _: bench.transfer_s(kind, size, where))


def collective_row(row: CsvRow) -> Timing:
    gpus, rack = int(row["gpus"]), 64
    in_domain = (
        gpus if row["fabric"] == "nvlink" else rack if row["system"].startswith("gb") else gpus // int(row["nodes"])
    )
    return collective(
        row["system"], COLLECTIVES[row["op"]], float(row["bytes"]), gpus, in_domain, float(row["time_us"]) * US
    )


def deepep_row(row: CsvRow) -> Timing:
    """FP8 dispatch and BF16 combine. A logical rate counts each token once for each place that it goes."""
    ep, routing = int(row["ep"]), Routing(DEEPEP_EXPERTS, int(row["topk"]))
    size = (
        int(row["tokens"]) * int(row["hidden"]) * ELEMENT_BYTES["fp8-block" if row["phase"] == "dispatch" else "bf16"]
    )
    where = Placement(ep, min(ep, 8), ep)
    places = ep if row["link"] == "nvlink" else ep // 8
    logical = size * places * routing.reaches(1 / places)
    seconds = float(row["time_us"]) * US if row["time_us"] else logical / float(row["logical_gb_per_s"]) / 1e9
    system = DEEPEP_HOSTS.get(row["system"], row["system"])
    return Timing(system, seconds, lambda bench, _: bench.transfer_s("dispatch", size, where, routing))
