"""Stored sweeps: the journal that keeps each row as it finishes, and reading one back."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.read import parse_json, read_bytes, read_text
from planner.files.tree import Tree, flattened
from planner.spec.loading import profiles
from planner.spec.loading.origins import placed
from planner.studies.common.metrics import PATHS, REPORTED
from planner.studies.sweeps.sweep_result import Sweep, SweepRow

PATTERN = "planner-sweep-{}.partial"
MAX_STORED_BYTES = 2**28
_WORDS = ("layout.schedule", "layout.sharding", "layout.mesh", "training.recompute")


class Journal:
    """JSON lines: the sweep without its rows, then each row with its `number`.

    The name holds a digest of all that the rows depend on, so no other sweep reads the file or writes to it.
    """

    def __init__(self, folder: Path, digest: str) -> None:
        self.path = folder / PATTERN.format(digest)

    def rows(self) -> dict[int, SweepRow]:
        return _rows(self.path.read_bytes()) if self.path.exists() else {}

    def start(self, empty: Sweep) -> None:
        """A resumed sweep repeats the heading, which also ends a line that a kill cut short."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._append(empty.to_dict())
        except OSError as error:
            raise ScenarioError(f"{self.path.parent}: cannot keep finished rows there: {error.strerror}.") from None

    def add(self, number: int, row: SweepRow) -> None:
        self._append({"number": number} | row.to_dict())

    def _append(self, entry: Tree) -> None:
        with self.path.open("ab") as file:
            file.write(b"\n" * bool(file.tell()) + json.dumps(entry, separators=(",", ":")).encode())
            file.flush()
            os.fsync(file.fileno())

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def _entries(raw: bytes) -> list[Tree]:
    """The lines that are whole."""
    entries = []
    for line in raw.splitlines():
        with suppress(ValueError, RecursionError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict)]


def _rows(raw: bytes) -> dict[int, SweepRow]:
    rows = {}
    for entry in _entries(raw):
        with suppress(KeyError, TypeError):
            rows[entry["number"]] = _row(entry)
    return rows


def _row(entry: Tree) -> SweepRow:
    return SweepRow(entry["point"], entry["result"], entry["error"])


def read_sweep(path: Path) -> Sweep | None:
    """The sweep in a JSON result, or the finished part of one in a journal. None if the file is neither."""
    ending, raw = path.suffix.lower(), b""
    if ending not in (".json", ".partial") or not os.path.isfile(path):  # noqa: PTH113 - an impossible name is no error
        return None
    try:
        if ending == ".partial":
            heads: list[Any] = _entries(raw := read_bytes(path, MAX_STORED_BYTES))
        else:
            heads = [parse_json(read_text(path, MAX_STORED_BYTES))]
    except (ValueError, RecursionError) as error:
        reason = error if isinstance(error, ScenarioError) else ScenarioError(f"is not whole JSON: {error}.")
        raise placed(reason, {"": str(path)}) from None
    head = next((head for head in heads if isinstance(head, dict) and "rows" in head), None)
    if head is None:
        return None
    with profiles.inside(path):
        profiles.check_format(head)
        try:
            kept = sorted(_rows(raw).items())
            rows = [*map(_row, head["rows"]), *(row for _, row in kept)]
            found = Sweep(head["version"], head["over"], head["search"], rows)
            if _is_whole(found):
                return found
        except (KeyError, TypeError, AttributeError, ArithmeticError, ValueError, RecursionError):
            pass
        raise ScenarioError("is not a sweep as `planner sweep` stores one: a key is missing or has the wrong type.")


def _is_whole(found: Sweep) -> bool:
    """Whether it has all that a table, a CSV file or a report of it shows."""
    json.dumps(found.to_dict(), allow_nan=False)
    return (
        isinstance(found.version, str)
        and isinstance(found.search, bool)
        and bool(found.over)
        and all(isinstance(values, list) and values for values in found.over.values())
        and all(row.point.keys() == found.over.keys() for row in found.rows)
        and all(value in found.over[key] for row in found.rows for key, value in row.point.items())
        and all(isinstance(row.error, str) if row.result is None else _has_result(row) for row in found.rows)
    )


def _has_result(row: SweepRow) -> bool:
    result, numbers = row.result or {}, row.figures
    settings = flattened(result["scenario"])
    return (
        row.error is None
        and isinstance(result["fits"], bool)
        and all(
            isinstance(count, int | float) for count in (result["mesh"]["dp"], result["model"]["routed_expert_params"])
        )
        and isinstance(result["warnings"], list)
        and all(isinstance(words, str) for words in (result["bottleneck"], *result["warnings"]))
        and numbers.keys() >= {name for name, (part, _) in PATHS.items() if part != "run"}
        and all(0 <= number < math.inf for number in numbers.values())
        and min(numbers["time_s"], numbers["time_high_s"]) > 0
        and all(isinstance(settings[key], str | list if key in _WORDS else int | float) for key in REPORTED)
    )
