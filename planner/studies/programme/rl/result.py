"""The answer for an RL phase: the splits of GPUs between the trainer and the rollouts, and the one chosen."""

from dataclasses import asdict, dataclass
from typing import Any

from planner.sim.result import Result
from planner.studies.serving.result import Serving


@dataclass(frozen=True)
class Split:
    """The RL loop's steady state with the GPUs split one way."""

    trainer_gpus: int
    rollout_gpus: int
    fits: bool  # whether the trainer does
    step_s: float
    episodes_per_hour: float
    trainer_s: float  # the step time that the trainer could keep up alone
    teacher_s: float  # the part of that which is the teacher's forward pass
    sync_s: float  # to send one step's weights to the fleet
    rollouts_s: float  # the step time that the rollout fleet could keep up alone
    trainer_idle: float
    rollouts_idle: float
    environments: int  # episodes in flight
    episode_s: float
    staleness_mean: float  # in steps
    staleness_p99: float


@dataclass(frozen=True)
class RlPhase:
    """An RL phase without failures. `trainer` is one training step at the chosen split; `rollouts` is one instance."""

    episodes: int
    steps: int
    chosen: Split
    splits: list[Split]
    trainer: Result
    rollouts: Serving
    step_low_s: float
    step_high_s: float
    warnings: list[str]

    @property
    def work_s(self) -> float:
        """The phase's length. Its first step waits for one episode to run."""
        return self.chosen.episode_s + self.steps * self.chosen.step_s

    def to_dict(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            **asdict(self.chosen),
            "splits": [asdict(split) for split in self.splits],
            "rollouts": self.rollouts.to_dict(),
        }
