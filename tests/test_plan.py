import json
from pathlib import Path

import pytest
from jobs import DENSE, keys

import planner
from planner.spec.loading.scenario import phases_of
from planner.spec.programme import Checkpoints, Failures, Rl
from planner.studies.programme import failures
from planner.studies.programme.rl import loop_sim, split

BASE = {
    "model": DENSE,
    "cluster": {"system": "h100", "gpus": 16, "usd_per_gpu_hour": 2},
    "training": {"seq_len": 4096, "global_batch": 64, "tokens": "1T"},
    "layout": {"dense_shard": 8},
}
PHASES = [
    {"name": "short"},
    {"name": "long", "cluster": {"gpus": 64}, "training": {"seq_len": "32k", "tokens": "100B"}},
]
PERFECT = keys(failures__per_thousand_node_days=0, checkpoints__save_s=0)


def plan(source=BASE, **changes):
    return planner.plan(source, keys(**changes))


def test_with_no_failures_and_free_checkpoints_days_are_steps_times_the_step_time():
    found = planner.plan(BASE | {"phase": PHASES}, PERFECT)
    runs = [planner.simulate(one).run for one in phases_of(found.scenario).values()]
    for phase, run, nodes in zip(found.phases, runs, (2, 8), strict=True):
        assert (phase.steps, phase.nodes, phase.spare_nodes, phase.stops) == (run.steps, nodes, 0, 0)
        assert [phase.days_p50, phase.days_p90, phase.goodput] == pytest.approx([run.days, run.days, 1])
        assert phase.cost_usd == pytest.approx(run.days * 24 * 8 * nodes * 2)
        assert phase.energy_mwh == pytest.approx(run.days * 24 * nodes * 10.2 / 1000)
    assert found.days_p90 == pytest.approx(sum(run.days for run in runs))
    assert found.gpu_hours == pytest.approx(sum(run.gpu_hours for run in runs))
    assert (found.nodes, found.peak_power_kw) == (8, pytest.approx(81.6))


def test_a_scenario_with_tokens_is_one_phase_and_the_same_seed_gives_the_same_plan():
    one, again, other = (plan(failures__seed=seed, failures__per_thousand_node_days=50) for seed in (1, 1, 2))
    assert one.to_dict() == again.to_dict()
    assert one.days_p90 != other.days_p90
    assert one.days_ideal < one.days_p10 < one.days_p50 < one.days_p90
    assert one.figures() == pytest.approx(one.phases[0].figures())


def test_what_a_plan_and_a_step_echo_both_plan_the_same_again():
    source = BASE | {"layout": {}, "phase": PHASES}
    first = planner.plan(source)
    for echo in (first.to_dict()["scenario"], planner.load(source).to_dict()):
        assert planner.plan(echo).figures() == first.figures()


def test_a_phase_is_changed_by_name_and_a_setting_that_cannot_reach_it_says_so():
    found = plan(BASE | {"phase": PHASES}, phase__short__training__seq_len=2048, cluster__gpus=32)
    assert [(p.gpus, p.scenario.training.seq_len) for p in found.phases] == [(32, 2048), (64, 32768)]
    assert found.warnings == ["cluster.gpus does not reach long, where the phase sets it. Set phase.long.cluster.gpus."]


def test_any_command_takes_one_phase_by_name_under_its_other_settings():
    long = planner.load(BASE | {"phase": PHASES}, {"cluster.gpus": 32, "phase": "long"})
    assert (long.training.seq_len, long.cluster.gpus, "phase" in long.to_dict()) == (32768, 32, False)
    with pytest.raises(planner.ScenarioError, match="Did you mean long"):
        planner.load(BASE | {"phase": PHASES}, {"phase": "lnog"})


