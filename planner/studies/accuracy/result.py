"""The answers of `planner validate` and `planner calibrate`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from planner.files.tree import Tree, merged, nested
from planner.spec.scenario import FORMAT
from planner.studies.accuracy.data.serving_runs import ServingValidation
from planner.studies.accuracy.scoring import Prediction, Scores


@dataclass(frozen=True)
class Validation:
    """For a user's runs, which no fit has seen, there is nothing to cross-validate, and nothing about serving."""

    fitted: Scores
    cross_validated: Scores | None
    constants: int
    predictions: list[Prediction]
    serving: ServingValidation | None = None

    def to_dict(self) -> dict[str, Any]:
        """`runs` has the cross-validated predictions where there are any."""
        runs = [
            {
                "id": p.run.id,
                "family": p.run.family,
                "source": p.run.source,
                "score": list(p.run.score),
                "measured": p.run.measured.model_dump(exclude_none=True),
                "predicted": {
                    "fits": p.fits,
                    "step_time_s": p.time_s,
                    "time_low_s": p.time_low_s,
                    "time_high_s": p.time_high_s,
                }
                | p.memory_gib,
            }
            for p in self.predictions
        ]
        held_out = {"cross_validated": asdict(self.cross_validated)} if self.cross_validated else {}
        serving = {"serving": self.serving.to_dict()} if self.serving else {}
        return {**held_out, "fitted": asdict(self.fitted), "constants": self.constants, "runs": runs, **serving}


@dataclass(frozen=True)
class ErrorChange:
    """The mean error on some of the measurements, under the starting profile and under the new one."""

    what: str
    rows: int
    before: float
    after: float


@dataclass
class Calibration:
    """`profile` is the file's contents, and `moved` has each changed constant's old and new value."""

    profile: Tree = field(default_factory=lambda: {"format": FORMAT})
    errors: list[ErrorChange] = field(default_factory=list)
    moved: dict[str, tuple[float, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def keep(self, key: str, old: float, new: float) -> None:
        self.profile = merged(self.profile, nested(key, new))
        self.moved[key] = old, new
