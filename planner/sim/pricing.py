"""Steps priced on one machine with one stack, as tasks that the engine can run."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from planner.engine.rank import Task
from planner.machine.collectives import Placement, Transfer, between, placement, transfer
from planner.machine.fabric import fabric_of
from planner.machine.kernels import US, Kernels
from planner.mesh.job import Job
from planner.mesh.mesh import Axis
from planner.workload.ops import (
    Alloc,
    Collective,
    FusedAttention,
    Gemm,
    Instructions,
    Kernel,
    MemoryBoundKernel,
    Start,
    Sync,
    Wait,
)

GRAPH_LAUNCH = 0.02  # a kernel inside a CUDA graph costs the host next to nothing
ATTENTION_LAUNCHES = 3
CURVE_WIDTH = 256  # of a query head and a value head together
ACCOUNTS: dict[Axis, str] = {"tp": "tp", "etp": "tp", "cp": "cp", "ep": "ep", "pp": "pp"}


class SideTask(NamedTuple):
    stream: str
    task: Task


Program = tuple[Task | SideTask | Wait | Sync, ...]


class Destination(NamedTuple):
    """The `detail` of a send between stages. A collective's is its `Collective`; that of kernels, their routed time."""

    stage: int


class KernelCost(NamedTuple):
    seconds: float
    launch_s: float
    flops: float
    kind: str


