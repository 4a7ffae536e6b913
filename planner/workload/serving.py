"""The instructions of one serving step, block by block."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from planner.workload.blocks import BlockKind
from planner.workload.layers import distinct_layers
from planner.workload.layers.base import FeedForward, Layer, Mixer
from planner.workload.ops import Collective, Gemm, Instruction, Instructions, MemoryBoundKernel
from planner.workload.overlap import interleave, is_ep_collective
from planner.workload.serving_builder import Batch, ServingOpBuilder


class ServedBlocks:
    """Each kind of block on the busiest rank, for one batch, or for prompts and decoding sequences in one step."""

    def __init__(self, builder: Callable[[Batch], ServingOpBuilder], batches: Sequence[Batch]) -> None:
        self.build = builder(reduce(Batch.joined, batches))
        self._parts = [builder(batch) for batch in batches] if len(batches) > 1 else [self.build]
        self._instructions: dict[Layer, Instructions] = {}

    def instructions(self, kind: BlockKind) -> Instructions:
        return tuple(instruction for layer in kind.layers for instruction in self._of_layer(layer))

    def paired_instructions(self, kind: BlockKind) -> Instructions:
        """Two such batches through a block. The second runs half a block behind, so it starts with its combine."""
        first = self.instructions(kind)
        collectives = [index for index, instruction in enumerate(first) if is_ep_collective(instruction)]
        if not collectives:
            return first * 2
        combine = collectives[-1]
        return interleave(first, first[combine:] + first[:combine])

    def working_bytes(self) -> float:
        """The residual stream, and the input and output of the widest op of an MLP."""
        layers = [layer for layer in distinct_layers(self.build.model) if isinstance(layer, FeedForward)]
        widest_bytes = max(op.output_bytes for layer in layers for op in layer.serve_ops(self.build))
        return self.build.residual_bytes * self.build.model.carried_streams + 2 * widest_bytes

    def _of_layer(self, layer: Layer) -> Instructions:
        """Only a mixer tells prompts from decoding sequences."""
        if layer not in self._instructions:
            builds = self._parts if isinstance(layer, Mixer) else [self.build]
            passes = [tuple(one for op in layer.serve_ops(build) for one in op.forward) for build in builds]
            self._instructions[layer] = reduce(_in_one_pass, passes)
        return self._instructions[layer]


def _in_one_pass(first: Instructions, second: Instructions) -> Instructions:
    """Two batches through one layer. They share its GEMMs, collectives and small kernels, but not its attention."""
    together, unshared = list(first), []
    unmatched = dict(enumerate(first))
    for instruction in second:
        for index, candidate in unmatched.items():
            if shared := _shared(candidate, instruction):
                together[index] = shared
                del unmatched[index]
                break
        else:
            unshared.append(instruction)
    return (*together, *unshared)


def _shared(one: Instruction, other: Instruction) -> Instruction | None:
    """One instruction for the tokens of both, if they do the same to them."""
    match one, other:
        case Gemm(), Gemm() if replace(other, m=one.m) == one:
            return replace(one, m=one.m + other.m)
        case Collective(), Collective() if one.name == other.name:
            return replace(one, bytes=one.bytes + other.bytes)
        case MemoryBoundKernel(), MemoryBoundKernel() if one.name == other.name:
            return replace(one, bytes=one.bytes + other.bytes)
    return None
