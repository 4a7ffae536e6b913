"""The asynchronous RL loop, simulated to find its steady step time and the staleness of its episodes.

The loop is scaled down: each simulated environment stands for `weight` real ones, and the fleet shrinks to match.
"""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import simpy
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr, ndtri  # the standard normal's distribution function, and its inverse

from planner.engine.rank import Process
from planner.studies.programme.rl.loop import Loop

# How far the loop is scaled down. Both minimums are met, and then whichever target is reached first.
MIN_ENVIRONMENTS = 24
TARGET_ENVIRONMENTS = 96
MIN_EPISODES_PER_BATCH = 8
TARGET_EPISODES_PER_BATCH = 24

MAX_ROUNDS = 40  # an episode with more turns takes several of them in each round
MIN_MEASURED_EPISODES = 800
WAIT_STRATA = 2048


class Pace(NamedTuple):
    """The loop's steady state. Staleness is in steps."""

    step_s: float  # from how busy the slower side is
    counted_step_s: float  # from counting the steps, which has more noise
    staleness_mean: float
    staleness_p99: float


class Fleet:
    """The rollout fleet: identical slots, first come first served.

    A turn's length is known, so it books its slot when it arrives and needs no event of its own.
    """

    def __init__(self, env: simpy.Environment, slots: int) -> None:
        self.env = env
        self.slots = slots
        self.version = 0  # of the weights
        self.free_at_s = deque([0.0] * slots)
        self.turn_starts_s: list[float] = []
        self.swap_starts_s: list[NDArray[np.float64]] = []

    def serve(self, duration_s: float) -> float:
        """Book a slot for a turn that arrives now. Returns the time at which it is done."""
        start_s = max(self.env.now, self.free_at_s.popleft())
        end_s = start_s + duration_s
        self.free_at_s.append(end_s)
        self.turn_starts_s.append(start_s)
        return end_s

    def swap_weights(self, version: int, duration_s: float) -> None:
        """Stop every slot for `duration_s`, once it has served the turns that are booked on it."""
        starts_s = np.maximum(self.free_at_s, self.env.now)
        self.swap_starts_s.append(starts_s)
        self.free_at_s = deque((starts_s + duration_s).tolist())
        self.version = version


