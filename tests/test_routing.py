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
    loads = np.random.default_rng(0).lognormal(-(sigma**2) / 2, sigma, (2000, ep, 128 // ep))
    busiest = np.minimum(loads, capacity).mean(axis=2).max(axis=1).mean()
    assert busiest_rank_load(scenario) == pytest.approx(busiest, rel=0.04)
    assert drops_tokens(scenario)


def test_a_capacity_that_no_expert_reaches_changes_nothing_and_says_so():
    plain, capped = run(layout__ep=8), run(layout__ep=8, training__capacity_factor=8)
    assert capped.step.time_s == pytest.approx(plain.step.time_s, rel=1e-6)
    assert "training.capacity_factor: no effect with experts whose loads hardly ever reach it." in capped.warnings


@pytest.mark.parametrize("routing", ["natural", "untrained"])
def test_a_recomputed_layer_holds_the_busiest_load_since_no_other_layer_evens_it_out(routing):
    job = {"layout__ep": 8, "training__recompute": "full", "training__micro_batch": 4, "model__vocab": 1024}
    load = routing_imbalance(small(**job, training__routing=routing))
    random, fixed = (run(**job, training__routing=value).memory for value in (routing, load))
    assert random.needed_gib == pytest.approx(fixed.needed_gib)
