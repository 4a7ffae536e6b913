"""The layouts that pass the screen, held as arrays, since there can be a million of them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.sim.result import Result
from planner.studies.search.bounds.columns import Array

BRANCH_AXES = ("variant", "tp", "etp", "ep", "pp", "sharding")
PIPELINE_AXES = ("schedule", "vpp")
BATCH_AXES = ("cp", "micro_batch")
SHARD_AXES = ("dense_shard", "expert_shard")
AXES = (*BRANCH_AXES, *PIPELINE_AXES, *BATCH_AXES, "recompute", *SHARD_AXES)

Codes = NDArray[np.int16]
"""A row for each of `AXES` and a column for each layout: the index of the layout's value on that axis."""
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


class Limits(NamedTuple):
    """The three metrics of a layout: memory on a GPU, step time and optimizer step time. Or a limit on each."""

    memory_gib: float
    time_s: float = math.inf
    update_s: float = math.inf


# The rows of an array that has a value for each metric.
METRICS = range(len(Limits._fields))
MEMORY, TIME, UPDATE = METRICS


def needs(result: Result) -> Limits:
    """The tightest limits that a simulated layout meets."""
    return Limits(result.memory.needed_gib, result.step.time_s, result.optimizer.time_s)


def within(result: Result, limits: Limits) -> bool:
    return all(need <= limit for need, limit in zip(needs(result), limits, strict=True))


def time_then_memory(result: Result) -> tuple[float, float]:
    """The key that sorts layouts fastest first, and the smaller first of two that are as fast."""
    return result.step.time_s, result.memory.needed_gib


def columns_within(metrics: Array, limits: Limits) -> Mask:
    """For each layout, whether all its metrics are within the limits."""
    return np.asarray((metrics <= np.array(limits)[:, None]).all(axis=0))


@dataclass
class Candidates:
    """Layouts and their lower bounds, with a column for each layout."""

    values: dict[str, list[Any]]
    """For each axis, the values that `codes` index."""
    codes: Codes
    bounds: Array
    """A row for each metric."""
    screened: int
    """How many layouts were bounded, whether or not they were kept."""
    best_dropped_s: float
    """The lowest bound on step time among the layouts that there was no room to keep."""
    cutoff_gib: float
    """Layouts with a higher bound on memory were not kept."""

    def __len__(self) -> int:
        return int(self.codes.shape[1])

    def settings(self, index: int) -> dict[str, Any]:
        """One layout's value on each axis that applies to it."""
        codes = self.codes[:, index]
        values = {axis: self.values[axis][code] for axis, code in zip(AXES, codes, strict=True)}
        settings = dict(values.pop("variant"))
        for axis, value in values.items():
            if value is not None:
                settings[axis] = value
        return settings

    def log2_of(self, axis: str) -> Array:
        """For each layout, the base-2 logarithm of its value on a numeric axis."""
        codes = self.codes[AXES.index(axis)]
        logs: Array = np.log2(self.values[axis])[codes]
        return logs

    def group_ids(self, axes: tuple[str, ...]) -> NDArray[np.unsignedinteger]:
        """A number for each layout, which two layouts share if they agree on all of `axes`."""
        rows = tuple(self.codes[AXES.index(axis)] for axis in axes)
        sizes = [max(1, len(self.values[axis])) for axis in axes]
        narrowest = np.min_scalar_type(math.prod(sizes))  # NumPy sorts narrow integers in linear time
        return np.asarray(np.ravel_multi_index(rows, sizes), dtype=narrowest)

    def same_as(self, index: int, except_on: tuple[str, ...]) -> Mask:
        """For each layout, whether it equals the one at `index` on all the other axes."""
        rows = [row for row, axis in enumerate(AXES) if axis not in except_on]
        return np.asarray((self.codes[rows] == self.codes[rows, index, None]).all(axis=0))
