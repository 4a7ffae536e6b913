"""Stored sweeps: the journal that keeps each row as it finishes, and reading one back."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from planner.spec import profiles
from planner.spec.errors import ScenarioError
from planner.spec.files import Tree
from planner.studies.sweep_result import Row, Sweep

PATTERN = "planner-sweep-{}.partial"


class Journal:
    """JSON lines: the sweep without its rows, then each row with its `number`.

    The name holds a digest of all that the rows depend on, so no other sweep reads the file or writes to it.
    """

    def __init__(self, folder: Path, digest: str) -> None:
        self.path = folder / PATTERN.format(digest)

    def rows(self) -> dict[int, Row]:
        return _rows(self.path.read_bytes()) if self.path.exists() else {}

    def start(self, empty: Sweep) -> None:
        """A resumed sweep repeats the heading, which also ends a line that a kill cut short."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._append(empty.to_dict())
        except OSError as error:
            raise ScenarioError(f"{self.path.parent}: cannot keep finished rows there: {error.strerror}.") from None

    def add(self, number: int, row: Row) -> None:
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


def _rows(raw: bytes) -> dict[int, Row]:
    rows = {}
    for entry in _entries(raw):
        with suppress(KeyError, TypeError):
            rows[entry["number"]] = _row(entry)
    return rows


def _row(entry: Tree) -> Row:
    return Row(entry["point"], entry["result"], entry["error"])


def read_sweep(path: Path) -> Sweep | None:
    """The sweep in a JSON result, or the finished part of one in a journal. None if the file is neither."""
    try:
        raw = path.read_bytes() if path.suffix.lower() in (".json", ".partial") else b""
        heads: list[Any] = _entries(raw) if path.suffix == ".partial" else [json.loads(raw)]
    except (OSError, ValueError, RecursionError):
        return None
    head = next((head for head in heads if isinstance(head, dict) and "rows" in head), None)
    if head is None:
        return None
    with profiles.inside(path):
        profiles.check_format(head)
        try:
            kept = sorted(_rows(raw).items()) if path.suffix == ".partial" else []
            rows = [*map(_row, head["rows"]), *(row for _, row in kept)]
            found = Sweep(head["version"], head["over"], head["search"], rows)
            if _is_whole(found):
                return found
        except (KeyError, TypeError, AttributeError, ArithmeticError):
            pass
        raise ScenarioError("is not a sweep as `planner sweep` stores one: a key is missing or has the wrong type.")


def _is_whole(found: Sweep) -> bool:
    return all(isinstance(values, list) for values in found.over.values()) and all(
        row.point.keys() == found.over.keys()
        and (row.result.keys() >= {"fits", "warnings"} if row.result else isinstance(row.error, str))
        and all(map(math.isfinite, row.figures.values()))
        for row in found.rows
    )
