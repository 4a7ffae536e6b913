"""Published serving runs, read from scenarios/measured/serving-runs.toml."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from planner.files.tree import Tree, merged
from planner.spec.loading.profiles import shipped_table
from planner.spec.loading.scenario import read_scenario
from planner.spec.loading.serving import STAND_INS
from planner.spec.scenario import Scenario
from planner.studies.accuracy.scoring import percentile_80

RUNS_FILE = "scenarios/measured/serving-runs.toml"
BASES = {"input": "prefill", "output": "decode", "total": "prefill and decode"}  # the phases that each `basis` measures


class ServingRun(NamedTuple):
    """A published serving throughput. `basis` says which tokens it counts; input tokens include prefix cache hits."""

    id: str
    publisher: str
    source: str
    basis: Literal["input", "output", "total"]
    tokens_per_s_per_gpu: float
    scenario: Scenario

    @property
    def includes_prefill(self) -> bool:
        return self.basis in ("input", "total")

    @property
    def includes_decode(self) -> bool:
        return self.basis in ("output", "total")


def read_serving_runs() -> list[ServingRun]:
    return [_serving_run(row) for row in shipped_table(RUNS_FILE)["run"]]


def _serving_run(row: Tree) -> ServingRun:
    if row["basis"] not in BASES:
        raise ValueError(f"{RUNS_FILE}: {row['id']} has the unknown basis {row['basis']!r}.")
    tables = {
        "model": row["model"],
        "cluster": {"system": row["system"]},
        "inference": row["inference"],
    }
    return ServingRun(
        id=row["id"],
        publisher=row["publisher"],
        source=row["source"],
        basis=row["basis"],
        tokens_per_s_per_gpu=row["tokens_per_s_per_gpu"],
        scenario=read_scenario(merged(STAND_INS, tables)),
    )


class Predicted(NamedTuple):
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


def errors(predictions: Sequence[Predicted]) -> ServingErrors:
    absolute = [abs(prediction.error) for prediction in predictions]
    return ServingErrors(
        runs=len(absolute),
        median=statistics.median(absolute),
        mean=statistics.mean(absolute),
        p80=percentile_80(absolute),
        worst=max(absolute),
    )


def by_group(predictions: Sequence[Predicted]) -> dict[str, ServingErrors]:
    """The errors overall, then by the phases that were measured, then by publisher."""
    groups: dict[str, list[Predicted]] = defaultdict(list)
    groups["overall"] = list(predictions)
    for prediction in predictions:
        groups[BASES[prediction.run.basis]].append(prediction)
    for prediction in predictions:
        groups[prediction.run.publisher].append(prediction)
    return {name: errors(members) for name, members in groups.items()}


@dataclass(frozen=True)
class ServingValidation:
    """Two predictions of each published serving run, in the same order.

    `cross_validated` uses constants that were fitted without the run's publisher, and `fitted` uses those that ship.
    `constants` is how many are fitted.
    """

    cross_validated: list[Predicted]
    fitted: list[Predicted]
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
            "cross_validated": {name: asdict(group) for name, group in by_group(self.cross_validated).items()},
            "fitted": {name: asdict(group) for name, group in by_group(self.fitted).items()},
            "constants": self.constants,
            "runs": runs,
        }
