"""The RL model against published runs."""

import json
from pathlib import Path

import pytest
from rich.console import Console, Group

import planner
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy import rl_prediction
from planner.studies.accuracy.data import rl_runs
from planner.studies.accuracy.fit import rl as rl_fit
from planner.studies.accuracy.rl_scoring import errors_by_stage
from planner.studies.programme.rl.constants import FITTED_FILE, shipped_rl_constants
from planner.views.figures.rl_accuracy import rl_errors_panel
from planner.views.terminal.rl_accuracy import rl_section
from planner.workload.totals import count_params

ROOT = Path(__file__).parents[1]
MEASURED = ROOT / "scenarios/measured"


@pytest.fixture(scope="module")
def runs():
    return {run.id: run for run in rl_runs.read_rl_runs()}


def test_every_row_is_credited_and_has_a_step_or_a_sync_or_a_reason():
    notice = (ROOT / "NOTICE").read_text().split()
    others = (MEASURED / "runs.jsonl").read_text() + (MEASURED / "serving-runs.toml").read_text()
    for row in map(json.loads, (MEASURED / "rl-runs.jsonl").read_text().splitlines()):
        (name,) = (name for name in set(notice) if "/" in name and f"/{name}/" in row["source"] + "/")
        assert f"{name}/" not in others, "other constants are fitted to this publisher"
        assert "unscored" in row or row["measured"].keys() & {"step_s", "weight_sync_s"}


@pytest.mark.parametrize(("run", "billions"), [("verl-delta-03", 32.8), ("verl-delta-05", 72.7), ("miles-03", 106)])
def test_a_model_without_a_preset_has_its_published_size(runs, run, billions):
    assert count_params(runs[run].scenario.model).total / 1e9 == pytest.approx(billions, rel=0.01)


def test_a_row_is_scored_on_what_plan_gives_for_its_scenario(runs):
    run = runs["nemo-rl-0.5-01"]
    (predicted,) = rl_prediction.predict_rl(run, [(run.scenario.rl, shipped_rl_constants())])
    assert predicted.seconds == {"step_s": planner.plan(run.scenario).phases[0].step_s}


@pytest.mark.thorough
def test_a_publishers_own_times_do_not_reach_its_constants(runs, monkeypatch):
    few = [runs[name] for name in ("nemo-rl-0.3-03", "verl-practice-18", "miles-05", "miles-06", "slime-01")]

    def fitted(factor):
        measured = {stage: factor * seconds for stage, seconds in few[0].measured.items()}
        monkeypatch.setattr(rl_fit, "read_rl_runs", lambda: [few[0]._replace(measured=measured), *few[1:]])
        return rl_fit.fitted_rl_tree()["without"]

    before, after = fitted(1), fitted(3)
    assert before["NeMo-RL"] == after["NeMo-RL"]
    assert after["verl_megatron_practice"]["stock_slowdown"] > 2 * before["verl_megatron_practice"]["stock_slowdown"]


@pytest.mark.thorough
def test_the_error_on_published_steps_with_each_publisher_left_out():
    validation = rl_prediction.validate_rl()
    errors = errors_by_stage(validation.cross_validated)
    assert (errors["step_s"].runs, errors["generation_s"].runs, errors["weight_sync_s"].runs) == (40, 15, 51)
    assert errors["step_s"].median <= 0.25
    assert errors["step_s"].median == pytest.approx(shipped_table(FITTED_FILE)["error"]["median"], abs=0.005)

    tree = json.loads(json.dumps(validation.to_dict()))
    assert len({row["id"] for row in tree["runs"] + tree["unscored"]}) == 92
    console = Console(width=200, record=True)
    console.print(Group(*rl_section(validation)))
    median = f"{errors['step_s'].median:.1%}"
    assert median in console.export_text() and median in rl_errors_panel(validation).table.rows[0]
