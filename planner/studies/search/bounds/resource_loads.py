"""What one block asks of each resource, from the simulator's own ops, prices and sharding hooks.

A pass takes at least as long as its load on any one of these:

    serial   its kernels and the waits for its own exchanges, if no two transfers ever shared a link
    work     its kernels, and the SM time that transfers take from them
    host     launching it
    nvlink, nic, gather, reduce-scatter, all-reduce   a link, or one of data parallelism's streams
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

import numpy as np
import simpy
from numpy.typing import NDArray

from planner.engine.rank import Process, Rank, Task
from planner.mesh.job import Job
from planner.sim.data_parallel import DataParallelCosts, Turn
from planner.sim.optimizer import OptimizerUpdate
from planner.sim.pass_runner import PassRunner
from planner.sim.pricing import Costs, KernelCost
from planner.workload.blocks import Block, BlockKind, Blocks, Part, bare_block
from planner.workload.ops import Alloc, Collective, Gemm, Instructions, Kernel, Op, Start, Sync, Wait
from planner.workload.recompute import (
    RecomputeDecision,
    RecomputePolicy,
    fates_of,
    pairs_microbatches,
    passes_of,
    token_chunks,
)

Array = NDArray[np.float64]

RESOURCES = ("serial", "work", "host", "nvlink", "nic", "gather", "reduce-scatter", "all-reduce")
SERIAL, WORK, HOST = range(3)
_R = len(RESOURCES)

# A row of loads, in seconds and bytes. A block's is the sum of its ops' and its two meshes'.
FORWARD, BACKWARD, FIRST_FORWARD, LAST_BACKWARD = (slice(i * _R, (i + 1) * _R) for i in range(4))
(
    LATE,  # what a split backward pass leaves for later
    KEPT,  # activations, from the forward pass to the backward pass
    RISE,  # and the most that the block adds to them for a moment
    RECEIVED,  # a stage's buffer for one send, where it keeps one for every microbatch
    HELD,  # weights, and gradients that stay
    OWNED,  # optimizer state
    GATHERED,  # weights that stay gathered after the forward pass
    GATHERING,  # the most that is gathered while the block runs
    GRADIENTS,  # after the first backward pass
    SHARDS,  # the gradients after the last
    UPDATE_COMPUTE,
    UPDATE_LINKS,
    COLUMNS,
) = range(4 * _R, 4 * _R + 13)


def _add_transfer(loads: list[float], task: Task) -> None:
    loads[WORK] += task.sms * task.seconds
    for link, share in task.load:
        if link in RESOURCES:
            loads[RESOURCES.index(link)] += share * task.seconds


def _walk(costs: Costs, steps: Instructions, paired: bool) -> tuple[list[float], float]:
    """A pass's loads, and its weight gradients' seconds. `paired` EP exchanges may hide behind another pass."""
    loads, now, late = [0.0] * _R, 0.0, 0.0
    ends: dict[str, deque[float]] = defaultdict(deque)
    for step in steps:
        if isinstance(step, Alloc | Sync):
            continue
        if isinstance(step, Wait):
            now = max(now, ends[step.stream].popleft()) if ends[step.stream] else now
        elif isinstance(step, Start):
            if task := costs.exchange(step.exchange):
                _add_transfer(loads, task)
                ends[step.stream].append(max([now, *ends[step.stream]]) + task.seconds)
        elif isinstance(step, Collective):
            if task := costs.exchange(step):
                _add_transfer(loads, task)
                now += 0 if paired and step.axes == ("ep",) else task.seconds + costs.skew_s(step)
        else:
            seconds, launch_s, _, _ = costs.price(step)
            now += seconds
            loads[WORK] += seconds
            loads[HOST] += launch_s
            late += max(seconds, launch_s) if isinstance(step, Gemm) and step.weight_grad else 0
    loads[SERIAL] = now
    return loads, late


def _held(steps: Instructions) -> tuple[float, float]:
    """The bytes that the steps leave allocated, and their peak."""
    now = peak = 0.0
    for step in steps:
        if type(step) is Alloc:
            now += step.bytes
            peak = max(peak, now)
    return now, peak


class OpLoads:
    """The loads of blocks' ops. Each part of a block is worked out once for the layouts that give it the same ops."""

    def __init__(self, kinds: list[BlockKind], policies: list[RecomputePolicy]) -> None:
        self.kinds, self.policies = kinds, policies
        self.prices: dict[Kernel, KernelCost] = {}
        self._parts: dict[Hashable, Array] = {}
        self._ops: dict[Part, list[Op]] = {}

    def of(self, job: Job, variant: Hashable) -> Array:
        """By kind, column and recompute policy."""
        costs, blocks, layout = Costs(job, self.prices), Blocks(job), job.scenario.layout
        common = variant, layout.sharding == "fsdp", blocks.b.tokens, costs.placement(("tp",))
        context = costs.placement(("cp",))
        experts = costs.placement(("ep",)), costs.placement(("etp",)), pairs_microbatches(job.scenario)
        loads = np.zeros((len(self.kinds), COLUMNS, len(self.policies)))
        for row, kind in zip(loads, self.kinds, strict=True):
            row[KEPT], row[RECEIVED] = blocks.input_bytes(kind), blocks.b.boundary * costs.stack.habits.keeps_receives
            for index, part in enumerate(kind.parts):
                key = kind, part, common, {"attention": context, "windowed": context, "moe": experts}.get(part)
                if key not in self._parts:
                    self._parts[key] = self._part(costs, blocks, kind, index)
                row += self._parts[key]
        return loads

    def _part(self, costs: Costs, blocks: Blocks, kind: BlockKind, index: int) -> Array:
        """The other parts decide what is recomputed by their order alone, so those of any layout will do."""
        scenario = costs.job.scenario
        ops = self._ops[kind.parts[index]] = blocks.ops(kind.parts[index])
        parts = [self._ops.get(part) or blocks.ops(part) for part in kind.parts]
        every, start = [op for part in parts for op in part], sum(map(len, parts[:index]))
        paired, before = pairs_microbatches(scenario), blocks.input_bytes(kind) if index == 0 else blocks.b.residual
        rows: dict[tuple[RecomputeDecision, ...], Array] = {}
        columns, plain = [], np.zeros(COLUMNS)
        for policy in self.policies:
            fates = tuple(fates_of(every, kind.policy(policy), scenario.stack)[start : start + len(ops)])
            if fates not in rows:
                passes = passes_of(ops, fates, token_chunks(scenario), before)
                if not rows:
                    plain[FORWARD], _ = _walk(costs, passes.forward, paired)
                    plain[BACKWARD], plain[LATE] = _walk(costs, passes.backward, paired)
                row = rows[fates] = plain.copy()
                row[BACKWARD] += _walk(costs, passes.recompute, False)[0]
                row[FIRST_FORWARD], row[LAST_BACKWARD] = row[FORWARD], row[BACKWARD]
                (row[KEPT], forward_peak), (row[RISE], _) = _held(passes.forward), _held(passes.recompute)
                if index == len(parts) - 1:
                    row[RISE] = max(row[RISE] + _held(passes.backward)[1], (forward_peak - row[KEPT]) * (index == 0))
            columns.append(rows[fates])
        return np.array(columns).T


