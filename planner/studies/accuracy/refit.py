"""Refit every shipped curve and constant, from the measurements and the assumed starting values alone.

Run it as `make refit`. It rewrites hardware/fitted and scenarios/fitted, and does not start from what they hold.
`python -m planner.studies.accuracy.refit serving` refits only the serving constants, on top of the others as they are.
"""

import subprocess
import sys
from collections.abc import Sequence

import tomli_w

from planner.files.tree import Tree
from planner.files.write import write_text
from planner.sim.diagnostics import interval
from planner.spec.loading.catalog import data_path
from planner.spec.loading.profiles import CONSTANTS_FILE, CURVES_FILE
from planner.studies.accuracy.data.training_runs import FOLDS, MeasuredRun, read_runs
from planner.studies.accuracy.fit.curves import rounded
from planner.studies.accuracy.fit.parameters import Values, all_free_constants, as_tree, value_in_runs
from planner.studies.accuracy.fit.serving import fitted_tree
from planner.studies.accuracy.fit.shipped_curves import ShippedFit
from planner.studies.accuracy.fit.training import Fitter
from planner.studies.accuracy.scoring import Prediction, half_widths
from planner.studies.accuracy.validation import FOLDS_FILE, cross_validate
from planner.studies.serving.pricing import FITTED_FILE

FAMILY_NOISE = 0.06  # the typical log error of a family of published runs under a perfect model


def refit() -> None:
    """Fit the curves, then the training constants and their folds, then the serving constants."""
    curves = ShippedFit()
    runs = read_runs(fit=curves.tree)
    assumed = {constant: value_in_runs(constant, runs) for constant in all_free_constants()}
    fitter = Fitter(FAMILY_NOISE, progress=_log)

    folds = []
    for fold in range(FOLDS):
        training_set = [run for run in runs if run.fold != fold]
        folds.append(assumed | fitter.fit(training_set))
    constants = as_tree(assumed | fitter.fit(runs))
    held_out = cross_validate(runs, folds, progress=lambda _: None)
    curves.fit_newton_schulz(constants)  # again: its share of the GEMM rate depends on the fitted sustained clock

    _write(CURVES_FILE, "Curves fitted to hardware/microbench.", curves.tree)
    _write(CONSTANTS_FILE, "Constants fitted to all of scenarios/measured/runs.jsonl.", constants)
    _write(
        FOLDS_FILE,
        "For each fold, the families held out and the constants fitted to the rest.",
        _folds_tree(runs, folds),
    )
    _write(
        interval.INTERVALS_FILE,
        "The cross-validated log error of 80% of the timed runs, and what those runs cover.",
        _intervals_tree(runs, held_out),
    )
    for what, (rows, error) in curves.summary().items():
        print(f"{what}: {rows} rows, mean error {error:.1%}")

    # A new process, since this one has cached the constants that it has just replaced.
    subprocess.run([sys.executable, "-m", "planner.studies.accuracy.refit", "serving"], check=True)


def refit_serving() -> None:
    tree = fitted_tree()
    _write(
        FITTED_FILE,
        "Constants fitted to scenarios/measured/serving-runs.toml, and without each publisher; the error of those.",
        tree,
    )
    error = tree["error"]
    print(f"serving: {error['runs']} runs, cross-validated median error {error['median']:.1%}")


def _folds_tree(runs: Sequence[MeasuredRun], folds: Sequence[Values]) -> Tree:
    tables = []
    for fold, values in enumerate(folds):
        families = sorted({run.family for run in runs if run.fold == fold})
        tables.append({"held_out": families, **as_tree(values)})
    return {"fold": tables}


def _intervals_tree(runs: Sequence[MeasuredRun], held_out: Sequence[Prediction]) -> Tree:
    """The width of the prediction interval, and the traits and sizes of the timed runs, beyond which it widens."""
    timed = [run.scenario for run in runs if "time" in run.score]
    traits: set[str] = set()
    largest: Tree = {}
    for scenario in timed:
        traits.update(interval.traits(scenario))
        for name, size in interval.sizes(scenario).items():
            largest[name] = max(largest.get(name, size), size)
    return {
        "traits": sorted(traits),
        "half_width": {kind: rounded(width) for kind, width in half_widths(held_out).items()},
        "largest": largest,
    }


def _write(relative_path: str, description: str, tree: Tree) -> None:
    header = f"# {description}\n# Written by `make refit`; do not edit.\n\n"
    write_text(data_path(relative_path), header + tomli_w.dumps(tree))


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            refit()
        case ["serving"]:
            refit_serving()
        case _:
            sys.exit("usage: python -m planner.studies.accuracy.refit [serving]")
