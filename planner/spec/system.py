"""A hardware profile: GPU, node, rack and fabric, with the curves fitted to its measurements."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from planner.files.errors import nearest, refuse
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
    """The share of the peak that a large GEMM reaches."""
    ramp_k: Amount
    """The fixed cost of each output, as a length that is added to k."""
    tail_waves: Amount
    """What the last wave wastes, in 128×128 tiles for each SM."""
    latency_us: Amount
    """The fixed time of a kernel."""
    grouped: Share
    """A grouped GEMM's rate, against a plain one's."""


class AttentionCurve(Table):
    """A fused attention kernel: `efficiency` of peak, with a fixed cost for each query of `ramp_keys` keys."""

    efficiency: Share
    """The share of the peak that long sequences reach."""
    ramp_keys: Amount
    """The fixed cost of each query, in keys."""


class LinkCurve(Table):
    """One collective on one kind of link."""

    efficiency: Annotated[float, real(0.01, 1.25)]  # a switch that reduces lets an all-reduce beat a ring
    """The share of the line rate that large messages reach."""
    few_peers: Annotated[float, real(0, 1.5)] = 0.0
    """A small group gets 1 − this / ranks of the rate."""
    latency_us: Amount
    """The fixed time of a collective."""
    hop_us: Amount = 0.0
    """The time of each hop."""
    ramp_us: Amount = 0.0
    """How slowly the rate rises with size: it adds √(wire time · this)."""


class LinkCurves(Table):
    ring: LinkCurve
    """All-gather and reduce-scatter."""
    all_reduce: LinkCurve
    """All-reduce."""
    all_to_all: LinkCurve
    """NCCL's all-to-all."""
    send: LinkCurve
    """A send to one peer."""
    dispatch: LinkCurve
    """The dispatch and combine of DeepEP and HybridEP."""


class Curves(Table):
    """What kernels and collectives achieve. docs/hardware.md gives the formulas."""

    memory_efficiency: Share
    """The share of HBM's rate that a memory-bound kernel reaches."""
    group_latency_us: Amount
    """The fixed time of each group in a looped GEMM."""
    attention_latency_us: Amount
    """The fixed time of an attention kernel."""
    link_blend: Annotated[float, real(1, 100)]
    """The power p that blends a collective's times on NVLink and on the network, as (aᵖ + bᵖ)^(1/p)."""
    ns_standard: Share
    """The rate of standard Newton-Schulz, against its three plain GEMMs."""
    ns_symmetric: Share
    """The rate of symmetric Newton-Schulz, against those GEMMs."""
    gemm: dict[Literal["bf16", "fp8", "fp8-block", "nvfp4"], GemmCurve]
    """A GEMM curve for each dtype."""
    attention: dict[str, AttentionCurve]
    """An attention curve for each dtype, kind and pass, with a name like `bf16-gqa-forward`."""
    attention_kernels: dict[AttentionKernel, Factor]
    """The attention kernels that run on this GPU, each with its rate against the curve."""
    nvlink: LinkCurves
    """Collectives inside an NVLink domain."""
    network: LinkCurves
    """Collectives between NVLink domains."""


class System(Table):
    """Rates are dense peaks for one GPU, and links are for one GPU, each way."""

    description: str = ""
    """What the system is, for the reader."""
    like: str = ""
    """The shipped profile that this one is, or starts from."""
    sources: dict[str, str] = {}  # noqa: RUF012
    """For a figure or a group of them, where it comes from."""

    precisions: tuple[Precision, ...]
    """The precisions that the GPU has."""
    bf16_tflops: Rate
    """The dense BF16 peak."""
    fp8_tflops: Amount = 0.0
    """The dense FP8 peak."""
    fp4_tflops: Amount = 0.0
    """The dense FP4 peak."""
    sustained_clock: Annotated[float, real(0.01, 1.2)]
    """The kernels' rate in a long run, against a short burst."""
    low_precision_clock: Annotated[float, real(0.01, 2)]
    """How FP8 and FP4 kernels are throttled in a long run, against BF16 ones."""
    memory_gib: Rate
    """A GPU's memory, as PyTorch sees it."""
    hbm_tb_per_s: Rate
    """The rate of that memory."""
    sms: Annotated[int, whole(64, 2**16)]
    """A GPU's streaming multiprocessors."""
    context_gib: Amount
    """The CUDA context, loaded kernels and library handles."""
    communicator_gib: Amount
    """NCCL's buffers for each process group."""
    host_speed: Annotated[float, real(1e-3, 1e9)]
    """The rate at which the host launches kernels, against an x86 host's."""

    gpus_per_node: Count
    """GPUs in a node."""
    nvlink_gpus: Count
    """GPUs in an NVLink domain."""
    gpus_per_domain: Count
    """How many GPUs of an NVLink domain the job uses: 64 on NVL72."""
    nvlink_gb_per_s: Rate
    """NVLink's gigabytes a second for each GPU, each way."""
    domains_per_rack: Count
    """NVLink domains in a rack."""
    domains_per_unit: Count
    """NVLink domains under one set of leaves."""
    nic_gbps: Rate
    """The network's gigabits a second for each GPU, each way."""
    oversubscription: Annotated[float, real(1, 1000)]
    """The oversubscription of the spine: 1 in every shipped system."""

    node_kw: Rate
    """A node's power."""
    usd_per_gpu_hour: Amount
    """The price. A shipped system's is an assumption, and the output says so."""
    curves: Curves
    """What kernels and collectives achieve."""

    @property
    def node_gpus(self) -> int:
        """Those of a node that a job uses."""
        return min(self.gpus_per_node, self.gpus_per_domain)

    @property
    def unit_gpus(self) -> int:
        """Those that a job uses under one set of leaves."""
        return self.gpus_per_domain * self.domains_per_unit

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
