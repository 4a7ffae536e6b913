"""Lower bounds on step time and memory in closed form, for a whole grid of layouts at once.

An array of `ops` is by kind of block, column and row, where a row is a microbatch's shape with a recompute policy.
An array of `sharding` is by kind of block, column and pair of shard widths.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.sim.result import GIB
from planner.spec.scenario import Scenario
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import BACKWARD, FORWARD, HOST, SERIAL, Array, summed
from planner.studies.search.bounds.stages import CountedBlocks, StageTable

ROUNDING = 1e-9


class Overheads(NamedTuple):
    """What a step costs beside its passes and its update."""

    step_s: float
    slowest_replica_excess: float


class Batches(NamedTuple):
    """How the rows' shapes cut the batch. There are as many rows for each shape, one after the other."""

    microbatches: Array
    """By row."""
    counted: CountedBlocks
    """Each by stage, shape and kind of block."""
    paired: bool

    @classmethod
    def of(cls, table: StageTable, microbatches: Sequence[int], rows_each: int, paired: bool) -> "Batches":
        counted = table.counted(tuple(microbatches), paired)
        return cls(np.repeat(np.array(microbatches, float), rows_each), counted, paired)


def _total(blocks: Array, loads: Array) -> Array:
    """By stage and row, from blocks by stage, shape and kind, and one column of loads by kind and row."""
    stages, shapes, kinds = blocks.shape
    by_shape = blocks.swapaxes(0, 1) @ loads.reshape(kinds, shapes, -1).swapaxes(0, 1)
    total: Array = by_shape.swapaxes(0, 1).reshape(stages, -1)
    return total


def busiest_s(ops: Array, sharding: Array) -> Array:
    """A pass takes as long as its busiest resource. The host is left out of both arguments, as it may start early.

    They end in the axes (resource, row) and (resource, widths). The answer ends in (row, widths).
    """
    busiest: Array = (ops[..., None] + sharding[..., None, :]).max(axis=-3)
    return busiest


def _may_be_busiest(ops: Array, sharding: Array) -> NDArray[np.intp]:
    """The serial resource, and those that some block loads more. Most are not, and need not be summed."""
    exceeds = np.zeros(HOST, bool)
    for loads in (ops[:, FORWARD], ops[:, BACKWARD], sharding[:, FORWARD], sharding[:, BACKWARD]):
        exceeds |= (loads[:, :HOST] > loads[:, SERIAL, None]).any(axis=(0, 2))
    exceeds[SERIAL] = True
    return np.flatnonzero(exceeds)


def passes_s(table: StageTable, ops: Array, sharding: Array, batches: Batches) -> Array:
    """The first microbatch reaches a stage, the stage does all its passes, and the last goes back to the start.

    By stage, row and widths. For data parallelism, every pass counts as one of the steady state.
    """
    microbatches, counted, paired = batches
    resources = _may_be_busiest(ops, sharding)
    ops_f, ops_b, sharding_f, sharding_b = (
        summed(table.work, loads[:, one_pass.start + resources])
        for loads in (ops, sharding)
        for one_pass in (FORWARD, BACKWARD)
    )
    alone_f, alone_b = ops[:, columns.UNPAIRED_FORWARD], ops[:, columns.UNPAIRED_BACKWARD]
    if paired:
        both = ops_f + ops_b
        exposed_s = _total(counted.unpaired_forward, alone_f) + _total(counted.unpaired_backward, alone_b)
        both[:, SERIAL] += exposed_s / microbatches
        each_s = busiest_s(both, sharding_f + sharding_b)
    else:
        each_s = busiest_s(ops_f, sharding_f) + busiest_s(ops_b, sharding_b)
    chain_s: Array = microbatches[:, None] * each_s

    # Weight passes that are put off run after the last input gradient has left.
    late = np.minimum(table.late_weight_passes[:, None], microbatches)
    weight_pass_s = ops[:, columns.WEIGHT_PASS]
    chain_s -= (late * (table.largest_chunk @ weight_pass_s))[..., None]
    chain_s -= late[..., None] * (table.largest_chunk @ sharding[:, columns.WEIGHT_PASS])[:, None]
    there_and_back_s = table.earlier @ (ops[:, FORWARD][:, SERIAL] + ops[:, BACKWARD][:, SERIAL] + alone_f + alone_b)
    there_and_back_s -= (late > 0) * (table.earlier @ weight_pass_s)
    chain_s += there_and_back_s[..., None]
    return chain_s


def host_s(table: StageTable, ops: Array, batches: Batches) -> Array:
    """The host launches every pass, and changes between those that are paired. By stage and row."""
    microbatches, counted, paired = batches
    total_s: Array = microbatches * (table.work @ (ops[:, FORWARD][:, HOST] + ops[:, BACKWARD][:, HOST]))
    if paired:
        turns_s = ops[:, columns.TURNS_FORWARD], ops[:, columns.TURNS_BACKWARD]
        unpaired = counted.unpaired_forward, counted.unpaired_backward
        for blocks, alone, each_s in zip(table.with_partners, unpaired, turns_s, strict=True):
            total_s += np.maximum(microbatches * (blocks @ each_s) - _total(alone, each_s), 0)
    return total_s


