"""How many layers each pipeline chunk gets, unless `layout.stage_layers` says."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from planner.mesh.job import Job
from planner.mesh.stages import balanced
from planner.spec.model import Model
from planner.spec.scenario import Scenario, Training
from planner.workload.blocks import model_blocks

HEAD_WEIGHT = 0.5  # assumed: the head is one large GEMM, and a layer spends about half of its time outside GEMMs


def has_unequal_layers(model: Model) -> bool:
    """Whether its blocks differ in their mixers."""
    return model.mixer_pattern != "A" or model.index_pattern != "F" or bool(model.compress_pattern)


def usual_stage_layers(scenario: Scenario, chunks: int) -> tuple[int, ...]:
    """An even split where there is one, as in the frameworks. Otherwise, unequal layers go by their FLOPs."""
    model = scenario.model
    if not has_unequal_layers(model) or _splits_evenly(model, chunks):
        return balanced(model, chunks, scenario.training.mtp_layers)
    return stage_layers_by_flops(scenario, chunks)


def _splits_evenly(model: Model, chunks: int) -> bool:
    if model.layers % chunks:
        return False
    return not any(map(model.shares_indexer, range(0, model.layers, model.layers // chunks)))


class _Work(NamedTuple):
    """The FLOPs of a token."""

    layers: tuple[int, ...]
    end: int  # the MTP blocks and the head


def _work_of(scenario: Scenario) -> _Work:
    """The layers' FLOPs do not depend on the keys that the search varies, so those are left out of the cache's key."""
    return _work(scenario.model, scenario.training.model_copy(update={"micro_batch": 1, "recompute": "none"}))


@lru_cache(maxsize=256)
def _work(model: Model, training: Training) -> _Work:
    blocks = model_blocks(model, training.mtp_layers)
    flops_of = {block: sum(layer.flops_per_token(training) for layer in block.layers) for block in set(blocks)}
    _, *flops, head = (round(flops_of[block]) for block in blocks)
    return _Work(tuple(flops[: model.layers]), sum(flops[model.layers :]) + round(HEAD_WEIGHT * head))


def stage_layers_by_flops(scenario: Scenario, chunks: int) -> tuple[int, ...]:
    return _by_flops(scenario.model, _work_of(scenario), chunks)


@lru_cache(maxsize=1024)
def _by_flops(model: Model, work: _Work, chunks: int) -> tuple[int, ...]:
    """Layers that share an indexer stay together, if there are enough such runs to go round."""
    starts = [layer for layer in range(model.layers) if not model.shares_indexer(layer)]
    if len(starts) + 2 < chunks:
        starts = list(range(model.layers))
    edges = [0, *starts, model.layers, model.layers]  # of the embedding, each run of layers, and the head
    weights = [sum(work.layers[start:end]) for start, end in pairwise(edges)]
    weights[-1] = work.end
    return tuple(edges[end] - edges[start] for start, end in pairwise(even_cuts(weights, chunks)))


def busiest_stage_flops(job: Job, stage_layers: tuple[int, ...]) -> int:
    """For one token, if the job's chunks had these layers."""
    work, schedule = _work_of(job.scenario), job.schedule
    by_chunk = [sum(work.layers[start:end]) for start, end in pairwise([0, *accumulate(stage_layers)])]
    by_chunk[-1] += work.end
    return max(sum(by_chunk[chunk] for chunk in schedule.owned_chunks(stage)) for stage in range(schedule.pp))


def even_cuts(weights: list[int], parts: int) -> list[int]:
    """Where each of `parts` runs of the weights starts, and where the last ends. None is empty.

    The heaviest run is as light as can be, and then so is the sum of the runs' squares. Of equal cuts it takes the
    earliest, since later pipeline chunks have fewer microbatches in flight.
    """
    most = _lightest_limit(weights, parts)
    totals = [0, *accumulate(weights)]
    best: dict[int, tuple[int, list[int]]] = {0: (0, [0])}  # by the end of the runs so far: their squares, and cuts
    for _ in range(parts):
        longer: dict[int, tuple[int, list[int]]] = {}
        for start, (squares, cuts) in best.items():
            for end in range(start + 1, len(totals)):
                weight = totals[end] - totals[start]
                if weight > most:
                    break
                if end not in longer or squares + weight**2 < longer[end][0]:
                    longer[end] = (squares + weight**2, [*cuts, end])
        best = longer
    return best[len(weights)][1]


def _lightest_limit(weights: list[int], parts: int) -> int:
    """The least weight of a run with which `parts` runs are enough, by bisection."""
    low, high = max(weights), sum(weights)
    while low < high:
        limit = (low + high) // 2
        runs, filled = 0, math.inf
        for weight in weights:
            if filled + weight > limit:
                runs, filled = runs + 1, 0
            filled += weight
        low, high = (low, limit) if runs <= parts else (limit + 1, high)
    return low
