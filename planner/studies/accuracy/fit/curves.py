"""Fitting a system's efficiency curves to timings of kernels and collectives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from planner.files.tree import flattened, merged, nested
from planner.spec.system import Curves, System
from planner.studies.accuracy.data.microbench import Bench, Timing

FloatArray = NDArray[np.float64]

# By the last part of a curve's dotted key, or by its last two parts, which take precedence.
BOUNDS = {
    "efficiency": (0.05, 1.0),
    "all_reduce.efficiency": (0.05, 1.25),
    "ramp_k": (1, 4000),
    "ramp_keys": (1, 8000),
    "tail_waves": (0.01, 2),
    "latency_us": (0.5, 500),
    "hop_us": (0.01, 50),
    "ramp_us": (0.01, 100),
    "few_peers": (0.01, 1.2),
    "grouped": (0.6, 1.0),
    "group_latency_us": (0.1, 30),
    "link_blend": (1, 20),
    "ns_standard": (0.2, 1.0),
    "ns_symmetric": (0.2, 1.0),
}
GEMM_PARAMETERS = ("efficiency", "ramp_k", "tail_waves", "latency_us")

# The benchmark's nuisance parameter: see `Timing`.
NUISANCE_BOUNDS = (0.5, 30)
NUISANCE_START = 2

OUTLIER_LOG_ERROR = 0.05  # where the robust loss turns from quadratic to linear
SMALLEST_START = 1e-3  # stands in for a value of zero, which has no log


class CurveFit(NamedTuple):
    """New values under dotted keys of `curves`, and the mean absolute relative error on the `rows` timings."""

    values: dict[str, float]
    rows: int
    error_before: float
    error_after: float


def bounds(key: str) -> tuple[float, float]:
    """The range in which a dotted key of `curves` may be fitted. A key that has none raises KeyError."""
    parts = key.split(".")
    last_two = ".".join(parts[-2:])
    if last_two in BOUNDS:
        return BOUNDS[last_two]
    return BOUNDS[parts[-1]]


def rounded(value: float) -> float:
    """To four significant figures, as fitted values are stored."""
    return float(f"{value:.4g}")


def with_curves(system: System, values: dict[str, float]) -> System:
    """A copy of the system with new values under dotted keys of its `curves`."""
    tree = system.curves.model_dump()
    for key, value in values.items():
        tree = merged(tree, nested(key, value))
    return system.model_copy(update={"curves": Curves.model_validate(tree)})


def fit(
    systems: dict[str, System], keys: Sequence[str], timings: Sequence[Timing], prior_weight: float = 0.02
) -> CurveFit:
    """Fit the dotted `keys` of `curves` to the timings. If those are of several `systems`, all share the new values.

    This is bounded least squares on log time, with a robust (soft L1) loss so that outliers count for little. The
    variables are the logs of the keys and, last, of the benchmark's nuisance parameter. Each has a prior at its present
    value: a residual of `prior_weight` times its log change.
    """
    present = flattened(systems[timings[0].system].curves.model_dump())
    start_values = [max(present[key], SMALLEST_START) for key in keys]
    log_low, log_high = np.log([*map(bounds, keys), NUISANCE_BOUNDS]).T
    log_start = np.log([*start_values, NUISANCE_START])
    log_start = np.clip(log_start, log_low + 1e-6, log_high - 1e-6)  # the solver starts strictly inside its bounds
    system_names = {timing.system for timing in timings}

    def log_errors(log_values: FloatArray) -> FloatArray:
        *values, nuisance = np.exp(log_values).tolist()
        changes = dict(zip(keys, values, strict=True))
        benches = {name: Bench(with_curves(systems[name], changes)) for name in system_names}
        ratios = [timing.predict(benches[timing.system], nuisance) / timing.seconds for timing in timings]
        return np.log(ratios)

    def residuals(log_values: FloatArray) -> FloatArray:
        prior = prior_weight * (log_values - log_start)
        return np.concatenate([log_errors(log_values), prior])

    def mean_error(log_values: FloatArray) -> float:
        relative_errors = np.expm1(log_errors(log_values))
        return float(np.abs(relative_errors).mean())

    log_best = least_squares(
        residuals,
        log_start,
        bounds=(log_low, log_high),
        loss="soft_l1",
        f_scale=OUTLIER_LOG_ERROR,
        xtol=1e-5,
    ).x
    # The error before takes the fitted nuisance parameter too, so that the two errors differ only by the curve.
    log_before = np.append(log_start[:-1], log_best[-1])
    return CurveFit(
        values={key: rounded(math.exp(log_value)) for key, log_value in zip(keys, log_best[:-1], strict=True)},
        rows=len(timings),
        error_before=mean_error(log_before),
        error_after=mean_error(log_best),
    )
