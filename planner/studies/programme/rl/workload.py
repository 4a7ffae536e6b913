"""The episodes of an RL phase on one kind of instance, with closed forms that size and guide the simulations."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from planner.spec.cached import cached_property
from planner.studies.programme.rl.episodes import Array, Episodes
from planner.studies.programme.rl.step_costs import StepCosts

DRAWN_EPISODES = 2**20  # in all the batches that typical ones are picked from
MAX_DRAWN_BATCHES = 512
MAX_DRAWN_BATCH = 2**16


@dataclass(frozen=True)
class Workload:
    """`sample` is small, so that a short run goes through all of it. `population` is large enough to hold the tail."""

    costs: StepCosts
    sample: Episodes
    population: Episodes
    seed: int

    def slowed(self, factor: float) -> Self:
        """With every step of the instance this many times as long."""
        return self if factor == 1 else replace(self, costs=self.costs.slowed(factor))

    @cached_property
    def full_batch(self) -> float:
        return self.costs.full_batch(self.sample.decode_context)

    def served_s(self, batch: float) -> float:
        """The mean time that an episode spends in an instance that steadily decodes `batch` sequences."""
        sample, costs = self.sample, self.costs
        decode_s = sample.mean_output * costs.decode_s(batch, sample.decode_context)
        return decode_s + max(batch, 1) * sample.mean_computed * costs.prefill_s(batch)

    def batch_for(self, episodes_per_s: float) -> float:
        """The batch at which an instance finishes episodes at this rate, by Little's law, or else a full one."""

        def surplus(batch: float) -> float:
            return batch - episodes_per_s * self.served_s(batch)

        if surplus(self.full_batch) <= 0:
            return self.full_batch
        return float(brentq(surplus, 0, self.full_batch, rtol=1e-3))

    def batch_when_interrupted(self, episodes: float) -> float:
        """The quickest batch for an instance that loses its cache each time that it finishes this many episodes."""
        refill_s = self.sample.decode_context * self.costs.refill_s
        batches: list[float] = np.geomspace(1, self.full_batch, 24).tolist()
        return min(batches, key=lambda batch: episodes * self.served_s(batch) / batch + batch * refill_s)

    @cached_property
    def alone_s(self) -> Array:
        """About how long each episode of the population takes on an idle instance."""
        token_s = self.costs.decode_s(1, self.sample.decode_context)
        return np.asarray((self.population.output * token_s + self.population.wait_s).sum(axis=1))

    @cached_property
    def share_s(self) -> Array:
        """About how much of a full instance's time each episode of the population takes."""
        mean_share_s = self.served_s(self.full_batch) / self.full_batch
        return np.asarray(self.population.output.sum(axis=1) * mean_share_s / self.sample.mean_output)

    def typical_batches(self, batch: int, count: int) -> list[NDArray[np.int64]]:
        """Random batches, as rows of the population, whose slowest episodes spread as those of all batches do.

        Many are drawn, and ranked by their slowest episode. Each of `count` strata gives the one nearest its mean.
        """
        size = min(batch, MAX_DRAWN_BATCH)
        drawn = max(count, min(MAX_DRAWN_BATCHES, math.ceil(DRAWN_EPISODES / size)))
        batches = np.random.default_rng(self.seed).integers(len(self.population), size=(drawn, size))
        slowest_s = self.alone_s[batches].max(axis=1)
        strata = np.array_split(np.argsort(slowest_s, kind="stable"), count)
        return [batches[rows[np.abs(slowest_s[rows] - slowest_s[rows].mean()).argmin()]] for rows in strata]
