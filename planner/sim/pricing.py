"""What each kernel and collective of a job costs, on its machine and with its stack."""

import math
from collections.abc import Hashable
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from planner.engine.rank import Task
from planner.machine.collectives import Placement, between, placement, transfer
from planner.machine.fabric import fabric_of
from planner.machine.kernels import TILE, US, Kernels
from planner.machine.mixers import scan_launches, scan_s, sparse_attention_s
from planner.mesh.job import Job
from planner.mesh.mesh import Axis
from planner.workload.imbalance import expected_maximum
from planner.workload.ops import Collective, FusedAttention, Gemm, Kernel, MemoryBoundKernel, MemoryTraffic, Scan

GRAPH_LAUNCH = 0.002  # of its usual time, for work inside a CUDA graph: the host only replays the graph
ATTENTION_LAUNCHES = 3
SEND_SM_SHARE = 0.25  # assumed: a send to one peer uses fewer of NCCL's channels than a collective
H100_FLOPS_PER_SM = 989e12 / 132  # the GPU for which `softmax_width` is stated
SMALL_GPU_SMS = 64  # assumed: a GPU with fewer gives a collective the same share of them as one with this many
FULL_NODE_NICS = 8  # that `collective_sms` is stated for
CURVE_WIDTH = 256  # of a query head and a value head together, in the measurements behind the attention curves
FUSABLE: tuple[MemoryTraffic, ...] = ("elementwise", "cast")  # compiling does not fuse what the router shapes
ACCOUNTS: dict[Axis, str] = {
    "tp": "tp",
    "etp": "tp",
    "cp": "cp",
    "ep": "ep",
    "pp": "pp",
    **dict.fromkeys(("dp", "dense_shard", "dense_replicas", "expert_shard", "expert_replicas", "world"), "dp"),
}
"""The part of the step's breakdown to which a wait for a collective on each axis is charged."""


class Destination(NamedTuple):
    """The `Task.detail` of a send between stages. That of any other collective is its `Collective`."""

    stage: int


class KernelCost(NamedTuple):
    seconds: float  # on the GPU
    launch_s: float  # on the host
    flops: float
    kind: str  # its key in the result's `kernels_s`


