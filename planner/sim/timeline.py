"""A whole step's spans and memory, with nothing skipped."""

from planner.engine.record import Record
from planner.files.errors import refuse
from planner.mesh.job import legal_job
from planner.sim.lanes import Lane
from planner.sim.result import LIVE_MEMORY
from planner.sim.step import Options, Simulation
from planner.spec.scenario import Scenario

MAX_PASSES = 100_000
MAX_UNFOLDED_LAYER_PASSES = 10_000
MAX_LAYERS = 512  # each adds some hundreds of spans


def timeline(scenario: Scenario) -> list[Lane]:
    """A lane for each simulated rank. An action shows its ops the first time, and is one span after that."""
    job = legal_job(scenario)
    layout = scenario.layout
    if scenario.model.layers > MAX_LAYERS:
        raise refuse("model.layers", scenario.model.layers, f"a trace is limited to {MAX_LAYERS} layers")
    passes, limit = job.microbatches * layout.pp * layout.vpp, MAX_PASSES
    if job.scenario.simulation.unfolded:
        passes, limit = job.microbatches * scenario.model.layers * job.mesh.gpus // layout.pp, MAX_UNFOLDED_LAYER_PASSES
    if passes > limit:
        rule = f"a trace of it would hold {passes:,} passes, and the limit is {limit:,}"
        raise refuse("training.global_batch", scenario.training.global_batch, rule, ["a smaller batch"])
    simulation = Simulation(job, Options(record=True))
    first, lanes = simulation.microbatches, []
    for index, (passes_record, (rank, _)) in enumerate(zip(first.records, simulation.optimizer, strict=True)):
        update, state = rank.record or Record(), simulation.resident(rank.stage)
        left = {name: first.tallies[index]["end", name] for name in LIVE_MEMORY}
        spans = passes_record.spans + [span._replace(start_s=first.seconds + span.start_s) for span in update.spans]
        moments = [(0.0, {}), *passes_record.memory]
        moments += [
            (first.seconds + at, {name: left[name] + held.get(name, 0) for name in left}) for at, held in update.memory
        ]
        memory = [(at, {name: state.get(name, 0) + held.get(name, 0) for name in LIVE_MEMORY}) for at, held in moments]
        name = f"rank {index}" if simulation.unfolded else f"stage {index}" if layout.pp > 1 else "each GPU"
        lanes.append(Lane(name, Record(spans, memory)))
    return lanes
