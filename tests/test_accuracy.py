"""The error against measurements may not get worse than docs/accuracy.md and docs/hardware.md say."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from jobs import DENSE, small

import planner
from planner.files.tree import flattened
from planner.sim.diagnostics import interval
from planner.spec.loading.profiles import CURVES_FILE, shipped_table
from planner.studies.accuracy.data.training_runs import Measured, MeasuredRun, fold_of, read_runs
from planner.studies.accuracy.fit.parameters import register
from planner.studies.accuracy.fit.shipped_curves import ShippedFit
from planner.studies.accuracy.scoring import Prediction, half_widths, score
from planner.studies.accuracy.validation import FOLDS_FILE, shipped_folds, validate
from planner.views.format.text import console
from planner.views.terminal.accuracy import validation_screen

ROOT = Path(__file__).parents[1]


def documented(page, label):
    """The percentages in the table row that starts with `label`."""
    (row,) = (
        line for line in (ROOT / page).read_text().splitlines() if line.startswith(f"| {label} |") and "%" in line
    )
    return [float(number) / 100 for number in re.findall(r"\| (\d+\.\d)% (?=\|)", row)]


@pytest.fixture(scope="module")
def validation():
    return validate()


@pytest.mark.parametrize(
    ("label", "error"),
    [
        ("Step time", lambda s: s.time["overall"].error),
        ("Step time, dense", lambda s: s.time["dense"].error),
        ("Step time, MoE", lambda s: s.time["moe"].error),
        ("Peak memory", lambda s: s.memory["overall"].error),
        ("Wrong fit verdicts", lambda s: 1 - s.fit.accuracy),
        ("Out-of-memory runs called fits", lambda s: s.fit.missed_oom),
        ("Mean regret", lambda s: s.mean_regret),
        ("Runs inside the 80% interval", lambda s: s.interval_coverage),
    ],
)
@pytest.mark.thorough
def test_the_docs_give_todays_figures(validation, label, error):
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
    with (screen := console()).capture() as captured:
        screen.print(validation_screen(validation))
    both = [f"{scores.time['moe'].error:.1%}" for scores in (validation.cross_validated, validation.fitted)]
    assert next(line for line in captured.get().splitlines() if line.startswith("moe")).split()[-2:] == both
    serving = validation.to_dict()["serving"]
    both = [f"{serving[kind]['overall']['median']:.1%}" for kind in ("cross_validated", "fitted")]
    assert captured.get().partition("Serving, apart from training")[2].partition("overall")[2].split()[1:3] == both


@pytest.mark.thorough
def test_few_bounded_constants_are_fitted_and_each_family_is_held_out_once(validation):
    constants = [*register("time"), *register("memory")]
    assert len(constants) <= 60
    assert not [c for c in constants if re.search("nvlink|network|nic_|link_blend", c.key)]
    for values in shipped_folds():
        assert list(values) == constants
        assert all(c.low <= value <= c.high for c, value in values.items())
    held_out = {family: i for i, fold in enumerate(shipped_table(FOLDS_FILE)["fold"]) for family in fold["held_out"]}
    assert held_out == {p.run.family: fold_of(p.run.family) for p in validation.predictions}


def test_the_shipped_runs_are_the_published_ones_unedited(data):
    assert (ROOT / "scenarios/measured/runs.jsonl").read_bytes() == (data / "measured-runs.jsonl").read_bytes()
    assert all(run.source for run in read_runs())


@pytest.mark.thorough
def test_the_shipped_curves_are_what_the_microbenchmarks_give():
    fit = ShippedFit()
    fit.newton_schulz(shipped_table("scenarios/fitted/constants.toml"))
    assert flattened(fit.tree) == pytest.approx(flattened(shipped_table(CURVES_FILE)), rel=0.05, abs=0.01)
    for what, (_, error) in fit.summary().items():
        assert documented("docs/hardware.md", what) == pytest.approx([error], abs=0.002)


def test_scores_by_hand():
    def prediction(family, measured_s, predicted_s, fits=True, said=True):
        run = MeasuredRun(
            "",
            family,
            family,
            ("time", "fit") if fits else ("fit",),
            small(DENSE),
            Measured(fits=fits, step_time_s=measured_s),
            "",
        )
        return Prediction(run, predicted_s, predicted_s - 1, predicted_s + 1, {}, said)

    a = [prediction("a", 10, 13), prediction("a", 20, 12), prediction("a", 40, 40.4)]
    scores = score([*a, prediction("b", 10, 9, said=False), prediction("c", None, 1, fits=False)])
    assert scores.time["overall"].error == pytest.approx(((0.3 + 0.4 + 0.01) / 3 + 0.1) / 2)
    assert vars(scores.sweeps["a"]) == pytest.approx({"runs": 3, "regret": 0.5, "rank_correlation": 0.5})
    assert (scores.fit.accuracy, scores.fit.missed_oom, scores.interval_coverage) == (0.6, 1, 0.5)
    unscored = a[0]._replace(run=replace(a[0].run, score=("fit",)))
    assert score([unscored, *a[1:]]).sweeps == {"a": scores.sweeps["a"]}


def test_the_interval_widens_outside_what_was_measured():
    inside, outside = (planner.simulate(small(DENSE, training__document_len=n)) for n in ("auto", 1024))
    widths = [result.step.time_high_s / result.step.time_s for result in (inside, outside)]
    assert widths[1] == pytest.approx(widths[0] ** 1.5)
    assert outside.warnings == ["No published run has packed documents, so the interval is 1.5 times as wide."]