def test_the_base_may_leave_out_what_every_phase_gives():
    phases = [{"training": {"seq_len": length, "global_batch": 16, "tokens": "1B"}} for length in (1024, 2048)]
    found = planner.plan({"model": DENSE, "cluster": BASE["cluster"], "phase": phases})
    assert [(phase.name, phase.steps) for phase in found.phases] == [("1", 61036), ("2", 30518)]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"name": "a", "layout": {"tp": 3}}], "phase a: layout.tp = 3"),
        ([{"name": "a", "tokens": 5}], "phase a: tokens: unknown key. Did you mean training.tokens?"),
        ([{"name": "a", "training": {"tokens": "auto"}}], "phase a: training.tokens is required"),
        ([{"name": "a"}, {"name": "a"}], "differ from the other phases' names"),
        ([{"extends": "composer-2.5"}], "extends belongs at the top"),
        ({"name": "a"}, "in two brackets"),
        ([], "must be a list of 1 to 32 tables"),
    ],
)
def test_a_bad_phase_is_named(phases, message):
    with pytest.raises(planner.ScenarioError) as error:
        planner.plan(BASE | {"phase": phases})
    assert message in str(error.value)


def test_at_a_million_gpus_restarts_collapse_and_replica_recovery_does_not(monkeypatch):
    monkeypatch.setattr(failures, "FAILURE_BUDGET", 3000)
    replica, restart = (plan("million-h100", failures__recovery=way) for way in ("replica", "restart"))
    assert replica.goodput > 0.9
    assert restart.goodput < 0.05
    assert 'Try failures.recovery = "replica"' in restart.phases[0].warnings[0]
    assert "training.tokens" in replica.phases[0].assumed


def test_a_job_that_can_never_finish_says_so(cli, monkeypatch):
    monkeypatch.setattr(failures, "FAILURE_BUDGET", 3000)
    words = ("plan", "one-node", "--tokens", "1T", "--set", "failures.per_thousand_node_days=1e6", "--set")
    status, out, _ = cli(*words, "failures.restart_s=3600", "--json")
    found = json.loads(out)
    assert (status, found["finishes"], found["days_p50"], found["cost_usd"]) == (0, False, None, None)
    assert "It never finishes" in cli(*words, "failures.restart_s=3600", "--report", "never.html")[1]


def test_a_job_of_one_replica_restarts_whatever_is_asked():
    asked, plain = (plan(layout__dense_shard=16, failures__recovery=way) for way in ("replica", "restart"))
    assert asked.figures() == plain.figures()
    assert asked.phases[0].recovery.mode == "restart"
    assert "so the job restarts" in asked.phases[0].warnings[0]


OFTEN = keys(failures__per_thousand_node_days=20, failures__recovery="replica", failures__trials=10)
LOOP = {"tasks": 1000, "turns": 2, "output_tokens": 1000, "rollout_gpus": 2, "environments": 8}
MOVED = {
    "failures": {
        "per_thousand_node_days": 40,
        "recovery": "restart",
        "restart_s": 60,
        "regroup_s": 60,
        "spare_nodes": 3,
        "repair_hours": 100,
        "trials": 12,
        "seed": 5,
    },
    "checkpoints": {
        "mode": "blocking",
        "interval_s": 60,
        "storage_gb_per_s": 0.01,
        "copy_gb_per_s": 1,
        "save_s": 100,
        "load_s": 5000,
    },
    "rl": {
        "tasks": 10,
        "rollouts_per_task": 2,
        "mode": "sync",
        "colocated": True,
        "software": "stock",
        "max_staleness": 1,
        "turns": 1,
        "output_sigma": 1,
        "logprob_passes": 1,
        "minibatches": 2,
        "weight_sync": "whole",
        "whole_sync_s": 100,
        "prompt_tokens": 2000,
        "output_tokens": 100,
        "turn_median_s": 1,
        "turn_p99_s": 6,
        "environments": 12,
        "queue_batches": 1,
        "feedback_share": 1,
        "delta_share": 1,
        "sync_gb_per_s": 0.001,
        "swap_s": 0,
        "rollout_gpus": 3,
        "seed": 1,
    },
}


