"""The serving model against published runs: their transcription, the fit, and the error that is claimed."""

import csv
import math
from dataclasses import replace
from pathlib import Path

import pytest
from jobs import DENSE, MLA
from test_accuracy import documented
from test_inference import source

from planner.spec.loading.profiles import shipped_table
from planner.spec.loading.serving import read_served
from planner.studies.accuracy import prediction, serving_scoring
from planner.studies.accuracy.data import serving_runs
from planner.studies.accuracy.data.serving_runs import Fleet, ServingRun
from planner.studies.accuracy.fit import serving as serving_fit
from planner.studies.accuracy.serving_prediction import predict_serving
from planner.studies.serving.inference import inference
from planner.studies.serving.pricing import FITTED_FILE, shipped_constants
from planner.views.figures.accuracy import serving_panels


@pytest.fixture(scope="module")
def validation():
    return prediction.validate_serving()


@pytest.mark.thorough
def test_the_error_with_each_publisher_left_out(validation):
    errors = serving_scoring.serving_errors(validation.cross_validated)
    assert errors.mean <= 0.14
    assert errors.median <= 0.10


@pytest.mark.thorough
def test_the_error_beside_each_answer_and_in_the_docs_is_todays(validation):
    unseen, seen = map(serving_scoring.errors_by_group, (validation.cross_validated, validation.fitted))
    assert shipped_table(FITTED_FILE)["error"] == pytest.approx(vars(unseen["overall"]), abs=1e-4)
    for group, errors in unseen.items():
        today = [errors.mean, errors.median, errors.worst, seen[group].median]
        assert documented("docs/inference.md", f"Serving, {group}") == pytest.approx(today, abs=0.00051)
    assumed = serving_fit.constants_column("assumed")
    errors = serving_scoring.serving_errors([predict_serving(one.run, assumed) for one in validation.fitted])
    row = documented("docs/inference.md", "Serving, with nothing fitted")
    assert row == pytest.approx([errors.mean, errors.median, errors.worst], abs=0.00051)
    assert sum(len(trace["x"]) for trace in serving_panels(validation)[0].figure["data"][1:]) == errors.runs


@pytest.mark.thorough
def test_the_error_without_the_guesses_about_nvidias_engine_is_as_the_docs_say(validation):
    defaults = dict.fromkeys(("trims_windows", "ep_overlap", "kv_precision"))

    def unguessed(run):
        scenario = replace(run.scenario, inference=run.scenario.inference.model_copy(update=defaults))
        return predict_serving(run._replace(scenario=scenario), prediction.shipped_serving_folds()["NVIDIA"])

    predictions = [unguessed(one.run) if one.run.publisher == "NVIDIA" else one for one in validation.cross_validated]
    errors = serving_scoring.serving_errors(predictions)
    page = (Path(__file__).parents[1] / "docs/inference.md").read_text(encoding="utf-8")
    assert f"the mean is {errors.mean:.0%}** and the median {errors.median:.0%}" in page


def test_few_bounded_constants_are_fitted_and_no_fold_sees_its_publisher(monkeypatch):
    low, high = map(serving_fit.constants_column, ("low", "high"))
    for constants in (shipped_constants(), *prediction.shipped_serving_folds().values()):
        assert len(constants) <= 12
        assert all(a < value < b for a, value, b in zip(low, constants, high, strict=True))
    monkeypatch.setattr(serving_fit, "parallel_map", lambda function, inputs, heavy=False: map(function, inputs))
    monkeypatch.setattr(serving_fit, "first_response", lambda run: serving_fit.Response(run, 0, None))
    monkeypatch.setattr(serving_fit, "fit", lambda seen: low._replace(sequence_us={one.run.publisher for one in seen}))
    monkeypatch.setattr(
        serving_fit, "held_out_serving", lambda runs, _: [serving_scoring.ServingPrediction(runs[0], 1)]
    )
    without = serving_fit.fitted_tree()["without"]
    assert {name: without.keys() - fold["sequence_us"] for name, fold in without.items()} == {n: {n} for n in without}


def test_the_fit_finds_a_constant_that_the_runs_depend_on(monkeypatch):
    monkeypatch.setattr(serving_fit, "NOISE", 0.001)
    truth = serving_fit.constants_column("assumed")._replace(sequence_us=16)
    scenarios = [read_served(source(DENSE, batch=n, input_len=16, output_len=2))[0] for n in (1, 64, 512)]
    runs = [ServingRun("", "", "", "output", 1, scenario) for scenario in scenarios]
    runs = [run._replace(tokens_per_s_per_gpu=predict_serving(run, truth).tokens_per_s_per_gpu) for run in runs]
    found = serving_fit.fit([serving_fit.first_response(run) for run in runs])
    assert math.isclose(found.sequence_us, 16, rel_tol=0.05)


def test_a_fleet_goes_at_the_pace_of_its_slower_pool():
    keys = source(MLA, gpus=2, pools="separate", batch=64)
    alone = inference(keys)

    def requests_per_s(fleet):
        run = ServingRun("", "", "", "total", 1, read_served(keys)[0], fleet)
        gpus = fleet.prefill_gpus + fleet.decode_gpus
        return predict_serving(run, shipped_constants()).tokens_per_s_per_gpu * gpus / (8192 + 1024)

    assert requests_per_s(Fleet(200, 4, 128)) == pytest.approx(4 * alone.decode_tokens_per_s_per_gpu / 1024)
    assert requests_per_s(Fleet(2, 400, 12_800)) == pytest.approx(2 * alone.prefill_tokens_per_s_per_gpu / 8192)


def test_every_published_row_is_transcribed_but_those_on_pipeline_stages(data):
    published = []
    for name in ("serving-runs.csv", "more-serving-runs.csv"):
        with (data / name).open() as file:
            published += [
                row for row in csv.DictReader(file) if name == "serving-runs.csv" or "PP" not in row["layout"]
            ]

    def gpus(run):
        fleet = run.get("fleet")
        return fleet["prefill_gpus"] + fleet["decode_gpus"] if fleet else run["inference"]["gpus"]

    ours = shipped_table(serving_runs.RUNS_FILE)["run"]
    assert [(run["source"], run["system"], gpus(run), run["tokens_per_s_per_gpu"]) for run in ours] == [
        (row["source"], row["hardware"].lower(), int(row["gpus"]), float(row["tokens_per_s_per_gpu"]))
        for row in published
    ]
