"""Pipeline stages: which layers each chunk holds, and what a schedule needs."""

from functools import lru_cache
from typing import Any

from planner.files.errors import nearest, refuse
from planner.spec.model import Model
from planner.spec.scenario import Scenario
from planner.spec.values import divisors

MAX_CHUNKS = 4096


def check_pipeline(scenario: Scenario, microbatches: int) -> dict[str, Any]:
    """Check the pipeline keys, and give the defaults of those that depend on the rest."""
    layout, model = scenario.layout, scenario.model
    pp, vpp = layout.pp, layout.vpp
    schedule = layout.schedule or ("interleaved" if vpp > 1 else "1f1b")
    if vpp > 1 and pp == 1:
        raise refuse("layout.vpp", vpp, "needs layout.pp above 1", [1])
    if vpp > 1 and schedule not in ("interleaved", "gpipe"):
        raise refuse("layout.schedule", schedule, f"it has one chunk a rank, but vpp = {vpp}", ["interleaved", "gpipe"])
    most = MAX_CHUNKS if layout.stage_layers else model.layers + 2
    if pp * vpp > most:
        key, value, other = ("vpp", vpp, pp) if pp <= most else ("pp", pp, vpp)
        rule = f"pp·vpp = {pp * vpp} chunks, but {model.layers} layers, the embedding and the head allow {most}"
        raise refuse(f"layout.{key}", value, rule, [max(1, most // other)])
    flush = layout.microbatches_per_flush or microbatches
    if microbatches % flush:
        rule = f"must divide the step's {microbatches} microbatches"
        raise refuse("layout.microbatches_per_flush", flush, rule, nearest(flush, divisors(microbatches)))
    if schedule == "dualpipe":
        _check_dualpipe(scenario, microbatches, flush)
    given = layout.stage_layers
    if given is not None and (len(given) != pp * vpp or sum(given) != model.layers):
        rule = f"must be pp·vpp = {pp * vpp} numbers that sum to the model's {model.layers} layers"
        raise refuse("layout.stage_layers", given, rule, ['"auto"'])
    if pp == 1:
        return {"schedule": schedule}
    return {"schedule": schedule, "stage_layers": given or balanced(model, pp * vpp, scenario.training.mtp_layers)}


def _check_dualpipe(scenario: Scenario, microbatches: int, flush: int) -> None:
    pp = scenario.layout.pp
    if pp % 2:
        raise refuse("layout.pp", pp, "dualpipe needs an even number of stages", [n for n in (pp - 1, pp + 1) if n])
    if flush % 2 or flush < 2 * pp:
        batch = scenario.training.global_batch
        rule = f"dualpipe needs an even number of microbatches a flush, at least 2·pp = {2 * pp}, and has {flush}"
        wanted = max(2 * pp, flush + flush % 2)
        if flush < microbatches:
            raise refuse("layout.microbatches_per_flush", flush, rule, ['"auto"'])
        raise refuse("training.global_batch", batch, rule, [batch // microbatches * wanted])


@lru_cache(maxsize=1024)
def balanced(model: Model, chunks: int, mtp_layers: int) -> tuple[int, ...]:
    """Layers for each chunk: an even split where there is one, else counting embedding and head as a layer each.

    Spare layers go to the later chunks, which have fewer microbatches in flight.
    """
    if model.layers % chunks == 0:
        return (model.layers // chunks,) * chunks
    others = [1, *[0] * (chunks - 2), 1 + mtp_layers]
    counts = [0] * chunks
    order = [*range(chunks - 2, -1, -1), chunks - 1]
    for _ in range(model.layers):
        counts[min(order, key=lambda i: counts[i] + others[i])] += 1
    return tuple(counts)
