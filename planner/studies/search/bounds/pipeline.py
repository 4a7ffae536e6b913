"""Lower bounds on step time and memory for a whole grid of layouts at once. No simulation comes in under them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from planner.mesh.schedules.base import Schedule
from planner.mesh.stages import balanced
from planner.sim.result import GIB
from planner.spec.scenario import Scenario
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import BACKWARD, FIRST_FORWARD, FORWARD, HOST, LAST_BACKWARD, Array
from planner.workload.blocks import BlockKind, chunk_kinds

PEAK_BLOCKS = 2  # activations peak in the backward pass of one of a chunk's last blocks: the head, or the one before


class LayoutGrid(NamedTuple):
    """Layouts that share a pipeline. A row is a microbatch's shape with a recompute policy; a column, shard widths."""

    ops: Array  # by kind of block, load and row
    sharding: Array  # by kind of block, load and column
    microbatches: Array  # by row
    paired: bool


class _Loads(NamedTuple):
    """The loads of some blocks together."""

    ops: Array  # by load and row
    sharding: Array  # by load and column

    def least_s(self, one_pass: slice) -> Array:
        return _busiest_resource_s(self.ops[one_pass], self.sharding[one_pass])

    def both_passes_s(self, forward: slice, paired: bool) -> Array:
        """A forward and a backward pass: one after the other, or if `paired` at the same time."""
        if paired:
            return _busiest_resource_s(
                self.ops[forward] + self.ops[BACKWARD], self.sharding[forward] + self.sharding[BACKWARD]
            )
        return self.least_s(forward) + self.least_s(BACKWARD)


def _summed(counts: Array, loads: Array) -> Array:
    """The loads of so many blocks of each kind."""
    return (counts @ loads.reshape(len(counts), -1)).reshape(loads.shape[1:])


def _loads_of(counts: Array, grid: LayoutGrid) -> _Loads:
    return _Loads(_summed(counts, grid.ops), _summed(counts, grid.sharding))


def _busiest_resource_s(ops: Array, sharding: Array) -> Array:
    """A pass takes at least as long as its busiest resource but the host, which may start early. By row and column."""
    busiest: Array = (ops[:HOST, :, None] + sharding[:HOST, None, :]).max(axis=0)
    return busiest


def _largest(bounds: list[Array]) -> Array:
    largest: Array = np.max(bounds, axis=0)
    return largest


