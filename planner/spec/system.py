"""A hardware profile: GPU, node, rack and fabric, with the curves fitted to its measurements."""

from itertools import product
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from planner.files.errors import nearest, refuse
from planner.spec.values import NAME, Table, real, whole

Precision = Annotated[Literal["bf16", "fp16", "fp8", "fp8-block", "mxfp8", "nvfp4"], NAME]
AttentionKernel = Annotated[Literal["cudnn", "flash3", "flash2", "flex", "unfused"], NAME]
Network = Annotated[Literal["infiniband", "roce", "efa", "tcp"], NAME]
Vendor = Annotated[Literal["nvidia", "amd"], NAME]
ScaleUp = Annotated[Literal["switch", "mesh"], NAME]

Rate = Annotated[float, real(1e-3, 1e9)]
Amount = Annotated[float, real(0, 1e9)]
Share = Annotated[float, real(0.01, 1)]
Factor = Annotated[float, real(0.01, 100)]
Count = Annotated[int, whole(1, 2**16)]

GemmCurveName = Literal["bf16", "fp8", "fp8-block", "mxfp8", "nvfp4"]

GEMM_CURVE_OF_PRECISION: dict[str, GemmCurveName] = {
    "bf16": "bf16",
    "fp16": "bf16",
    "fp8": "fp8",
    "fp8-block": "fp8-block",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
}
MXFP8_STAND_INS: tuple[GemmCurveName, ...] = ("fp8", "fp8-block")  # in order, for a profile with no MXFP8 curve
PEAK_KEY_OF_PRECISION = {
    "bf16": "bf16_tflops",
    "fp16": "bf16_tflops",
    "fp8": "fp8_tflops",
    "fp8-block": "fp8_tflops",
    "mxfp8": "fp8_tflops",
    "nvfp4": "fp4_tflops",
}
SCALE_UP_NAMES = {"nvidia": "NVLink", "amd": "xGMI"}
SPARSE_CURVE_NAME = "bf16-sparse-forward"
REQUIRED_ATTENTION_CURVES = ("bf16-gqa-forward", "bf16-gqa-backward")
ATTENTION_CURVES = ["-".join(parts) for parts in product(("bf16", "fp8"), ("gqa", "mla"), ("forward", "backward"))]


def curve_name(dtype: str) -> GemmCurveName:
    """The name of a precision's own GEMM curve."""
    return GEMM_CURVE_OF_PRECISION[dtype]


class GemmCurve(Table):
    """The speed of one dtype's GEMMs: a share of the peak, less the losses to a short k and to wave quantisation."""

    efficiency: Share = Field(description="The share of the peak that a large GEMM reaches.")
    ramp_k: Amount = Field(description="The fixed cost of each output, as a length that is added to k.")
    tail_waves: Amount = Field(
        description="Wave quantisation: what the last wave wastes, in 128×128 tiles for each SM."
    )
    latency_us: Amount = Field(description="The fixed latency of a kernel.")
    grouped: Share = Field(description="A grouped GEMM's rate, relative to a plain one's.")


class AttentionCurve(Table):
    """The speed of a fused attention kernel: a share of the peak, less a fixed cost for each query."""

    efficiency: Share = Field(description="The share of the peak that long sequences reach.")
    ramp_keys: Amount = Field(description="The fixed cost of each query, as a number of extra keys.")


class LinkCurve(Table):
    """The bandwidth and latency of one collective on one kind of link."""

    efficiency: Annotated[float, real(0.01, 1.25)] = Field(
        description="The share of the line rate that large messages reach. In-switch reduction can take an all-reduce "
        "above 1."
    )
    few_peers: Annotated[float, real(0, 1.5)] = Field(
        0.0, description="The penalty of a small group, which gets 1 − this / ranks of the rate."
    )
    latency_us: Amount = Field(description="The fixed latency of a collective.")
    hop_us: Amount = Field(0.0, description="The latency of each hop.")
    ramp_us: Amount = Field(
        0.0, description="How slowly bandwidth rises with message size: it adds √(wire time · this)."
    )


class LinkCurves(Table):
    """A curve for each collective on one kind of link."""

    ring: LinkCurve = Field(description="All-gather and reduce-scatter.")
    all_reduce: LinkCurve = Field(description="All-reduce.")
    all_to_all: LinkCurve = Field(description="NCCL's all-to-all.")
    send: LinkCurve = Field(description="A point-to-point send.")
    dispatch: LinkCurve = Field(description="The dispatch and combine of DeepEP and HybridEP.")


