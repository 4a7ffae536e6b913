"""Limits on the work of one simulation, so that input is refused at once and not after minutes."""

from collections.abc import Sequence

from planner.files.errors import ScenarioError, refuse
from planner.mesh.job import Job
from planner.mesh.schedules.base import Schedule
from planner.mesh.stragglers import MAX_SIMULATED_RANKS, SPEED_KEYS, simulated_pipelines
from planner.spec.scenario import Scenario

MAX_PASSES = 200_000  # each a chunk's forward or backward pass, replayed
MAX_LAYER_PASSES = 100_000  # each a layer's on one rank, op by op


def simulated_microbatches(scenario: Scenario, schedule: Schedule, microbatches: int) -> int:
    """The microbatches of the runs from which `engine/steady_state.py` extrapolates, if it can from the first two."""
    flush = scenario.layout.microbatches_per_flush or microbatches
    least, period = schedule.steady_state(paired=scenario.stack.ep_overlap)
    return _simulated(flush, least, period) * _simulated(microbatches // flush, least=2, period=1)


def _simulated(count: int, least: int, period: int) -> int:
    short = least + (count - least) % period
    return min(count, 2 * short + period)


def check_passes(scenario: Scenario, schedule: Schedule, microbatches: int) -> None:
    """A pipeline takes some pp microbatches to settle, so its work grows with pp² · vpp."""
    simulated = simulated_microbatches(scenario, schedule, microbatches)
    passes = 2 * schedule.chunks * simulated
    if passes > MAX_PASSES:
        rule = (
            f"simulating it would take {passes:,} passes (2 · {schedule.chunks:,} chunks · {simulated:,} "
            f"microbatches), and the limit is {MAX_PASSES:,}"
        )
        fewer = ["a smaller pp", *["a smaller vpp"] * (schedule.vpp > 1), "fewer microbatches"]
        raise refuse("layout.pp", schedule.pp, rule, fewer)


def check_ranks(job: Job) -> None:
    """Where a stage has several simulated ranks, no pass is replayed and no layer is skipped."""
    scenario = job.scenario
    pipelines = simulated_pipelines(job)
    if len(pipelines) == 1 and not scenario.simulation.unfolded:
        return
    if len(pipelines) * job.schedule.pp > MAX_SIMULATED_RANKS:
        raise _too_much(job, pipelines, f"stops at {MAX_SIMULATED_RANKS} GPUs")
    passes = (
        2 * len(pipelines) * scenario.model.layers * simulated_microbatches(scenario, job.schedule, job.microbatches)
    )
    if passes > MAX_LAYER_PASSES:
        raise _too_much(job, pipelines, f"stops at {MAX_LAYER_PASSES:,} passes of a layer, and this takes {passes:,}")


def _too_much(job: Job, pipelines: Sequence[int], limit: str) -> ScenarioError:
    settings = job.scenario.simulation
    if settings.unfolded:
        rule = f"simulating every rank {limit}. Slow ranks and a hot expert do not need it"
        return refuse("simulation.unfolded", True, rule, ['"auto"'])
    key = next(key for key in SPEED_KEYS if getattr(settings, key))
    ranks = len(pipelines) * job.schedule.pp
    rule = f"with no one pipeline that has the worst of every fault, {ranks:,} ranks have to be simulated. That {limit}"
    return refuse(f"simulation.{key}", getattr(settings, key), rule, ["one fault at a time"])
