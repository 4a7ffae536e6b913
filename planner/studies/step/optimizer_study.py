"""The optimizer step alone: its spans, and its time at each expert shard width."""

from contextlib import suppress

from planner.engine.record import Span
from planner.files.errors import ScenarioError
from planner.mesh.job import legal_job
from planner.mesh.mesh import EXPERT
from planner.sim.result import OptimizerStep
from planner.sim.step import Options, Simulation
from planner.sim.summary import optimizer_step
from planner.spec.loading.scenario import read_scenario
from planner.spec.scenario import Scenario
from planner.spec.values import divisors

MOST_WIDTHS = 10


def spans(scenario: Scenario) -> list[Span]:
    """Those of the rank that finishes last, counted from the start of the update."""
    rank, _ = Simulation(legal_job(scenario), Options(record=True)).slowest_update
    return rank.record.spans if rank.record else []


def by_expert_shard(scenario: Scenario) -> dict[int, OptimizerStep]:
    """At legal widths on the same GPUs, whether or not they fit. On a shared mesh the dense width follows."""
    mesh, own = legal_job(scenario).mesh, scenario.layout.expert_shard or 1
    widths = divisors(mesh.pool(EXPERT).size)
    widths = widths[:: -((len(widths) - 1) // MOST_WIDTHS + 1)]
    follows = {"layout.dense_shard": "auto"} if scenario.layout.mesh == "shared" else {}
    steps = {}
    for width in sorted({*widths, own}):
        with suppress(ScenarioError):
            other = read_scenario(scenario.written, follows | {"layout.expert_shard": width})
            steps[width] = optimizer_step(Simulation(legal_job(scenario if width == own else other)))
    return steps
