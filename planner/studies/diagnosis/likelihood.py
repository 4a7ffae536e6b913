"""How likely the measurements are, if a step really takes what some explanation says. All in logs."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from planner.sim.result import Result
from planner.studies.diagnosis.responses import Array
from planner.studies.diagnosis.result import Parts
from planner.studies.step.lead import DEGREES_OF_FREEDOM, HALF_WIDTH_IN_T
from planner.studies.step.leaning import leaning, shipped_error_model

TIMING_NOISE = 0.01  # assumed: of a median step time, between two launches
LINK_SCALE = 0.12  # assumed: of the log of a link's rate in nccl-tests, against our curve
TEST_MISSES_FAULT = 0.1  # assumed: the chance that a test ran on other nodes, or in another environment
PART_SCALE = 0.2  # assumed: of the log of a part's share of a traced step
PART_FLOOR = 0.05  # of the step, added to each share so that a small part's ratio counts for little


def student_t(errors: Array, scatter: Array) -> Array:
    """The density of each row of `errors` under the multivariate t with this scatter matrix."""
    count, freedom = len(scatter), DEGREES_OF_FREEDOM
    distances = (errors * np.linalg.solve(scatter, errors.T).T).sum(axis=1)
    constant = math.lgamma((freedom + count) / 2) - math.lgamma(freedom / 2) - count / 2 * math.log(freedom * math.pi)
    log_determinant = np.linalg.slogdet(scatter)[1]
    return np.asarray(constant - log_determinant / 2 - (freedom + count) / 2 * np.log1p(distances / freedom))


def independent_t(errors: Array, scale: float) -> Array:
    """The density of each row, if its columns err independently."""
    each = student_t(errors.reshape(-1, 1), np.array([[scale**2]]))
    return np.asarray(each.reshape(errors.shape).sum(axis=1))


class OwnError:
    """The planner's joint error on some runs: a level that they share, and each run's distance from it.

    The pairs' intervals give the distances, and the level has what is left of the steps' own intervals. The two kinds
    were fitted apart, and may leave it nothing. So it is never surer than the mean of independent errors would be.
    """

    def __init__(self, results: Sequence[Result]) -> None:
        count = len(results)
        leanings = [leaning(result) for result in results]
        apart = np.zeros((count, count))
        for i, j in combinations(range(count), 2):
            half_width = shipped_error_model().half_width(leanings[i], leanings[j])
            apart[i, j] = apart[j, i] = (half_width / HALF_WIDTH_IN_T) ** 2
        centring = np.eye(count) - 1 / count
        values, vectors = np.linalg.eigh(-centring @ apart @ centring / 2)
        distances = (vectors * (np.maximum(values, 0) + TIMING_NOISE**2)) @ vectors.T
        own = fmean((step.half_width / HALF_WIDTH_IN_T) ** 2 for step in leanings)
        level = max(own - np.trace(distances) / count, own / count)
        self.scatter = distances + level

    def density(self, errors: Array) -> Array:
        """`errors` has a row of log(measured / expected) for each explanation."""
        return student_t(errors, self.scatter)


def of_links(speeds: Array, healthy_speeds: Array) -> Array:
    """`speeds` are the tested links' rates over those that each explanation expects."""
    shows = independent_t(np.log(speeds), LINK_SCALE) + math.log(1 - TEST_MISSES_FAULT)
    misses = independent_t(np.log(healthy_speeds), LINK_SCALE) + math.log(TEST_MISSES_FAULT)
    return np.asarray(np.logaddexp(shows, misses))


def of_trace(measured_s: Parts, expected_s: Array) -> Array:
    """Only the shares count, since the step time is counted with its run. Unclassed kernels count as memory-bound."""
    classed = measured_s._replace(memory_bound=measured_s.memory_bound + measured_s.unclassed, unclassed=0.0)
    measured = np.array(classed) / sum(classed)
    expected = expected_s / expected_s.sum(axis=1, keepdims=True)
    return independent_t(np.log((measured + PART_FLOOR) / (expected + PART_FLOOR)), PART_SCALE)