class LoopSimulation:
    """One seeded run of the loop, with a process for each simulated environment and one for the trainer."""

    def __init__(self, loop: Loop, seed: int) -> None:
        self.loop = loop
        self.env = simpy.Environment()
        self.waits_s = _stratified_waits_s(loop, seed)

        self.environments = _simulated_environments(loop)
        self.weight = loop.environments / self.environments
        self.slots = max(1, round(loop.slots / self.weight))
        self.fleet = Fleet(self.env, min(self.slots, self.environments))

        self.rounds = min(loop.turns, MAX_ROUNDS)
        round_edges = np.arange(self.rounds + 1) * loop.turns // self.rounds
        self.turns_by_round: list[int] = np.diff(round_edges).tolist()
        # The count of slots was rounded, so the time in one is corrected to keep the fleet's throughput.
        slot_correction = self.slots * self.weight / loop.slots
        self.round_s = loop.turn_s * loop.turns / self.rounds * slot_correction

        self.queue = simpy.Container(self.env, capacity=loop.queue_batches * loop.batch + self.weight)
        self.queued_versions: deque[int] = deque()  # of the weights that each queued episode began with
        self.step_ends_s: list[float] = []
        self.staleness_by_step: list[list[int]] = []

    def run(self) -> Pace:
        loop = self.loop
        # The warm-up replaces all that is in flight and queued, twice.
        warm_up_steps = math.ceil(2 * (loop.environments / loop.batch + loop.queue_batches))
        measured_episodes = max(MIN_MEASURED_EPISODES, 3 * self.environments)
        measured_steps = max(4, math.ceil(measured_episodes * self.weight / loop.batch))

        for index in range(self.environments):
            self.env.process(self._environment(index))
        trainer = self.env.process(self._trainer(warm_up_steps + measured_steps + 1))
        self.env.run(trainer)

        start_s = self.step_ends_s[warm_up_steps]
        end_s = self.step_ends_s[-1]
        counted_step_s = (end_s - start_s) / measured_steps
        step_s = counted_step_s
        if loop.rollouts_s > loop.trainer_s:
            step_s = loop.rollouts_s * (end_s - start_s) / self._fleet_busy_s(start_s, end_s)
        staleness = list(chain.from_iterable(self.staleness_by_step[warm_up_steps:]))
        return Pace(
            # A short window sees too few of the longest waits end, so Little's law is a floor.
            step_s=max(step_s, loop.environments_s),
            counted_step_s=counted_step_s,
            staleness_mean=float(np.mean(staleness)),
            staleness_p99=float(np.quantile(staleness, 0.99)),
        )

    def _environment(self, index: int) -> Process:
        """Run one episode after another. The environments start spread evenly over an episode, as in steady state."""
        first_round, remainder = divmod(index * self.rounds, self.environments)
        share_of_round = 1 - remainder / self.environments
        yield self.env.timeout(share_of_round * self.loop.episode_s / self.rounds)
        while True:
            version = self.fleet.version
            for turns in self.turns_by_round[first_round:]:
                wait_s = sum(islice(self.waits_s, turns))
                served_at_s = self.fleet.serve(self.round_s)
                yield self.env.timeout(served_at_s + wait_s - self.env.now)
            first_round = 0
            self.queued_versions.append(version)
            yield self.queue.put(self.weight)

    def _trainer(self, steps: int) -> Process:
        episodes_taken = 0  # simulated ones, of which a batch need not hold a whole number
        last_sync = self.env.event().succeed()
        for step in range(steps):
            yield self.queue.get(self.loop.batch)
            episodes_due = math.floor((step + 1) * self.loop.batch / self.weight + 1e-9)
            staleness = [step - self.queued_versions.popleft() for _ in range(episodes_due - episodes_taken)]
            self.staleness_by_step.append(staleness)
            episodes_taken = episodes_due

            yield self.env.timeout(self.loop.train_s)
            yield last_sync
            last_sync = self.env.process(self._sync_weights(version=step + 1))
            self.step_ends_s.append(self.env.now)

    def _sync_weights(self, version: int) -> Process:
        yield self.env.timeout(self.loop.sync_s)
        self.fleet.swap_weights(version, self.loop.swap_s)

    def _fleet_busy_s(self, start_s: float, end_s: float) -> float:
        """The time that the mean slot spent serving or swapping weights, between two moments."""
        serving_s = _overlap_s(self.fleet.turn_starts_s, self.round_s, start_s, end_s)
        swapping_s = _overlap_s(self.fleet.swap_starts_s, self.loop.swap_s, start_s, end_s)
        return serving_s / self.slots + swapping_s / self.fleet.slots


def steady_pace(loop: Loop, seed: int) -> Pace:
    """The loop's step time and staleness, measured after a warm-up."""
    return LoopSimulation(loop, seed).run()


def _simulated_environments(loop: Loop) -> int:
    for_min_batch = MIN_EPISODES_PER_BATCH * loop.environments // loop.batch
    for_target_batch = TARGET_EPISODES_PER_BATCH * loop.environments // loop.batch
    target = min(TARGET_ENVIRONMENTS, for_target_batch)
    return min(loop.environments, max(MIN_ENVIRONMENTS, for_min_batch, target))


def _stratified_waits_s(loop: Loop, seed: int) -> Iterator[float]:
    """Endless log-normal waits, by stratified sampling: the means of equally likely strata, shuffled again and again.

    Their mean is exact, so a long tail weighs what it should even in a short run.
    """
    rng = np.random.default_rng(seed)
    edges = ndtri(np.linspace(0, 1, WAIT_STRATA + 1))
    shares_of_mean = np.diff(ndtr(edges - loop.wait_sigma))
    strata_s = loop.wait_mean_s * WAIT_STRATA * shares_of_mean
    while True:
        yield from rng.permutation(strata_s).tolist()


def _overlap_s(starts_s: ArrayLike, duration_s: float, window_start_s: float, window_end_s: float) -> float:
    """The total time that spans of one duration spend inside a window."""
    clipped_starts_s = np.clip(starts_s, window_start_s, window_end_s)
    clipped_ends_s = np.clip(np.add(starts_s, duration_s), window_start_s, window_end_s)
    return float((clipped_ends_s - clipped_starts_s).sum())
