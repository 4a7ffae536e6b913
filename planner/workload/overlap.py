"""Reordering instructions so that traffic hides behind compute: token chunks, paired microbatches, split backward."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from planner.mesh.schedules import schedule_of
from planner.spec.dtypes import ELEMENT_BYTES
from planner.spec.scenario import Scenario
from planner.workload.ops import Alloc, Collective, Gemm, Instruction, Instructions, OpRole, Start, Wait, token_slice

PAIRED_STREAM = "ep"  # on which the EP collectives of two paired microbatches take turns


class OpPass(NamedTuple):
    """One op's part in one pass."""

    role: OpRole
    instructions: Instructions


class SplitBackward(NamedTuple):
    """A backward pass as two: the inputs' gradients now, and the weights' later."""

    inputs: Instructions
    weights: Instructions


def pairs_microbatches(scenario: Scenario) -> bool:
    """Whether `ep_overlap` hides one microbatch's EP traffic behind another's work, rather than using token chunks."""
    stack, layout = scenario.stack, scenario.layout
    if not stack.ep_overlap or layout.ep == 1:
        return False
    return schedule_of(layout).pairs_microbatches(
        stack_overlaps_by_microbatch=stack.habits.ep_overlap_by == "microbatches"
    )


def token_chunks(scenario: Scenario) -> int:
    """The chunks in which tokens travel to their experts."""
    if scenario.stack.ep_overlap and not pairs_microbatches(scenario):
        return scenario.stack.habits.ep_chunks
    return 1


def lacks_token_chunks(scenario: Scenario) -> bool:
    """Whether the job overlaps chunks of tokens on a stack that cannot."""
    return scenario.layout.ep > 1 and token_chunks(scenario) > 1 and not scenario.stack.supports.token_chunks


def is_ep_collective(instruction: Instruction) -> bool:
    return isinstance(instruction, Collective) and instruction.axes == ("ep",)


def in_token_chunks(ops: Sequence[OpPass], chunks: int) -> Instructions:
    """The ops' instructions in order, with the experts' tokens cut in chunks that travel while others are computed."""
    collectives = [index for index, op in enumerate(ops) if op.role == "ep collective"]
    if chunks == 1 or len(collectives) != 2:
        return tuple(_joined(ops))
    dispatch, combine = collectives
    before = _joined([op for op in ops[:dispatch] if op.role != "shared expert"])
    after = _joined([op for op in ops[combine + 1 :] if op.role != "shared expert"])
    shared_expert = _joined([op for op in ops if op.role == "shared expert"])
    experts = [token_slice(instruction, chunks) for instruction in _joined(ops[dispatch + 1 : combine])]
    one_chunk = [Wait("dispatch"), *experts, *_start_chunk("combine", ops[combine], chunks)]
    return (
        *before,
        *_start_chunk("dispatch", ops[dispatch], chunks) * chunks,
        *shared_expert,  # which hides the first chunk's dispatch
        *one_chunk * chunks,
        *[Wait("combine")] * chunks,
        *after,
    )


def _joined(ops: Sequence[OpPass]) -> list[Instruction]:
    return [instruction for op in ops for instruction in op.instructions]


def _start_chunk(stream: str, op: OpPass, chunks: int) -> list[Instruction]:
    """One chunk of an op, with its collective on a side stream."""
    sliced = [token_slice(instruction, chunks) for instruction in op.instructions]
    return [Start(stream, one) if isinstance(one, Collective) else one for one in sliced]


def split_backward(backward: Instructions) -> SplitBackward:
    """Each weight gradient's operands stay allocated until it is computed."""
    inputs: list[Instruction] = []
    weights: list[Instruction] = []
    for instruction in backward:
        if isinstance(instruction, Gemm) and instruction.weight_grad:
            gemm = instruction
            operand_bytes = gemm.groups * (gemm.m + gemm.n) * gemm.k * ELEMENT_BYTES[gemm.dtype]
            inputs.append(Alloc(operand_bytes))
            weights += [gemm, Alloc(-operand_bytes)]
        else:
            inputs.append(instruction)
    return SplitBackward(tuple(inputs), tuple(weights))


def interleave(forward: Instructions, backward: Instructions) -> Instructions:
    """Two microbatches' passes as one, taking turns: each runs until it starts an EP collective, and then gives way."""
    merged: list[Instruction] = []
    for turns in zip_longest(_turns(backward), _turns(forward), fillvalue=()):
        for turn in turns:
            merged += turn
    return tuple(merged)


def _turns(instructions: Instructions) -> list[list[Instruction]]:
    """A pass cut at its EP collectives. One turn starts the collective, and the next waits for it."""
    turns: list[list[Instruction]] = [[]]
    for instruction in instructions:
        if isinstance(instruction, Collective) and is_ep_collective(instruction):
            turns[-1].append(Start(PAIRED_STREAM, instruction))
            turns.append([Wait(PAIRED_STREAM)])
        else:
            turns[-1].append(instruction)
    return turns
