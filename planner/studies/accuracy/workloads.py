"""The errors on the runs of newer workloads, which are too few and too unlike the rest to be averaged with them."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.studies.accuracy.scoring import Prediction, score

# The values of a run's `needs`, and their names in the manual.
KINDS = {"hybrid": "Hybrid layers", "lora": "LoRA", "offload": "Offload", "amd": "AMD"}
ALL_KINDS = "all"


@dataclass(frozen=True)
class WorkloadScore:
    """One kind's mean errors over families, and its shares of runs. A figure that no run gives is None.

    `families` and `sources` count those with a scored step time.
    """

    runs: int
    families: int
    sources: int
    time: float | None
    memory: float | None
    verdicts_right: float | None
    interval_coverage: float | None


def score_workloads(predictions: Sequence[Prediction]) -> dict[str, WorkloadScore]:
    """By kind, and then all together. A run counts in each kind that it `needs`."""
    runs = [each for each in predictions if each.run.is_workload_run]
    groups = {kind: [each for each in runs if kind in each.run.needs] for kind in KINDS} | {ALL_KINDS: runs}
    return {kind: _score(group) for kind, group in groups.items() if group}


def _score(predictions: Sequence[Prediction]) -> WorkloadScore:
    scores = score(predictions)
    timed = [each.run for each in predictions if each.time_errors]
    return WorkloadScore(
        runs=len(predictions),
        families=len({run.family for run in timed}),
        sources=len({run.publisher for run in timed}),
        time=scores.time["overall"].error if scores.time else None,
        memory=scores.memory["overall"].error if scores.memory else None,
        verdicts_right=scores.fit.accuracy,
        interval_coverage=scores.interval_coverage,
    )


def without_workloads(predictions: Sequence[Prediction]) -> list[Prediction]:
    return [each for each in predictions if not each.run.is_workload_run]
