"""The layouts of a search as tables, which name a layout by the same label wherever it stands."""

from collections.abc import Callable, Sequence

from planner.sim.result import Result
from planner.studies.search.result import SearchResult
from planner.views.figures.panel import MISSING, DataTable, Panel, labelled_notes
from planner.views.format import search as words
from planner.views.format.settings import layout_words
from planner.views.format.text import seconds

AddressOf = Callable[[Result], str]
"""Gives the dashboard address that loads a layout. A report has no addresses."""


class SearchTables:
    """For a search that has a winner."""

    def __init__(self, found: SearchResult, address_of: AddressOf | None) -> None:
        self.found = found
        self.address_of = address_of
        self.labels = words.Labels(found)

    def best(self) -> Panel:
        found = self.found
        columns = {
            ">Chance of being fastest": words.chances(found),
            ">MFU": [f"{result.step.mfu:.1%}" for result in found.best],
            "Runs as it is on": _targets_of(found.best),
        }
        table = self._table(found.best, columns)
        notes = labelled_notes("Note", found.notes)
        return Panel("best", "The best layouts", words.effort_text(found), table=table, notes=notes)

    def targets(self, command: Sequence[str]) -> list[Panel]:
        targets = words.targets_by_speed(self.found)
        if not targets:
            return []
        results = {to: target.result for to, target in targets.items() if target.result}
        notes = []
        for to, target in targets.items():
            if remarks := words.target_remarks(self.found, target):
                notes.append((to, ("" if target.result else "has none: ") + "; ".join(remarks)))
        commands = words.launch_commands(self.found, command) if command else []
        code = "\n".join(map(" ".join, commands))
        table = self._table(list(results.values()), {"Target": list(results)})
        return [Panel("launchable", words.LAUNCH_TITLE, table=table, notes=notes, code=code)]

    def smaller(self) -> list[Panel]:
        results = words.smaller(self.found)
        if not results:
            return []
        table = self._table(results, {"Runs as it is on": _targets_of(results)})
        return [Panel("smaller", words.SMALLER_TITLE, table=table)]

    def trials(self) -> list[Panel]:
        if not words.has_a_choice(self.found):
            return []
        trials = self.found.trials
        results = [trial.result for trial in trials]
        columns = {"Runs as it is on": _targets_of(results), "It would settle": [trial.settles for trial in trials]}
        return [Panel("trials", words.TRIALS_TITLE, table=self._table(results, columns))]

    def conclusion(self) -> Panel:
        return Panel("verdict", words.headline(self.found), notes=list(words.conclusion_rows(self.found, self.labels)))

    def _table(self, results: Sequence[Result], columns: dict[str, list[str]]) -> DataTable:
        """`columns` follow those that every table has."""
        headers = ["", "Layout", ">Step", ">Against 1 (80% interval)", ">Needs", *columns]
        rows = [
            [
                self.labels.of(result),
                layout_words(result),
                seconds(result.step.time_s),
                words.against_winner(self.found, result) or MISSING,
                f"{result.memory.needed_gib:,.1f} GiB",
                *cells,
            ]
            for result, *cells in zip(results, *columns.values(), strict=True)
        ]
        return DataTable(headers, rows, list(map(self.address_of, results)) if self.address_of else [])


def _targets_of(results: Sequence[Result]) -> list[str]:
    return [", ".join(words.runs_on(result)) or "no target" for result in results]
