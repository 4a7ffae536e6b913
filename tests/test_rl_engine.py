"""The rollout engine and the loops around it, on made-up step costs for which there are closed forms."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from planner.spec.programme import Rl
from planner.studies.programme.rl.engine import Engine, Rollout
from planner.studies.programme.rl.episodes import Turn, draw_episodes
from planner.studies.programme.rl.loop import Loop
from planner.studies.programme.rl.loop_sim import LoopSimulation, full_instance_s, steady_pace
from planner.studies.programme.rl.step_costs import StepCosts
from planner.studies.programme.rl.sync_sim import synchronous_pace
from planner.studies.programme.rl.workload import Workload

FLAT = StepCosts(  # 100 tokens a second for each sequence, whatever the load
    decode_s=lambda batch, context: 0.01,
    prefill_s=lambda batch: 0.0,
    refill_s=0.0,
    most_sequences=1e6,
    cache_bytes=1e18,
    sequence_bytes=0.0,
    token_bytes=1.0,
)
SLOPED = replace(FLAT, decode_s=lambda batch, context: 0.01 + 0.001 * max(batch, 1))
LOOP = Loop(batch=64, instances=4, environments=400, queue_batches=2, train_s=20.0, sync_s=3.0, swap_s=1.0)


def workload(costs=FLAT, **settings):
    """By default, 4 turns of 1,000 tokens and a wait of 5 s. Episodes are too short to be cut."""
    given = {"turns": 4, "prompt_tokens": 10, "output_tokens": 1000, "turn_median_s": 5, "turn_p99_s": 5}
    rl = Rl(tasks=1, **given | settings)
    seq_len = 2**26 if rl.turns == 1 else 4096
    return Workload(costs, draw_episodes(rl, seq_len, 256), draw_episodes(rl, seq_len, 2**15), seed=0)


def one_turn(sigma, costs=FLAT):
    return workload(costs, turns=1, output_sigma=sigma, turn_median_s=0, turn_p99_s=None)


def pace(work, **changes):
    loop = replace(LOOP, **changes)
    return steady_pace(loop, work, loop.batch * full_instance_s(work) / loop.instances)


def expected_longest(count, sigma):
    """Of this many log-normal lengths with a mean of 1."""

    def weighted(z):
        return math.exp(sigma * z - sigma**2 / 2) * count * stats.norm.pdf(z) * stats.norm.cdf(z) ** (count - 1)

    return integrate.quad(weighted, -2, 9)[0]


def drained(costs, outputs, prompt=100.0):
    engine = Engine(costs)
    for output in outputs:
        engine.submit(Rollout([Turn(prompt, prompt, output, 0.0)], weight=1.0))
    return engine, [engine.now_s for _ in outputs if engine.run()]


def test_as_the_batch_drains_steps_get_quicker():
    _, ends_s = drained(SLOPED, [100.0, 300.0, 1000.0])
    assert ends_s == pytest.approx(np.cumsum([100 * 0.013, 200 * 0.012, 700 * 0.011]))


def test_a_step_gets_slower_as_its_contexts_grow():
    _, (end_s,) = drained(replace(FLAT, decode_s=lambda batch, context: 1e-6 * context), [30_000.0])
    assert end_s == pytest.approx(1e-6 * (30_100**2 - 100**2) / 2)


def test_prefill_holds_up_every_sequence():
    _, ends_s = drained(replace(FLAT, prefill_s=lambda batch: 0.001), [100.0, 200.0])
    assert ends_s == pytest.approx([0.2 + 1, 0.2 + 2])


def test_when_the_cache_fills_the_newest_sequence_waits_and_is_prefilled_again():
    engine, ends_s = drained(replace(FLAT, cache_bytes=1400, refill_s=0.001), [1000.0, 1000.0])
    assert ends_s == pytest.approx([10, 10 + 0.7 + 4])  # it was dropped with 600 tokens written, and 700 cached
    assert (engine.tokens, engine.refilled_tokens) == pytest.approx((2000, 700))


def test_a_paged_cache_holds_as_many_sequences_as_fit_at_their_mean_length():
    costs = replace(FLAT, cache_bytes=100 * 510)
    assert full_instance_s(one_turn(0.01, costs)) == pytest.approx(1000 * 0.01 / 100, rel=0.1)


@pytest.mark.parametrize(
    ("slots", "changes", "step_s"),
    [
        (1000, {}, 20.0),
        (16, {}, 64 * 4 * 10 / 64 + 1),
        (1000, {"sync_s": 50.0}, 50.0),
        (1000, {"sync_blocks": True}, 20 + 3),
        (1000, {"environments": 32, "swap_s": 0.0}, 2 * 4 * 15),
        (16, {"colocated": True, "sync_blocks": True}, 64 * 4 * 10 / 64 + 20 + 3 + 1),
    ],
)
def test_when_nothing_varies_the_loop_goes_at_the_pace_of_its_slowest_part(slots, changes, step_s):
    work = workload(replace(FLAT, most_sequences=slots))
    simulated = steady_pace(replace(LOOP, **changes), work, generation_s=0.0)  # without the fleet's floor
    assert simulated.step_s == pytest.approx(step_s, rel=0.01)


@pytest.mark.parametrize("environments", [40, 2000])
def test_episodes_in_flight_slow_each_other_and_obey_littles_law(environments):
    loop = Loop(batch=environments // 2, instances=4, environments=environments)
    simulation = LoopSimulation(loop, one_turn(1.0, SLOPED))
    found = simulation.run(generation_s=0.0)
    episode_s = 1000 * (0.01 + 0.001 * environments / 4)
    assert (found.episode_s, found.step_s) == pytest.approx((episode_s, episode_s / 2), rel=0.01)
    assert simulation.taken * simulation.weight / simulation.engine.now_s == pytest.approx(
        environments / episode_s, rel=0.1
    )


def test_long_waits_starve_both_sides_unless_more_episodes_are_in_flight():
    tailed = workload(turn_p99_s=500)
    few, many = (pace(tailed, environments=count, swap_s=0.0) for count in (200, 1600))
    assert few.episode_s == pytest.approx(4 * (10 + 5 * 7.096), rel=0.01)  # e^(σ²/2) with σ = ln 100 / 2.326
    assert few.step_s == pytest.approx(64 * few.episode_s / 200, rel=0.05)
    assert many.step_s == pytest.approx(20, rel=0.01)
    assert many.staleness_mean > few.staleness_mean
    assert few.staleness_p99 > 2 * few.staleness_mean


@pytest.mark.parametrize("queue", [1, 4])
def test_behind_a_slow_trainer_staleness_is_what_is_in_flight_and_queued(queue):
    found = pace(workload(), train_s=1000.0, sync_s=0.0, environments=192, queue_batches=queue)
    assert found.staleness_mean == pytest.approx(192 / 64 + queue, abs=0.6)


@pytest.mark.parametrize(("batch", "instances", "sigma"), [(16, 16, 1.0), (512, 8, 0.5), (512, 8, 1.0), (2048, 1, 1.0)])
def test_a_synchronous_step_waits_for_the_longest_of_its_episodes(batch, instances, sigma):
    found = synchronous_pace(Loop(batch, instances, environments=batch, train_s=7.0), one_turn(sigma))
    assert found.generation_s == pytest.approx(10 * expected_longest(batch, sigma), rel=0.06)
    assert found.step_s == found.generation_s + 7


def test_a_synchronous_step_also_pays_for_every_token_of_its_slowest_instance():
    found = synchronous_pace(Loop(2048, instances=1, environments=2048), one_turn(1.0, SLOPED))
    assert found.generation_s == pytest.approx(10 * expected_longest(2048, 1.0) + 2048 * 1000 * 0.001, rel=0.03)


def test_a_cap_on_staleness_spreads_the_longest_episode_over_that_many_steps():
    work = one_turn(0.5)
    longest_s = 10 * expected_longest(2048, 0.5)
    steps_s = {
        cap: steady_pace(Loop(2048, 8, 2048 * (cap + 1), max_staleness=cap, train_s=1.0), work, 0.0).step_s
        for cap in (1, 3)
    }
    assert steps_s[1] == pytest.approx((longest_s + 1) / 2, rel=0.1)
    assert (longest_s + 1) / 4 < steps_s[3] < 1.25 * (longest_s + 1) / 4  # the slowest of several batches counts


@settings(max_examples=8, phases=[Phase.generate])
@given(st.integers(8, 600), st.integers(1, 6), st.floats(1, 100), st.booleans(), st.booleans())
def test_no_episode_is_staler_than_the_cap(environments, cap, train_s, colocated, whole):
    changes = {"max_staleness": cap, "train_s": train_s, "colocated": colocated, "sync_blocks": whole or colocated}
    simulation = LoopSimulation(replace(LOOP, environments=environments, **changes), one_turn(1.0, SLOPED))
    staleness = [each for step in range(12) for each in simulation._step(step)]
    assert 0 <= min(staleness) <= max(staleness) <= cap
    assert len(staleness) * simulation.weight == pytest.approx(12 * 64, rel=0.1)


def test_a_cap_that_is_never_reached_changes_nothing():
    work = one_turn(0.5, SLOPED)
    free, capped = (pace(work, environments=100, train_s=5.0, max_staleness=cap) for cap in (None, 50))
    assert (capped.step_s, capped.staleness_mean) == pytest.approx((free.step_s, free.staleness_mean), rel=0.03)
