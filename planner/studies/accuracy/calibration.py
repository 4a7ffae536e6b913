"""`planner calibrate`: a profile fitted to a user's own measurements, with the shipped profile as the prior."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planner.files.tree import flattened, merged
from planner.sim.diagnostics.anchors import anchor
from planner.spec.loading import profiles
from planner.spec.system import System
from planner.spec.values import validate
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.data.user_measurements import UserMeasurements, read_measurements
from planner.studies.accuracy.fit import curves
from planner.studies.accuracy.fit.curves import rounded
from planner.studies.accuracy.fit.parameters import Constant, run_with_values, value_in_runs
from planner.studies.accuracy.fit.training import Fitter
from planner.studies.accuracy.fit.user_curves import USER_SYSTEM, timings_by_curve
from planner.studies.accuracy.prediction import predict_training_runs
from planner.studies.accuracy.result import Calibration, ErrorChange
from planner.studies.accuracy.scoring import Prediction, Scores, score
from planner.studies.accuracy.site.factors import at_site, response
from planner.studies.accuracy.site.posterior import Observation
from planner.studies.accuracy.site.update import update
from planner.studies.common.progress import StatusCallback
from planner.studies.common.workers import parallel_map
from planner.workload.legality import legal_job

# A user's runs share one cluster and one software stack, so their peak memory repeats to about this log error.
MEMORY_NOISE = 0.02
# The shipped memory constants are already fitted, so their prior is narrow: no minor term can absorb a whole error.
MAX_PRIOR_STD = 0.35
# A step-time error above this, after the fit, is reported as one that the site does not explain.
UNEXPLAINED_ERROR = 0.15
MAX_LISTED_RUNS = 3
MAX_ANCHORS = 12  # with more, a profile would not fit in the dashboard's address
CURVE_PRIOR_WEIGHT = 0.05


def calibrate(
    paths: Sequence[Path],
    system_name: str | None = None,
    progress: StatusCallback = lambda _: None,
    network: str | None = None,
) -> Calibration:
    """Fit a profile to files of runs, nccl-tests logs and GEMM timings, in any mix.

    The curves are fitted first, to the logs and the GEMM timings. The runs' step times then update the site's
    factors, and their peaks the memory constants. `system_name` is the profile to start from, and `network` its kind
    of network, where the files do not name them.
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
    if system.anchors:  # their errors are those of the profile that this one changes
        calibration.profile["system"]["anchors"] = []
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
    """Fit the site and the memory constants to the runs, on top of the fitted curves, and record them."""
    before = predict_training_runs(runs, progress, "before")
    runs = [_run_with_curves(run, curve_values) for run in runs]
    on_curves = predict_training_runs(runs, progress, "with the curves") if curve_values else before
    runs = _fit_site(calibration, on_curves, progress)
    runs = _fit_memory(calibration, runs, progress)

    after = predict_training_runs(runs, progress, "after")
    calibration.errors += _error_changes(runs, score(before), score(after))
    if timed := [prediction for prediction in after if prediction.time_errors]:
        _note_unexplained(calibration, timed)
        _record_anchors(calibration, timed)


def _fit_site(
    calibration: Calibration, predictions: Sequence[Prediction], progress: StatusCallback
) -> list[MeasuredRun]:
    """Returns the runs, at the site that their step times suggest."""
    runs = [prediction.run for prediction in predictions]
    timed = [prediction for prediction in predictions if prediction.time_errors]
    if not timed:
        return runs
    progress("what the step times depend on")
    responses = parallel_map(response, [prediction.run.scenario for prediction in timed])
    site = update(list(map(Observation, timed, responses)))
    calibration.site = site.factors
    for constant, (old, new) in site.values.items():
        if new != old:
            _set_constant(calibration, constant, old, new)
    return [replace(run, scenario=at_site(run.scenario, site.log_factors)) for run in runs]


def _fit_memory(calibration: Calibration, runs: Sequence[MeasuredRun], progress: StatusCallback) -> list[MeasuredRun]:
    """Returns the runs with the new constants."""
    untimed = [replace(run, score=tuple(each for each in run.score if each != "time")) for run in runs]
    values = Fitter(MEMORY_NOISE, progress, MAX_PRIOR_STD).fit(untimed).values
    for constant, value in values.items():
        _set_constant(calibration, constant, value_in_runs(constant, runs), value)
    return [run_with_values(run, values) for run in runs]


def _set_constant(calibration: Calibration, constant: Constant, old: float, new: float) -> None:
    calibration.set_constant(f"{constant.kind}.{constant.key}", old, new)
    if new in (constant.low, constant.high):
        calibration.notes.append(f"{constant.key} is at its limit, so it may stand in for something else.")


def _note_unexplained(calibration: Calibration, timed: Sequence[Prediction]) -> None:
    worst_first = sorted(timed, key=lambda prediction: -abs(prediction.time_errors[0]))
    missed = [each for each in worst_first if abs(each.time_errors[0]) > UNEXPLAINED_ERROR]
    if missed:
        listed = [f"{each.time_errors[0]:+.0%} on {each.run.id}" for each in missed[:MAX_LISTED_RUNS]]
        if len(missed) > MAX_LISTED_RUNS:
            listed.append(f"and over {UNEXPLAINED_ERROR:.0%} on {len(missed) - MAX_LISTED_RUNS} more")
        calibration.notes.append(
            f"The profile is still off by {', '.join(listed)}. So large a gap is more often a run's own than its "
            "site's: check the settings. If other layouts show it too, add them, and the profile will follow."
        )


def _record_anchors(calibration: Calibration, timed: Sequence[Prediction]) -> None:
    kept = timed[:: math.ceil(len(timed) / MAX_ANCHORS)]
    anchors = [anchor(legal_job(each.run.scenario), each.run.id, rounded(each.time_errors[0])) for each in kept]
    calibration.profile["system"]["anchors"] = [each.model_dump() for each in anchors]
    if len(kept) < len(timed):
        calibration.notes.append(f"All {len(timed)} step times count, but intervals narrow near only {len(kept)}.")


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
