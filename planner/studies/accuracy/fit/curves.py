"""Fitting a system's curves to measured kernels and collectives."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from planner.files.tree import flattened, merged, nested
from planner.spec.system import Curves, System
from planner.studies.accuracy.data.microbench import Bench, Timing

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
GEMM_KEYS = ("efficiency", "ramp_k", "tail_waves", "latency_us")


class Fitted(NamedTuple):
    """New values under dotted keys of `curves`, and the mean absolute relative error before and after."""

    values: dict[str, float]
    rows: int
    before: float
    after: float


def bounds(key: str) -> tuple[float, float]:
    return BOUNDS.get(".".join(key.split(".")[-2:])) or BOUNDS[key.rpartition(".")[2]]


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def with_curves(system: System, values: dict[str, float]) -> System:
    tree = system.curves.model_dump()
    for key, value in values.items():
        tree = merged(tree, nested(key, value))
    return system.model_copy(update={"curves": Curves.model_validate(tree)})


def fit(systems: dict[str, System], keys: Sequence[str], timings: Sequence[Timing], pull: float = 0.02) -> Fitted:
    """Least squares on log time, robust to outliers, with each constant pulled toward its present value."""
    current = flattened(systems[timings[0].system].curves.model_dump())
    low, high = np.log([*map(bounds, keys), (0.5, 30)]).T  # the last constant is the benchmark's own, and is not kept
    start = np.clip(np.log([*(max(current[key], 1e-3) for key in keys), 2]), low + 1e-6, high - 1e-6)
    names = {timing.system for timing in timings}

    def misses(x: Any) -> Any:
        *values, own = np.exp(x).tolist()
        changes = dict(zip(keys, values, strict=True))
        benches = {name: Bench(with_curves(systems[name], changes)) for name in names}
        return np.log([timing.predict(benches[timing.system], own) / timing.seconds for timing in timings])

    def residuals(x: Any) -> Any:
        return np.concatenate([misses(x), pull * (x - start)])

    best = least_squares(residuals, start, bounds=(low, high), loss="soft_l1", f_scale=0.05, xtol=1e-5).x
    before, after = (float(np.abs(np.expm1(misses(x))).mean()) for x in (np.append(start[:-1], best[-1]), best))
    return Fitted({key: rounded(math.exp(x)) for key, x in zip(keys, best, strict=False)}, len(timings), before, after)
