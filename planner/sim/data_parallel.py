"""What data parallelism does around each block: weight gathers before it, and gradient reductions after it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

import simpy

from planner.engine.rank import Process, Rank, Task
from planner.sim.data_parallel_costs import DataParallelCosts
from planner.sim.host import OFFLOAD_ACCOUNT
from planner.spec.dtypes import BF16
from planner.workload.blocks import Block, WeightGroup, flat_groups
from planner.workload.offload import FROM_HOST_STREAM, TO_HOST_STREAM
from planner.workload.ops import HostCopy

Direction = Literal["forward", "backward"]


class Turn(NamedTuple):
    """Where a pass lies in gradient accumulation: whether it is the step's first or last of its kind for its chunk."""

    first: bool = False
    last: bool = False


class DataParallel(ABC):
    """The hooks that one rank runs around its blocks."""

    def __init__(self, rank: Rank, costs: DataParallelCosts) -> None:
        self.rank = rank
        self.costs = costs
        self.overlap = costs.stack.dp_overlap
        self._gathers: dict[Direction, simpy.Event | None] = {}
        self._reductions: dict[str, simpy.Event] = {}  # the latest on each stream
        self._communicators: dict[bool, simpy.Event] = {}  # by mesh, the latest collective of its shard group

    @abstractmethod
    def prefetch(self, direction: Direction, block: Block | None, turn: Turn) -> None:
        """Start to gather the block that the pass needs next."""

    @abstractmethod
    def before(self, direction: Direction, block: Block, following: Block | None, turn: Turn) -> Process:
        """The pass needs a block's weights now, and those of `following` next."""

    @abstractmethod
    def after(self, direction: Direction, block: Block, turn: Turn) -> None:
        """The pass is done with a block's weights."""

    @abstractmethod
    def before_gradients(self, block: Block) -> None:
        """The pass is about to compute a block's weight gradients."""

    @abstractmethod
    def after_gradients(self, block: Block, turn: Turn) -> Process:
        """The pass has computed them."""

    @abstractmethod
    def end_of_backward(self) -> Process:
        """The pass has computed the gradients of its last block."""

    @abstractmethod
    def reduce_chunk(self, blocks: Sequence[Block], bucketed: bool) -> Process:
        """Reduce the gradients of a pipeline chunk whose last backward pass has left them as they were."""

    @abstractmethod
    def _finish_reductions(self, blocks: list[Block]) -> Process:
        """Wait until every gradient of `blocks` is reduced across the data-parallel ranks."""

    def finish(self, blocks: list[Block]) -> Process:
        """The step's passes are over. Wait until every gradient of `blocks` is reduced."""
        yield from self._finish_reductions(blocks)
        for group in flat_groups(blocks):
            if task := self.costs.tp_all_reduce(group):
                yield from self.rank.wait(self.rank.launch("all-reduce", task), "dp")

    def gather_chunk(self, blocks: Sequence[Block]) -> simpy.Event | None:
        """Start to gather a whole pipeline chunk. Returns the end of that, if anything has to travel."""
        done = None
        for group in flat_groups(blocks):
            if task := self.costs.gather(group, alone=True):
                done = self.rank.launch("gather", task)
        return done

    def unpack_chunk(self, blocks: Sequence[Block]) -> Process:
        """The chunk has arrived."""
        yield from ()

    def _start_gather(
        self, direction: Direction, groups: Sequence[WeightGroup], after: simpy.Event | None = None
    ) -> None:
        self._gathers[direction] = after
        for group in groups:
            if task := self.costs.gather(group):
                self._gathers[direction] = self._launch_in_order("gather", task, group, after)

    def _launch_in_order(
        self, stream: str, task: Task, group: WeightGroup, after: simpy.Event | None = None
    ) -> simpy.Event:
        """A shard group's gathers and reduce-scatters share a communicator, which runs one at a time."""
        earlier = self._communicators.get(group.routed)
        if earlier is not None and not earlier.triggered:
            after = earlier if after is None or after.triggered else after & earlier
        done = self._communicators[group.routed] = self.rank.launch(stream, task, after)
        return done

    def _wait_for_gather(self, direction: Direction) -> Process:
        return self.rank.wait(self._gathers.pop(direction, None), "dp")

    def _start_reduction(self, group: WeightGroup, across_replicas: bool, alone: bool = False) -> simpy.Event | None:
        """Returns the end of the reduce-scatter, which frees its input."""
        scattered = None
        if task := self.costs.reduce_scatter(group, alone):
            scattered = self._reductions["reduce-scatter"] = self._launch_in_order("reduce-scatter", task, group)
        if across_replicas and (task := self.costs.all_reduce(group, alone)):
            self._reductions["all-reduce"] = self.rank.launch("all-reduce", task, after=scattered)
        return scattered

    def _wait_for_reductions(self) -> Process:
        for event in self._reductions.values():
            yield from self.rank.wait(event, "dp")


