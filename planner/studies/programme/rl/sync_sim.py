"""A synchronous RL step: the batch is dealt out to the instances, and the trainer waits for the last episode."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.studies.programme.rl.engine import Engine, Rollout
from planner.studies.programme.rl.loop import Loop, Pace
from planner.studies.programme.rl.workload import Workload

BATCHES = 8  # whose times are averaged
MAX_TURNS = 768  # that are simulated in one instance. Beyond that, an episode stands for several


class Drained(NamedTuple):
    """An instance that has run its part of a batch."""

    end_s: float
    episode_s: float
    decode_batch: float


def synchronous_pace(loop: Loop, workload: Workload) -> Pace:
    slowest = [_slowest_instance(loop, workload, rows) for rows in workload.typical_batches(loop.batch, BATCHES)]
    generation_s, episode_s, decode_batch = (fmean(column) for column in zip(*slowest, strict=True))
    return Pace(generation_s + loop.train_s + loop.sync_s + loop.swap_s, generation_s, episode_s, decode_batch)


def _slowest_instance(loop: Loop, workload: Workload, rows: NDArray[np.int64]) -> Drained:
    """Only the instances that may be last are simulated: those with the longest episode, the most work, or both."""
    instances = min(loop.instances, len(rows))
    weight = 1.0
    if len(rows) < loop.batch:  # only a part of a huge batch was drawn
        weight = max(1.0, loop.batch / loop.instances / (len(rows) / instances))
    owners = np.arange(len(rows)) % instances
    work_s = weight * np.bincount(owners, workload.share_s[rows])
    longest_s = np.zeros(instances)
    np.maximum.at(longest_s, owners, workload.alone_s[rows])

    suspects = {int(work_s.argmax()), int((work_s + longest_s).argmax()), int(np.lexsort((work_s, longest_s))[-1])}
    environments = loop.environments / min(loop.instances, loop.batch)
    if loop.environments >= loop.batch:
        environments = np.inf
    return max(_drain(workload, _rollouts(workload, rows[each::instances], weight), environments) for each in suspects)


def _rollouts(workload: Workload, rows: NDArray[np.int64], weight: float) -> list[Rollout]:
    """An instance's episodes. If they are many, the longest stand for themselves, and each other for its like."""
    population = workload.population
    most = MAX_TURNS // population.output.shape[1]
    if len(rows) <= most:
        return [Rollout(population.turns(row), weight) for row in rows]
    by_length = np.argsort(-workload.alone_s[rows], kind="stable")
    singles = most // 4
    strata = [*np.array_split(by_length[:singles], singles), *np.array_split(by_length[singles:], most - singles)]
    picked = sorted((stratum[len(stratum) // 2], len(stratum)) for stratum in strata)
    return [Rollout(population.turns(rows[position]), weight * size) for position, size in picked]


def _drain(workload: Workload, rollouts: list[Rollout], environments: float) -> Drained:
    """Run the episodes on one instance, each as soon as it has one of the instance's `environments`."""
    engine = Engine(workload.costs)
    pending = deque(rollouts)
    in_flight = in_flight_s = 0.0
    for _ in rollouts:
        while pending and in_flight < environments:
            in_flight += pending[0].weight
            engine.submit(pending.popleft())
        start_s = engine.now_s
        finished = engine.run()
        assert finished
        in_flight_s += in_flight * (engine.now_s - start_s)
        in_flight -= finished.weight
    episodes = sum(rollout.weight for rollout in rollouts)
    return Drained(engine.now_s, in_flight_s / episodes, engine.batch_tokens / engine.tokens)
