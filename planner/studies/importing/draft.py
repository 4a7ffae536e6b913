"""A scenario in the making: what the files state, what is assumed, and what is still to be asked."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.tree import Tree
from planner.spec.loading import catalog, profiles
from planner.spec.scenario import Cluster, Layout, Training
from planner.spec.system import System
from planner.spec.values import validate

# Other keys are worked out from these, so an override such as "4k" is needed as a number before the scenario loads.
_COUNTS: dict[str, tuple[Any, Tree]] = {
    "cluster": (Cluster, {"system": "any", "gpus": 1}),
    "training": (Training, {"seq_len": 1, "global_batch": 1}),
    "layout": (Layout, {}),
}
UNUSED_ENV = "--env has no effect for"


class OpenQuestions(ScenarioError):
    """The files leave something open. `options` are those that would settle it."""

    options: tuple[str, ...] = ()


@dataclass
class Draft:
    """All keys are dotted. The user's `overrides` win over `keys`, and answer `questions`."""

    overrides: Tree
    keys: Tree = field(default_factory=dict)
    assumed: dict[str, str] = field(default_factory=dict)
    questions: dict[str, str] = field(default_factory=dict)
    """Why each answer is needed, by the option that would give it."""
    unmodelled: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def state(self, key: str, value: object) -> None:
        self.keys[key] = value
        self.assumed.pop(key, None)

    def assume(self, key: str, value: object, reason: str) -> None:
        """Give a value to a key that has none yet."""
        if key not in self.keys:
            self.keys[key] = value
            self.assumed[key] = reason

    def still_assumed(self) -> dict[str, str]:
        return {key: reason for key, reason in self.assumed.items() if key not in self.overrides}

    def ask(self, key: str, reason: str) -> None:
        if key not in self.overrides:
            self.questions.setdefault(f"--set {key}=...", reason)

    def require(self, key: str, reason: str) -> None:
        if key not in self.keys:
            self.ask(key, reason)

    def value(self, key: str) -> Any:
        return self.overrides.get(key, self.keys.get(key))

    def count(self, key: str, default: int = 1) -> int:
        """The value of a whole-number key of the cluster, the training or the layout."""
        value = self.value(key)
        if value in (None, "auto"):
            return default
        section, _, name = key.partition(".")
        table, required = _COUNTS[section]
        return int(getattr(validate(table, required | {name: value}, section), name))

    def data_parallel(self) -> int:
        others = self.count("layout.tp") * self.count("layout.cp") * self.count("layout.pp")
        return max(1, self.count("cluster.gpus") // others)

    def system(self) -> System | None:
        name = catalog.anchored("system", self.value("cluster.system"), Path.cwd())
        if name is None:
            return None
        fit = profiles.shipped_fit()
        return profiles.load_profile(System, "system", name, key="cluster.system", fit=fit, overrides={})

    def raise_questions(self) -> None:
        if self.questions:
            lines = [f"  {option}  ({reason})" for option, reason in self.questions.items()]
            lines += [note for note in self.notes if note.startswith(UNUSED_ENV)]
            error = OpenQuestions("\n".join(["The files leave these open. Add:", *lines]))
            error.options = tuple(self.questions)
            raise error
