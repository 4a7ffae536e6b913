"""An RL phase's split of GPUs, and its figures."""

from dataclasses import dataclass

from planner.sim.result import Result
from planner.studies.serving.result import Serving


@dataclass(frozen=True)
class Split:
    """The loop's steady state at one split. A side's `_s` is the step that it could keep up alone."""

    trainer_gpus: int
    rollout_gpus: int
    fits: bool
    step_s: float
    episodes_per_hour: float
    trainer_s: float
    teacher_s: float
    sync_s: float
    rollouts_s: float
    trainer_idle: float
    rollouts_idle: float
    environments: int
    episode_s: float
    staleness_mean: float
    staleness_p99: float


@dataclass(frozen=True)
class RlPhase:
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
        """The first step waits for one episode to run."""
        return self.chosen.episode_s + self.steps * self.chosen.step_s
