"""Varying a job's assumptions one at a time, and ranking them by their effect."""

from functools import partial

from planner.sim.simulate import simulate
from planner.spec.loading.scenario import Source
from planner.spec.scenario import Scenario
from planner.studies.assumptions import jobs
from planner.studies.assumptions.doubt import cost_lead
from planner.studies.assumptions.factors import Varied, factor_of
from planner.studies.assumptions.ranges import assumptions_of
from planner.studies.assumptions.result import Sensitivity, Versus, usd_per_billion_tokens
from planner.studies.assumptions.trials import Trial
from planner.studies.common.progress import CountCallback, ignore_count
from planner.studies.common.workers import parallel_map
from planner.studies.step.no_effect import PRICE, why_no_effect
from planner.studies.step.settings import differing_keys


def sensitivity(
    source: Source | Scenario,
    overrides: jobs.Overrides | None = None,
    *,
    versus: Source | Scenario | None = None,
    progress: CountCallback | None = None,
    parallel: bool = False,
) -> Sensitivity:
    """Rank a job's assumptions by their effect on a token's cost, or on its difference from that of another job.

    `versus` is another scenario, which takes the same `overrides`, or a mapping of dotted keys to change in this one.
    `progress` is called with the factors finished and their total. `parallel` uses a worker process for each core.
    """
    report_progress = progress or ignore_count
    first = jobs.read_first(source, overrides)
    scenarios = [first]
    warnings = []
    if versus is None:
        varied, not_varied = _of_one(first)
    else:
        second = jobs.read_second(first, versus, overrides)
        scenarios.append(second)
        varied, not_varied = _of_two(first, second)
        if replaced := jobs.replaced_keys(versus, second):
            warnings.append(f"Both jobs take the overrides, which replace the second's own {', '.join(replaced)}.")

    report_progress(0, len(varied))
    baseline = Trial(tuple(map(simulate, scenarios)))
    work = partial(factor_of, baseline)
    factors = []
    for factor in parallel_map(work, varied, heavy=True) if parallel else map(work, varied):
        factors.append(factor)
        report_progress(len(factors), len(varied))

    break_even = None
    if versus is not None:
        break_even = scenarios[1].system.usd_per_gpu_hour / baseline.cost
    return Sensitivity(
        result=baseline.results[0],
        usd_per_billion_tokens=usd_per_billion_tokens(baseline.results[0]),
        factors=sorted(factors, key=lambda factor: -factor.size),
        not_varied=not_varied,
        versus=None if versus is None else _versus(baseline),
        break_even_usd_per_gpu_hour=break_even,
        warnings=[*warnings, *jobs.warnings(baseline.results)],
    )


def _of_one(scenario: Scenario) -> tuple[list[Varied], dict[str, str]]:
    assumptions, not_varied = assumptions_of(scenario, scenario.about.assumed)
    return [Varied(assumption, jobs=(0,)) for assumption in assumptions.values()], not_varied


def _of_two(first: Scenario, second: Scenario) -> tuple[list[Varied], dict[str, str]]:
    """An assumption that the two share moves in both, and any other in its own job.

    A key that they set differently is the choice itself and stays, unless it is a price or both only assume it.
    """
    differing = differing_keys(first, second)
    shared = [key for key in (*first.about.assumed, *second.about.assumed) if key not in differing]
    ours, not_varied = assumptions_of(first, [*first.about.assumed, *shared])
    theirs, also_not_varied = assumptions_of(second, [*second.about.assumed, *shared])
    not_varied |= also_not_varied
    still_open = {PRICE} | (set(first.about.assumed) & set(second.about.assumed))
    chosen = jobs.differences(first, second).keys() - still_open

    varied = []
    for key in [*(ours | theirs), *(key for key in not_varied if key in chosen)]:
        if key in chosen:
            not_varied[key] = "it is the choice between the two"
        elif ours.get(key) == theirs.get(key):
            varied.append(Varied(ours[key], jobs=(0, 1)))
        else:
            varied += [Varied(own[key], jobs=(job,)) for job, own in enumerate((ours, theirs)) if key in own]
    return varied, not_varied


def _versus(baseline: Trial) -> Versus:
    first, second = baseline.results
    cost = cost_lead(first, second)
    price = second.scenario.system.usd_per_gpu_hour
    return Versus(
        result=second,
        usd_per_billion_tokens=usd_per_billion_tokens(second),
        differences=jobs.differences(first.scenario, second.scenario),
        winner=baseline.winner,
        step_ratio=baseline.step,
        cost_ratio=cost.ratio,
        cost_ratio_low=cost.low,
        cost_ratio_high=cost.high,
        chance_cheaper=cost.chance_faster,
        break_even_low_usd_per_gpu_hour=price / cost.high,
        break_even_high_usd_per_gpu_hour=price / cost.low,
        why_no_effect=why_no_effect(first, second),
    )
