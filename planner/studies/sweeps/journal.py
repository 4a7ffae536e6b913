"""Sweeps on disk: the journal that saves each row as it finishes, and reading a stored sweep back."""

import json
import math
import os
import sys
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

from planner.files.errors import ScenarioError
from planner.files.locks import try_lock
from planner.files.read import parse_json, read_bytes, read_text
from planner.files.tree import Tree, flattened
from planner.spec.loading import profiles
from planner.spec.loading.origins import placed
from planner.spec.scenario import FORMAT
from planner.studies.common import metrics
from planner.studies.sweeps import headlines
from planner.studies.sweeps.questions import QUESTIONS
from planner.studies.sweeps.sweep_result import Sweep, SweepRow

FILE_NAME = "planner-sweep-{digest}.partial"
MAX_STORED_BYTES = 2**28
# Those of `metrics.REPORTED` whose value is a word or a list of words. The others are numbers.
TEXT_SETTINGS = ("layout.schedule", "layout.sharding", "layout.mesh", "training.recompute")


class Journal:
    """The finished rows of a sweep that is running, from which it can resume.

    The file is JSON lines: a header, which is the sweep without its rows, and then each row with its `number`. Its
    name holds a digest of everything that the rows depend on, so no other sweep reads it. It is locked while in use,
    and the same sweep, started again meanwhile, keeps a numbered journal of its own. Use it in a `with` block.
    """

    def __init__(self, folder: Path, digest: str) -> None:
        self.digest = digest
        self.path = folder / FILE_NAME.format(digest=digest)
        self._file: BinaryIO | None = None  # open and locked

    def __enter__(self) -> Self:
        """Take over the longest journal that this sweep has left, unless it is still being written."""
        for path in sorted(self._journals(f"{self.digest}*"), key=_size_bytes, reverse=True):
            with suppress(OSError):  # it has just gone, or is another user's
                if self._claim(path, "r+b"):
                    break
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with suppress(OSError):  # what a full disk refused is refused again
                self._file.close()
            self._file = None

    def rows(self) -> dict[int, SweepRow]:
        """The rows saved so far, by point number."""
        if self._file is None or not self.path.exists():
            return {}
        return _numbered_rows(_complete_lines(self.path.read_bytes()))

    def others(self) -> list[Path]:
        """The journals of other sweeps in the same folder."""
        return sorted(self._journals("*") - self._journals(f"{self.digest}*"))

    def start(self, header: Sweep) -> None:
        """Write the header. A resumed sweep writes it again, which also ends any line that a kill cut short."""
        folder = self.path.parent
        names = chain([self.digest], (f"{self.digest}-{number}" for number in count(2)))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            while self._file is None:
                self._claim(folder / FILE_NAME.format(digest=next(names)), "xb")
            self._append(header.to_dict())
        except OSError as error:
            raise ScenarioError(f"{folder}: cannot keep finished rows there: {error.strerror}.") from None

    def add(self, number: int, row: SweepRow) -> None:
        self._append({"number": number} | row.to_dict())

    def remove(self) -> None:
        if self._file:
            if sys.platform == "win32":  # which removes no open file
                self._file.close()
            self.path.unlink(missing_ok=True)

    def _journals(self, digest: str) -> set[Path]:
        with suppress(OSError):  # `start` says what is wrong with the folder
            return set(self.path.parent.glob(FILE_NAME.format(digest=digest)))
        return set()

    def _claim(self, path: Path, mode: Literal["r+b", "xb"]) -> bool:
        """Make a file this journal's, unless another sweep has it, or has just made or removed it."""
        try:
            file = path.open(mode)
        except FileExistsError:
            return False
        if not try_lock(file) or not os.fstat(file.fileno()).st_nlink:
            file.close()
            return False
        self.path, self._file = path, file
        return True

    def _append(self, entry: Tree) -> None:
        assert self._file, "start comes first"
        line = json.dumps(entry, separators=(",", ":"))
        if self._file.seek(0, os.SEEK_END) > 0:
            line = "\n" + line
        self._file.write(line.encode())
        self._file.flush()
        os.fsync(self._file.fileno())


def _size_bytes(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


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
    of = next((entry["of"] for entry in entries if "of" in entry), "run")
    for entry in entries:
        with suppress(KeyError, TypeError):  # a header, or a damaged row
            rows[entry["number"]] = _row(entry, of)
    return rows


def _row(entry: Tree, of: Any) -> SweepRow:
    return SweepRow(entry["point"], entry["result"], entry["error"], entry.get("gap"), entry.get("proven"), of)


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
        profiles.check_format({"format": headers[0].get("format", FORMAT)})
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
    of = header.get("of", "run")
    rows = [_row(entry, of) for entry in header["rows"]]
    journal_rows = _numbered_rows(journal_entries)
    rows += [journal_rows[number] for number in sorted(journal_rows)]
    return Sweep(header["version"], header["over"], header["search"], rows, of)


def _is_valid_sweep(sweep: Sweep) -> bool:
    """Whether a stored sweep has everything that a table, a CSV file or a report shows. It may also raise if not."""
    json.dumps(sweep.to_dict(), allow_nan=False)  # raises on NaN and infinity
    return (
        isinstance(sweep.version, str)
        and isinstance(sweep.search, bool)
        and sweep.of in QUESTIONS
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
    if row.of != "run":
        return row.error is None and headlines.is_whole(row.of, row.result)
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
