"""The asynchronous RL loop: episodes take turns on a fleet and in their environments, and a trainer learns from them.

A few simulated episodes stand for all, each with the weight of many.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import simpy
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr, ndtri

from planner.engine.rank import Process

LANES = 24, 96  # simulated episodes in flight: at least, and enough
IN_A_BATCH = 8, 24  # simulated episodes in a batch: likewise
MOST_ROUNDS = 40  # a longer episode takes its turns several at a time
MEASURED = 800  # simulated episodes, at least
PACK = 2048
Z_99 = 2.3263


@dataclass(frozen=True)
class Loop:
    batch: int  # episodes in a step
    environments: int  # episodes in flight
    queue_batches: int
    turns: int
    slots: int  # turns that the fleet serves at once
    turn_s: float  # in a slot
    wait_median_s: float  # in the environment, after each turn
    wait_p99_s: float
    train_s: float
    sync_s: float  # to send one step's weights
    swap_s: float  # for which the fleet stops to take them in

    @property
    def sigma(self) -> float:
        """Waits are log-normal."""
        return math.log(self.wait_p99_s / self.wait_median_s) / Z_99 if self.wait_median_s else 0.0

    @property
    def wait_s(self) -> float:
        return self.wait_median_s * math.exp(self.sigma**2 / 2)

    @property
    def episode_s(self) -> float:
        """The mean, if it never queues."""
        return self.turns * (self.turn_s + self.wait_s)

    @property
    def environments_s(self) -> float:
        """The step that the episodes in flight can keep up, by Little's law."""
        return self.batch * self.episode_s / self.environments

    @property
    def trainer_s(self) -> float:
        """The trainer's side of a step. It sends one version at a time."""
        return max(self.train_s, self.sync_s)

    @property
    def rollouts_s(self) -> float:
        """The fleet's side of a step."""
        return self.batch * self.turns * self.turn_s / self.slots + self.swap_s


class Pace(NamedTuple):
    """`step_s` is read off the slower side's idle time; `counted_step_s`, from counting steps, has more noise."""

    step_s: float
    counted_step_s: float
    staleness_mean: float
    staleness_p99: float


class Fleet:
    """Like slots, first come first served. A turn's length is known, so it books its slot when it arrives."""

    def __init__(self, env: simpy.Environment, slots: int) -> None:
        self.env, self.free_at, self.version = env, deque([0.0] * slots), 0
        self.turn_starts: list[float] = []
        self.swap_starts: list[NDArray[np.float64]] = []

    def serve(self, seconds: float) -> float:
        """When a turn that arrives now is done."""
        start = max(self.env.now, self.free_at.popleft())
        self.free_at.append(start + seconds)
        self.turn_starts.append(start)
        return start + seconds

    def swap(self, version: int, seconds: float) -> None:
        starts = np.maximum(self.free_at, self.env.now)
        self.swap_starts.append(starts)
        self.free_at, self.version = deque((starts + seconds).tolist()), version


def _within_s(starts: ArrayLike, seconds: float, window: tuple[float, float]) -> float:
    """How much of some like spans lies in a window."""
    return float((np.clip(np.add(starts, seconds), *window) - np.clip(starts, *window)).sum())


class LoopSimulation:
    def __init__(self, loop: Loop, seed: int) -> None:
        self.loop, self.env, self.rng = loop, simpy.Environment(), np.random.default_rng(seed)
        least, enough = (episodes * loop.environments // loop.batch for episodes in IN_A_BATCH)
        self.lanes = min(loop.environments, max(LANES[0], least, min(LANES[1], enough)))
        self.weight = loop.environments / self.lanes
        self.slots = max(1, round(loop.slots / self.weight))
        self.fleet = Fleet(self.env, min(self.slots, self.lanes))
        self.rounds = min(loop.turns, MOST_ROUNDS)
        rounding = self.slots * self.weight / loop.slots  # so that the fleet's rate stays what it was
        self.round_s = loop.turn_s * loop.turns / self.rounds * rounding
        self.draws_s, self.round_turns = (
            self._draws_s(),
            np.diff(np.arange(self.rounds + 1) * loop.turns // self.rounds).tolist(),
        )
        self.queue = simpy.Container(self.env, capacity=loop.queue_batches * loop.batch + self.weight)
        self.born: deque[int] = deque()  # the version that each queued episode began with
        self.ends: list[float] = []
        self.staleness: list[list[int]] = []

    def _draws_s(self) -> Iterator[float]:
        """Waits are dealt from a shuffled pack whose mean is exact, so that a long tail weighs what it should."""
        edges = ndtri(np.linspace(0, 1, PACK + 1))
        pack = self.loop.wait_s * PACK * np.diff(ndtr(edges - self.loop.sigma))
        while True:
            yield from self.rng.permutation(pack).tolist()

    def _environment(self, lane: int) -> Process:
        """The lanes start spread evenly over an episode, as they are in the steady state."""
        env, fleet = self.env, self.fleet
        done, part = divmod(lane * self.rounds, self.lanes)
        yield env.timeout((1 - part / self.lanes) * self.loop.episode_s / self.rounds)
        while True:
            version = fleet.version
            for turns in self.round_turns[done:]:
                wait_s = sum(islice(self.draws_s, turns))
                yield env.timeout(fleet.serve(self.round_s) + wait_s - env.now)
            done = 0
            self.born.append(version)
            yield self.queue.put(self.weight)

    def _sync(self, version: int) -> Process:
        yield self.env.timeout(self.loop.sync_s)
        self.fleet.swap(version, self.loop.swap_s)

    def _trainer(self, steps: int) -> Process:
        taken, sent = 0, self.env.event().succeed()
        for step in range(steps):
            yield self.queue.get(self.loop.batch)
            due = math.floor((step + 1) * self.loop.batch / self.weight + 1e-9)
            self.staleness.append([step - self.born.popleft() for _ in range(due - taken)])
            taken = due
            yield self.env.timeout(self.loop.train_s)
            yield sent
            sent = self.env.process(self._sync(step + 1))
            self.ends.append(self.env.now)

    def pace(self) -> Pace:
        loop = self.loop
        first = math.ceil(2 * (loop.environments / loop.batch + loop.queue_batches))  # two turnovers, to warm up
        steps = max(4, math.ceil(max(MEASURED, 3 * self.lanes) * self.weight / loop.batch))
        for lane in range(self.lanes):
            self.env.process(self._environment(lane))
        self.env.run(self.env.process(self._trainer(first + steps + 1)))
        start, end = self.ends[first], self.ends[-1]
        counted_s = step_s = (end - start) / steps
        if loop.rollouts_s > loop.trainer_s:
            serving_s = _within_s(self.fleet.turn_starts, self.round_s, (start, end)) / self.slots
            swapping_s = _within_s(self.fleet.swap_starts, loop.swap_s, (start, end)) / len(self.fleet.free_at)
            step_s = loop.rollouts_s * (end - start) / (serving_s + swapping_s)
        staleness = [lag for step in self.staleness[first:] for lag in step]
        step_s = max(step_s, loop.environments_s)  # a short window sees too few of the longest waits end
        return Pace(step_s, counted_s, float(np.mean(staleness)), float(np.quantile(staleness, 0.99)))


def pace(loop: Loop, seed: int) -> Pace:
    """The loop's steady state."""
    return LoopSimulation(loop, seed).pace()
