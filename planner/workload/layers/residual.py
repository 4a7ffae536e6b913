"""How a layer reads the residual stream and adds to it: plainly, by hyper-connections, or by attention residuals."""

from dataclasses import dataclass, replace

from planner.spec.model import Model
from planner.workload.builder import OpBuilder
from planner.workload.ops import MemoryBoundKernel, Op
from planner.workload.params import Param

STREAM_WEIGHTS = "stream weights"  # the name of the matrix that hyper-connections take their weights from


@dataclass(frozen=True)
class Residual:
    """The plain connection: a layer reads the stream as it is, and adds its output."""

    model: Model

    def params(self, writes: bool = True) -> list[Param]:
        """The weights of one layer's connection. The head only reads."""
        return []

    def read(self, build: OpBuilder, writes: bool = True) -> list[Op]:
        """From the stream to the input of a layer's norm."""
        return []

    def write(self, build: OpBuilder, saves_output: bool) -> Op:
        return build.residual_add(saves_output)


class HyperConnections(Residual):
    """DeepSeek V4's mHC. Each token weighs the streams for the layer to read and to write, and mixes them."""

    def params(self, writes: bool = True) -> list[Param]:
        width, weights = self.model.residual_streams * self.model.hidden, self._weights(writes)
        return [
            Param(STREAM_WEIGHTS, (weights, width), matrix=True),
            Param("stream bias", (weights,)),
            Param("stream scale", (3 if writes else 1,)),
        ]

    def read(self, build: OpBuilder, writes: bool = True) -> list[Op]:
        """A GEMM makes the weights. Then come kernels for the streams' norm, for Sinkhorn's iterations and for the sum.

        The backward pass reads the streams, and adds to their gradient.
        """
        streams, size = self.model.residual_streams, build.residual_bytes
        width = streams * self.model.hidden
        weigh = build.linear(STREAM_WEIGHTS, build.residual_tokens, width, self._weights(writes), dtype="bf16")
        forward = MemoryBoundKernel("read streams", (2 * streams + 1) * size, launches=3)
        backward = replace(forward, bytes=(4 * streams + 1) * size)
        return [weigh, Op((forward,), (backward,), output_bytes=size, saved_bytes=size)]

    def write(self, build: OpBuilder, saves_output: bool) -> Op:
        """The weights' gradients need the layer's own output, so that is saved too."""
        streams, size = self.model.residual_streams, build.residual_bytes
        forward = MemoryBoundKernel("write streams", (2 * streams + 1) * size)
        backward = replace(forward, bytes=(3 * streams + 2) * size)
        saved_bytes = size + (streams * size if saves_output else 0)
        return Op((forward,), (backward,), output_bytes=streams * size, saved_bytes=saved_bytes)

    def _weights(self, writes: bool) -> int:
        streams = self.model.residual_streams
        return (2 + streams) * streams if writes else streams


class AttentionResiduals(Residual):
    """Kimi K3's: a layer's input is a softmax-weighted sum of the embedding and of sums of earlier layers' outputs.

    Every layer is costed as the mean one. Those sums are shared by all later layers, so none of them saves a copy.
    """

    def params(self, writes: bool = True) -> list[Param]:
        return [Param(name, (self.model.hidden,)) for name in ("residual query", "residual norm")]

    def read(self, build: OpBuilder, writes: bool = True) -> list[Op]:
        streams, size = self.model.carried_streams, build.residual_bytes
        forward = MemoryBoundKernel("read streams", (streams + 1) * size)
        backward = replace(forward, bytes=(3 * streams + 1) * size, launches=2)
        return [Op((forward,), (backward,), output_bytes=size, saved_bytes=size)]


def residual_of(model: Model) -> Residual:
    if model.residual_streams > 1:
        return HyperConnections(model)
    return AttentionResiduals(model) if model.residual_block else Residual(model)
