"""What the choice turns on: who is the cheapest when one assumption changes. Nothing here simulates."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from planner.studies.decision.result import Candidate, Payback, TurningPoint
from planner.studies.serving.cost import MILLION
from planner.studies.serving.edge import FLOOR_KEY

MOST_GROWTH = 10  # a phase that would have to grow by more is no longer a doubt about this programme

Costs = Mapping[str, float | None]
"""By candidate, and None for one that is not feasible."""


def turning_points(trainable: Sequence[Candidate]) -> list[TurningPoint]:
    """`trainable` has the cheapest first. Those points at which the winner changes come first."""
    if len(trainable) < 2:
        return []
    points = [*_assumptions(trainable), *_phase_sizes(trainable), *_floors(trainable)]
    return sorted(points, key=lambda point: not point.reverses)


def paybacks(trainable: Sequence[Candidate]) -> list[Payback]:
    """Soonest first."""
    if not trainable or (dearer_usd := trainable[0].usd_per_million_tokens) is None:
        return []
    found = []
    for one in trainable[1:]:
        if one.usd_per_million_tokens is not None and one.usd_per_million_tokens < dearer_usd:
            extra_usd = (one.cost_usd or 0.0) - (trainable[0].cost_usd or 0.0)
            found.append(Payback(one.name, MILLION * extra_usd / (dearer_usd - one.usd_per_million_tokens)))
    return sorted(found, key=lambda payback: payback.tokens)


def _cheapest(costs: Costs) -> str | None:
    feasible = {name: usd for name, usd in costs.items() if usd is not None}
    return min(feasible, key=feasible.__getitem__, default=None)


def _point(
    part: Literal["training", "serving"], key: str, value: Any, origin: str, before: Costs, changes: Costs
) -> TurningPoint:
    after = {**before, **changes}
    winner = _cheapest(after)
    return TurningPoint(part, key, value, origin, winner, winner != _cheapest(before), after)


def _assumptions(trainable: Sequence[Candidate]) -> Iterator[TurningPoint]:
    """A candidate that does not make an assumption keeps its cost."""
    changes: dict[tuple[str, Any, str], dict[str, float | None]] = {}
    for one in trainable:
        for variation in one.training.variations if one.training else ():
            costs = changes.setdefault((variation.key, variation.value, variation.origin), {})
            costs[one.name] = variation.cost_usd if variation.fits else None
    before = {one.name: one.cost_usd for one in trainable}
    for (key, value, origin), costs in changes.items():
        yield _point("training", key, value, origin, before, costs)


def _floors(trainable: Sequence[Candidate]) -> Iterator[TurningPoint]:
    changes: dict[float, dict[str, float | None]] = {}
    for one in trainable:
        for floor, usd in one.service.at_floors.items() if one.service else ():
            changes.setdefault(floor, {})[one.name] = usd
    before = {one.name: one.usd_per_million_tokens for one in trainable}
    for floor, costs in changes.items():
        yield _point("serving", FLOOR_KEY, floor, "a quarter each way", before, costs)


def _phase_sizes(trainable: Sequence[Candidate]) -> Iterator[TurningPoint]:
    """A phase's cost follows its size, so two candidates' costs cross at one multiple of it, which is the `value`."""
    costs = {
        one.name: {phase.name: phase.cost_usd or 0.0 for phase in one.training.plan.phases}
        for one in trainable
        if one.training
    }
    totals = {name: sum(by_phase.values()) for name, by_phase in costs.items()}
    best = trainable[0].name
    if all(len(by_phase) == 1 for by_phase in costs.values()):
        return  # every cost would grow alike

    def at(phase: str, times: float) -> dict[str, float | None]:
        return {name: total + (times - 1) * costs[name].get(phase, 0.0) for name, total in totals.items()}

    for phase, our_usd in costs[best].items():
        crossings = {
            name: 1 + (totals[name] - totals[best]) / (our_usd - theirs.get(phase, 0.0))
            for name, theirs in costs.items()
            if theirs.get(phase, 0.0) != our_usd
        }
        larger = [name for name, times in crossings.items() if 1 < times <= MOST_GROWTH]
        smaller = [name for name, times in crossings.items() if 0 < times < 1]
        key = f"phase.{phase}"
        for side in filter(None, (smaller, larger)):
            name = min(side, key=lambda name: abs(crossings[name] - 1))
            times = crossings[name]
            yield TurningPoint("training", key, times, "where the costs cross", name, True, at(phase, times))
        if not larger:
            yield _point("training", key, MOST_GROWTH, "the most that was tried", totals, at(phase, MOST_GROWTH))
