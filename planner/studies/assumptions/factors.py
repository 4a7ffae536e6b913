"""From one assumption to its factor: its ends, their effects, and the value at which the other job would win."""

from typing import Any, NamedTuple

from planner.files.errors import ScenarioError
from planner.studies.assumptions.ranges import Assumption, rounded
from planner.studies.assumptions.result import MOVES_BOTH_ALIKE, SIDES, Factor, Problem
from planner.studies.assumptions.trials import Trial
from planner.studies.step.no_effect import NO_EFFECT, why_no_effect

BISECTIONS = 4  # a straight line then joins the last two values


class Varied(NamedTuple):
    """An assumption, and the numbers of the jobs that make it."""

    assumption: Assumption
    jobs: tuple[int, ...]


class Point(NamedTuple):
    value: Any
    trial: Trial


def factor_of(baseline: Trial, varied: Varied) -> Factor:
    assumption, jobs = varied
    legal, problems = _try_each(baseline, varied)
    lost = {problem.value for problem in problems}
    usable = [Point(assumption.value, baseline), *(point for point in legal if point.value not in lost)]
    if assumption.is_ordered:
        usable.sort(key=lambda point: point.value)
    else:
        usable.sort(key=lambda point: point.trial.cost)
    low, high = usable[0], usable[-1]
    effect_low, step_effect_low = low.trial.effects_from(baseline)
    effect_high, step_effect_high = high.trial.effects_from(baseline)

    reason = None
    tried = [point.trial for point in (low, high) if point.trial is not baseline]
    if tried and max(abs(effect_low), abs(effect_high)) < NO_EFFECT:
        reason = _why_no_effect(baseline, tried, jobs)
    return Factor(
        key=assumption.key,
        kind=assumption.kind,
        applies_to="both" if len(jobs) == len(SIDES) else SIDES[jobs[0]],
        value=assumption.value,
        low=low.value,
        high=high.value,
        origin=assumption.origin,
        effect_low=effect_low,
        effect_high=effect_high,
        step_effect_low=step_effect_low,
        step_effect_high=step_effect_high,
        reverses_at=_reverses_at(baseline, varied, legal),
        why_no_effect=reason,
        problems=problems,
    )


def _try_each(baseline: Trial, varied: Varied) -> tuple[list[Point], list[Problem]]:
    """The legal values with their trials, and the values that are illegal or with which a job no longer fits."""
    assumption, jobs = varied
    legal = []
    problems = []
    for value in assumption.others:
        try:
            trial = baseline.at(assumption.key, value, jobs)
        except ScenarioError as error:
            problems.append(Problem(value, "illegal", str(error).removeprefix(f"{error.place}: ")))
            continue
        legal.append(Point(value, trial))
        if overflows := _overflows(baseline, trial):
            problems.append(Problem(value, "does not fit", overflows))
    return legal, problems


def _overflows(baseline: Trial, trial: Trial) -> str:
    """What each job that fitted, and no longer does, would need."""
    needs = []
    for side, before, after in zip(SIDES, baseline.results, trial.results, strict=False):
        if before.fits and not after.fits:
            job = "it" if len(trial.results) == 1 else f"the {side}"
            needs.append(f"{job} needs {after.memory.needed_gib:,.1f} of {after.memory.capacity_gib:,.1f} GiB")
    return f"{', and '.join(needs)}." if needs else ""


def _why_no_effect(baseline: Trial, tried: list[Trial], jobs: tuple[int, ...]) -> str:
    """The reason at the end that moves the jobs most, or else at the higher one."""

    def cost_changes(trial: Trial) -> list[float]:
        return [Trial((trial.results[job],)).cost / Trial((baseline.results[job],)).cost - 1 for job in jobs]

    trial = max(reversed(tried), key=lambda trial: max(map(abs, cost_changes(trial))))
    changes = cost_changes(trial)
    reasons = [why_no_effect(baseline.results[job], trial.results[job]) for job in jobs]
    if len(jobs) > 1 and max(map(abs, changes)) >= NO_EFFECT:
        return f"{MOVES_BOTH_ALIKE}, by {changes[0]:+.1%} and {changes[1]:+.1%}."
    if None in reasons or max(map(abs, changes)) >= NO_EFFECT:
        return f"It moves a token's cost by only {changes[0]:+.1%}."
    if len(set(reasons)) == 1:
        return str(reasons[0])
    return f"In the first: {reasons[0]} In the second: {reasons[1]}"


def _reverses_at(baseline: Trial, varied: Varied, legal: list[Point]) -> Any:
    """A value at which the other job wins, or None. For a real number, about where that starts, on the nearer side."""
    assumption = varied.assumption
    reversing = [point for point in legal if point.trial.reverses(baseline) and _can_run(point.trial, baseline)]
    if not reversing:
        return None
    if not (assumption.is_ordered and isinstance(assumption.value, float)):
        return reversing[0].value
    crossings = [_crossing(baseline, varied, point) for point in reversing]
    return min(crossings, key=lambda value: abs(value - assumption.value))


def _can_run(trial: Trial, baseline: Trial) -> bool:
    """A value with which neither job fits decides nothing, unless neither did before."""
    return any(result.fits for result in trial.results) or not any(result.fits for result in baseline.results)


def _crossing(baseline: Trial, varied: Varied, reversing: Point) -> float:
    """Bisect, since the verdict can also turn where a job stops fitting, and then the costs do not cross."""
    assumption, jobs = varied
    near, far = Point(assumption.value, baseline), reversing
    for _ in range(BISECTIONS):
        value = (near.value + far.value) / 2
        middle = Point(value, baseline.at(assumption.key, value, jobs))
        if middle.trial.reverses(baseline):
            far = middle
        else:
            near = middle
    near_excess, far_excess = near.trial.cost - 1, far.trial.cost - 1
    both_fit_alike = len({result.fits for point in (near, far) for result in point.trial.results}) == 1
    if not both_fit_alike or near_excess * far_excess >= 0:
        return rounded(far.value)
    return rounded(near.value + (far.value - near.value) * near_excess / (near_excess - far_excess))
