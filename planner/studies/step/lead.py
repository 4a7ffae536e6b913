"""How sure a lead is: the interval of a ratio of two step times, and the chance that each of several is the fastest.

All of it comes from results and one small fitted file. Nothing here simulates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.step.difference import SAME_SPEED
from planner.studies.step.leaning import leaning, shipped_error_model

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The error of a log ratio follows Student's t. Assumed: the tails of the errors on measured pairs are about as heavy.
DEGREES_OF_FREEDOM = 3
HALF_WIDTH_IN_T = 1.6377443536962  # the 90th percentile of that distribution
DRAWS = 10_000
CLEAR_CHANCE = 0.9  # with more than this, the 80% interval lies wholly on one side
# The keys of a system that have no effect on a step, or only through the rate of a link.
LINK_KEYS = ("nvlink_gb_per_s", "nic_gbps", "oversubscription", "usd_per_gpu_hour", "node_kw", "description", "sources")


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
        return 1 - CLEAR_CHANCE <= self.chance_faster <= CLEAR_CHANCE

    def to_dict(self) -> dict[str, Any]:
        return {"time_ratio_low": self.low, "time_ratio_high": self.high, "chance_faster": self.chance_faster}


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
    """Faster links cannot lengthen a step. If nothing else differs, only the size of the lead is in doubt."""
    found = Lead.around(ratio, shipped_error_model().half_width(leaning(baseline), leaning(other)))
    if ratio < 1 - SAME_SPEED and _differs_only_by_faster_links(other.scenario, baseline.scenario):
        return replace(found, high=min(found.high, 1.0), chance_faster=1.0)
    if ratio > 1 + SAME_SPEED and _differs_only_by_faster_links(baseline.scenario, other.scenario):
        return replace(found, low=max(found.low, 1.0), chance_faster=0.0)
    return found


def _differs_only_by_faster_links(fast: Scenario, slow: Scenario) -> bool:
    ours, theirs = fast.system, slow.system
    gains = (
        ours.nvlink_gb_per_s - theirs.nvlink_gb_per_s,
        ours.nic_gbps - theirs.nic_gbps,
        theirs.oversubscription - ours.oversubscription,
    )
    if min(gains) < 0 or max(gains) == 0:
        return False
    tables = ("layout", "training", "optimizer", "stack", "model", "simulation")
    return (
        fast.cluster.gpus == slow.cluster.gpus
        and all(getattr(fast, table) == getattr(slow, table) for table in tables)
        and ours.model_copy(update={key: getattr(theirs, key) for key in LINK_KEYS}) == theirs
    )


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
