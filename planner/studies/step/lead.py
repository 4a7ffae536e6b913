"""How sure a lead is: the interval of a ratio of step times, the chance of being fastest, and which layout to launch.

All of it comes from results and one small fitted file. Nothing here simulates.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

from planner.sim.result import Result
from planner.studies.step.difference import SAME_SPEED
from planner.studies.step.leaning import leaning, shipped_error_model
from planner.studies.step.sure_order import cannot_be_slower
from planner.studies.step.trials import Trial, choose_trials, unmeasured_only_in

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The error of a log ratio follows Student's t. Assumed: the tails of the errors on measured pairs are about as heavy.
DEGREES_OF_FREEDOM = 3
HALF_WIDTH_IN_T = 1.6377443536962  # the 90th percentile of that distribution
DRAWS = 10_000
CLEAR_CHANCE = 0.9  # with more than this, the 80% interval lies wholly on one side


@dataclass(frozen=True)
class Lead:
    """`ratio` is a plan's time over a baseline's, so under 1 is faster. `low` to `high` is its 80% interval."""

    ratio: float
    low: float
    high: float
    chance_faster: float

    @classmethod
    def around(cls, ratio: float, half_width: float) -> "Lead":
        """`half_width` is in log. Of two plans that are the same, each is as likely to be the faster."""
        if abs(ratio - 1) < SAME_SPEED:
            chance_faster = 0.5
        elif half_width == 0:
            chance_faster = float(ratio < 1)
        else:
            chance_faster = _student_t_cdf(-math.log(ratio) / half_width * HALF_WIDTH_IN_T)
        return cls(ratio, ratio / math.exp(half_width), ratio * math.exp(half_width), chance_faster)

    @property
    def too_close(self) -> bool:
        """Whether the interval leaves room for either to be the faster: neither has a chance of over 90%."""
        return abs(self.ratio - 1) < SAME_SPEED or 1 - CLEAR_CHANCE <= self.chance_faster <= CLEAR_CHANCE

    def to_dict(self) -> dict[str, Any]:
        return {"time_ratio_low": self.low, "time_ratio_high": self.high, "chance_faster": self.chance_faster}


@dataclass(frozen=True)
class Recommendation:
    """`index` is the place among the results of the one to launch, and `why` is a sentence. It is the first trial."""

    index: int
    why: str
    trials: list[Trial]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def _student_t_cdf(t: float) -> float:
    """The closed form for three degrees of freedom. SciPy takes longer to import than a step takes to simulate."""
    x = t / math.sqrt(DEGREES_OF_FREEDOM)
    return min(1.0, max(0.0, 0.5 + (x / (1 + x * x) + math.atan(x)) / math.pi))


def lead(baseline: Result, other: Result) -> Lead:
    """The step time of `other` over that of `baseline`."""
    return _lead(baseline, other, other.step.time_s / baseline.step.time_s)


def lead_per_token(baseline: Result, other: Result) -> Lead:
    """The same for the GPU time of a token, which is what counts if their batches or their GPU counts differ."""
    return _lead(baseline, other, baseline.step.tokens_per_s_per_gpu / other.step.tokens_per_s_per_gpu)


def _lead(baseline: Result, other: Result, ratio: float) -> Lead:
    """Where one of the two cannot be the slower, only the size of its lead is in doubt."""
    found = Lead.around(ratio, shipped_error_model().half_width(leaning(baseline), leaning(other)))
    if ratio < 1 + SAME_SPEED and cannot_be_slower(other.scenario, baseline.scenario):
        chance_faster = 1.0 if ratio < 1 - SAME_SPEED else found.chance_faster
        return replace(found, high=max(ratio, min(found.high, 1.0)), chance_faster=chance_faster)
    if ratio > 1 - SAME_SPEED and cannot_be_slower(baseline.scenario, other.scenario):
        return replace(found, low=min(ratio, max(found.low, 1.0)), chance_faster=0.0)
    return found


def chances_fastest(results: Sequence[Result], seed: int = 0) -> list[float]:
    """For each result, the chance that it really has the most tokens/s/GPU. Those that are the same share theirs."""
    if not results:
        return []
    log_times = draw_log_times(results, seed)
    is_fastest = log_times <= log_times.min(axis=1, keepdims=True) + SAME_SPEED
    chances: list[float] = (is_fastest / is_fastest.sum(axis=1, keepdims=True)).mean(axis=0).tolist()
    return chances


def draw_log_times(results: Sequence[Result], seed: int = 0) -> "NDArray[np.float64]":
    """Draws of the log of the real GPU time of a token: a row for each draw, and a column for each result.

    Only the differences within a row have a meaning. Between layouts, each is distributed as `lead_per_token` says.
    """
    import numpy as np  # slow to import, and a single lead does not need it

    model = shipped_error_model()
    leanings = [leaning(result) for result in results]
    variances = np.zeros((len(results), len(results)))
    for i, j in combinations(range(len(results)), 2):
        variances[i, j] = variances[j, i] = (model.half_width(leanings[i], leanings[j]) / HALF_WIDTH_IN_T) ** 2

    # The covariance of the errors less the first result's, and its square root. It is singular, so Cholesky's fails.
    covariance = (variances[:, :1] + variances[:1, :] - variances) / 2
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))) @ eigenvectors.T

    generator = np.random.default_rng(seed)
    normal = generator.standard_normal((DRAWS // 2, len(results))) @ root
    errors = normal / np.sqrt(generator.chisquare(DEGREES_OF_FREEDOM, (DRAWS // 2, 1)) / DEGREES_OF_FREEDOM)
    predicted = -np.log([result.step.tokens_per_s_per_gpu for result in results])
    log_times: NDArray[np.float64] = predicted + np.concatenate([errors, -errors])
    return log_times


def recommend(results: Sequence[Result]) -> Recommendation:
    """Choose among one or more layouts of one job that fit.

    It is the fastest, unless a layout that is too close to call has less about it that no run has measured.
    """
    if not results:
        raise ValueError("There is no layout to recommend.")
    by_speed = sorted(range(len(results)), key=lambda index: -results[index].step.tokens_per_s_per_gpu)
    leader = by_speed[0]
    close = [index for index in by_speed if lead_per_token(results[leader], results[index]).too_close]
    chosen = min(close, key=lambda index: len(results[index].evidence.unmeasured))  # of equals, the fastest
    if chosen == leader:
        why = _why_the_leader(others=len(results) - 1, rivals=len(close) - 1)
    else:
        why = _why_not_the_leader(results[leader], results[chosen])
    return Recommendation(chosen, why, choose_trials(results, [chosen, leader], draw_log_times(results)))


def _why_the_leader(others: int, rivals: int) -> str:
    if not others:
        return "It is the only layout."
    if not rivals:
        return "It is the fastest, and its lead over each of the others is beyond the doubt."
    too_close = "1 other is" if rivals == 1 else f"{rivals} others are"
    return f"It is predicted fastest. {too_close} too close to call, with no better evidence."


def _why_not_the_leader(leader: Result, chosen: Result) -> str:
    ahead = lead_per_token(chosen, leader)
    caveat = " This one is not wholly measured either." if chosen.evidence.unmeasured else ""
    return (
        f"The fastest has {unmeasured_only_in(leader, chosen)}, which no published run has. It takes "
        f"{1 - ahead.ratio:.1%} less time than this one, which is within the doubt: its chance of being faster is "
        f"{ahead.chance_faster:.0%}.{caveat}"
    )
