"""DualPipeV (Sea AI Lab's cut-in-half of DualPipe, in DeepSeek's DualPipe repository).

The chunks lie in a V: down the stages and back up again. Each stage does what it would in the first half of a
DualPipe of 2·pp stages: the same bubble and activations, on half the stages and with one copy of the weights.
"""

from collections.abc import Iterator

from planner.mesh.schedules.base import Action, Schedule, Shortfall
from planner.mesh.schedules.dualpipe import ChunkPasses, eight_phases


class DualPipeV(Schedule):
    name = "dualpipe-v"
    fixed_vpp = 2

    def order(self, stage: int, microbatches: int, paired: bool) -> Iterator[Action]:
        down, up = (ChunkPasses(chunk, range(microbatches)) for chunk in self.owned_chunks(stage))
        return eight_phases(down, up, from_end=stage, to_middle=self.pp - 1 - stage)

    def stage_of(self, chunk: int, microbatch: int) -> int:
        return min(chunk, self.chunks - 1 - chunk)

    def pairs_microbatches(self, stack_overlaps_by_microbatch: bool) -> bool:
        return True

    def late_weight_passes(self, stage: int) -> int:
        return stage + 1

    def shortfall(self, microbatches: int) -> Shortfall | None:
        least = 2 * self.pp
        if microbatches >= least:
            return None
        return Shortfall(f"dualpipe-v needs at least 2·pp = {least} microbatches a flush", least)

    def microbatches_to_hold_all_gradients(self) -> float:
        return 2 * self.pp
