"""Pipeline stages: whether a pipeline is legal, and which layers each of its chunks holds."""

from functools import lru_cache
from typing import Any

from planner.files.errors import nearest, refuse
from planner.mesh.effort import check_passes
from planner.mesh.schedules import SCHEDULES, schedule_named, schedule_of
from planner.mesh.schedules.base import Schedule
from planner.spec.model import Model
from planner.spec.scenario import Layout, Scenario
from planner.spec.values import divisors

MAX_CHUNKS = 4096


def check_pipeline(scenario: Scenario, microbatches: int) -> dict[str, Any]:
    """Check the pipeline's keys, and return the schedule and `vpp`, whose defaults depend on the rest."""
    layout, model = scenario.layout, scenario.model
    schedule = _checked_schedule(layout)
    _check_chunks(scenario, schedule)
    _check_flush(scenario, schedule, microbatches)
    check_passes(scenario, schedule, microbatches)
    given = layout.stage_layers
    if given is not None and (len(given) != schedule.chunks or sum(given) != model.layers):
        rule = f"must be pp·vpp = {schedule.chunks} numbers that sum to the model's {model.layers} layers"
        raise refuse("layout.stage_layers", given, rule, ['"auto"'])
    return {"schedule": schedule.name, "vpp": schedule.vpp}


def _checked_schedule(layout: Layout) -> Schedule:
    """A schedule that fixes the chunks of a stage supplies that number, where `vpp` is left at 1."""
    schedule = schedule_of(layout)
    fixed = schedule.fixed_vpp
    if layout.vpp > 1 and layout.pp == 1:
        raise refuse("layout.vpp", layout.vpp, "needs layout.pp above 1", [1])
    if fixed is None or fixed == layout.vpp:
        return schedule
    if layout.vpp > 1:
        chunks = "one chunk" if fixed == 1 else f"{fixed} chunks"
        free = [name for name, other in SCHEDULES.items() if other.fixed_vpp is None]
        reset = 'layout.vpp = "auto"'
        if layout.stage_layers:
            reset += ' with layout.stage_layers = "auto"'
        raise refuse(
            "layout.schedule", schedule.name, f"it has {chunks} a rank, but vpp = {layout.vpp}", [*free, reset]
        )
    if layout.pp == 1:
        raise refuse("layout.schedule", schedule.name, "needs layout.pp above 1", ['"auto"'])
    return schedule_named(schedule.name, layout.pp, fixed)


def _check_chunks(scenario: Scenario, schedule: Schedule) -> None:
    """Unless the user lists the layers, each chunk needs a layer, the embedding or the head."""
    layers = scenario.model.layers
    most = MAX_CHUNKS if scenario.layout.stage_layers else layers + 2
    if schedule.chunks <= most:
        return
    rule = f"pp·vpp = {schedule.chunks} chunks, but {layers} layers, the embedding and the head allow {most}"
    if schedule.pp <= most and schedule.fixed_vpp is None:
        raise refuse("layout.vpp", schedule.vpp, rule, [most // schedule.pp])
    raise refuse("layout.pp", schedule.pp, rule, [max(1, most // schedule.vpp)])


def _check_flush(scenario: Scenario, schedule: Schedule, microbatches: int) -> None:
    flush = scenario.layout.microbatches_per_flush or microbatches
    if microbatches % flush:
        rule = f"must divide the step's {microbatches} microbatches"
        raise refuse("layout.microbatches_per_flush", flush, rule, nearest(flush, divisors(microbatches)))
    schedule.check_stages()
    shortfall = schedule.shortfall(flush)
    if shortfall is None:
        return
    rule = f"{shortfall.rule}, and has {flush}"
    if flush < microbatches:
        raise refuse("layout.microbatches_per_flush", flush, rule, ['"auto"'])
    batch = scenario.training.global_batch
    raise refuse("training.global_batch", batch, rule, [batch // microbatches * shortfall.microbatches])


@lru_cache(maxsize=1024)
def balanced(model: Model, chunks: int, mtp_layers: int) -> tuple[int, ...]:
    """Layers for each chunk: an even split where there is one, else counting embedding and head as a layer each.

    Spare layers go to the later chunks, which have fewer microbatches in flight.
    """
    if model.layers % chunks == 0:
        return (model.layers // chunks,) * chunks
    other_blocks = [0] * chunks
    other_blocks[0] = 1  # the embedding
    other_blocks[-1] = 1 + mtp_layers  # the head
    layers = [0] * chunks
    preference = [*range(chunks - 2, -1, -1), chunks - 1]
    for _ in range(model.layers):
        emptiest = min(preference, key=lambda chunk: layers[chunk] + other_blocks[chunk])
        layers[emptiest] += 1
    return tuple(layers)


def most_layers(scenario: Scenario) -> int:
    """The layers of the stage that has most."""
    layers = scenario.layout.stage_layers or (scenario.model.layers,)
    schedule = schedule_of(scenario.layout)
    return max(sum(layers[chunk] for chunk in schedule.owned_chunks(stage)) for stage in range(schedule.pp))
