import math
import random
from dataclasses import replace

import pytest
from jobs import DENSE, keys, small

import planner
from planner.studies.programme import failures
from planner.studies.programme.exposure import Exposure
from planner.studies.programme.failure_model import FailureModel, best_interval_s, best_spare_nodes, failure_model
from planner.studies.programme.failure_sim import simulate_run
from planner.studies.programme.failures import run_distribution, steady_goodput
from planner.workload.checkpoint import checkpoint_bytes, replica_gpus
from planner.workload.legality import legal_job

DAY = 86_400


def job_with(mtbf_s, stall_s=0.0, restart_s=0.0, **more):
    """A job that restarts whole, with nodes that are replaced at once."""
    plain = FailureModel(
        replicas=1,
        replica_mtbf_s=mtbf_s,
        step_s=1.0,
        interval_s=1000.0,
        stall_s=stall_s,
        write_s=0.0,
        restart_s=restart_s,
        rejoin_s=restart_s,
        regroup_s=0.0,
        spare_nodes=0,
        repair_s=0.0,
    )
    return replace(plain, **more)


def daly_goodput(mtbf, save, restart, interval):
    """Daly, Future Generation Computer Systems 22 (2006): the expected wall time of a checkpointed job."""
    return interval / (mtbf * math.exp(restart / mtbf) * math.expm1((interval + save) / mtbf))


def daly_interval(mtbf, save):
    """His higher-order estimate, which holds for save < 2·mtbf."""
    ratio = save / (2 * mtbf)
    return math.sqrt(2 * save * mtbf) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save


@pytest.mark.parametrize(("mtbf", "save", "restart"), [(11_000, 30, 600), (3600, 300, 600), (400_000, 130, 700)])
def test_goodput_at_our_interval_is_within_2_percent_of_dalys_optimum(mtbf, save, restart):
    ours = best_interval_s(job_with(mtbf, save, restart))
    assert ours == pytest.approx(daly_interval(mtbf, save), rel=0.01)
    simulated = steady_goodput(job_with(mtbf, save, restart, interval_s=ours), 0, 5000)
    assert simulated == pytest.approx(daly_goodput(mtbf, save, restart, daly_interval(mtbf, save)), rel=0.02)


def test_replicas_that_wait_for_repairs_make_rollbacks_likelier_and_the_interval_shorter():
    pair = job_with(20 * DAY, 20, 600, replicas=2, repair_s=DAY)
    best = best_interval_s(pair)
    assert best == pytest.approx(math.sqrt(2 * 20 * 10 * DAY * 20), rel=0.02)  # Young, with the other down 1 in 20
    assert best_interval_s(replace(pair, spare_nodes=1)) > 2 * best


def test_a_poor_interval_loses_what_daly_says():
    for interval in (100, 8000):
        simulated = steady_goodput(job_with(11_000, 30, 600, interval_s=interval), 0, 4000)
        assert simulated == pytest.approx(daly_goodput(11_000, 30, 600, interval), rel=0.02)


def test_a_checkpoint_counts_only_once_it_is_written():
    """A failure during the write is as a restart that is longer by the write."""
    simulated = steady_goodput(job_with(3600, 10, interval_s=600, write_s=500), 0, 5000)
    assert simulated == pytest.approx(daly_goodput(3600, 10, 500, 600), rel=0.02)


def test_with_no_spares_a_job_waits_for_each_repair():
    run = simulate_run(job_with(10 * DAY, interval_s=1.0, repair_s=DAY), math.inf, 4000, random.Random(0))
    assert run.spent_s["waiting_for_nodes"] / run.seconds == pytest.approx(1 / 11, rel=0.05)
    assert sum(run.spent_s.values()) == pytest.approx(run.seconds)


def test_replicas_are_each_down_for_their_own_restart_and_all_pause_to_regroup():
    each = job_with(100_000, restart_s=5000, replicas=50, regroup_s=100.0, interval_s=DAY)
    up = math.exp(-5000 / 100_000)
    assert steady_goodput(each, 0, 4000) == pytest.approx(up * math.exp(-100 * 50 * up / 100_000), rel=0.005)


def test_a_few_runs_give_the_spread_that_many_whole_runs_give(monkeypatch):
    job, work_s = job_with(3600, 60, 300, interval_s=600), 60 * 3600
    whole = run_distribution(job, work_s, 60, 0).quantiles_s
    monkeypatch.setattr(failures, "FAILURE_BUDGET", 200)
    few = run_distribution(job, work_s, 100, 0).quantiles_s
    assert few[500] == pytest.approx(whole[500], rel=0.03)
    assert few[900] - few[100] == pytest.approx(whole[900] - whole[100], rel=0.4)


