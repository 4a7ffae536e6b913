"""A grid of what-ifs."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.read import plain
from planner.spec.loading.scenario import Source
from planner.spec.scenario import Scenario
from planner.studies.common.progress import CountCallback
from planner.studies.sweeps import grid
from planner.studies.sweeps.journal import Journal
from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.studies.sweeps.tasks import Query, build, version

MAX_POINTS = 10_000
MAX_SEARCHES = 1_000


def sweep(
    source: Source,
    over: grid.Over,
    overrides: Mapping[str, Any] | None = None,
    *,
    search: bool = False,
    scheduler: str | None = None,
    keep_in: str | os.PathLike[str] | None = None,
    progress: CountCallback | None = None,
) -> Sweep:
    """Simulate every combination of the values in `over`, on all cores or on the Dask cluster at `scheduler`.

    With `search`, each point gets its own best layout. Until the sweep ends, finished rows are kept in the folder
    `keep_in`, and the same call resumes from them. `progress` is called with the rows finished and their total.
    """
    plan = SweepPlan.of(source, over, overrides, search)
    journal = None if keep_in is None else Journal(Path(keep_in), plan.digest())
    found = plan.run(journal, scheduler, progress)
    if journal:
        journal.remove()
    return found


@dataclass(frozen=True)
class SweepPlan:
    """Every point, read before any is simulated, so that a file that is edited meanwhile changes none of them."""

    over: grid.Axes
    search: bool
    scenarios: list[Scenario | str]

    @classmethod
    def of(cls, source: Source, over: grid.Over, overrides: Mapping[str, Any] | None, search: bool) -> "SweepPlan":
        _check_size(over, search)
        settings = plain(overrides or {})
        axes = grid.checked_axes(over, settings, search)
        scenarios = list(grid.read_points(source, axes, settings))
        return cls(grid.as_read(axes, scenarios), search, scenarios)

    def digest(self) -> str:
        """Of all that the rows depend on, down to each figure of the models and profiles."""
        digest = hashlib.sha256(json.dumps([build(), self.over, self.search]).encode())
        for scenario in self.scenarios:
            written = None if isinstance(scenario, str) else scenario.written
            digest.update(json.dumps([repr(scenario), written], sort_keys=True, default=str).encode())
        return digest.hexdigest()[:16]

    def run(self, journal: Journal | None, scheduler: str | None, progress: CountCallback | None) -> Sweep:
        from planner.studies.sweeps import executors

        points, report = grid.points(self.over), progress or (lambda done, total: None)
        rows = journal.rows() if journal else {}
        unread = {n: SweepRow(points[n], None, why) for n, why in enumerate(self.scenarios) if isinstance(why, str)}
        tasks = {
            number: Query("search" if self.search else "run", scenario)
            for number, scenario in enumerate(self.scenarios)
            if number not in rows and not isinstance(scenario, str)
        }
        with ExitStack() as stack:
            client = None if scheduler is None else stack.enter_context(executors.connect(scheduler))
            answers = executors.on_cores(tasks) if client is None else executors.on_dask(client, tasks)
            if journal:
                journal.start(Sweep(version(), self.over, self.search, []))
                for number in unread.keys() - rows.keys():
                    journal.add(number, unread[number])
            rows |= unread
            report(len(rows), len(points))
            for number, answer in stack.enter_context(closing(answers)):
                point = points[number]
                rows[number] = (
                    SweepRow(point, None, answer)
                    if isinstance(answer, str)
                    else SweepRow(point, answer.to_dict(), None)
                )
                if journal:
                    journal.add(number, rows[number])
                report(len(rows), len(points))
        return Sweep(version(), self.over, self.search, [rows[number] for number in range(len(points))])


def _check_size(over: grid.Over, search: bool) -> None:
    count, limit = grid.size(over), MAX_SEARCHES if search else MAX_POINTS
    if not over:
        raise ScenarioError("a sweep needs a key to vary, such as --over layout.ep=8,16,32.")
    if count > limit:
        shape = f" ({' × '.join(f'{len(values):,}' for values in over.values())})" * (len(over) > 1)
        rule = f"the limit is {limit:,}" + " with --search" * search
        raise ScenarioError(f"the sweep has {count:,} points{shape}, and {rule}. Use fewer values, or split it.")
