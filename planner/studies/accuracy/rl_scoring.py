"""The errors of the RL model on published runs: on the whole step, and by stage."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from planner.studies.accuracy.data.rl_runs import STAGES, RlRun, Unscored
from planner.studies.accuracy.scoring import percentile_80


class RlPrediction(NamedTuple):
    """The seconds that are predicted for each stage of a run that was measured."""

    run: RlRun
    seconds: dict[str, float]

    def error(self, stage: str) -> float:
        """The signed relative error: positive if the prediction is too slow."""
        return self.seconds[stage] / self.run.measured[stage] - 1


@dataclass(frozen=True)
class RlErrors:
    """Statistics of the absolute relative errors of some runs. `bias` is the median of the signed ones."""

    runs: int
    median: float
    mean: float
    p80: float
    worst: float
    bias: float


def rl_errors(predictions: Sequence[RlPrediction], stage: str) -> RlErrors:
    signed = [prediction.error(stage) for prediction in predictions if stage in prediction.seconds]
    absolute = [abs(error) for error in signed]
    return RlErrors(
        runs=len(absolute),
        median=statistics.median(absolute),
        mean=statistics.mean(absolute),
        p80=percentile_80(absolute),
        worst=max(absolute),
        bias=statistics.median(signed),
    )


def errors_by_stage(predictions: Sequence[RlPrediction]) -> dict[str, RlErrors]:
    measured = {stage for prediction in predictions for stage in prediction.seconds}
    return {stage: rl_errors(predictions, stage) for stage in STAGES if stage in measured}


def step_errors_by_publisher(predictions: Sequence[RlPrediction]) -> dict[str, RlErrors]:
    steps = [prediction for prediction in predictions if "step_s" in prediction.seconds]
    return {
        publisher: rl_errors([each for each in steps if each.run.publisher == publisher], "step_s")
        for publisher in dict.fromkeys(each.run.publisher for each in steps)
    }


@dataclass(frozen=True)
class RlValidation:
    """Two predictions of each published run, in the same order, with constants fitted without its publisher.

    `cross_validated` has the run's own `rl.software`. `as_tuned` has the default, which leaves out the slowdown.
    """

    cross_validated: list[RlPrediction]
    as_tuned: list[RlPrediction]
    unscored: list[Unscored]
    constants: int

    def to_dict(self) -> dict[str, Any]:
        """What `planner validate --json` prints under `rl`."""

        def plain(groups: dict[str, RlErrors]) -> dict[str, Any]:
            return {name: asdict(errors) for name, errors in groups.items()}

        runs = [
            {
                "id": held_out.run.id,
                "publisher": held_out.run.publisher,
                "source": held_out.run.source,
                "measured": held_out.run.measured,
                "predicted": held_out.seconds,
                "as_tuned": tuned.seconds,
            }
            for held_out, tuned in zip(self.cross_validated, self.as_tuned, strict=True)
        ]
        return {
            "cross_validated": plain(errors_by_stage(self.cross_validated)),
            "by_publisher": plain(step_errors_by_publisher(self.cross_validated)),
            "as_tuned": plain(errors_by_stage(self.as_tuned)),
            "constants": self.constants,
            "runs": runs,
            "unscored": [each._asdict() for each in self.unscored],
        }
