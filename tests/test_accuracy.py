"""The error against measurements may not get worse than docs/accuracy.md and docs/hardware.md say."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from jobs import DENSE, small
from pydantic import ValidationError
from releases import interface

from planner.files.tree import flattened
from planner.sim.diagnostics.evidence import EVIDENCE_FILE, Outline
from planner.sim.diagnostics.interval import Reliance, shipped_half_width
from planner.spec.loading.profiles import CONSTANTS_FILE, CURVES_FILE, shipped_table
from planner.studies.accuracy import validation as validation_module
from planner.studies.accuracy.data.training_runs import WORKLOAD_RUNS, Measured, MeasuredRun, read_runs
from planner.studies.accuracy.fit import sensitivity
from planner.studies.accuracy.fit.curves import bounds, with_curves
from planner.studies.accuracy.fit.far_response import FarResponse
from planner.studies.accuracy.fit.interval import IntervalFit, quantile_regression
from planner.studies.accuracy.fit.objective import Objective, Prior
from planner.studies.accuracy.fit.parameters import (
    Constant,
    all_free_constants,
    as_tree,
    from_tree,
    parse_free_constants,
    run_with_values,
    with_values,
)
from planner.studies.accuracy.fit.shipped_curves import ShippedFit
from planner.studies.accuracy.fit.thin_support import thin_support
from planner.studies.accuracy.fit.training import Fitter, LossSurrogate, Solution
from planner.studies.accuracy.folds import FOLD_OF, shipped_folds
from planner.studies.accuracy.prediction import predict_training
from planner.studies.accuracy.refit import FAMILY_NOISE, SUPPORT_FILE
from planner.studies.accuracy.scoring import Prediction, main_figures, rank_correlation, score
from planner.studies.accuracy.validation import validate
from planner.studies.step.leaning import shipped_error_model
from planner.views.format.text import console
from planner.views.terminal.accuracy import validation_screen, workload_rows

ROOT = Path(__file__).parents[1]
MISSED = pytest.mark.xfail(strict=True, reason="docs/accuracy.md marks this target as missed")


def documented(page, label):
    """The percentages in the table row that starts with `label`."""
    lines = (ROOT / page).read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| {label} |") and "%" in line)
    return [float(number) / 100 for number in re.findall(r"\| (\d+\.\d)% (?=\|)", row)]


@pytest.fixture(scope="module")
def validated():
    """What `planner validate` finds, and the interval that it fitted on the way."""
    fits = []

    def recorded_fit(predictions):
        fits.append(IntervalFit(predictions))
        return fits[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(validation_module, "IntervalFit", recorded_fit)
        return validate(), fits[0]


@pytest.fixture(scope="module")
def validation(validated):
    return validated[0]


@pytest.fixture(scope="module")
def runs():
    return read_runs()


@pytest.mark.parametrize(
    ("split", "label", "least", "most"),
    [
        ("family", "Step time", 0, 0.11),
        ("family", "Step time, median family", 0, 0.08),
        ("family", "Step time, field runs", 0, 0.13),
        ("family", "Peak memory", 0, 0.065),
        ("family", "Wrong fit verdicts", 0, 0.06),
        ("family", "Mean regret", 0, 0.03),
        ("family", "Misordered pairs", 0, 0.12),
        ("family", "Misordered pairs, pooled", 0, 0.12),
        ("source", "Step time", 0, 0.14),
        ("source", "Runs inside the 80% interval", 0.75, 0.85),
        ("source", "Leads inside the 80% interval", 0.75, 0.85),
        ("source", "Leads inside, pooled", 0.75, 0.85),
        ("source", "A lead's width, pooled", 0, 0.7),
    ],
)
@pytest.mark.thorough
def test_the_target_is_met(validation, split, label, least, most):
    assert least <= main_figures(validation.scores_by_split[split])[label] <= most


@pytest.mark.thorough
def test_the_docs_give_the_current_figures(validation):
    columns = [main_figures(scores) for scores in (*validation.scores_by_split.values(), validation.fitted)]
    for label in columns[0]:
        measured = [column[label] for column in columns]
        assert documented("docs/accuracy.md", label) == pytest.approx(measured, abs=0.00051), label
        if f"| {label} |" in (ROOT / "README.md").read_text():
            assert documented("README.md", label) == pytest.approx(measured[:1], abs=0.00051), label


@pytest.mark.parametrize(
    ("kind", "figure", "least", "most"),
    [
        ("hybrid", "time", 0, 0.18),
        ("lora", "time", 0, 0.18),
        ("offload", "time", 0, 0.18),
        pytest.param("amd", "time", 0, 0.18, marks=MISSED),
        ("all", "memory", 0, 0.10),
        ("all", "verdicts_right", 0.92, 1),
    ],
)
@pytest.mark.thorough
def test_the_target_for_newer_workloads_is_met(validation, kind, figure, least, most):
    assert least <= getattr(validation.workloads[kind], figure) <= most


@pytest.mark.thorough
def test_the_docs_give_the_current_figures_of_newer_workloads(validation):
    manual = (ROOT / "docs/accuracy.md").read_text()
    assert [row for row in workload_rows(validation) if f"| {' | '.join(row)} |" not in manual] == []


@pytest.mark.parametrize(
    ("figure", "least", "most"),
    [
        ("median", 0, 0.07),
        ("mean", 0, 0.12),
        ("interval_coverage", 0.75, 0.85),
    ],
)
@pytest.mark.thorough
def test_the_target_given_two_runs_of_a_family_is_met(validation, figure, least, most):
    (score,) = (each for each in validation.anchored if (each.runs_given, each.predicting) == (2, "same family"))
    assert least <= getattr(score, figure) <= most


@pytest.mark.thorough
def test_the_docs_give_the_current_figures_after_calibrating(validation):
    assert len(validation.to_dict()["anchored"]) == 4
    for each in validation.anchored:
        label = f"{each.runs_given} | {each.predicting} | {each.families}"
        errors = [each.median_before, each.median, each.mean_before, each.mean]
        assert documented("docs/calibration.md", label) == pytest.approx(
            [*errors, each.interval_coverage, each.width], abs=0.00051
        )


@pytest.mark.thorough
def test_the_shipped_interval_and_evidence_are_those_of_the_cross_validated_errors(validated):
    validation, fit = validated
    assert shipped_half_width() == pytest.approx(fit.half_width, rel=0.02, abs=0.002)
    shipped = {run_id: error for run_id, _, error, *_ in json.loads((ROOT / EVIDENCE_FILE).read_text())["runs"]}
    errors = {each.run.id: each.time_errors[0] for each in validation.predictions if each.time_errors}
    assert shipped == pytest.approx(errors, abs=0.002)


@pytest.mark.thorough
def test_the_shipped_doubt_about_a_lead_is_that_of_the_measured_pairs(validation):
    """A source with no pairs leaves none out, so its runs are judged by the fit to them all."""
    fits = {prediction.error_model.weights for prediction in validation.predictions}
    assert any(weights == pytest.approx(shipped_error_model().weights, rel=0.02) for weights in fits)


@pytest.mark.thorough
def test_a_stated_chance_of_being_faster_is_about_how_often_it_was(validation):
    bands = validation.by_source.leads.chances
    assert len(bands) == 5
    assert [band.right for band in bands] == pytest.approx([band.stated for band in bands], abs=0.12)


@pytest.mark.thorough
@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/releases/*/lists/shipped-validation-keys.json")))
def test_every_released_key_of_the_validation_still_exists(validation, monkeypatch, path):
    monkeypatch.setattr(validation_module, "validate", lambda *_: validation)
    released = json.loads(path.read_text())
    assert released and interface.missing_names(released, interface.shipped_validation_keys()) == []


@pytest.mark.thorough
def test_the_screen_keeps_fitted_and_cross_validated_apart(validation):
    screen = console()
    with screen.capture() as captured:
        screen.print(validation_screen(validation))
    training_text, _, serving_text = captured.get().partition("Serving, apart from training")

    moe_errors = [f"{scores.time['moe'].error:.1%}" for scores in (validation.cross_validated, validation.fitted)]
    moe_row = next(line for line in training_text.splitlines() if line.startswith("moe"))
    assert moe_row.split()[-2:] == moe_errors

    serving = validation.to_dict()["serving"]
    serving_errors = [f"{serving[kind]['overall']['median']:.1%}" for kind in ("cross_validated", "fitted")]
    assert serving_text.partition("overall")[2].split()[1:3] == serving_errors


def test_few_constants_are_fitted_and_none_is_on_a_bound():
    values = from_tree(shipped_table(CONSTANTS_FILE))
    assert list(values) == all_free_constants() and len(values) <= 60
    assert [constant.name for constant, value in values.items() if constant.is_on_bound(value)] == []


def test_the_fit_has_converged():
    """Its rounds take limited steps. The folds do not, so most of them would lie to one side of a fit that stopped."""
    folds = shipped_folds("model").values()
    for constant, value in from_tree(shipped_table(CONSTANTS_FILE)).items():
        assert np.median([fold[constant] for fold in folds]) == pytest.approx(value, rel=0.1), constant.name


def test_no_constant_serves_one_model_or_is_left_undetermined():
    support = shipped_table(SUPPORT_FILE)
    assert [constant.name for constant in all_free_constants() if support[constant.name]["models"] < 2] == []
    assert [constant.name for constant in all_free_constants() if support[constant.name]["std_ratio"] > 0.85] == []


@pytest.mark.parametrize("split", FOLD_OF)
def test_every_run_has_a_fold_that_holds_it_out(runs, split):
    folds = shipped_folds(split)
    assert set(folds) == set(map(FOLD_OF[split], runs))
    for values in folds.values():
        assert list(values) == all_free_constants()
        assert all(constant.low <= value <= constant.high for constant, value in values.items())


def test_a_source_is_a_repository_or_a_paper_and_a_model_is_a_shape(runs):
    by_id = {run.id: run for run in runs}
    assert by_id["torchtitan-llama8b-prs-01"].publisher == by_id["report-titan-1993-01"].publisher
    assert {run.publisher for run in runs if run.id.startswith("veomni")} == {"arxiv.org/abs/2508.02317"}
    llama_70b = [run for run in runs if run.scenario.model.name.startswith("llama-3.1-70b")]
    assert {run.scenario.model.layers for run in llama_70b} == {12, 80}
    assert {run.model_shape for run in llama_70b} == {"dense 8192x28672"}


def test_no_two_runs_share_an_id(runs):
    """The fits look runs up by it."""
    assert len({run.id for run in runs}) == len(runs)


def test_every_publisher_is_credited(runs):
    credited = (ROOT / "NOTICE").read_text().split()
    assert {run.publisher.removeprefix("github.com/") for run in runs} <= set(credited)


def test_the_shipped_runs_are_the_published_ones(data, runs):
    def measured(path):
        return {line["id"]: line["measured"] for line in map(json.loads, path.read_text().splitlines())}

    field_runs = measured(data / "field-runs.jsonl")
    assert measured(ROOT / "scenarios/measured/runs.jsonl") == measured(data / "measured-runs.jsonl") | field_runs
    workloads = {name.replace("card-x-", "card-"): run for name, run in measured(ROOT / WORKLOAD_RUNS).items()}
    assert workloads == measured(data / "workload-runs.jsonl")
    assert {run.id for run in runs if run.is_field_run} == set(field_runs)


def made_up_run(family, measured_s=1.0, source="", fits=True):
    return MeasuredRun(
        id=f"{family}-{measured_s}",
        family=family,
        sweep=family,
        score=("time", "fit") if fits else ("fit",),
        scenario=small(DENSE),
        measured=Measured(fits=fits, step_time_s=measured_s),
        source=source,
    )


def made_up_surrogate(elasticities_by_family, log_ratio=0.0, noise=0.06):
    """A row for each family, and two constants that start at 1, each with a prior of 0.5 in log."""
    constants = [Constant("stack", "megatron", key, math.exp(-1), math.exp(1)) for key in "ab"]
    rows = [
        (made_up_run(family, source=family), sensitivity.Residual(log_ratio, dict(zip(constants, row, strict=True))))
        for family, row in elasticities_by_family.items()
    ]
    return LossSurrogate(
        rows, dict.fromkeys(constants, 1.0), Prior(constants, np.zeros(2), np.full(2, 0.5)), noise, "time"
    )


def test_a_fold_forgets_a_constant_that_only_its_runs_inform():
    surrogate = made_up_surrogate({"x": (1, 0), "y": (0, 1)}, log_ratio=0.3)
    first, second = surrogate.prior.constants
    moved = replace(surrogate, values={first: 2.0, second: 2.0})
    fold = Solution({}, [moved]).without(lambda run: run.family == "y")
    assert fold == pytest.approx({first: 2 * math.exp(-0.3), second: 1}, rel=0.01)


def test_collinear_constants_are_not_determined():
    apart = list(made_up_surrogate({"x": (1, 0), "y": (0, 1)}).support().values())
    assert apart[0] == (round(0.06 / math.hypot(0.06, 0.5), 2), 1, 1)
    together = list(made_up_surrogate({"x": (1, 1), "y": (1, 1)}).support().values())
    assert together[0] == (0.71, 1, 2)  # their sum is known, and their difference is not: half the variance is left


def test_the_gradient_is_that_of_the_loss():
    random = np.random.default_rng(0)
    prior = made_up_surrogate({}).prior
    rows = []
    for number in range(12):
        elasticities = dict(zip(prior.constants, random.uniform(-0.4, 0.4, 2), strict=True))
        residual = sensitivity.Residual(random.normal(0, 0.1), elasticities, is_verdict=number % 4 == 0)
        rows.append((made_up_run("xyz"[number % 3]), residual))
    objective = Objective(rows, np.zeros(2), prior, noise=0.06, target="time")
    objective.bend_through([[FarResponse(each, far, 0.3) for each in prior.constants for far in (-1, 1)]] * len(rows))
    step = np.array([0.1, -0.2])
    loss, gradient = objective.loss_and_gradient(step)
    differences = [(objective.loss_and_gradient(step + nudge)[0] - loss) / 1e-7 for nudge in 1e-7 * np.eye(2)]
    assert gradient == pytest.approx(differences, rel=1e-4)


@pytest.mark.thorough
def test_a_fold_on_the_surrogate_agrees_with_one_fitted_from_scratch():
    runs = read_runs(fit=shipped_table(CURVES_FILE))
    subset = [
        replace(run, score=("time",))
        for run in {run.family: run for run in runs if "time" in run.score and run.scenario.layout.pp == 1}.values()
    ][::2]
    held_out = [run for run in subset if run.publisher == "github.com/pytorch/torchtitan"]
    fitter = Fitter(FAMILY_NOISE)
    on_surrogate = fitter.fit(subset).ready_for_folds().without(lambda run: run in held_out)
    from_scratch = fitter.fit([run for run in subset if run not in held_out]).values
    times_s = [
        [predict_training(run_with_values(run, values)).time_s for run in held_out]
        for values in (on_surrogate, from_scratch)
    ]
    assert len(held_out) > 3 and np.abs(np.log(np.divide(*times_s))).mean() < 0.03


def test_quantile_regression_finds_a_known_quantile_and_no_negative_coefficient():
    random = np.random.default_rng(0)
    shares = random.uniform(size=(4000, 2))
    terms = np.column_stack([np.ones(4000), shares])
    values = random.uniform(size=4000) * (0.1 + 0.5 * shares[:, 0])
    assert quantile_regression(terms, values, 0.8) == pytest.approx([0.08, 0.4, 0], abs=0.015)
    assert quantile_regression(terms, 1 - shares[:, 1], 0.8) == pytest.approx([0.8, 0, 0], abs=0.03)


def test_a_source_has_no_part_in_its_own_interval():
    def predictions(source, log_error):
        runs = [made_up_run(source, measured_s, source) for measured_s in (1, 2, 3)]
        times_s = [run.measured.step_time_s * math.exp(log_error) for run in runs]
        return [Prediction(run, s, s, s, {}, True, Reliance()) for run, s in zip(runs, times_s, strict=True)]

    good, bad = predictions("good", 0.1), predictions("bad", 0.4)
    fit = IntervalFit(good + bad)
    assert [fit.without[source].base for source in ("good", "bad")] == pytest.approx([0.4, 0.1])
    # Three runs are thin support, so the other source's error sets the floor as well.
    floors = [math.log(fit.least_factor[each.run.id]) for each in (good[0], bad[0])]
    widths = [math.log(fit.held_out(each).time_high_s / each.time_s) for each in (good[0], bad[0])]
    assert floors == pytest.approx([0.4, 0.1], rel=0.01) and widths == pytest.approx(floors, rel=0.01)


def test_a_thin_traits_floor_holds_four_fifths_of_its_families_on_either_side():
    runs = [made_up_run(f"family {number}", 1.0, "one source") for number in range(5)]
    times_s = (1.05, 0.9, 1.2, 1 / 1.3, 3.0)
    timed = [Prediction(run, s, s, s, {}, True, Reliance()) for run, s in zip(runs, times_s, strict=True)]
    outlines = {run.id: Outline(["a trait"], {}) for run in runs}
    assert thin_support(timed, outlines)["a trait"].factor_80 == 1.3


@pytest.mark.thorough
def test_the_shipped_curves_are_what_the_microbenchmarks_give():
    fit = ShippedFit()
    fit.fit_newton_schulz(shipped_table("scenarios/fitted/constants.toml"))
    assert flattened(fit.tree) == pytest.approx(flattened(shipped_table(CURVES_FILE)), rel=0.05, abs=0.01)
    for what, (_, error) in fit.summary().items():
        assert documented("docs/hardware.md", what) == pytest.approx([error], abs=0.002)


def test_scores_by_hand():
    def prediction(family, measured_s, predicted_s, fits=True, predicted_fits=True):
        run = made_up_run(family, measured_s, fits=fits)
        return Prediction(run, predicted_s, predicted_s - 1, predicted_s + 1, memory_gib={}, fits=predicted_fits)

    a = [prediction("a", 10, 13), prediction("a", 20, 12), prediction("a", 40, 40.4)]
    scores = score([*a, prediction("b", 10, 9, predicted_fits=False), prediction("c", None, 1, fits=False)])
    assert scores.time["overall"].error == pytest.approx(((0.3 + 0.4 + 0.01) / 3 + 0.1) / 2)
    assert vars(scores.sweeps["a"]) == pytest.approx(
        {"runs": 3, "regret": 0.5, "rank_correlation": 0.5, "pairs": 3, "misordered": 1}
    )
    assert score([*a, prediction("b", 10, 9), prediction("c", 10, 19)]).time["overall"].median == pytest.approx(
        0.71 / 3
    )
    # In sweep b, 10 and 10.4 are too close to have an order, and the tie of 10 and 20 is wrong.
    ranked = score([*a, prediction("b", 10, 9), prediction("b", 10.4, 8), prediction("b", 20, 9)])
    assert (ranked.misordered_pairs, ranked.misordered_pairs_pooled) == pytest.approx(((1 / 3 + 1 / 2) / 2, 2 / 5))
    assert (scores.fit.accuracy, scores.fit.missed_oom, scores.interval_coverage) == (0.6, 1, 0.5)
    unscored = a[0]._replace(run=replace(a[0].run, score=("fit",)))
    assert score([unscored, *a[1:]]).sweeps == {"a": scores.sweeps["a"]}


@pytest.mark.parametrize(
    ("predicted", "measured", "expected"),
    [
        ([1, 2, 3], [10, 200, 3000], 1),
        ([1, 2, 3], [3, 2, 1], -1),
        ([1, 1, 2], [1, 2, 3], 3**0.5 / 2),
        ([1, 1, 2, 2], [5, 6, 6, 7], 0.5**0.5),
        ([4, 4, 4], [1, 2, 3], None),
        ([1, 2, 3], [4, 4, 4], None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_rank_correlation_with_ties_and_constant_input(predicted, measured, expected):
    assert rank_correlation(predicted, measured) == pytest.approx(expected)


def test_results_and_readers_import_neither_the_simulator_nor_scipy():
    readers = [f"data.{path.stem}" for path in (ROOT / "planner/studies/accuracy/data").glob("[a-z]*.py")]
    imports = [f"import planner.studies.accuracy.{name}" for name in ("result", "scoring", *readers)]
    program = "\n".join(["import sys", *imports, "print(*sys.modules)"])
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).split()
    assert not {"planner.sim.step", "planner.sim.simulate", "simpy", "scipy"} & set(loaded)


@pytest.mark.parametrize(
    "name",
    [
        "stack.megatron.tuning.lanuch_us",
        "stack.megatorn.tuning.launch_us",
        "stacks.megatron.tuning.launch_us",
        "stack.megatron.tuning",
        "system._hopper.curves.attention_kernels.flash9",
    ],
)
def test_an_unknown_constant_raises_wherever_it_is_named(name):
    constant = Constant(*name.split(".", 2), low=1, high=2)
    message = re.escape(f"Unknown constant {name}:")
    with pytest.raises(ValueError, match=message):
        parse_free_constants({"time": {name: [1, 2]}})
    with pytest.raises(ValueError, match=message):
        from_tree(as_tree({constant: 1.5}))
    with pytest.raises(ValueError, match=message):
        with_values(small(DENSE), {constant: 1.5})


def test_an_unknown_fit_target_or_curve_key_raises():
    with pytest.raises(ValueError, match=r"Unknown table \[tiem\]"):
        parse_free_constants({"tiem": {}})
    with pytest.raises(KeyError):
        bounds("gemm.bf16.efficeincy")
    with pytest.raises(ValidationError):
        with_curves(small(DENSE).system, {"gemm.bf16.efficeincy": 0.5})


def test_the_keys_that_the_fit_treats_specially_are_free_constants():
    special = set(sensitivity.KEYS_THAT_CHANGE_OPS)
    for loss in ("fused", "full"):
        stack = small(DENSE).stack.model_copy(update={"loss": loss, "attention": "unfused"})
        special.update(sensitivity.keys_that_change_allocations(stack))
    assert special <= {constant.key for constant in all_free_constants()}
