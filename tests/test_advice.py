"""How sure the advice is, and the order of the ways to make a job fit."""

import json

import pytest
from jobs import MOE, changed, small

import planner
from planner.studies.step.lead import lead
from planner.views.format.leads import chance


def test_each_gain_has_the_interval_and_the_chance_of_its_lead():
    scenario = small(MOE, layout__ep=8, training__recompute="full")
    advice = planner.advise(scenario)
    assert advice
    for one in advice:
        expected = lead(planner.simulate(scenario), changed(scenario, one.changes))
        assert one.gain_low < one.gain < one.gain_high and one.chance_faster > 0.5
        assert (1 + one.gain_low, 1 + one.gain_high) == pytest.approx((1 / expected.high, 1 / expected.low))


def test_the_screen_and_the_json_give_the_same_chances(cli):
    advice = json.loads(cli("run", "one-node", "--json", "--advice")[1])["advice"]
    screen = " ".join(cli("run", "one-node")[1].split())
    assert advice and all(f"; {chance(one['chance_faster'])})" in screen for one in advice)


def test_bf16_moments_come_before_more_gpus_which_keep_the_numerics():
    """16 bytes for each of 70.6B parameters leave 16 GPUs of 80 GB too little for activations. 12 leave enough."""
    scenario = small("llama-3.1-70b")
    first, offloading, last = planner.advise(scenario)
    assert "training.offload" in offloading.changes and offloading.result.fits and not offloading.affects_numerics
    assert first.changes["optimizer.state_dtype"] == "bf16" and "cluster.gpus" not in first.changes
    assert first.affects_numerics and "optimizer.state_dtype=bf16 (affects numerics)" in first.text
    assert last.changes["cluster.gpus"] == 32 and not last.affects_numerics
    assert changed(scenario, first.changes).fits and changed(scenario, last.changes).fits


def test_more_gpus_come_last_even_if_they_are_the_fastest_way():
    *own, last = planner.advise(small("llama-3.1-8b", cluster__gpus=2))
    assert last.changes == {"cluster.gpus": 4} and last.gain > max(way.gain for way in own)
    assert {way.affects_numerics for way in own} == {True, False}
