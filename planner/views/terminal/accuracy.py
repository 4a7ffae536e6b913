"""The screens of `planner validate` and `planner calibrate`: errors against measurements."""

import shlex

from rich.console import Group, RenderableType
from rich.table import Table

from planner.studies.accuracy.result import Calibration, Validation
from planner.studies.accuracy.scoring import Scores, main_figures
from planner.studies.accuracy.serving_scoring import ServingValidation, errors_by_group
from planner.studies.accuracy.workloads import KINDS
from planner.views.format.text import bold, columns, figure, plural
from planner.views.terminal.rl_accuracy import rl_section

MIN_LISTED_CHANGE = 0.02  # constants that moved by a smaller share are counted, not listed
ANCHORED_HEADERS = ("Calibrated", "Error on", ">Median", ">Mean", ">Inside 80%", ">Width")
ANCHORED_NOTE = (
    "the step-time error after `planner calibrate` on one or two runs of a family, and in brackets before it, with "
    "nothing else fitted to that family. Other families are those of the same source, system and stack. The width is "
    "the interval's, over what it was."
)
SERVING_HEADERS = ("Runs of", ">Runs", ">Cross-validated", ">Fitted", ">Worst")
WORKLOAD_HEADERS = ("Scored apart", ">Runs", ">Step time", ">By source", ">Memory", ">Verdicts right")
PROFILE_KEYS = {"system": "cluster.system", "stack": "stack.name"}  # the key that selects each part of a profile


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.1%}"


# planner validate


def validation_screen(validation: Validation) -> RenderableType:
    if validation.cross_validated:
        main_scores = validation.cross_validated
        scores_by_header = {"Cross-validated": main_scores, "Fitted": validation.fitted}
        note = (
            "Cross-validated: each run is predicted with constants fitted without its family. On your own cluster, "
            f"expect the figures without its source. Fitted: with the {validation.constants} constants that ship, "
            "which have seen every run. The sweeps and the worst runs are cross-validated, and the leads and their "
            "chances are so by source. A lead's width is that of the median pair's interval, over its steps' own. "
            f"Calibrated: {ANCHORED_NOTE}"
        )
    else:
        main_scores = validation.fitted
        scores_by_header = {"Error": main_scores}
        note = "Nothing was refitted. `planner calibrate` fits a profile to runs."

    runs = plural(len(validation.predictions), "measured run")
    parts: list[RenderableType] = [bold(f"{runs}. Errors are averaged within each family first."), ""]
    tables = [
        _splits_table(validation),
        _workloads_table(validation),
        _anchored_table(validation),
        _errors_table("Step time", "time", scores_by_header),
        _errors_table("Peak memory", "memory", scores_by_header),
        _verdicts_table(scores_by_header),
        _leads_table(validation.by_source or main_scores),
        _chances_table(validation.by_source or main_scores),
        _sweeps_table(main_scores),
        _worst_runs_table(main_scores),
    ]
    for table in tables:
        if table.rows:
            parts += [table, ""]
    parts.append(note)
    if validation.serving is not None:
        parts += _serving_section(validation.serving)
    if validation.rl is not None:
        parts += rl_section(validation.rl)
    return Group(*parts)


def split_headers(validation: Validation) -> list[str]:
    return ["Fitted without the run's", *(f">{split}" for split in validation.scores_by_split)]


def split_rows(validation: Validation) -> list[list[str]]:
    """The main figures under each way of holding runs out. There are none for a user's own runs."""
    figures = [main_figures(scores) for scores in validation.scores_by_split.values()]
    if not figures:
        return []
    return [[name, *(_percent(column[name]) for column in figures)] for name in figures[0]]


def _splits_table(validation: Validation) -> Table:
    table = columns(*split_headers(validation))
    for row in split_rows(validation):
        table.add_row(*row)
    return table


def workload_rows(validation: Validation) -> list[list[str]]:
    """The cells under `WORKLOAD_HEADERS`, for each kind of newer workload."""
    rows = []
    for kind, each in validation.workloads.items():
        shares = (each.time, validation.workloads_by_source[kind].time, each.memory, each.verdicts_right)
        rows.append([KINDS.get(kind, "All of these"), str(each.runs), *map(_percent, shares)])
    return rows


def _workloads_table(validation: Validation) -> Table:
    table = columns(*WORKLOAD_HEADERS)
    for row in workload_rows(validation):
        table.add_row(*row)
    return table


def anchored_rows(validation: Validation) -> list[list[str]]:
    return [
        [
            plural(each.runs_given, "run"),
            each.predicting,
            f"{each.median:.1%} ({each.median_before:.1%})",
            f"{each.mean:.1%} ({each.mean_before:.1%})",
            _percent(each.interval_coverage),
            f"{each.width:.0%}",
        ]
        for each in validation.anchored
    ]


def _anchored_table(validation: Validation) -> Table:
    table = columns(*ANCHORED_HEADERS)
    for row in anchored_rows(validation):
        table.add_row(*row)
    return table


def _errors_table(title: str, quantity: str, scores_by_header: dict[str, Scores]) -> Table:
    """The error in each group of runs. `quantity` is "time" or "memory"."""
    table = columns(title, ">Runs", ">Families", *(f">{header}" for header in scores_by_header))
    error_columns = [getattr(scores, quantity) for scores in scores_by_header.values()]
    for group, first in error_columns[0].items():
        cells = [_percent(errors[group].error) for errors in error_columns]
        table.add_row(group, str(first.runs), str(first.families), *cells)
    return table


