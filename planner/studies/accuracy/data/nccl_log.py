"""The timings in the output of nccl-tests, which may be cut short or mixed with other output."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from planner.files.errors import ScenarioError
from planner.studies.accuracy.data.microbench import COLLECTIVES
from planner.workload.ops import CollectiveKind

MAX_LINES = 200_000
MAX_LINE_LENGTH = 1000  # a longer line is some other program's output

_ANY_HEADER = re.compile(r"#[ \t]*+(Rank\s++\d++\s[^\n#]{0,200}\bdevice\s|nThread\s|Collective test starting:)")
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}m")
_TEST_START = re.compile(r"#\s*Collective test starting:\s*(?P<name>\w+?)(?:_perf\w*)?\s*$")
_SETTINGS = re.compile(r"#\s*nThread\s")
_RANK = re.compile(
    r"#\s*Rank\s+(?P<rank>\d{1,9})(?:\s+Group\s+(?P<group>-?\d{1,10}))?"
    r"\s.*?\bon\s+(?P<host>\S+)\s+device\s+\d+\s+\[[^\]]*\]\s*(?P<device>.*)"
)
_NUMBER = r"\d{1,15}(?:\.\d+)?(?:e[-+]?\d{1,2})?"
_ROW = re.compile(
    r"(?:^|\s)(?P<bytes>\d{1,15})\s+\d+\s+[a-z]\w*"  # size, count, type
    r"(?:\s+[a-z]+)?"  # redop, in some tests
    r"(?:\s+-?\d+(?=(?:\s+\S+){8}))?"  # root, in some tests
    rf"\s+(?P<time_us>{_NUMBER})\s+(?P<algbw>{_NUMBER})\s+{_NUMBER}\s+(?P<wrong>\S+)"  # out of place
    rf"\s+{_NUMBER}\s+{_NUMBER}\s+{_NUMBER}\s+\S+"  # in place: time, algbw, busbw and #wrong again
)
_ROW_START = re.compile(r"(?:^|\s)\d+\s+\d+\s+(?:u?int\d+|half|float|double|bfloat16|f8e\w+)\b")


class CollectiveRow(NamedTuple):
    """One timed collective. `per_host` is the fewest GPUs on any host, and `device` is the GPU's name in the log.

    With NCCL_TESTS_SPLIT, several groups run side by side and the figures are one group's. It may then skip hosts:
    its own lie `host_stride` apart.
    """

    collective: CollectiveKind
    bytes: float
    seconds: float
    gpus: int
    per_host: int
    device: str
    host_stride: int = 1


class _GroupShape(NamedTuple):
    """How the ranks of one communicator lie on the hosts: see `CollectiveRow`."""

    gpus: int
    per_host: int
    host_stride: int


@dataclass
class _LoggedTest:
    """One run of an nccl-tests program. A log may hold several."""

    name: str = ""
    first_line: int = 1
    host_by_rank: dict[int, str] = field(default_factory=dict)
    group_by_rank: dict[int, int] = field(default_factory=dict)
    device: str = ""
    rows: list[re.Match[str]] = field(default_factory=list)
    broken_lines: list[int] = field(default_factory=list)  # of rows that are cut short or interrupted

    @property
    def gpus(self) -> int:
        return len(self.host_by_rank)

    @property
    def lists_every_rank(self) -> bool:
        return self.gpus > 0 and self.gpus == max(self.host_by_rank) + 1

    def group_shapes(self) -> list[_GroupShape]:
        """The shape of each group in the `Group` column. A test that is not split has one group."""
        host_numbers: dict[str, int] = {}
        gpus_on_hosts: dict[int, Counter[int]] = defaultdict(Counter)  # by group, then by the host's number
        for rank, host in sorted(self.host_by_rank.items()):
            number = host_numbers.setdefault(host, len(host_numbers))
            gpus_on_hosts[self.group_by_rank[rank]][number] += 1

        shapes = []
        for gpus_on in gpus_on_hosts.values():
            host_stride = min((after - before for before, after in pairwise(sorted(gpus_on))), default=1)
            shapes.append(_GroupShape(gpus_on.total(), min(gpus_on.values()), host_stride))
        return shapes


def is_log(text: str) -> bool:
    """Whether the text has any of the header lines that nccl-tests prints."""
    return _ANY_HEADER.search(text) is not None


def read_log(path: Path, text: str) -> tuple[list[CollectiveRow], list[str]]:
    """The out-of-place timings in `text`, which was read from `path`, and notes on what was left out or looks wrong."""
    if text.count("\n") > MAX_LINES:
        raise ScenarioError(f"{path}: a log is limited to {MAX_LINES:,} lines. Leave out NCCL's debugging output.")

    tests = _split_tests(text)
    notes = _broken_row_notes(path, tests)
    rows = []
    for test in tests:
        rows += _read_test(path, test, notes)

    if not rows:
        message = f"{path}: this log has no timings of {', '.join(COLLECTIVES)}."
        if notes:
            message += f" {notes[0]}"
        raise ScenarioError(message)
    return rows, list(dict.fromkeys(notes))


def _split_tests(text: str) -> list[_LoggedTest]:
    """A test begins at the line that names it or, in older logs, at the first header line after a table of rows."""
    test = _LoggedTest()
    tests = [test]
    lines = _TERMINAL_COLOUR.sub("", text).split("\n")
    for number, line in enumerate(lines, 1):
        if not 0 < len(line) < MAX_LINE_LENGTH:
            continue
        start = _TEST_START.search(line)
        rank = _RANK.search(line)
        if start:
            test = _LoggedTest(name=start["name"], first_line=number)
            tests.append(test)
        elif (test.rows or test.broken_lines) and (rank or _SETTINGS.search(line)):
            test = _LoggedTest(first_line=number)
            tests.append(test)

        if rank:
            test.host_by_rank[int(rank["rank"])] = rank["host"]
            test.group_by_rank[int(rank["rank"])] = int(rank["group"] or 0)
            test.device = rank["device"].strip()
        elif row := _ROW.search(line):
            test.rows.append(row)
        elif _ROW_START.search(line):
            test.broken_lines.append(number)
    return tests


def _broken_row_notes(path: Path, tests: list[_LoggedTest]) -> list[str]:
    numbers = [number for test in tests for number in test.broken_lines]
    if not numbers:
        return []
    where = f"line {numbers[0]}"
    if len(numbers) > 1:
        where = f"{len(numbers)} rows, from {where}"
    return [f"{path.name}: left out {where}: cut short, or broken by other output."]


def _read_test(path: Path, test: _LoggedTest, notes: list[str]) -> list[CollectiveRow]:
    """The usable timings of one test. What is left out, or looks wrong, is added to `notes`."""
    if not test.rows:
        if test.name or test.host_by_rank:
            notes.append(f"{path.name}: the test at line {test.first_line} has no timings.")
        return []

    name = test.name or _collective_in_file_name(path)
    if not test.lists_every_rank:
        raise ScenarioError(
            f"{path}, line {test.first_line}: "
            f"the {name} test lacks some of its `# Rank` lines, so its GPUs are not known."
        )
    shapes = test.group_shapes()
    group = shapes[0]
    if len(set(shapes)) > 1:
        notes.append(
            f"{path.name}: left out {name}, split into {len(shapes)} groups that differ in size or in how they lie on "
            "the hosts, so its times are not those of any one group."
        )
        return []
    if name not in COLLECTIVES or group.gpus == 1:
        notes.append(f"{path.name}: left out {name} on {group.gpus} GPUs, which training does not use.")
        return []
    if len(shapes) > 1:
        notes.append(
            f"{path.name}: read {name} as {len(shapes)} groups side by side, "
            f"each of {group.gpus} GPUs with {group.per_host} on a host."
        )

    wrong = sum(_reports_wrong_values(row) for row in test.rows)
    if wrong:
        notes.append(f"{path.name}: {wrong} rows of {name} report wrong values, so check that cluster's links.")
    inconsistent = sum(not _bandwidth_matches_time(row) for row in test.rows)
    if inconsistent:
        notes.append(f"{path.name}: in {inconsistent} rows of {name}, algbw is not size over time. The time was used.")
    return _collective_rows(test, group, COLLECTIVES[name])


def _collective_rows(test: _LoggedTest, group: _GroupShape, collective: CollectiveKind) -> list[CollectiveRow]:
    """The test's rows, but for those of no bytes or no time."""
    gpus, per_host, host_stride = group
    rows = []
    for row in test.rows:
        size_bytes = float(row["bytes"])
        seconds = float(row["time_us"]) / 1e6
        if size_bytes and seconds:
            rows.append(CollectiveRow(collective, size_bytes, seconds, gpus, per_host, test.device, host_stride))
    return rows


def _collective_in_file_name(path: Path) -> str:
    """Older logs do not name their collective, so the file's name has to."""
    letters = re.sub("[^a-z]", "", path.name.lower())
    names = [name for name in COLLECTIVES if name.replace("_", "") in letters]
    if len(names) != 1:
        raise ScenarioError(
            f"{path}: the log does not name its collective. Put one of {', '.join(COLLECTIVES)} in the file's name."
        )
    return names[0]


def _reports_wrong_values(row: re.Match[str]) -> bool:
    """Whether the column `#wrong` holds a count above zero."""
    return re.fullmatch(r"[1-9][\d.e+]*", row["wrong"]) is not None


def _bandwidth_matches_time(row: re.Match[str]) -> bool:
    """Whether algbw is size over time, within the columns' rounding. It is not with `--cputime`."""
    time_us = float(row["time_us"])
    if not time_us:
        return True
    gb_per_s = float(row["bytes"]) / time_us / 1000
    return math.isclose(gb_per_s, float(row["algbw"]), rel_tol=0.05, abs_tol=0.01)
