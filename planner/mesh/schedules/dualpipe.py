"""DualPipe (the DeepSeek-V3 report): microbatches enter at both ends, so each stage holds a second chunk's weights."""

from collections import deque
from collections.abc import Iterator

from planner.files.errors import refuse
from planner.mesh.schedules.base import Action, Pass, Schedule, Shortfall


class DualPipe(Schedule):
    """Even microbatches enter at the first stage, and odd ones at the last."""

    name = "dualpipe"

    def order(self, stage: int, microbatches: int, paired: bool) -> Iterator[Action]:
        mirror = self.pp - 1 - stage
        even = ChunkPasses(stage, range(0, microbatches, 2))
        odd = ChunkPasses(mirror, range(1, microbatches, 2))
        if stage < mirror:
            return eight_phases(even, odd, from_end=stage, to_middle=self.pp // 2 - 1 - stage)
        return eight_phases(odd, even, from_end=mirror, to_middle=self.pp // 2 - 1 - mirror)

    def stage_of(self, chunk: int, microbatch: int) -> int:
        return self.pp - 1 - chunk if microbatch % 2 else chunk

    def pairs_microbatches(self, stack_overlaps_by_microbatch: bool) -> bool:
        return True

    def late_weight_passes(self, stage: int) -> int:
        return min(stage, self.pp - 1 - stage) + 1

    def steady_state(self, paired: bool) -> tuple[int, int]:
        return (3 if paired else 2) * self.pp, self.pp

    def check_stages(self) -> None:
        if self.pp % 2:
            even = [stages for stages in (self.pp - 1, self.pp + 1) if stages]
            raise refuse("layout.pp", self.pp, "dualpipe needs an even number of stages", even)

    def shortfall(self, microbatches: int) -> Shortfall | None:
        least = 2 * self.pp
        if microbatches % 2 == 0 and microbatches >= least:
            return None
        rule = f"dualpipe needs an even number of microbatches a flush, at least 2·pp = {least}"
        return Shortfall(rule, max(least, microbatches + microbatches % 2))

    def microbatches_to_hold_all_gradients(self) -> float:
        return 2


class ChunkPasses:
    """One of a stage's two chunks, with the passes that it has yet to run."""

    def __init__(self, chunk: int, microbatches: range) -> None:
        self.count = len(microbatches)
        self.forwards = (Pass(chunk, microbatch) for microbatch in microbatches)
        self.backwards = (Pass(chunk, microbatch) for microbatch in microbatches)


def eight_phases(early: ChunkPasses, late: ChunkPasses, from_end: int, to_middle: int) -> Iterator[Action]:
    """DeepSeek's order for one stage, whose `early` chunk lies in the model's first half and `late` in its second.

    `from_end` and `to_middle` count the chunks of the first half that come before and after `early`.
    """
    deferred: deque[Pass] = deque()

    def forward(side: ChunkPasses) -> Action:
        return Action(forward=next(side.forwards))

    def backward(side: ChunkPasses, split: bool = False) -> Action:
        one_pass = next(side.backwards)
        if split:
            deferred.append(one_pass)
        return Action(backward=one_pass, split=split)

    def overlapped(forward_side: ChunkPasses, backward_side: ChunkPasses) -> Action:
        return Action(forward=next(forward_side.forwards), backward=next(backward_side.backwards))

    def weights() -> Action:
        return Action(weights=deferred.popleft())

    # 1. Fill the early chunk, until the first microbatch reaches the late one.
    for _ in range(2 * to_middle):
        yield forward(early)
    # 2. Fill both.
    for _ in range(from_end + 1):
        yield forward(early)
        yield forward(late)
    # 3. The first gradients come back.
    for _ in range(to_middle):
        yield backward(late, split=True)
        yield weights()
        yield forward(late)
    # 4. The steady state. The middle stage keeps its first pair apart, which shortens the bubble.
    for index in range(early.count - 2 * to_middle - from_end - 1):
        if index == 0 and to_middle == 0:
            yield forward(early)
            yield backward(late)
        else:
            yield overlapped(early, late)
        yield overlapped(late, early)
    # 5. The last forward passes.
    for _ in range(to_middle):
        yield backward(late)
        yield overlapped(late, early)
    # 6. Drain both chunks. The second half of these passes leave their weight gradients for later.
    for index in range(2 * (from_end + 1)):
        yield backward(early if index % 2 else late, split=index > from_end)
    # 7. Drain the early chunk, and fill its waits with weight gradients.
    for _ in range(to_middle):
        yield weights()
        yield backward(early, split=True)
    # 8. The weight gradients that are left.
    for _ in range(from_end + 1):
        yield weights()
