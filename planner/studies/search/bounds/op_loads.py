"""The loads of layers' ops (see `columns.py`), from the simulator's own ops and prices."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.engine.rank import Task
from planner.sim.host import copy_task
from planner.sim.pricing import Costs
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import HOST, RESOURCE_INDEX, RESOURCES, SERIAL, WORK, Array
from planner.workload.blocks import BlockKind, checked_ops
from planner.workload.builder import OpBuilder
from planner.workload.layers.base import Layer
from planner.workload.offload import host_share
from planner.workload.ops import (
    Alloc,
    Collective,
    Gemm,
    HostCopy,
    Instructions,
    MemoryBoundKernel,
    Op,
    Start,
    Sync,
    Wait,
)
from planner.workload.overlap import OpPass, in_token_chunks, is_ep_collective, pairs_microbatches, token_chunks
from planner.workload.recompute import RecomputePolicy, passes_of, recompute_decisions, run_again


class PassLoads(NamedTuple):
    resources: list[float]
    kernels_s: float
    weight_grad_s: float
    hidden_s: float  # the EP collectives that are left to a partner
    turns_s: float  # the host's time to change to that partner


class Allocated(NamedTuple):
    """The bytes that some instructions leave allocated, and their peak."""

    net: float
    peak: float


class PricedLayer(NamedTuple):
    """A layer's ops in some layout, with that layout's prices, and their loads if nothing is recomputed."""

    costs: Costs
    build: OpBuilder
    ops: list[Op]
    loads: Array


def add_transfer(loads: list[float], task: Task) -> None:
    loads[WORK] += task.sms * task.seconds
    for link, share in task.load:
        loads[RESOURCE_INDEX[link]] += share * task.seconds


def _pass_loads(costs: Costs, instructions: Instructions, paired: bool) -> PassLoads:
    """Walk through a pass with nothing to slow it, and with the host far ahead until it first waits for the GPU.

    If the pass is `paired`, its EP collectives and its waits for the host may hide behind another.
    """
    loads = [0.0] * len(RESOURCES)
    now_s = kernels_s = weight_grad_s = launches_s = hidden_s = turns_s = 0.0
    host_start_s = -np.inf  # the host has launched all so far at `host_start_s + launches_s`
    ends_s: dict[str, deque[float]] = defaultdict(deque)  # of the collectives on each side stream
    drifted = False  # as in `lower`, but never by a weight's gradient, which a schedule may move
    for instruction in instructions:
        if type(instruction) is Alloc:
            continue
        if type(instruction) is Sync:
            if not paired and costs.stack.cuda_graphs != "full":
                host_start_s = max(host_start_s, now_s - launches_s)
        elif type(instruction) is Wait:
            if ends_s[instruction.stream]:
                now_s = max(now_s, ends_s[instruction.stream].popleft())
                drifted = False
        elif type(instruction) is Start:
            if task := costs.collective(instruction.collective):  # type: ignore[arg-type]  # an op has no HostCopy
                add_transfer(loads, task)
                launches_s += task.launch_s
                stream = ends_s[instruction.stream]
                late_s = costs.straggler_s(task.detail) if drifted else 0.0
                stream.append(max([now_s, *stream]) + task.seconds + late_s)
                drifted = False
        elif type(instruction) is Collective:
            if task := costs.collective(instruction):
                add_transfer(loads, task)
                late_s = costs.straggler_s(instruction) if drifted else 0.0
                if paired and is_ep_collective(instruction):
                    hidden_s += task.seconds + late_s
                    turns_s += costs.paired_turn_s
                else:
                    now_s = max(now_s + task.seconds, host_start_s + launches_s + task.launch_to_end_s) + late_s
                launches_s += task.launch_s
                drifted = False
        else:
            seconds, launch_s, _, _ = costs.kernel(instruction)  # type: ignore[arg-type]
            launches_s += launch_s
            start_s = max(now_s, host_start_s + launches_s)
            kernels_s += seconds
            now_s = start_s + seconds
            if type(instruction) is Gemm and instruction.weight_grad:
                weight_grad_s += seconds
            elif type(instruction) is not MemoryBoundKernel:
                drifted = True
    loads[SERIAL] = now_s
    loads[WORK] += kernels_s
    loads[HOST] = launches_s
    return PassLoads(loads, kernels_s, weight_grad_s, hidden_s, turns_s)


def allocated(instructions: Instructions) -> Allocated:
    net = peak = 0.0
    for instruction in instructions:
        if type(instruction) is Alloc:
            net += instruction.bytes
            if net > peak:
                peak = net
    return Allocated(net, peak)


def priced_layer(costs: Costs, layer: Layer) -> PricedLayer:
    """The ops are those without a pipeline. With one, a stage's fewer layers even out less, and so save more."""
    scenario = costs.job.scenario
    build = OpBuilder(replace(scenario, layout=scenario.layout.model_copy(update={"pp": 1})))
    ops = checked_ops(layer, build)
    chunks, paired = token_chunks(scenario), pairs_microbatches(scenario) and "ep" in layer.axes
    forward = _pass_loads(costs, in_token_chunks([OpPass(op.role, op.forward) for op in ops], chunks), paired)
    backward = _pass_loads(costs, in_token_chunks([OpPass(op.role, op.backward) for op in ops[::-1]], chunks), paired)
    loads = np.zeros(columns.OP_COUNT)
    loads[columns.FORWARD] = forward.resources
    loads[columns.BACKWARD] = backward.resources
    loads[columns.KERNELS] = forward.kernels_s + backward.kernels_s
    loads[columns.UNPAIRED_FORWARD] = forward.hidden_s
    loads[columns.UNPAIRED_BACKWARD] = backward.hidden_s
    loads[columns.TURNS_FORWARD] = forward.turns_s
    loads[columns.TURNS_BACKWARD] = backward.turns_s
    loads[columns.WEIGHT_PASS] = backward.weight_grad_s
    return PricedLayer(costs, build, ops, loads)


