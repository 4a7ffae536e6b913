"""Skipping the iterations of a loop once the rank's state repeats."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from planner.engine.rank import Process, Rank, Tally


class _Mark(NamedTuple):
    position: int
    time_s: float
    lead_s: float
    tally: Tally
    memory: dict[str, float]


def repeat(rank: Rank, keys: Sequence[Hashable], body: Callable[[int], Process], skip: bool = True) -> Process:
    """Run `body(i)` for each key. Iterations with equal keys must do the same when the rank's state is the same.

    When a state comes round again, the periods that remain are added up without being simulated.
    """
    marks: dict[Hashable, list[_Mark]] = defaultdict(list)
    i = 0
    while i < len(keys):
        if skip and len(keys) > 3:
            now = _Mark(i, rank.env.now, rank.env.now - rank.host_s, dict(rank.tally), dict(rank.ledger.now))
            earlier = marks[keys[i], rank.state()]
            options = [(_periods(keys, then, now), then) for then in earlier[-8:]]
            periods, then = max(options, key=lambda o: o[0] * (i - o[1].position), default=(0, now))
            earlier.append(now)
            if periods > 0:
                yield from _jump(rank, then, now, periods)
                i += periods * (i - then.position)
                marks.clear()
                continue
        yield from body(i)
        i += 1


def _periods(keys: Sequence[Hashable], then: _Mark, now: _Mark) -> int:
    """How many more periods are sure to be like the last one."""
    noise = 1e-9 * (now.time_s - then.time_s)
    gained = now.lead_s - then.lead_s
    stalled = now.tally.get(("time", "host"), 0) > then.tally.get(("time", "host"), 0)
    if gained < -noise or (gained > noise and stalled):  # the host has yet to settle
        return 0
    period, end = now.position - then.position, now.position
    while end < len(keys) and keys[end] == keys[end - period]:
        end += 1
    growing = sum(now.memory.values()) > sum(then.memory.values()) + 1
    return (end - now.position) // period - growing  # if memory grows, the last period may hold the peak


def _jump(rank: Rank, then: _Mark, now: _Mark, periods: int) -> Process:
    seconds = periods * (now.time_s - then.time_s)
    for key, value in now.tally.items():
        rank.tally[key] += periods * (value - then.tally.get(key, 0))
    rank.hold(tuple((name, periods * (size - then.memory.get(name, 0))) for name, size in now.memory.items()))
    rank.host_s += seconds - periods * (now.lead_s - then.lead_s)
    rank.sharing.pause(seconds)
    yield rank.env.timeout(seconds)
