"""From a block's ops to the steps of its forward, recompute and backward passes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.mesh.schedules import schedule_of
from planner.spec.dtypes import ELEMENT_BYTES
from planner.spec.scenario import Scenario
from planner.spec.stack import Stack
from planner.workload.ops import Alloc, Collective, Gemm, Instruction, Instructions, Op, Start, Wait, piece

RecomputePolicy = str | tuple[str, ...]
RecomputeDecision = tuple[
    float, float
]  # the share of an op that runs again, and the bytes that it keeps from the forward pass


class BlockPasses(NamedTuple):
    forward: Instructions
    recompute: Instructions
    backward: Instructions


def pairs_microbatches(scenario: Scenario) -> bool:
    """Whether `ep_overlap` hides one microbatch's exchanges behind another's work, rather than using chunks."""
    stack, layout = scenario.stack, scenario.layout
    if not stack.ep_overlap or layout.ep == 1:
        return False
    return schedule_of(layout).pairs_microbatches(stack_pairs=stack.habits.ep_overlap_by == "microbatches")


def token_chunks(scenario: Scenario) -> int:
    """The pieces in which tokens travel to their experts."""
    return scenario.stack.habits.ep_chunks if scenario.stack.ep_overlap and not pairs_microbatches(scenario) else 1


def _per_op(ops: Sequence[Op]) -> Iterator[float]:
    """torchtitan's policy saves attention, what was communicated, and every other matmul."""
    seen = 0
    for op in ops:
        redone = sum(width for i, width in enumerate(op.matmuls, seen) if i % 2) / sum(op.matmuls) if op.matmuls else 1
        seen += len(op.matmuls)
        yield 0 if op.role in ("costly", "exchange") else redone


def fates_of(ops: Sequence[Op], policy: RecomputePolicy, stack: Stack) -> list[RecomputeDecision]:
    if policy not in ("full", "per-op"):
        again = [policy != "none" and not set(op.modules).isdisjoint(policy) for op in ops]
        return [(redo, op.lends if redo else op.keeps) for op, redo in zip(ops, again, strict=True)]
    shares = [1.0] * len(ops) if policy == "full" else list(_per_op(ops))
    fates = [(share, (1 - share) * op.output) for op, share in zip(ops, shares, strict=True)]
    if stack.habits.recompute_stops_early:  # PyTorch's checkpoint stops once it has all that the backward pass needs
        last = max(i for i, op in enumerate(ops) if op.keeps or op.role == "exchange")
        fates[last + 1 :] = [(0, 0 if stack.compile else kept) for _, kept in fates[last + 1 :]]
    return fates


def lay_out(ops: Sequence[Op], policy: RecomputePolicy, scenario: Scenario, input_bytes: float) -> BlockPasses:
    """The steps of each pass. The block's input, of `input_bytes`, is kept under every policy."""
    forward, recompute, backward = passes_of(
        ops, fates_of(ops, policy, scenario.stack), token_chunks(scenario), input_bytes
    )
    return BlockPasses((Alloc(input_bytes), *forward), recompute, (*backward, Alloc(-input_bytes)))


def passes_of(ops: Sequence[Op], fates: Sequence[RecomputeDecision], chunks: int, before: float) -> BlockPasses:
    """The passes of a run of ops, whose input has `before` bytes."""
    forward, recompute, backward = [], [], []
    for op, (again, kept) in zip(ops, fates, strict=True):
        remade = again * op.keeps
        forward.append((op, _holding(op.forward, before + max(op.output, kept) + op.workspace, kept)))
        if again:
            steps = op.forward if again == 1 else tuple(piece(step, 1 / again) for step in op.forward)
            recompute.append((op, _holding(steps, before + max(op.output, remade), remade)))
        backward.append((op, _holding(op.backward, before + op.output + op.workspace, -kept - remade)))
        before = op.output
    return BlockPasses(_in_chunks(forward, chunks), _in_chunks(recompute, chunks), _in_chunks(backward[::-1], chunks))


def _holding(steps: Instructions, during: float, after: float) -> Instructions:
    return (Alloc(during), *steps, Alloc(after - during))


def _in_chunks(parts: list[tuple[Op, Instructions]], chunks: int) -> Instructions:
    """The steps in order, or with the experts' tokens cut in chunks that travel while others are computed."""
    edges = [i for i, (op, _) in enumerate(parts) if op.role == "exchange"]
    if chunks == 1 or len(edges) != 2:
        return tuple(step for _, steps in parts for step in steps)

    def joined(some: list[tuple[Op, Instructions]], shared: bool = False) -> list[Instruction]:
        return [step for op, steps in some if (op.role == "shared") == shared for step in steps]

    def started(stream: str, index: int) -> list[Instruction]:
        cut = (piece(step, chunks) for step in parts[index][1])
        return [Start(stream, step) if isinstance(step, Collective) else step for step in cut]

    first, last = edges
    experts = [piece(step, chunks) for step in joined(parts[first + 1 : last])]
    return (
        *joined(parts[:first]),
        *started("dispatch", first) * chunks,
        *joined(parts, shared=True),  # the shared expert hides the first chunk's journey
        *[Wait("dispatch"), *experts, *started("combine", last)] * chunks,
        *[Wait("combine")] * chunks,
        *joined(parts[last + 1 :]),
    )


def split_backward(backward: Instructions) -> tuple[Instructions, Instructions]:
    """A backward pass as the inputs' gradients now and the weights' later, for which the operands are kept."""
    now: list[Instruction] = []
    later: list[Instruction] = []
    for step in backward:
        if isinstance(step, Gemm) and step.weight_grad:
            operands = step.groups * (step.m + step.n) * step.k * ELEMENT_BYTES[step.dtype]
            now.append(Alloc(operands))
            later += [step, Alloc(-operands)]
        else:
            now.append(step)
    return tuple(now), tuple(later)


def interleave(forward: Instructions, backward: Instructions) -> Instructions:
    """Two microbatches' passes as one, taking turns: each runs until it starts an EP exchange, and then gives way."""
    turns = [_turns(backward, "backward"), _turns(forward, "forward")]
    merged: list[Instruction] = []
    for index in range(max(map(len, turns))):
        for side in turns:
            merged += side[index] if index < len(side) else ()
    return tuple(merged)


def _turns(steps: Instructions, side: str) -> list[list[Instruction]]:
    turns: list[list[Instruction]] = [[]]
    for step in steps:
        if isinstance(step, Collective) and step.axes == ("ep",):
            turns[-1].append(Start(f"ep {side}", step))
            turns.append([Wait(f"ep {side}")])
        else:
            turns[-1].append(step)
    return turns
