"""Refit every shipped curve and constant, from the measurements and the assumed starting values alone.

Run it as `make refit`. It rewrites hardware/fitted and scenarios/fitted, and does not start from what they hold.
`python -m planner.studies.accuracy.refit PART` refits one part, on top of the others as they are: `curves`, `training`,
`serving` or `rl`. `evidence`, which `training` ends with, fits no constant: it predicts held-out runs, and keeps their
errors and the intervals. Two parts of that can be run alone: `leads` fits the interval of a lead, and `sites` the prior
of `planner calibrate` and the interval near a measured run.
"""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict

import tomli_w

from planner.files.tree import Tree
from planner.files.write import write_text
from planner.sim.diagnostics.anchors import SITES_FILE
from planner.sim.diagnostics.evidence import EVIDENCE_FILE, TimedRun, evidence_json, features
from planner.sim.diagnostics.interval import INTERVALS_FILE
from planner.sim.result import NearRun
from planner.spec.loading.catalog import data_path
from planner.spec.loading.profiles import CONSTANTS_FILE, CURVES_FILE, shipped_table
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.accuracy.fit.leads import SUPPORT_FILE
from planner.studies.accuracy.fit.parameters import Constant, Values, all_free_constants, as_tree, value_in_runs
from planner.studies.accuracy.fit.rl import fitted_rl_tree
from planner.studies.accuracy.fit.serving import fitted_tree
from planner.studies.accuracy.fit.shipped_curves import ShippedFit
from planner.studies.accuracy.fit.training import Fitter, Solution, Support
from planner.studies.accuracy.folds import FOLD_OF, FOLDS_FILE, HoldOut, folds_toml
from planner.studies.accuracy.pairs import single_change_pairs
from planner.studies.accuracy.scoring import Prediction, main_figures, score
from planner.studies.accuracy.site.refit import observe, sites_tree
from planner.studies.accuracy.site.spread import fit_sites
from planner.studies.accuracy.site.trials import RESPONSES_FILE, anchored_scores, families, responses_json
from planner.studies.accuracy.validation import cross_validate
from planner.studies.accuracy.workloads import score_workloads, without_workloads
from planner.studies.programme.rl.constants import FITTED_FILE as RL_FILE
from planner.studies.serving.pricing import FITTED_FILE
from planner.studies.step.leaning import LEADS_FILE, ErrorModel
from planner.studies.step.measured_changes import CHANGES_FILE, changes_json
from planner.workload.legality import legal_job

FAMILY_NOISE = 0.15  # the typical log error of a family of published runs: about what cross-validation finds


def refit() -> None:
    """Fit the curves, then the training constants and their folds, then those of serving and of RL."""
    curves = ShippedFit()
    _finish_curves(curves, _fit_training(curves.tree))
    _in_new_process("evidence")
    _in_new_process("serving")
    _in_new_process("rl")


def refit_curves() -> None:
    _finish_curves(ShippedFit(), shipped_table(CONSTANTS_FILE))


def refit_training() -> None:
    _fit_training(shipped_table(CURVES_FILE))
    _in_new_process("evidence")


def refit_evidence() -> None:
    runs = read_runs()
    predictions, fit, leads = cross_validate(runs, progress=lambda _: None)
    _write(
        INTERVALS_FILE,
        "The interval's half-width in log, from the errors with each source left out, and what the timed runs cover.",
        {
            "traits": fit.measured.traits,
            "half_width": fit.half_width._asdict(),
            "largest": fit.measured.sizes,
            "thin": [asdict(each) for each in fit.thin.values()],
        },
    )
    timed = [_timed_run(prediction) for prediction in predictions["family"] if prediction.time_errors]
    write_text(data_path(EVIDENCE_FILE), evidence_json(timed))
    write_text(data_path(CHANGES_FILE), changes_json(single_change_pairs(runs)))
    _write_leads(leads.error_model)
    _print_figures(predictions)
    _write_sites(predictions)


def refit_leads() -> None:
    predictions, _, leads = cross_validate(read_runs(), progress=lambda _: None, splits=["source"])
    _write_leads(leads.error_model)
    _print_figures(predictions)


