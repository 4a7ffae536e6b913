"""Rows of loads (see `columns.py`), from the simulator's own ops, prices and data-parallel hooks."""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import simpy

from planner.engine.rank import Process, Rank, Task
from planner.mesh.job import Job
from planner.sim.chunk_sync import can_gather_whole
from planner.sim.data_parallel import COPY_LAUNCHES, DataParallelCosts, Direction, Turn
from planner.sim.optimizer import OptimizerUpdate
from planner.sim.pass_runner import PassRunner
from planner.sim.pricing import Costs, KernelCost
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import HOST, RESOURCES, SERIAL, WORK, Array
from planner.workload.blocks import Block, BlockKind, bare_block, checked_ops
from planner.workload.builder import OpBuilder
from planner.workload.layers.base import Layer
from planner.workload.ops import Alloc, Collective, Gemm, Instructions, Kernel, Op, Start, Sync, Wait
from planner.workload.overlap import is_ep_collective, pairs_microbatches, token_chunks
from planner.workload.recompute import BlockPasses, RecomputeDecision, RecomputePolicy, passes_of, recompute_decisions

_RESOURCE_INDEX: dict[Hashable, int] = {name: index for index, name in enumerate(RESOURCES)}


class PassLoads(NamedTuple):
    resources: list[float]
    weight_grad_s: float


class Allocated(NamedTuple):
    """The bytes that some instructions leave allocated, and their peak."""

    net: float
    peak: float


def _add_transfer(loads: list[float], task: Task) -> None:
    loads[WORK] += task.sms * task.seconds
    for link, share in task.load:
        loads[_RESOURCE_INDEX[link]] += share * task.seconds


def _pass_loads(costs: Costs, instructions: Instructions, paired: bool) -> PassLoads:
    """Walk through a pass with nothing to slow it. If it is `paired`, its EP collectives may hide behind another."""
    loads = [0.0] * len(RESOURCES)
    now_s = weight_grad_s = 0.0
    ends_s: dict[str, deque[float]] = defaultdict(deque)  # of the collectives on each side stream
    for instruction in instructions:
        if isinstance(instruction, Alloc | Sync):
            continue
        if isinstance(instruction, Wait):
            if ends_s[instruction.stream]:
                now_s = max(now_s, ends_s[instruction.stream].popleft())
        elif isinstance(instruction, Start):
            if task := costs.collective(instruction.collective):
                _add_transfer(loads, task)
                stream = ends_s[instruction.stream]
                stream.append(max([now_s, *stream]) + task.seconds)
        elif isinstance(instruction, Collective):
            if task := costs.collective(instruction):
                _add_transfer(loads, task)
                if not (paired and is_ep_collective(instruction)):
                    now_s += task.seconds + costs.straggler_s(instruction)
        else:
            seconds, launch_s, _, _ = costs.kernel(instruction)
            now_s += seconds
            loads[WORK] += seconds
            loads[HOST] += launch_s
            if isinstance(instruction, Gemm) and instruction.weight_grad:
                weight_grad_s += max(seconds, launch_s)
    loads[SERIAL] = now_s
    return PassLoads(loads, weight_grad_s)


def _allocated(instructions: Instructions) -> Allocated:
    net = peak = 0.0
    for instruction in instructions:
        if type(instruction) is Alloc:
            net += instruction.bytes
            peak = max(peak, net)
    return Allocated(net, peak)


class OpLoads:
    """The loads of blocks' ops. A layer is priced once for all the layouts that agree on the axes that it declares."""

    def __init__(self, kinds: list[BlockKind], policies: list[RecomputePolicy]) -> None:
        self.kinds = kinds
        self.policies = policies
        self._kernel_costs: dict[Kernel, KernelCost] = {}
        self._layer_loads: dict[Hashable, Array] = {}
        self._latest_ops: dict[Layer, list[Op]] = {}

    def of(self, job: Job, variant: Hashable) -> Array:
        """By kind of block, column and recompute policy. `variant` stands for the layout's keys other than degrees."""
        costs = Costs(job, self._kernel_costs)
        build = OpBuilder(job.scenario)
        paired = pairs_microbatches(job.scenario)
        for_every_layer = variant, build.fsdp, build.tokens, costs.placement(("tp",))
        loads = np.zeros((len(self.kinds), columns.COUNT, len(self.policies)))
        for row, kind in zip(loads, self.kinds, strict=True):
            row[columns.SAVED] = kind.input_bytes(build)
            if costs.stack.habits.keeps_receives:
                row[columns.RECEIVE_BUFFER] = build.boundary_bytes
            for index, layer in enumerate(kind.layers):
                groups = tuple(costs.placement((axis,)) for axis in layer.axes)
                key = kind, index, for_every_layer, groups, paired and "ep" in layer.axes
                layer_loads = self._layer_loads.get(key)
                if layer_loads is None:
                    layer_loads = self._layer_loads[key] = self._layer(costs, build, kind, index)
                row += layer_loads
        return loads

    def _layer(self, costs: Costs, build: OpBuilder, kind: BlockKind, index: int) -> Array:
        """One layer of a block, by column and recompute policy."""
        scenario = costs.job.scenario
        ops = self._latest_ops[kind.layers[index]] = checked_ops(kind.layers[index], build)
        # The block's other layers decide what is recomputed by their order alone, so those of any layout will do.
        by_layer = [self._latest_ops.get(layer) or layer.ops(build) for layer in kind.layers]
        block_ops = [op for layer_ops in by_layer for op in layer_ops]
        start = sum(len(layer_ops) for layer_ops in by_layer[:index])
        input_bytes = kind.input_bytes(build) if index == 0 else build.residual_bytes

        without_recompute: Array | None = None
        by_decisions: dict[tuple[RecomputeDecision, ...], Array] = {}
        by_policy = []
        for policy in self.policies:
            decisions = tuple(
                recompute_decisions(block_ops, kind.policy(policy), scenario.stack)[start : start + len(ops)]
            )
            if decisions not in by_decisions:
                passes = passes_of(ops, decisions, token_chunks(scenario), input_bytes)
                if without_recompute is None:
                    without_recompute = _forward_and_backward(costs, passes)
                row = by_decisions[decisions] = _with_recompute(without_recompute, costs, passes)
                _set_memory(row, passes, is_first=index == 0, is_last=index == len(kind.layers) - 1)
            by_policy.append(by_decisions[decisions])
        return np.array(by_policy).T