def _verdicts_table(scores_by_header: dict[str, Scores]) -> Table:
    table = columns("Fit, interval and ranking", *(f">{header}" for header in scores_by_header))
    verdict_columns = [_verdict_cells(scores) for scores in scores_by_header.values()]
    for label in verdict_columns[0]:
        table.add_row(label, *(column[label] for column in verdict_columns))
    return table


def _verdict_cells(scores: Scores) -> dict[str, str]:
    fit = scores.fit
    return {
        "ran, called fits": str(fit.fits_called_fits),
        "ran, called does not fit": str(fit.fits_called_oom),
        "out of memory, called fits": str(fit.oom_called_fits),
        "out of memory, called does not fit": str(fit.oom_called_oom),
        "verdicts right": _percent(fit.accuracy),
        "out-of-memory runs called fits": _percent(fit.missed_oom),
        "step times inside the 80% interval": _percent(scores.interval_coverage),
        "mean regret over the sweeps": _percent(scores.mean_regret),
        "pairs over 5% apart, misordered": _percent(scores.misordered_pairs),
    }


def _leads_table(scores: Scores) -> Table:
    table = columns("Leads, of runs that differ in", ">Pairs", ">Inside 80%", ">Pooled", ">Width")
    for name, leads in {"layout": scores.leads, **scores.other_leads}.items():
        if leads:
            shares = (leads.coverage, leads.coverage_pooled, leads.width_pooled)
            table.add_row(name, f"{leads.pairs:,}", *map(_percent, shares))
    return table


def _chances_table(scores: Scores) -> Table:
    table = columns("A layout's chance of being faster", ">Pairs", ">Stated", ">Was faster")
    for band in scores.leads.chances if scores.leads else ():
        shares = (band.stated, band.right)
        table.add_row(f"{band.low:.0%} to {band.high:.0%}", f"{band.pairs:,}", *map(_percent, shares))
    return table


def _sweeps_table(scores: Scores) -> Table:
    table = columns("Sweep", ">Runs", ">Regret", ">Rank correlation")
    for name, sweep in scores.sweeps.items():
        correlation = "-"
        if sweep.rank_correlation is not None:
            correlation = f"{sweep.rank_correlation:.2f}"
        table.add_row(name, str(sweep.runs), _percent(sweep.regret), correlation)
    return table


def _worst_runs_table(scores: Scores) -> Table:
    table = columns("Worst runs", "Family", ">Measured s", ">Error")
    for run in scores.worst:
        table.add_row(run.id, run.family, figure(run.measured_s), f"{run.error:+.0%}")
    return table


def serving_rows(serving: ServingValidation) -> list[list[str]]:
    """The cells under `SERVING_HEADERS`, for each group of serving runs."""
    fitted = errors_by_group(serving.fitted)
    rows = []
    for group, held_out in errors_by_group(serving.cross_validated).items():
        errors = (held_out.median, fitted[group].median, held_out.worst)
        rows.append([group, str(held_out.runs), *map(_percent, errors)])
    return rows


def serving_note(serving: ServingValidation) -> str:
    return (
        "The median error in tokens/s per GPU. Cross-validated: with constants fitted without any run of the same "
        f"publisher, as is the worst. Fitted: with the {serving.constants} serving constants that ship."
    )


def _serving_section(serving: ServingValidation) -> list[RenderableType]:
    table = columns(*SERVING_HEADERS)
    for row in serving_rows(serving):
        table.add_row(*row)
    title = bold(f"Serving, apart from training: {plural(len(serving.fitted), 'published run')}.")
    return ["", title, "", table, "", serving_note(serving)]


# planner calibrate


def calibration_screen(calibration: Calibration, path: str) -> RenderableType:
    """The errors before and after a fit, what it learnt, and how to use the profile written to `path`."""
    parts: list[RenderableType] = [_error_changes_table(calibration), ""]
    if calibration.site:
        parts += [_site_table(calibration), *_site_notes(calibration), ""]
    constants = _constants_table(calibration)
    if constants.rows:
        parts += [constants, ""]
    unlisted = len(calibration.moved) - len(constants.rows)
    if unlisted:
        parts.append(f"{plural(unlisted, 'more constant')} moved by under {MIN_LISTED_CHANGE:.0%}.")
    parts += calibration.notes
    parts.append("The errors after are on the measurements that were fitted; check others with `planner validate`.")

    flags = []
    for kind, key in PROFILE_KEYS.items():
        if kind in calibration.profile:
            flags.append("--set " + shlex.quote(f"{key}={path}"))
    parts.append(f"Wrote {path}. Use it with: {' '.join(flags)}")
    return Group(*parts)


def _error_changes_table(calibration: Calibration) -> Table:
    table = columns("Mean error", ">Rows", ">Before", ">After")
    for change in calibration.errors:
        table.add_row(change.what, str(change.rows), _percent(change.before), _percent(change.after))
    return table


def _site_table(calibration: Calibration) -> Table:
    table = columns("Your site", ">Cost", ">80% interval", ">Published sites", "Learnt")
    for each in calibration.site:
        intervals = (f"{each.low:.2f} to {each.high:.2f}", f"{each.prior_low:.2f} to {each.prior_high:.2f}")
        table.add_row(each.name, f"×{each.factor:.2f}", *intervals, each.learnt)
    return table


def _site_notes(calibration: Calibration) -> list[str]:
    notes = ["", "A cost above 1 is slower than the profile that this one starts from."]
    return notes + [
        f"To learn about the {each.name}, add {each.needs}." for each in calibration.site if each.learnt == "no"
    ]


def _constants_table(calibration: Calibration) -> Table:
    table = columns("Constant", ">Was", ">Now")
    for key, (old, new) in calibration.moved.items():
        if abs(new - old) > MIN_LISTED_CHANGE * old:
            table.add_row(key, figure(old), figure(new))
    return table
