"""How far the bounds have fallen short of the simulations so far, as a guide to which layout to simulate next.

A Gaussian process over the axes: layouts that are alike have like gaps. It orders the candidates and nothing else.
"""

import math
from typing import Any

import numpy as np

from planner.studies.search.bounds.resource_loads import Array
from planner.studies.search.screen import AXES, Codes

# The correlation that is left after one step along an axis: another name, or a doubling.
ALIKE = dict.fromkeys(AXES, 0.75) | {"schedule": 0.4, "vpp": 0.85, "dense_shard": 0.99, "expert_shard": 0.98}
COMMON, ALONE = 0.3, 0.06  # the variance that all layouts share, and that one axis explains, over that of all axes
# For the log gaps in memory, step time and update time:
SPREAD = np.array([[0.02], [0.05], [0.1]])  # their spread before anything is known
MOST = np.array([0.3, 0.3, 1.5])  # a layout that is worse than its bound by more than this says no more
REMEMBERED = 150  # simulations


def _alike(axis: str, a: object, b: object) -> float:
    steps = abs(math.log2(a / b)) if isinstance(a, int) and isinstance(b, int) else float(a != b)
    return float(ALIKE[axis] ** steps)


class Surrogate:
    def __init__(self, values: dict[str, list[Any]]) -> None:
        self.tables = [np.array([[_alike(axis, a, b) for b in values[axis]] for a in values[axis]]) for axis in AXES]
        self.seen: list[Codes] = []
        self.logs, self.inverse = np.empty((3, 0)), np.empty((0, 0))

    def learn(self, codes: Codes, ratios: Array) -> None:
        if len(self.seen) < REMEMBERED:
            self.seen.append(codes)
            self.logs = np.column_stack([self.logs, np.minimum(np.log(ratios), MOST)])
            among = np.array([self.covariance(one, np.array(self.seen).T) for one in self.seen])
            self.inverse = np.linalg.inv(among + 1e-3 * np.eye(len(among)))

    def covariance(self, one: Codes, many: Codes) -> Array:
        alike = np.array([table[code].take(row) for table, code, row in zip(self.tables, one, many, strict=True)])
        covariance: Array = COMMON + ALONE * alike.sum(axis=0) + alike.prod(axis=0)
        return covariance

    def rough(self, many: Codes) -> Array:
        """The log gaps by each axis alone, which is cheap enough for every candidate."""
        weights = self.logs @ self.inverse
        gaps = np.zeros((3, many.shape[1])) + COMMON * weights.sum(axis=1)[:, None]
        for table, seen, row in zip(self.tables, np.array(self.seen).T, many, strict=False):
            gaps += (ALONE * weights @ table[seen]).take(row, axis=1)
        return np.asarray(np.maximum(gaps, 0))

    def hopeful(self, covariances: list[Array]) -> Array:
        """The log gaps less one standard error, for the candidates that have these covariances with what was seen."""
        if not covariances:
            return np.zeros((3, 1))
        leaning = self.inverse @ (known := np.array(covariances))
        unknown = np.maximum(1 + COMMON + ALONE * len(AXES) - (leaning * known).sum(axis=0), 0)
        return np.asarray(np.maximum(self.logs @ leaning - SPREAD * np.sqrt(unknown), 0))