@pytest.mark.thorough
@pytest.mark.parametrize(("section", "table"), [("failures", Failures), ("checkpoints", Checkpoints), ("rl", Rl)])
def test_every_key_changes_the_plan(section, table, monkeypatch):
    monkeypatch.setattr(loop_sim, "MIN_MEASURED_EPISODES", 1)
    monkeypatch.setattr(split, "POPULATION_TURNS", 1024)

    def outcome(changes):
        (phase,) = planner.plan(BASE, OFTEN | start | changes).phases
        return phase.figures(), phase.rl and phase.rl.chosen

    start = {
        "failures": {},
        "checkpoints": {"failures.per_thousand_node_days": 200},
        "rl": {"rl": LOOP, "layout.dense_shard": "auto", "training.global_batch": 4, "cluster.gpus": 4},
    }[section]
    assert MOVED[section].keys() == table.model_fields.keys()
    before = outcome({})
    for key, value in MOVED[section].items():
        needed = {"whole_sync_s": {"rl.weight_sync": "whole"}}.get(key, {})
        assert outcome(needed | {f"{section}.{key}": value}) != (outcome(needed) if needed else before), key


def test_keys_that_cannot_matter_say_so(cli):
    assert (
        "failures.regroup_s: no effect with a job that restarts whole."
        in plan(failures__regroup_s=1).phases[0].warnings
    )
    assert "`planner plan` reads them" in cli("run", "one-node", "--set", "failures.seed=1", "--no-advice")[1]


@pytest.mark.thorough
def test_the_shipped_programme_marks_its_assumptions_and_its_what_ifs_change_only_rl(cli):
    status, out, _ = cli("plan", "composer-2.5-programme", "--start", "2027-01-04", "--json")
    found = json.loads(out)
    assert (status, found["fits"], found["end_p50"][:5]) == (0, True, "2027-")
    assert [phase["name"] for phase in found["phases"]] == ["pretraining", "extension", "sft", "rl"]
    for phase in found["phases"]:
        assert {"cluster.gpus", "rl.tasks" if "rl" in phase else "training.tokens"} <= set(phase["assumed"])
    base, more, plain = (
        phases_of(planner.load(f"composer-2.5-{name}")) for name in ("programme", "25x-tasks", "no-feedback")
    )
    assert (more["rl"].rl.tasks / base["rl"].rl.tasks, plain["rl"].rl.feedback_share) == (25, 0)
    assert base["sft"].training == more["sft"].training == plain["sft"].training


def test_a_what_if_that_changes_nothing_or_is_overridden_says_so(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    Path("ours.json").write_text(json.dumps(BASE | {"phase": PHASES[1:]}))
    Path("theirs.json").write_text(json.dumps(BASE | {"cluster": {"system": "b300", "gpus": 16}}))
    out = cli("plan", "ours.json", "--system", "h100", "--versus", "training.tokens=1B", "--versus", "theirs.json")[1]
    assert "With training.tokens=1B: training.tokens does not reach long" in out
    assert "With theirs.json: The command line replaces its own cluster.system." in out
    assert cli("plan", "ours.json", "--versus", "layout.tp=3")[2].startswith("error: --versus layout.tp=3: phase long")


def test_other_commands_say_what_becomes_of_the_phases(cli):
    phases = [{"name": "few", "cluster": {"gpus": 2}, "inference": {"gpus": 2}}]
    pins = {"tp": 1, "pp": 1, "cp": 1, "dense_shard": 16, "budget": 2}
    Path("job.json").write_text(json.dumps(BASE | {"layout": {}, "search": pins, "phase": phases}))
    assert "phase few cannot take the winner's layout" in cli("search", "job.json", "-o", "best.toml")[2]
    assert "without its phases" in cli("export", "job.json", "--to", "pytorch")[1]
    served = planner.inference("job.json", {"phase": "few"})
    assert served.gpus == 2 and "No effect" not in str(served.warnings)
    assert planner.inference(planner.load("job.json", {"phase": "few"})).cost == served.cost


def test_a_lora_job_saves_its_adapters_but_reads_its_frozen_weights_again_at_a_restart():
    (phase,) = plan(training__lora_rank=8, failures__restart_s=0, checkpoints__storage_gb_per_s=1).phases
    frozen_bytes = 2 * phase.result.model.total_params
    assert phase.checkpoint.bytes < frozen_bytes / 10
    assert phase.recovery.restart_s == pytest.approx((phase.checkpoint.bytes + frozen_bytes) / 1e9)
