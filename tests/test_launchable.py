"""What a search for launchable layouts builds on, against what `planner export` then does."""

import random

import pytest
from random_plans import NO_LAYOUT, newer_settings, random_base, random_jobs

import planner
from planner.files.errors import ScenarioError
from planner.spec.loading.scenario import changed, read_scenario
from planner.studies.frameworks import nearest_plan
from planner.studies.frameworks.launchable import as_launched, base_for, bases_for, obstacles, targets_that_run
from planner.studies.frameworks.limits import FRAMEWORKS
from planner.workload.legality import legal_job


class ExportSimulatesAgainError(Exception):
    """The export is looking for another plan."""


def export_leaves_alone(job, to):
    try:
        launch = nearest_plan.plan_launch(job.scenario, to)
    except (ExportSimulatesAgainError, ScenarioError):
        return False
    return not launch.unsupported and not launch.settings


@pytest.fixture
def without_simulation(monkeypatch):
    def look_further(*_):
        raise ExportSimulatesAgainError

    result = planner.simulate(planner.load("one-node"))
    monkeypatch.setattr(nearest_plan, "simulate", lambda _: result)
    monkeypatch.setattr(nearest_plan, "_simulate_expressible", look_further)


@pytest.mark.thorough
@pytest.mark.usefixtures("without_simulation")
@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("is_newer", [False, True])
def test_on_a_base_only_the_layout_decides_and_the_export_agrees(to, is_newer):
    generator = random.Random(0)
    verdicts = []
    for _ in range(12):
        for job in random_jobs(random_base(to, generator, newer_settings(to) if is_newer else None), generator):
            launched = as_launched(job, to)
            verdicts.append(launched is not None)
            assert (launched is None) == bool(obstacles(job, to))
            assert targets_that_run(job) == [target for target in FRAMEWORKS if export_leaves_alone(job, target)]
            if launched:
                assert to in targets_that_run(launched)
                assert legal_job(read_scenario(launched.scenario.written)).scenario.layout == launched.scenario.layout
    assert 3 < sum(verdicts) < len(verdicts)


def test_a_base_keeps_the_numerics_that_the_target_has_and_names_the_others():
    scenario = changed(read_scenario("composer-2.5"), {"layout": "auto"})
    for to, numerics in {"megatron": ["optimizer.fuse_gate_up"], "torchtitan": [], "pytorch": []}.items():
        base = base_for(scenario, to)
        assert [change.key for change in base.changed_numerics] == numerics
        assert (base.scenario.optimizer.name, base.scenario.training) == ("muon", scenario.training)
        assert changed(scenario, base.overrides) == base.scenario


def test_torchtitan_has_a_base_for_each_attention_kernel():
    bases = bases_for(read_scenario(NO_LAYOUT), "torchtitan")
    assert [base.scenario.stack.attention for base in bases] == ["flash3", "flex"]


def test_gpt_oss_can_be_searched_with_cp_on_megatron():
    base = base_for(read_scenario(NO_LAYOUT, {"model": "gpt-oss-20b"}), "megatron").scenario
    launched = [as_launched(legal_job(changed(base, {"layout.cp": cp})), "megatron") for cp in (1, 8, 16)]
    assert [job and job.scenario.layout.cp_mode for job in launched] == ["all-gather", "all-to-all", None]


def test_a_model_that_the_target_lacks_has_no_base():
    with pytest.raises(ScenarioError, match="torchtitan cannot run this model"):
        base_for(read_scenario(NO_LAYOUT, {"model.layers": 4}), "torchtitan")
