"""What a search says in words: what it left out, why no layout is legal, and what would make a job fit."""

from collections.abc import Iterator
from itertools import product

from planner.files.errors import ScenarioError, either, nearest, refuse
from planner.mesh.schedules import SCHEDULES
from planner.sim.result import Result
from planner.spec.scenario import MAX_GPUS
from planner.spec.search import VARIANTS
from planner.spec.values import divisors
from planner.studies.frameworks import support
from planner.studies.search.problem import SearchProblem
from planner.studies.search.space import (
    DEFAULT_MAX_MICROBATCH_TOKENS,
    DEFAULT_MAX_TP,
    DEFAULT_MAX_VPP,
    DEFAULT_MIN_CP_TOKENS,
    Space,
)
from planner.studies.step import advice
from planner.workload.legality import legal_job

NEARBY_NODES = 32  # on each side of an illegal GPU count, in search of a legal one
MAX_DOUBLINGS = 8  # of the GPU count, in search of one that fits


def answer_notes(problem: SearchProblem, winner: Result | None) -> list[str]:
    """The notes under an answer of `search` or `size`."""
    scenario = problem.scenario
    notes: list[str] = []
    if winner:
        notes += _winner_notes(problem, winner)
    if problem.own_keys:
        names = ", ".join(key.partition(".")[2] for key in problem.own_keys)
        notes.append(f"The scenario's own {names} did not bind the search. To pin one, set it under [search].")
    if scenario.search.expert_shard and not scenario.model.experts:
        notes.append("search.expert_shard: no effect with a dense model.")
    notes.append(f"Left out: {'; '.join(_left_out(problem))}.")
    return notes


def offload_notes(problems: list[SearchProblem]) -> Iterator[str]:
    """What came of `search.offload`, given the problems that were searched."""
    allowed = problems[0].scenario.search.offload
    tried = list(dict.fromkeys(problem.scenario.training.offload for problem in problems))
    if allowed and len(tried) > 1:
        yield f"Values of training.offload that were searched: {'; '.join(','.join(one) or 'none' for one in tried)}."
    if never := [part for part in allowed if not any(part in parts for parts in tried)]:
        yield (
            f"search.offload: {either(never)} was not tried, since this job or its framework rules that out. "
            "`planner run` or `planner export` with it in training.offload says why."
        )


def _winner_notes(problem: SearchProblem, winner: Result) -> Iterator[str]:
    gpus = winner.scenario.cluster.gpus
    for axis, value in _unmet_choices(problem.space(gpus)):
        yield f"No legal layout on {gpus:,} GPUs has search.{axis} = {value}."
    keys = [unsupported.key for unsupported in support.unsupported_parts(legal_job(winner.scenario))]
    if keys and not problem.to:
        framework = problem.scenario.stack.supports.limits_of
        yield f"{framework} cannot express {either(keys)} as set here; `planner export` gives the cost."


def _unmet_choices(space: Space) -> list[tuple[str, object]]:
    """The values that the user listed for an axis, and that no layout has."""
    axes = ["tp", "etp", "ep", "pp", "cp", "vpp", "micro_batch", "sharding", "schedule", "dense_shard"]
    if space.scenario.model.experts:
        axes.append("expert_shard")
    choices: list[tuple[str, object]] = []
    for axis in axes:
        values = getattr(space.search, axis)
        if isinstance(values, tuple):
            choices += [(axis, value) for value in values]
    if not choices:
        return []
    present = _values_present(space)
    if not present:
        return []
    return [choice for choice in choices if choice not in present]


def _values_present(space: Space) -> set[tuple[str, object]]:
    """Each axis with each value that it has somewhere in the space. Shard widths are listed only if the user asks."""
    present: set[tuple[str, object]] = set()
    for branch in space.branches():
        present.update(branch.layout.items())
        if space.search.dense_shard or space.search.expert_shard:
            for dense, expert in space.shard_widths(branch):
                present.add(("dense_shard", dense))
                present.add(("expert_shard", expert))
        for shape, pipeline in product(branch.shapes, space.pipelines(branch.pp)):
            if space.pipeline_runs(branch.pp, pipeline, shape.microbatches):
                present.update(shape._asdict().items())
                present.update(pipeline._asdict().items())
    return present


