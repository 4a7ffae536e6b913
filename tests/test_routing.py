"""A router's uneven loads: what a capacity drops of them, and what a recomputed layer holds."""

import math

import numpy as np
import pytest
from jobs import MOE, run, small

from planner.workload.imbalance import busiest_rank_load, drops_tokens, routing_imbalance


@pytest.mark.parametrize("capacity", [1.0, 1.25, 2.0])
@pytest.mark.parametrize(("spread", "ep"), [(0.3, 1), (0.3, 8), (1.0, 1), (1.0, 8), (4.0, 16)])
def test_a_capacity_cuts_each_expert_as_in_a_monte_carlo(spread, ep, capacity):
    scenario = small(
        MOE | {"experts": 128}, layout__ep=ep, training__capacity_factor=capacity, stack__tuning__routing_spread=spread
    )
    sigma = math.sqrt(math.log1p(spread**2))
    loads = np.random.default_rng(0).lognormal(0, sigma, (2000, ep, 128 // ep))
    for _ in range(20):  # no expert gets more than every token
        loads = np.minimum(loads / loads.mean(), 128 / MOE["top_k"])
    busiest = np.minimum(loads, capacity).mean(axis=2).max(axis=1).mean()
    assert busiest_rank_load(scenario) == pytest.approx(busiest, rel=0.04)
    assert drops_tokens(scenario)


def test_a_capacity_with_room_for_every_token_drops_none_and_one_just_under_it_few():
    job = {"layout__ep": 8, "training__routing": "untrained"}
    dropless = MOE["experts"] / MOE["top_k"]
    plain, roomy, tight = (small(**job, training__capacity_factor=c) for c in ("auto", dropless, 0.999 * dropless))
    assert busiest_rank_load(roomy) == busiest_rank_load(plain) and not drops_tokens(roomy)
    assert busiest_rank_load(tight) == pytest.approx(busiest_rank_load(plain), rel=0.01)


def test_a_capacity_cuts_a_hot_expert():
    job = small(layout__ep=8, training__routing="balanced", simulation__hot_expert=8, training__capacity_factor=2)
    assert busiest_rank_load(job) == pytest.approx((2 + 3 * 24 / 31) / 4)  # the other 31 experts share 24 even loads
    assert drops_tokens(job)


def test_the_warning_says_what_share_is_dropped():
    warnings = run(layout__ep=8, training__capacity_factor=1).warnings
    assert any("about 12% of all that are routed" in text for text in warnings)  # 0.3 / sqrt(2 pi), if normal


def test_a_capacity_that_no_expert_reaches_changes_nothing_and_says_so():
    plain, capped = run(layout__ep=8), run(layout__ep=8, training__capacity_factor=7)
    assert capped.step.time_s == pytest.approx(plain.step.time_s, rel=1e-6)
    assert "training.capacity_factor: no effect with experts whose loads hardly ever reach it." in capped.warnings


@pytest.mark.parametrize("routing", ["natural", "untrained"])
def test_a_recomputed_layer_holds_the_busiest_load_since_no_other_layer_evens_it_out(routing):
    job = {"layout__ep": 8, "training__recompute": "full", "training__micro_batch": 4, "model__vocab": 1024}
    load = routing_imbalance(small(**job, training__routing=routing))
    random, fixed = (run(**job, training__routing=value).memory for value in (routing, load))
    assert random.needed_gib == pytest.approx(fixed.needed_gib)
