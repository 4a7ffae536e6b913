"""A whole step's spans and memory, with nothing skipped."""

from planner.engine.record import Record
from planner.files.errors import refuse
from planner.sim.lanes import Lane
from planner.sim.result import LIVE_MEMORY
from planner.sim.span_labels import with_layers
from planner.sim.step import Options, Simulation
from planner.spec.scenario import Scenario
from planner.workload.legality import legal_job

MAX_PASSES = 100_000
MAX_UNFOLDED_LAYER_PASSES = 10_000
MAX_LAYERS = 512  # each adds some hundreds of spans


def timeline(scenario: Scenario) -> list[Lane]:
    """A lane for each simulated rank. An action shows its ops the first time, and is one span after that."""
    job = legal_job(scenario)
    simulation = Simulation(job, Options(record=True))
    _check_size(simulation)
    return [
        Lane(_lane_name(simulation, index), _whole_step(simulation, index), done.rank.stage)
        for index, done in enumerate(simulation.optimizer)
    ]


def _check_size(simulation: Simulation) -> None:
    job = simulation.job
    scenario = job.scenario
    if scenario.model.layers > MAX_LAYERS:
        raise refuse("model.layers", scenario.model.layers, f"a trace is limited to {MAX_LAYERS} layers")
    if simulation.unfolded:
        passes = job.microbatches * scenario.model.layers * len(simulation.pipelines)
        limit = MAX_UNFOLDED_LAYER_PASSES
    else:
        passes = job.microbatches * job.schedule.chunks
        limit = MAX_PASSES
    if passes > limit:
        rule = f"a trace of it would hold {passes:,} passes, and the limit is {limit:,}"
        raise refuse("training.global_batch", scenario.training.global_batch, rule, ["a smaller batch"])


def _lane_name(simulation: Simulation, index: int) -> str:
    job, pipelines = simulation.job, simulation.pipelines
    stage, position = divmod(index, len(pipelines))
    rank = stage * job.mesh.gpus // job.schedule.pp + pipelines[position]
    if simulation.unfolded or any(value for _, value in job.scenario.simulation):
        return f"rank {rank}"
    return f"stage {index}" if job.schedule.pp > 1 else "each GPU"


def _whole_step(simulation: Simulation, index: int) -> Record:
    """One rank's passes and then its update, on one clock, with the resident state added to its memory."""
    outcome = simulation.microbatches
    rank = simulation.optimizer[index].rank
    passes, update = outcome.records[index], rank.record or Record()
    spans = with_layers(passes.spans)
    spans += [span._replace(start_s=outcome.seconds + span.start_s) for span in update.spans]
    left_by_passes = {name: outcome.tallies[index]["end", name] for name in LIVE_MEMORY}
    transient = [(0.0, {}), *passes.memory]
    transient += [(outcome.seconds + at_s, _added(left_by_passes, sizes)) for at_s, sizes in update.memory]
    resident = simulation.resident_bytes(rank.stage)
    return Record(spans, [(at_s, _added(resident, sizes)) for at_s, sizes in transient])


def _added(base: dict[str, float], more: dict[str, float]) -> dict[str, float]:
    return {name: base.get(name, 0) + more.get(name, 0) for name in LIVE_MEMORY}
