"""`planner calibrate`: a profile fitted to a user's own measurements, with the shipped profile as the prior."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planner.files.tree import flattened, merged
from planner.spec.loading import profiles
from planner.spec.system import System
from planner.spec.values import validate
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.data.user_measurements import UserMeasurements, read_measurements
from planner.studies.accuracy.fit import curves
from planner.studies.accuracy.fit.parameters import run_with_values, value_in_runs
from planner.studies.accuracy.fit.training import Fitter
from planner.studies.accuracy.fit.user_curves import USER_SYSTEM, timings_by_curve
from planner.studies.accuracy.prediction import predict_training_runs
from planner.studies.accuracy.result import Calibration, ErrorChange
from planner.studies.accuracy.scoring import Scores, score
from planner.studies.common.progress import StatusCallback

# A user's runs share one cluster and one software stack, so they repeat to about this log error.
RUN_NOISE = 0.02
# A step-time error above this, after the fit, is reported as one that the constants cannot explain.
UNEXPLAINED_ERROR = 5 * RUN_NOISE
# The shipped constants are already fitted, so their prior is narrow: no minor term can absorb a whole error.
MAX_PRIOR_STD = 0.35
CURVE_PRIOR_WEIGHT = 0.05


def calibrate(
    paths: Sequence[Path],
    system_name: str | None = None,
    progress: StatusCallback = lambda _: None,
    network: str | None = None,
) -> Calibration:
    """Fit a profile to files of runs, nccl-tests logs and GEMM timings, in any mix.

    The curves are fitted first, to the logs and the GEMM timings. The runs then move the free constants, and leave
    the curves of links alone. `system_name` is the profile to start from, and `network` its kind of network, where
    the files do not name them.
    """
    measurements = read_measurements(paths)
    base = measurements.base_system(system_name)
    overrides = measurements.hardware_overrides()
    if network := measurements.network(network):
        overrides["network"] = network
    shipped = profiles.profile("system", base, "--system", profiles.shipped_fit())
    system = validate(System, merged(shipped, overrides), "system")

    calibration = Calibration(notes=list(measurements.notes))
    calibration.profile["system"] = {"base": base, **overrides}
    curve_values = _fit_curves(calibration, measurements, system, base)
    if not network and any(key.startswith("network.") for key in curve_values):
        calibration.notes.append(
            f"The logs are taken to be of {system.network}. If they are not, fit again with --network: setting "
            "cluster.network later would charge that network's slowness twice."
        )
    if measurements.runs:
        calibration.profile["stack"] = {"base": measurements.base_stack()}
        _fit_runs(calibration, measurements.runs, curve_values, progress)
    return calibration


def _fit_curves(
    calibration: Calibration, measurements: UserMeasurements, system: System, base: str
) -> dict[str, float]:
    """Fit each measured curve on top of those before it. Record the new values in `calibration`, and return them."""
    values: dict[str, float] = {}
    for curve in timings_by_curve(measurements, system, calibration.notes):
        systems = {USER_SYSTEM: curves.with_curves(system, values)}
        fit = curves.fit(systems, curve.keys, curve.timings, CURVE_PRIOR_WEIGHT)
        label = curve.name.replace(".", " ")
        calibration.errors.append(ErrorChange(label, fit.rows, fit.error_before, fit.error_after))
        values |= fit.values

    old_values = flattened(system.curves.model_dump())
    for key, value in values.items():
        calibration.set_constant(f"system.curves.{key}", old_values[key], value)
        _, high = curves.bounds(key)
        rose_to_limit = old_values[key] < 0.999 * high <= value
        if key.endswith("efficiency") and rose_to_limit:
            calibration.notes.append(
                f"{key} is at its limit, so the hardware is faster than the profile of {base} says."
            )
    return values


def _fit_runs(
    calibration: Calibration, runs: list[MeasuredRun], curve_values: dict[str, float], progress: StatusCallback
) -> None:
    """Fit the free constants to the runs, on top of the fitted curves, and record them in `calibration`."""
    before = score(predict_training_runs(runs, progress, "before"))

    runs = [_run_with_curves(run, curve_values) for run in runs]
    values = Fitter(RUN_NOISE, progress, MAX_PRIOR_STD).fit(runs).values
    for constant, value in values.items():
        calibration.set_constant(f"{constant.kind}.{constant.key}", value_in_runs(constant, runs), value)
        if value in (constant.low, constant.high):
            calibration.notes.append(f"{constant.key} is at its limit, so it may stand in for something else.")

    runs = [run_with_values(run, values) for run in runs]
    after = score(predict_training_runs(runs, progress, "after"))
    calibration.errors += _error_changes(runs, before, after)
    if after.time and after.time["overall"].error > UNEXPLAINED_ERROR:
        calibration.notes.append("No constants within their bounds explain these step times. Check the runs' settings.")


def _run_with_curves(run: MeasuredRun, curve_values: dict[str, float]) -> MeasuredRun:
    system = curves.with_curves(run.scenario.system, curve_values)
    return replace(run, scenario=replace(run.scenario, system=system))


def _error_changes(runs: Sequence[MeasuredRun], before: Scores, after: Scores) -> list[ErrorChange]:
    """The change in the error of step time, memory and fit verdicts, for those that the runs measure."""
    changes = []
    if before.time:
        old = before.time["overall"]
        changes.append(ErrorChange("step time", old.runs, old.error, after.time["overall"].error))
    if before.memory:
        old = before.memory["overall"]
        changes.append(ErrorChange("memory", old.runs, old.error, after.memory["overall"].error))
    if before.fit.accuracy is not None and after.fit.accuracy is not None:
        verdicts = sum("fit" in run.score for run in runs)
        changes.append(ErrorChange("fit verdicts", verdicts, 1 - before.fit.accuracy, 1 - after.fit.accuracy))
    return changes
