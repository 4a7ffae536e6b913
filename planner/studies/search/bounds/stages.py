"""Which blocks each stage of a pipeline has, as matrices that turn the loads of blocks into those of stages."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from planner.mesh.schedules.base import Schedule
from planner.sim.pass_runner import BackwardPart
from planner.spec.cached import cached_property
from planner.spec.scenario import Scenario
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.schedule_graph import ActionKind
from planner.workload.blocks import BlockKind, chunk_kinds
from planner.workload.pairing import in_pairs
from planner.workload.stage_layers import usual_stage_layers

SHAPE_LISTS_KEPT = 16

Blocks = tuple[int, ...]
"""Each is the index of its kind."""


class PipelineCut:
    """The model, cut into the chunks of one schedule."""

    def __init__(self, scenario: Scenario, kinds: list[BlockKind], schedule: Schedule) -> None:
        model, mtp_layers = scenario.model, scenario.training.mtp_layers
        self.schedule = schedule
        self._kinds = kinds
        self.pairs = cache(self._pairs)
        layers = usual_stage_layers(scenario, schedule.chunks)
        chunks = chunk_kinds(model, mtp_layers, layers, schedule.ends_share_a_stage)
        self.blocks = [tuple(kinds.index(kind) for kind in chunk) for chunk in chunks]
        self.counts = np.array([[chunk.count(kind) for kind in range(len(kinds))] for chunk in self.blocks], float)
        """By chunk, the blocks of each kind."""
        stages = np.array([schedule.stage_of(chunk, 0) for chunk in range(schedule.chunks)])
        self.same_stage = (stages[:, None] == stages).astype(float)
        """For two chunks, 1 if one stage owns both."""
        self._counted: dict[Hashable, Array] = {}

    def counted(self, stages: tuple[int, ...], microbatches: int, paired: bool) -> Array:
        """By field of `CountedBlocks`, stage and kind. All zero if the schedule cannot run so many microbatches."""
        schedule = self.schedule
        if not schedule.frameworks_run(microbatches) or schedule.shortfall(microbatches):
            return np.zeros((len(CountedBlocks._fields), len(stages), self.counts.shape[1]))
        key = stages, _as_good_as(schedule, microbatches, paired), paired
        if key not in self._counted:
            by_stage = [
                _counted_passes(schedule, stage, key[1], paired) @ self.counts[schedule.held_chunks(stage)]
                for stage in stages
            ]
            self._counted[key] = np.stack(by_stage, axis=1)
        return self._counted[key]

    def blocks_in(self, chunks: Sequence[int]) -> Array:
        counts: Array = self.counts[list(chunks)].sum(axis=0)
        return counts

    def with_partners(self, stage: int) -> Array:
        """By way and kind, a stage's blocks that have a partner whichever two of its chunks are paired."""
        held = [self.blocks[chunk] for chunk in self.schedule.held_chunks(stage)]
        chunks = [[kind for kind in chunk if self._kinds[kind].is_decoder] for chunk in held]
        shortest = min(map(len, chunks))
        forward = [kind for chunk in chunks for kind in chunk[:shortest]]
        backward = [kind for chunk in chunks for kind in chunk[::-1][:shortest]]
        return np.array([[way.count(kind) for kind in range(self.counts.shape[1])] for way in (forward, backward)])

    def _pairs(self, forward: Blocks, backward: Blocks) -> list[tuple[int | None, int | None]]:
        return in_pairs(forward, backward, lambda kind: self._kinds[kind].role)

    def blocks_of(self, kind: ActionKind) -> tuple[Blocks, Blocks, BackwardPart]:
        """The blocks that an action runs forward, and those that it runs backward, each in their order."""
        forward = () if kind.forward is None else self.blocks[kind.forward]
        if kind.backward is not None:
            return forward, self.blocks[kind.backward][::-1], "inputs" if kind.weights is None else "whole"
        if kind.weights is not None:
            return forward, self.blocks[kind.weights][::-1], "weights"
        return forward, (), "whole"

    def binding_stages(self) -> list[int]:
        """Of stages that hold the same blocks, the first has most activations, and the last the longest bubble."""
        alike: dict[bytes, list[int]] = {}
        for stage in self.schedule.distinct_stages():
            alike.setdefault(self.blocks_in(self.schedule.held_chunks(stage)).tobytes(), []).append(stage)
        return sorted({stage for stages in alike.values() for stage in (stages[0], stages[-1])})


class CountedBlocks(NamedTuple):
    """What depends on the number of microbatches. Each has a row for each stage, and a column for each kind."""

    in_flight: Array
    """The blocks whose activations a stage has when its first backward pass begins."""
    unpaired_forward: Array
    """Where passes are paired, the blocks that run with no partner, as the pipeline fills and drains."""
    unpaired_backward: Array


