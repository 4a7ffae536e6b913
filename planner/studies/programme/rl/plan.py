"""An RL phase, at the split of GPUs between the trainer and the rollout fleet that finishes soonest."""

import math
from collections.abc import Iterator

from planner.files.errors import refuse
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario
from planner.studies.programme.rl.constants import accuracy_statement, shipped_rl_constants
from planner.studies.programme.rl.loop import MAX_BATCHES_IN_FLIGHT, MIN_BATCHES_IN_FLIGHT
from planner.studies.programme.rl.result import RlPhase, Split
from planner.studies.programme.rl.split import Splitter
from planner.studies.programme.rl.warnings import cache_warnings, rl_warnings

TIE_RATIO = 1.01  # step times closer than this differ only by the loop's noise


def plan_rl(scenario: Scenario, rl: Rl, modes: bool = False) -> RlPhase:
    """The phase at the split that `rl.rollout_gpus` fixes, or else at the best one. `modes` adds the other modes."""
    _check_batch(rl, scenario.training.global_batch)
    _check_waits(rl)
    _check_weight_sync(rl)
    splitter = Splitter(scenario, rl, shipped_rl_constants())
    pinned_gpus = splitter.pinned_trainer_gpus(rl)
    splits = _search(splitter, rl, pinned_gpus)

    best = _best_split(splits)
    chosen = next((split for split in splits if split.trainer_gpus == pinned_gpus), best)
    faster = best if best.step_s * TIE_RATIO < chosen.step_s else None
    step_low_s, step_high_s = splitter.step_interval_s(rl, chosen)
    return RlPhase(
        episodes=splitter.episodes,
        steps=splitter.steps,
        step_tokens=round(splitter.batch * splitter.drawn.lengths.mean()),
        chosen=chosen,
        splits=splits,
        modes=list(_modes(splitter, rl, chosen)) if modes else [],
        trainer=splitter.trainer_step(chosen.trainer_gpus).result,
        rollouts=splitter.rollouts,
        step_low_s=step_low_s,
        step_high_s=step_high_s,
        accuracy=accuracy_statement(rl),
        warnings=[
            *cache_warnings(splitter.rollouts, splitter.workload),
            *rl_warnings(scenario, rl, splitter.rollouts, splitter.episodes, chosen, faster),
        ],
    )


def _modes(splitter: Splitter, rl: Rl, chosen: Split) -> Iterator[Split]:
    """Each way to run the loop that has a legal split: the scenario's own as planned, and the others at their best."""
    for mode in ("async", "sync"):
        for colocated in (False, True):
            other = rl.model_copy(update={"mode": mode, "colocated": colocated})
            if other == rl:
                yield chosen
            elif splitter.legal_trainer_gpus(other):
                yield _best_split(_search(splitter, other))


def _search(splitter: Splitter, rl: Rl, pinned_gpus: int | None = None) -> list[Split]:
    """The candidates, and then the neighbours of the best until both are known. The smallest trainer comes first."""
    legal = splitter.legal_trainer_gpus(rl)
    splits: dict[int, Split] = {}
    wanted = {*splitter.candidates(rl), *([pinned_gpus] if pinned_gpus else [])}
    while wanted:
        splits |= {gpus: splitter.split(rl, gpus) for gpus in sorted(wanted)}
        best = legal.index(_best_split(list(splits.values())).trainer_gpus)
        wanted = set(legal[max(0, best - 1) : best + 2]) - splits.keys()
    return [splits[gpus] for gpus in sorted(splits)]


def _best_split(splits: list[Split]) -> Split:
    """The fastest split whose trainer fits, or the one with the largest trainer if none does.

    Of splits that are about as fast as each other, the one whose slower side has the most headroom is taken.
    """
    fitting = [split for split in splits if split.fits]
    if not fitting:
        return max(splits, key=lambda split: split.trainer_gpus)
    fastest_s = min(split.step_s for split in fitting)
    tied = [split for split in fitting if split.step_s <= TIE_RATIO * fastest_s]
    return min(tied, key=_sides_slower_first_s)


def _sides_slower_first_s(split: Split) -> list[float]:
    return sorted((split.trainer_s, split.rollouts_s), reverse=True)


def _check_batch(rl: Rl, batch: int) -> None:
    if rl.minibatches > batch:
        raise refuse("rl.minibatches", rl.minibatches, f"training.global_batch has only {batch} episodes", [batch])
    if rl.environments is None:
        return
    fewest = math.ceil(batch * MIN_BATCHES_IN_FLIGHT)
    most = batch * MAX_BATCHES_IN_FLIGHT
    nearest_legal = min(max(rl.environments, fewest), most)
    if rl.environments != nearest_legal:
        limits = f"1/{1 / MIN_BATCHES_IN_FLIGHT:g} to {MAX_BATCHES_IN_FLIGHT}"
        rule = f"must be from {limits} times training.global_batch = {batch}"
        raise refuse("rl.environments", rl.environments, rule, [nearest_legal])


def _check_waits(rl: Rl) -> None:
    if rl.turn_p99_s is None:
        return
    if not rl.turn_median_s <= rl.turn_p99_s <= 1000 * rl.turn_median_s:
        rule = f"must be 1 to 1,000 times rl.turn_median_s = {rl.turn_median_s:g}"
        raise refuse("rl.turn_p99_s", rl.turn_p99_s, rule)


def _check_weight_sync(rl: Rl) -> None:
    if rl.colocated and rl.weight_sync == "delta":
        rule = "with rl.colocated, the rollouts give up their weights while the trainer works"
        raise refuse("rl.weight_sync", "delta", rule, ["whole"])
