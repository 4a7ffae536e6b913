"""GPipe: every forward pass, and then every backward pass, so a stage keeps all the microbatches' activations."""

import math
from collections.abc import Iterator

from planner.mesh.schedules.base import Action
from planner.mesh.schedules.one_f_one_b import RoundRobin


class GPipe(RoundRobin):
    name = "gpipe"
    fixed_vpp = None
    keeps_every_microbatch = True

    def order(self, stage: int, microbatches: int, paired: bool) -> Iterator[Action]:
        return self.alternating(stage, microbatches, warmup=self.vpp * microbatches)

    def in_flight(self, stage: int, microbatches: int, paired: bool) -> list[int]:
        """All of them, without walking through a million passes to count them."""
        return [microbatches] * self.vpp

    def worth_searching(self, user_chose_vpp: bool) -> bool:
        """With several chunks to a stage, only if the user's search names vpp."""
        return self.pp > 1 and (self.vpp == 1 or user_chose_vpp)

    def microbatches_to_hold_all_gradients(self) -> float:
        return 2 if self.vpp == 1 else math.inf
