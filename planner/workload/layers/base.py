"""What a kind of layer has to state. Training, serving, the search's bounds and the parameter count all read this.

A decoder block is a row of layers: as a rule a `Mixer`, such as attention, and then a `FeedForward`. Some have one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from planner.mesh.mesh import Axis
from planner.spec.model import Model
from planner.spec.scenario import Training
from planner.workload.builder import OpBuilder
from planner.workload.layers.residual import residual_of
from planner.workload.ops import Op
from planner.workload.params import Param
from planner.workload.serving_builder import CacheDtype, ServingOpBuilder

FLOPS_PER_WEIGHT = 6  # a multiply and an add, in the forward pass and in each of the backward pass's two GEMMs


class EvenSplit(NamedTuple):
    """A rule of legality: the product of the degrees on `axes` must divide `total`."""

    axes: tuple[Axis, ...]
    total: int
    what: str  # is counted, for the message: "heads"


@dataclass(frozen=True)
class Layer(ABC):
    """One kind of layer in one model."""

    model: Model = field(hash=False)

    axes: ClassVar[tuple[Axis, ...]] = ()
    """Beside TP, the axes on whose degrees or groups its ops depend, given the tokens on a rank.

    The search prices a layer once for all the layouts that agree on these.
    """
    recompute_modules: ClassVar[tuple[str, ...]] = ()
    """The modules of `training.recompute` that its ops name, so that the search tries them."""

    @abstractmethod
    def params(self) -> list[Param]:
        """Its weights, whole."""

    @abstractmethod
    def ops(self, build: OpBuilder) -> list[Op]:
        """Its ops for one microbatch in training, on the busiest rank."""

    def serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        """Its ops for `build.batch` in serving, of which only the forward instructions run."""
        return self.ops(build)

    def active_elements(self, param: Param) -> int:
        """How much of one of its weights a token uses."""
        return param.elements

    def flops_per_token(self, training: Training) -> float:
        """Model FLOPs, forward and backward: by default those of its matrices."""
        return FLOPS_PER_WEIGHT * sum(self.active_elements(param) for param in self.params() if param.matrix)

    def cache_bytes(self, tokens: int, dtype: CacheDtype, tp: int) -> int:
        """What each of `tp` ranks keeps of a served sequence of `tokens`."""
        return 0

    def even_splits(self) -> list[EvenSplit]:
        """What a layout's degrees have to divide."""
        return []


class ResidualLayer(Layer):
    """A norm, a body, perhaps a second norm, and a residual connection. A subclass states the body."""

    @property
    @abstractmethod
    def next_layer_saves_output(self) -> bool:
        """Whether the next layer of the same block needs its output. A block's own input is saved by that block."""

    @property
    @abstractmethod
    def has_post_norm(self) -> bool:
        """Whether the body's output is normalised too."""

    @abstractmethod
    def body_params(self) -> list[Param]:
        """The weights, without the norms'."""

    @abstractmethod
    def body_ops(self, build: OpBuilder) -> list[Op]:
        """From the normed input to what is added to the residual stream."""

    def body_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        return self.body_ops(build)

    def saved_input_element_bytes(self, build: OpBuilder) -> float:
        """What the body saves for each element of the normed input."""
        return build.input_element_bytes

    def params(self) -> list[Param]:
        norms = ["input norm", "output norm"] if self.has_post_norm else ["input norm"]
        norm_params = [Param(name, (self.model.hidden,)) for name in norms]
        return [*self.body_params(), *norm_params, *residual_of(self.model).params()]

    def ops(self, build: OpBuilder) -> list[Op]:
        return self._around(self.body_ops(build), build)

    def serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        return self._around(self.body_serve_ops(build), build)

    def _around(self, body: list[Op], build: OpBuilder) -> list[Op]:
        if self.has_post_norm:  # which needs the body's output in the backward pass
            body = [*body[:-1], replace(body[-1], saved_bytes=build.residual_bytes), build.residual_norm(0)]
        input_norm = build.residual_norm(self.saved_input_element_bytes(build))
        residual = residual_of(self.model)
        write = residual.write(build, self.next_layer_saves_output)
        return [*residual.read(build), input_norm, *body, *build.dropout(), write]


class Mixer(ResidualLayer):
    """A block's first layer, which mixes tokens."""

    @property
    def next_layer_saves_output(self) -> bool:
        return not self.model.mixers_alone

    @property
    def has_post_norm(self) -> bool:
        return self.model.norms_per_layer >= 3


class FeedForward(ResidualLayer):
    """A block's last layer, which takes each token alone."""

    @property
    def next_layer_saves_output(self) -> bool:
        return False

    @property
    def has_post_norm(self) -> bool:
        return self.model.norms_per_layer >= 4
