"""Activation checkpointing: which ops a policy recomputes, and the three passes of a block that follow."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.spec.stack import Stack
from planner.workload.ops import Alloc, Instructions, Op, token_slice
from planner.workload.overlap import OpPass, in_token_chunks

RecomputePolicy = str | tuple[str, ...]
"""A value of `training.recompute`: `none`, `per-op`, `full`, or a list of Megatron's modules."""


class RecomputeDecision(NamedTuple):
    """What a policy does with one op."""

    share: float  # of the op, that runs again before the backward pass
    saved_bytes: float  # that it keeps from the forward pass all the same


class BlockPasses(NamedTuple):
    """The instructions of a block's three passes."""

    forward: Instructions = ()
    recompute: Instructions = ()
    backward: Instructions = ()
    host_bytes: float = 0  # of its activations, that the host keeps from the first to the last


def recompute_decisions(ops: Sequence[Op], policy: RecomputePolicy, stack: Stack) -> list[RecomputeDecision]:
    """A decision for each of a block's ops."""
    if policy == "none":
        return [RecomputeDecision(0, op.saved_bytes) for op in ops]
    if policy == "full":
        return _checkpointed(ops, [1.0] * len(ops), stack)
    if policy == "per-op":
        return _checkpointed(ops, list(_per_op_shares(ops)), stack)
    if isinstance(policy, str):
        raise ValueError(f"{policy!r} is not a recompute policy")
    return _by_module(ops, policy, stack)


def _by_module(ops: Sequence[Op], modules: tuple[str, ...], stack: Stack) -> list[RecomputeDecision]:
    """Megatron's selective recompute: the named modules run again, and all else is saved."""
    decisions = []
    runs_combine = _recomputes_the_combine(ops, stack)
    needed = False  # whether this op, or a later one of the same checkpoint, makes what the backward pass reads
    for op in reversed(ops):
        if set(op.modules).isdisjoint(modules):
            needed = False
            decisions.append(RecomputeDecision(0, op.saved_bytes))
            continue
        needed = needed or op.saved_bytes > 0 or (runs_combine and op.role == "ep collective")
        decisions.append(RecomputeDecision(1 if needed or not _stops_early(stack) else 0, op.shared_saved_bytes))
    return decisions[::-1]


def _stops_early(stack: Stack) -> bool:
    """Whether a checkpoint stops once it has all that the backward pass needs."""
    compiler_in_use = stack.compile and not stack.habits.fused_kernels
    return stack.habits.recompute_stops_early or compiler_in_use


def _checkpointed(ops: Sequence[Op], shares: Sequence[float], stack: Stack) -> list[RecomputeDecision]:
    """One checkpoint around the whole block, which saves the output of whatever it does not recompute."""
    decisions = [
        RecomputeDecision(share, max((1 - share) * op.output_bytes * op.kept_share, op.handed_on_bytes))
        for op, share in zip(ops, shares, strict=True)
    ]
    last_saving = max(index for index, op in enumerate(ops) if op.saved_bytes)
    last_needed = last_saving
    if _recomputes_the_combine(ops, stack):
        last_needed = max(index for index, op in enumerate(ops) if op.saved_bytes or op.role == "ep collective")
    if not _stops_early(stack):
        return decisions
    for index in range(last_needed + 1, len(ops)):
        decisions[index] = decisions[index]._replace(share=0)
    if stack.compile:  # which drops what is not read: the combine's output too, unless routing weights multiply it
        last_read = last_needed if stack.keeps_expert_output else last_saving
        for index in range(last_read + 1, len(ops)):
            decisions[index] = decisions[index]._replace(saved_bytes=0)
    return decisions


def _recomputes_the_combine(ops: Sequence[Op], stack: Stack) -> bool:
    """The combine saves nothing itself, so a checkpoint runs it again only on its way to something that does.

    That is the routing weights' product, a shared expert, or with overlap the next chunk of tokens.
    """
    return stack.keeps_expert_output or stack.ep_overlap or any(op.role == "shared expert" for op in ops)


def _per_op_shares(ops: Sequence[Op]) -> Iterator[float]:
    """torchtitan's per-op policy saves attention, what was communicated, and every other matmul."""
    matmuls_seen = 0
    for op in ops:
        if op.role in ("always saved", "ep collective"):
            yield 0
        elif op.matmul_widths:
            recomputed = sum(width for index, width in enumerate(op.matmul_widths, matmuls_seen) if index % 2)
            yield recomputed / sum(op.matmul_widths)
        else:
            yield 1
        matmuls_seen += len(op.matmul_widths)


def passes_of(
    ops: Sequence[Op], decisions: Sequence[RecomputeDecision], token_chunks: int, input_bytes: float
) -> BlockPasses:
    """The passes of a run of ops, with the allocations around each. The first op reads `input_bytes`."""
    forward, recompute, backward = [], [], []
    for op, (share, saved_bytes) in zip(ops, decisions, strict=True):
        remade_bytes = share * op.saved_bytes / min(1, op.kept_share)  # of one layer, so nothing evens out
        peak_bytes = input_bytes + max(op.output_bytes, saved_bytes) + op.workspace_bytes
        forward.append(_with_allocations(op, op.forward, peak_bytes, saved_bytes))
        if share:
            peak_bytes = input_bytes + max(op.output_bytes, remade_bytes)
            recompute.append(_with_allocations(op, run_again(op, share), peak_bytes, remade_bytes))
        peak_bytes = input_bytes + op.output_bytes + op.workspace_bytes
        backward.append(_with_allocations(op, op.backward, peak_bytes, -saved_bytes - remade_bytes))
        input_bytes = op.output_bytes
    return BlockPasses(
        forward=in_token_chunks(forward, token_chunks),
        recompute=in_token_chunks(recompute, token_chunks),
        backward=in_token_chunks(backward[::-1], token_chunks),
    )


def run_again(op: Op, share: float) -> Instructions:
    """The instructions that recompute a share of an op."""
    return op.forward if share == 1 else tuple(token_slice(one, 1 / share) for one in op.forward)


def _with_allocations(op: Op, instructions: Instructions, peak_bytes: float, net_bytes: float) -> OpPass:
    """Memory is `peak_bytes` higher while the instructions run, and `net_bytes` higher after them."""
    return OpPass(op.role, (Alloc(peak_bytes), *instructions, Alloc(net_bytes - peak_bytes)))
