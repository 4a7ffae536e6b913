"""Going through a space: pruning whole branches, bounding the rest, and keeping the layouts that might win."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.spec.scenario import Scenario
from planner.studies.common.workers import each
from planner.studies.search.bounds.cache import LoadCache
from planner.studies.search.bounds.pipeline import LayoutGrid
from planner.studies.search.bounds.resource_loads import Array
from planner.studies.search.space import Branch, PipelineChoice, Shape, Space, Widths

# Layouts of one family differ only in the last two.
AXES = (
    *("variant", "tp", "etp", "ep", "pp", "sharding", "schedule", "vpp"),
    *("cp", "micro_batch", "recompute", "dense_shard", "expert_shard"),
)
NEAR = 1.1  # while nothing fits, layouts this close to the least memory so far are kept
BANDS, KEPT = 10, 100_000  # the fastest candidates that are kept in each tenth of the memory limit

Codes = NDArray[np.int16]


class Limits(NamedTuple):
    memory_gib: float
    time_s: float = math.inf
    update_s: float = math.inf


MEMORY, TIME, UPDATE = range(3)


@dataclass
class Candidates:
    """A column for each layout: on each axis the place of its value in `values`, and its bound on each of `Limits`."""

    values: dict[str, list[Any]]
    codes: Codes
    bounds: Array
    screened: int
    dropped_s: float  # the least time bound of those that there was no room to keep
    most_gib: float  # that a memory bound could be

    def settings(self, index: int) -> dict[str, Any]:
        values = {axis: self.values[axis][code] for axis, code in zip(AXES, self.codes[:, index], strict=True)}
        return dict(values.pop("variant")) | {axis: value for axis, value in values.items() if value is not None}


def screen(space: Space, tables: LoadCache, limits: Limits, near: bool = False, parallel: bool = False) -> Candidates:
    """The layouts whose bounds are within the limits and, with `near`, those that need the least memory.

    Each TP degree has ops of its own, so it is screened apart, and the answer is the same on any number of cores.
    """
    whole, tps = _Screen(space, tables, limits, near), list(dict.fromkeys(b.tp for b in space.branches()))
    if parallel:
        parts = each(partial(_screen_afresh, space.scenario, limits, near), tps, heavy=True)
    else:
        parts = (_Screen(space, tables, limits, near).of_degree(tp) for tp in tps)
    for part in parts:
        whole.add(part)
    return whole.candidates()


def _screen_afresh(scenario: Scenario, limits: Limits, near: bool, tp: int) -> Candidates:
    space = Space(scenario)
    return _Screen(space, LoadCache(space), limits, near).of_degree(tp)


class _Screen:
    def __init__(self, space: Space, tables: LoadCache, limits: Limits, near: bool) -> None:
        self.space, self.tables, self.limits = space, tables, limits
        self.most_gib = math.inf if near else limits.memory_gib
        self.places: dict[str, dict[Any, int]] = {axis: {} for axis in AXES}
        self.found: list[tuple[Codes, Array]] = [(np.empty((len(AXES), 0), np.int16), np.empty((3, 0)))]
        self.screened, self.dropped_s = 0, math.inf

    def candidates(self) -> Candidates:
        values = {axis: list(places) for axis, places in self.places.items()}
        return Candidates(values, *self._thinned(), self.screened, self.dropped_s, self.most_gib)

    def add(self, part: Candidates) -> None:
        self.screened, self.dropped_s = self.screened + part.screened, min(self.dropped_s, part.dropped_s)
        self.most_gib = min(self.most_gib, part.most_gib)
        if part.codes.size:
            places = [self._codes((axis,), [(value,) for value in part.values[axis]])[0] for axis in AXES]
            codes = [place.astype(np.int16)[row] for place, row in zip(places, part.codes, strict=True)]
            self.found.append((np.array(codes), part.bounds))

    def of_degree(self, tp: int) -> Candidates:
        space, tables = self.space, self.tables
        branches = [(b, pairs) for b in space.branches() if b.tp == tp and (pairs := space.shard_widths(b))]
        states = [tables.least_state_gib(space, b, pairs[-1]) for b, pairs in branches]
        size = 0
        for state, (b, pairs) in sorted(zip(states, branches, strict=True), key=lambda branch: branch[0]):
            if state > self.most_gib:
                break
            for pipe, shapes, ops in self._pipes(b):
                size += self._grid(b, pairs, pipe, shapes, ops)
            if size > BANDS * KEPT:
                self.found, size = [self._thinned()], 0
        return self.candidates()

    def _pipes(self, b: Branch) -> Iterator[tuple[PipelineChoice, list[Shape], Array]]:
        """Each pipeline with the shapes that it runs, less those whose ops alone take too long."""
        made: dict[tuple[object, ...], tuple[list[Shape], Array]] = {}
        offered = [shape for shape in b.shapes if self.space.launches(b, shape)]
        for pipe in self.space.pipes(b.pp):
            shapes = [shape for shape in offered if self.space.runs(b.pp, pipe, shape.microbatches)]
            if shapes and (key := (self.tables.paired(b, pipe), *shapes)) not in made:
                ops = np.array([self.tables.ops(self.space, b, shape, pipe) for shape in shapes])
                quick = self.tables.least_passes_s(ops) * [s.microbatches / b.pp for s in shapes] <= self.limits.time_s
                made[key] = [s for s, kept in zip(shapes, quick, strict=True) if kept], _side_by_side(ops[quick])
            if shapes and made[key][0]:
                yield pipe, *made[key]

    def _codes(self, axes: tuple[str, ...], rows: list[Any]) -> Codes:
        places = [self.places[axis] for axis in axes]
        return np.array([[p.setdefault(v, len(p)) for p, v in zip(places, row, strict=False)] for row in rows]).T

    def _grid(self, b: Branch, pairs: Widths, pipe: PipelineChoice, shapes: list[Shape], ops: Array) -> int:
        """Bound shapes and policies against shard widths, and say how many layouts were kept."""
        stages, limits, policies = self.tables.stages(b.pp, pipe), self.limits, self.space.policies
        sharding, paired = self.tables.sharding(self.space, b, pairs), self.tables.paired(b, pipe)
        update = stages.update_s(sharding)
        wide = np.flatnonzero((stages.state_gib(sharding) <= self.most_gib) & (update <= limits.update_s))
        if not len(wide):
            return 0
        m = np.repeat([float(shape.microbatches) for shape in shapes], len(policies))
        memory = stages.memory_gib(LayoutGrid(ops, sharding[..., wide], m, paired))
        self.screened += memory.size
        self.most_gib = min(self.most_gib, max(limits.memory_gib, NEAR * memory.min()))
        rows = np.flatnonzero(memory.min(axis=1) <= self.most_gib)
        if not len(rows):
            return 0
        time = stages.passes_s(LayoutGrid(ops[..., rows], sharding[..., wide], m[rows], paired)) + update[wide]
        row, column = np.nonzero((memory[rows] <= self.most_gib) & (time <= limits.time_s))
        codes = np.empty((len(AXES), len(row)), np.int16)
        codes[:8] = self._codes(AXES[:8], [(b.variant, b.tp, b.etp, b.ep, b.pp, b.sharding, *pipe)])
        codes[8:10] = self._codes(AXES[8:10], shapes)[:, rows[row] // len(policies)]
        codes[10] = self._codes(AXES[10:11], [(policy,) for policy in policies])[0, rows[row] % len(policies)]
        codes[11:] = self._codes(AXES[11:], pairs)[:, wide[column]]
        self.found.append((codes, np.array([memory[rows[row], column], time[row, column], update[wide[column]]])))
        return len(row)

    def _thinned(self) -> tuple[Codes, Array]:
        codes, bounds = (np.concatenate(part, axis=1) for part in zip(*self.found, strict=True))
        keep = bounds[MEMORY] <= self.most_gib
        bands = np.minimum(bounds[MEMORY] / self.limits.memory_gib * BANDS, BANDS).astype(int)
        for band in range(BANDS + 1):  # the last is over the limit
            if len(inside := np.flatnonzero(keep & (bands == band))) > KEPT:
                dropped = inside[np.argpartition(bounds[TIME if band < BANDS else MEMORY, inside], KEPT)[KEPT:]]
                keep[dropped] = False
                self.dropped_s = min(self.dropped_s, bounds[TIME, dropped].min() if band < BANDS else math.inf)
        return codes[:, keep], bounds[:, keep]


def _side_by_side(ops: Array) -> Array:
    """From shape, kind, column and policy to kind, column, and each shape's policies in a row."""
    return ops.transpose(1, 2, 0, 3).reshape(*ops.shape[1:3], len(ops) * ops.shape[3])