def step_s(table: StageTable, chain_s: Array, ops: Array, batches: Batches, overheads: Overheads) -> Array:
    """Until every gradient is reduced, given `chain_s` by pipeline, row and widths."""
    total_s: Array = np.maximum(chain_s, table.by_pipeline(host_s(table, ops, batches))[..., None])
    return total_s + overhead_s(table, ops, batches.microbatches, overheads)[..., None]


def overhead_s(table: StageTable, ops: Array, microbatches: Array, overheads: Overheads) -> Array:
    """By pipeline and row. The slowest replica is behind by a share of the busiest stage's kernels."""
    kernels_s = microbatches * table.by_pipeline(table.work @ ops[:, columns.KERNELS])
    return overheads.step_s + overheads.slowest_replica_excess * kernels_s


def ends_s(table: StageTable, ops: Array, sharding: Array) -> Array:
    """What the first chunk's gathers add to the step's start, and its reductions to its end.

    By pipeline, row and widths. No reduction is quicker than in a flat buffer, nor hides behind more than one pass.
    """
    first_chunks = np.array([cut.counts[0] for cut in table.cuts])
    ops, sharding = summed(first_chunks, ops), summed(first_chunks, sharding)
    ops[:, FORWARD][:, SERIAL] += ops[:, columns.UNPAIRED_FORWARD]  # the first pass and the last have no partner
    ops[:, BACKWARD][:, SERIAL] += ops[:, columns.UNPAIRED_BACKWARD]

    def pass_s(own: slice, added: slice) -> Array:
        return busiest_s(ops[:, own][:, :HOST], sharding[:, added][:, :HOST])

    backward_s = pass_s(BACKWARD, BACKWARD)
    head_s = pass_s(FORWARD, columns.FIRST_FORWARD) - pass_s(FORWARD, FORWARD)
    tail_s = pass_s(BACKWARD, columns.LAST_BACKWARD) - backward_s
    flat_tail_s = sharding[:, columns.FLAT_REDUCTION].max(axis=1)[:, None] - backward_s
    total_s: Array = np.maximum(head_s, 0) + np.maximum(np.maximum(tail_s, flat_tail_s), 0)
    return total_s


def update_s(table: StageTable, sharding: Array) -> Array:
    """The optimizer step takes at least as long as its computing, and as its traffic. By pipeline and widths."""
    both = sharding[:, columns.UPDATE_COMPUTE : columns.UPDATE_LINKS + 1]
    return table.by_pipeline(summed(table.owned, both).max(axis=1))


def activation_bytes(table: StageTable, ops: Array, batches: Batches) -> Array:
    """What is saved when the first backward pass begins, and the most that its first blocks add. By stage and row."""
    saved, transient = ops[:, columns.SAVED], ops[:, columns.TRANSIENT]
    first, second = table.first_backward
    rise = np.maximum(first @ transient, second @ transient - first @ saved)
    total: Array = _total(batches.counted.in_flight, saved) + rise
    return total


def state_bytes(table: StageTable, sharding: Array) -> Array:
    """What stays allocated between steps. By stage and widths."""
    return table.held @ sharding[:, columns.HELD] + table.owned @ sharding[:, columns.OWNED]


def pool_bytes(table: StageTable, sharding: Array, microbatches: Array) -> Array:
    """The peaks of FSDP's gathered weights and of its gradients, added up. By stage, row and widths."""
    largest_gather = ((table.held > 0)[..., None] * sharding[:, columns.GATHER_PEAK]).max(axis=1)
    gathers = np.maximum(table.held @ sharding[:, columns.GATHERED], largest_gather)
    shards = table.held @ sharding[:, columns.GRADIENT_SHARDS]
    every_chunk, one_chunk = (
        np.maximum(blocks @ sharding[:, columns.GRADIENTS], shards)[:, None]
        for blocks in (table.held, table.last_chunk)
    )
    holds_all = microbatches >= table.microbatches_to_hold_all_gradients[:, None]
    gradients = np.where(holds_all[..., None], every_chunk, one_chunk)
    total: Array = gathers[:, None] + np.where(microbatches[:, None] > 1, gradients, shards[:, None])
    if table.cuts[0].schedule.pp > 1:  # the shards come from another stream's pool than the whole gradients
        total += shards[:, None]
    return total


def memory_gib(
    scenario: Scenario, table: StageTable, sharding: Array, microbatches: Array, activations: Array
) -> Array:
    """Less the runtime and any buffers that stay. By stage, row and widths, of which `activations` lacks the last.

    Each of the allocator's pools reaches its own peak, and loses the share `slack` on top.
    """
    pools = pool_bytes(table, sharding, microbatches) + activations[..., None]
    total: Array = (state_bytes(table, sharding)[:, None] + (1 + scenario.stack.tuning.slack) * pools) / GIB
    return total


def overfull_host_gib(scenario: Scenario, table: StageTable, ops: Array, sharding: Array, batches: Batches) -> Array:
    """What `Memory.judged_gib` adds to a GPU's need. By pipeline, row and widths."""
    if not scenario.training.offload:
        return np.zeros((1, 1, 1))
    activations = _total(batches.counted.in_flight, ops[:, columns.OFFLOADED])
    state = table.owned @ sharding[:, columns.HOST_STATE]
    fullness = table.by_pipeline(activations[..., None] + state[:, None]) / GIB / scenario.system.host_memory_gib
    return np.where(fullness > 1 + ROUNDING, scenario.system.memory_gib * fullness, 0)
