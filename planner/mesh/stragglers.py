"""Which ranks have to be simulated to find what a few slow ones cost.

A pipeline here is one rank of each stage, numbered by its rank in the first. All pipelines run the same program, and
every collective waits for its last member. So a pipeline that is nowhere quicker than any other never waits for
another, and alone gives the step's time. Where there is none, each faulty pipeline is simulated, along with the healthy
ones that pass delays between them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

from planner.mesh.groups import Group
from planner.mesh.job import Job

SPEED_KEYS = ("slow_gpus", "slow_nics", "slow_nvlinks")
MAX_SIMULATED_RANKS = 256

Faults = dict[tuple[str, int], float]
"""A pipeline's speeds that are below 1, by the key of `[simulation]` and the stage."""

HOT: Faults = {("hot_expert", 0): 0.0}  # it counts as a fault of the first rank of each EP group, in every stage


def simulated_pipelines(job: Job) -> Sequence[int]:
    """The pipelines that stand for all. Their ranks may be more than `MAX_SIMULATED_RANKS`, which is not legal."""
    settings, mesh = job.scenario.simulation, job.mesh
    every = range(mesh.gpus // mesh.size("pp"))
    if settings.unfolded:
        return every
    faults = _faults_by_pipeline(job)
    if not faults:
        return [0]
    worst = _worst_of(faults)
    for pipeline, own in faults.items():
        if own == worst:
            return [pipeline]
    if len(faults) > MAX_SIMULATED_RANKS:
        return sorted(faults)

    groups = list({group for axis, group in mesh.groups.items() if axis not in ("dp", "pp", "world")})
    pipelines = set(faults)
    for one, other in combinations(faults, 2):
        if _worst_of({one: faults[one], other: faults[other]}) not in (faults[one], faults[other]):
            pipelines.update(_between(one, other, groups))
        if len(pipelines) > MAX_SIMULATED_RANKS:
            break
    if settings.hot_expert:
        pipelines |= set(map(mesh.groups["ep"].first, pipelines))
    return sorted(pipelines)


def _faults_by_pipeline(job: Job) -> dict[int, Faults]:
    settings, mesh = job.scenario.simulation, job.mesh
    faults: dict[int, Faults] = defaultdict(dict)
    for key in SPEED_KEYS:
        for rank, speed in getattr(settings, key).items():
            if speed < 1:
                stage, pipeline = divmod(rank, mesh.gpus // mesh.size("pp"))
                faults[pipeline][key, stage] = speed
    if settings.hot_expert:
        for pipeline in list(faults):
            faults[mesh.groups["ep"].first(pipeline)] |= HOT
    return dict(faults)


def _worst_of(faults: dict[int, Faults]) -> Faults:
    worst: Faults = {}
    for own in faults.values():
        for where, speed in own.items():
            worst[where] = min(speed, worst.get(where, 1.0))
    return worst


def _between(one: int, other: int, groups: list[Group]) -> Iterator[int]:
    """The pipelines by which a delay gets from one to the other, through up to three collectives."""

    def towards(start: int, end: int) -> set[int]:
        """In each of the groups of `start`, the member that has the place that `end` has in its own."""
        return {group.first(start) + end - group.first(end) for group in groups}

    for near in towards(one, other):
        for far in towards(other, one):
            if any(group.first(near) == group.first(far) for group in groups):
                yield from (near, far)