class PipelineBounds:
    """One way to cut the model into a pipeline. Only the stages that are likeliest to bind are looked at."""

    def __init__(self, scenario: Scenario, kinds: list[BlockKind], schedule: Schedule) -> None:
        model, mtp_layers = scenario.model, scenario.training.mtp_layers
        self.scenario = scenario
        self.schedule = schedule
        layers = balanced(model, schedule.chunks, mtp_layers)
        chunks = chunk_kinds(model, mtp_layers, layers, schedule.ends_share_a_stage)
        self.blocks = [[kinds.index(kind) for kind in chunk] for chunk in chunks]
        self.counts = np.array([np.bincount(chunk, minlength=len(kinds)) for chunk in self.blocks], dtype=float)
        """By chunk, the blocks of each kind."""

        stages = schedule.distinct_stages()
        layers_held = {stage: sum(layers[chunk] for chunk in schedule.held_chunks(stage)) for stage in stages}
        most_layers = max(layers_held.values())
        largest = [stage for stage in stages if layers_held[stage] == most_layers]
        has_head = next(stage for stage in stages if schedule.chunks - 1 in schedule.held_chunks(stage))
        self.slowest = {largest[-1], stages[-1], has_head}
        self.fullest = {stages[0], largest[0], stages[-1]}
        self._in_flight = cache(self._blocks_in_flight)

    def _blocks_in(self, chunks: list[int]) -> Array:
        counts: Array = self.counts[chunks].sum(axis=0)
        return counts

    def _owned(self, stage: int) -> Array:
        return self._blocks_in(self.schedule.owned_chunks(stage))

    def _held(self, stage: int) -> Array:
        return self._blocks_in(self.schedule.held_chunks(stage))

    # Memory

    def state_gib(self, sharding: Array) -> Array:
        """What stays allocated between steps, on the fullest of the stages. By column."""
        return _largest([self._state_bytes(stage, sharding) for stage in self.fullest]) / GIB

    def _state_bytes(self, stage: int, sharding: Array) -> Array:
        return self._held(stage) @ sharding[:, columns.HELD] + self._owned(stage) @ sharding[:, columns.OWNED]

    def memory_gib(self, grid: LayoutGrid) -> Array:
        """By row and column."""
        peak_gib = _largest([self._peak_bytes(stage, grid) for stage in self.fullest]) / GIB
        return peak_gib + self.scenario.stack.tuning.workspace_gib + self.scenario.system.context_gib

    def _peak_bytes(self, stage: int, grid: LayoutGrid) -> Array:
        """Each of the allocator's pools reaches its own peak, and loses the share `slack` on top."""
        schedule, sharding, microbatches = self.schedule, grid.sharding, grid.microbatches
        slack = self.scenario.stack.tuning.slack
        held = self._held(stage)

        receive_buffers = schedule.receives(stage) * microbatches * grid.ops[0, columns.RECEIVE_BUFFER]
        by_row = (1 + slack) * self._activation_bytes(stage, grid) + receive_buffers

        gathered = held @ sharding[:, columns.GATHERED]
        gather_pool = np.maximum(gathered, sharding[held > 0, columns.GATHER_PEAK].max(axis=0, initial=0))
        by_column = self._state_bytes(stage, sharding) + (1 + slack) * gather_pool

        gradients = held @ sharding[:, columns.GRADIENTS]
        all_held = microbatches >= schedule.microbatches_to_hold_all_gradients()
        gradient_pool = np.where(all_held[:, None], gradients, held @ sharding[:, columns.GRADIENT_SHARDS])
        peak: Array = by_row[:, None] + (1 + slack) * gradient_pool + by_column
        return peak

    def _activation_bytes(self, stage: int, grid: LayoutGrid) -> Array:
        """What is saved when the first backward pass begins, and the most that that pass adds. By row."""
        distinct, rows = np.unique(grid.microbatches, return_inverse=True)
        in_flight = np.array([self._in_flight(stage, int(count), grid.paired) for count in distinct])[rows]
        saved: Array = (in_flight.T * grid.ops[:, columns.SAVED]).sum(axis=0)
        rise, freed = np.zeros_like(saved), np.zeros_like(saved)
        first_backward = self.blocks[self.schedule.held_chunks(stage)[-1]][::-1]
        for kind in first_backward[:PEAK_BLOCKS]:
            rise = np.maximum(rise, grid.ops[kind, columns.TRANSIENT] - freed)
            freed = freed + grid.ops[kind, columns.SAVED]
        return saved + rise

    def _blocks_in_flight(self, stage: int, microbatches: int, paired: bool) -> Array:
        passes = np.array(self.schedule.in_flight(stage, microbatches, paired))
        counts: Array = passes @ self.counts[self.schedule.held_chunks(stage)]
        return counts

    # Time

    def update_s(self, sharding: Array) -> Array:
        """The optimizer step takes at least as long as its computing, and as its traffic. By column."""
        both = sharding[:, columns.UPDATE_COMPUTE : columns.UPDATE_LINKS + 1]
        return _largest([_summed(self._owned(stage), both).max(axis=0) for stage in self.fullest])

    def passes_s(self, grid: LayoutGrid) -> Array:
        """The longest chain through any stage, and the first chunk's gradient reduction after it. By row and column."""
        first_chunk = _loads_of(self.counts[0], grid)
        if self.schedule.splits_backward:
            reduction_s = first_chunk.sharding[LAST_BACKWARD].max(axis=0)
        else:
            reduction_s = np.maximum(0, first_chunk.least_s(LAST_BACKWARD) - first_chunk.least_s(BACKWARD))
        chain_s = _largest([self._chain_s(stage, grid) for stage in self.slowest]) + reduction_s
        host_s = _largest([self._host_s(stage, grid) for stage in self.slowest])
        total_s: Array = np.maximum(chain_s, host_s[:, None])
        return total_s

    def _host_s(self, stage: int, grid: LayoutGrid) -> Array:
        """The time that a stage's host takes to launch all its passes. By row."""
        own = _summed(self._held(stage) / self.schedule.copies, grid.ops)
        host_s: Array = grid.microbatches * (own[FORWARD][HOST] + own[BACKWARD][HOST])
        return host_s

    def _chain_s(self, stage: int, grid: LayoutGrid) -> Array:
        """The first microbatch reaches a stage, the stage does all its passes, and the last goes back to the start."""
        schedule, chunks = self.schedule, self.schedule.held_chunks(stage)
        own = _loads_of(self._held(stage) / schedule.copies, grid)
        later_microbatches = grid.microbatches[:, None] - 1
        total_s = own.both_passes_s(FIRST_FORWARD, grid.paired)
        total_s = total_s + later_microbatches * own.both_passes_s(FORWARD, grid.paired)
        if schedule.splits_backward:  # these weight passes run after the last input gradient has left
            larger = self.counts[chunks].max(axis=0)
            each_s = (larger @ grid.ops[:, columns.WEIGHT_PASS])[:, None] + larger @ grid.sharding[
                :, columns.WEIGHT_PASS
            ]
            total_s -= np.minimum(schedule.late_weight_passes(stage), grid.microbatches)[:, None] * each_s
        if min(chunks) > 0:
            earlier = _loads_of(self._blocks_in(list(range(min(chunks)))), grid)
            way_back_s = earlier.ops[BACKWARD][columns.SERIAL]
            if schedule.splits_backward:
                way_back_s = way_back_s - earlier.ops[columns.WEIGHT_PASS]
            total_s += earlier.least_s(FIRST_FORWARD)
            total_s += way_back_s[:, None]
        return total_s
