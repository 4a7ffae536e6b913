"""A profile fitted to a user's own measurements, and pulled toward the shipped one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from planner.files.errors import ScenarioError, either
from planner.files.read import read_text
from planner.files.tree import Tree, flattened, merged
from planner.machine.collectives import link_curve
from planner.spec.loading import catalog, profiles
from planner.spec.system import System, curve_name
from planner.spec.values import validate
from planner.studies.accuracy.data import microbench
from planner.studies.accuracy.data.gemm_csv import GemmRow, read_gemms
from planner.studies.accuracy.data.microbench import Timing
from planner.studies.accuracy.data.nccl_log import Measurement, is_log, read_log
from planner.studies.accuracy.data.training_runs import MeasuredRun, read_runs
from planner.studies.accuracy.fit import curves
from planner.studies.accuracy.fit.parameters import with_values
from planner.studies.accuracy.fit.training import Fitter
from planner.studies.accuracy.result import Calibration, ErrorChange
from planner.studies.accuracy.scoring import score
from planner.studies.accuracy.validation import predictions
from planner.studies.common.progress import StatusCallback

OWN_NOISE = 0.02  # a user's runs repeat to about this, since the cluster and the software are theirs
DOUBT = 0.35  # of a log constant that was fitted to the shipped runs, so that no small term can take up a whole miss
PULL = 0.05
SMALL_BYTES = 2**20  # only a message under this says what a link's latency is
OTHER_CARDS = {"pcie", "nvl"}  # share a shipped GPU's name, but not its clocks or links


@dataclass
class _Inputs:
    runs: list[MeasuredRun] = field(default_factory=list)
    collectives: list[Measurement] = field(default_factory=list)
    gemms: list[GemmRow] = field(default_factory=list)


def _read(paths: Sequence[Path], notes: list[str]) -> _Inputs:
    """What a file holds is told from its contents."""
    inputs = _Inputs()
    for path in paths:
        text = read_text(path)
        if not text.strip():
            raise ScenarioError(f"{path}: the file is empty.")
        if is_log(text):
            found, left_out = read_log(path, text)
            inputs.collectives += found
            notes += left_out
        elif text.lstrip().startswith("{") or path.suffix.lower() in (".jsonl", ".json"):
            inputs.runs += [replace(run, id=f"{path}:{run.id}") for run in read_runs(path)]
        else:
            inputs.gemms += read_gemms(path, text)
    return inputs


def _one(names: set[str], what: str, remedy: str) -> str:
    if len(names) != 1:
        problem = f"are of several {what}s ({either(sorted(names))})" if names else f"do not name a shipped {what}"
        raise ScenarioError(f"The measurements {problem}, and a profile is for one. {remedy}")
    return names.pop()


def _system_name(inputs: _Inputs, asked: str | None) -> str:
    """The profile to start from: the runs' own, else the one asked for, else the one that the files name."""
    wanted = {str(catalog.anchored("system", asked, Path.cwd()))} if asked else set()
    words = {word for row in inputs.collectives for word in re.findall(r"\w+", row.device.lower())}
    devices = {name for name in catalog.names("system") if name.removesuffix("-80gb") in words}
    if inputs.runs:
        names = wanted | {run.scenario.cluster.system for run in inputs.runs}
        like = inputs.runs[0].scenario.system.like
        others = {name for name in devices if like and not wanted and name not in like}
        return _one(names | others, "system", "Give the measurements of one system at a time.")
    devices = set() if words & OTHER_CARDS else devices
    return _one(
        wanted or devices | {row.system for row in inputs.gemms if row.system}, "system", "Choose with --system."
    )


def _own_figures(runs: list[MeasuredRun]) -> Tree:
    """The hardware figures that the runs override. Curves are shares of those, so the profile has to carry them."""
    written = (run.scenario.written["cluster"] for run in runs)
    figures = [{k: v for k, v in each.items() if k not in ("system", "gpus", "usd_per_gpu_hour")} for each in written]
    if differing := sorted({key for a in figures for key in a | figures[0] if a.get(key) != figures[0].get(key)}):
        raise ScenarioError(
            f"The runs differ in cluster.{differing[0]}, so it is not known which cluster the other files are of. "
            "Give the runs of one cluster at a time."
        )
    return figures[0] if figures else {}


