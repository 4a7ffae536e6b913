"""A sweep: simulating every combination of some keys' values."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.read import plain
from planner.files.tree import Tree
from planner.spec.loading.scenario import Source
from planner.studies.common.progress import CountCallback, ignore_count
from planner.studies.sweeps import executors, grid, questions
from planner.studies.sweeps.fingerprint import build_id, version
from planner.studies.sweeps.journal import Journal
from planner.studies.sweeps.questions import Of
from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.studies.sweeps.tasks import Query, Reply, question_for

MAX_POINTS = 10_000
MAX_SEARCHED_POINTS = 1_000


def sweep(
    source: Source,
    over: grid.Over,
    overrides: Mapping[str, Any] | None = None,
    *,
    of: str | None = None,
    search: bool = False,
    scheduler: str | None = None,
    keep_in: str | os.PathLike[str] | None = None,
    progress: CountCallback | None = None,
) -> Sweep:
    """Simulate every combination of the values in `over`, on all cores or on the Dask cluster at `scheduler`.

    Each point answers the question `of`: "run", "plan" or "inference". By default it is the one that reads the keys.
    With `search`, each point gets its own best layout. Until the sweep ends, finished rows are kept in the folder
    `keep_in`, and the same call resumes from them. `progress` is called with the rows finished and their total.
    """
    plan = SweepPlan.read(source, over, overrides, search, of)
    if keep_in is None:
        return plan.run(None, scheduler, progress)

    with Journal(Path(keep_in), plan.digest()) as journal:
        result = plan.run(journal, scheduler, progress)
        journal.remove()
    return result


@dataclass(frozen=True)
class SweepPlan:
    """A sweep that is ready to run, with a scenario for each point.

    Every point is read before any is simulated, so editing a file does not affect a sweep that is running.
    """

    over: grid.Axes
    search: bool
    scenarios: list[grid.ScenarioOrError]
    of: Of
    overrides: Tree

    @classmethod
    def read(
        cls, source: Source, over: grid.Over, overrides: Mapping[str, Any] | None, search: bool, of: str | None = None
    ) -> "SweepPlan":
        """Check the sweep, and read each of its points."""
        _check_size(over, search)
        settings = plain(overrides or {})
        axes = grid.checked_axes(over, settings, search)
        question = questions.choose(of, grid.varied_keys(axes), [grid.written_keys(source, axes, settings)])
        grid.check_options(question, settings, search)
        scenarios = list(grid.read_points(source, axes, settings, question))
        return cls(grid.with_parsed_numbers(axes, scenarios), search, scenarios, question, settings)

    def digest(self) -> str:
        """A digest of everything that the rows depend on, including each value in the models and profiles."""
        header = json.dumps([build_id(), self.over, self.search, self.of])
        digest = hashlib.sha256(header.encode())
        for scenario in self.scenarios:
            written = None if isinstance(scenario, str) else scenario.written
            text = json.dumps([repr(scenario), written], sort_keys=True, default=str)
            digest.update(text.encode())
        return digest.hexdigest()[:16]

    def run(self, journal: Journal | None, scheduler: str | None, progress: CountCallback | None) -> Sweep:
        """Compute the rows that the journal lacks, and add each to it as it finishes."""
        report_progress = progress or ignore_count
        points = grid.points(self.over)
        rows = journal.rows() if journal else {}
        errors, queries = self._unfinished(rows)

        def record(number: int, reply: Reply) -> None:
            rows[number] = _row(points[number], reply, self.of)
            if journal:
                journal.add(number, rows[number])

        with _answers(queries, scheduler) as answers:
            if journal:
                journal.start(self._result(rows=[]))
            for number, error in errors.items():
                record(number, Reply(error))
            report_progress(len(rows), len(points))
            for number, reply in answers:
                record(number, reply)
                report_progress(len(rows), len(points))
        return self._result([rows[number] for number in range(len(points))])

    def _unfinished(self, finished: Mapping[int, SweepRow]) -> tuple[dict[int, str], dict[int, Query]]:
        """By point number, the errors of the unfinished points that could not be read, and the queries of the rest."""
        question = question_for(self.of, self.search)
        points = grid.points(self.over)
        errors = {}
        queries = {}
        for number, scenario in enumerate(self.scenarios):
            if number in finished:
                continue
            if isinstance(scenario, str):
                errors[number] = scenario
            else:
                queries[number] = Query(question, scenario, self.overrides | points[number])
        return errors, queries

    def _result(self, rows: list[SweepRow]) -> Sweep:
        return Sweep(version(), self.over, self.search, rows, self.of)


@contextmanager
def _answers(queries: Mapping[int, Query], scheduler: str | None) -> Iterator[executors.Answers]:
    """Connect to the scheduler, if there is one. The work starts when the first answer is asked for."""
    if scheduler is None:
        with closing(executors.on_cores(queries)) as answers:
            yield answers
    else:
        with executors.connect(scheduler) as client, closing(executors.on_dask(client, queries)) as answers:
            yield answers


def _row(point: Tree, reply: Reply, of: Of) -> SweepRow:
    answer, gap, proven = reply
    if isinstance(answer, str):
        return SweepRow(point, result=None, error=answer, of=of)
    return SweepRow(point, result=answer.to_dict(), error=None, gap=gap, proven=proven, of=of)


def _check_size(over: grid.Over, search: bool) -> None:
    count = grid.size(over)
    if not over:
        raise ScenarioError("a sweep needs a key to vary, such as --over layout.ep=8,16,32.")
    limit = MAX_SEARCHED_POINTS if search else MAX_POINTS
    if count <= limit:
        return

    size_text = f"{count:,} points"
    if len(over) > 1:
        shape = " × ".join(f"{len(values):,}" for values in over.values())
        size_text += f" ({shape})"
    limit_text = f"{limit:,}"
    if search:
        limit_text += " with --search"
    raise ScenarioError(f"the sweep has {size_text}, and the limit is {limit_text}. Use fewer values, or split it.")
