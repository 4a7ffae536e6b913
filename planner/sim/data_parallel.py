"""What data parallelism does around each block: gathers before it, and reductions after it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import simpy

from planner.engine.rank import Process, Rank, Task
from planner.mesh.mesh import weight_axes
from planner.sim.pricing import Costs
from planner.spec.dtypes import BF16, DTYPE_BYTES
from planner.workload.blocks import Block, WeightGroup
from planner.workload.ops import Collective, CollectiveKind, MemoryBoundKernel


class Turn(NamedTuple):
    """Whether a pass is the step's first or last of its kind for its chunk."""

    first: bool = False
    last: bool = False


class DataParallelCosts:
    """The tasks and the bytes of data parallelism, for any set of units."""

    def __init__(self, costs: Costs) -> None:
        scenario = costs.job.scenario
        self.costs, self.layout, self.stack = costs, scenario.layout, scenario.stack
        self.master = DTYPE_BYTES[scenario.optimizer.master_dtype]
        self.wire, self.grad = DTYPE_BYTES[self.stack.gather_dtype], DTYPE_BYTES[self.stack.grad_dtype]
        self._copies: dict[tuple[str, float], Task] = {}

    def _task(self, unit: WeightGroup, name: str, collective: CollectiveKind, size: float) -> Task | None:
        """An all-reduce is between replicas, and the others are inside a shard group."""
        mesh, axes, share = self.costs.job.mesh, weight_axes(unit.routed), 1.0
        axis = axes.replicas if collective == "all_reduce" else axes.shard
        if self.layout.sharding != "fsdp" and self.stack.dp_overlap:  # a small block is part of a bucket
            ranks = mesh.size(axes.shard) * (mesh.size(axis) if axis == axes.replicas else 1)
            share = min(1.0, unit.padded / (ranks * self.stack.habits.bucket_params)) or 1.0
        return self.costs.exchange(Collective(f"{axes.name} {name}", collective, (axis,), size, share=share))

    def gather(self, unit: WeightGroup) -> Task | None:
        return self._task(unit, "gather", "all_gather", unit.padded * self.wire)

    def scatter(self, unit: WeightGroup) -> Task | None:
        return self._task(unit, "reduce-scatter", "reduce_scatter", unit.padded * self.grad)

    def all_reduce(self, unit: WeightGroup) -> Task | None:
        return self._task(unit, "all-reduce", "all_reduce", unit.stored * self.grad)

    def copy(self, name: str, size: float) -> Task:
        if (name, size) not in self._copies:
            self._copies[name, size] = self.costs.kernel_task(
                [MemoryBoundKernel(name, size, "copy", launches=4)], "compute"
            )
        return self._copies[name, size]


def joined(blocks: Iterable[Block]) -> list[WeightGroup]:
    """The units of several blocks as one flat buffer for each mesh."""
    sums: dict[bool, tuple[int, int, int]] = defaultdict(lambda: (0, 0, 0))
    for unit in (unit for block in blocks for unit in block.units):
        stored, padded, used = sums[unit.routed]
        sums[unit.routed] = stored + unit.stored, padded + unit.padded, used + unit.used
    return [WeightGroup(routed, *sizes) for routed, sizes in sums.items()]


class DataParallel:
    """ZeRO-1 and DDP: weights and a gradient buffer stay on every rank.

    With `dp_overlap`, the updated weights are gathered during the next step's first forward pass, and each
    block's gradients are reduced as soon as its last backward pass has made them.
    """

    def __init__(self, rank: Rank, traffic: DataParallelCosts) -> None:
        self.rank, self.traffic, self.overlap = rank, traffic, traffic.stack.dp_overlap
        self.gathers: dict[str, simpy.Event | None] = {}
        self.reductions: dict[str, simpy.Event] = {}

    def _launch(self, stream: str, task: Task | None, after: simpy.Event | None = None) -> simpy.Event | None:
        return self.rank.launch(stream, task, after) if task else after

    def _gather(self, direction: str, block: Block) -> None:
        self.gathers[direction] = None
        for unit in block.units:
            self.gathers[direction] = self._launch("gather", self.traffic.gather(unit)) or self.gathers[direction]

    def _reduce(self, unit: WeightGroup, across_replicas: bool) -> simpy.Event | None:
        scattered = self._launch("reduce-scatter", self.traffic.scatter(unit))
        if scattered:
            self.reductions["reduce-scatter"] = scattered
        if across_replicas and (task := self.traffic.all_reduce(unit)):
            self.reductions["all-reduce"] = self.rank.launch("all-reduce", task, scattered)
        return scattered

    def prefetch(self, direction: str, block: Block | None, turn: Turn) -> None:
        """Start to fetch the block that the pass needs next."""
        if block and self.overlap and turn.first and direction == "forward":
            self._gather(direction, block)

    def before(self, direction: str, block: Block, following: Block | None, turn: Turn) -> Process:
        yield from self.rank.wait(self.gathers.pop(direction, None), "dp")
        self.prefetch(direction, following, turn)

    def after(self, direction: str, block: Block, turn: Turn) -> None:
        """The pass is done with a block's weights."""

    def gradients(self, block: Block, turn: Turn) -> Process:
        """The pass has made a block's weight gradients."""
        for unit in block.units if self.overlap and turn.last else ():
            self._reduce(unit, across_replicas=True)
        yield from ()

    def end_of_backward(self) -> Process:
        yield from ()

    def finish(self, blocks: list[Block]) -> Process:
        """Wait until every gradient is reduced."""
        for unit in () if self.overlap else joined(blocks):
            self._reduce(unit, across_replicas=True)
        yield from self._drain()

    def _drain(self) -> Process:
        for event in self.reductions.values():
            yield from self.rank.wait(event, "dp")


