"""The padding that keeps Muon's matrices whole under ZeRO-1. It belongs to a chunk, and so is no load of a block."""

from collections.abc import Hashable
from functools import lru_cache

import numpy as np

from planner.mesh.job import Job
from planner.spec.dtypes import BF16, DTYPE_BYTES
from planner.spec.scenario import Training
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.stages import Blocks, PipelineCut, StageTable
from planner.studies.search.space import Branch, Space, Widths
from planner.workload.blocks import BlockKind, is_bucketed
from planner.workload.owner_buckets import padding_elements

JOBS_KEPT = 64
CUTS_KEPT = 1024


def _job_with(space: Space, branch: Branch, widths: Widths) -> Job:
    return space.job(branch, branch.shapes[0], **widths._asdict())


class OwnerPadding:
    def __init__(self, kinds: list[BlockKind], training: Training) -> None:
        self._params = [tuple(kind.trained_params(training)) for kind in kinds]
        self._elements: dict[Hashable, int] = {}
        self._job = lru_cache(JOBS_KEPT)(_job_with)
        self._of_cut = lru_cache(CUTS_KEPT)(self._of_cut_afresh)

    def by_stage(self, space: Space, branch: Branch, table: StageTable) -> Array:
        """The bytes that it adds to the weights and the gradients, by the table's stage and widths."""
        by_cut = zip(table.cuts, table.stages, strict=True)
        return np.concatenate([self._of_cut(space, branch, cut)[stages] for cut, stages in by_cut])

    def _of_cut_afresh(self, space: Space, branch: Branch, cut: PipelineCut) -> Array:
        schedule, scenario = cut.schedule, space.scenario
        chunks = [(blocks, is_bucketed(scenario, chunk)) for chunk, blocks in enumerate(cut.blocks)]
        by_widths = {
            chunk: [self._of_chunk(space, branch, widths, *chunk) for widths in space.shard_widths(branch)]
            for chunk in set(chunks)
        }
        by_chunk = np.array([by_widths[chunk] for chunk in chunks], float)
        by_stage = np.array([by_chunk[schedule.held_chunks(stage)].sum(axis=0) for stage in range(schedule.pp)])
        return np.asarray(by_stage * (BF16 + DTYPE_BYTES[scenario.stack.grad_dtype]))

    def _of_chunk(self, space: Space, branch: Branch, widths: Widths, blocks: Blocks, bucketed: bool) -> int:
        total = 0
        for routed, degrees in ((False, branch.tp), (True, (branch.etp, branch.ep))):
            key = degrees, widths[routed], blocks, bucketed
            if key not in self._elements:
                job = self._job(space, branch, widths)
                self._elements[key] = padding_elements(job, [self._params[kind] for kind in blocks], routed, bucketed)
            total += self._elements[key]
        return total