def _left_out(problem: SearchProblem) -> Iterator[str]:
    """What the search did not try, in a few words each."""
    scenario = problem.scenario
    default_limits = {
        "tp": f"tp over {min(DEFAULT_MAX_TP, scenario.system.gpus_per_domain)}",
        "vpp": f"vpp over {DEFAULT_MAX_VPP}",
        "cp": f"cp that leaves a rank under {DEFAULT_MIN_CP_TOKENS:,} tokens of a sequence",
        "micro_batch": f"microbatches over {DEFAULT_MAX_MICROBATCH_TOKENS:,} tokens a rank",
        "recompute": "some lists of modules to recompute",
    }
    if scenario.model.experts:
        default_limits["etp"] = "etp over 1"
    if "zero2" in scenario.stack.supports.sharding:
        default_limits["sharding"] = "zero2"
    for axis, phrase in default_limits.items():
        if not getattr(scenario.search, axis):
            yield phrase

    if not scenario.search.offload:
        yield "more offload, which search.offload allows"
    not_varied = [key for key in VARIANTS if not getattr(scenario.search, key)]
    yield f"other values of {either([*not_varied, 'stage_layers', 'recompute_layers'])}"
    if scenario.stack.like != "custom":
        yield f"what the stack {scenario.stack.like or 'of this profile'} cannot run"
    if problem.to and problem.to != scenario.stack.like:
        yield f"what {problem.to} cannot run"
    if problem.pins:
        yield f"what {either(problem.pins)} rules out"


def no_legal_layout(problem: SearchProblem, space: Space) -> ScenarioError:
    """The error for a search whose whole space was walked and is empty, with the most specific reason that is known."""
    scenario = problem.scenario
    gpus = scenario.cluster.gpus
    reason = _reason_for_every_branch(space)
    if reason:
        return reason

    remedies = []
    legal_counts = _nearest_legal_counts(problem)
    if legal_counts:
        remedies.append(f"cluster.gpus = {either(legal_counts)}")
    if problem.pins:
        remedies.append(f"freeing {either(problem.pins)}")
    remedies.append("another batch")
    return ScenarioError(
        f"No layout of {scenario.model.name} is legal on cluster.gpus = {gpus} with training.global_batch = "
        f"{scenario.training.global_batch}: gpus = tp·cp·dp·pp, dp·micro_batch must divide the batch, "
        f"tp the {scenario.model.heads} heads and ep the {scenario.model.experts} experts. "
        f"Try {either(remedies)}."
    )


def _reason_for_every_branch(space: Space) -> ScenarioError | None:
    """The last branch's error, if all of them are illegal or the framework runs none."""
    search = space.search
    if search.schedule and not any(space.pipelines(pp) for pp in search.among("pp", divisors(space.gpus))):
        rule = "no value of search.pp and search.vpp suits it. Only 1f1b is tried with pp = 1"
        for name in search.schedule:
            if vpp := SCHEDULES[name].fixed_vpp:
                rule += f", and {name} has vpp = {vpp}"
        return refuse("search.schedule", list(search.schedule), rule, ["freeing search.pp or search.vpp"])
    any_legal = any(space.shard_widths(branch) for branch in space.branches())
    if not any_legal and space.illegal_error:
        return space.illegal_error
    for branch in space.branches():
        if any(space.framework_runs(branch, shape) for shape in branch.shapes):
            return space.layout_error
    return space.framework_error


def _nearest_legal_counts(problem: SearchProblem) -> list[int]:
    gpus = problem.scenario.cluster.gpus
    gpus_per_node = problem.scenario.system.gpus_per_node
    nodes = gpus // gpus_per_node
    node_counts = range(max(1, nodes - NEARBY_NODES), nodes + NEARBY_NODES + 1)
    gpu_counts = [count * gpus_per_node for count in node_counts]
    return nearest(gpus, filter(problem.has_layouts, gpu_counts))


def fixes(problem: SearchProblem, closest: Result) -> Iterator[str]:
    """What would make a job fit, given the layout that needs least memory. Each is simulated, but freeing the pins."""
    if closest.fits:
        spare_share = 1 - closest.memory.needed_gib / closest.memory.capacity_gib
        headroom = int(100 * spare_share) / 100
        yield f"Accept less headroom: search.headroom = {headroom:g}."

    if not closest.memory.fits_host:
        yield f"Offload less, or raise cluster.host_memory_gib: it needs {closest.memory.needs_text}."

    ways = advice.to_fit(closest, problem.limits.memory_gib, change_layout=False)
    for way in [way for index, way in enumerate(ways) if index == 0 or advice.offloads(way)]:
        if way.result.memory.judged_gib <= problem.limits.memory_gib:
            yield f"Set {way.text}: it then needs {way.result.memory.needed_gib:,.1f} GiB."

    gpus = _first_doubling_that_fits(problem)
    if gpus:
        yield f"Use more GPUs: it fits on {gpus:,}, and `planner size` finds the fewest."
    else:
        yield f"Shorten training.seq_len, or use GPUs with more memory: {2**MAX_DOUBLINGS} times as many would not do."

    if problem.pins:
        yield f"Free {either(problem.pins)}, which may rule out what fits."


def _first_doubling_that_fits(problem: SearchProblem) -> int | None:
    limits = problem.limits
    gpus = problem.scenario.cluster.gpus
    for _ in range(MAX_DOUBLINGS):
        gpus *= 2
        if gpus > MAX_GPUS:
            break
        if problem.solver(gpus, limits).find_feasible(limits):
            return gpus
    return None
