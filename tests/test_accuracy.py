"""The error against measurements may not get worse than docs/accuracy.md and docs/hardware.md say."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from jobs import DENSE, small
from pydantic import ValidationError

import planner
from planner.files.tree import flattened
from planner.sim.diagnostics import interval
from planner.spec.loading.profiles import CURVES_FILE, shipped_table
from planner.studies.accuracy.data.training_runs import Measured, MeasuredRun, read_runs
from planner.studies.accuracy.fit import sensitivity
from planner.studies.accuracy.fit.curves import bounds, with_curves
from planner.studies.accuracy.fit.parameters import (
    Constant,
    all_free_constants,
    as_tree,
    from_tree,
    parse_free_constants,
    with_values,
)
from planner.studies.accuracy.fit.shipped_curves import ShippedFit
from planner.studies.accuracy.folds import FOLDS_FILE, shipped_folds
from planner.studies.accuracy.scoring import Prediction, half_widths, rank_correlation, score
from planner.studies.accuracy.validation import validate
from planner.views.format.text import console
from planner.views.terminal.accuracy import validation_screen

ROOT = Path(__file__).parents[1]


def documented(page, label):
    """The percentages in the table row that starts with `label`."""
    lines = (ROOT / page).read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| {label} |") and "%" in line)
    return [float(number) / 100 for number in re.findall(r"\| (\d+\.\d)% (?=\|)", row)]


@pytest.fixture(scope="module")
def validation():
    return validate()


@pytest.mark.parametrize(
    ("label", "error"),
    [
        ("Step time", lambda scores: scores.time["overall"].error),
        ("Step time, dense", lambda scores: scores.time["dense"].error),
        ("Step time, MoE", lambda scores: scores.time["moe"].error),
        ("Peak memory", lambda scores: scores.memory["overall"].error),
        ("Wrong fit verdicts", lambda scores: 1 - scores.fit.accuracy),
        ("Out-of-memory runs called fits", lambda scores: scores.fit.missed_oom),
        ("Mean regret", lambda scores: scores.mean_regret),
        ("Runs inside the 80% interval", lambda scores: scores.interval_coverage),
    ],
)
@pytest.mark.thorough
def test_the_docs_give_the_current_figures(validation, label, error):
    measured = [error(validation.cross_validated), error(validation.fitted)]
    assert documented("docs/accuracy.md", label) == pytest.approx(measured, abs=0.00051)
    if f"| {label} |" in (ROOT / "README.md").read_text():
        assert documented("README.md", label) == pytest.approx(measured[:1], abs=0.00051)


@pytest.mark.thorough
def test_the_shipped_interval_is_that_of_the_cross_validated_errors(validation):
    assert shipped_table(interval.INTERVALS_FILE)["half_width"] == pytest.approx(
        half_widths(validation.predictions), rel=0.02
    )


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


@pytest.mark.thorough
def test_few_bounded_constants_are_fitted_and_each_family_is_held_out_once(validation):
    constants = all_free_constants()
    assert len(constants) <= 60
    assert not [constant for constant in constants if re.search("nvlink|network|nic_|link_blend", constant.key)]
    for values in shipped_folds():
        assert list(values) == constants
        assert all(constant.low <= value <= constant.high for constant, value in values.items())
    folds = shipped_table(FOLDS_FILE)["fold"]
    fold_by_family = {family: number for number, fold in enumerate(folds) for family in fold["held_out"]}
    assert fold_by_family == {prediction.run.family: prediction.run.fold for prediction in validation.predictions}


def test_the_shipped_runs_are_the_published_ones_unedited(data):
    assert (ROOT / "scenarios/measured/runs.jsonl").read_bytes() == (data / "measured-runs.jsonl").read_bytes()
    assert all(run.source for run in read_runs())


@pytest.mark.thorough
def test_the_shipped_curves_are_what_the_microbenchmarks_give():
    fit = ShippedFit()
    fit.fit_newton_schulz(shipped_table("scenarios/fitted/constants.toml"))
    assert flattened(fit.tree) == pytest.approx(flattened(shipped_table(CURVES_FILE)), rel=0.05, abs=0.01)
    for what, (_, error) in fit.summary().items():
        assert documented("docs/hardware.md", what) == pytest.approx([error], abs=0.002)


def test_scores_by_hand():
    def prediction(family, measured_s, predicted_s, fits=True, predicted_fits=True):
        run = MeasuredRun(
            id="",
            family=family,
            sweep=family,
            score=("time", "fit") if fits else ("fit",),
            scenario=small(DENSE),
            measured=Measured(fits=fits, step_time_s=measured_s),
            source="",
        )
        return Prediction(run, predicted_s, predicted_s - 1, predicted_s + 1, memory_gib={}, fits=predicted_fits)

    a = [prediction("a", 10, 13), prediction("a", 20, 12), prediction("a", 40, 40.4)]
    scores = score([*a, prediction("b", 10, 9, predicted_fits=False), prediction("c", None, 1, fits=False)])
    assert scores.time["overall"].error == pytest.approx(((0.3 + 0.4 + 0.01) / 3 + 0.1) / 2)
    assert vars(scores.sweeps["a"]) == pytest.approx({"runs": 3, "regret": 0.5, "rank_correlation": 0.5})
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


def test_the_interval_widens_outside_what_was_measured():
    inside, outside = (planner.simulate(small(DENSE, training__document_len=n)) for n in ("auto", 1024))
    widths = [result.step.time_high_s / result.step.time_s for result in (inside, outside)]
    assert widths[1] == pytest.approx(widths[0] ** 1.5)
    assert outside.warnings == ["No published run has packed documents, so the interval is 1.5 times as wide."]
