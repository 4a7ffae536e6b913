"""What `planner.sensitivity` returns."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from planner.sim.result import Result
from planner.spec.scenario import FORMAT

Kind = Literal["assumed", "price", "network", "routing", "constant"]
Side = Literal["first", "second"]
SIDES: tuple[Side, Side] = ("first", "second")
HOUR_S = 3600
TIE = 1e-6  # costs that differ by a smaller share are the same
MOVES_BOTH_ALIKE = "It moves the cost of both alike"  # how one reason for no effect starts


def usd_per_billion_tokens(result: Result) -> float:
    return 1e9 * result.scenario.system.usd_per_gpu_hour / HOUR_S / result.step.tokens_per_s_per_gpu


@dataclass(frozen=True)
class Problem:
    """A value that was tried and is no end of its factor: it is `illegal`, or with it a job `does not fit`."""

    value: Any
    kind: Literal["illegal", "does not fit"]
    text: str


@dataclass(frozen=True)
class Factor:
    """One key at a `low` and a `high` value, with everything else as it was. `origin` says where those come from.

    An effect is the change in the cost of a token, as a share of that cost, and a step effect is the same for the
    step's time. With two jobs, each is the change in the second's figure over the first's, when the key is set in the
    jobs that it `applies_to`. An end that has no usable value stays at the job's own `value`.
    """

    key: str
    kind: Kind
    applies_to: Side | Literal["both"]
    value: Any
    low: Any
    high: Any
    origin: str
    effect_low: float
    effect_high: float
    step_effect_low: float
    step_effect_high: float
    reverses_at: Any
    why_no_effect: str | None
    problems: list[Problem]

    @property
    def size(self) -> float:
        """The larger of the two effects, by which factors are ranked."""
        return max(abs(self.effect_low), abs(self.effect_high))


@dataclass(frozen=True)
class Versus:
    """The second job against the first. A ratio is the second's figure over the first's.

    The `winner` is the one that fits or, if both do or neither does, the one whose token costs less. `differences` has
    both values of each key that was set differently. The 80% intervals and `chance_cheaper`, which is the second's,
    allow for the error of the two step times, and take the prices and every other key as given.
    """

    result: Result
    usd_per_billion_tokens: float
    differences: dict[str, list[Any]]
    winner: Side | None
    step_ratio: float
    cost_ratio: float
    cost_ratio_low: float
    cost_ratio_high: float
    chance_cheaper: float
    break_even_low_usd_per_gpu_hour: float
    break_even_high_usd_per_gpu_hour: float
    why_no_effect: str | None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"result": self.result.to_dict()}


@dataclass(frozen=True)
class Sensitivity:
    """The `factors`, largest effect first. `not_varied` says why a key that might be expected among them is not.

    `break_even_usd_per_gpu_hour` is the second job's price at which its token costs what the first's does.
    """

    result: Result
    usd_per_billion_tokens: float
    factors: list[Factor]
    not_varied: dict[str, str]
    versus: Versus | None
    break_even_usd_per_gpu_hour: float | None
    warnings: list[str]

    @property
    def results(self) -> dict[Side, Result]:
        """The result of each job that there is."""
        if self.versus is None:
            return {"first": self.result}
        return {"first": self.result, "second": self.versus.result}

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner sensitivity --json` prints them."""
        tree = {
            "format": FORMAT,
            "scenario": self.result.scenario.to_dict(),
            "usd_per_billion_tokens": self.usd_per_billion_tokens,
            "factors": [asdict(factor) for factor in self.factors],
            "not_varied": self.not_varied,
            "warnings": self.warnings,
            "result": self.result.to_dict(),
        }
        if self.versus:
            tree["versus"] = self.versus.to_dict()
            tree["break_even_usd_per_gpu_hour"] = self.break_even_usd_per_gpu_hour
        return tree
