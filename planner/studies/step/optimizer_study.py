"""The optimizer step alone: its timeline, and its time at each expert shard width."""

from planner.engine.record import Span
from planner.files.errors import ScenarioError
from planner.mesh.mesh import EXPERT
from planner.mesh.shards import ceil_div
from planner.sim.simulate import simulate
from planner.sim.step import Options, Simulation
from planner.spec.loading.scenario import read_scenario
from planner.spec.scenario import Scenario
from planner.spec.values import divisors
from planner.studies.step.details_result import AtWidth, OptimizerStudy
from planner.workload.legality import legal_job

MAX_WIDTHS = 10


def study_optimizer(scenario: Scenario) -> OptimizerStudy:
    return OptimizerStudy(_slowest_rank_spans(scenario), _steps_by_expert_shard(scenario))


def _slowest_rank_spans(scenario: Scenario) -> list[Span]:
    simulation = Simulation(legal_job(scenario), Options(record=True))
    rank, _ = simulation.slowest_update
    if rank.record is None:
        return []
    return rank.record.spans


def _steps_by_expert_shard(scenario: Scenario) -> dict[int, AtWidth]:
    """The optimizer step at each legal width on the same GPUs, whether or not that width fits in memory."""
    if not scenario.model.experts:
        return {}
    own_width = scenario.layout.expert_shard or 1
    steps = {}
    for width in sorted({own_width, *_candidate_widths(scenario)}):
        try:
            variant = _with_expert_shard(scenario, width)
            if width == own_width:
                variant = scenario
            result = simulate(variant)
            steps[width] = AtWidth(result.optimizer, result.memory.needed_gib, result.fits)
        except ScenarioError:
            continue  # this width is illegal
    return steps


def _candidate_widths(scenario: Scenario) -> list[int]:
    """The widths that divide the GPUs available to an expert shard, widest first, thinned to `MAX_WIDTHS`."""
    pool = legal_job(scenario).mesh.pool(EXPERT)
    widths = divisors(pool.size)
    stride = ceil_div(len(widths), MAX_WIDTHS)
    return widths[::-stride]


def _with_expert_shard(scenario: Scenario, width: int) -> Scenario:
    """On a shared mesh, the dense shard width follows the expert shard width."""
    changes: dict[str, object] = {}
    if scenario.layout.mesh == "shared":
        changes["layout.dense_shard"] = "auto"
    changes["layout.expert_shard"] = width
    return read_scenario(scenario.written, changes)
