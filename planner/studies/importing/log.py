"""What the logs of every framework have in common, gathered in bounded memory."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.files.tree import Tree
from planner.spec.loading import catalog
from planner.studies.importing.draft import Draft

MAX_REPORTS = 20_000  # the last are kept
MAX_ENTRIES = 4096  # of any other table
MAX_ECHOED_CHARACTERS = 2**16
NUMBER = r"(\d{1,12}(?:\.\d{1,20})?)"

_GPU = re.compile(
    r"(?:NVIDIA|AMD Instinct) ((?:G?B|GH|H|A|L|MI)\d{2,3}\w*(?:[- ](?:SXM\d?|PCI[Ee]|NVL|\d+GB|HBM\w+))*)"
)
_NETWORKS = {"Socket": "tcp", "AWS": "efa"}


class Report(NamedTuple):
    """One line of progress: the mean step time since the last."""

    seconds: float
    global_batch: int | None = None
    skipped: int = 0
    """Steps without an update, as when FP16 overflows."""


class Peak(NamedTuple):
    step: int
    reserved_gib: float
    allocated_gib: float | None = None


@dataclass
class Log:
    """One run. A log that holds several keeps the last."""

    settings: Tree = field(default_factory=dict)
    is_complete: bool = False
    """Whether `settings` come from the whole of the framework's start-up."""
    echoed: str = ""
    """The lines that repeat the command."""
    reports: dict[int, Report] = field(default_factory=dict)
    peaks: dict[int, Peak] = field(default_factory=dict)
    """The latest for each rank."""
    gpu: str = ""
    gpu_gib: float = 0
    network: str = ""
    out_of_memory: bool = False
    earlier_runs: int = 0
    _echoing: bool = False

    def add_report(self, step: int, report: Report) -> None:
        self.reports.setdefault(step, report)  # several ranks may print it
        if len(self.reports) > MAX_REPORTS:
            self.reports = dict(list(self.reports.items())[MAX_REPORTS // 2 :])

    def add_peak(self, rank: int, peak: Peak) -> None:
        if rank in self.peaks or len(self.peaks) < MAX_ENTRIES:
            self.peaks[rank] = peak

    def add_setting(self, name: str, value: object) -> None:
        if len(self.settings) < MAX_ENTRIES:
            self.settings.setdefault(name, value)

    def read_other(self, line: str) -> None:
        """A line that is not the framework's own: NCCL's, nvidia-smi's, PyTorch's or the shell's."""
        if "Using network " in line:
            self.network = line.partition("Using network ")[2][:40].strip()
        elif "out of memory" in line:
            self.out_of_memory |= "CUDA out of memory" in line or "HIP out of memory" in line
        elif not self.gpu and ("NVIDIA " in line or "Instinct " in line) and (gpu := _GPU.search(line)):
            self.gpu = gpu[1]
        if not self.reports and len(self.echoed) < MAX_ECHOED_CHARACTERS:
            flags = len(re.findall(r"(?:^|\s)--[a-z]", line)) if "--" in line else 0
            is_wrapped = self._echoing and flags and not re.match(r"\w+:|\+ |--\w", line)
            self._echoing = bool(is_wrapped or flags >= 2)
            if self._echoing:
                self.echoed += line if is_wrapped else f"\n{line}"


def read_hardware(log: Log, draft: Draft) -> None:
    if log.gpu:
        has_hbm2e = log.gpu == "H100" and 94.5 < log.gpu_gib < 96
        system = "h100-hbm2e" if has_hbm2e else catalog.shipped_name("system", log.gpu)
        if system:
            draft.state("cluster.system", system)
        else:
            draft.ask("cluster.system", f"the log's GPU, {log.gpu}, is not one that `planner list` shows")
    network = _NETWORKS.get(log.network.partition(" ")[0])
    if network:
        draft.state("cluster.network", network)
        draft.notes.append(f'NCCL says "Using network {log.network}". Set cluster.nic_gbps to that network\'s rate.')
    if log.earlier_runs:
        draft.notes.append(f"The log holds {log.earlier_runs + 1} runs. Only the last is read.")
