"""What `planner.diagnose` returns."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from planner.files.read import plain
from planner.sim.result import Result
from planner.spec.scenario import FORMAT
from planner.studies.step.advice_result import Advice, Changes

Verdict = Literal["as predicted", "slower", "faster", "mixed", "no runs"]


class Parts(NamedTuple):
    """A GPU's step, in seconds. `communication` is only what no compute kernel hides."""

    gemm: float
    attention: float
    memory_bound: float
    communication: float
    idle: float
    unclassed: float = 0.0


@dataclass(frozen=True)
class RunGap:
    """A measured step time, beside the prediction for its scenario."""

    id: str
    measured_s: float
    result: Result

    @property
    def predicted_s(self) -> float:
        return self.result.step.time_s

    @property
    def ratio(self) -> float:
        return self.measured_s / self.predicted_s

    @property
    def inside_interval(self) -> bool:
        return self.result.step.time_low_s <= self.measured_s <= self.result.step.time_high_s

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "measured_s": self.measured_s,
            "predicted_s": self.predicted_s,
            "predicted_low_s": self.result.step.time_low_s,
            "predicted_high_s": self.result.step.time_high_s,
            "inside_interval": self.inside_interval,
            "scenario": self.result.scenario.to_dict(),
        }


@dataclass(frozen=True)
class Effect:
    """What a cause does to one run: the overrides for its scenario, and the step that they give."""

    id: str
    changes: Changes
    predicted_s: float


@dataclass(frozen=True)
class Cause:
    """One explanation, at the size that fits best. `size` says that in words.

    `changes` reproduce it, and `gain` is the share of throughput that `fix` would add. Both are for `run`, which it
    slows most; `runs` has every run's. `check` is the cheapest measurement that would confirm it. A cause that
    `is_stated` is read from the files, and is no rival of the others.
    """

    cause: str
    chance: float
    size: str
    changes: Changes
    check: str
    fix: str
    gain: float
    run: str
    runs: list[Effect]
    alternatives: Sequence[str] = ()  # other faults of this kind that fit too, in words
    is_stated: bool = False


@dataclass(frozen=True)
class LinkGap:
    """The large messages of nccl-tests on `nvlink` or the `network`. `speed` is their median share of our rate."""

    link: str
    timings: int
    speed: float


@dataclass(frozen=True)
class Trace:
    """One GPU's profile, for a mean step. If it marks no `steps`, the whole trace counts as one."""

    file: str
    rank: int | None
    gpus: int | None
    steps: int
    parts_s: Parts
    unclassed_share: float  # of the time of all kernels
    unclassed_kernels: list[str]  # the longest

    @property
    def step_s(self) -> float:
        return sum(self.parts_s)


@dataclass(frozen=True)
class TraceGap:
    """A trace beside the prediction for the run that it is of, if that is known."""

    trace: Trace
    run: str | None = None
    predicted_s: Parts | None = None

    def to_dict(self) -> dict[str, Any]:
        tree = asdict(self.trace)
        del tree["parts_s"]
        return tree | {
            "run": self.run,
            "step_s": self.trace.step_s,
            "measured_s": self.trace.parts_s._asdict(),
            "predicted_s": self.predicted_s._asdict() if self.predicted_s else None,
        }


@dataclass(frozen=True)
class Diagnosis:
    """`chance_own_error` is that of the planner's error being all there is, and `chance_other` of no listed cause.

    `advice` is for the run `focus`, under the first cause if there is one. Attributes are named as in `to_dict`.
    """

    verdict: Verdict
    chance_own_error: float | None
    chance_other: float | None
    runs: list[RunGap]
    focus: str | None
    causes: list[Cause]
    advice: list[Advice]
    links: list[LinkGap]
    traces: list[TraceGap]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner diagnose --json` prints them."""
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "chance_own_error": self.chance_own_error,
            "chance_other": self.chance_other,
            "runs": [run.to_dict() for run in self.runs],
            "focus": self.focus,
            "causes": [plain(asdict(cause)) for cause in self.causes],
            "advice": [advice.to_dict() for advice in self.advice],
            "links": [asdict(link) for link in self.links],
            "traces": [trace.to_dict() for trace in self.traces],
            "notes": self.notes,
        }