class Curves(Table):
    """What kernels and collectives achieve. docs/hardware.md gives the formulas."""

    memory_efficiency: Share = Field(description="The share of HBM bandwidth that a memory-bound kernel reaches.")
    group_latency_us: Amount = Field(description="The fixed latency of each group in a looped GEMM.")
    attention_latency_us: Amount = Field(description="The fixed latency of an attention kernel.")
    link_blend: Annotated[float, real(1, 100)] = Field(
        description="The power p that blends a collective's times on NVLink and on the network, as (aᵖ + bᵖ)^(1/p)."
    )
    ns_standard: Share = Field(description="The rate of Newton-Schulz's plain products, relative to the GEMM curve.")
    ns_symmetric: Share = Field(description="The rate of its symmetric products, on the tiles that they compute.")
    gemm: dict[GemmCurveName, GemmCurve] = Field(description="A GEMM curve for each dtype.")
    attention: dict[str, AttentionCurve] = Field(
        description="An attention curve for each dtype, kind and pass, with a name like `bf16-gqa-forward`."
    )
    attention_kernels: dict[AttentionKernel, Factor] = Field(
        description="The attention kernels that run on this GPU, each with its rate relative to the curve."
    )
    nvlink: LinkCurves = Field(description="Collectives inside an NVLink domain.")
    network: LinkCurves = Field(description="Collectives between NVLink domains.")

    def gemm_name(self, dtype: str) -> GemmCurveName:
        """The GEMM curve that a precision follows here: its own, or else one that stands in for it."""
        name = curve_name(dtype)
        if name == "mxfp8" and name not in self.gemm:
            return next((stand_in for stand_in in MXFP8_STAND_INS if stand_in in self.gemm), name)
        return name


class NetworkTraits(Table):
    """How one kind of network compares with the InfiniBand that the network curves were measured on."""

    ring_rate: Factor = Field(1.0, description="The relative bandwidth of rings, trees, DeepEP and HybridEP.")
    peer_rate: Factor = Field(1.0, description="The relative bandwidth of NCCL's all-to-all, and of sends.")
    dispatch_setup_us: Amount = Field(
        0.0, description="What their training kernels add to each call, where the host must pass on counts and credits."
    )
    dispatch_token_us: Amount = Field(
        0.0, description="The least time for DeepEP or HybridEP to send one token, where the host must post each."
    )
    latency: Factor = Field(1.0, description="The relative latency of an NCCL collective, and of each of its hops.")
    dispatch_latency: Factor = Field(1.0, description="The relative latency of DeepEP and HybridEP.")


class Networks(Table):
    """The traits of each value of `cluster.network`."""

    infiniband: NetworkTraits = Field(NetworkTraits(), description="InfiniBand.")
    roce: NetworkTraits = Field(NetworkTraits(), description="RDMA over Ethernet.")
    efa: NetworkTraits = Field(NetworkTraits(), description="AWS's Elastic Fabric Adapter.")
    tcp: NetworkTraits = Field(NetworkTraits(), description="Sockets, without RDMA.")


class Anchor(Table):
    """A measured run that a profile was calibrated to."""

    id: str = Field(description="The run's name, for the reader.")
    error: Annotated[float, real(-1, 1e12)] = Field(description="The profile's step time over the run's, less 1.")
    labels: dict[str, str] = Field(description="The run's model, GPU, stack and switches.")
    sizes: dict[str, Annotated[float, real(1e-3, 1e12)]] = Field(description="Its GPUs, batch and degrees.")


