"""1F1B (PipeDream-Flush) and Megatron's interleaved 1F1B: warm up, alternate forward and backward, then drain."""

from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

from planner.mesh.schedules.base import Action, Pass, Schedule


class RoundRobin(Schedule):
    """A schedule in which rounds of pp microbatches go through each of a stage's chunks in turn."""

    def first_round(self, microbatches: int) -> int:
        """The first round also takes the microbatches that do not fill a round."""
        return min(microbatches, self.pp + microbatches % self.pp)

    def passes(self, chunks: list[int], microbatches: int) -> Iterator[Pass]:
        """Every microbatch through each of `chunks`, a round at a time."""
        start = 0
        for end in range(self.first_round(microbatches), microbatches + 1, self.pp):
            for chunk in chunks:
                for microbatch in range(start, end):
                    yield Pass(chunk, microbatch)
            start = end

    def alternating(self, stage: int, microbatches: int, warmup: int) -> Iterator[Action]:
        """`warmup` forward passes, then one forward and one backward at a time, then the backward passes left."""
        chunks = self.owned_chunks(stage)
        forwards = self.passes(chunks, microbatches)
        backwards = self.passes(chunks[::-1], microbatches)
        for forward in islice(forwards, warmup):
            yield Action(forward=forward)
        for forward in forwards:
            yield Action(forward, next(backwards))
        for backward in backwards:
            yield Action(backward=backward)

    def steady_state(self, paired: bool) -> tuple[int, int]:
        if self.vpp > 1:
            return 2 * self.pp, self.pp
        if paired:
            return 3 * self.pp, self.pp
        return self.pp + 1, self.pp

    def frameworks_run(self, microbatches: int) -> bool:
        """They interleave chunks only over whole rounds."""
        return self.vpp == 1 or microbatches % self.pp == 0

    def microbatches_to_hold_all_gradients(self) -> float:
        return 2 * self.pp if self.vpp > 1 else 2


class Interleaved(RoundRobin):
    """Several chunks to a stage, which divides the bubble by vpp."""

    name = "interleaved"
    fixed_vpp: ClassVar[int | None] = None

    def order(self, stage: int, microbatches: int, paired: bool) -> Iterator[Action]:
        later_stages = self.pp - 1 - stage
        if self.vpp == 1 and not paired:
            return self.alternating(stage, microbatches, warmup=later_stages)
        # Megatron's warm-up: two passes for each later stage, and a round through all but the last chunk.
        warmup = 2 * later_stages + (self.vpp - 1) * self.first_round(microbatches)
        if paired:
            warmup += 1  # so that the two passes of a pair belong to different microbatches
        return self.alternating(stage, microbatches, warmup)

    def pairs_microbatches(self, stack_overlaps_by_microbatch: bool) -> bool:
        return stack_overlaps_by_microbatch

    def worth_searching(self, user_chose_vpp: bool) -> bool:
        return self.pp > 1 and self.vpp > 1


class OneFOneB(Interleaved):
    """The same order with one chunk to a stage. It exchanges activations and gradients between its passes."""

    name = "1f1b"
    fixed_vpp = 1
    blocks_on_sends = True

    def worth_searching(self, user_chose_vpp: bool) -> bool:
        return self.vpp == 1
