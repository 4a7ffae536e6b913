"""Refit everything that ships, from the measurements and the assumed starting values alone.

Run it as `make refit`. It rewrites hardware/fitted and scenarios/fitted, and reads neither's constants.
`python -m planner.studies.accuracy.refit serving` refits only the serving constants, on top of the others as they are.
"""

import subprocess
import sys
from collections.abc import Sequence

import tomli_w

from planner.files.tree import Tree, merged
from planner.files.write import write_text
from planner.sim.diagnostics import interval
from planner.spec.loading.catalog import data_path
from planner.spec.loading.profiles import CONSTANTS_FILE, CURVES_FILE
from planner.studies.accuracy.data.training_runs import FOLDS, MeasuredRun, fold_of, read_runs
from planner.studies.accuracy.fit.curves import rounded
from planner.studies.accuracy.fit.parameters import Constant, as_tree, register
from planner.studies.accuracy.fit.serving import fitted_tree
from planner.studies.accuracy.fit.shipped_curves import ShippedFit
from planner.studies.accuracy.fit.training import Fitter
from planner.studies.accuracy.scoring import half_widths
from planner.studies.accuracy.validation import FOLDS_FILE, held_out
from planner.studies.serving.step import FITTED_FILE

FAMILY_NOISE = 0.06


def _write(relative: str, what: str, tree: Tree) -> None:
    write_text(data_path(relative), f"# {what}\n# Written by `make refit`; do not edit.\n\n{tomli_w.dumps(tree)}")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _starting_values(runs: Sequence[MeasuredRun]) -> dict[Constant, float]:
    constants = (*register("time"), *register("memory"))
    return {c: next(c.value(run.scenario) for run in runs if c.applies(run.scenario)) for c in constants}


def refit() -> None:
    curves = ShippedFit()
    runs = read_runs(fit=curves.tree)
    start, fitter = _starting_values(runs), Fitter(FAMILY_NOISE, _say)
    folds = [start | fitter.fit([run for run in runs if fold_of(run.family) != fold]) for fold in range(FOLDS)]
    constants = as_tree(start | fitter.fit(runs))
    unseen = held_out(runs, folds, lambda _: None)
    curves.newton_schulz(constants)  # its share of the GEMM rate depends on the fitted sustained clock

    timed = [run.scenario for run in runs if "time" in run.score]
    intervals = {
        "traits": sorted({trait for scenario in timed for trait in interval.traits(scenario)}),
        "half_width": {kind: rounded(width) for kind, width in half_widths(unseen).items()},
        "largest": {
            name: max(interval.sizes(scenario)[name] for scenario in timed) for name in interval.sizes(timed[0])
        },
    }
    families = [sorted({run.family for run in runs if fold_of(run.family) == fold}) for fold in range(FOLDS)]
    tables = [merged({"held_out": names}, as_tree(values)) for names, values in zip(families, folds, strict=True)]
    _write(CURVES_FILE, "Curves fitted to hardware/microbench.", curves.tree)
    _write(CONSTANTS_FILE, "Constants fitted to all of scenarios/measured/runs.jsonl.", constants)
    _write(FOLDS_FILE, "For each fold, the families held out and the constants fitted to the rest.", {"fold": tables})
    _write(
        interval.INTERVALS_FILE,
        "The cross-validated log error of 80% of the timed runs, and what those runs cover.",
        intervals,
    )
    for what, (rows, error) in curves.summary().items():
        print(f"{what}: {rows} rows, mean error {error:.1%}")
    # A new process, since this one has cached the constants that it has just replaced.
    subprocess.run([sys.executable, "-m", "planner.studies.accuracy.refit", "serving"], check=True)


def refit_serving() -> None:
    tree = fitted_tree()
    what = "Constants fitted to scenarios/measured/serving-runs.toml, and without each publisher; the error of those."
    _write(FITTED_FILE, what, tree)
    print(f"serving: {tree['error']['runs']} runs, cross-validated median error {tree['error']['median']:.1%}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            refit()
        case ["serving"]:
            refit_serving()
        case _:
            sys.exit("usage: python -m planner.studies.accuracy.refit [serving]")
