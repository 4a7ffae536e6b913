"""The answers of layout searches. Each is kept for every scenario that would give the same layouts."""

import hashlib
import json
from dataclasses import fields, replace
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.sim.result import Result
from planner.sim.summary import whole_run
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.studies.common.metrics import is_searched
from planner.studies.search.result import Launchable, SearchResult, Trial
from planner.views.dashboard.shelf import Shelf
from planner.views.dashboard.state import LocalScenarios, State

# These turn a step into days and dollars, and a kept answer follows them.
RUN_KEYS = ("training.tokens", "cluster.usd_per_gpu_hour")
UNREAD_TABLES = ("about", "failures", "checkpoints", "inference", "rl", "phase")


def bears_on_search(key: str) -> bool:
    return key not in RUN_KEYS and key.partition(".")[0] not in UNREAD_TABLES


class Searches:
    def __init__(self, offered: LocalScenarios, shelf: Shelf) -> None:
        self._offered = offered
        self._shelf = shelf

    def key(self, state: State) -> str:
        """The same for states that share a search, as do its own layouts. Empty if the scenario cannot be read."""
        try:
            settings = flattened(state.read(self._offered).written)
        except ScenarioError:
            return ""
        fixed = {key: value for key, value in settings.items() if bears_on_search(key) and not is_searched(key)}
        return "search" + hashlib.sha256(json.dumps(fixed, sort_keys=True, default=str).encode()).hexdigest()

    def keep(self, state: State, found: SearchResult) -> None:
        """A search that was stopped does not replace one that another tab has finished."""
        earlier = self._shelf.get(self.key(state))
        if not found.interrupted or earlier is None or earlier.interrupted:
            self._shelf.put(self.key(state), found)

    def found(self, state: State) -> SearchResult | None:
        """The state's search, if it has had one, with the days and the cost of the state's own run."""
        found: SearchResult | None = self._shelf.get(self.key(state))
        if found is None:
            return None
        now, then = flattened(state.read(self._offered).written), flattened(found.scenario.written)
        changes = {key: now.get(key, "auto") for key in RUN_KEYS if now.get(key) != then.get(key)}
        return _RunChanger(changes).within(found) if changes else found


class _RunChanger:
    """Applies changes to `RUN_KEYS` throughout a search's answer. A result that is there twice stays one object."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self._changes = changes
        self._results: dict[int, Result] = {}

    def within(self, part: Any) -> Any:
        match part:
            case Result():
                if id(part) not in self._results:
                    scenario = self.within(part.scenario)
                    self._results[id(part)] = replace(part, scenario=scenario, run=whole_run(scenario, part.step))
                return self._results[id(part)]
            case Scenario():
                read_again = changed(part, self._changes)  # and so without the defaults that were filled in
                return replace(read_again, layout=part.layout, optimizer=part.optimizer, simulation=part.simulation)
            case SearchResult() | Launchable() | Trial():
                return replace(part, **{one.name: self.within(getattr(part, one.name)) for one in fields(part)})
            case list():
                return [self.within(item) for item in part]
            case dict():
                return {key: self.within(item) for key, item in part.items()}
        return part