def test_a_run_that_ends_before_its_spares_do_never_waits():
    job = job_with(1e5, replicas=100, spare_nodes=1300, repair_s=1e9, interval_s=DAY)
    runs = run_distribution(job, 1.1e6, 10, 0)  # 1,100 failures
    assert runs.time_shares["waiting_for_nodes"] == 0
    assert runs.quantiles_s[500] == pytest.approx(1.1e6, rel=0.001)


def test_a_run_that_is_cut_short_goes_on_as_it_would_have(monkeypatch):
    job = job_with(1e5, replicas=100, spare_nodes=100, repair_s=2e5, interval_s=DAY)
    whole = run_distribution(job, 1.5e6, 1, 0)
    monkeypatch.setattr(failures, "FAILURE_BUDGET", 1000)
    assert run_distribution(job, 1.5e6, 10, 0).quantiles_s[500] == pytest.approx(whole.quantiles_s[500], rel=0.04)


def test_a_trainer_with_headroom_loses_nothing_with_a_replica():
    job = job_with(1e5, restart_s=5000, replicas=20, interval_s=DAY)
    assert steady_goodput(replace(job, headroom=2.0), 0, 500) > 0.999 > 0.97 > steady_goodput(job, 0, 500)


def test_the_default_rate_is_for_each_gpu_whatever_a_node_holds():
    jobs = (legal_job(small(cluster__system=system)) for system in ("h100", "gb200"))
    assert len({failure_model(Exposure.of(job, 1.0, DAY)).replica_mtbf_s for job in jobs}) == 1


def test_spares_are_kept_only_where_they_cost_less_than_the_waiting():
    assert best_spare_nodes(0.0, 1, math.inf, 1000) == best_spare_nodes(0.0038, 1, math.inf, 1) == 0
    assert best_spare_nodes(0.243, 1, math.inf, 64) == 2  # more than one in repair: 2.5% of the time; two: 0.2%
    assert best_spare_nodes(0.243, 30, 1.8, 64) == 2  # a short run has 0.4 failures, however long a repair takes


def test_llama_3_stops_about_419_times_in_54_days_and_trains_over_90_percent_of_the_time():
    layout = {"tp": 8, "pp": 16, "sharding": "zero1"}
    base = {"model": "llama-3.1-405b", "cluster": {"system": "h100", "gpus": 16384}, "layout": layout}
    scenario = planner.load(base | {"training": {"seq_len": 8192, "global_batch": 2048}})
    job = failure_model(Exposure.of(legal_job(scenario), step_s=6.0, work_s=50 * DAY))
    runs = run_distribution(job, 50 * DAY, 10, 0)
    assert runs.stops_per_s * 54 * DAY == pytest.approx(419, rel=0.04)
    assert runs.time_shares["training"] > 0.9


def test_a_checkpoint_is_one_copy_of_the_weights_and_the_moments():
    total, embeddings = 1_026_408_209_408, 2 * 163_840 * 7168
    norms = 61 * (2 * 7168 + 1536 + 512) + 7168
    muon, adamw = (legal_job(planner.load("composer-2.5", {"optimizer.name": name})) for name in ("muon", "adamw"))
    assert checkpoint_bytes(adamw) == 12 * total
    assert checkpoint_bytes(muon) == 8 * total + 4 * (embeddings + norms)


def test_weights_that_two_stages_hold_are_saved_once():
    tied = DENSE | {"tied_embeddings": True}
    one, two = (checkpoint_bytes(legal_job(small(tied, layout__pp=pp, training__mtp_layers=1))) for pp in (1, 2))
    assert one == two


@pytest.mark.parametrize(
    ("scenario", "gpus"),
    [
        (lambda: planner.load("composer-2.5"), 256),
        (lambda: planner.load("composer-2.5", keys(layout__expert_shard="auto")), 512),
        (lambda: small(layout={"pp": 2, "tp": 2, "ep": 4, "dense_shard": 1, "expert_shard": 1}), 8),
        (lambda: small(DENSE, layout__dense_shard=4), 4),
        (lambda: small(DENSE, layout={"sharding": "ddp", "cp": 2}), 2),
    ],
)
def test_the_smallest_whole_replica(scenario, gpus):
    assert replica_gpus(legal_job(scenario())) == gpus
