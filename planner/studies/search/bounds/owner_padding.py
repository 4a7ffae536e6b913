"""The padding that keeps Muon's matrices whole under ZeRO-1. It belongs to a chunk, and so is no load of a block."""

from collections.abc import Hashable

import numpy as np

from planner.spec.dtypes import BF16, DTYPE_BYTES
from planner.spec.scenario import Training
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.stages import Blocks, PipelineCut
from planner.studies.search.space import Branch, Space, Widths
from planner.workload.blocks import BlockKind, is_bucketed
from planner.workload.owner_buckets import padding_elements


class OwnerPadding:
    def __init__(self, kinds: list[BlockKind], training: Training) -> None:
        self._params = [tuple(kind.trained_params(training)) for kind in kinds]
        self._elements: dict[Hashable, int] = {}

    def by_stage(self, space: Space, branch: Branch, cut: PipelineCut) -> Array:
        """The bytes that it adds to the weights and the gradients, by stage and widths."""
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
                job = space.job(branch, branch.shapes[0], **widths._asdict())
                self._elements[key] = padding_elements(job, [self._params[kind] for kind in blocks], routed, bucketed)
            total += self._elements[key]
        return total
