"""The parameters of an asynchronous RL loop, and the step time that each of its parts could keep up alone."""

import math
from dataclasses import dataclass

Z_99 = 2.3263  # the standard normal's 99th percentile

# The limits on the episodes in flight, in batches.
MIN_BATCHES_IN_FLIGHT = 1 / 16
MAX_BATCHES_IN_FLIGHT = 128


@dataclass(frozen=True)
class Loop:
    """An RL loop at one split of the GPUs.

    In each turn of an episode, the rollout fleet generates and the episode then waits for its environment. Finished
    episodes queue for the trainer, which sends new weights to the fleet after each step.
    """

    batch: int  # episodes in a step
    environments: int  # episodes in flight
    queue_batches: int
    turns: int
    slots: int  # turns that the fleet serves at once
    turn_s: float  # for which a turn holds its slot
    wait_median_s: float  # for the environment, after each turn; log-normal
    wait_p99_s: float
    train_s: float
    sync_s: float  # to send one step's weights
    swap_s: float  # for which the fleet stops to load them

    @property
    def wait_sigma(self) -> float:
        """The standard deviation of a wait's logarithm."""
        if not self.wait_median_s:
            return 0.0
        return math.log(self.wait_p99_s / self.wait_median_s) / Z_99

    @property
    def wait_mean_s(self) -> float:
        return self.wait_median_s * math.exp(self.wait_sigma**2 / 2)

    @property
    def episode_s(self) -> float:
        """The mean length of an episode that never queues."""
        return self.turns * (self.turn_s + self.wait_mean_s)

    @property
    def environments_s(self) -> float:
        """The step time that the episodes in flight could keep up, by Little's law."""
        return self.batch * self.episode_s / self.environments

    @property
    def trainer_s(self) -> float:
        """The step time that the trainer could keep up. It sends one version of the weights at a time."""
        return max(self.train_s, self.sync_s)

    @property
    def rollouts_s(self) -> float:
        """The step time that the fleet could keep up."""
        return self.batch * self.turns * self.turn_s / self.slots + self.swap_s

    @property
    def slower_side_s(self) -> float:
        return max(self.trainer_s, self.rollouts_s)
