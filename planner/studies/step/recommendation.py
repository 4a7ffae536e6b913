"""Which of several simulated layouts to launch, and which are worth a short real trial first."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from planner.sim.result import Result
from planner.studies.step.difference import PART_NAMES, difference
from planner.studies.step.lead import draw_log_times, lead_per_token

MAX_TRIALS = 3
MIN_TRIAL_GAIN = 0.002  # assumed: a trial is worth its while if it is expected to save this share of the step
MAX_LOG_GAIN = 0.5  # a draw counts for no more, so that the far tail of the errors does not choose the trials
MIN_PART = 0.005  # of the step: a smaller difference in one part is not named


@dataclass(frozen=True)
class Trial:
    """`index` is the layout's place among the results. `settles` is a phrase such as "whether ... pays"."""

    index: int
    settles: str


@dataclass(frozen=True)
class Recommendation:
    """`index` is the place among the results of the one to launch, and `why` is a sentence. It is the first trial."""

    index: int
    why: str
    trials: list[Trial]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def recommend(results: Sequence[Result]) -> Recommendation:
    """Choose among one or more layouts of one job, sorted fastest first.

    It is the leader, unless a layout that is too close to call has less about it that no run has measured.
    """
    leader = results[0]
    close = [index for index, result in enumerate(results) if lead_per_token(leader, result).too_close]
    chosen = min(close, key=lambda index: len(results[index].evidence.unmeasured))  # of equals, the fastest
    trials = [Trial(index, _settles(results, index, chosen)) for index in _worth_a_trial(results, chosen)]
    return Recommendation(chosen, _why(results, chosen, rivals=len(close) - 1), trials)


def _why(results: Sequence[Result], chosen: int, rivals: int) -> str:
    leader = results[0]
    if chosen:
        ahead = lead_per_token(results[chosen], leader)
        return (
            f"The fastest has {_unmeasured_only_in(leader, results[chosen])}, which no published run has, and its "
            f"lead of {1 - ahead.ratio:.1%} over this one is within the doubt: "
            f"it has a {ahead.chance_faster:.0%} chance of being faster."
        )
    if len(results) == 1:
        return "It is the only layout."
    if not rivals:
        return "It is the fastest, and its lead over each of the others is beyond the doubt."
    others = "1 other is" if rivals == 1 else f"{rivals} others are"
    return f"It is predicted fastest. {others} too close to call, with no better evidence."


def _unmeasured_only_in(result: Result, other: Result) -> str:
    return " and ".join(trait for trait in result.evidence.unmeasured if trait not in other.evidence.unmeasured)


def _worth_a_trial(results: Sequence[Result], chosen: int) -> list[int]:
    """The chosen layout and the leader, and then each time the one that most shortens the expected best of the trials.

    That favours one that is likely to be fast, and whose errors are not those of the layouts before it.
    """
    tried = list(dict.fromkeys([chosen, 0]))
    log_times = draw_log_times(results)
    while len(tried) < MAX_TRIALS:
        best_so_far = log_times[:, tried].min(axis=1, keepdims=True)
        expected_gains = (best_so_far - log_times).clip(0, MAX_LOG_GAIN).mean(axis=0)
        index = int(expected_gains.argmax())
        if expected_gains[index] < MIN_TRIAL_GAIN:
            break
        tried.append(index)
    return tried


def _settles(results: Sequence[Result], index: int, chosen: int) -> str:
    result, baseline = results[index], results[chosen]
    if index == chosen:
        return "the real step time and memory, for the others to beat"
    if unmeasured := _unmeasured_only_in(result, baseline):
        return f"the real speed with {unmeasured}, which no published run has"

    saved_s = difference(result, baseline).saved_s
    least_s = MIN_PART * result.step.time_s
    saves = max(saved_s, key=lambda part: saved_s[part])
    costs = min(saved_s, key=lambda part: saved_s[part])
    if saved_s[saves] >= least_s and -saved_s[costs] >= least_s:
        return f"whether saving on {PART_NAMES[saves]} makes up for the loss on {PART_NAMES[costs]}"
    if -saved_s[costs] >= least_s:
        return f"whether it really loses time on {PART_NAMES[costs]}"
    return "whether the same work runs faster in this layout"
