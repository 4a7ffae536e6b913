"""Independent meshes against one shared mesh around a scenario, each at its best shard widths that fit."""

import math
from collections.abc import Iterable
from itertools import product

from planner.files.errors import ScenarioError
from planner.mesh.mesh import DENSE, EXPERT, widths
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.studies.step.difference import difference
from planner.studies.step.mesh_study_result import BestWidths, GridPoint, MeshCell, MeshGrid
from planner.workload.legality import legal_job

MICRO_BATCHES = (1, 2, 4)
CLUSTER_SCALES = (0.5, 1, 4)


def why_not_applicable(scenario: Scenario) -> str:
    """Why there is nothing to compare, or nothing if there is."""
    layout = scenario.layout
    if not scenario.model.experts:
        return "This model is dense, so it has only one mesh."
    if layout.sharding != "fsdp":
        return f"Shard widths are compared under FSDP, and this layout has sharding = {layout.sharding}."
    if any(value for _, value in scenario.simulation):
        return "The [simulation] table is for the ranks of one cluster. Remove it to compare others."
    return ""


def empty_grid(own: Result) -> MeshGrid:
    """The points to simulate. Memory keeps the search's headroom, unless the scenario itself fits with less."""
    limit_gib = own.memory.capacity_gib * (1 - own.scenario.search.headroom)
    if own.fits:
        limit_gib = max(limit_gib, own.memory.needed_gib)
    return MeshGrid(_points(own), cells=[], limit_gib=limit_gib)


def with_next_cell(scenario: Scenario, grid: MeshGrid) -> MeshGrid:
    """The grid with one more point simulated, so that a caller can show it as it fills."""
    cell = mesh_cell(scenario, grid.points[len(grid.cells)], grid.limit_gib)
    return MeshGrid(grid.points, [*grid.cells, cell], grid.limit_gib)


def _points(own: Result) -> list[GridPoint]:
    """Each data-parallel rank keeps its sequences, rounded up to whole microbatches. The scenario's point is first."""
    training = own.scenario.training
    own_point = GridPoint(own.scenario.cluster.gpus, training.micro_batch, training.global_batch)
    sequences_per_rank = training.global_batch // own.mesh.dp
    points = [own_point]
    for scale, micro_batch in product(CLUSTER_SCALES, sorted({*MICRO_BATCHES, training.micro_batch})):
        gpus = own_point.gpus * scale
        if gpus % own.mesh.min_gpus:
            continue
        microbatches = math.ceil(sequences_per_rank / micro_batch)
        points.append(GridPoint(int(gpus), micro_batch, int(own.mesh.dp * scale) * microbatches * micro_batch))
    return list(dict.fromkeys(points))


def mesh_cell(scenario: Scenario, point: GridPoint, limit_gib: float) -> MeshCell:
    shared, _ = _best_widths(scenario, point, "shared", limit_gib)
    independent, one_count = _best_widths(scenario, point, "independent", limit_gib)
    gap = None
    if independent.result and shared.result:
        gap = difference(*sorted([independent.result, shared.result], key=_step_s))
    width_speedup = None
    if independent.result and one_count:
        width_speedup = _step_s(one_count) / _step_s(independent.result)
    return MeshCell(point, independent, shared, gap, width_speedup)


def _best_widths(scenario: Scenario, point: GridPoint, mesh: str, limit_gib: float) -> tuple[BestWidths, Result | None]:
    """The best widths, and the best of those with one replica count, which is all that a shared mesh has.

    Trying every pair would take too long. From the best with one count, the dense width is varied and then the expert.
    """
    changes = {
        "cluster.gpus": point.gpus,
        "training.micro_batch": point.micro_batch,
        "training.global_batch": point.global_batch,
        "layout.mesh": mesh,
        "layout.dense_shard": "auto",
        "layout.expert_shard": "auto",
    }
    try:
        at_point = changed(scenario, changes)
        ranks = legal_job(at_point).mesh
    except ScenarioError as error:
        return BestWidths(None, str(error)), None
    dense_pool, expert_pool = ranks.pool(DENSE), ranks.pool(EXPERT)
    pairs = list(product(widths(dense_pool), widths(expert_pool)))

    trials = _Trials(at_point, limit_gib)
    trials.narrow((dense, expert) for dense, expert in pairs if dense * expert_pool.size == expert * dense_pool.size)
    one_count = trials.fastest_that_fits()
    if one_count and mesh == "independent" and scenario.stack.supports.two_replica_counts:
        trials.narrow((dense, expert) for dense, expert in pairs if expert == one_count.mesh.expert_shard)
        best_dense = (trials.fastest_that_fits() or one_count).mesh.dense_shard
        trials.narrow((dense, expert) for dense, expert in pairs if dense == best_dense)
    return trials.best(), one_count


def _step_s(result: Result) -> float:
    return result.step.time_s


class _Trials:
    """The pairs of dense and expert shard widths that have been simulated for one scenario."""

    def __init__(self, scenario: Scenario, limit_gib: float) -> None:
        self.scenario = scenario
        self.limit_gib = limit_gib
        self.results: dict[tuple[int, int], Result] = {}
        self.error = "No shard widths are legal."

    def narrow(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Simulate the pairs from the widest down, until one needs too much memory."""
        for pair in sorted(pairs, reverse=True):
            if pair not in self.results:
                shards = {"layout.dense_shard": pair[0], "layout.expert_shard": pair[1]}
                try:
                    self.results[pair] = simulate(changed(self.scenario, shards))
                except ScenarioError as error:
                    self.error = str(error)
                    continue
            if not self._fits(self.results[pair]):
                return

    def _fits(self, result: Result) -> bool:
        return result.memory.judged_gib <= self.limit_gib

    def fastest_that_fits(self) -> Result | None:
        return min(filter(self._fits, self.results.values()), key=_step_s, default=None)

    def best(self) -> BestWidths:
        if not self.results:
            return BestWidths(None, self.error)
        best = self.fastest_that_fits()
        if best is None:
            least_gib = min(result.memory.needed_gib for result in self.results.values())
            return BestWidths(None, f"It needs {least_gib:,.1f} GiB a GPU at the widest shards.")
        fastest = min(self.results.values(), key=_step_s)
        return BestWidths(best, too_large=None if self._fits(fastest) else fastest)