class _Meter(Rank):
    """A rank on which no time passes: it only adds up what data parallelism asks of it."""

    def __init__(self, costs: Costs) -> None:
        super().__init__(simpy.Environment())
        self.costs, self.loads, self.done = costs, [0.0] * _R, self.env.event()

    def run(self, task: Task) -> Process:
        """A block's two meshes share one copy, so its latency is left out."""
        seconds = task.seconds - self.costs.kernels.sweep_s(0, launches=4)
        self.loads[SERIAL] += seconds
        self.loads[WORK] += seconds
        yield from ()

    def launch(self, stream: str, task: Task, after: Any = None, done: Any = None) -> simpy.Event:
        _add_transfer(self.loads, task)
        self.loads[RESOURCES.index(stream)] += task.seconds
        return self.done

    def wait(self, event: simpy.Event | None, account: str) -> Process:
        yield from ()


def _hooks(passes: PassRunner, block: Block, direction: str, turn: Turn) -> _Meter:
    meter = _Meter(passes.costs)
    dp = passes.sharding(meter)
    dp.prefetch(direction, block, turn)
    list(dp.before(direction, block, None, turn))
    dp.after(direction, block, turn)
    if direction == "backward":
        list(dp.gradients(block, turn))
    return meter


def sharding_loads(job: Job, kinds: list[BlockKind], routed: bool) -> Array:
    """What sharding one mesh's weights adds to the passes, by kind and column."""
    passes = PassRunner(Costs(job), skip=False)
    loads = np.zeros((len(kinds), COLUMNS))
    for row, kind in zip(loads, kinds, strict=True):
        if not (block := bare_block(kind, job, (routed,))).units:
            continue
        first = _hooks(passes, block, "forward", Turn(first=True))
        backward, last = (_hooks(passes, block, "backward", Turn(True, last)) for last in (False, True))
        row[FORWARD], row[FIRST_FORWARD] = _hooks(passes, block, "forward", Turn()).loads, first.loads
        row[BACKWARD], row[LAST_BACKWARD], row[LATE] = backward.loads, last.loads, backward.loads[SERIAL]
        row[GATHERED], row[GATHERING] = first.ledger.now["gathered"], first.ledger.highs["gathered"]
        row[GRADIENTS], row[SHARDS] = backward.ledger.now["gradients"], last.ledger.now["gradients"]
    return loads


def update_loads(job: Job, kinds: list[BlockKind], routed: bool) -> Array:
    """One mesh's stored state and its optimizer step, by kind and column."""
    traffic, loads = DataParallelCosts(Costs(job)), np.zeros((len(kinds), COLUMNS))
    for row, kind in zip(loads, kinds, strict=True):
        update = OptimizerUpdate(traffic, [block := bare_block(kind, job, (routed,))])
        state = dict(update.state([block]))
        row[OWNED], row[HELD] = state.pop("optimizer"), sum(state.values())
        row[UPDATE_COMPUTE], row[UPDATE_LINKS] = update.least_s()
    return loads
