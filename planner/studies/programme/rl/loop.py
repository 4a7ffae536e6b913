"""The parameters of an RL loop, and the pace that its simulation finds."""

from dataclasses import dataclass
from typing import NamedTuple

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
    instances: int
    environments: int  # episodes in flight
    queue_batches: int = 1
    max_staleness: int | None = None
    colocated: bool = False
    train_s: float = 0.0
    sync_s: float = 0.0  # to send one step's weights
    sync_blocks: bool = False  # whether both sides wait for that
    swap_s: float = 0.0  # for which the fleet then stops to load them, or colocated GPUs to change sides

    @property
    def trainer_s(self) -> float:
        """The step time that the trainer could keep up. It sends one version of the weights at a time."""
        if self.sync_blocks:
            return self.train_s + self.sync_s
        return max(self.train_s, self.sync_s)

    @property
    def fleet_pause_s(self) -> float:
        """For which the fleet stops in each step, to take new weights."""
        return self.swap_s + (self.sync_s if self.sync_blocks else 0.0)

    def least_step_s(self, generation_s: float) -> float:
        """The step time if neither side ever waits for work, and a full fleet takes `generation_s` for a batch."""
        if self.colocated:
            return generation_s + self.fleet_pause_s + self.train_s
        return max(self.trainer_s, generation_s + self.fleet_pause_s)


class Pace(NamedTuple):
    """The loop's steady state. Staleness is in steps."""

    step_s: float
    generation_s: float  # that the fleet needs for a batch: when kept full, or from start to end if synchronous
    episode_s: float
    decode_batch: float  # the sequences of an instance, for the mean generated token
    staleness_mean: float = 0.0
    staleness_p99: float = 0.0