class Zero1(DataParallel):
    """ZeRO-1, and DDP as its case with shards one rank wide: weights and a gradient buffer stay on every rank.

    With `dp_overlap`, the updated weights are gathered during the next step's first forward pass, and each
    block's gradients are reduced as soon as its last backward pass has computed them.
    """

    def prefetch(self, direction: Direction, block: Block | None, turn: Turn) -> None:
        if block and self.overlap and turn.first and direction == "forward":
            self._start_gather(direction, block.weight_groups)

    def before(self, direction: Direction, block: Block, following: Block | None, turn: Turn) -> Process:
        yield from self._wait_for_gather(direction)
        self.prefetch(direction, following, turn)

    def after(self, direction: Direction, block: Block, turn: Turn) -> None:
        """The weights stay."""

    def before_gradients(self, block: Block) -> None:
        """They are added into the buffer that stays."""

    def after_gradients(self, block: Block, turn: Turn) -> Process:
        if self.overlap and turn.last:
            for group in block.weight_groups:
                self._start_reduction(group, across_replicas=True)
        yield from ()

    def end_of_backward(self) -> Process:
        yield from ()

    def reduce_chunk(self, blocks: Sequence[Block], bucketed: bool) -> Process:
        """The reductions run beside the later chunks' passes, or in the bubble."""
        groups = [group for block in blocks for group in block.weight_groups] if bucketed else flat_groups(blocks)
        for group in groups:
            self._start_reduction(group, across_replicas=True, alone=not bucketed)
        yield from ()

    def _finish_reductions(self, blocks: list[Block]) -> Process:
        if not self.overlap:
            for group in flat_groups(blocks):
                self._start_reduction(group, across_replicas=True)
        yield from self._wait_for_reductions()


class Zero2(Zero1):
    """ZeRO-2: the weights stay as in ZeRO-1, but only a shard of the gradients does.

    So every microbatch writes a block's gradients into a bucket, reduce-scatters that, and adds the result to the
    shard. One reduce-scatter is in flight.
    """

    def __init__(self, rank: Rank, costs: DataParallelCosts) -> None:
        super().__init__(rank, costs)
        self._scattered: simpy.Event | None = None
        self._scattering_bytes = 0.0

    def before_gradients(self, block: Block) -> None:
        self.rank.allocate((("buffers", self._bucket_bytes(block)),))

    def after_gradients(self, block: Block, turn: Turn) -> Process:
        yield from self._wait_for_scatter()
        for group in block.weight_groups:
            yield from self.rank.run(self.costs.copy("add to shard", 3 * group.stored * self.costs.grad_bytes))
            self._scattered = self._start_reduction(group, across_replicas=turn.last) or self._scattered
            if not self.overlap:
                yield from self._wait_for_reductions()
        self._scattering_bytes = self._bucket_bytes(block)
        if not self.overlap:
            yield from self._wait_for_scatter()

    def end_of_backward(self) -> Process:
        yield from self._wait_for_scatter()

    def _finish_reductions(self, blocks: list[Block]) -> Process:
        yield from self._wait_for_reductions()

    def _bucket_bytes(self, block: Block) -> float:
        return sum(group.buffer for group in block.weight_groups) * self.costs.grad_bytes

    def _wait_for_scatter(self) -> Process:
        yield from self.rank.wait(self._scattered, "dp")
        self.rank.allocate((("buffers", -self._scattering_bytes),))
        self._scattered, self._scattering_bytes = None, 0.0


