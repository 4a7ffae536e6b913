"""From a pass's instructions to a program of the engine's tasks, and the playing of that program on a rank."""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import simpy

from planner.engine.ledger import MemoryChange
from planner.engine.rank import Process, Rank, Task, held_up
from planner.sim.host import copy_task
from planner.sim.pricing import Costs
from planner.workload.ops import (
    Alloc,
    Collective,
    FusedAttention,
    HostCopy,
    Instructions,
    Kernel,
    MemoryBoundKernel,
    Start,
    Sync,
    Wait,
)
from planner.workload.overlap import PAIRED_STREAM


class SideTask(NamedTuple):
    """A transfer to launch on a side stream."""

    stream: str
    task: Task


BetweenKernels = Collective | Start | Wait | Sync
ProgramItem = Task | SideTask | Wait | Sync
Program = tuple[ProgramItem, ...]


def lower(costs: Costs, instructions: Instructions, account: str = "compute") -> Program:
    """Each run of kernels becomes one task, so that a layer costs the simulation only a few events.

    Ranks drift apart on the tensor cores, and meet again where they start a collective or wait for one. So a
    collective with only memory-bound kernels since that waits for no late rank.
    """
    program: list[ProgramItem] = []
    run: list[Kernel | Alloc] = []
    drifted = False
    collective_streams = set()
    for instruction in instructions:
        if not isinstance(instruction, BetweenKernels):
            run.append(instruction)
            drifted = drifted or not isinstance(instruction, Alloc | MemoryBoundKernel)
            continue
        item = _between_kernels(costs, instruction, drifted)
        if item is None:
            continue
        if isinstance(item, SideTask) and isinstance(item.task.detail, Collective):
            collective_streams.add(item.stream)
        if isinstance(item, Task) or (isinstance(item, SideTask | Wait) and item.stream in collective_streams):
            drifted = False
        # Allocations alone take no time, so they wait for the next kernels rather than be a task.
        if any(not isinstance(one, Alloc) for one in run):
            program.append(kernel_task(costs, run, account))
            run = []
        program.append(item)
    if run:
        program.append(kernel_task(costs, run, account))
    return tuple(program)


def _between_kernels(costs: Costs, instruction: BetweenKernels, drifted: bool) -> ProgramItem | None:
    """None for a collective among one rank, and for a sync that a CUDA graph does without."""
    match instruction:
        case Collective():
            task = costs.collective(instruction)
            return replace(task, delay_s=costs.straggler_s(instruction)) if task and drifted else task
        case Start(stream, HostCopy() as copy):
            return SideTask(stream, copy_task(costs, copy))
        case Start(stream, Collective() as collective):
            task = costs.collective(collective)
            if task and drifted:  # early ranks wait inside the collective's kernel
                task = held_up(task, costs.straggler_s(collective))
            if task and stream == PAIRED_STREAM:
                task = replace(task, launch_s=task.launch_s + costs.paired_turn_s)
            return task and SideTask(stream, task)
        case Sync() if costs.stack.cuda_graphs == "full":
            return None
        case Wait() | Sync():
            return instruction
    raise TypeError(f"{instruction!r} is not an instruction")


def kernel_task(costs: Costs, run: list[Kernel | Alloc], account: str) -> Task:
    """Kernels that follow one another, as one task that holds their peak of memory throughout.

    Its `detail` is the seconds of those kernels whose size the router decides.
    """
    seconds = launch_s = launch_to_end_s = routed_s = 0.0
    net_bytes = peak_bytes = 0.0
    counts: dict[Hashable, float] = defaultdict(float)
    parts: list[tuple[str, float]] = []
    for instruction in run:
        if isinstance(instruction, Alloc):
            net_bytes += instruction.bytes
            peak_bytes = max(peak_bytes, net_bytes)
            continue
        cost = costs.kernel(instruction)
        seconds += cost.seconds
        launch_s += cost.launch_s
        launch_to_end_s = max(launch_to_end_s, launch_s) + cost.seconds
        if not isinstance(instruction, FusedAttention) and instruction.routed:
            routed_s += cost.seconds
        counts["kernel", cost.kind] += cost.seconds
        counts["flops", account] += cost.flops
        parts.append((instruction.name, cost.seconds))
    return Task(
        parts[0][0] if parts else "memory",
        account,
        seconds,
        launch_s=launch_s,
        launch_to_end_s=launch_to_end_s,
        memory_at_start=_activations(peak_bytes),
        memory_at_end=_activations(net_bytes - peak_bytes),
        counts=tuple(counts.items()),
        parts=tuple(parts),
        detail=routed_s,
    )


def _activations(size_bytes: float) -> MemoryChange:
    return (("activations", size_bytes),) if size_bytes else ()


def play(rank: Rank, program: Program) -> Process:
    """Run a program on a rank's compute stream."""
    started: dict[str, deque[tuple[simpy.Event, str]]] = defaultdict(deque)
    for item in program:
        if isinstance(item, Task):
            yield from rank.run(item)
        elif isinstance(item, SideTask):
            started[item.stream].append((rank.launch(item.stream, item.task), item.task.account))
        elif isinstance(item, Wait):
            if started[item.stream]:  # else its collective was among one rank
                done, account = started[item.stream].popleft()
                yield from rank.wait(done, account)
        else:
            rank.sync()
