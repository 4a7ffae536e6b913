"""The timings in the output of nccl-tests, which may be cut short or mixed with other output."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from planner.files.errors import ScenarioError
from planner.studies.accuracy.data.microbench import COLLECTIVES
from planner.workload.ops import CollectiveKind

MAX_LINES = 200_000
LONGEST_LINE = 1000  # any that is longer is other output

_START = re.compile(r"#\s*Collective test starting:\s*(\w+?)(?:_perf\w*)?\s*$")
_HEADER = re.compile(r"#\s*nThread\s")
_RANK = re.compile(r"#\s*Rank\s+(\d{1,9})\s.*?\bon\s+(\S+)\s+device\s+\d+\s+\[[^\]]*\]\s*(.*)")
_NUMBER = r"\d{1,15}(?:\.\d+)?(?:e[-+]?\d{1,2})?"
# size, count, type, [redop], [root], then time, algbw, busbw and errors, out of place and in place
_ROW = re.compile(
    rf"(?:^|\s)(\d{{1,15}})\s+\d+\s+[a-z]\w*(?:\s+([a-z]+))?(?:\s+-?\d+(?=(?:\s+\S+){{8}}))?"
    rf"\s+({_NUMBER})\s+({_NUMBER})\s+({_NUMBER})\s+(\S+)\s+{_NUMBER}\s+{_NUMBER}\s+{_NUMBER}\s+(\S+)"
)
_ROW_START = re.compile(r"(?:^|\s)\d+\s+\d+\s+(?:u?int\d+|half|float|double|bfloat16|f8e\w+)\b")


class Measurement(NamedTuple):
    collective: CollectiveKind
    bytes: float
    seconds: float
    gpus: int
    per_host: int
    device: str


@dataclass
class _Test:
    name: str = ""
    hosts: dict[int, str] = field(default_factory=dict)
    device: str = ""
    rows: list[re.Match[str]] = field(default_factory=list)
    broken: list[int] = field(default_factory=list)  # the lines of rows that are not whole
    line: int = 1


def _lines(text: str) -> list[tuple[int, str]]:
    """Numbered, and without a terminal's colours."""
    lines = re.sub(r"\x1b\[[\d;]{0,20}m", "", text).split("\n")
    return [(number, line) for number, line in enumerate(lines, 1) if 0 < len(line) < LONGEST_LINE]


def is_log(text: str) -> bool:
    return bool(re.search(r"#[ \t]*+(Rank\s++\d++\s[^\n#]{0,200}\bdevice\s|nThread\s|Collective test starting:)", text))


def _tests(text: str) -> list[_Test]:
    tests = [_Test()]
    for number, line in _lines(text):
        start, rank = _START.search(line), _RANK.search(line)
        if start or ((tests[-1].rows or tests[-1].broken) and (rank or _HEADER.search(line))):
            tests.append(_Test(start[1] if start else "", line=number))
        if rank:
            tests[-1].hosts[int(rank[1])], tests[-1].device = rank[2], rank[3].strip()
        elif row := _ROW.search(line):
            tests[-1].rows.append(row)
        elif _ROW_START.search(line):
            tests[-1].broken.append(number)
    return tests


def _name(test: _Test, path: Path) -> str:
    """Older logs do not name their collective, so it has to be in the file's name."""
    squeezed = re.sub("[^a-z]", "", path.name.lower())
    named = [name for name in COLLECTIVES if name.replace("_", "") in squeezed]
    if not test.name and len(named) != 1:
        raise ScenarioError(
            f"{path}: the log does not name its collective. Put one of {', '.join(COLLECTIVES)} in the file's name."
        )
    return test.name or named[0]


def _adds_up(row: re.Match[str]) -> bool:
    """Within the rounding of the columns. It fails if the time is the CPU's, as with `--cputime`."""
    size, time_us, gb_per_s = float(row[1]), float(row[3]), float(row[4])
    return not time_us or math.isclose(size / time_us / 1000, gb_per_s, rel_tol=0.05, abs_tol=0.01)


def read_log(path: Path, text: str) -> tuple[list[Measurement], list[str]]:
    """The out-of-place timings, and a note on each thing that was left out."""
    if text.count("\n") > MAX_LINES:
        raise ScenarioError(f"{path}: a log is limited to {MAX_LINES:,} lines. Leave out NCCL's debugging output.")
    found, notes, tests = [], [], _tests(text)
    if broken := [number for test in tests for number in test.broken]:
        where = f"{len(broken)} rows, from line {broken[0]}" if broken[1:] else f"line {broken[0]}"
        notes.append(f"{path.name}: left out {where}: cut short, or broken by other output.")
    for test in tests:
        if not test.rows:
            notes += [f"{path.name}: the test at line {test.line} has no timings."] * bool(test.name or test.hosts)
            continue
        name = _name(test, path)
        if not test.hosts or len(test.hosts) != max(test.hosts) + 1:
            problem = f"the {name} test lacks some of its `# Rank` lines, so its GPUs are not known"
            raise ScenarioError(f"{path}, line {test.line}: {problem}.")
        if name not in COLLECTIVES or len(test.hosts) == 1:
            notes.append(f"{path.name}: left out {name} on {len(test.hosts)} GPUs, which training does not use.")
            continue
        if wrong := sum(bool(re.fullmatch(r"[1-9][\d.e+]*", row[6])) for row in test.rows):
            notes.append(f"{path.name}: {wrong} rows of {name} report wrong values, so check that cluster's links.")
        if odd := sum(not _adds_up(row) for row in test.rows):
            notes.append(f"{path.name}: in {odd} rows of {name}, algbw is not size over time. The time was used.")
        per_host = min(Counter(test.hosts.values()).values())
        rows = [(float(row[1]), float(row[3]) / 1e6) for row in test.rows]
        found += [
            Measurement(COLLECTIVES[name], *row, len(test.hosts), per_host, test.device) for row in rows if all(row)
        ]
    if not found:
        raise ScenarioError(" ".join([f"{path}: this log has no timings of {', '.join(COLLECTIVES)}.", *notes[:1]]))
    return found, list(dict.fromkeys(notes))
