"""Errors against measurements: a validation, and a calibration's before and after."""

import shlex
from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.studies.accuracy.data.serving_runs import ServingValidation, by_group
from planner.studies.accuracy.result import Calibration, Validation
from planner.studies.accuracy.scoring import Scores
from planner.views.format.text import columns, figure, plural

NOTABLE = 0.02  # constants that moved by less than this are counted, not listed
SERVING_HEADERS = ("Runs of", ">Runs", ">Cross-validated", ">Fitted", ">Worst")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _errors(kinds: dict[str, Scores], title: str, part: str) -> Iterator[RenderableType]:
    table = columns(title, ">Runs", ">Families", *(f">{kind}" for kind in kinds))
    for group, error in getattr(next(iter(kinds.values())), part).items():
        shares = (_percent(getattr(scores, part)[group].error) for scores in kinds.values())
        table.add_row(group, str(error.runs), str(error.families), *shares)
    if table.rows:
        yield from (table, "")


def _verdicts(kinds: dict[str, Scores]) -> Table:
    rows: dict[str, Callable[[Scores], str]] = {
        "ran, called fits": lambda s: str(s.fit.fits_called_fits),
        "ran, called does not fit": lambda s: str(s.fit.fits_called_oom),
        "out of memory, called fits": lambda s: str(s.fit.oom_called_fits),
        "out of memory, called does not fit": lambda s: str(s.fit.oom_called_oom),
        "verdicts right": lambda s: _percent(s.fit.accuracy),
        "out-of-memory runs called fits": lambda s: _percent(s.fit.missed_oom),
        "step times inside the 80% interval": lambda s: _percent(s.interval_coverage),
        "mean regret over the sweeps": lambda s: _percent(s.mean_regret),
    }
    table = columns("Fit, interval and ranking", *(f">{kind}" for kind in kinds))
    for name, cell in rows.items():
        table.add_row(name, *map(cell, kinds.values()))
    return table


def serving_rows(serving: ServingValidation) -> list[list[str]]:
    fitted = by_group(serving.fitted)
    return [
        [group, str(unseen.runs), *map(_percent, (unseen.median, fitted[group].median, unseen.worst))]
        for group, unseen in by_group(serving.cross_validated).items()
    ]


def serving_note(serving: ServingValidation) -> str:
    return (
        "The median error in tokens/s per GPU. Cross-validated: with constants fitted without any run of the same "
        f"publisher, as is the worst. Fitted: with the {serving.constants} serving constants that ship."
    )


def _serving(serving: ServingValidation | None) -> list[RenderableType]:
    if serving is None:
        return []
    table = columns(*SERVING_HEADERS)
    for row in serving_rows(serving):
        table.add_row(*row)
    title = Text(f"Serving, apart from training: {plural(len(serving.fitted), 'published run')}.", style="bold")
    return ["", title, "", table, "", serving_note(serving)]


def validation_screen(validation: Validation) -> RenderableType:
    if validation.cross_validated:
        kinds = {"Cross-validated": validation.cross_validated, "Fitted": validation.fitted}
        note = (
            "Cross-validated: each run is predicted with constants fitted without its family, so expect this on new "
            f"runs. Fitted: with the {validation.constants} constants that ship, which have seen every run. "
            "The sweeps and the worst runs are cross-validated."
        )
    else:
        kinds, note = {"Error": validation.fitted}, "Nothing was refitted. `planner calibrate` fits a profile to runs."
    main = next(iter(kinds.values()))
    sweeps = columns("Sweep", ">Runs", ">Regret", ">Rank correlation")
    for name, sweep in main.sweeps.items():
        correlation = "-" if sweep.rank_correlation is None else f"{sweep.rank_correlation:.2f}"
        sweeps.add_row(name, str(sweep.runs), _percent(sweep.regret), correlation)
    worst = columns("Worst runs", "Family", ">Measured s", ">Error")
    for miss in main.worst:
        worst.add_row(miss.id, miss.family, figure(miss.measured_s), f"{miss.error:+.0%}")
    title = f"{plural(len(validation.predictions), 'measured run')}. Errors are averaged within each family first."
    parts = [
        Text(title, style="bold"),
        "",
        *_errors(kinds, "Step time", "time"),
        *_errors(kinds, "Peak memory", "memory"),
    ]
    parts += [part for table in (_verdicts(kinds), sweeps, worst) if table.rows for part in (table, "")]
    return Group(*parts, note, *_serving(validation.serving))


def calibration_screen(calibration: Calibration, path: str) -> RenderableType:
    errors = columns("Mean error", ">Rows", ">Before", ">After")
    for change in calibration.errors:
        errors.add_row(change.what, str(change.rows), _percent(change.before), _percent(change.after))
    moved = columns("Constant", ">Was", ">Now")
    for key, (old, new) in calibration.moved.items():
        if abs(new - old) > NOTABLE * old:
            moved.add_row(key, figure(old), figure(new))
    keys = {"system": "cluster.system", "stack": "stack.name"}
    uses = " ".join(
        f"--set {shlex.quote(f'{key}={path}')}" for kind, key in keys.items() if kind in calibration.profile
    )
    slight = len(calibration.moved) - len(moved.rows)
    lines = [f"{plural(slight, 'more constant')} moved by under {NOTABLE:.0%}."] * bool(slight) + calibration.notes
    lines.append("The errors after are on the measurements that were fitted; check others with `planner validate`.")
    tables: list[RenderableType] = [errors, "", moved, ""] if moved.rows else [errors, ""]
    return Group(*tables, *lines, f"Wrote {path}. Use it with: {uses}")
