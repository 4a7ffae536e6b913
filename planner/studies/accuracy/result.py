"""The results of `planner validate` and `planner calibrate`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from planner.files.tree import Tree, merged, nested
from planner.spec.scenario import FORMAT
from planner.studies.accuracy.rl_scoring import RlValidation
from planner.studies.accuracy.scoring import Prediction, Scores
from planner.studies.accuracy.serving_scoring import ServingValidation
from planner.studies.accuracy.workloads import WorkloadScore


@dataclass(frozen=True)
class AnchoredScore:
    """The step-time error on some runs, after calibrating to `runs_given` runs of one family, and before.

    `predicting` is `same family`, for that family's other runs, or `other families`, for those of the same source,
    system and stack. Each figure is taken within a family first, over every choice of the runs given. `width` is the
    interval's, in log, over what it was before, in the median family.
    """

    runs_given: int
    predicting: str
    families: int
    median: float
    mean: float
    median_before: float
    mean_before: float
    interval_coverage: float
    width: float


@dataclass(frozen=True)
class Validation:
    """Predictions scored against measured runs.

    `constants` counts the constants that are fitted to whole runs. `predictions` are the cross-validated ones where
    there are any. For a user's own runs or profile nothing is cross-validated, and serving and RL are not scored.
    `cross_validated` holds out families; `by_source` and `by_model` hold out each whole source and each whole model.
    `anchored` scores what `planner calibrate` learns from one or two runs. The shipped runs of newer workloads are
    in none of those, but in `workloads`, by family, and in `workloads_by_source`.
    """

    fitted: Scores
    cross_validated: Scores | None
    constants: int
    predictions: list[Prediction]
    serving: ServingValidation | None = None
    by_source: Scores | None = None
    by_model: Scores | None = None
    anchored: list[AnchoredScore] = field(default_factory=list)
    workloads: dict[str, WorkloadScore] = field(default_factory=dict)
    workloads_by_source: dict[str, WorkloadScore] = field(default_factory=dict)
    rl: RlValidation | None = None

    @property
    def scores_by_split(self) -> dict[str, Scores]:
        """The cross-validated scores, by what is left out of the fit."""
        splits = {"family": self.cross_validated, "source": self.by_source, "model": self.by_model}
        return {split: scores for split, scores in splits.items() if scores}

    def to_dict(self) -> dict[str, Any]:
        """What `planner validate --json` prints."""
        result: dict[str, Any] = {}
        if self.cross_validated:
            result["cross_validated"] = asdict(self.cross_validated)
        if self.by_source and self.by_model:
            result["by_source"] = asdict(self.by_source)
            result["by_model"] = asdict(self.by_model)
        if self.anchored:
            result["anchored"] = [asdict(each) for each in self.anchored]
        if self.workloads:
            result["workloads"] = {kind: asdict(each) for kind, each in self.workloads.items()}
            result["workloads_by_source"] = {kind: asdict(each) for kind, each in self.workloads_by_source.items()}
        result["fitted"] = asdict(self.fitted)
        result["constants"] = self.constants
        result["runs"] = [_run_to_dict(prediction) for prediction in self.predictions]
        if self.serving:
            result["serving"] = self.serving.to_dict()
        if self.rl:
            result["rl"] = self.rl.to_dict()
        return result


def _run_to_dict(prediction: Prediction) -> dict[str, Any]:
    run = prediction.run
    return {
        "id": run.id,
        "family": run.family,
        "source": run.source,
        "score": list(run.score),
        "measured": run.measured.model_dump(exclude_none=True),
        "predicted": {
            "fits": prediction.fits,
            "step_time_s": prediction.time_s,
            "time_low_s": prediction.time_low_s,
            "time_high_s": prediction.time_high_s,
            **prediction.memory_gib,
        },
    }


@dataclass(frozen=True)
class ErrorChange:
    """The mean error on one kind of measurement, under the starting profile and under the calibrated one."""

    what: str
    rows: int
    before: float
    after: float


@dataclass(frozen=True)
class SiteFactor:
    """What the runs say of one way in which sites differ, as a multiple of the starting profile's cost.

    `low` to `high` is its 80% interval, and `prior_low` to `prior_high` that of the published sites. `learnt` is
    `yes`, `partly` or `no`, by how much narrower the first is. `needs` is the kind of run that would tell more.
    """

    name: str
    factor: float
    low: float
    high: float
    prior_low: float
    prior_high: float
    learnt: str
    needs: str


@dataclass
class Calibration:
    """A profile fitted to a user's measurements, and an account of the fit.

    `profile` is the contents of the file to write. `moved` has the old and the new value of each changed constant.
    `site` is what the step times say of the site, if any were given.
    """

    profile: Tree = field(default_factory=lambda: {"format": FORMAT})
    errors: list[ErrorChange] = field(default_factory=list)
    moved: dict[str, tuple[float, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    site: list[SiteFactor] = field(default_factory=list)

    def set_constant(self, key: str, old: float, new: float) -> None:
        """Put a fitted value in the profile under its dotted key, and record the change."""
        self.profile = merged(self.profile, nested(key, new))
        self.moved[key] = (old, new)
