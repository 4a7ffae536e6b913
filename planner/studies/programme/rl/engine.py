"""A rollout instance with continuous batching and a paged cache.

All running sequences gain a token in each step, and a step's time follows their number and their contexts. A turn is
admitted when the cache has room for what it reads, and its prefill holds the others up. When the cache fills, the
newest sequence is dropped, and is prefilled again later. The simulation leaps from one such event to the next.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass
from itertools import count

from planner.studies.programme.rl.episodes import Turn
from planner.studies.programme.rl.step_costs import StepCosts

ADMIT_BELOW = 0.95  # of the cache. Assumed: the rest is left for running sequences to grow into
LONGEST_LEAP = 1 / 4  # of the mean context, which a step's time is taken to be constant over
TINY = 1e-6  # tokens, or sequences


@dataclass(slots=True, eq=False)
class Rollout:
    """An episode under way. It stands for `weight` sequences of one instance.

    A weight above 1 scales a large batch down. One below 1 makes the engine the mean of several instances.
    """

    turns: list[Turn]
    weight: float
    version: int = 0  # of the weights that it began with
    turn: int = 0
    written: float = 0.0  # of this turn's output, when it last stopped running
    dropped: bool = False  # whether it has lost its cache
    ends_at: float = 0.0  # while it runs: the engine's count of steps at the end of this turn

    @property
    def context(self) -> float:
        return self.turns[self.turn].context + self.written


class Engine:
    """Runs episodes to their end. During a wait for the environment, an episode's cache is kept off the GPUs."""

    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self.now_s = 0.0
        self._steps = 0.0
        self._stall_s = 0.0  # that has to pass before decoding goes on
        self._order = count()
        self._queued: deque[Rollout] = deque()
        self._running: dict[int, Rollout] = {}  # by the order of admission
        self._turn_ends: list[tuple[float, int]] = []  # a heap. Dropped sequences leave stale entries
        self._waiting: list[tuple[float, int, Rollout]] = []  # a heap of those in their environments
        self._batch = 0.0
        self._cached_tokens = 0.0
        self._held = 0.0  # sequences that run or are queued

        self.tokens = 0.0  # generated so far
        self.held_s = 0.0  # the time that sequences have spent running or queued, summed over them
        self.batch_tokens = 0.0  # for each generated token, the batch that it was in, summed
        self.refilled_tokens = 0.0

    def submit(self, rollout: Rollout) -> None:
        self._queued.append(rollout)
        self._held += rollout.weight

    def stall(self, seconds: float) -> None:
        """Stop decoding for this long. Environments go on."""
        self._stall_s += seconds

    def drop_cache(self) -> None:
        while self._running:
            self._drop_newest()

    def run(self, until_s: float = math.inf) -> Rollout | None:
        """Run until an episode ends, and return it. Returns None at `until_s`, or if there is nothing left to run."""
        waiting = self._waiting
        while True:
            while waiting and waiting[0][0] <= self.now_s:
                rollout = heapq.heappop(waiting)[2]
                if rollout.turn == len(rollout.turns):
                    return rollout
                self.submit(rollout)
            if self.now_s >= until_s:
                return None
            if self._queued:
                self._admit()

            horizon_s = min(until_s, waiting[0][0]) if waiting else until_s
            if self._stall_s:
                stalled_s = min(self._stall_s, horizon_s - self.now_s)
                self._stall_s -= stalled_s
                self._pass(horizon_s if self._stall_s else self.now_s + stalled_s)
            elif self._running:
                self._decode(horizon_s)
            elif horizon_s < math.inf:
                self._pass(horizon_s)
            else:
                return None

    def _pass(self, to_s: float) -> None:
        self.held_s += self._held * (to_s - self.now_s)
        self.now_s = to_s

    def _used_bytes(self, sequences: float, tokens: float) -> float:
        return sequences * self.costs.sequence_bytes + tokens * self.costs.token_bytes

    def _admit(self) -> None:
        """First come, first served. An empty engine takes any sequence."""
        costs = self.costs
        while self._queued and self._batch < costs.most_sequences - TINY:
            rollout = self._queued[0]
            turn, weight = rollout.turns[rollout.turn], rollout.weight
            batch, cached_tokens = self._batch + weight, self._cached_tokens + weight * rollout.context
            if self._running and self._used_bytes(batch, cached_tokens) > ADMIT_BELOW * costs.cache_bytes:
                return
            self._queued.popleft()
            self._batch, self._cached_tokens = batch, cached_tokens
            if rollout.dropped:
                self._stall_s += weight * rollout.context * costs.refill_s
                self.refilled_tokens += weight * rollout.context
            else:
                self._stall_s += weight * turn.computed * costs.prefill_s(min(batch, costs.most_sequences))
            rollout.ends_at = self._steps + turn.output - rollout.written
            order = next(self._order)
            self._running[order] = rollout
            heapq.heappush(self._turn_ends, (rollout.ends_at, order))

    def _decode(self, horizon_s: float) -> None:
        """Decode until a turn ends, the cache is full, or the horizon is reached."""
        costs, batch = self.costs, self._batch
        while self._turn_ends[0][1] not in self._running:
            heapq.heappop(self._turn_ends)
        to_end = self._turn_ends[0][0] - self._steps
        used_bytes = self._used_bytes(batch, self._cached_tokens)
        to_full = math.inf
        if costs.token_bytes and len(self._running) > 1:
            to_full = (costs.cache_bytes - used_bytes) / (batch * costs.token_bytes)

        context = self._cached_tokens / batch
        steps = max(0.0, min(to_end, to_full, 16 + LONGEST_LEAP * context))
        at_once = batch
        if batch > costs.most_sequences or used_bytes > costs.cache_bytes:  # one rollout's sequences take turns
            at_once = min(batch, costs.full_batch(context))
        step_s = costs.decode_s(at_once, context + steps / 2) * batch / at_once
        end_s = self.now_s + steps * step_s
        if end_s > horizon_s:
            steps, end_s = (horizon_s - self.now_s) / step_s, horizon_s

        self._pass(end_s)
        self._steps += steps
        self._cached_tokens += batch * steps
        self.tokens += batch * steps
        self.batch_tokens += batch * steps * max(at_once, 1)
        if steps >= to_end - TINY:
            self._end_turn(self._running.pop(heapq.heappop(self._turn_ends)[1]))
        elif steps >= to_full - TINY:
            self._drop_newest()

    def _end_turn(self, rollout: Rollout) -> None:
        turn = rollout.turns[rollout.turn]
        # In the mean of instances that are mostly empty, a prompt stalls the engine for less than it really waits.
        own_prefill_s = (1 - self._batch) * turn.computed * self.costs.prefill_s(1) if self._batch < 1 else 0.0
        rollout.written = turn.output
        self._release(rollout)
        self._held -= rollout.weight
        rollout.turn += 1
        rollout.written = 0.0
        rollout.dropped = False
        self.held_s += rollout.weight * own_prefill_s
        heapq.heappush(self._waiting, (self.now_s + own_prefill_s + turn.wait_s, next(self._order), rollout))

    def _drop_newest(self) -> None:
        _, rollout = self._running.popitem()
        rollout.written = rollout.turns[rollout.turn].output - (rollout.ends_at - self._steps)
        rollout.dropped = True
        self._release(rollout)
        self._queued.appendleft(rollout)

    def _release(self, rollout: Rollout) -> None:
        self._batch -= rollout.weight
        self._cached_tokens -= rollout.weight * rollout.context
        if not self._running:  # clear the rounding errors
            self._batch = self._cached_tokens = 0.0
