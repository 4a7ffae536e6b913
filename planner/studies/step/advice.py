"""The changes that would help a job most, each simulated. None touches the model, the batch or the precision."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from planner.mesh.schedules import SCHEDULES
from planner.sim.diagnostics.warnings import TIGHT
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.scenario import Scenario
from planner.studies.common.budget import simulation_cost
from planner.studies.common.repair import derived_key_defaults, legal_overrides, subsets_by_size
from planner.studies.frameworks.support import stays_supported
from planner.studies.step import advice_candidates
from planner.studies.step.advice_result import ROUNDING_KEYS, Advice, Changes
from planner.studies.step.lead import lead_per_token
from planner.studies.step.measured_changes import measured_change
from planner.workload.legality import legal_job

MAX_SHOWN = 3
BUDGET = 14  # simulations for one list of candidate changes, as `simulation_cost` counts them
MIN_IMPROVEMENT = 0.005  # as a share of throughput, or of memory
MAX_STACKED_CHANGES = 12  # to make a job fit
OFFLOAD_KEYS = ("training.offload", "training.offload_fraction")


def advise(scenario: Scenario) -> list[Advice]:
    """The three single changes that speed the job up most or, if it does not fit, the cheapest that make it."""
    return advice_on(simulate(scenario))


def advice_on(result: Result) -> list[Advice]:
    """`advise`, for a job that is already simulated."""
    safe_gib = TIGHT * result.memory.capacity_gib
    found = _for_speed(result, safe_gib) if result.fits else to_fit(result, safe_gib)
    return [replace(advice, measured=measured_change(result.scenario, advice.result.scenario)) for advice in found]


def _for_speed(result: Result, safe_gib: float) -> list[Advice]:
    limit_gib = max(result.memory.needed_gib, safe_gib)
    candidates = advice_candidates.for_speed(result, limit_gib)
    tried = _simulate_each(candidates, result, on_top_of=_unchanged(result))
    helpful = [advice for advice in tried if advice.gain >= MIN_IMPROVEMENT and _needed_gib(advice) <= limit_gib]
    return _best_per_key(helpful)


def to_fit(result: Result, limit_gib: float, change_layout: bool = True) -> list[Advice]:
    """Changes that bring a job's memory under `limit_gib`: first on its own GPUs, and then one that may add GPUs.

    If its own GPUs will do with the same numerics, twice as many are offered only if that alone is enough, and faster.
    If they will do only with other numerics, the last way keeps the numerics.
    One way may offload more, if no other on its own GPUs and with the same numerics is as fast.
    Without `change_layout`, only the keys that a search does not choose are changed, and the GPUs stay.
    """
    on_own_gpus = _stack_to_fit(result, limit_gib, change_layout, barred=["cluster.gpus", *OFFLOAD_KEYS])
    plain = [way for way in on_own_gpus if _needed_gib(way) <= limit_gib and not way.affects_numerics]
    offloading = _offload_to_fit(result, limit_gib, change_layout, plain)
    on_own_gpus = sorted([*on_own_gpus[:1], *offloading], key=_gain, reverse=True) + on_own_gpus[1:]
    if not change_layout:
        return on_own_gpus
    if plain:
        doubled = _simulate_each([{"cluster.gpus": 2 * result.scenario.cluster.gpus}], result, _unchanged(result))
        others = [way for way in doubled if _needed_gib(way) <= limit_gib and way.gain > plain[0].gain]
    else:
        barred = [*OFFLOAD_KEYS, *(ROUNDING_KEYS if on_own_gpus else ())]
        others = _stack_to_fit(result, limit_gib, change_layout, barred)
    last = [way for way in others if all(way.changes != other.changes for other in on_own_gpus)][:1]
    return on_own_gpus[: MAX_SHOWN - len(last)] + last


def offloads(advice: Advice) -> bool:
    return not advice.changes.keys().isdisjoint(OFFLOAD_KEYS)


def _offload_to_fit(result: Result, limit_gib: float, change_layout: bool, plain: list[Advice]) -> list[Advice]:
    """The fastest way that offloads, if it beats the `plain` ones. Where there are any, it must be enough alone.

    What saves most to offload is often what costs most. So before any greedy stack, each part is tried with the one
    other change that is likely to save most.
    """
    barred = ["cluster.gpus", *ROUNDING_KEYS]

    def candidates(start: Result, offloading: bool) -> list[Changes]:
        allowed = (
            one
            for one in advice_candidates.for_memory(start, limit_gib, change_layout)
            if one.keys().isdisjoint(barred)
        )
        return [changes for changes in allowed if changes.keys().isdisjoint(OFFLOAD_KEYS) != offloading]

    def enough(ways: list[Advice]) -> list[Advice]:
        return [way for way in ways if offloads(way) and _needed_gib(way) <= limit_gib]

    singles = list(_simulate_each(candidates(result, offloading=True), result, _unchanged(result)))
    ways = enough(singles)
    if not plain:
        for single in [one for one in singles if _needed_gib(one) > limit_gib]:
            ways += enough(list(_simulate_each(candidates(single.result, offloading=False)[:1], result, single)))
        ways = ways or enough(_stack_to_fit(result, limit_gib, change_layout, barred))
    return [way for way in _best_per_key(ways)[:1] if all(way.gain > other.gain for other in plain)]


def _stack_to_fit(result: Result, limit_gib: float, change_layout: bool, barred: Collection[str]) -> list[Advice]:
    """If single changes are enough, the fastest of them. None changes a key in `barred`.

    Otherwise changes are stacked greedily, each time the one that saves most. A stack that misses the limit is still
    returned if it fits in the GPU.
    """
    stacked = _unchanged(result)
    for _ in range(MAX_STACKED_CHANGES):
        candidates = advice_candidates.for_memory(stacked.result, limit_gib, change_layout)
        candidates = [changes for changes in candidates if changes.keys().isdisjoint(barred)]
        tried = list(_simulate_each(candidates, result, on_top_of=stacked))
        enough = [advice for advice in tried if _needed_gib(advice) <= limit_gib]
        if enough and not stacked.changes:
            return _best_per_key(enough)
        if enough:
            fastest = max(enough, key=_gain)
            return [_without_needless_changes(fastest, result, limit_gib)]
        smallest = min(tried, key=_needed_gib, default=stacked)
        if _needed_gib(smallest) > (1 - MIN_IMPROVEMENT) * _needed_gib(stacked):
            break
        stacked = smallest
    if stacked.changes and stacked.result.fits:
        return [stacked]
    return []


def _unchanged(result: Result) -> Advice:
    return Advice(changes={}, gain=0, result=result)


def _gain(advice: Advice) -> float:
    return advice.gain


def _needed_gib(advice: Advice) -> float:
    return advice.result.memory.judged_gib


def _best_per_key(options: list[Advice]) -> list[Advice]:
    """The few that gain most, with one for each key. `recompute` and `recompute_layers` count as one key."""
    best: dict[str, Advice] = {}
    for advice in sorted(options, key=_gain, reverse=True):
        main_key = next(iter(advice.changes))
        best.setdefault(main_key.removesuffix("_layers"), advice)
    return list(best.values())[:MAX_SHOWN]


def _without_needless_changes(advice: Advice, baseline: Result, limit_gib: float) -> Advice:
    """Drop the stacked changes that later ones made needless.

    Those that affect rounding go first, and go even if that costs speed.
    """
    for key in sorted(advice.changes, key=lambda key: key not in ROUNDING_KEYS):
        others = {other: value for other, value in advice.changes.items() if other != key}
        for shorter in _simulate_each([others], baseline, on_top_of=_unchanged(baseline)):
            is_better = key in ROUNDING_KEYS or shorter.gain >= advice.gain
            if is_better and _needed_gib(shorter) <= limit_gib:
                advice = shorter
    return advice


def _simulate_each(candidates: list[Changes], baseline: Result, on_top_of: Advice) -> Iterator[Advice]:
    """Simulate the legal candidate changes in order, as far as the budget goes. Gains are against `baseline`."""
    spent = 0
    for candidate in candidates:
        if spent >= BUDGET:
            return
        repaired = _repaired(on_top_of.result.scenario, candidate)
        if repaired is None:
            continue
        changes, scenario = repaired
        result = simulate(scenario)
        spent += simulation_cost(result)
        gain = result.step.tokens_per_s_per_gpu / baseline.step.tokens_per_s_per_gpu - 1
        yield Advice(on_top_of.changes | changes, gain, result, lead_per_token(baseline, result))


def _repaired(scenario: Scenario, changes: Changes) -> tuple[Changes, Scenario] | None:
    """The changes with the fewest repairs that make them legal, and the scenario that they give.

    A repair sets a key back to its default. None if no repairs will do, or if the changes ask for something that
    the stack lacks.
    """
    repairs = derived_key_defaults(scenario)
    if _schedule_decides_vpp(scenario, changes):
        repairs += derived_key_defaults(scenario, ["layout.vpp"])
    repairs = [(key, value) for key, value in repairs if key not in changes]
    options = [changes | some_repairs for some_repairs in subsets_by_size(repairs)]
    if "cluster.gpus" in changes and "layout.cp" not in changes:
        # If the batch cannot spread over more GPUs, its sequences can.
        options += [option | {"layout.cp": 2 * scenario.layout.cp} for option in options]

    first_legal = next(legal_overrides(scenario, options), None)
    if first_legal is None:
        return None
    repaired_changes, job = first_legal
    if not stays_supported(legal_job(scenario), job):
        return None
    return repaired_changes, job.scenario


def _schedule_decides_vpp(scenario: Scenario, changes: Changes) -> bool:
    """Whether the schedule changes to or from one that fixes several chunks to a stage, so that vpp has to follow."""
    names = (scenario.layout.schedule, changes.get("layout.schedule"))
    if not all(name in SCHEDULES for name in names):
        return False
    return any(SCHEDULES[str(name)].fixed_vpp not in (None, 1) for name in names)