class StageTable:
    """Some stages of some pipelines. Each matrix has a row for each stage, and a column for each kind of block."""

    def __init__(self, cuts: Sequence[PipelineCut], every_stage: bool = False) -> None:
        self.cuts = cuts
        by_cut = self.stages = [list(range(cut.schedule.pp)) if every_stage else cut.binding_stages() for cut in cuts]
        self._rows = [(cut, stage) for cut, stages in zip(cuts, by_cut, strict=True) for stage in stages]
        counts = np.array([[len(stages)] for stages in by_cut])
        # By pipeline, its rows. Where it has fewer than another, the last is repeated.
        self._rows_of = counts.cumsum(axis=0) - counts + np.minimum(np.arange(counts.max()), counts - 1)
        held_chunks = [(cut, cut.schedule.held_chunks(stage)) for cut, stage in self._rows]
        schedules = [(cut.schedule, stage) for cut, stage in self._rows]

        self.held = np.array([cut.blocks_in(chunks) for cut, chunks in held_chunks])
        """The blocks whose weights it holds."""
        self.owned = np.array([cut.blocks_in(cut.schedule.owned_chunks(stage)) for cut, stage in self._rows])
        """The blocks whose optimizer state it has."""
        self.work = self.held / np.array([[schedule.copies] for schedule, _ in schedules])
        """The blocks that it runs for the mean microbatch."""
        self.earlier = np.array([cut.blocks_in(range(min(chunks))) for cut, chunks in held_chunks])
        """The blocks that the first microbatch goes through before it arrives."""
        self.largest_chunk = np.array([cut.counts[chunks].max(axis=0) for cut, chunks in held_chunks])
        self.last_chunk = np.array([cut.counts[chunks[-1]] for cut, chunks in held_chunks])
        self.first_backward = [self._nth_last_blocks(place) for place in (1, 2)]
        """The first and the second block of its first backward pass."""

        self.late_weight_passes = np.array([schedule.late_weight_passes(stage) for schedule, stage in schedules])
        self.receives = np.array([schedule.receives(stage) for schedule, stage in schedules])
        self.microbatches_to_hold_all_gradients = np.array(
            [schedule.microbatches_to_hold_all_gradients() for schedule, _ in schedules]
        )
        self._counted = cache(self._counted_afresh)
        self.counted = lru_cache(SHAPE_LISTS_KEPT)(self._counted_by_shape)

    @cached_property
    def with_partners(self) -> Array:
        """Of `work`, forward and backward, the blocks that take turns with another if their pass is paired."""
        return np.stack([cut.with_partners(stage) / cut.schedule.copies for cut, stage in self._rows], axis=1)

    def _nth_last_blocks(self, place: int) -> Array:
        blocks = np.zeros_like(self.held)
        for row, (cut, stage) in zip(blocks, self._rows, strict=True):
            chunk = cut.blocks[cut.schedule.held_chunks(stage)[-1]]
            if len(chunk) >= place:
                row[chunk[-place]] = 1
        return blocks

    def _counted_by_shape(self, microbatches: tuple[int, ...], paired: bool) -> CountedBlocks:
        """Each by stage, number of microbatches and kind of block."""
        return CountedBlocks(*np.stack([self._counted(count, paired) for count in microbatches], axis=2))

    def _counted_afresh(self, microbatches: int, paired: bool) -> Array:
        """By field of `CountedBlocks`."""
        by_cut = [
            cut.counted(tuple(stages), microbatches, paired) for cut, stages in zip(self.cuts, self.stages, strict=True)
        ]
        return np.concatenate(by_cut, axis=1)

    def by_pipeline(self, by_stage: Array) -> Array:
        """For each pipeline, the largest value among its stages, which lie along the first axis."""
        largest: Array = by_stage[self._rows_of].max(axis=1)
        return largest


def _as_good_as(schedule: Schedule, microbatches: int, paired: bool) -> int:
    """Once a pipeline is in its steady state, more microbatches change no count, unless it keeps them all."""
    least, period = schedule.steady_state(paired)
    if microbatches <= least or schedule.keeps_every_microbatch:
        return microbatches
    return least + (microbatches - least) % period


@lru_cache(maxsize=2**16)
def _counted_passes(schedule: Schedule, stage: int, microbatches: int, paired: bool) -> Array:
    """By field of `CountedBlocks`, and by the chunks that the stage holds."""
    forwards: Counter[int] = Counter()
    backwards: Counter[int] = Counter()
    for forward, backward, _, _ in schedule.actions(stage, microbatches, paired) if paired else ():
        if forward and not backward:
            forwards[forward.chunk] += 1
        elif backward and not forward:
            backwards[backward.chunk] += 1
    alone = [[passes[chunk] for chunk in schedule.held_chunks(stage)] for passes in (forwards, backwards)]
    return np.array([schedule.in_flight(stage, microbatches, paired), *alone], float)
