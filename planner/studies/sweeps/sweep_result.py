"""The result of a sweep. It holds only plain values, so a stored one opens without the files that it came from."""

from dataclasses import dataclass
from typing import Any

from planner.files.tree import Tree
from planner.spec.scenario import FORMAT
from planner.studies.sweeps import headlines
from planner.studies.sweeps.questions import Of


@dataclass(frozen=True)
class SweepRow:
    """One point of a sweep.

    `point` has the value of each swept key. A legal point has a `result`, as the command `of` prints it with `--json`,
    and an illegal one has an `error` that says why. `gap` and `proven` are those of the search for its layout. They
    are None without a search, if no layout fits, or if the sweep was stored by a release that did not record them.
    """

    point: Tree
    result: Tree | None
    error: str | None
    gap: float | None = None
    proven: bool | None = None
    of: Of = "run"

    @property
    def fits(self) -> bool:
        """Whether the point is legal and fits in GPU memory."""
        return bool(self.result and self.result["fits"])

    @property
    def figures(self) -> dict[str, float]:
        """The headline metrics, named as the CSV's columns. An illegal point has none."""
        if not self.result:
            return {}
        return headlines.figures(self.of, self.result)

    @property
    def obstacle(self) -> str | None:
        """Why the point is not feasible, if it is not."""
        return headlines.obstacle(self.of, self.result) if self.result else "illegal"

    @property
    def warnings(self) -> list[str]:
        return headlines.warnings(self.of, self.result) if self.result else []

    def to_dict(self) -> dict[str, Any]:
        proof = {} if self.gap is None else {"gap": self.gap, "proven": self.proven}
        return {"point": self.point, "error": self.error, **proof, "result": self.result}


@dataclass(frozen=True)
class Sweep:
    """What `planner.sweep` returns: a row for each combination of `over`, with the last key changing fastest."""

    version: str
    over: dict[str, list[Any]]
    search: bool
    rows: list[SweepRow]
    of: Of = "run"

    @property
    def unproven(self) -> list[SweepRow]:
        """The rows whose searches ended before they had proven a layout."""
        return [row for row in self.rows if row.proven is False]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner sweep --json` prints them. A sweep of steps has no `of`."""
        return {
            "format": FORMAT,
            "version": self.version,
            **({} if self.of == "run" else {"of": self.of}),
            "over": self.over,
            "search": self.search,
            "rows": [row.to_dict() for row in self.rows],
        }
