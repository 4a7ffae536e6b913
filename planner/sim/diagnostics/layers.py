"""What an answer has to say about the newer kinds of layer: thin evidence, assumptions, padding and uneven stages."""

from collections.abc import Iterator
from itertools import accumulate

from planner.machine.mixers import SPARSE_TILE_ROWS
from planner.mesh.job import Job
from planner.mesh.shards import ceil_div
from planner.workload.layers.linear import trades_sequence_for_heads
from planner.workload.stage_layers import busiest_stage_flops, has_unequal_layers, stage_layers_by_flops

UNEVEN = 0.1  # the share of the busiest stage's FLOPs that other cuts have to save, to be named


def about_layers(job: Job) -> Iterator[str]:
    scenario = job.scenario
    model, layout = scenario.model, scenario.layout
    if model.has_sparse_kernel:
        yield (
            "Sparse attention's rate rests on a few published kernel timings. "
            "To vary it, set stack.tuning.sparse_attention_efficiency."
        )
    if model.index_heads and scenario.stack.attention != "unfused":
        yield from _about_sparse_heads(job)
    if model.compress_pattern and layout.cp > 1:
        yield "No CP for compressed attention has been published: it is taken to move the windows and compressed keys."
    if model.linear_heads and layout.cp > 1 and trades_sequence_for_heads(scenario):
        heads = model.linear_heads // layout.tp
        if heads % layout.cp:
            yield f"CP pads a rank's {heads} heads of a linear layer to a multiple of cp = {layout.cp}."
    if layout.pp > 1 and has_unequal_layers(model):
        yield from _about_stages(job)


def _about_sparse_heads(job: Job) -> Iterator[str]:
    model, layout = job.scenario.model, job.scenario.layout
    ranks = layout.tp * (layout.cp if layout.cp_mode == "all-to-all" else 1)
    heads = ceil_div(model.heads, ranks)
    if ranks > 1 and heads < SPARSE_TILE_ROWS:
        yield (
            f"Sparse attention's kernel pads a rank's {heads} heads to {SPARSE_TILE_ROWS}, and takes as long as for "
            "those. All-gather CP splits the tokens instead."
        )


def _about_stages(job: Job) -> Iterator[str]:
    model, given = job.scenario.model, job.scenario.layout.stage_layers or ()
    evener = stage_layers_by_flops(job.scenario, len(given))
    saving = 1 - busiest_stage_flops(job, evener) / busiest_stage_flops(job, given)
    if saving > UNEVEN:
        yield f"With layout.stage_layers = {list(evener)}, the busiest stage would have {saving:.0%} fewer FLOPs."
    starts = list(accumulate(given))[:-1]
    if any(start < model.layers and model.shares_indexer(start) for start in starts):
        yield "A pipeline chunk starts with a layer that shares an indexer. Sending it the picks is not costed."
