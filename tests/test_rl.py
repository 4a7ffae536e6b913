from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jobs import keys, small

import planner
from planner.spec.loading.scenario import read_scenario
from planner.studies.programme.rl.episodes import context_lengths, teacher_s
from planner.studies.programme.rl.loop import Loop
from planner.studies.programme.rl.loop_sim import steady_pace
from planner.studies.programme.rl.split import Splitter, plan_rl
from planner.workload.legality import legal_job

STEADY = Loop(
    batch=64,
    environments=400,
    queue_batches=2,
    turns=4,
    slots=200,
    turn_s=10.0,
    wait_median_s=5.0,
    wait_p99_s=5.0,
    train_s=20.0,
    sync_s=3.0,
    swap_s=1.0,
)


def scenario(**changes):
    loop = {"tasks": 1000, "turns": 4, "output_tokens": 200, "turn_median_s": 0.2, "swap_s": 0.01, "sync_gb_per_s": 50}
    return read_scenario(
        small().written, keys(**{"rl": loop, "cluster__gpus": 8, "training__global_batch": 60} | changes)
    )


@pytest.mark.parametrize(
    ("changes", "step_s"),
    [
        ({}, 20.0),
        ({"slots": 64}, 64 * 4 * 10 / 64 + 1),
        ({"sync_s": 50.0}, 50.0),
        ({"environments": 32, "swap_s": 0.0}, 2 * 4 * 15),
    ],
)
def test_when_nothing_varies_the_loop_goes_at_the_pace_of_its_slowest_part(changes, step_s):
    steady = steady_pace(replace(STEADY, **changes), 0)
    assert steady.step_s == pytest.approx(step_s, rel=1e-6)
    assert steady.counted_step_s == pytest.approx(step_s, rel=0.01)


@settings(max_examples=10, phases=[Phase.generate])
@given(st.integers(32, 1000), st.integers(1, 500), st.floats(1, 100), st.floats(5, 500), st.integers(1, 3))
def test_the_loop_never_beats_its_slower_side(environments, slots, train_s, p99_s, queue):
    loop = replace(STEADY, environments=environments, slots=slots, train_s=train_s, wait_p99_s=p99_s)
    steady = steady_pace(replace(loop, queue_batches=queue), 0)
    assert steady.step_s >= max(train_s, 64 * 4 * 10 / slots + 1) * (1 - 1e-9)
    assert steady.counted_step_s == pytest.approx(steady.step_s, rel=0.1)


def test_a_long_tail_starves_both_sides_unless_more_episodes_are_in_flight():
    tailed = replace(STEADY, wait_p99_s=500.0, swap_s=0.0)
    assert tailed.episode_s == pytest.approx(4 * (10 + 5 * 7.096), rel=1e-3)  # e^(σ²/2) with σ = ln 100 / 2.326
    few, many = (steady_pace(replace(tailed, environments=n), 0) for n in (200, 1600))
    assert few.step_s >= 64 * tailed.episode_s / 200
    assert few.counted_step_s == pytest.approx(64 * tailed.episode_s / 200, rel=0.1)  # Little's law
    assert many.step_s == pytest.approx(20, rel=0.01)
    assert many.staleness_mean > few.staleness_mean
    assert few.staleness_p99 > 2 * few.staleness_mean


def test_behind_a_slow_trainer_staleness_is_what_is_in_flight_and_queued():
    for queue in (1, 4):
        steady = steady_pace(replace(STEADY, train_s=1000.0, sync_s=0.0, environments=192, queue_batches=queue), 0)
        assert steady.staleness_mean == pytest.approx(192 / 64 + queue, abs=0.6)


def test_the_default_episode_is_that_of_the_published_coding_agent_traces():
    loaded = planner.load("composer-2.5", {"rl.tasks": 1, "training.seq_len": 80_000})
    read = context_lengths(loaded.rl, 80_000)
    assert (len(read), read[0], read[-1]) == (33, 12_000, 80_000 - 350)
    assert sum(read) / (33 * 350) == pytest.approx(131, abs=1)


def test_the_teacher_costs_a_forward_pass_over_the_contexts_of_its_turns():
    one_turn = scenario(
        rl__turns=1, rl__output_tokens=1, rl__feedback_share=1.0, cluster__gpus=4, stack__cuda_graphs="full"
    )
    step = planner.simulate(one_turn).step
    whole = teacher_s(legal_job(one_turn), one_turn.rl)
    assert 0.27 < whole / (step.time_s - step.breakdown_s["optimizer"]) < 0.42  # a backward pass is about two
    assert teacher_s(legal_job(one_turn), one_turn.rl.model_copy(update={"feedback_share": 0.25})) == whole / 4


def test_the_split_is_the_fastest_of_all_that_are_legal():
    many = scenario(cluster__gpus=24, inference__batch=16, rl__turns=1, rl__output_tokens=1000)
    found, splitter = plan_rl(many, many.rl), Splitter(many, many.rl)
    assert len(found.splits) < len(splitter.trainer_jobs)
    assert found.chosen.step_s == pytest.approx(min(splitter.split(gpus).step_s for gpus in splitter.trainer_jobs))


def test_measured_rates_set_the_fleets_pace_and_a_given_split_is_kept():
    rates = {"measured_prefill_tokens_per_s_per_gpu": 8000, "measured_decode_tokens_per_s_per_gpu": 100, "batch": 8}
    pinned = scenario(inference=rates, inference__gpus=2, rl__rollout_gpus=2)
    found = plan_rl(pinned, pinned.rl)
    assert (found.chosen.trainer_gpus, found.chosen.rollout_gpus, found.steps) == (6, 2, 134)
    assert found.chosen.step_s == pytest.approx(60 * ((4096 - 800) / 8000 + 800 / 100) / 2 + 0.01, rel=0.002)
    assert any("rl.rollout_gpus = 6 would be" in warning for warning in found.warnings)


def test_a_short_phase_has_no_more_in_flight_or_stale_than_there_is():
    short = scenario(rl__tasks=15, rl__environments=600, rl__rollout_gpus=4, inference__utilisation=0.5)
    found = plan_rl(short, short.rl)
    assert (found.steps, found.chosen.environments, found.chosen.staleness_mean) == (2, 120, 0.5)
    assert found.step_low_s < found.chosen.step_s < found.step_high_s
    assert "too short" in str(found.warnings) and "inference.utilisation: no effect" in str(found.warnings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl__rollout_gpus": 1}, "rl.rollout_gpus = 1: the rest of the 8 GPUs must be a legal trainer"),
        ({"cluster__gpus": 1}, "leaves no legal trainer beside a rollout instance"),
        ({"rl__turns": 30}, "leave no room for a prompt in training.seq_len = 4096"),
        ({"rl__prompt_tokens": 4000}, "Try 3296."),
        ({"rl__turn_p99_s": 0.1}, "must be 1 to 1,000 times rl.turn_median_s"),
        ({"rl__environments": 1}, "Try 4."),
    ],
)
def test_an_impossible_loop_is_refused(changes, message):
    with pytest.raises(planner.ScenarioError) as error:
        planner.plan(scenario(**changes))
    assert message in str(error.value)
