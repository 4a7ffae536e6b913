"""The screen: prune whole branches, bound every other layout in NumPy, and keep those that might win."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from planner.spec.scenario import Scenario
from planner.studies.common.workers import parallel_map
from planner.studies.search.bounds.cache import LoadCache
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.pipeline import LayoutGrid
from planner.studies.search.candidates import (
    AXES,
    BATCH_AXES,
    BRANCH_AXES,
    MEMORY,
    METRICS,
    PIPELINE_AXES,
    SHARD_AXES,
    TIME,
    Candidates,
    Codes,
    Indices,
    Limits,
)
from planner.studies.search.space import Branch, PipelineChoice, Shape, Space, Widths

# While nothing fits, layouts are kept whose memory bound is within this factor of the lowest so far.
NEAR_MISS_FACTOR = 1.1
# The memory limit is cut into equal bands, and each band keeps its fastest layouts.
MEMORY_BANDS = 10
MAX_PER_BAND = 100_000


def screen(
    space: Space,
    loads: LoadCache,
    limits: Limits,
    keep_near_misses: bool = False,
    parallel: bool = False,
) -> Candidates:
    """The layouts whose lower bounds are within the limits.

    With `keep_near_misses`, those that need the least memory are kept even if nothing fits.
    Each TP degree has ops of its own, so it is screened apart, and the answer is the same on any number of cores.
    """
    tps = list(dict.fromkeys(branch.tp for branch in space.branches()))
    if parallel:
        parts = parallel_map(partial(_screen_in_worker, space.scenario, limits, keep_near_misses), tps, heavy=True)
    else:
        parts = (_Screen(space, loads, limits, keep_near_misses).run(tp) for tp in tps)
    kept = _KeptLayouts(limits, keep_near_misses)
    for part in parts:
        kept.merge(part)
    return kept.candidates()


def _screen_in_worker(scenario: Scenario, limits: Limits, keep_near_misses: bool, tp: int) -> Candidates:
    space = Space(scenario)
    return _Screen(space, LoadCache(space), limits, keep_near_misses).run(tp)


class _KeptLayouts:
    """The layouts that have passed so far, in batches, and capped in number by `trim`."""

    def __init__(self, limits: Limits, keep_near_misses: bool) -> None:
        self.limit_gib = limits.memory_gib
        self.cutoff_gib = math.inf if keep_near_misses else limits.memory_gib
        self.screened = 0
        self.best_dropped_s = math.inf
        self.added_since_trim = 0
        self._code_of: dict[str, dict[Any, int]] = {axis: {} for axis in AXES}
        self._codes: list[Codes] = [np.empty((len(AXES), 0), np.int16)]
        self._bounds: list[Array] = [np.empty((len(METRICS), 0))]

    def code(self, axis: str, value: object) -> int:
        """A value's code on an axis. Values are numbered as they are first seen."""
        code_of = self._code_of[axis]
        return code_of.setdefault(value, len(code_of))

    def encode(self, axis: str, values: Sequence[object]) -> Codes:
        return np.array([self.code(axis, value) for value in values], np.int16)

    def add(self, codes: Codes, bounds: Array) -> None:
        self._codes.append(codes)
        self._bounds.append(bounds)
        self.added_since_trim += codes.shape[1]

    def merge(self, part: Candidates) -> None:
        """Add another screen's candidates, which number their values differently."""
        self.screened += part.screened
        self.best_dropped_s = min(self.best_dropped_s, part.best_dropped_s)
        self.cutoff_gib = min(self.cutoff_gib, part.cutoff_gib)
        if not len(part):
            return
        rows = []
        for axis, their_codes in zip(AXES, part.codes, strict=True):
            our_codes = self.encode(axis, part.values[axis])
            rows.append(our_codes[their_codes])
        self.add(np.array(rows), part.bounds)

    def trim(self) -> None:
        """Join the batches, and drop what is over the cutoff or beyond the room in its band of memory."""
        codes = np.concatenate(self._codes, axis=1)
        bounds = np.concatenate(self._bounds, axis=1)
        keep = bounds[MEMORY] <= self.cutoff_gib
        over_limit = MEMORY_BANDS  # one more band, for the near misses
        bands = np.minimum(bounds[MEMORY] / self.limit_gib * MEMORY_BANDS, over_limit).astype(int)
        for band in range(over_limit + 1):
            members = np.flatnonzero(keep & (bands == band))
            if len(members) <= MAX_PER_BAND:
                continue
            if band == over_limit:
                dropped = _surplus(members, bounds[MEMORY])
            else:
                dropped = _surplus(members, bounds[TIME])
                self.best_dropped_s = min(self.best_dropped_s, bounds[TIME, dropped].min())
            keep[dropped] = False
        self._codes = [codes[:, keep]]
        self._bounds = [bounds[:, keep]]
        self.added_since_trim = 0

    def candidates(self) -> Candidates:
        self.trim()
        return Candidates(
            values={axis: list(code_of) for axis, code_of in self._code_of.items()},
            codes=self._codes[0],
            bounds=self._bounds[0],
            screened=self.screened,
            best_dropped_s=self.best_dropped_s,
            cutoff_gib=self.cutoff_gib,
        )


