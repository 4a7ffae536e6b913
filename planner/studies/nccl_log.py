"""The timings in the output of nccl-tests, which may be cut short or mixed with other output."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from planner.spec.errors import ScenarioError
from planner.studies.microbench import COLLECTIVES
from planner.workload.steps import Collective

_START = re.compile(r"#\s*Collective test starting:\s*(\w+?)(?:_perf\w*)?\s*$")
_HEADER = re.compile(r"#\s*nThread\s")
_RANK = re.compile(r"#\s*Rank\s+(\d+)\s.*?\bon\s+(\S+)\s+device\s+\d+\s+\[[^\]]*\]\s*(.*)")
_NUMBER = r"\d{1,15}(?:\.\d+)?(?:e[-+]?\d{1,2})?"
# size, count, type, [redop], [root], then time, algbw, busbw and errors, out of place and in place
_ROW = re.compile(
    rf"(?:^|\s)(\d{{1,15}})\s+\d+\s+[a-z]\w*(?:\s+([a-z]+))?(?:\s+-?\d+(?=(?:\s+\S+){{8}}))?"
    rf"\s+({_NUMBER})\s+({_NUMBER})\s+({_NUMBER})\s+(\S+)\s+{_NUMBER}\s+{_NUMBER}\s+{_NUMBER}\s+(\S+)"
)


class Measurement(NamedTuple):
    collective: Collective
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


def is_log(text: str) -> bool:
    return any(_RANK.search(line) or _HEADER.search(line) or _START.search(line) for line in text.split("\n"))


def _tests(text: str) -> list[_Test]:
    tests = [_Test()]
    for line in (line for line in text.split("\n") if len(line) < 1000):
        start, rank = _START.search(line), _RANK.search(line)
        if start or (tests[-1].rows and (rank or _HEADER.search(line))):
            tests.append(_Test(start[1] if start else ""))
        if rank:
            tests[-1].hosts[int(rank[1])], tests[-1].device = rank[2], rank[3].strip()
        elif row := _ROW.search(line):
            tests[-1].rows.append(row)
    return [test for test in tests if test.rows]


def _name(test: _Test, path: Path) -> str:
    """Older logs do not name their collective, so it has to be in the file's name."""
    squeezed = re.sub("[^a-z]", "", path.name.lower())
    named = [name for name in COLLECTIVES if name.replace("_", "") in squeezed]
    if not test.name and len(named) != 1:
        raise ScenarioError(
            f"{path}: the log does not name its collective. Put one of {', '.join(COLLECTIVES)} in the file's name."
        )
    return test.name or named[0]


def read_log(path: Path, text: str) -> tuple[list[Measurement], list[str]]:
    """The out-of-place timings, and a note on each thing that was left out."""
    found, notes = [], []
    for test in _tests(text):
        name = _name(test, path)
        if not test.hosts or len(test.hosts) != max(test.hosts) + 1:
            raise ScenarioError(f"{path}: the {name} test lacks some of its `# Rank` lines, so its GPUs are not known.")
        if name not in COLLECTIVES or len(test.hosts) == 1:
            notes.append(f"{path.name}: left out {name} on {len(test.hosts)} GPUs, which training does not use.")
            continue
        if wrong := sum(row[6].isdigit() and int(row[6]) > 0 for row in test.rows):
            notes.append(f"{path.name}: {wrong} rows of {name} report wrong values, so check that cluster's links.")
        per_host = min(Counter(test.hosts.values()).values())
        rows = [(float(row[1]), float(row[3]) / 1e6) for row in test.rows]
        found += [
            Measurement(COLLECTIVES[name], *row, len(test.hosts), per_host, test.device) for row in rows if all(row)
        ]
    if not found:
        raise ScenarioError(f"{path}: this nccl-tests log has no timings of {', '.join(COLLECTIVES)}.")
    return found, list(dict.fromkeys(notes))