class Costs:
    """Every price of one job, each worked out once."""

    def __init__(self, job: Job, kernel_costs: dict[Kernel, KernelCost] | None = None) -> None:
        """Jobs on the same system with the same stack can share their `kernel_costs`."""
        self.job = job
        self.system = job.scenario.system
        self.stack = job.scenario.stack
        self.tuning = self.stack.tuning
        self.kernels = Kernels(self.system)
        self.fabric = fabric_of(self.system, job.mesh.gpus)
        self.pass_overhead_s = self._host_s(self.tuning.pass_overhead_us, routed=True)
        self.step_overhead_s = self._host_s(self.tuning.step_overhead_us, routed=True)
        self.paired_turn_s = self._host_s(self.tuning.paired_turn_us, routed=True)
        self.slowest_replica_excess = self.system.speed_spread * expected_maximum(job.mesh.gpus)
        """How much longer than the mean GPU's the slowest one's kernels take, as a share. It paces its replica."""
        self.collectives: dict[Collective, Task | None] = {}
        self._kernel_costs = {} if kernel_costs is None else kernel_costs
        self._sends: dict[tuple[Collective, Placement], Task] = {}
        self._placements: dict[tuple[Axis, ...], Placement] = {}

    def differs_from(self, other: "Costs") -> bool:
        """Whether any price that `other` has worked out for the same job is different here."""
        fixed = attrgetter("pass_overhead_s", "step_overhead_s", "paired_turn_s", "slowest_replica_excess")
        timing = attrgetter("seconds", "launch_s", "sms")
        if fixed(self) != fixed(other):
            return True
        if any(self.kernel(kernel) != cost for kernel, cost in other._kernel_costs.items()):
            return True
        for collective, task in other.collectives.items():
            if task and timing(self.collective(collective)) != timing(task):
                return True
            if task and self.straggler_s(collective) != other.straggler_s(collective):
                return True
        return False

    # The host

    def _host_s(self, microseconds: float, routed: bool) -> float:
        """Partial CUDA graphs capture all but the `routed` work, whose shape the router decides."""
        seconds = microseconds * US / self.system.host_speed
        graphs = self.stack.cuda_graphs
        if graphs == "full" or (graphs == "partial" and not routed):
            return seconds * GRAPH_LAUNCH
        return seconds

    def _launch_s(self, routed: bool) -> float:
        return self._host_s(self.tuning.launch_us, routed)

    # Kernels

    def kernel(self, kernel: Kernel) -> KernelCost:
        cost = self._kernel_costs.get(kernel)
        if cost is None:
            cost = self._kernel_costs[kernel] = self.price_kernel(kernel)
        return cost

    def price_kernel(self, kernel: Kernel) -> KernelCost:
        """Work a kernel's cost out afresh. `kernel` remembers it."""
        match kernel:
            case Gemm(routed=True):
                return self._expert_gemm(kernel)
            case Gemm():
                return self._gemm(kernel)
            case FusedAttention(kernel="banded" | "picked"):
                return self._sparse_attention(kernel)
            case FusedAttention():
                return self._attention(kernel)
            case Scan():
                return self._scan(kernel)
            case MemoryBoundKernel():
                return self._memory_bound(kernel)
        raise TypeError(f"{kernel!r} is not a kind of kernel that has a price")

    def _gemm(self, gemm: Gemm) -> KernelCost:
        scale = self.tuning.gemm_efficiency
        rows = gemm.m + (self._idle_rows(gemm) if gemm.sliced else 0)
        seconds = self.kernels.gemm_s(rows, gemm.n, gemm.k, gemm.dtype, gemm.groups, gemm.out_bytes, scale)
        kind = "attention" if gemm.name == "attention" else "gemm"
        return KernelCost(seconds, self._launch_s(routed=False), gemm.flops, kind)

    def _expert_gemm(self, gemm: Gemm) -> KernelCost:
        scale = self.tuning.expert_efficiency
        launch_s = self._launch_s(routed=True)
        looped = self.stack.habits.looped_experts and not self.stack.fused_moe
        rows = gemm.m
        if looped and gemm.groups == 1:  # a plain GEMM
            scale = self.tuning.gemm_efficiency
        elif looped:
            rows += self._idle_rows(gemm) * (1 - 1 / gemm.groups)
            scale *= self.tuning.looped_efficiency
            launch_s += (gemm.groups - 1) * self._host_s(self.tuning.expert_launch_us, routed=True)
        seconds = self.kernels.grouped_gemm_s(
            rows, gemm.n, gemm.k, gemm.dtype, gemm.groups, gemm.out_bytes, looped, scale
        )
        return KernelCost(seconds, launch_s, gemm.flops, "experts")

    def _idle_rows(self, gemm: Gemm) -> float:
        """The SM time that one of a row of separate launches leaves idle, as rows that it could have computed.

        An adapter's thin GEMMs have thin tiles.
        """
        tile = min(TILE, gemm.n) * (min(TILE, gemm.m) if gemm.weight_grad else TILE)
        return self.tuning.looped_idle_waves * self.system.sms * tile / gemm.n

    def _attention(self, attention: FusedAttention) -> KernelCost:
        """The curves are for heads of 128 or wider. In narrower ones the softmax counts for more.

        An SM's exponentials have not got quicker as its tensor cores have, so it counts for most on the newest GPUs.
        """
        width = min(attention.qk_dim + attention.v_dim, CURVE_WIDTH)
        flops_per_sm = self.system.peak_flops(attention.dtype) / self.system.sms
        softmax = self.tuning.softmax_width * flops_per_sm / H100_FLOPS_PER_SM
        narrow_head_rate = width / (width + softmax) * (CURVE_WIDTH + softmax) / CURVE_WIDTH
        kernel_rate = 1.0  # of the dense kernel in an indexer's loss, which is fused even where attention is not
        if attention.kernel == "indexer":
            kernel_rate = self.tuning.sparse_attention_efficiency
        elif self.stack.attention != "unfused":
            kernel_rate = self.system.curves.attention_kernels[self.stack.attention]
        seconds = self.kernels.attention_s(
            self._padded(attention).flops,
            attention.keys,
            attention.dtype,
            mla=attention.qk_dim > attention.v_dim,
            backward=attention.backward,
            scale=kernel_rate * narrow_head_rate * self.tuning.attention_efficiency,
        )
        return KernelCost(seconds, self._launch_s(routed=False) * ATTENTION_LAUNCHES, attention.flops, "attention")

    def _sparse_attention(self, attention: FusedAttention) -> KernelCost:
        scale = self.tuning.attention_efficiency * self.tuning.sparse_attention_efficiency
        seconds = sparse_attention_s(self.kernels, attention, scale)
        return KernelCost(seconds, self._launch_s(routed=False) * ATTENTION_LAUNCHES, attention.flops, "attention")

    def _scan(self, scan: Scan) -> KernelCost:
        seconds = scan_s(self.kernels, scan, self.tuning.scan_efficiency)
        return KernelCost(seconds, self._launch_s(routed=False) * scan_launches(scan), scan.flops, "attention")

    def _padded(self, attention: FusedAttention) -> FusedAttention:
        """FlexAttention rounds a head's widths up to powers of two. FlashAttention 2 needs values as wide as keys."""
        qk_dim, v_dim = attention.qk_dim, attention.v_dim
        if not v_dim:  # a sparse indexer, which has a kernel of its own
            return attention
        if self.stack.attention == "flex":
            qk_dim, v_dim = (2 ** math.ceil(math.log2(width)) for width in (qk_dim, v_dim))
        elif self.stack.attention == "flash2":
            qk_dim = v_dim = max(qk_dim, v_dim)
        return replace(attention, qk_dim=qk_dim, v_dim=v_dim)

    def _memory_bound(self, kernel: MemoryBoundKernel) -> KernelCost:
        size_bytes = kernel.bytes * self._memory_passes(kernel.traffic)
        launches = kernel.launches
        if kernel.traffic in FUSABLE and not self.stack.fused:
            size_bytes *= self.tuning.eager_passes
            launches *= self.tuning.eager_passes
        if kernel.traffic == "cast":
            launches *= self.tuning.cast_launches
        if kernel.broadcasts and not self.stack.compile:
            sm_bytes_per_s = self.tuning.broadcast_gb_per_s * 1e9 * self.system.sms
            size_bytes *= max(1.0, self.kernels.bytes_per_s / sm_bytes_per_s)
        seconds = self.kernels.memory_bound_s(size_bytes, launches)
        return KernelCost(
            seconds, self._launch_s(kernel.routed) * launches * self.tuning.small_launch_share, 0, "memory_bound"
        )

    def _memory_passes(self, traffic: MemoryTraffic) -> float:
        """The stack's memory traffic over the least possible. A family without a tuning key raises."""
        if traffic == "copy":
            return 1
        family = f"{self.stack.loss}_loss" if traffic == "loss" else traffic
        passes: float = getattr(self.tuning, f"{family}_passes")
        if family == "chunked_loss":  # the same kernels as a full loss, on fewer tokens at a time
            return min(passes, self.tuning.full_loss_passes)
        return passes

    # Collectives

    def placement(self, axes: tuple[Axis, ...]) -> Placement:
        if axes not in self._placements:
            self._placements[axes] = placement(self.fabric, self.job.mesh.group(axes))
        return self._placements[axes]

    def collective(self, collective: Collective) -> Task | None:
        """The task for a collective, or None where the group is one rank or nothing is sent."""
        try:
            return self.collectives[collective]
        except KeyError:
            where = self.placement(collective.axes)
            travels = where.size > 1 and collective.bytes
            task = self.collectives[collective] = self._transfer_task(collective, where) if travels else None
            return task

    def send(self, send: Collective, source: int, target: int) -> Task | None:
        """A send from one pipeline stage to another, over the links that lie between those two."""
        if not self.collective(send):
            return None
        stage_gpus = self.job.mesh.gpus // self.job.mesh.size("pp")
        first_rank = min(source, target) * stage_gpus
        last_rank = (max(source, target) + 1) * stage_gpus - 1
        where = between(self.fabric, first_rank, last_rank)
        if (send, where) not in self._sends:
            self._sends[send, where] = self._transfer_task(send, where)
        return replace(self._sends[send, where], detail=Destination(target))

    def links(self, collective: Collective) -> set[Hashable]:
        """The kinds of link that a collective has used."""
        sends: list[Task | None] = [task for (sent, _), task in self._sends.items() if sent == collective]
        tasks = sends or [self.collectives[collective]]
        return {link for task in tasks if task for link, _ in task.load}

    def straggler_s(self, collective: Collective) -> float:
        """A collective cannot end until the slowest of its group has arrived, once the ranks have drifted apart."""
        return self.tuning.arrival_skew_us * US * math.sqrt(math.log2(self.placement(collective.axes).size))

    def sent_bytes(self, collective: Collective) -> float:
        task = self.collective(collective)
        return dict(task.counts)["sent", collective.name] if task else 0.0

    def _transfer_task(self, collective: Collective, where: Placement) -> Task:
        name, share = collective.name, collective.bucket_share
        bucket = transfer(
            self.system.curves, self.fabric, collective.kind, collective.bytes / share, where, collective.routing
        )
        seconds = share * bucket.seconds
        link_s = {link: share * busy_s for link, busy_s in bucket.link_s.items()}
        launch_s = self._launch_s(routed=collective.axes == ("ep",)) * self.tuning.collective_launches
        counts: dict[Hashable, float] = {
            ("sent", name): share * bucket.sent_bytes,
            ("calls", name): 1,
            ("alone", name): seconds,
        }
        counts.update({("link", link): busy_s for link, busy_s in link_s.items()})
        return Task(
            name,
            ACCOUNTS[collective.axes[0]],
            seconds,
            load=tuple((link, busy_s / seconds) for link, busy_s in link_s.items()),
            sms=self._sms(collective, where) / max(self.system.sms, SMALL_GPU_SMS),
            launch_s=launch_s + self._host_s(bucket.setup_s / US, routed=True),
            launch_to_end_s=launch_s + seconds,
            counts=tuple(counts.items()),
            detail=collective,
        )

    def _sms(self, collective: Collective, where: Placement) -> float:
        """The SMs that a collective takes from the kernels beside it."""
        habits = self.stack.habits
        if collective.kind == "dispatch":
            return habits.dispatch_sms * self.tuning.dispatch_drag
        sms = habits.collective_sms * self.tuning.collective_drag
        if collective.kind == "send":
            return sms * SEND_SM_SHARE
        if where.in_domain < where.size:  # NCCL opens only as many channels as it takes to fill the group's NICs
            return sms * min(1.0, max(2, where.in_domain) / FULL_NODE_NICS)
        return sms