def _curve_timings(inputs: _Inputs, system: System, notes: list[str]) -> dict[tuple[str, ...], list[Timing]]:
    """The timings for each curve, under the keys of it that they can move."""
    groups: dict[tuple[str, ...], list[Timing]] = defaultdict(list)
    links: dict[str, list[tuple[float, Timing]]] = defaultdict(list)
    for m in sorted(
        inputs.collectives, key=lambda m: m.gpus > m.per_host
    ):  # NVLink first: rings across nodes use it too
        racked = system.gpus_per_domain > system.gpus_per_node
        in_domain = min(m.gpus, system.gpus_per_domain * m.per_host // system.gpus_per_node if racked else m.per_host)
        curve = f"{'nvlink' if in_domain == m.gpus else 'network'}.{link_curve(m.collective)}"
        timing = microbench.collective("", m.collective, m.bytes, m.gpus, in_domain, m.seconds)
        links[curve].append((m.bytes, timing))
    for curve, rows in links.items():
        latencies = () if min(size for size, _ in rows) > SMALL_BYTES else ("latency_us", "hop_us")
        keys = ("efficiency", "ramp_us", *latencies[: 1 if curve.endswith("send") else 2])
        groups[tuple(f"{curve}.{key}" for key in keys)] = [timing for _, timing in rows]
    ours = [row for row in inputs.gemms if row.system in ("", system.like)]
    if len(ours) < len(inputs.gemms):
        notes.append(f"Left out {len(inputs.gemms) - len(ours)} GEMM timings of systems other than {system.like}.")
    for row in ours:
        if row.dtype not in system.precisions:
            raise ScenarioError(f"A GEMM timing is in {row.dtype}, but {system.like} has {either(system.precisions)}.")
        if (over := 2e6 * row.m * row.n * row.k / row.time_us / system.peak_flops(row.dtype)) > 1.1:
            raise ScenarioError(
                f"The {row.m}×{row.n}×{row.k} GEMM in {row.time_us:g} µs is {over:,.1f} times the {row.dtype} peak of "
                f"{system.like}. Check the unit of time_us, the dtype and the system."
            )
        timing = microbench.gemm("", row.m, row.n, row.k, row.dtype, row.time_us / 1e6)
        groups[tuple(f"gemm.{curve_name(row.dtype)}.{key}" for key in curves.GEMM_KEYS)].append(timing)
    if ours:
        held = f"{system.sustained_clock:.0%}"
        notes.append(f"GEMM timings are taken as short bursts; a training run is held to {held} of their rate.")
    if not groups and not inputs.runs:
        raise ScenarioError(f"None of the GEMM timings is of {system.like}.")
    return groups


def calibrate(
    paths: Sequence[Path], system_name: str | None = None, progress: StatusCallback = lambda _: None
) -> Calibration:
    """Curves are fitted to logs and GEMM timings first. Runs then move the rest, but never a link's constants."""
    made = Calibration()
    inputs = _read(paths, made.notes)
    base = _system_name(inputs, system_name)
    figures = _own_figures(inputs.runs) if inputs.collectives or inputs.gemms else {}
    shipped = profiles.profile("system", base, "--system", profiles.shipped_fit())
    system, made.profile["system"] = validate(System, merged(shipped, figures), "system"), {"base": base} | figures
    old, fitted = flattened(system.curves.model_dump()), dict[str, float]()
    for keys, timings in _curve_timings(inputs, system, made.notes).items():
        fit = curves.fit({"": curves.with_curves(system, fitted)}, keys, timings, PULL)
        made.errors.append(ErrorChange(keys[0].rpartition(".")[0].replace(".", " "), fit.rows, fit.before, fit.after))
        fitted |= fit.values
    for key, value in fitted.items():
        made.keep(f"system.curves.{key}", old[key], value)
        if key.endswith("efficiency") and value >= 0.999 * curves.bounds(key)[1] > old[key]:
            made.notes.append(f"{key} is at its limit, so the hardware is faster than the profile of {base} says.")
    if inputs.runs:
        _fit_runs(made, inputs.runs, fitted, progress)
    return made


def _fit_runs(
    made: Calibration, runs: list[MeasuredRun], fitted_curves: dict[str, float], progress: StatusCallback
) -> None:
    stacks = {run.scenario.written["stack"]["name"] for run in runs}
    made.profile["stack"] = {"base": _one(stacks, "stack", "Give the runs of one stack at a time.")}
    before = score(predictions(runs, progress, "before"))
    runs = [
        replace(r, scenario=replace(r.scenario, system=curves.with_curves(r.scenario.system, fitted_curves)))
        for r in runs
    ]
    values = Fitter(OWN_NOISE, progress, DOUBT).fit(runs)
    for constant, value in values.items():
        old = next(constant.value(run.scenario) for run in runs if constant.applies(run.scenario))
        made.keep(f"{constant.kind}.{constant.key}", old, value)
        if value in (constant.low, constant.high):
            made.notes.append(f"{constant.key} is at its limit, so it may stand in for something else.")
    after = score(
        predictions([replace(run, scenario=with_values(run.scenario, values)) for run in runs], progress, "after")
    )
    for what, old_errors, new_errors in (
        ("step time", before.time, after.time),
        ("memory", before.memory, after.memory),
    ):
        if overall := old_errors.get("overall"):
            made.errors.append(ErrorChange(what, overall.runs, overall.error, new_errors["overall"].error))
    if before.fit.accuracy is not None and after.fit.accuracy is not None:
        verdicts = sum("fit" in run.score for run in runs)
        made.errors.append(ErrorChange("fit verdicts", verdicts, 1 - before.fit.accuracy, 1 - after.fit.accuracy))
    if any(error.what == "step time" and error.after > 5 * OWN_NOISE for error in made.errors):
        made.notes.append("No constants within their bounds explain these step times. Check the runs' settings.")
