"""Predictions against published serving runs: with the shipped constants, and with those fitted without each source."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import mean, median
from typing import Any, Literal, NamedTuple

from planner.files.tree import merged
from planner.spec.loading.profiles import shipped_table
from planner.spec.loading.scenario import read_scenario
from planner.spec.loading.serving import STAND_INS
from planner.spec.scenario import Scenario
from planner.studies.serving.step import Constants

RUNS_FILE = "scenarios/measured/serving-runs.toml"
BASES = {"input": "prefill", "output": "decode", "total": "prefill and decode"}


class ServingRun(NamedTuple):
    """`basis` says which tokens the rate counts. Input tokens include cache hits."""

    id: str
    publisher: str
    source: str
    basis: Literal["input", "output", "total"]
    tokens_per_s_per_gpu: float
    scenario: Scenario


@dataclass(frozen=True)
class Errors:
    """Of the absolute percentage errors of some runs."""

    runs: int
    median: float
    mean: float
    p80: float
    worst: float


class Predicted(NamedTuple):
    run: ServingRun
    tokens_per_s_per_gpu: float

    @property
    def error(self) -> float:
        return self.tokens_per_s_per_gpu / self.run.tokens_per_s_per_gpu - 1


@dataclass(frozen=True)
class ServingValidation:
    cross_validated: list[Predicted]
    fitted: list[Predicted]
    constants: int = len(Constants._fields)

    def to_dict(self) -> dict[str, Any]:
        runs = [
            {key: getattr(unseen.run, key) for key in ("id", "publisher", "source", "basis")}
            | {
                "measured_tokens_per_s_per_gpu": unseen.run.tokens_per_s_per_gpu,
                "predicted_tokens_per_s_per_gpu": unseen.tokens_per_s_per_gpu,
                "fitted_tokens_per_s_per_gpu": seen.tokens_per_s_per_gpu,
            }
            for unseen, seen in zip(self.cross_validated, self.fitted, strict=True)
        ]
        scores = {
            kind: {group: asdict(errors) for group, errors in by_group(getattr(self, kind)).items()}
            for kind in ("cross_validated", "fitted")
        }
        return scores | {"constants": self.constants, "runs": runs}


def read_serving_runs() -> list[ServingRun]:
    runs = []
    for row in shipped_table(RUNS_FILE)["run"]:
        tree = {"model": row["model"], "cluster": {"system": row["system"]}, "inference": row["inference"]}
        scenario = read_scenario(merged(STAND_INS, tree))
        runs.append(ServingRun._make([*(row[key] for key in ServingRun._fields[:-1]), scenario]))
    return runs


def errors(predictions: Sequence[Predicted]) -> Errors:
    sizes = [abs(one.error) for one in predictions]
    return Errors(len(sizes), median(sizes), mean(sizes), sorted(sizes)[math.ceil(0.8 * len(sizes)) - 1], max(sizes))


def by_group(predictions: Sequence[Predicted]) -> dict[str, Errors]:
    groups = {"overall": list(predictions)}
    for names in ([BASES[one.run.basis] for one in predictions], [one.run.publisher for one in predictions]):
        for name, one in zip(names, predictions, strict=True):
            groups.setdefault(name, []).append(one)
    return {name: errors(some) for name, some in groups.items()}
