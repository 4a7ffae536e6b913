"""The plan nearest to the user's that a framework can express, and what the difference costs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree, flattened
from planner.mesh.job import Job
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.defaults import pinned
from planner.spec.loading.scenario import read_scenario
from planner.spec.scenario import Scenario
from planner.studies.common.repair import legal_overrides
from planner.studies.frameworks.framework import Framework
from planner.studies.frameworks.keys import value_of
from planner.studies.frameworks.launch import NUMERICS_KEYS, Launch
from planner.studies.frameworks.limits import framework_named
from planner.studies.frameworks.unsupported import Unsupported
from planner.workload.graph_capacity import graphs_experts
from planner.workload.legality import legal_job

MAX_VISITED = 400
MAX_SIMULATED = 12
PLAN_SECTIONS = ("training", "layout", "optimizer", "stack")
KEPT_IF_POSSIBLE = (*NUMERICS_KEYS, "optimizer.master_dtype")
MODEL_LABELS = {"name", "description", "source"}

SMALLEST_MICRO_BATCH: Tree = {"training.micro_batch": 1}
FULL_RECOMPUTE: Tree = {"training.recompute": "full", "training.recompute_layers": "auto"}
PAGED_STASH: Tree = {"stack.paged_stash": True}
NO_GRAPHS: Tree = {"stack.cuda_graphs": "none", "stack.paged_stash": False}
MEMORY_SAVERS = (SMALLEST_MICRO_BATCH, FULL_RECOMPUTE, FULL_RECOMPUTE | SMALLEST_MICRO_BATCH)
GRAPH_MEMORY_SAVERS = (PAGED_STASH, NO_GRAPHS)


def plan_launch(scenario: Scenario, to: str) -> Launch:
    """What the framework named `to` will run for a scenario.

    Raises a `ScenarioError` if no nearby plan is legal, or if the file could only build another kind of model.
    """
    job = legal_job(scenario)
    framework = framework_named(to)
    parts = tuple(framework.unsupported_parts(job))
    _require_writable_model(job, framework, to)
    original = simulate(job.scenario)
    avoidable = _first_avoidable(job, framework)

    if not framework.is_described_by(scenario.stack):
        start = _on_stack(job, framework.stack_name)
    elif avoidable:
        start = job
    else:
        return Launch(to=to, unsupported=parts, job=job, settings={}, original=original, nearest=original)

    candidates = _simulate_expressible([start], framework)
    if not candidates:
        raise _no_nearby_plan(to, avoidable or _first_avoidable(start, framework))
    nearest = _best(candidates, original, framework)
    nearest_job = legal_job(nearest.scenario)
    settings = _settings_between(job.scenario, nearest.scenario)
    return Launch(
        to=to,
        unsupported=parts,
        job=nearest_job,
        settings=settings,
        original=original,
        nearest=_as_users_file(nearest, scenario, settings),
        same_attention=_with_attention_kernel(nearest_job, scenario.stack.attention),
    )


def _require_writable_model(job: Job, framework: Framework, to: str) -> None:
    if framework.takes_users_model:
        return
    for part in framework.model_limits(job.scenario):
        if not part.ways_out:
            raise refuse(part.key, part.value, f"nothing is written for {to}, since {part.reason}", ["--to pytorch"])


def _on_stack(job: Job, name: str) -> Job:
    """The job with its switches on another profile. One whose kernels are all fused has nothing to compile."""
    moved = _changed(job, {"stack.name": name})
    return _changed(moved, {"stack.compile": False}) if moved.scenario.stack.habits.fused_kernels else moved


def _first_avoidable(job: Job, framework: Framework) -> Unsupported | None:
    """The first unsupported part that has a way out."""
    for part in framework.unsupported_parts(job):
        if part.ways_out:
            return part
    return None


def _no_nearby_plan(to: str, part: Unsupported | None) -> ScenarioError:
    assert part, "a job with nothing to avoid is its own nearest plan"
    rule = f"{to} cannot express it ({part.reason}), and no nearby plan is legal"
    return refuse(part.key, part.value, rule, ["another layout, or --to pytorch"])


def _best(candidates: list[Result], original: Result, framework: Framework) -> Result:
    """The nearest candidate. If it has stopped fitting in memory, versions of it that save memory are tried too."""
    distance = partial(_distance, legal_job(original.scenario), original.fits)
    best = min(candidates, key=distance)
    if best.fits or not original.fits:
        return best
    savers = MEMORY_SAVERS + GRAPH_MEMORY_SAVERS if graphs_experts(best.scenario) else MEMORY_SAVERS
    lighter_jobs = _legal_changes(legal_job(best.scenario), savers)
    fitting = [result for result in _simulate_expressible(lighter_jobs, framework) if result.fits]
    return min([best, *fitting], key=distance)


def _distance(original: Job, must_fit: bool, candidate: Result) -> tuple[bool, list[bool], float]:
    """A sort key: first a plan that fits, then one that keeps the numerics, then the fastest."""
    job = legal_job(candidate.scenario)
    stops_fitting = must_fit and not candidate.fits
    changes_numerics = [value_of(original, key) != value_of(job, key) for key in KEPT_IF_POSSIBLE]
    return stops_fitting, changes_numerics, candidate.step.time_s


def _with_attention_kernel(job: Job, kernel: str) -> Result | None:
    """The job's result with another attention kernel, or None if it has that one already."""
    if job.scenario.stack.attention == kernel:
        return None
    return simulate(_changed(job, {"stack.attention": kernel}).scenario)