class Fsdp(DataParallel):
    """FSDP2: one block is prefetched, and one reduce-scatter is in flight, so a slow one stalls the backward pass.

    Each microbatch reduce-scatters, and the last, or with some stacks each, all-reduces across replicas. Under a
    pipeline, gradients accumulate unsharded and all reduction waits for the last microbatch.

    An offloaded shard comes from the host before each gather, and its gradient goes there after each reduction.
    """

    def __init__(self, rank: Rank, costs: DataParallelCosts) -> None:
        super().__init__(rank, costs)
        self.pipelined = costs.layout.pp > 1
        self.reshards = bool(costs.layout.reshard_after_forward)
        self.copies = costs.stack.habits.fsdp_copies
        self.always_all_reduces = costs.stack.habits.all_reduces_every_microbatch
        self._scattering: dict[bool, tuple[simpy.Event | None, float]] = {}  # by mesh: its end, and its input's bytes
        self.offloads = "weights" in costs.training.offload
        self._uploads: dict[Direction, simpy.Event] = {}
        self._download: simpy.Event | None = None  # the latest

    # Weights

    def prefetch(self, direction: Direction, block: Block | None, turn: Turn) -> None:
        if block and self.overlap and self._needs_gather(direction, block, turn):
            self._fetch(direction, block)

    def before(self, direction: Direction, block: Block, following: Block | None, turn: Turn) -> Process:
        if self._needs_gather(direction, block, turn):
            if not self.overlap:
                self._fetch(direction, block)
            if self.offloads:
                yield from self.rank.wait(self._uploads.pop(direction, None), OFFLOAD_ACCOUNT)
            yield from self._wait_for_gather(direction)
            if self.copies:
                yield from self._copy_out(block)
        self.prefetch(direction, following, turn)

    def after(self, direction: Direction, block: Block, turn: Turn) -> None:
        if direction == "forward":
            frees = self.reshards and not block.stays_gathered
        else:
            frees = self.reshards or turn.last or not self.pipelined
        if frees:
            sizes = self.costs.gather_sizes(block)
            self.rank.allocate((("gathered", -(sizes.unsharded if self.copies else sizes.buffer)),))

    def gather_chunk(self, blocks: Sequence[Block]) -> simpy.Event | None:
        """Every block has its own gather, as ever, and they all start at once."""
        done = None
        for block in blocks:
            self._fetch("forward", block)
            done = self._gathers.pop("forward") or done
        return done

    def unpack_chunk(self, blocks: Sequence[Block]) -> Process:
        if self.copies:
            for block in blocks:
                yield from self._copy_out(block)

    def _needs_gather(self, direction: Direction, block: Block, turn: Turn) -> bool:
        if direction == "forward":
            return self.reshards or turn.first or not self.pipelined
        return self.reshards and not block.stays_gathered

    def _fetch(self, direction: Direction, block: Block) -> None:
        self.rank.allocate((("gathered", self.costs.gather_sizes(block).buffer),))
        uploaded = self._upload(direction, block) if self.offloads else None
        self._start_gather(direction, block.every_group, after=uploaded)

    def _upload(self, direction: Direction, block: Block) -> simpy.Event | None:
        size_bytes = sum(self.costs.host_share(group) * self.costs.stored_bytes(group) for group in block.every_group)
        if not size_bytes:
            return None
        task = self.costs.host_copy(HostCopy("offload weights", size_bytes, to_host=False))
        self._uploads[direction] = self.rank.launch(FROM_HOST_STREAM, task)
        return self._uploads[direction]

    def _copy_out(self, block: Block) -> Process:
        """Cast the shard on its way in, and copy the gathered buffer into the block's own tensors."""
        buffer_bytes, unsharded_bytes, cast_bytes = self.costs.gather_sizes(block)
        if not unsharded_bytes:
            return
        self.rank.allocate((("gathered", unsharded_bytes),))
        yield from self.rank.run(self.costs.copy("fsdp copy-out", 2 * buffer_bytes + cast_bytes))
        self.rank.allocate((("gathered", -buffer_bytes),))

    # Gradients

    def before_gradients(self, block: Block) -> None:
        self.rank.allocate((("buffers", sum(group.used for group in block.weight_groups) * BF16),))

    def after_gradients(self, block: Block, turn: Turn) -> Process:
        for group in reversed(block.weight_groups):  # the experts' gradients are ready first
            if self.pipelined:
                yield from self._accumulate_unsharded(group, turn)
            else:
                across_replicas = turn.last or self.always_all_reduces
                yield from self._reduce(group, ("buffers", group.used * BF16), turn.first, across_replicas)

    def _accumulate_unsharded(self, group: WeightGroup, turn: Turn) -> Process:
        fresh_bytes = group.used * BF16
        whole_bytes = group.padded * self.costs.grad_bytes
        self.rank.allocate((("gradients", whole_bytes if turn.first else 0), ("buffers", -fresh_bytes)))
        yield from self.rank.run(self.costs.copy("fsdp accumulate", fresh_bytes + 2 * whole_bytes))
        if turn.last:
            yield from self._reduce_accumulated(group)

    def _reduce_accumulated(self, group: WeightGroup) -> Process:
        whole_bytes = group.padded * self.costs.grad_bytes
        yield from self._reduce(group, ("gradients", whole_bytes), makes_shard=True, across_replicas=True)

    def reduce_chunk(self, blocks: Sequence[Block], bucketed: bool) -> Process:
        """PyTorch's pipelining does this as an action of its own, and the compute stream waits for its end."""
        for block in blocks:
            for group in block.weight_groups:
                yield from self._reduce_accumulated(group)
        yield from self._wait_for_scatters()
        yield from self._wait_for_reductions()

    def _reduce(
        self, group: WeightGroup, source: tuple[str, float], makes_shard: bool, across_replicas: bool
    ) -> Process:
        """Copy gradients into a buffer and reduce-scatter it, into a new gradient shard or onto the one there is.

        `source` is the category and the bytes of the gradients, which are freed once they are copied.
        """
        source_category, source_bytes = source
        buffer_bytes = group.padded * self.costs.grad_bytes
        host_share = self.costs.host_share(group) if self.offloads else 0
        shard_bytes = (1 - host_share) * group.stored * self.costs.master_bytes
        yield from self._wait_for_scatter(group.routed)
        self.rank.allocate((("buffers", buffer_bytes), ("gradients", shard_bytes if makes_shard else 0)))
        if self.copies:
            add_bytes = 0 if makes_shard else 3 * shard_bytes
            yield from self.rank.run(self.costs.copy("fsdp copy-in", source_bytes + buffer_bytes + add_bytes))
        self.rank.allocate(((source_category, -source_bytes),))
        scattered = self._start_reduction(group, across_replicas)
        self._scattering[group.routed] = scattered, buffer_bytes
        if host_share:  # one shard at a time waits on the GPU to leave
            yield from self.rank.wait(self._download, OFFLOAD_ACCOUNT)
            self._start_download(host_share * group.stored, adds=not makes_shard, after=scattered)
        if not self.overlap:
            yield from self._wait_for_scatter(group.routed)
            yield from self._wait_for_reductions()

    def _start_download(self, elements: float, adds: bool, after: simpy.Event | None) -> None:
        size_bytes = elements * self.costs.master_bytes
        copy = HostCopy("offload gradients", size_bytes, to_host=True, added_elements=elements if adds else 0)
        self._download = self.rank.launch(TO_HOST_STREAM, self.costs.host_copy(copy), after)

    def _wait_for_scatter(self, routed: bool) -> Process:
        """Wait for a mesh's last reduce-scatter, and free its input."""
        scattered, buffer_bytes = self._scattering.pop(routed, (None, 0))
        yield from self.rank.wait(scattered, "dp")
        self.rank.allocate((("buffers", -buffer_bytes),))

    def _wait_for_scatters(self) -> Process:
        yield from self._wait_for_scatter(routed=True)
        yield from self._wait_for_scatter(routed=False)
        yield from self.rank.wait(self._download, OFFLOAD_ACCOUNT)

    def end_of_backward(self) -> Process:
        if not self.pipelined:
            yield from self._wait_for_scatters()
            if self.always_all_reduces:
                yield from self._wait_for_reductions()

    def _finish_reductions(self, blocks: list[Block]) -> Process:
        yield from self._wait_for_scatters()
        yield from self._wait_for_reductions()


SHARDINGS: dict[str, type[DataParallel]] = {"fsdp": Fsdp, "zero2": Zero2, "zero1": Zero1, "ddp": Zero1}
"""The hooks for each value of `layout.sharding`."""
