"""ZB-H1 (Qi et al., Zero Bubble Pipeline Parallelism): 1F1B with each backward pass split in two."""

from collections import deque
from collections.abc import Iterator

from planner.mesh.schedules.base import Action, Pass
from planner.mesh.schedules.one_f_one_b import RoundRobin


class ZeroBubble(RoundRobin):
    """Stage i runs its weight-gradient passes i microbatches late, to fill the time in which 1F1B would drain."""

    name = "zero-bubble"

    def order(self, stage: int, microbatches: int, paired: bool) -> Iterator[Action]:
        deferred: deque[Pass] = deque()
        for action in self.alternating(stage, microbatches, warmup=self.pp - 1 - stage):
            if action.forward:
                yield Action(forward=action.forward)
            if action.backward:
                yield Action(backward=action.backward, split=True)
                deferred.append(action.backward)
            if len(deferred) > stage:
                yield Action(weights=deferred.popleft())
        for backward in deferred:
            yield Action(weights=backward)

    def late_weight_passes(self, stage: int) -> int:
        return stage + 1
