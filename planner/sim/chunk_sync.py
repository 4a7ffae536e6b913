"""When a pipeline stage gathers and reduces a chunk as a whole, between its passes and not block by block in them."""

from collections.abc import Iterable, Sequence

import simpy

from planner.engine.rank import Process
from planner.sim.data_parallel import DataParallel
from planner.spec.scenario import Scenario
from planner.workload.blocks import Block


def gathers_whole(scenario: Scenario, chunk: int) -> bool:
    """Whether a chunk is gathered before its first forward pass. The model's first has no earlier work to hide that.

    PyTorch does it for FSDP only in the schedules that give a stage several chunks, and only if the weights then stay.
    """
    layout = scenario.layout
    if chunk == 0 or not scenario.stack.dp_overlap:
        return False
    return layout.sharding != "fsdp" or (layout.vpp > 1 and not layout.reshard_after_forward)


def gathers_ahead(scenario: Scenario) -> bool:
    """Whether each whole chunk's gather starts a chunk ahead of its use, and the first as the step starts.

    Megatron does that only when it interleaves (`align_param_gather`). Otherwise a stage starts to gather when its
    first input has arrived, so the stages' gathers follow each other.
    """
    return scenario.layout.vpp > 1 or not scenario.stack.habits.overlaps_only_first_chunk


def reduces_whole(scenario: Scenario, chunk: int) -> bool:
    """Whether a chunk's gradients wait for the end of its last backward pass.

    A single bucket is ready only then. Megatron's interleaved schedule holds even the first chunk's buckets back,
    so that all stages reduce at the same time (`align_grad_reduce`).
    """
    layout, stack = scenario.layout, scenario.stack
    if layout.pp == 1 or layout.sharding == "zero2":
        return False
    if layout.sharding == "fsdp":
        return stack.habits.reduces_after_last_backward
    held_back = stack.habits.overlaps_only_first_chunk and (chunk > 0 or layout.vpp > 1)
    return stack.dp_overlap and (held_back or stack.habits.reduces_after_last_backward)


class ChunkGathers:
    """One stage's gathers of whole chunks."""

    def __init__(
        self, scenario: Scenario, dp: DataParallel, chunks: Sequence[Sequence[Block]], in_order_of_use: Iterable[int]
    ) -> None:
        self.dp = dp
        self.chunks = chunks
        self.ahead = gathers_ahead(scenario)
        order = list(in_order_of_use)
        self._waiting = [chunk for chunk in order if gathers_whole(scenario, chunk)]
        self._started: dict[int, simpy.Event | None] = {}
        if self.ahead and self._waiting and self._waiting[0] == order[0]:
            self._start_next()

    def before_first_forward(self, chunk: int) -> Process:
        if chunk in self._waiting:
            self._start_next()
        if chunk in self._started:
            if self.ahead:
                self._start_next()
            yield from self.dp.rank.wait(self._started.pop(chunk), "dp")
            yield from self.dp.unpack_chunk(self.chunks[chunk])

    def after_first_forward(self, chunk: int) -> None:
        """The model's first chunk has had the links for its own blocks until now."""
        if chunk == 0 and self.ahead and not self._started:
            self._start_next()

    def _start_next(self) -> None:
        if self._waiting:
            chunk = self._waiting.pop(0)
            self._started[chunk] = self.dp.gather_chunk(self.chunks[chunk])