def loads_by_policy(
    kind: BlockKind, layers: Sequence[PricedLayer], index: int, policies: Sequence[RecomputePolicy]
) -> Array:
    """The loads of one of a block's `layers`, by column and recompute policy."""
    layer = layers[index]
    block_ops = [op for one in layers for op in one.ops]
    start = sum(len(one.ops) for one in layers[:index])
    input_bytes = kind.input_bytes(layer.build) if index == 0 else 0

    by_policy = {}
    recomputations: dict[tuple[float, ...], PassLoads] = {}
    for policy in dict.fromkeys(map(kind.policy, policies)):
        decisions = recompute_decisions(block_ops, policy, layer.build.stack)[start : start + len(layer.ops)]
        shares = tuple(decision.share for decision in decisions)
        if shares not in recomputations:
            recomputations[shares] = _recomputation(layer, shares)
        row = by_policy[policy] = layer.loads.copy()
        row[columns.BACKWARD] += recomputations[shares].resources
        row[columns.KERNELS] += recomputations[shares].kernels_s
        row[columns.SAVED] = input_bytes + sum(decision.saved_bytes for decision in decisions)
        # A block's backward pass starts with all that was recomputed still allocated.
        row[columns.TRANSIENT] = sum(share * op.saved_bytes for share, op in zip(shares, layer.ops, strict=True))
        if kind.is_decoder and "activations" in layer.build.training.offload:
            _offload(row, layer.costs)
        if kind.role == "head":  # whose logits are often the peak
            passes = passes_of(layer.ops, decisions, 1, input_bytes)
            forward = allocated(passes.forward)
            row[columns.TRANSIENT] = max(allocated(passes.backward).peak, forward.peak - forward.net)
    return np.array([by_policy[kind.policy(policy)] for policy in policies]).T


def _offload(row: Array, costs: Costs) -> None:
    """Change a layer's loads as `with_activations_offloaded` changes its block's passes."""
    size = host_share(costs.job.scenario.training, "activations") * row[columns.SAVED]
    overlaps = costs.stack.habits.overlaps_activation_offload
    row[columns.SAVED] -= size
    row[columns.OFFLOADED] = size
    row[columns.TRANSIENT] += 2 * size if overlaps else size
    for one_pass, to_host in ((columns.FORWARD, True), (columns.BACKWARD, False)):
        task = copy_task(costs, HostCopy("activations", size, to_host))
        ((link, share),) = task.load
        row[one_pass][RESOURCE_INDEX[link] if overlaps else SERIAL] += share * task.seconds


def _recomputation(layer: PricedLayer, shares: Sequence[float]) -> PassLoads:
    again = [OpPass(op.role, run_again(op, share)) for op, share in zip(layer.ops, shares, strict=True) if share]
    return _pass_loads(layer.costs, in_token_chunks(again, token_chunks(layer.costs.job.scenario)), paired=False)