class Fsdp(DataParallel):
    """FSDP2: one block is prefetched, and one reduce-scatter is in flight, so a slow one stalls the backward pass.

    Each microbatch reduce-scatters, and the last also all-reduces across replicas. Under a pipeline,
    gradients add up unsharded and all reduction waits for the last microbatch.
    """

    def __init__(self, rank: Rank, traffic: DataParallelCosts) -> None:
        super().__init__(rank, traffic)
        self.piped, self.reshard = traffic.layout.pp > 1, traffic.layout.reshard_after_forward
        self.copies = traffic.stack.habits.fsdp_copies
        self.in_flight: dict[bool, tuple[simpy.Event | None, float]] = {}

    def _fetches(self, direction: str, block: Block, turn: Turn) -> bool:
        if direction == "forward":
            return self.reshard or turn.first or not self.piped
        return bool(self.reshard) and not block.stays_gathered

    def _unsharded(self, block: Block) -> float:
        """A shard that is already whole, and in the right dtype, is used as it is."""
        in_place = self.traffic.master == self.traffic.wire
        return sum(u.padded for u in block.units if u.padded > u.stored or not in_place) * self.traffic.wire

    def _wire_buffer(self, block: Block) -> float:
        return sum(u.padded for u in block.units if u.padded > u.stored or not self.copies) * self.traffic.wire

    def _fetch(self, direction: str, block: Block) -> None:
        self.rank.hold((("gathered", self._wire_buffer(block)),))
        self._gather(direction, block)

    def prefetch(self, direction: str, block: Block | None, turn: Turn) -> None:
        if block and self.overlap and self._fetches(direction, block, turn):
            self._fetch(direction, block)

    def before(self, direction: str, block: Block, following: Block | None, turn: Turn) -> Process:
        if self._fetches(direction, block, turn):
            if not self.overlap:
                self._fetch(direction, block)
            yield from self.rank.wait(self.gathers.pop(direction), "dp")
            if self.copies and (size := self._unsharded(block)):
                self.rank.hold((("gathered", size),))
                cast = sum(unit.stored for unit in block.units) * (self.traffic.master + self.traffic.wire)
                yield from self.rank.run(self.traffic.copy("fsdp copy-out", 2 * self._wire_buffer(block) + cast))
                self.rank.hold((("gathered", -self._wire_buffer(block)),))
        self.prefetch(direction, following, turn)

    def after(self, direction: str, block: Block, turn: Turn) -> None:
        kept = not self.reshard or block.stays_gathered
        if (not kept) if direction == "forward" else (self.reshard or turn.last or not self.piped):
            self.rank.hold((("gathered", -(self._unsharded(block) if self.copies else self._wire_buffer(block))),))

    def gradients(self, block: Block, turn: Turn) -> Process:
        traffic, hold = self.traffic, self.rank.hold
        for unit in reversed(block.units):  # the experts' gradients are ready first
            fresh, whole = unit.used * BF16, unit.padded * traffic.grad
            if self.piped:
                hold((("gradients", whole * turn.first), ("buffers", -fresh)))
                yield from self.rank.run(traffic.copy("fsdp accumulate", fresh + 2 * whole))
                if not turn.last:
                    continue
                hold((("gradients", -whole), ("buffers", whole)))
                fresh = whole
            yield from self._settle(unit.routed)
            hold((("buffers", whole), ("gradients", unit.stored * traffic.master * (turn.first or self.piped))))
            if self.copies:
                added = 0 if turn.first or self.piped else 3 * unit.stored * traffic.master
                yield from self.rank.run(traffic.copy("fsdp copy-in", fresh + whole + added))
            hold((("buffers", -fresh),))
            self.in_flight[unit.routed] = self._reduce(unit, across_replicas=turn.last), whole
            if not self.overlap:
                yield from self._settle(unit.routed)
                yield from self._drain()

    def _settle(self, routed: bool) -> Process:
        """Wait for a mesh's last reduce-scatter, and free its input."""
        event, size = self.in_flight.pop(routed, (None, 0))
        yield from self.rank.wait(event, "dp")
        self.rank.hold((("buffers", -size),))

    def end_of_backward(self) -> Process:
        if not self.piped:
            for routed in (True, False):
                yield from self._settle(routed)

    def finish(self, blocks: list[Block]) -> Process:
        for routed in (True, False):
            yield from self._settle(routed)
        yield from self._drain()
