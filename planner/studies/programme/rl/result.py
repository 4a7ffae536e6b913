"""The answer for an RL phase: the splits of GPUs between the trainer and the rollouts, and the one chosen."""

from dataclasses import asdict, dataclass
from typing import Any

from planner.sim.result import Result
from planner.studies.serving.result import Serving


@dataclass(frozen=True)
class Split:
    """The RL loop's steady state with the GPUs split one way."""

    mode: str
    colocated: bool  # if so, the two counts of GPUs are of the same ones
    trainer_gpus: int
    rollout_gpus: int
    fits: bool  # whether the trainer does
    step_s: float
    episodes_per_hour: float
    trainer_s: float  # the step time that the trainer could keep up alone
    teacher_s: float  # the part of that which is the teacher's forward pass
    logprob_s: float  # and the part which is the passes for log-probabilities
    sync_s: float  # to send one step's weights to the fleet
    swap_s: float  # for which the fleet then stops to load them, or colocated GPUs to change sides
    generation_s: float  # that the fleet needs for a batch: when kept full, or from start to end if synchronous
    rollouts_s: float  # the step time that the rollout fleet could keep up alone
    trainer_idle: float
    rollouts_idle: float
    environments: int  # episodes in flight
    episode_s: float
    decode_batch: float  # the sequences that an instance decodes at once, for the mean token
    staleness_mean: float  # in steps
    staleness_p99: float

    @property
    def takes_turns(self) -> bool:
        """Whether the rollouts stop while the trainer works."""
        return self.colocated or self.mode == "sync"


@dataclass(frozen=True)
class RlPhase:
    """An RL phase without failures. `trainer` is one optimizer step at the chosen split; `rollouts` is one instance.

    `modes` has the best split in each way of running the loop, if they were asked for.
    """

    episodes: int
    steps: int
    step_tokens: int
    chosen: Split
    splits: list[Split]
    modes: list[Split]
    trainer: Result
    rollouts: Serving
    step_low_s: float
    step_high_s: float
    accuracy: str
    warnings: list[str]

    @property
    def work_s(self) -> float:
        """The phase's length. If it is asynchronous, its first step waits for one episode to run."""
        first_wait_s = self.chosen.episode_s if self.chosen.mode == "async" else 0.0
        return first_wait_s + self.steps * self.chosen.step_s

    def to_dict(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            **asdict(self.chosen),
            "splits": [asdict(split) for split in self.splits],
            "modes": [asdict(split) for split in self.modes],
            "accuracy": self.accuracy,
            "rollouts": self.rollouts.to_dict(),
        }
