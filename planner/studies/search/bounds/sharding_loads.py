"""The loads of one mesh's weights (see `columns.py`), from the simulator's own data-parallel hooks and optimizer."""

from typing import Any

import numpy as np
import simpy

from planner.engine.rank import Process, Rank, Task
from planner.mesh.job import Job
from planner.mesh.mesh import weight_axes
from planner.sim.data_parallel import Direction, Turn
from planner.sim.data_parallel_costs import COPY_LAUNCHES, DataParallelCosts
from planner.sim.optimizer import OptimizerUpdate
from planner.sim.pass_runner import PassRunner
from planner.sim.pricing import Costs
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import RESOURCE_INDEX, RESOURCES, SERIAL, WORK, Array
from planner.studies.search.bounds.op_loads import add_transfer
from planner.workload.blocks import Block, flat_groups
from planner.workload.ops import HostCopy

GATHER, SCATTER, ALL_REDUCE = (RESOURCE_INDEX[stream] for stream in ("gather", "reduce-scatter", "all-reduce"))
# Owners get Muon's matrices by FLOPs, which run at different rates, so the busiest may take less time than the mean.
MUON_MARGIN = 0.05
_NO_TIME = simpy.Environment()


class _MeteredRank(Rank):
    """A rank on which no time passes: it only adds up what data parallelism asks of it."""

    def __init__(self, costs: Costs) -> None:
        super().__init__(_NO_TIME)
        self.costs = costs
        self.loads = [0.0] * len(RESOURCES)
        self.fresh_gradient_bytes = 0.0
        self.before_kernels_s = 0.0
        self._never = self.env.event()

    def run(self, task: Task) -> Process:
        """A block's two meshes share one copy kernel, so its latency is left out."""
        seconds = task.seconds - self.costs.kernels.memory_bound_s(0, COPY_LAUNCHES)
        self.loads[SERIAL] += seconds
        self.loads[WORK] += seconds
        yield from ()

    def launch(self, stream: str, task: Task, after: Any = None, done: Any = None) -> simpy.Event:
        add_transfer(self.loads, task)
        if not isinstance(task.detail, HostCopy):  # which has its link to itself
            self.loads[RESOURCE_INDEX[stream]] += task.seconds
        return self._never

    def wait(self, event: simpy.Event | None, account: str) -> Process:
        yield from ()


def _metered(runner: PassRunner, block: Block, direction: Direction, turn: Turn) -> _MeteredRank:
    """Run data parallelism's hooks around one pass through one block.

    Nothing hides the embedding's collectives: it is the first block of a forward pass, and the last of a backward one.
    """
    rank = _MeteredRank(runner.costs)
    dp = runner.data_parallel(rank)
    dp.prefetch(direction, block, turn)
    list(dp.before(direction, block, None, turn))
    rank.before_kernels_s = rank.loads[SERIAL] + (0 if dp.overlap else rank.loads[GATHER])
    if direction == "backward":
        dp.before_gradients(block)
        rank.fresh_gradient_bytes = rank.ledger.now["buffers"]
    dp.after(direction, block, turn)
    if direction == "backward":
        list(dp.after_gradients(block, turn))

    loads = rank.loads
    if not dp.overlap or (block.role == "embedding" and direction == "forward"):
        loads[SERIAL] += loads[GATHER]
    if not dp.overlap or block.role == "embedding":
        loads[SERIAL] += loads[SCATTER] + loads[ALL_REDUCE]
    return rank


def traffic_loads(job: Job, blocks: list[Block], counts: Array, routed: bool) -> Array:
    """What sharding adds to the passes, by kind of block and column. The model has `counts` of each of `blocks`."""
    runner = PassRunner(Costs(job), skip=False)
    layout = job.scenario.layout
    loads = _flat_loads(runner.dp_costs, blocks, counts)
    axes = weight_axes(routed)
    loads[:, columns.COMMUNICATORS] = sum(job.mesh.size(axis) > 1 for axis in (axes.shard, axes.replicas))
    for row, block in zip(loads, blocks, strict=True):
        if not block.every_group:
            continue
        first_forward = _metered(runner, block, "forward", Turn(first=True))
        last_backward = _metered(runner, block, "backward", Turn(first=True, last=True))
        row[columns.FIRST_FORWARD] = first_forward.loads
        row[columns.LAST_BACKWARD] = last_backward.loads
        if layout.sharding in ("zero1", "ddp"):  # nothing travels in the other passes, and no buffer comes or goes
            continue
        backward = _metered(runner, block, "backward", Turn(first=True))
        if layout.sharding == "fsdp" and (layout.pp == 1 or layout.reshard_after_forward):
            row[columns.FORWARD] = first_forward.loads
        row[columns.BACKWARD] = backward.loads
        row[columns.BEFORE_BACKWARD] = backward.before_kernels_s
        row[columns.WEIGHT_PASS] = backward.loads[SERIAL]
        row[columns.GATHERED] = first_forward.ledger.now["gathered"]
        row[columns.GATHER_PEAK] = first_forward.ledger.category_peaks["gathered"]
        row[columns.FRESH_GRADIENTS] = backward.fresh_gradient_bytes
        row[columns.SCATTER_BUFFER] = backward.ledger.now["buffers"]
        row[columns.GRADIENTS] = backward.ledger.now["gradients"]
        row[columns.GRADIENT_SHARDS] = last_backward.ledger.now["gradients"]
    return loads


def _flat_loads(dp_costs: DataParallelCosts, blocks: list[Block], counts: Array) -> Array:
    """Each block's share of moving the whole model as one buffer. No smaller buffer travels at a higher rate."""
    loads = np.zeros((len(blocks), columns.COUNT))
    elements = np.array([sum(group.buffer for group in block.weight_groups) for block in blocks])
    gathered = np.array([sum(map(dp_costs.gathered_bytes, block.weight_groups)) for block in blocks])
    for whole in flat_groups(block for block, count in zip(blocks, counts, strict=True) for _ in range(int(count))):
        rank = _MeteredRank(dp_costs.costs)
        if scatter := dp_costs.reduce_scatter(whole, alone=True):
            rank.launch("reduce-scatter", scatter)
        if all_reduce := dp_costs.all_reduce(whole, alone=True):
            rank.launch("all-reduce", all_reduce)
        loads[:, columns.FLAT_REDUCTION] = np.outer(elements / whole.buffer, rank.loads)
        if gather := dp_costs.gather(whole, alone=True):
            loads[:, columns.FLAT_GATHER] = gather.seconds * gathered / dp_costs.gathered_bytes(whole)
    return loads


def update_loads(job: Job, blocks: list[Block]) -> Array:
    """The blocks' stored state and their optimizer step, by kind of block and column."""
    dp_costs = DataParallelCosts(Costs(job))
    loads = np.zeros((len(blocks), columns.COUNT))
    for row, block in zip(loads, blocks, strict=True):
        if not block.every_group:
            continue
        update = OptimizerUpdate(dp_costs, [block])
        resident = update.resident_bytes([block])
        row[columns.OWNED] = resident.pop("optimizer")
        if job.scenario.layout.sharding == "zero2":  # whose gradients are cut as the optimizer's state is
            row[columns.OWNED] += resident.pop("gradients")
        row[columns.HELD] = sum(resident.values())
        row[columns.HOST_STATE] = update.host_bytes([block])
        row[columns.UPDATE_COMPUTE], row[columns.UPDATE_LINKS] = update.lower_bounds_s()
        if update.tasks:
            row[columns.UPDATE_COMPUTE] *= 1 - MUON_MARGIN
    return loads
