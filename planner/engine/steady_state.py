"""Skipping what repeats: the iterations of a loop on one rank, and the microbatches of a long pipeline."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

from planner.engine.ledger import COMPUTE_POOL
from planner.engine.rank import Process, Rank, Tally
from planner.engine.record import Record

FEWEST_TO_SKIP = 4  # iterations. A shorter loop is not worth watching
LONGEST_LOOK_BACK = 8  # earlier visits to the same state
SETTLED = 2e-3  # of the whole time: the most by which an extrapolation is expected to fall short
ROUNDING = 1e-10  # of the whole time
ROUNDING_BYTES = 1024


class _Snapshot(NamedTuple):
    """A rank at the start of an iteration."""

    iteration: int
    time_s: float
    host_lead_s: float
    tally: Tally
    memory: dict[str, float]


def repeat(rank: Rank, keys: Sequence[Hashable], body: Callable[[int], Process], skip: bool = True) -> Process:
    """Run `body(i)` for each key. Iterations with equal keys must do the same when the rank's state is the same.

    When a state comes round again, the periods that remain are added up without being simulated.
    """
    visits: dict[Hashable, list[_Snapshot]] = defaultdict(list)
    i = 0
    while i < len(keys):
        if skip and len(keys) >= FEWEST_TO_SKIP:
            now = _Snapshot(i, rank.env.now, rank.env.now - rank.host_s, dict(rank.tally), dict(rank.ledger.now))
            earlier = visits[keys[i], rank.pending()]
            periods, then = _longest_skip(keys, earlier[-LONGEST_LOOK_BACK:], now)
            earlier.append(now)
            if periods > 0:
                yield from _skip(rank, then, now, periods)
                i += periods * (i - then.iteration)
                visits.clear()
                continue
        yield from body(i)
        i += 1


def _longest_skip(keys: Sequence[Hashable], earlier: list[_Snapshot], now: _Snapshot) -> tuple[int, _Snapshot]:
    """The number of periods to skip, and the start of the period to copy, that save most iterations."""
    options = [(_repeats_ahead(keys, then, now), then) for then in earlier]
    return max(options, key=lambda option: option[0] * (now.iteration - option[1].iteration), default=(0, now))


def _repeats_ahead(keys: Sequence[Hashable], then: _Snapshot, now: _Snapshot) -> int:
    """How many more periods are sure to be like the one from `then` to `now`."""
    rounding_s = 1e-9 * (now.time_s - then.time_s)
    lead_gained_s = now.host_lead_s - then.host_lead_s
    waited_for_host = now.tally.get(("time", "host"), 0) > then.tally.get(("time", "host"), 0)
    if lead_gained_s < -rounding_s or (lead_gained_s > rounding_s and waited_for_host):  # the host has yet to settle
        return 0
    period = now.iteration - then.iteration
    end = now.iteration
    while end < len(keys) and keys[end] == keys[end - period]:
        end += 1
    periods = (end - now.iteration) // period
    if sum(now.memory.values()) > sum(then.memory.values()) + 1:  # the last period may hold the peak, so run it
        return periods - 1
    return periods


def _skip(rank: Rank, then: _Snapshot, now: _Snapshot, periods: int) -> Process:
    seconds = periods * (now.time_s - then.time_s)
    for key, value in now.tally.items():
        rank.tally[key] += periods * (value - then.tally.get(key, 0))
    rank.allocate(tuple((name, periods * (size - then.memory.get(name, 0))) for name, size in now.memory.items()))
    rank.host_s += seconds - periods * (now.host_lead_s - then.host_lead_s)
    rank.contention.pause(seconds)
    yield rank.env.timeout(seconds)


HOST_LEAD = ("lead", "host")
"""In an outcome's tally: how long before the end of a rank's last pass its host had launched it."""


class PipelineOutcome(NamedTuple):
    """What a run of microbatches took, with a tally for each rank, and a record for each if they were kept."""

    seconds: float
    tallies: list[Tally]
    records: list[Record]


class _Extrapolation(NamedTuple):
    """An outcome worked out from two short runs, and the signs of whether they had reached the steady state."""

    whole: PipelineOutcome
    bubble_lost: float  # the most by which a stage's bubble shrinks, as a share of the whole time
    rest_settled: bool  # the memory's peaks, and the hosts' leads


def extrapolated(simulate: Callable[[int], PipelineOutcome], count: int, least: int, period: int) -> PipelineOutcome:
    """The outcome for `count`, from two short runs of at least `least` that differ by one period of the steady state.

    While a stage's bubble still shrinks, it is catching up on its neighbours and will set a slower pace later. So will
    a host that is using up a head start. Then longer runs are tried, as they are while activations pile up that have
    yet to decide the memory's peak.
    """
    outcome = cache(simulate)

    def from_runs_of(short: int) -> _Extrapolation:
        return _extrapolation(outcome(short), outcome(short + period), (count - short) // period)

    short = least + (count - least) % period
    while count > 2 * short + period:
        guess = from_runs_of(short)
        if guess.rest_settled and guess.bubble_lost <= SETTLED:
            return guess.whole
        longer = short + max(1, short // period) * period
        if longer == short + 2 * period and count > 2 * longer + period:
            # The longer pair's first run also makes a pair with the last one. That will do if one stage already sets
            # the pace exactly: its bubble does not change, and no other's shrinks.
            guess = from_runs_of(short + period)
            if guess.rest_settled and abs(guess.bubble_lost) <= ROUNDING:
                return guess.whole
        short = longer
    return outcome(count)


def _extrapolation(first: PipelineOutcome, second: PipelineOutcome, periods: int) -> _Extrapolation:
    whole = _continued(first, second, periods)
    ranks = list(zip(first.tallies, whole.tallies, strict=True))
    bubble_lost_s = max(before["time", "bubble"] - after["time", "bubble"] for before, after in ranks)
    lead_lost_s = max(before[HOST_LEAD] - after[HOST_LEAD] for before, after in ranks)
    memory_settled = all(map(_peaks_follow_activations, first.tallies, second.tallies))
    hosts_settled = lead_lost_s <= SETTLED * whole.seconds
    return _Extrapolation(whole, bubble_lost_s / whole.seconds, memory_settled and hosts_settled)


def _peaks_follow_activations(before: Tally, after: Tally) -> bool:
    """A peak that grows more slowly than the activations do will be overtaken, and move to another moment."""

    def levels(tally: Tally) -> tuple[float, float, float]:
        total = sum(size for key, size in tally.items() if isinstance(key, tuple) and key[0] == "peak")
        return tally.get(("high", "activations"), 0), tally.get(("high", COMPUTE_POOL), 0), total

    activations, *peaks = (late - early for early, late in zip(levels(before), levels(after), strict=True))
    return min(peaks) >= activations - ROUNDING_BYTES


def _continued(first: PipelineOutcome, second: PipelineOutcome, periods: int) -> PipelineOutcome:
    """`first`, with what `second` adds to it added `periods` times."""
    tallies = []
    for before, after in zip(first.tallies, second.tallies, strict=True):
        tally: Tally = defaultdict(float)
        for key in before | after:
            tally[key] = before.get(key, 0) + periods * (after.get(key, 0) - before.get(key, 0))
        tallies.append(tally)
    return PipelineOutcome(first.seconds + periods * (second.seconds - first.seconds), tallies, [])
