"""Sweeps on disk: the journal that saves each row as it finishes, and reading a stored sweep back."""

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
from planner.studies.common import metrics
from planner.studies.sweeps.sweep_result import Sweep, SweepRow

FILE_NAME = "planner-sweep-{digest}.partial"
MAX_STORED_BYTES = 2**28
# Those of `metrics.REPORTED` whose value is a word or a list of words. The others are numbers.
TEXT_SETTINGS = ("layout.schedule", "layout.sharding", "layout.mesh", "training.recompute")


class Journal:
    """The finished rows of a sweep that is running, from which it can resume.

    The file is JSON lines: a header, which is the sweep without its rows, and then each row with its `number`. Its
    name holds a digest of everything that the rows depend on, so no other sweep reads it or writes to it.
    """

    def __init__(self, folder: Path, digest: str) -> None:
        self.path = folder / FILE_NAME.format(digest=digest)

    def rows(self) -> dict[int, SweepRow]:
        """The rows saved so far, by point number."""
        if not self.path.exists():
            return {}
        return _numbered_rows(_complete_lines(self.path.read_bytes()))

    def others(self) -> list[Path]:
        """The journals of other sweeps in the same folder."""
        journals = self.path.parent.glob(FILE_NAME.format(digest="*"))
        return sorted(path for path in journals if path != self.path)

    def start(self, header: Sweep) -> None:
        """Write the header. A resumed sweep writes it again, which also ends any line that a kill cut short."""
        folder = self.path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._append(header.to_dict())
        except OSError as error:
            raise ScenarioError(f"{folder}: cannot keep finished rows there: {error.strerror}.") from None

    def add(self, number: int, row: SweepRow) -> None:
        self._append({"number": number} | row.to_dict())

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _append(self, entry: Tree) -> None:
        line = json.dumps(entry, separators=(",", ":"))
        with self.path.open("ab") as file:
            if file.tell() > 0:
                line = "\n" + line
            file.write(line.encode())
            file.flush()
            os.fsync(file.fileno())


def _complete_lines(journal: bytes) -> list[Tree]:
    """The JSON object on each line of a journal, skipping lines that are cut short or damaged."""
    entries = []
    for line in journal.splitlines():
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(entry, dict):
            entries.append(entry)
    return entries


def _numbered_rows(entries: list[Tree]) -> dict[int, SweepRow]:
    rows = {}
    for entry in entries:
        with suppress(KeyError, TypeError):  # a header, or a damaged row
            rows[entry["number"]] = _row(entry)
    return rows


def _row(entry: Tree) -> SweepRow:
    return SweepRow(entry["point"], entry["result"], entry["error"], entry.get("gap"), entry.get("proven"))


def read_sweep(path: Path) -> Sweep | None:
    """The sweep in a `.json` result, or the finished part of one in a `.partial` journal.

    Returns None if the file is neither, and raises `ScenarioError` if it is a damaged one.
    """
    suffix = path.suffix.lower()
    if suffix not in (".json", ".partial"):
        return None
    if not os.path.isfile(path):  # noqa: PTH113 - `Path.is_file` raises if the name is too long
        return None

    is_journal = suffix == ".partial"
    entries = _read_entries(path, is_journal)
    headers = [entry for entry in entries if isinstance(entry, dict) and "rows" in entry]
    if not headers:
        return None

    journal_entries = entries if is_journal else []
    with profiles.inside(path):
        profiles.check_format(headers[0])
        with suppress(KeyError, TypeError, AttributeError, ArithmeticError, ValueError, RecursionError):
            sweep = _assemble(headers[0], journal_entries)
            if _is_valid_sweep(sweep):
                return sweep
        raise ScenarioError("is not a sweep as `planner sweep` stores one: a key is missing or has the wrong type.")


def _read_entries(path: Path, is_journal: bool) -> list[Any]:
    """The JSON values in a file: one for each line of a journal, or the only one of a result."""
    try:
        if is_journal:
            return _complete_lines(read_bytes(path, MAX_STORED_BYTES))
        return [parse_json(read_text(path, MAX_STORED_BYTES))]
    except ScenarioError as error:
        reason = error
    except (ValueError, RecursionError) as error:
        reason = ScenarioError(f"is not whole JSON: {error}.")
    raise placed(reason, {"": str(path)})


def _assemble(header: Tree, journal_entries: list[Tree]) -> Sweep:
    rows = [_row(entry) for entry in header["rows"]]
    journal_rows = _numbered_rows(journal_entries)
    rows += [journal_rows[number] for number in sorted(journal_rows)]
    return Sweep(header["version"], header["over"], header["search"], rows)


def _is_valid_sweep(sweep: Sweep) -> bool:
    """Whether a stored sweep has everything that a table, a CSV file or a report shows. It may also raise if not."""
    json.dumps(sweep.to_dict(), allow_nan=False)  # raises on NaN and infinity
    return (
        isinstance(sweep.version, str)
        and isinstance(sweep.search, bool)
        and bool(sweep.over)
        and all(isinstance(values, list) and values for values in sweep.over.values())
        and all(_is_valid_row(row, sweep.over) for row in sweep.rows)
    )


def _is_valid_row(row: SweepRow, over: dict[str, list[Any]]) -> bool:
    if row.point.keys() != over.keys():
        return False
    if any(value not in over[key] for key, value in row.point.items()):
        return False
    if not _has_valid_gap(row):
        return False
    if row.result is None:
        return isinstance(row.error, str)
    return (
        row.error is None
        and _has_valid_summary(row.result)
        and _are_valid_metrics(row.figures)
        and _has_reported_settings(row.result["scenario"])
    )


def _has_valid_gap(row: SweepRow) -> bool:
    if row.gap is None:
        return row.proven is None
    return 0 <= row.gap <= 1 and isinstance(row.proven, bool)


def _has_valid_summary(result: Tree) -> bool:
    return (
        isinstance(result["fits"], bool)
        and isinstance(result["mesh"]["dp"], int | float)
        and isinstance(result["model"]["routed_expert_params"], int | float)
        and isinstance(result["bottleneck"], str)
        and isinstance(result["warnings"], list)
        and all(isinstance(warning, str) for warning in result["warnings"])
    )


def _are_valid_metrics(values: dict[str, float]) -> bool:
    required = {name for name, (section, _) in metrics.PATHS.items() if section != "run"}
    return (
        values.keys() >= required
        and all(0 <= value < math.inf for value in values.values())
        and values["time_s"] > 0
        and values["time_high_s"] > 0
    )


def _has_reported_settings(scenario: Tree) -> bool:
    settings = flattened(scenario)
    for key in metrics.REPORTED:
        expected_type = str | list if key in TEXT_SETTINGS else int | float
        if not isinstance(settings[key], expected_type):
            return False
    return True
