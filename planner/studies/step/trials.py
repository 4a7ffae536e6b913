"""Which of several simulated layouts are worth a short real trial, and what each trial would settle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from planner.sim.result import Result
from planner.studies.step.difference import PART_NAMES, difference

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MIN_TRIALS = 2
MAX_TRIALS = 3
MIN_TRIAL_GAIN = 0.002  # assumed: a further trial is worth its while if it is expected to save this share of the step
MAX_LOG_GAIN = 0.5  # a draw counts for no more, so that the far tail of the errors does not choose the trials
MIN_PART = 0.005  # of the step: a smaller difference in one part is not named


@dataclass(frozen=True)
class Trial:
    """`index` is the layout's place among the results. `settles` is a phrase such as "whether ... pays"."""

    index: int
    settles: str


def choose_trials(results: Sequence[Result], first: Sequence[int], log_times: "NDArray[np.float64]") -> list[Trial]:
    """Those in `first`, and then each time the one that most shortens the expected best of the trials.

    That favours one that is likely to be fast, and whose errors are not those of the layouts before it. `log_times`
    has a row for each draw of the real times, and a column for each result.
    """
    tried = list(dict.fromkeys(first))
    while len(tried) < min(MAX_TRIALS, len(results)):
        best_so_far = log_times[:, tried].min(axis=1, keepdims=True)
        expected_gains = (best_so_far - log_times).clip(0, MAX_LOG_GAIN).mean(axis=0)
        untried = [index for index in range(len(results)) if index not in tried]
        best = max(untried, key=lambda index: expected_gains[index])
        if len(tried) >= MIN_TRIALS and expected_gains[best] < MIN_TRIAL_GAIN:
            break
        tried.append(best)

    layouts = [results[index] for index in tried]
    return [Trial(index, _settles(results[index], layouts[:place])) for place, index in enumerate(tried)]


def unmeasured_only_in(result: Result, *others: Result) -> str:
    shared = {trait for other in others for trait in other.evidence.unmeasured}
    return ", and ".join(trait for trait in result.evidence.unmeasured if trait not in shared)


def _settles(result: Result, earlier: Sequence[Result]) -> str:
    """What this trial adds to the earlier ones. Its savings and losses are against the first."""
    if not earlier:
        return "the real step time and memory, for the others to beat"
    if unmeasured := unmeasured_only_in(result, *earlier):
        return f"the real speed with {unmeasured}, which no published run has"

    saved_s = difference(result, earlier[0]).saved_s
    least_s = MIN_PART * result.step.time_s
    saves = max(saved_s, key=lambda part: saved_s[part])
    costs = min(saved_s, key=lambda part: saved_s[part])
    if saved_s[saves] >= least_s and -saved_s[costs] >= least_s:
        return f"whether saving on {PART_NAMES[saves]} makes up for the loss on {PART_NAMES[costs]}"
    if -saved_s[costs] >= least_s:
        return f"whether it really loses time on {PART_NAMES[costs]}"
    if saved_s[saves] >= least_s:
        return f"whether it really saves time on {PART_NAMES[saves]}"
    return "whether the same work runs faster in this layout"