class Costs:
    """Every price of one job, each worked out once."""

    def __init__(self, job: Job, prices: dict[Kernel, KernelCost] | None = None) -> None:
        """Jobs on the same system with the same stack can share their kernels' `prices`."""
        scenario = job.scenario
        self.job, self.system, self.stack, self.tuning = job, scenario.system, scenario.stack, scenario.stack.tuning
        self.kernels, self.fabric = Kernels(self.system), fabric_of(self.system, job.mesh.gpus)
        self.pass_overhead_s = self._host_s(self.tuning.pass_overhead_us, routed=True)
        self.step_overhead_s = self.tuning.step_overhead_us * US / self.system.host_speed
        self.exchanges: dict[Collective, Task | None] = {}
        self._prices = {} if prices is None else prices
        self._sends: dict[tuple[Collective, Placement], Task] = {}
        self._placements: dict[tuple[Axis, ...], Placement] = {}

    def placement(self, axes: tuple[Axis, ...]) -> Placement:
        if axes not in self._placements:
            self._placements[axes] = placement(self.fabric, self.job.mesh.group(axes))
        return self._placements[axes]

    def _host_s(self, microseconds: float, routed: bool = False) -> float:
        """Partial graphs capture all but the work whose shape the router decides."""
        graphed = self.stack.cuda_graphs == "full" or (self.stack.cuda_graphs == "partial" and not routed)
        return microseconds * US / self.system.host_speed * (GRAPH_LAUNCH if graphed else 1)

    def _launch_s(self, routed: bool) -> float:
        return self._host_s(self.tuning.launch_us, routed)

    def price(self, kernel: Kernel) -> KernelCost:
        if (price := self._prices.get(kernel)) is None:
            match kernel:
                case Gemm():
                    price = self._gemm(kernel)
                case FusedAttention():
                    price = self._attention(kernel)
                case MemoryBoundKernel():
                    price = self._sweep(kernel)
            self._prices[kernel] = price
        return price

    def _gemm(self, g: Gemm) -> KernelCost:
        tuning, launch_s = self.tuning, self._launch_s(g.routed)
        if not g.routed:
            seconds = self.kernels.gemm_s(g.m, g.n, g.k, g.dtype, g.groups, g.out_bytes, tuning.gemm_efficiency)
            return KernelCost(seconds, launch_s, g.flops, "attention" if g.name == "attention" else "gemm")
        looped = self.stack.habits.looped_experts and not self.stack.fused_moe
        scale = tuning.expert_efficiency * (tuning.looped_efficiency if looped else 1)
        seconds = self.kernels.grouped_gemm_s(g.m, g.n, g.k, g.dtype, g.groups, g.out_bytes, looped, scale)
        launch_s += looped * (g.groups - 1) * self._host_s(tuning.expert_launch_us, routed=True)
        return KernelCost(seconds, launch_s, g.flops, "experts")

    def _attention(self, a: FusedAttention) -> KernelCost:
        """The curves are for heads of 128 or wider. In narrower ones the softmax counts for more."""
        width, softmax = min(a.qk_dim + a.v_dim, CURVE_WIDTH), self.tuning.softmax_width
        narrow = width / (width + softmax) * (CURVE_WIDTH + softmax) / CURVE_WIDTH
        kernel = self.system.curves.attention_kernels.get(self.stack.attention, 1.0)
        scale = kernel * narrow * self.tuning.attention_efficiency
        seconds = self.kernels.attention_s(a.flops, a.keys, a.dtype, a.qk_dim > a.v_dim, a.backward, scale)
        return KernelCost(seconds, self._launch_s(False) * ATTENTION_LAUNCHES, a.flops, "attention")

    def _sweep(self, s: MemoryBoundKernel) -> KernelCost:
        tuning = self.tuning
        traffic = f"{self.stack.loss}_loss" if s.traffic == "loss" else s.traffic
        passes: float = getattr(tuning, f"{traffic}_passes", 1)
        unfused = tuning.eager_passes if s.traffic in ("elementwise", "cast", "routing") and not self.stack.fused else 1
        launches = s.launches * unfused * (tuning.cast_launches if s.traffic == "cast" else 1)
        seconds = self.kernels.sweep_s(s.bytes * passes * unfused, launches)
        return KernelCost(seconds, self._launch_s(s.routed) * launches, 0, "memory_bound")

    def exchange(self, e: Collective) -> Task | None:
        """The task for a collective, or None where the group is one rank."""
        if e not in self.exchanges:
            where = self.placement(e.axes)
            self.exchanges[e] = self._exchange(e, where) if where.size > 1 and e.bytes else None
        return self.exchanges[e]

    def send(self, e: Collective, source: int, target: int) -> Task | None:
        """A send from one pipeline stage to another, over the links that lie between those two."""
        if not self.exchange(e):
            return None
        ranks = self.job.mesh.gpus // self.job.mesh.size("pp")
        where = between(self.fabric, min(source, target) * ranks, (max(source, target) + 1) * ranks - 1)
        if (e, where) not in self._sends:
            self._sends[e, where] = self._exchange(e, where)
        return replace(self._sends[e, where], detail=Destination(target))

    def links(self, e: Collective) -> set[Hashable]:
        """The kinds of link that it has used."""
        sends: list[Task | None] = [task for (sent, _), task in self._sends.items() if sent == e]
        return {link for task in sends or [self.exchanges[e]] if task for link, _ in task.load}

    def skew_s(self, e: Collective) -> float:
        """A rank that blocks on a collective cannot go on until the slowest of its group has arrived."""
        return self.tuning.arrival_skew_us * US * math.sqrt(math.log2(self.placement(e.axes).size))

    def sent_bytes(self, e: Collective) -> float:
        task = self.exchange(e)
        return dict(task.counts)["sent", e.name] if task else 0.0

    def _exchange(self, e: Collective, where: Placement) -> Task:
        cost = transfer(self.system.curves, self.fabric, e.collective, e.bytes / e.share, where, e.routing)
        cost = Transfer(
            e.share * cost.seconds, e.share * cost.sent_bytes, {k: e.share * s for k, s in cost.link_s.items()}
        )
        habits, launch_s = self.stack.habits, self._launch_s(e.axes == ("ep",)) * 2
        sms = {"dispatch": habits.dispatch_sms, "send": habits.collective_sms / 4}.get(
            e.collective, habits.collective_sms
        )
        counts: list[tuple[Hashable, float]] = [(("sent", e.name), cost.sent_bytes), (("calls", e.name), 1)]
        counts += [(("alone", e.name), cost.seconds), *((("link", link), s) for link, s in cost.link_s.items())]
        sms *= self.tuning.dispatch_drag if e.collective == "dispatch" else 1
        load = tuple((link, s / cost.seconds) for link, s in cost.link_s.items())
        account = ACCOUNTS.get(e.axes[0], "dp")
        return Task(
            e.name,
            account,
            cost.seconds,
            load,
            sms / self.system.sms,
            launch_s,
            launch_bound_s=launch_s + cost.seconds,
            counts=tuple(counts),
            detail=e,
        )

    def kernel_task(self, steps: list[Kernel | Alloc], account: str) -> Task:
        """Kernels that follow one another, as one task that holds their peak of memory throughout."""
        seconds = launch_s = bound_s = held = peak = routed_s = 0.0
        counts: dict[Hashable, float] = defaultdict(float)
        parts: list[tuple[str, float]] = []
        for step in steps:
            if isinstance(step, Alloc):
                held += step.bytes
                peak = max(peak, held)
                continue
            price = self.price(step)
            seconds += price.seconds
            launch_s += price.launch_s
            bound_s = max(bound_s, launch_s) + price.seconds
            routed_s += price.seconds * getattr(step, "routed", False)
            counts["kernel", price.kind] += price.seconds
            counts["flops", account] += price.flops
            parts.append((step.name, price.seconds))
        rise, fall = ((("activations", size),) if size else () for size in (peak, held - peak))
        name = parts[0][0] if parts else "memory"
        return Task(
            name,
            account,
            seconds,
            launch_s=launch_s,
            launch_bound_s=bound_s,
            rise=rise,
            fall=fall,
            counts=tuple(counts.items()),
            parts=tuple(parts),
            detail=routed_s,
        )

    def program(self, steps: Instructions, account: str = "compute") -> Program:
        program: list[Task | SideTask | Wait | Sync] = []
        run: list[Kernel | Alloc] = []
        for step in steps:
            item: Task | SideTask | Wait | Sync | None
            match step:
                case Collective():
                    item = self.exchange(step)
                    item = item and replace(item, delay_s=self.skew_s(step))
                case Start():
                    task = self.exchange(step.exchange)
                    item = task and SideTask(step.stream, task)
                case Wait():
                    item = step
                case Sync():
                    item = None if self.stack.cuda_graphs == "full" else step
                case _:
                    run.append(step)
                    continue
            if item is not None:
                # Memory alone takes no time, so it waits for the next kernels rather than be a task.
                if any(not isinstance(kernel, Alloc) for kernel in run):
                    program.append(self.kernel_task(run, account))
                    run = []
                program.append(item)
        return (*program, self.kernel_task(run, account)) if run else tuple(program)