def _write_leads(model: ErrorModel) -> None:
    _write(
        LEADS_FILE,
        "The interval of a lead: the fitted constants' half-widths in log, and the weights that measured pairs give.",
        {"constants": model.spreads._asdict(), "weights": model.weights._asdict()},
    )


def _print_figures(predictions: Mapping[HoldOut, list[Prediction]]) -> None:
    figures = {split: main_figures(score(without_workloads(each))) for split, each in predictions.items()}
    print(f"{'left out':<32}" + "".join(f"{split:>8}" for split in figures))
    for name in figures["source"]:
        print(f"{name:<32}" + "".join(f"{column[name]:>8.1%}" for column in figures.values()))
    for split, each in predictions.items():
        for kind, workload in score_workloads(each).items():
            print(f"{kind}, by {split}: {workload}")


def refit_sites() -> None:
    _write_sites(cross_validate(read_runs(), progress=lambda _: None, splits=["source", "family"]).predictions)


def _write_sites(predictions: Mapping[HoldOut, list[Prediction]]) -> None:
    observations = observe(without_workloads(predictions["source"]), predictions["family"])
    sites = families(observations)
    fit, without = fit_sites(sites)
    write_text(data_path(RESPONSES_FILE), responses_json(observations))
    _write(
        SITES_FILE,
        "The spread between sites and the interval near a measured run, and the same without each source.",
        sites_tree(fit, without),
    )
    for each in anchored_scores(sites, without):
        print(f"{each.predicting}, given {each.runs_given}: median {each.median:.1%}, mean {each.mean:.1%}")


def refit_serving() -> None:
    tree = fitted_tree()
    _write(
        FITTED_FILE,
        "Constants fitted to scenarios/measured/serving-runs.toml, and without each publisher; the error of those.",
        tree,
    )
    error = tree["error"]
    print(f"serving: {error['runs']} runs, cross-validated median error {error['median']:.1%}")


def refit_rl() -> None:
    tree = fitted_rl_tree()
    about = "Constants fitted to scenarios/measured/rl-runs.jsonl, and without each publisher; the error of those."
    _write(RL_FILE, about, tree)
    print(f"RL: {tree['error']['runs']} steps, cross-validated median error {tree['error']['median']:.1%}")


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
    solution = Fitter(FAMILY_NOISE, progress=_log).fit(runs).ready_for_folds()
    values = assumed | solution.values
    support = dict.fromkeys(assumed, Support(std_ratio=1, models=0, sources=0)) | solution.support()
    _print_constants(assumed, values, support)

    folds: dict[HoldOut, dict[str, Values]] = {}
    for split, fold_of in FOLD_OF.items():
        _log(f"folds by {split}")
        folds[split] = {fold: assumed | _without(solution, split, fold) for fold in set(map(fold_of, runs))}

    constants = as_tree(values)
    _write(CONSTANTS_FILE, "Constants fitted to all the training runs in scenarios/measured.", constants)
    _write(FOLDS_FILE, "For each fold, the constants fitted to the runs outside it.", folds_toml(folds))
    _write(
        SUPPORT_FILE,
        "For each constant, its posterior's standard deviation over its prior's, and how many inform it.",
        {constant.name: each._asdict() for constant, each in support.items()},
    )
    return constants


def _without(solution: Solution, split: HoldOut, fold: str) -> dict[Constant, float]:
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


def _timed_run(prediction: Prediction) -> TimedRun:
    run = prediction.run
    (error,) = prediction.time_errors
    return TimedRun(NearRun(run.id, run.source, round(error, 4)), run.family, features(legal_job(run.scenario)))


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
        case ["leads"]:
            refit_leads()
        case ["sites"]:
            refit_sites()
        case ["serving"]:
            refit_serving()
        case ["rl"]:
            refit_rl()
        case _:
            parts = "curves|training|evidence|leads|sites|serving|rl"
            sys.exit(f"usage: python -m planner.studies.accuracy.refit [{parts}]")
