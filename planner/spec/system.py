"""A hardware profile: GPU, node, rack and fabric, with the curves fitted to its measurements."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from planner.spec.errors import nearest, refuse
from planner.spec.values import NAME, Table, real, whole

Precision = Annotated[Literal["bf16", "fp16", "fp8", "fp8-block", "mxfp8", "nvfp4"], NAME]
AttentionKernel = Annotated[Literal["cudnn", "flash3", "flash2", "flex", "unfused"], NAME]

Rate = Annotated[float, real(1e-3, 1e9)]
Amount = Annotated[float, real(0, 1e9)]
Share = Annotated[float, real(0.01, 1)]
Factor = Annotated[float, real(0.01, 100)]
Count = Annotated[int, whole(1, 2**16)]


class GemmCurve(Table):
    """One dtype's GEMM: `efficiency` of peak, less a ramp along k and a last wave that is not full."""

    efficiency: Share
    ramp_k: Amount
    tail_waves: Amount
    latency_us: Amount
    grouped: Share


class AttentionCurve(Table):
    """A fused attention kernel: `efficiency` of peak, with a fixed cost for each query of `ramp_keys` keys."""

    efficiency: Share
    ramp_keys: Amount


class LinkCurve(Table):
    """One collective on one kind of link."""

    efficiency: Annotated[float, real(0.01, 1.25)]  # a switch that reduces lets an all-reduce beat a ring
    few_peers: Annotated[float, real(0, 1.5)] = 0.0
    latency_us: Amount
    hop_us: Amount = 0.0
    ramp_us: Amount = 0.0


class LinkCurves(Table):
    ring: LinkCurve
    all_reduce: LinkCurve
    all_to_all: LinkCurve
    send: LinkCurve
    dispatch: LinkCurve


class Curves(Table):
    """What kernels and collectives achieve. docs/hardware.md gives the formulas."""

    memory_efficiency: Share
    group_latency_us: Amount
    attention_latency_us: Amount
    link_blend: Annotated[float, real(1, 100)]
    ns_standard: Share
    ns_symmetric: Share
    gemm: dict[Literal["bf16", "fp8", "fp8-block", "nvfp4"], GemmCurve]
    attention: dict[str, AttentionCurve]
    attention_kernels: dict[AttentionKernel, Factor]
    nvlink: LinkCurves
    network: LinkCurves


class System(Table):
    """Rates are dense peaks for one GPU, and links are for one GPU, each way."""

    description: str = ""
    like: str = ""  # the shipped profile that this one is, or starts from
    sources: dict[str, str] = {}  # noqa: RUF012

    precisions: tuple[Precision, ...]
    bf16_tflops: Rate
    fp8_tflops: Amount = 0.0
    fp4_tflops: Amount = 0.0
    sustained_clock: Annotated[float, real(0.01, 1.2)]
    low_precision_clock: Annotated[float, real(0.01, 2)]
    memory_gib: Rate
    hbm_tb_per_s: Rate
    sms: Annotated[int, whole(64, 2**16)]
    context_gib: Amount
    communicator_gib: Amount
    host_speed: Annotated[float, real(1e-3, 1e9)]

    gpus_per_node: Count
    nvlink_gpus: Count
    gpus_per_domain: Count
    nvlink_gb_per_s: Rate
    domains_per_rack: Count
    domains_per_unit: Count
    nic_gbps: Rate
    oversubscription: Annotated[float, real(1, 1000)]

    node_kw: Rate
    usd_per_gpu_hour: Amount
    curves: Curves

    def peak_flops(self, dtype: str) -> float:
        """Dense FLOP/s in a training precision."""
        tflops = {"bf16": self.bf16_tflops, "fp16": self.bf16_tflops, "nvfp4": self.fp4_tflops}
        return tflops.get(dtype, self.fp8_tflops) * 1e12

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        used, node = self.gpus_per_domain, self.gpus_per_node
        if used > self.nvlink_gpus:
            rule = f"an NVLink domain has {self.nvlink_gpus} GPUs (cluster.nvlink_gpus)"
            raise refuse("cluster.gpus_per_domain", used, rule, [self.nvlink_gpus])
        if used > node and used % node:
            working = nearest(used, range(node, self.nvlink_gpus + 1, node))
            raise refuse("cluster.gpus_per_domain", used, f"must be whole nodes of {node} GPUs", working)
        for dtype in self.precisions:
            if self.peak_flops(dtype) < 1e9 or curve_name(dtype) not in self.curves.gemm:
                key = "fp4_tflops" if dtype == "nvfp4" else "fp8_tflops"
                rule = f"{dtype} needs cluster.{key} above 0 and cluster.curves.gemm.{curve_name(dtype)}"
                raise refuse("cluster.precisions", self.precisions, rule)
        for name in ("bf16-gqa-forward", "bf16-gqa-backward", *self.curves.attention):
            if name not in self.curves.attention or name not in ATTENTION_CURVES:
                rule = "curves are named bf16|fp8-gqa|mla-forward|backward, and both bf16-gqa ones are required"
                raise refuse("cluster.curves.attention", name, rule)
        return self


ATTENTION_CURVES = [f"{d}-{k}-{p}" for d in ("bf16", "fp8") for k in ("gqa", "mla") for p in ("forward", "backward")]


def curve_name(dtype: str) -> Literal["bf16", "fp8", "fp8-block", "nvfp4"]:
    """The GEMM curve that a precision follows. MXFP8 is block-scaled FP8, for which there are measurements."""
    match dtype:
        case "fp8" | "nvfp4":
            return dtype
        case "fp8-block" | "mxfp8":
            return "fp8-block"
    return "bf16"
