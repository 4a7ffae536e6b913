"""Layout searches, one at a time, each in a thread so that the page still answers."""

import json
import threading
from dataclasses import dataclass

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.spec.scenario import Scenario
from planner.studies.common.metrics import is_searched
from planner.studies.search.result import SearchInterrupted, SearchResult
from planner.studies.search.search import search

EARLIER_SEARCHES_KEPT = 8


class SearchStopped(KeyboardInterrupt):
    """Raised from a search's progress callback, to end the search as Ctrl-C would."""


@dataclass
class SearchTask:
    """One search, which may still be running."""

    status: str = "starting"  # how far it is, or why it ended with nothing found
    found: SearchResult | None = None
    done: bool = False
    stop_requested: bool = False

    def run(self, scenario: Scenario) -> None:
        try:
            self.found = search(scenario.written, progress=self._on_progress)
        except SearchInterrupted as stop:
            self.found = stop.found
        except (ScenarioError, SearchStopped) as error:
            self.status = str(error)
        except BaseException:
            self.status = "The search failed; the terminal says why."
            raise
        finally:
            self.done = True

    def _on_progress(self, status: str) -> None:
        if self.stop_requested:
            raise SearchStopped("The search was stopped.")
        self.status = status


class Searches:
    """The server's latest searches, by the scenario that each was for."""

    def __init__(self) -> None:
        self._tasks: dict[str, SearchTask] = {}
        self._lock = threading.Lock()

    def task_for(self, scenario: Scenario, command: str) -> SearchTask | None:
        """The scenario's search, if it has had one, after "start", "stop" or no command.

        Either command stops any search that is running.
        """
        key = _cache_key(scenario)
        with self._lock:
            if command:
                for task in self._tasks.values():
                    task.stop_requested = True
            if command == "start":
                self._start(key, scenario)
            return self._tasks.get(key)

    def _start(self, key: str, scenario: Scenario) -> None:
        latest = list(self._tasks.items())[-EARLIER_SEARCHES_KEPT:]
        task = SearchTask()
        self._tasks = dict(latest) | {key: task}
        threading.Thread(target=task.run, args=(scenario,), daemon=True).start()


def _cache_key(scenario: Scenario) -> str:
    """The keys that a search does not choose, so that its results stay when one of its layouts is loaded."""
    settings = flattened(scenario.written | {"about": {}})
    fixed = {key: value for key, value in settings.items() if not is_searched(key)}
    return json.dumps(fixed, sort_keys=True, default=str)
