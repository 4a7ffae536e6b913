"""Where each recorded span belongs: its layer, its direction and its microbatch. Both are counted from 0."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from planner.engine.record import Record, Span
from planner.mesh.schedules.base import Action
from planner.sim.lanes import LAYER_STREAM, PASS_STREAM
from planner.workload.blocks import Block, BlockRole
from planner.workload.pairing import in_pairs


class BlockName(NamedTuple):
    role: BlockRole
    text: str


def block_names(chunks: Sequence[Sequence[Block]]) -> list[list[BlockName]]:
    """Such as "embedding", "layer 0" and "head", for each chunk."""
    layers = count()
    return [
        [BlockName(block.role, f"layer {next(layers)}" if block.role == "decoder" else block.role) for block in chunk]
        for chunk in chunks
    ]


def label_action(record: Record, first_span: int, action: Action, earlier: int, names: list[list[BlockName]]) -> None:
    """Name the pass and the layers that an action has just recorded, after `earlier` microbatches of other flushes.

    A layer's span arrives with its place in the pass for a name, since like passes of any chunk share a recording.
    """
    passes = action.forward, action.backward or action.weights
    ways = "forward", "backward (weights)" if action.weights else "backward (inputs)" if action.split else "backward"
    forward, backward = (names[one.chunk] if one else [] for one in passes)
    pairs = in_pairs(forward, backward[::-1], attrgetter("role"))

    for index in range(first_span, len(record.spans)):
        span = record.spans[index]
        if span.stream == PASS_STREAM:
            parts = [f"{_range(names[one.chunk])}, microbatch {earlier + one.microbatch}" for one in passes if one]
            record.spans[index] = span._replace(where=" + ".join(parts))
        elif span.stream == LAYER_STREAM:
            both = zip(pairs[int(span.name)], ways, passes, strict=True)
            running = [(block.text, way, one) for block, way, one in both if block and one]
            parts = [f"{block}, {way}, microbatch {earlier + one.microbatch}" for block, way, one in running]
            name = " + ".join(block for block, _, _ in running)
            record.spans[index] = span._replace(name=name, where=" + ".join(parts))


def _range(names: list[BlockName]) -> str:
    if len(names) < 2:
        return names[0].text if names else "no layers"
    return f"{names[0].text} to {names[-1].text}"


def with_layers(spans: list[Span]) -> list[Span]:
    """The spans, each with the layer in which it starts. A prefetch thus has the layer before that of its weights."""
    layers = sorted((span for span in spans if span.stream == LAYER_STREAM), key=lambda span: span.start_s)
    starts_s = [layer.start_s for layer in layers]

    def labelled(span: Span) -> Span:
        moment_s = span.start_s + 1e-3 * span.seconds  # clear of the rounding at a layer's edge
        index = bisect_right(starts_s, moment_s) - 1
        if span.where or index < 0 or moment_s >= starts_s[index] + layers[index].seconds:
            return span
        return Span(span.stream, span.name, span.account, span.start_s, span.seconds, layers[index].where)

    return list(map(labelled, spans))
