"""Published RL steps and weight syncs, read from scenarios/measured/rl-runs.jsonl."""

from typing import NamedTuple

from planner.files.read import parse_json, read_text
from planner.files.tree import Tree, merged
from planner.spec.loading.catalog import data_path
from planner.spec.loading.scenario import read_scenario
from planner.spec.loading.serving import PLACEHOLDERS
from planner.spec.scenario import Scenario

RUNS_FILE = "scenarios/measured/rl-runs.jsonl"
STAGES = {
    "step_s": "whole step",
    "generation_s": "generation",
    "logprob_s": "log-probabilities",
    "train_s": "training",
    "weight_sync_s": "weight sync",
}


class RlRun(NamedTuple):
    """`measured` has the seconds of those `STAGES` that can be scored."""

    id: str
    publisher: str
    source: str
    scenario: Scenario
    measured: dict[str, float]


class Unscored(NamedTuple):
    """A published run whose step cannot be predicted, and what it lacks."""

    id: str
    reason: str


def read_rl_runs() -> list[RlRun]:
    return [_rl_run(row) for row in _rows() if "measured" in row]


def unscored_rl_runs() -> list[Unscored]:
    return [Unscored(row["id"], row["unscored"]) for row in _rows() if "unscored" in row]


def _rows() -> list[Tree]:
    return [parse_json(line) for line in read_text(data_path(RUNS_FILE)).splitlines()]


def _rl_run(row: Tree) -> RlRun:
    unknown = row["measured"].keys() - STAGES.keys()
    if unknown:
        raise ValueError(f"{RUNS_FILE}: {row['id']} has the unknown stages {sorted(unknown)}.")
    scenario = read_scenario(merged(PLACEHOLDERS, row["scenario"]))
    return RlRun(row["id"], row["publisher"], row["source"], scenario, row["measured"])