def _simulate_expressible(starts: list[Job], framework: Framework) -> list[Result]:
    jobs = islice(_expressible(starts, framework), MAX_SIMULATED)
    return [simulate(job.scenario) for job in jobs]


def _expressible(starts: list[Job], framework: Framework) -> Iterator[Job]:
    """Jobs near `starts` that the framework can express, those with the fewest changes first.

    This is a breadth-first search: each way out of a job's first unsupported part gives another job to look at.
    """
    queue = deque(starts)
    visited: list[Tree] = []
    while queue and len(visited) < MAX_VISITED:
        job = queue.popleft()
        values = _plan_values(job.scenario)
        if values in visited:
            continue
        visited.append(values)
        part = _first_avoidable(job, framework)
        if part:
            queue.extend(_legal_changes(job, part.ways_out))
        else:
            yield job


def _changed(job: Job, overrides: Tree) -> Job:
    """The job with overrides. Every default is written out first, so that only the overridden keys move."""
    return legal_job(read_scenario(pinned(job.scenario.to_dict()), overrides))


def _legal_changes(job: Job, ways: tuple[Tree, ...]) -> list[Job]:
    """As `_changed`, for each set of overrides that leaves the job legal."""
    written_out = read_scenario(pinned(job.scenario.to_dict()))
    return [changed for _, changed in legal_overrides(written_out, ways)]


def _plan_values(scenario: Scenario) -> Tree:
    """The values that a nearby plan may change, by dotted key."""
    tree = scenario.to_dict()
    sections = {section: tree[section] for section in PLAN_SECTIONS}
    return flattened({"model": scenario.model.model_dump(exclude=MODEL_LABELS)} | sections)


def _settings_between(original: Scenario, nearest: Scenario) -> Tree:
    """The `--set` overrides that turn the user's scenario file into the nearest plan.

    Besides the keys that differ, they pin each key whose default would move because of those.
    """
    wanted = _plan_values(nearest)
    settings = _differences(original, wanted)
    try:
        reached = legal_job(read_scenario(original.written, settings))
    except ScenarioError:
        return settings | {key: value for key, value in wanted.items() if not key.startswith(("model.", "stack."))}
    return settings | _differences(reached.scenario, wanted)


def _as_users_file(nearest: Result, original: Scenario, settings: Tree) -> Result:
    """The result, whose scenario has only the user's keys and the settings as its own, and the rest as defaults."""
    written = read_scenario(original.written, settings).written
    return replace(nearest, scenario=replace(nearest.scenario, written=written))


def _differences(scenario: Scenario, wanted: Tree) -> Tree:
    """The wanted value of each key that has another one in the scenario."""
    values = _plan_values(scenario)
    differences: Tree = {}
    for key in values | wanted:
        if values.get(key) != wanted.get(key):
            differences[key] = wanted.get(key, "auto")
    return differences
