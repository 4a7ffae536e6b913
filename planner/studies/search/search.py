"""The best layouts for a fixed model, cluster, precision and global batch."""

from collections.abc import Iterator, Mapping
from typing import Any

from planner.files.errors import ScenarioError, either, nearest
from planner.mesh.job import legal_job
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import Source
from planner.spec.scenario import MAX_GPUS, Scenario
from planner.spec.values import check, whole
from planner.studies.common.progress import StatusCallback
from planner.studies.frameworks.support import is_supported
from planner.studies.search.branch_and_bound import needs, within
from planner.studies.search.problem import SearchProblem
from planner.studies.search.result import SearchResult
from planner.studies.search.screen import Limits
from planner.studies.step import advice

MAX_TOP = 100
LEANER = (0.8, 0.6, 0.45)  # of the winner's memory: where the trade of speed for memory is looked at
TRADE_SHARE = 0.07  # of the budget, for each of those
DOUBLINGS = 8


def search(
    source: Source | Scenario,
    overrides: Mapping[str, Any] | None = None,
    *,
    top: int = 5,
    budget: int | None = None,
    progress: StatusCallback | None = None,
    parallel: bool = False,
) -> SearchResult:
    """Choose `[layout]`, `micro_batch` and `recompute`, within the pins and limits of `[search]`.

    An override of one of those keys pins it. `budget` overrides `search.budget`. `progress` is given lines of text.
    `parallel` screens in worker processes, for the same answer.
    """
    top = check("top", top, whole(1, MAX_TOP))
    explorer = SearchProblem(
        source, {**(overrides or {}), **({} if budget is None else {"search.budget": budget})}, progress
    )
    scenario, limits = explorer.scenario, Limits(explorer.memory_gib)
    budget, gpus = scenario.search.budget, scenario.cluster.gpus
    hunt = explorer.hunt(gpus, limits, near=True, parallel=parallel)
    if not hunt.all.screened:
        raise _nothing_legal(explorer)
    if not hunt.fastest(limits, budget * (1 - TRADE_SHARE * len(LEANER)), top):
        hunt.any_within(limits, budget - hunt.spent)
    for share in LEANER if (best := hunt.best(limits)) else ():
        leaner = Limits(share * best[0].memory.needed_gib)
        hunt.fastest(leaner, min(budget * TRADE_SHARE, budget - hunt.spent))
    best = hunt.fastest(limits, budget - hunt.spent, top)
    closest = None if best else hunt.smallest(max(1, budget / 4))
    if not best and not closest:
        raise _nothing_legal(explorer)
    own = simulate(explorer.own) if explorer.own else None
    results = list(hunt.results.values())
    if own and not explorer.pins and is_supported(legal_job(own.scenario)):  # it may use keys that were not searched
        closest = closest and min(closest, own, key=needs)
        if best and within(own, limits) and own.step.time_s < best[0].step.time_s:
            best, results = [own, *best][:top], [*results, own]
    if closest and within(closest, limits):
        best, closest = [closest], None
    return SearchResult(
        scenario=scenario,
        limit_gib=limits.memory_gib,
        screened=hunt.all.screened,
        results=results,
        best=best,
        tradeoff=_tradeoff(results, limits),
        unexplored=len(hunt.open(limits)) + bool(best and hunt.all.dropped_s < best[0].step.time_s),
        own=own,
        closest=closest,
        fixes=list(_fixes(explorer, closest)) if closest else [],
        notes=list(explorer.notes(best[0] if best else closest)),
    )


def _tradeoff(results: list[Result], limits: Limits) -> list[Result]:
    """Each step saves at least a tenth of the memory."""
    front: list[Result] = []
    for result in sorted(results, key=lambda result: needs(result)[1::-1]):
        if result.memory.needed_gib <= (0.9 * front[-1].memory.needed_gib if front else limits.memory_gib):
            front.append(result)
    return front


def _nothing_legal(explorer: SearchProblem) -> ScenarioError:
    scenario = explorer.scenario
    gpus, node, space = scenario.cluster.gpus, scenario.system.gpus_per_node, explorer.space(scenario.cluster.gpus)
    pins = explorer.pins
    around = [count for step in range(-32, 33) if (count := (gpus // node + step) * node) > 0]
    working = nearest(gpus, filter(explorer.is_legal, around))
    remedies = [f"{words} {either(some)}" for words, some in (("cluster.gpus =", working), ("freeing", pins)) if some]
    if not any(space.shard_widths(branch) for branch in space.branches()) and space.refusal:
        return space.refusal
    if not any(space.launches(b, shape) for b in space.branches() for shape in b.shapes) and space.barred:
        return space.barred
    return ScenarioError(
        f"No layout of {scenario.model.name} is legal on cluster.gpus = {gpus} with training.global_batch = "
        f"{scenario.training.global_batch}: gpus = tp·cp·dp·pp, dp·micro_batch must divide the batch, "
        f"tp the {scenario.model.heads} heads and ep the {scenario.model.experts} experts. "
        f"Try {either([*remedies, 'another batch'])}."
    )


def _fixes(explorer: SearchProblem, closest: Result) -> Iterator[str]:
    """Each but the last is simulated."""
    limits, gpus = Limits(explorer.memory_gib), explorer.scenario.cluster.gpus
    if closest.fits:
        spare = int(100 * (1 - closest.memory.needed_gib / closest.memory.capacity_gib)) / 100
        yield f"Accept less headroom: search.headroom = {spare:g}."
    for fix in advice.to_fit(closest, limits.memory_gib, layout=False)[:1]:
        if fix.result.memory.needed_gib <= limits.memory_gib:
            yield f"Set {fix.text}: it then needs {fix.result.memory.needed_gib:,.1f} GiB."
    for count in (gpus << doublings for doublings in range(1, DOUBLINGS + 1) if gpus << doublings <= MAX_GPUS):
        if explorer.hunt(count, limits).any_within(limits, explorer.scenario.search.budget / 4):
            yield f"Use more GPUs: it fits on {count:,}, and `planner size` finds the fewest."
            break
    else:
        yield f"Shorten training.seq_len, or use GPUs with more memory: {2**DOUBLINGS} times as many would not do."
    if explorer.pins:
        yield f"Free {either(explorer.pins)}, which may rule out what fits."