class System(Table):
    """A kind of cluster. FLOP rates are one GPU's dense peaks, and bandwidths are one GPU's, in each direction."""

    description: str = Field("", description="What the system is, for the reader.")
    like: str = Field("", description="The shipped profile that this one is, or is based on.")
    sources: dict[str, str] = Field({}, description="The source of each figure, or group of figures.")

    vendor: Vendor = Field(
        "nvidia",
        description="The GPU's maker. On AMD, the keys that name NVLink are about xGMI, and SMs are compute units.",
    )
    precisions: tuple[Precision, ...] = Field(description="The precisions that the GPU supports.")
    bf16_tflops: Rate = Field(description="The dense BF16 peak.")
    fp8_tflops: Amount = Field(0.0, description="The dense FP8 peak.")
    fp4_tflops: Amount = Field(0.0, description="The dense FP4 peak.")
    sustained_clock: Annotated[float, real(0.01, 1.2)] = Field(
        description="Throttling: the kernels' rate in a long run, relative to a short burst."
    )
    low_precision_clock: Annotated[float, real(0.01, 2)] = Field(
        description="The sustained clock of FP8 and FP4 kernels, relative to that of BF16 ones."
    )
    speed_spread: Annotated[float, real(0, 1)] = Field(
        0.0,
        description="The relative standard deviation of the GPUs' speeds. A step waits for the slowest.",
    )
    memory_gib: Rate = Field(description="A GPU's memory, as PyTorch sees it.")
    hbm_tb_per_s: Rate = Field(description="A GPU's memory bandwidth.")
    sms: Annotated[int, whole(8, 2**16)] = Field(description="A GPU's streaming multiprocessors.")
    context_gib: Amount = Field(description="Memory for the CUDA context, loaded kernels and library handles.")
    communicator_gib: Amount = Field(description="Memory for NCCL's buffers, for each process group.")
    host_speed: Annotated[float, real(1e-3, 1e9)] = Field(
        description="The rate at which the host launches kernels, relative to an x86 host's."
    )
    host_link_gb_per_s: Rate = Field(description="What a GPU copies to or from its host's memory, each way.")
    host_memory_gib: Rate = Field(description="A GPU's share of its node's memory.")
    cpu_adam_gparams_per_s: Rate = Field(
        description="Billions of parameters that a GPU's share of its node's CPUs updates in a second."
    )

    gpus_per_node: Count = Field(description="GPUs in a node.")
    nvlink_gpus: Count = Field(description="GPUs in an NVLink domain.")
    gpus_per_domain: Count = Field(description="How many GPUs of an NVLink domain the job uses: 64 on NVL72.")
    nvlink_gb_per_s: Rate = Field(description="NVLink's gigabytes a second for each GPU, each way.")
    scale_up: ScaleUp = Field(
        "switch",
        description="What joins a domain's GPUs. In a `mesh`, `nvlink_gb_per_s` is the sum of a link to each peer, and "
        "a group has only the links between its members.",
    )
    domains_per_rack: Count = Field(description="NVLink domains in a rack.")
    domains_per_unit: Count = Field(description="NVLink domains in a scalable unit, under one set of leaf switches.")
    nic_gbps: Rate = Field(description="The network's gigabits a second for each GPU, each way.")
    network: Network = Field("infiniband", description="The kind of network between NVLink domains.")
    networks: Networks = Field(Networks(), description="How each kind of network compares with InfiniBand.")
    ring_chunk_kib: Amount = Field(
        0.0,
        description="A ring between domains runs at half its rate when each of its steps carries a chunk this small.",
    )
    spine_hop_us: Amount = Field(0.0, description="What crossing the spine adds to a hop.")
    oversubscription: Annotated[float, real(1, 1000)] = Field(
        description="The oversubscription of the spine: 1 in every shipped system."
    )

    node_kw: Rate = Field(description="A node's power.")
    usd_per_gpu_hour: Amount = Field(
        description="The price of a GPU-hour. A shipped system's is an assumption, and the output says so."
    )
    curves: Curves = Field(description="What kernels and collectives achieve.")
    anchors: tuple[Anchor, ...] = Field(
        (), description="The runs that `planner calibrate` learnt from, which it writes. Intervals narrow near them."
    )

    @property
    def scale_up_name(self) -> str:
        """What people call the links inside a domain. Keys call them `nvlink` on every system."""
        return SCALE_UP_NAMES[self.vendor]

    @property
    def node_gpus(self) -> int:
        """How many GPUs of a node a job uses."""
        return min(self.gpus_per_node, self.gpus_per_domain)

    @property
    def unit_gpus(self) -> int:
        """How many GPUs a job uses in a scalable unit, which is the nodes under one set of leaf switches."""
        return self.gpus_per_domain * self.domains_per_unit

    def peak_flops(self, dtype: str) -> float:
        """One GPU's dense FLOP/s in a training precision."""
        tflops: float = getattr(self, PEAK_KEY_OF_PRECISION[dtype])
        return tflops * 1e12

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        self._check_nvlink_domain()
        self._check_precisions()
        self._check_attention_curves()
        return self

    def _check_nvlink_domain(self) -> None:
        used_gpus = self.gpus_per_domain
        node_gpus = self.gpus_per_node
        if used_gpus > self.nvlink_gpus:
            rule = f"an {self.scale_up_name} domain has {self.nvlink_gpus} GPUs (cluster.nvlink_gpus)"
            raise refuse("cluster.gpus_per_domain", used_gpus, rule, [self.nvlink_gpus])
        if used_gpus > node_gpus and used_gpus % node_gpus:
            whole_nodes = range(node_gpus, self.nvlink_gpus + 1, node_gpus)
            rule = f"must be whole nodes of {node_gpus} GPUs"
            raise refuse("cluster.gpus_per_domain", used_gpus, rule, nearest(used_gpus, whole_nodes))

    def _check_precisions(self) -> None:
        for dtype in self.precisions:
            curve = self.curves.gemm_name(dtype)
            if self.peak_flops(dtype) < 1e9 or curve not in self.curves.gemm:
                rule = f"{dtype} needs cluster.{PEAK_KEY_OF_PRECISION[dtype]} above 0 and cluster.curves.gemm.{curve}"
                raise refuse("cluster.precisions", self.precisions, rule)

    def _check_attention_curves(self) -> None:
        for name in (*REQUIRED_ATTENTION_CURVES, *self.curves.attention):
            if name not in self.curves.attention or name not in (*ATTENTION_CURVES, SPARSE_CURVE_NAME):
                names = f"bf16|fp8-gqa|mla-forward|backward or {SPARSE_CURVE_NAME}"
                rule = f"curves are named {names}, and both bf16-gqa ones are required"
                raise refuse("cluster.curves.attention", name, rule)
