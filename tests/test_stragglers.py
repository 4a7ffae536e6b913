"""Stragglers on folded ranks, against every rank simulated; and the limits on a simulation's work."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jobs import DENSE, MOE, changed, scenarios, small

import planner
from planner.mesh import effort
from planner.mesh.stragglers import simulated_pipelines
from planner.sim import pipeline
from planner.sim.timeline import timeline
from planner.workload.legality import legal_job

TOLERANCE = 0.005
SHALLOW = MOE | {"layers": 4}
faults = st.tuples(
    st.sampled_from(["slow_gpus", "slow_nics", "slow_nvlinks"]), st.integers(0, 23), st.sampled_from([0.7, 0.4, 0.1])
)


def agrees_with_every_rank(scenario, overrides):
    folded, every = (changed(scenario, overrides | {"simulation.unfolded": on}) for on in (False, True))
    assert folded.step.time_s == pytest.approx(every.step.time_s, rel=TOLERANCE)
    assert folded.memory.peak_gib == pytest.approx(every.memory.peak_gib, rel=TOLERANCE)
    return folded


@pytest.mark.thorough
@settings(max_examples=30)
@given(scenarios(most_gpus=24), st.lists(faults, min_size=1, max_size=3), st.booleans())
def test_any_faults_cost_what_they_do_with_every_rank_simulated(scenario, picked, hot):
    gpus = scenario.cluster.gpus
    assume(scenario.training.global_batch <= 4 * gpus)
    overrides = {f"simulation.{key}.{rank % gpus}": speed for key, rank, speed in picked}
    if hot and scenario.layout.ep > 1:
        overrides["simulation.hot_expert"] = 6
    agrees_with_every_rank(scenario, overrides)


@pytest.mark.parametrize(
    "fault",
    [{"slow_gpus": {13: 0.5}}, {"slow_nics": {5: 0.1}}, {"slow_nvlinks": {2: 0.1}}, {"hot_expert": 8}],
    ids=lambda fault: next(iter(fault)),
)
def test_one_fault_needs_one_rank_a_stage(fault):
    scenario = small(SHALLOW, layout={"pp": 2, "ep": 4, "sharding": "zero1"}, training__global_batch=16)
    folded = agrees_with_every_rank(scenario, {"simulation": fault})
    assert folded.step.time_s > 1.01 * planner.simulate(scenario).step.time_s
    assert len(timeline(folded.scenario)) == 2


def test_a_delay_passes_through_a_healthy_rank():
    """Ranks 0 and 9 share no EP or TP group, but rank 1 shares one with each."""
    layout = {"tp": 2, "ep": 8, "mesh": "shared", "sharding": "ddp"}
    scenario = small(SHALLOW, layout=layout, training__global_batch=16)
    overrides = {"simulation.slow_gpus.0": 0.5, "simulation.slow_nics.9": 0.1}
    both = agrees_with_every_rank(scenario, overrides)
    assert 2 < len(simulated_pipelines(legal_job(both.scenario))) < 8
    assert all(
        both.step.time_s > 1.05 * changed(scenario, {key: speed}).step.time_s for key, speed in overrides.items()
    )


def test_a_slow_gpu_with_offload():
    scenario = small(DENSE, cluster__gpus=2, training__global_batch=2, training__offload=["optimizer", "activations"])
    agrees_with_every_rank(scenario, {"simulation.slow_gpus.1": 0.5})


def test_a_slow_node_among_a_million_gpus_slows_the_kernels_of_the_step_by_its_speed():
    job = small(
        DENSE, cluster__gpus=2**20, training__global_batch=2**20, layout__sharding="ddp", stack__dp_overlap=False
    )
    node = {f"simulation.slow_gpus.{rank}": 0.5 for rank in range(2**19, 2**19 + 8)}
    healthy, slow = planner.simulate(job).step, changed(job, node).step
    assert slow.breakdown_s["compute"] == pytest.approx(2 * healthy.breakdown_s["compute"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.layers": 2048, "layout.pp": 256, "layout.vpp": 8}, "layout.pp = 256: .* 4,194,304 passes"),
        ({"simulation.unfolded": True}, "stops at 256 GPUs"),
        ({"cluster.gpus": 256, "model.layers": 2048, "simulation.unfolded": True}, "passes of a layer"),
        ({"layout.pp": 16, "simulation.slow_gpus": {133 * stage: 0.5 for stage in range(16)}}, "one fault at a time"),
    ],
)
def test_too_much_work_is_refused_on_loading(overrides, message):
    with pytest.raises(planner.ScenarioError, match=message):
        planner.load("one-node", {"cluster.gpus": 2048, "training.global_batch": 16384} | overrides)


@pytest.mark.parametrize("layout", [{"vpp": 2}, {"schedule": "dualpipe"}, {"microbatches_per_flush": 10}], ids=str)
@pytest.mark.parametrize("microbatches", [20, 1000])
def test_the_limit_counts_the_microbatches_that_are_simulated(monkeypatch, layout, microbatches):
    settles_at_once = {"cluster__gpus": 4, "stack__cuda_graphs": "full"}  # a host could take longer
    job = legal_job(small(DENSE, layout={"pp": 4} | layout, training__global_batch=microbatches, **settles_at_once))
    runs = []
    simulate = pipeline.Pipeline._simulate
    monkeypatch.setattr(pipeline.Pipeline, "_simulate", lambda *args: runs.append(args[1] * args[2]) or simulate(*args))
    planner.simulate(job.scenario)
    assert sum(runs) == effort.simulated_microbatches(job.scenario, job.schedule, microbatches)


def test_a_run_that_is_too_long_to_settle_is_refused(monkeypatch):
    monkeypatch.setattr(pipeline, "LONGEST_RUN", 50)
    with pytest.raises(planner.ScenarioError, match="no steady state"):
        planner.simulate(small(DENSE, layout__pp=4, training__global_batch=4096))
