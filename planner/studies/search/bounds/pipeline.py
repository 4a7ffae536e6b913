"""Optimistic bounds on step time and memory for a whole grid of layouts at once. No simulation comes in under them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from planner.mesh.schedules import schedule_named
from planner.mesh.stages import balanced
from planner.sim.result import GIB
from planner.spec.scenario import Scenario
from planner.studies.search.bounds import resource_loads as c
from planner.studies.search.bounds.resource_loads import Array
from planner.studies.search.space import PipelineChoice
from planner.workload.blocks import BlockKind, chunk_kinds


class LayoutGrid(NamedTuple):
    """Loads by kind of block and column: of the ops for each row of the grid, and of sharding for each column."""

    ops: Array
    sharding: Array
    microbatches: Array
    paired: bool


def _summed(counts: Array, loads: Array) -> Array:
    """The loads of so many blocks of each kind."""
    return (counts @ loads.reshape(len(counts), -1)).reshape(loads.shape[1:])


def _least_s(ops: Array, sharding: Array) -> Array:
    """A pass takes as long as its busiest resource, at the least."""
    least: Array = (ops[:, :, None] + sharding[:, None, :]).max(axis=0)
    return least


class PipelineBounds:
    """One way to cut the model into a pipeline. Only the stages that are likeliest to bind are looked at."""

    def __init__(self, scenario: Scenario, kinds: list[BlockKind], pp: int, pipe: PipelineChoice) -> None:
        self.scenario, self.pp, self.schedule = scenario, pp, schedule_named(pipe.schedule, pp, pipe.vpp)
        layers = balanced(scenario.model, pp * pipe.vpp, scenario.training.mtp_layers)
        self.blocks = [
            [kinds.index(kind) for kind in chunk]
            for chunk in chunk_kinds(scenario, layers, self.schedule.ends_share_a_stage)
        ]
        self.counts = np.array([np.bincount(chunk, minlength=len(kinds)) for chunk in self.blocks], dtype=float)
        self.split, stages = self.schedule.splits_backward, self.schedule.distinct_stages()
        self.chunks = [self.schedule.held_chunks(stage) for stage in stages]
        sizes = [sum(layers[chunk] for chunk in chunks) for chunks in self.chunks]
        largest = [stage for stage in stages if sizes[stage] == max(sizes)]
        self.slowest, self.fullest = {largest[-1], stages[-1]}, {0, largest[0], stages[-1]}
        self._live = cache(self._in_flight)

    def _own(self, stage: int) -> Array:
        """The blocks whose optimizer state a stage has."""
        counts: Array = self.counts[self.schedule.owned_chunks(stage)].sum(axis=0)
        return counts

    def _held(self, stage: int) -> Array:
        counts: Array = self.counts[self.chunks[stage]].sum(axis=0)
        return counts

    def state_gib(self, sharding: Array) -> Array:
        """What stays allocated between steps, on the fullest of the stages."""
        return np.max([self._state(stage, sharding) for stage in self.fullest], axis=0) / GIB  # type: ignore[no-any-return]

    def _state(self, stage: int, sharding: Array) -> Array:
        return self._held(stage) @ sharding[:, c.HELD] + self._own(stage) @ sharding[:, c.OWNED]

    def update_s(self, sharding: Array) -> Array:
        both = sharding[:, c.UPDATE_COMPUTE : c.UPDATE_LINKS + 1]
        return np.max([_summed(self._own(stage), both) for stage in self.fullest], axis=(0, 1))  # type: ignore[no-any-return]

    def _in_flight(self, stage: int, microbatches: int, paired: bool) -> Array:
        """The blocks whose activations are kept when the first backward pass begins."""
        passes = self.schedule.in_flight(stage, microbatches, paired)
        counts: Array = np.array(passes) @ self.counts[self.chunks[stage]]
        return counts

    def memory_gib(self, grid: LayoutGrid) -> Array:
        """Each of the allocator's pools reaches its own peak, and slack is on what is in use at one moment."""
        ops, sharding, m = grid.ops, grid.sharding, grid.microbatches
        tuning, peaks = self.scenario.stack.tuning, []
        counts, rows = np.unique(m, return_inverse=True)
        # Whether every chunk has its gradients before any has had its last backward pass, and while activations peak.
        together = m >= self.schedule.microbatches_to_hold_all_gradients()
        steady = m >= self.schedule.microbatches_to_peak_with_gradients()
        for stage in self.fullest:
            held = self._held(stage)
            live = np.array([self._live(stage, int(count), grid.paired) for count in counts])[rows]
            activations, rise, freed = (live.T * ops[:, c.KEPT]).sum(axis=0), np.zeros(len(m)), np.zeros(len(m))
            for kind in self.blocks[self.chunks[stage][-1]][:-3:-1]:
                rise, freed = np.maximum(rise, ops[kind, c.RISE] - freed), freed + ops[kind, c.KEPT]
            gathered, gradients, shards = (held @ sharding[:, i] for i in (c.GATHERED, c.GRADIENTS, c.SHARDS))
            pools = np.maximum(gathered, sharding[held > 0, c.GATHERING].max(axis=0, initial=0))
            received = self.schedule.receives(stage) * m * ops[0, c.RECEIVED]
            peaks.append(
                ((1 + tuning.slack) * (activations + rise) + received)[:, None]
                + np.where(together[:, None], gradients, shards)
                + tuning.slack * steady[:, None] * gradients
                + (self._state(stage, sharding) + pools + tuning.slack * gathered * (self.pp > 1))
            )
        return np.max(peaks, axis=0) / GIB + tuning.workspace_gib + self.scenario.system.context_gib  # type: ignore[no-any-return]

    def passes_s(self, grid: LayoutGrid) -> Array:
        """The first microbatch reaches a stage, the stage does all its passes, and the last goes back to the start."""
        ops, sharding = _summed(self.counts[0], grid.ops), _summed(self.counts[0], grid.sharding)
        if self.split:
            drain = sharding[c.LAST_BACKWARD].max(axis=0)
        else:
            last, usual = (_least_s(ops[part], sharding[part]) for part in (c.LAST_BACKWARD, c.BACKWARD))
            drain = np.maximum(0, last - usual)
        chains = np.max([self._through(stage, grid) for stage in self.slowest], axis=0)
        return chains + drain  # type: ignore[no-any-return]

    def _through(self, stage: int, grid: LayoutGrid) -> Array:
        each = self._held(stage) / self.schedule.copies
        ops, sharding = _summed(each, grid.ops), _summed(each, grid.sharding)

        def with_backward(forward: slice) -> Array:
            if grid.paired:
                return _least_s(ops[forward] + ops[c.BACKWARD], sharding[forward] + sharding[c.BACKWARD])
            return _least_s(ops[forward], sharding[forward]) + backward

        backward = _least_s(ops[c.BACKWARD], sharding[c.BACKWARD])
        total = with_backward(c.FIRST_FORWARD) + (grid.microbatches[:, None] - 1) * with_backward(c.FORWARD)
        if self.split:  # the stage keeps some weight passes until after its last input gradient has left
            larger = self.counts[self.chunks[stage]].max(axis=0)
            late = (larger @ grid.ops[:, c.LATE])[:, None] + larger @ grid.sharding[:, c.LATE]
            total -= np.minimum(self.schedule.late_weight_passes(stage), grid.microbatches)[:, None] * late
        if stage:
            earlier = self.counts[:stage].sum(axis=0)
            ops, sharding = _summed(earlier, grid.ops), _summed(earlier, grid.sharding)
            total += _least_s(ops[c.FIRST_FORWARD], sharding[c.FIRST_FORWARD])
            total += (ops[c.BACKWARD][c.SERIAL] - self.split * ops[c.LATE])[:, None]
        return total
