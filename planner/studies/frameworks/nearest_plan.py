"""What a framework cannot express of a plan, and the nearest plan that it can."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree, flattened
from planner.mesh.job import Job, legal_job
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import read_scenario
from planner.spec.scenario import Scenario
from planner.studies.common.repair import legal_ways
from planner.studies.frameworks import unsupported as shared
from planner.studies.frameworks.launch import NUMERICS, Launch
from planner.studies.frameworks.limits import RULES, gaps

MOST_VISITED = 400
MOST_SIMULATED = 12
# These change what the model learns, not only how fast, so the nearest plan keeps them if it can. Weightiest first.
FULL_RECOMPUTE = {"training.recompute": "full", "training.recompute_layers": "auto"}
LIGHTER: tuple[Tree, ...] = ({"training.micro_batch": 1}, FULL_RECOMPUTE, FULL_RECOMPUTE | {"training.micro_batch": 1})


def launch(scenario: Scenario, to: str) -> Launch:
    """Of the plans that close every gap: one that fits, then one that keeps the numerics, then the fastest."""
    job = legal_job(scenario)
    missing, original = gaps(job, to), simulate(job.scenario)
    # Plain PyTorch is any FSDP2 stack; the other targets have a profile of their own.
    stack = "custom" if to == "pytorch" else to
    moved = scenario.stack.like == "megatron" if to == "pytorch" else scenario.stack.like != to
    if not moved and not any(gap.ways_out for gap in missing):
        return Launch(tuple(missing), job, {}, original, original)

    def distance(result: Result) -> tuple[object, ...]:
        other = legal_job(result.scenario)
        changed = [shared.value_of(job, key) != shared.value_of(other, key) for key in NUMERICS]
        return original.fits and not result.fits, *changed, result.step.time_s

    results = _simulated([_changed(job, {"stack.name": stack}) if moved else job], to)
    if not results:
        first = next(gap for gap in missing if gap.ways_out)
        rule = f"{to} cannot express it ({first.reason}), and no nearby plan is legal"
        raise refuse(first.key, first.value, rule, ["another layout, or --to pytorch"])
    best = min(results, key=distance)
    if original.fits and not best.fits:
        lighter = _simulated(_changes(legal_job(best.scenario), LIGHTER), to)
        best = min([best, *(result for result in lighter if result.fits)], key=distance)
    found, kernel = legal_job(best.scenario), scenario.stack.attention
    kept = (
        None
        if best.scenario.stack.attention == kernel
        else simulate(_changed(found, {"stack.attention": kernel}).scenario)
    )
    return Launch(tuple(missing), found, _settings(job.scenario, best.scenario), original, best, kept)


def _changed(job: Job, overrides: Tree) -> Job:
    """Every default is written out first, so that only the overrides move."""
    return legal_job(read_scenario(job.scenario.to_dict(), overrides))


def _changes(job: Job, ways: tuple[Tree, ...]) -> list[Job]:
    return [other for _, other in legal_ways(read_scenario(job.scenario.to_dict()), ways)]


def _simulated(starts: list[Job], to: str) -> list[Result]:
    return [simulate(job.scenario) for job in islice(_expressible(starts, to), MOST_SIMULATED)]


def _expressible(starts: list[Job], to: str) -> Iterator[Job]:
    """Close the first gap in each of its ways, and so on until none is left. Fewest changes come first."""
    waiting, seen = deque(starts), list[Tree]()
    while waiting and len(seen) < MOST_VISITED:
        job = waiting.popleft()
        if (tree := _keys(job.scenario)) in seen:
            continue
        seen.append(tree)
        if first := next((gap for gap in RULES[to](job) if gap.ways_out), None):
            waiting.extend(_changes(job, first.ways_out))
        else:
            yield job


def _keys(scenario: Scenario) -> Tree:
    tree = scenario.to_dict()
    return flattened({section: tree[section] for section in ("training", "layout", "optimizer", "stack")})


def _settings(original: Scenario, nearest: Scenario) -> Tree:
    """The overrides that turn one into the other, with those that hold a key whose default would move."""
    wanted = _keys(nearest)

    def differences(scenario: Scenario) -> Tree:
        has = _keys(scenario)
        return {key: wanted.get(key, "auto") for key in has | wanted if has.get(key) != wanted.get(key)}

    settings = differences(original)
    try:
        return settings | differences(legal_job(read_scenario(original.written, settings)).scenario)
    except ScenarioError:
        return settings | {key: value for key, value in wanted.items() if not key.startswith("stack.")}
