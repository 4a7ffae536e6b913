"""What an answer has to say about the newer kinds of layer: thin evidence, assumptions, and padding."""

from collections.abc import Iterator
from itertools import accumulate

from planner.mesh.job import Job
from planner.workload.layers.linear import trades_sequence_for_heads


def about_layers(job: Job) -> Iterator[str]:
    scenario = job.scenario
    model, layout = scenario.model, scenario.layout
    if model.has_sparse_kernel:
        yield (
            "Sparse attention's rate rests on a few published kernel timings. "
            "To vary it, set stack.tuning.sparse_attention_efficiency."
        )
    if model.compress_pattern and layout.cp > 1:
        yield "No CP for compressed attention has been published: it is taken to move the windows and compressed keys."
    if model.linear_heads and layout.cp > 1 and trades_sequence_for_heads(scenario):
        heads = model.linear_heads // layout.tp
        if heads % layout.cp:
            yield f"CP pads a rank's {heads} heads of a linear layer to a multiple of cp = {layout.cp}."
    starts = list(accumulate(layout.stage_layers or ()))[:-1]
    if any(start < model.layers and model.shares_indexer(start) for start in starts):
        yield "A pipeline chunk starts with a layer that shares an indexer. Sending it the picks is not costed."