def _forward_and_backward(costs: Costs, passes: BlockPasses) -> Array:
    """The loads that are the same under every recompute policy."""
    paired = pairs_microbatches(costs.job.scenario)
    row = np.zeros(columns.COUNT)
    row[columns.FORWARD] = row[columns.FIRST_FORWARD] = _pass_loads(costs, passes.forward, paired).resources
    row[columns.BACKWARD], row[columns.WEIGHT_PASS] = _pass_loads(costs, passes.backward, paired)
    return row


def _with_recompute(without_recompute: Array, costs: Costs, passes: BlockPasses) -> Array:
    row = without_recompute.copy()
    row[columns.BACKWARD] += _pass_loads(costs, passes.recompute, paired=False).resources
    row[columns.LAST_BACKWARD] = row[columns.BACKWARD]
    return row


def _set_memory(row: Array, passes: BlockPasses, is_first: bool, is_last: bool) -> None:
    """A block's backward pass starts in its last layer, with all that was recomputed still allocated."""
    forward = _allocated(passes.forward)
    transient = _allocated(passes.recompute).net
    if is_last:
        transient += _allocated(passes.backward).peak
    if is_first and is_last:
        transient = max(transient, forward.peak - forward.net)
    row[columns.SAVED] = forward.net
    row[columns.TRANSIENT] = transient


class _MeteredRank(Rank):
    """A rank on which no time passes: it only adds up what data parallelism asks of it."""

    def __init__(self, costs: Costs) -> None:
        super().__init__(simpy.Environment())
        self.costs = costs
        self.loads = [0.0] * len(RESOURCES)
        self._never = self.env.event()

    def run(self, task: Task) -> Process:
        """A block's two meshes share one copy kernel, so its latency is left out."""
        seconds = task.seconds - self.costs.kernels.memory_bound_s(0, COPY_LAUNCHES)
        self.loads[SERIAL] += seconds
        self.loads[WORK] += seconds
        yield from ()

    def launch(self, stream: str, task: Task, after: Any = None, done: Any = None) -> simpy.Event:
        _add_transfer(self.loads, task)
        self.loads[_RESOURCE_INDEX[stream]] += task.seconds
        return self._never

    def wait(self, event: simpy.Event | None, account: str) -> Process:
        yield from ()


def _metered(runner: PassRunner, block: Block, direction: Direction, turn: Turn) -> _MeteredRank:
    """Run data parallelism's hooks around one pass through one block."""
    rank = _MeteredRank(runner.costs)
    dp = runner.data_parallel(rank)
    dp.prefetch(direction, block, turn)
    list(dp.before(direction, block, None, turn))
    dp.after(direction, block, turn)
    if direction == "backward":
        list(dp.after_gradients(block, turn))
    return rank


def sharding_loads(job: Job, kinds: list[BlockKind], routed: bool) -> Array:
    """What sharding one mesh's weights adds to the passes, by kind of block and column."""
    runner = PassRunner(Costs(job), skip=False)
    loads = np.zeros((len(kinds), columns.COUNT))
    for row, kind in zip(loads, kinds, strict=True):
        block = bare_block(kind, job, (routed,))
        if not block.weight_groups:
            continue
        first_forward = _metered(runner, block, "forward", Turn(first=True))
        backward = _metered(runner, block, "backward", Turn(first=True))
        last_backward = _metered(runner, block, "backward", Turn(first=True, last=True))
        row[columns.FORWARD] = _metered(runner, block, "forward", Turn()).loads
        gathers_ahead = can_gather_whole(job.scenario)  # outside the chain of passes
        row[columns.FIRST_FORWARD] = row[columns.FORWARD] if gathers_ahead else first_forward.loads
        row[columns.BACKWARD] = backward.loads
        row[columns.LAST_BACKWARD] = last_backward.loads
        row[columns.WEIGHT_PASS] = backward.loads[SERIAL]
        row[columns.GATHERED] = first_forward.ledger.now["gathered"]
        row[columns.GATHER_PEAK] = first_forward.ledger.category_peaks["gathered"]
        row[columns.GRADIENTS] = backward.ledger.now["gradients"]
        row[columns.GRADIENT_SHARDS] = last_backward.ledger.now["gradients"]
    return loads


def update_loads(job: Job, kinds: list[BlockKind], routed: bool) -> Array:
    """One mesh's stored state and its optimizer step, by kind of block and column."""
    dp_costs = DataParallelCosts(Costs(job))
    loads = np.zeros((len(kinds), columns.COUNT))
    for row, kind in zip(loads, kinds, strict=True):
        block = bare_block(kind, job, (routed,))
        update = OptimizerUpdate(dp_costs, [block])
        resident = update.resident_bytes([block])
        row[columns.OWNED] = resident.pop("optimizer")
        row[columns.HELD] = sum(resident.values())
        row[columns.UPDATE_COMPUTE], row[columns.UPDATE_LINKS] = update.lower_bounds_s()
    return loads
