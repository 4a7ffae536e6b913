"""The changes that would help a job most, each simulated. None touches the model, the batch or the precision."""

from collections.abc import Iterator

from planner.mesh.job import legal_job
from planner.sim.diagnostics.warnings import TIGHT
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.scenario import Scenario
from planner.studies.common.budget import effort
from planner.studies.common.repair import fewest_first, legal_ways, resets
from planner.studies.frameworks.support import is_supported
from planner.studies.step import advice_candidates
from planner.studies.step.advice_result import NUMERICS, Advice, Changes

SHOWN = 3
BUDGET = 14  # simulations, as `effort` counts them
WORTHWHILE = 0.005  # of a step's time, or of its memory
MOST_STEPS = 12  # changes on top of each other, to make a job fit


def advise(scenario: Scenario) -> list[Advice]:
    """The three single changes that speed the job up most or, if it does not fit, the cheapest that make it."""
    return advice_on(simulate(scenario))


def advice_on(result: Result) -> list[Advice]:
    if not result.fits:
        return to_fit(result, TIGHT * result.memory.capacity_gib)
    room = max(result.memory.needed_gib, TIGHT * result.memory.capacity_gib)
    tried = _tried(result, result, {}, advice_candidates.faster(result, room))
    good = [one for one in tried if one.gain >= WORTHWHILE and one.result.memory.needed_gib <= room]
    return _distinct(good)


def _distinct(advice: list[Advice]) -> list[Advice]:
    """The best few, with one for each key."""
    best: dict[str, Advice] = {}
    for one in sorted(advice, key=lambda one: -one.gain):
        best.setdefault(next(iter(one.changes)).removesuffix("_layers"), one)
    return list(best.values())[:SHOWN]


def to_fit(result: Result, limit_gib: float, layout: bool = True) -> list[Advice]:
    """Single changes where any is enough; otherwise changes on top of each other, each the one that saves most."""
    now = Advice({}, 0, result)
    for step in range(MOST_STEPS):
        tried = list(_tried(result, now.result, now.changes, advice_candidates.smaller(now.result, limit_gib, layout)))
        if enough := [one for one in tried if one.result.memory.needed_gib <= limit_gib]:
            return [_pared(result, max(enough, key=lambda one: one.gain), limit_gib)] if step else _distinct(enough)
        least = min(tried, key=lambda one: one.result.memory.needed_gib, default=now)
        if least.result.memory.needed_gib > (1 - WORTHWHILE) * now.result.memory.needed_gib:
            break
        now = least
    return [now] if now.result.fits and now.changes else []


def _pared(first: Result, advice: Advice, limit_gib: float) -> Advice:
    """The advice without the changes that later ones made needless, those that change rounding first."""
    for key in sorted(advice.changes, key=lambda key: key not in NUMERICS):
        rest = {other: value for other, value in advice.changes.items() if other != key}
        for one in _tried(first, first, {}, [rest]):
            if one.result.memory.needed_gib <= limit_gib and (key in NUMERICS or one.gain >= advice.gain):
                advice = one
    return advice


def _tried(first: Result, now: Result, earlier: Changes, options: list[Changes]) -> Iterator[Advice]:
    """The legal options in order, as far as the budget goes."""
    spent = 0
    for changes in options:
        if spent < BUDGET and (legal := _legal(now.scenario, changes)):
            result = simulate(legal[1])
            spent += effort(result)
            gain = result.step.tokens_per_s_per_gpu / first.step.tokens_per_s_per_gpu - 1
            yield Advice(earlier | legal[0], gain, result)


def _legal(scenario: Scenario, changes: Changes) -> tuple[Changes, Scenario] | None:
    """The changes, with keys that they make illegal set back to their defaults, as few as will do."""
    ways = [changes | way for way in fewest_first([reset for reset in resets(scenario) if reset[0] not in changes])]
    if "cluster.gpus" in changes and "layout.cp" not in changes:  # where the batch cannot spread further, cut sequences
        ways += [way | {"layout.cp": 2 * scenario.layout.cp} for way in ways]
    for whole, job in legal_ways(scenario, ways):
        return (whole, job.scenario) if is_supported(job) or not is_supported(legal_job(scenario)) else None
    return None
