"""One question about one scenario, in a form that needs none of the user's files, so that any worker can answer it."""

import hashlib
import threading
from dataclasses import dataclass
from functools import cache
from importlib import import_module, resources
from pathlib import Path
from typing import Literal

from planner.files.errors import ScenarioError
from planner.sim.diagnostics.interval import INTERVALS_FILE
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading import catalog, profiles
from planner.spec.scenario import Scenario

Question = Literal["run", "search", "size"]
Answer = Result | str
"""A result, or the reason why there is none."""

ONE_AT_A_TIME = threading.Lock()  # for a worker with threads, which would gain nothing and share every cache


@dataclass(frozen=True)
class Query:
    question: Question
    scenario: Scenario


def perform(task: Query) -> Answer:
    try:
        if task.question == "run":
            return simulate(task.scenario)
        return _best(task.scenario) if task.question == "search" else _smallest(task.scenario)
    except ScenarioError as error:
        return str(error)


def _best(scenario: Scenario) -> Answer:
    from planner.studies.search.search import search

    found = search(scenario, top=1)
    return found.best[0] if found.best else found.closest or "No layout is legal."


def _smallest(scenario: Scenario) -> Answer:
    from planner.studies.search.size import size

    return size(scenario).result or "It fits on no number of GPUs."


def version() -> str:
    return str(import_module("planner").__version__)


@cache
def build() -> str:
    """The version, and a digest of the code and constants behind a result: a checkout changes under one version."""
    digest = hashlib.sha256()
    package = Path(str(resources.files("planner")))
    code = sorted(package.rglob("*.py"), key=Path.as_posix)
    data = map(catalog.data_path, (profiles.CURVES_FILE, profiles.CONSTANTS_FILE, INTERVALS_FILE))
    for path in (*(path for path in code if path.relative_to(package).parts[0] not in ("views", "cli")), *data):
        digest.update(path.read_text(encoding="utf-8").encode())
    return f"{version()}+{digest.hexdigest()[:8]}"
