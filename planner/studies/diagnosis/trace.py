"""Where a traced GPU's step goes, and the same parts of a simulated one."""

from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.files.errors import ScenarioError, shown
from planner.sim.result import Result
from planner.studies.diagnosis import kineto
from planner.studies.diagnosis.kernel_classes import UNCLASSED, kernel_class
from planner.studies.diagnosis.result import Parts, Trace

US = 1e-6
GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")  # the last two before PyTorch 1.13
STEP_MARK = "ProfilerStep#"
MAX_KERNELS = 5_000_000
MAX_NAME_LENGTH = 400  # a kernel's template arguments can run to pages
MAX_UNCLASSED_NAMES = 10_000
NAMES_SHOWN = 3
MAX_SHARE_OUTSIDE = 0.05  # of the kernels' time. If more lies outside the marked steps, a note says so
# Where kernels run side by side, the time goes to the first of their classes here.
PRECEDENCE = ("gemm", "attention", "memory_bound", UNCLASSED, "communication")


class _Gpu:
    """One device's kernels: for each class, their starts and ends in turn, in microseconds."""

    def __init__(self) -> None:
        self.spans = {name: array("d") for name in PRECEDENCE}
        self.class_us: dict[str, float] = defaultdict(float)
        self.unclassed_us: dict[str, float] = defaultdict(float)

    def add(self, name: str, start_us: float, end_us: float) -> None:
        kind = kernel_class(name)
        self.spans[kind].extend((start_us, end_us))
        self.class_us[kind] += end_us - start_us
        if kind == UNCLASSED and (name in self.unclassed_us or len(self.unclassed_us) < MAX_UNCLASSED_NAMES):
            self.unclassed_us[name] += end_us - start_us

    @property
    def kernels_us(self) -> float:
        return sum(self.class_us.values())

    def of(self, classes: tuple[str, ...]) -> NDArray[np.float64]:
        """A row for each kernel of these classes."""
        return np.concatenate([np.asarray(self.spans[name]).reshape(-1, 2) for name in classes])


def read_trace(path: Path, notes: list[str]) -> Trace:
    """The mean of the steps that the profiler marked, on the trace's busiest GPU. Remarks are added to `notes`."""
    gpu, steps = _read_events(path)
    kernels = gpu.of(PRECEDENCE)
    window = np.array(steps or [(kernels.min(), kernels.max())])
    start_us, end_us = window.min(), window.max()

    inside_us = np.diff(kernels.clip(start_us, end_us)).sum()
    if not inside_us:
        raise ScenarioError("no kernel of the trace ran during its marked steps.").at(path)
    if not steps:
        notes.append(f"{path.name} marks no steps, so it gives shares and no step time. Call the profiler's step().")
    elif (outside := 1 - inside_us / gpu.kernels_us) > MAX_SHARE_OUTSIDE:
        notes.append(f"{path.name}: left out {outside:.0%} of the kernels' time, which is outside the marked steps.")

    parts_us = {}
    covered_us = 0.0
    for count, name in enumerate(PRECEDENCE, 1):
        with_these_us = max(covered_us, _union_us(gpu.of(PRECEDENCE[:count]).clip(start_us, end_us)))
        parts_us[name] = with_these_us - covered_us
        covered_us = with_these_us
    parts_us["idle"] = max(0.0, float(end_us - start_us) - covered_us)

    rank, gpus = kineto.rank_and_gpus(path)
    return Trace(
        file=path.name,
        rank=rank,
        gpus=gpus,
        steps=len(steps),
        parts_s=Parts(**{name: time_us * US / len(window) for name, time_us in parts_us.items()}),
        unclassed_share=gpu.class_us[UNCLASSED] / gpu.kernels_us,
        unclassed_kernels=sorted(gpu.unclassed_us, key=lambda name: -gpu.unclassed_us[name])[:NAMES_SHOWN],
    )


def _read_events(path: Path) -> tuple[_Gpu, list[tuple[float, float]]]:
    gpus: dict[str, _Gpu] = defaultdict(_Gpu)
    steps: dict[str, tuple[float, float]] = {}
    kept = 0
    for event in kineto.events(path):
        category, name = str(event.get("cat")).strip().lower(), str(event.get("name"))[:MAX_NAME_LENGTH]
        if category in GPU_CATEGORIES:
            gpus[str(event.get("pid"))].add(name, *_span_us(path, event))
        elif name.startswith(STEP_MARK) and category != "gpu_user_annotation":
            steps[name] = _span_us(path, event)
        else:
            continue
        kept += 1
        if kept > MAX_KERNELS:
            raise ScenarioError(f"a trace is limited to {MAX_KERNELS:,} kernels. Profile fewer steps.").at(path)

    busiest = max(gpus.values(), key=lambda gpu: gpu.kernels_us, default=_Gpu())
    if not busiest.kernels_us:
        raise ScenarioError("the trace has no GPU kernels. Profile with ProfilerActivity.CUDA.").at(path)
    # A profiler that stops just after `step()` leaves the stub of one more.
    longest_us = max((end - start for start, end in steps.values()), default=0.0)
    return busiest, [(start, end) for start, end in steps.values() if end - start > longest_us / 20]


def _span_us(path: Path, event: dict[str, Any]) -> tuple[float, float]:
    start, duration = event.get("ts"), event.get("dur")
    if isinstance(start, int | float) and isinstance(duration, int | float) and abs(start) < 1e18 > duration >= 0:
        return start, start + duration
    problem = f"has ts = {shown(start)} and dur = {shown(duration)}, which must be numbers of microseconds"
    raise ScenarioError(f"the event {shown(event.get('name'))} {problem}.").at(path)


def _union_us(spans: NDArray[np.float64]) -> float:
    """The time that at least one of the spans covers."""
    if not len(spans):
        return 0.0
    starts, ends = spans[spans[:, 0].argsort()].T
    reached = np.maximum.accumulate(ends)
    reached_before = np.concatenate([starts[:1], reached[:-1]])
    return float((reached - np.maximum(starts, reached_before)).sum())


def predicted_parts(result: Result) -> Parts:
    """As a profiler would see the busiest GPU. A pipeline's bubble is spent inside NCCL's receives."""
    step, optimizer = result.step, result.optimizer
    computing_s = step.breakdown_s["compute"] + step.breakdown_s["recompute"]
    stretch = computing_s / sum(step.kernels_s.values())  # kernels are slower beside a collective
    newton_schulz_s = min(optimizer.compute_s, sum(matrices.ns_s for matrices in optimizer.matrices))
    idle_s = step.breakdown_s["host"]
    return Parts(
        gemm=stretch * (step.kernels_s["gemm"] + step.kernels_s["experts"]) + newton_schulz_s,
        attention=stretch * step.kernels_s["attention"],
        memory_bound=stretch * step.kernels_s["memory_bound"] + optimizer.compute_s - newton_schulz_s,
        communication=max(0.0, step.time_s - computing_s - optimizer.compute_s - idle_s),
        idle=idle_s,
    )
