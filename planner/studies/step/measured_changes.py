"""What a change of one key really gained, where a job like the user's was published both with it and without."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from planner.files.read import read_text
from planner.files.tree import Tree
from planner.sim.diagnostics.evidence import features, timed_runs, unmeasured
from planner.spec.loading.catalog import data_path
from planner.spec.scenario import Scenario
from planner.studies.step.settings import differing_settings, step_settings
from planner.workload.legality import legal_job

CHANGES_FILE = "scenarios/fitted/changes.json"
# Where another key changes too, these only follow from it.
FOLLOWING_KEYS = ("layout.dense_shard", "layout.expert_shard", "layout.expert_split", "optimizer.distribution")
MAX_DISTANCE = 3  # assumed: as far as one size that is 8 times as large, or nine that are each doubled


class Change(NamedTuple):
    key: str
    before: Any
    after: Any


class PublishedPair(NamedTuple):
    """Two timed runs. `dispatcher` is the first's, and `gain` the share of tokens/s/GPU that the change added."""

    change: Change
    run_before: str
    run_after: str
    dispatcher: str
    gain: float


@dataclass(frozen=True)
class MeasuredChange:
    """`gain` was measured between two published runs, and `predicted_gain` is the cross-validated one for them."""

    run_before: str
    run_after: str
    source: str
    gain: float
    predicted_gain: float


def single_change(before: Tree, after: Tree) -> Change | None:
    """The one key in which two jobs' `step_settings` differ, or None if there is not just one."""
    differing = differing_settings(before, after)
    keys = [key for key in differing if key not in FOLLOWING_KEYS] or differing
    if len(keys) != 1:
        return None
    (key,) = keys
    return Change(key, before.get(key), after.get(key))


def measured_change(before: Scenario, after: Scenario) -> MeasuredChange | None:
    """The nearest published pair with this change and the same kind of model, system, network, stack and dispatcher.

    None speaks for a job with something unmeasured, such as a changed GPU or a much slower link.
    """
    change = single_change(step_settings(before), step_settings(after))
    job = legal_job(before)
    if change is None or unmeasured(job):
        return None
    ours = features(job)
    runs = {timed.run.id: timed for timed in timed_runs()}

    def distance(pair: PublishedPair) -> float:
        theirs = runs[pair.run_before].features
        same_dispatcher = before.layout.ep == 1 or pair.dispatcher == before.stack.dispatcher
        if theirs.labels != ours.labels or not same_dispatcher:
            return math.inf
        return math.dist(ours.log_sizes, theirs.log_sizes)

    nearest = min((pair for pair in published_pairs() if pair.change == change), key=distance, default=None)
    if nearest is None or distance(nearest) > MAX_DISTANCE:
        return None
    first, second = runs[nearest.run_before].run, runs[nearest.run_after].run
    predicted_gain = (1 + nearest.gain) * (1 + first.error) / (1 + second.error) - 1
    return MeasuredChange(first.id, second.id, first.source, nearest.gain, predicted_gain)


@cache
def published_pairs() -> list[PublishedPair]:
    table = json.loads(read_text(data_path(CHANGES_FILE)))
    return [PublishedPair(Change(*change), *rest) for change, *rest in table["pairs"]]


def changes_json(pairs: Iterable[PublishedPair]) -> str:
    """The contents of `CHANGES_FILE`: a line for each pair."""
    about = "Timed runs that differ in one key, and the measured gain. Written by `make refit`; do not edit."
    rows = ",\n".join(json.dumps(pair, separators=(",", ":")) for pair in pairs)
    return f'{{"about": "{about}",\n"pairs": [\n{rows}\n]}}\n'