def _surplus(members: Indices, costs: Array) -> Indices:
    """All of a band's members but the `MAX_PER_BAND` with the lowest costs."""
    order = np.argpartition(costs[members], MAX_PER_BAND)
    return members[order[MAX_PER_BAND:]]


class _GridRows(NamedTuple):
    """The rows of a grid of layouts: each shape with each recompute policy."""

    shapes: list[Shape]
    ops: Array
    """The loads of their ops, by kind of block, column of loads, and row."""
    microbatches: Array


class _Screen:
    """The screen of one TP degree."""

    def __init__(self, space: Space, loads: LoadCache, limits: Limits, keep_near_misses: bool) -> None:
        self.space = space
        self.loads = loads
        self.limits = limits
        self.kept = _KeptLayouts(limits, keep_near_misses)

    def run(self, tp: int) -> Candidates:
        for state_gib, branch, widths in self._branches_by_state(tp):
            if state_gib > self.kept.cutoff_gib:
                break
            for pipeline, rows in self._pipelines(branch):
                self._screen_grid(branch, pipeline, rows, widths)
            if self.kept.added_since_trim > MEMORY_BANDS * MAX_PER_BAND:
                self.kept.trim()
        return self.kept.candidates()

    def _branches_by_state(self, tp: int) -> list[tuple[float, Branch, Widths]]:
        """The legal branches with their shard widths, by the least weights and optimizer state that a GPU can hold."""
        branches = []
        for branch in self.space.branches():
            if branch.tp != tp:
                continue
            widths = self.space.shard_widths(branch)
            if widths:
                state_gib = self.loads.least_state_gib(self.space, branch, widths[-1])
                branches.append((state_gib, branch, widths))
        return sorted(branches, key=lambda entry: entry[0])

    def _pipelines(self, branch: Branch) -> Iterator[tuple[PipelineChoice, _GridRows]]:
        """Each pipeline of a branch, with its rows. Pipelines that have the same ops and shapes share them."""
        space = self.space
        supported = [shape for shape in branch.shapes if space.framework_runs(branch, shape)]
        known_rows: dict[tuple[object, ...], _GridRows] = {}
        for pipeline in space.pipelines(branch.pp):
            shapes = [shape for shape in supported if space.pipeline_runs(branch.pp, pipeline, shape.microbatches)]
            if not shapes:
                continue
            key = (self.loads.paired(branch, pipeline), *shapes)
            if key not in known_rows:
                known_rows[key] = self._grid_rows(branch, pipeline, shapes)
            if known_rows[key].shapes:
                yield pipeline, known_rows[key]

    def _grid_rows(self, branch: Branch, pipeline: PipelineChoice, shapes: list[Shape]) -> _GridRows:
        """The rows for these shapes, less those whose ops alone take longer than the limit."""
        ops = np.array([self.loads.ops(self.space, branch, shape, pipeline) for shape in shapes])
        model_passes_per_gpu = [shape.microbatches / branch.pp for shape in shapes]
        fast_enough = self.loads.least_passes_s(ops) * model_passes_per_gpu <= self.limits.time_s
        shapes = list(compress(shapes, fast_enough))
        ops = ops[fast_enough]

        _, kinds, columns, policies = ops.shape
        ops_by_row = ops.transpose(1, 2, 0, 3).reshape(kinds, columns, len(shapes) * policies)
        microbatches = np.repeat([float(shape.microbatches) for shape in shapes], policies)
        return _GridRows(shapes, ops_by_row, microbatches)

    def _screen_grid(self, branch: Branch, pipeline: PipelineChoice, rows: _GridRows, widths: Widths) -> None:
        """Bound a grid that has a column for each pair of shard widths, and keep the layouts that pass.

        The cheapest bounds come first, and each narrows the grid for the next.
        """
        kept = self.kept
        stages = self.loads.stages(branch.pp, pipeline)
        sharding = self.loads.sharding(self.space, branch, widths)
        paired = self.loads.paired(branch, pipeline)

        # Stored state and the optimizer step depend on the column alone.
        update_s = stages.update_s(sharding)
        state_fits = stages.state_gib(sharding) <= kept.cutoff_gib
        live_columns = np.flatnonzero(state_fits & (update_s <= self.limits.update_s))
        if not len(live_columns):
            return
        sharding = sharding[..., live_columns]
        update_s = update_s[live_columns]

        memory_gib = stages.memory_gib(LayoutGrid(rows.ops, sharding, rows.microbatches, paired))
        kept.screened += memory_gib.size
        near_miss_gib = NEAR_MISS_FACTOR * memory_gib.min()
        kept.cutoff_gib = min(kept.cutoff_gib, max(self.limits.memory_gib, near_miss_gib))
        live_rows = np.flatnonzero(memory_gib.min(axis=1) <= kept.cutoff_gib)
        if not len(live_rows):
            return
        memory_gib = memory_gib[live_rows]

        grid = LayoutGrid(rows.ops[..., live_rows], sharding, rows.microbatches[live_rows], paired)
        time_s = stages.passes_s(grid) + update_s
        row, column = np.nonzero((memory_gib <= kept.cutoff_gib) & (time_s <= self.limits.time_s))
        codes = self._codes(branch, pipeline, rows.shapes, widths, live_rows[row], live_columns[column])
        kept.add(codes, np.array([memory_gib[row, column], time_s[row, column], update_s[column]]))

    def _codes(
        self,
        branch: Branch,
        pipeline: PipelineChoice,
        shapes: list[Shape],
        widths: Widths,
        rows: Indices,
        columns: Indices,
    ) -> Codes:
        """The codes of the layouts at these rows and columns of a grid."""
        kept = self.kept
        policies = self.space.policies
        shape_indices, policy_indices = np.divmod(rows, len(policies))
        codes = np.empty((len(AXES), len(rows)), np.int16)
        for axis in BRANCH_AXES:
            codes[AXES.index(axis)] = kept.code(axis, getattr(branch, axis))
        for axis in PIPELINE_AXES:
            codes[AXES.index(axis)] = kept.code(axis, getattr(pipeline, axis))
        for axis in BATCH_AXES:
            values = [getattr(shape, axis) for shape in shapes]
            codes[AXES.index(axis)] = kept.encode(axis, values)[shape_indices]
        codes[AXES.index("recompute")] = kept.encode("recompute", policies)[policy_indices]
        for side, axis in enumerate(SHARD_AXES):
            values = [pair[side] for pair in widths]
            codes[AXES.index(axis)] = kept.encode(axis, values)[columns]
        return codes
