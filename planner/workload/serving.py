"""The instructions of one serving step, block by block."""

from planner.workload.blocks import BlockKind
from planner.workload.layers import distinct_layers
from planner.workload.layers.base import FeedForward, Layer
from planner.workload.ops import Instructions, Op
from planner.workload.overlap import interleave, is_ep_collective
from planner.workload.serving_builder import ServingOpBuilder


class ServedBlocks:
    """Each kind of block, for one batch on the busiest rank."""

    def __init__(self, build: ServingOpBuilder) -> None:
        self.build = build
        self._ops: dict[Layer, list[Op]] = {}

    def instructions(self, kind: BlockKind) -> Instructions:
        return tuple(instruction for layer in kind.layers for op in self._ops_of(layer) for instruction in op.forward)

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
        widest_bytes = max(op.output_bytes for layer in layers for op in self._ops_of(layer))
        return self.build.residual_bytes + 2 * widest_bytes

    def _ops_of(self, layer: Layer) -> list[Op]:
        if layer not in self._ops:
            self._ops[layer] = layer.serve_ops(self.build)
        return self._ops[layer]
