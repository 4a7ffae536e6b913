"""What the browser can ask of a worker. Arguments and answers are JSON, and a state comes as its address's query."""

from dataclasses import replace
from typing import Any

from planner.files.errors import ScenarioError
from planner.studies.search.result import SearchInterrupted
from planner.studies.search.search import search
from planner.views.dashboard import controls, deferred, edits
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.remedies import remedies
from planner.views.dashboard.shelf import Shelf
from planner.views.dashboard.state import LocalScenarios, State
from planner.views.dashboard.worker import Line
from planner.views.figures.panel import Panel
from planner.views.report.html import fragment


class Actions:
    def __init__(self, line: Line, offered: LocalScenarios, first: State, version: str) -> None:
        """`first` is the state that an address with no query shows."""
        self._line = line
        self._pages = Pages(offered, Shelf(line))
        self._first = first
        self._version = version

    def edit(self, query: str, good: str, event: edits.Event) -> dict[str, Any]:
        """The address after an event, and what the sidebar then shows. `good` is the last that had an answer."""
        try:
            state = State.parse(query) if query else self._first
        except ScenarioError as error:
            after = edits.Outcome(State(), str(error), took_text=False)
        else:
            after = edits.apply(state, event, self._pages)
        offered = self._pages.offered
        shown = controls.contents(after.state, offered, _fallbacks(after.state, good))
        return {
            "query": after.state.query,
            "problem": after.problem,
            "took_text": after.took_text,
            "controls": {controls.component_id(name): control._asdict() for name, control in shown.items()},
            "uploads": fragment("uploads", edits.upload_removals(after.state)),
            "search_key": self._pages.searches.key(after.state),
        }

    def page(self, query: str, good: str, problem: str) -> dict[str, str]:
        state = State.parse(query)
        html, drawn = self._pages.html(state, _fallbacks(state, good), problem)
        return {"html": html, "good": drawn.query if drawn else good}

    def part(self, part: str, query: str) -> dict[str, str]:
        try:
            return deferred.PARTS[part](self._pages, State.parse(query))._asdict()
        except ScenarioError as error:
            return deferred.PartReply(fragment("panels", [Panel("refused", part.title(), str(error))]))._asdict()

    def remedy(self, query: str) -> str:
        return fragment("remedies", remedies(self._pages, State.parse(query)))

    def search(self, query: str) -> bool:
        """Search, and keep the answer for the Search tab. False if it was stopped before it had one."""
        state = State.parse(query)
        try:
            with self._line.stoppable():
                found = search(state.read(self._pages.offered).written, progress=self._line.progress)
        except SearchInterrupted as stop:
            found = stop.found
        except KeyboardInterrupt:
            return False
        self._pages.searches.keep(state, found)
        return True

    def download(self, what: str, query: str) -> tuple[str, str]:
        return deferred.download(self._pages, State.parse(query), what, self._version)


def _fallbacks(state: State, good: str) -> list[State]:
    """What to show, in the same view, while a state has no answer."""
    earlier = [state.with_job(State.parse(good))] if good else []
    return [*earlier, replace(state, changes={})]
