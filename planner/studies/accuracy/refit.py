"""Refit every shipped curve and constant, from the measurements and the assumed starting values alone.

Run it as `make refit`. It rewrites hardware/fitted and scenarios/fitted, and does not start from what they hold.
`python -m planner.studies.accuracy.refit PART` refits one part, on top of the others as they are: `curves`, `training`
or `serving`. `evidence`, which `training` ends with, fits no constant: it predicts the held-out runs, and records their
errors and the interval.
"""

import subprocess
import sys
from collections.abc import Mapping, Sequence

import tomli_w

from planner.files.tree import Tree
from planner.files.write import write_text
from planner.sim.diagnostics import interval
from planner.spec.loading.catalog import data_path
from planner.spec.loading.profiles import CONSTANTS_FILE, CURVES_FILE, shipped_table
from planner.studies.accuracy.data.training_runs import MeasuredRun, read_runs
from planner.studies.accuracy.fit.curves import rounded
from planner.studies.accuracy.fit.parameters import Constant, Values, all_free_constants, as_tree, value_in_runs
from planner.studies.accuracy.fit.serving import fitted_tree
from planner.studies.accuracy.fit.shipped_curves import ShippedFit
from planner.studies.accuracy.fit.training import Fitter, Solution, Support
from planner.studies.accuracy.folds import FOLD_OF, FOLDS_FILE, Split, folds_toml, shipped_folds
from planner.studies.accuracy.scoring import Prediction, half_widths, score
from planner.studies.accuracy.validation import cross_validate
from planner.studies.serving.pricing import FITTED_FILE

SUPPORT_FILE = "scenarios/fitted/support.toml"
FAMILY_NOISE = 0.06  # the typical log error of a family of published runs under a perfect model


def refit() -> None:
    """Fit the curves, then the training constants and their folds, then the serving constants."""
    curves = ShippedFit()
    _finish_curves(curves, _fit_training(curves.tree))
    _in_new_process("evidence")
    _in_new_process("serving")


def refit_curves() -> None:
    _finish_curves(ShippedFit(), shipped_table(CONSTANTS_FILE))


def refit_training() -> None:
    _fit_training(shipped_table(CURVES_FILE))
    _in_new_process("evidence")


def refit_evidence() -> None:
    runs = read_runs()
    held_out = cross_validate(runs, list(shipped_folds("family").values()), progress=lambda _: None)
    _write(interval.INTERVALS_FILE, "The interval.", _intervals_tree(runs, held_out))
    scores = score(held_out)
    print(scores.time, scores.memory["overall"], scores.fit, scores.mean_regret, sep="\n")


def refit_serving() -> None:
    tree = fitted_tree()
    _write(
        FITTED_FILE,
        "Constants fitted to scenarios/measured/serving-runs.toml, and without each publisher; the error of those.",
        tree,
    )
    error = tree["error"]
    print(f"serving: {error['runs']} runs, cross-validated median error {error['median']:.1%}")


def _finish_curves(curves: ShippedFit, constants: Tree) -> None:
    """Fit Newton-Schulz again, since its share of the GEMM rate depends on the fitted sustained clock, and write."""
    curves.fit_newton_schulz(constants)
    _write(CURVES_FILE, "Curves fitted to hardware/microbench.", curves.tree)
    for what, (rows, error) in curves.summary().items():
        print(f"{what}: {rows} rows, mean error {error:.1%}")


def _fit_training(curves: Tree) -> Tree:
    """Fit the training constants on top of the curves, and write them with their folds. Returns the constants."""
    runs = read_runs(fit=curves)
    assumed = {constant: value_in_runs(constant, runs) for constant in all_free_constants()}
    solution = Fitter(FAMILY_NOISE, progress=_log).fit(runs)
    values = assumed | solution.values
    support = dict.fromkeys(assumed, Support(std_ratio=1, models=0, sources=0)) | solution.support()
    _print_constants(assumed, values, support)

    folds: dict[Split, dict[str, Values]] = {}
    for split, fold_of in FOLD_OF.items():
        _log(f"folds by {split}")
        folds[split] = {fold: assumed | _without(solution, split, fold) for fold in set(map(fold_of, runs))}

    constants = as_tree(values)
    _write(CONSTANTS_FILE, "Constants fitted to all of scenarios/measured/runs.jsonl.", constants)
    _write(FOLDS_FILE, "For each fold, the constants fitted to the runs outside it.", folds_toml(folds))
    _write(
        SUPPORT_FILE,
        "For each constant, its posterior's standard deviation over its prior's, and how many inform it.",
        {constant.name: each._asdict() for constant, each in support.items()},
    )
    return constants


def _without(solution: Solution, split: Split, fold: str) -> dict[Constant, float]:
    return solution.without(lambda run: FOLD_OF[split](run) == fold)


def _print_constants(assumed: Values, values: Values, support: Mapping[Constant, Support]) -> None:
    print(f"{'constant':<58}{'assumed':>10}{'fitted':>10}  posterior/prior  models  sources")
    for constant, value in values.items():
        std_ratio, models, sources = support[constant]
        note = "  on a bound" if constant.is_on_bound(value) else ""
        print(f"{constant.name:<58}{assumed[constant]:>10g}{value:>10g}{std_ratio:>17.2f}{models:>8}{sources:>9}{note}")


def _in_new_process(part: str) -> None:
    """This process has cached the files that it has just replaced."""
    sys.stdout.flush()
    subprocess.run([sys.executable, "-m", "planner.studies.accuracy.refit", part], check=True)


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


def _write(relative_path: str, description: str, contents: Tree | str) -> None:
    header = f"# {description}\n# Written by `make refit`; do not edit.\n\n"
    text = contents if isinstance(contents, str) else tomli_w.dumps(contents)
    write_text(data_path(relative_path), header + text)


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            refit()
        case ["curves"]:
            refit_curves()
        case ["training"]:
            refit_training()
        case ["evidence"]:
            refit_evidence()
        case ["serving"]:
            refit_serving()
        case _:
            sys.exit("usage: python -m planner.studies.accuracy.refit [curves | training | evidence | serving]")
