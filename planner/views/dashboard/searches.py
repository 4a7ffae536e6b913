"""Layout searches, one at a time, each in a thread so that the page still answers."""

import json
import threading
from dataclasses import dataclass

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.spec.scenario import Scenario
from planner.studies.common.metrics import is_searched
from planner.studies.search.result import SearchResult
from planner.studies.search.search import search

KEPT = 8


class Stopped(Exception):
    """Raised inside a search, from its report of progress."""


@dataclass
class Running:
    """`line` says how far it is, or why it ended with nothing `found`."""

    line: str = "starting"
    found: SearchResult | None = None
    done: bool = False
    stop: bool = False

    def run(self, scenario: Scenario) -> None:
        try:
            self.found = search(scenario.written, progress=self._report)
        except (ScenarioError, Stopped) as error:
            self.line = str(error)
        except BaseException:
            self.line = "The search failed; the terminal says why."
            raise
        finally:
            self.done = True

    def _report(self, line: str) -> None:
        if self.stop:
            raise Stopped("The search was stopped.")
        self.line = line


def _question(scenario: Scenario) -> str:
    """What a search depends on, so that its results stay while one of its layouts is loaded."""
    keys = flattened(scenario.written | {"about": {}})
    return json.dumps({key: value for key, value in keys.items() if not is_searched(key)}, sort_keys=True, default=str)


class Searches:
    def __init__(self) -> None:
        self._all: dict[str, Running] = {}
        self._lock = threading.Lock()

    def of(self, scenario: Scenario, command: str) -> Running | None:
        """The scenario's search, if it has had one, after "start", "stop" or no command."""
        question = _question(scenario)
        with self._lock:
            for running in self._all.values() if command else ():
                running.stop = True
            if command == "start":
                self._all = dict(list(self._all.items())[-KEPT:]) | {question: Running()}
                threading.Thread(target=self._all[question].run, args=(scenario,), daemon=True).start()
            return self._all.get(question)
