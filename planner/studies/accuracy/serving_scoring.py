"""The errors of the serving model on measured runs."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from planner.studies.accuracy.data.serving_runs import PHASES_BY_BASIS, ServingRun
from planner.studies.accuracy.scoring import percentile_80


class ServingPrediction(NamedTuple):
    """The throughput that the simulator predicts for a published serving run."""

    run: ServingRun
    tokens_per_s_per_gpu: float

    @property
    def error(self) -> float:
        """The signed relative error: positive if the prediction is too fast."""
        return self.tokens_per_s_per_gpu / self.run.tokens_per_s_per_gpu - 1


@dataclass(frozen=True)
class ServingErrors:
    """Statistics of the absolute relative errors of some serving runs."""

    runs: int
    median: float
    mean: float
    p80: float
    worst: float


def serving_errors(predictions: Sequence[ServingPrediction]) -> ServingErrors:
    absolute = [abs(prediction.error) for prediction in predictions]
    return ServingErrors(
        runs=len(absolute),
        median=statistics.median(absolute),
        mean=statistics.mean(absolute),
        p80=percentile_80(absolute),
        worst=max(absolute),
    )


def errors_by_group(predictions: Sequence[ServingPrediction]) -> dict[str, ServingErrors]:
    """The errors overall, then by the phases that were measured, then by publisher."""
    groups: dict[str, list[ServingPrediction]] = defaultdict(list)
    groups["overall"] = list(predictions)
    for prediction in predictions:
        groups[PHASES_BY_BASIS[prediction.run.basis]].append(prediction)
    for prediction in predictions:
        groups[prediction.run.publisher].append(prediction)
    return {name: serving_errors(members) for name, members in groups.items()}


@dataclass(frozen=True)
class ServingValidation:
    """Two predictions of each published serving run, in the same order.

    `cross_validated` uses constants that were fitted without the run's publisher, and `fitted` uses those that ship.
    `constants` is how many are fitted.
    """

    cross_validated: list[ServingPrediction]
    fitted: list[ServingPrediction]
    constants: int

    def to_dict(self) -> dict[str, Any]:
        """What `planner validate --json` prints under `serving`."""
        runs = [
            {
                "id": held_out.run.id,
                "publisher": held_out.run.publisher,
                "source": held_out.run.source,
                "basis": held_out.run.basis,
                "measured_tokens_per_s_per_gpu": held_out.run.tokens_per_s_per_gpu,
                "predicted_tokens_per_s_per_gpu": held_out.tokens_per_s_per_gpu,
                "fitted_tokens_per_s_per_gpu": fitted.tokens_per_s_per_gpu,
            }
            for held_out, fitted in zip(self.cross_validated, self.fitted, strict=True)
        ]
        return {
            "cross_validated": {name: asdict(group) for name, group in errors_by_group(self.cross_validated).items()},
            "fitted": {name: asdict(group) for name, group in errors_by_group(self.fitted).items()},
            "constants": self.constants,
            "runs": runs,
        }
