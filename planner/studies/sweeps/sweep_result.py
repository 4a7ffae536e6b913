"""The answer of a sweep. It is made of plain values, so a stored one opens without the files that it came from."""

from dataclasses import dataclass
from typing import Any

from planner.files.tree import Tree
from planner.spec.scenario import FORMAT
from planner.studies.common.metrics import figures


@dataclass(frozen=True)
class SweepRow:
    """One value of each swept key, and either its `result`, as `Result.to_dict()` gives it, or why it is illegal."""

    point: Tree
    result: Tree | None
    error: str | None

    @property
    def fits(self) -> bool:
        return bool(self.result and self.result["fits"])

    @property
    def figures(self) -> dict[str, float]:
        """The headline numbers, named as the CSV's columns. An illegal point has none."""
        return figures(self.result) if self.result else {}

    def to_dict(self) -> dict[str, Any]:
        return {"point": self.point, "error": self.error, "result": self.result}


@dataclass(frozen=True)
class Sweep:
    """What `planner.sweep` returns: a row for each combination of `over`, with the last key changing fastest."""

    version: str
    over: dict[str, list[Any]]
    search: bool
    rows: list[SweepRow]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner sweep --json` prints them."""
        head = {"format": FORMAT, "version": self.version, "over": self.over, "search": self.search}
        return head | {"rows": [row.to_dict() for row in self.rows]}
