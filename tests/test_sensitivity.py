"""`planner sensitivity`, against plain runs at the values that it reports, and against closed forms."""

import json
import math
from pathlib import Path

import pytest
from jobs import DENSE, MOE, run

import planner
from planner.files.tree import merged
from planner.spec.loading.profiles import shipped_table
from planner.studies.assumptions.doubt import cost_lead
from planner.studies.step.lead import lead
from planner.studies.step.no_effect import why_no_effect
from planner.views.dashboard.deferred import PARTS, download
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.state import State
from planner.views.format.assumptions import doubt_text, setting, verdict

PRICE = "cluster.usd_per_gpu_hour"
JOB = {
    "about": {
        "assumed": ["cluster.gpus", "training.global_batch", "training.micro_batch", "training.recompute", "model"]
    },
    "model": MOE | {"layers": 2},
    "cluster": {"system": "h100", "gpus": 16},
    "training": {"seq_len": 4096, "global_batch": 64, "micro_batch": 4, "recompute": "full"},
    "layout": {"ep": 16},
}
OTHER_GPU = {"cluster.system": "b200", PRICE: 3.0}


def simulated(*overrides, job=JOB):
    return planner.simulate(planner.load(job, {key: value for one in overrides for key, value in one.items()}))


def cost(result):
    """Dollars for a token, from the GPUs, their price, and the step."""
    scenario = result.scenario
    return scenario.cluster.gpus * scenario.system.usd_per_gpu_hour / 3600 * result.step.time_s / result.step.tokens


def factor(found, key, applies_to=None):
    (match,) = [one for one in found.factors if one.key == key and applies_to in (None, one.applies_to)]
    return match


def sides_at(one, value, versus):
    """Both jobs, with a factor's key at a value in those that it applies to."""
    return [
        simulated(changes, {one.key: value} if one.applies_to in (side, "both") else {})
        for side, changes in (("first", {}), ("second", versus))
    ]


@pytest.fixture(scope="module")
def alone():
    return planner.sensitivity(JOB)


@pytest.fixture(scope="module")
def against():
    return planner.sensitivity(JOB, versus=OTHER_GPU)


def test_set_reproduces_every_effect_and_the_largest_comes_first(cli):
    Path("job.json").write_text(json.dumps(JOB))

    def step_and_cost(*words):
        result = json.loads(cli("run", "job.json", "--json", *words)[1])
        price = result["scenario"]["cluster"]["usd_per_gpu_hour"]
        return result["step"]["time_s"], price / result["step"]["tokens_per_s_per_gpu"]

    found = json.loads(cli("sensitivity", "job.json", "--json")[1])
    step_s, token = step_and_cost()
    for one in found["factors"]:
        for end in ("low", "high"):
            new_step_s, new_token = step_and_cost("--set", f"{one['key']}={setting(one[end])}")
            assert one[f"effect_{end}"] == pytest.approx(new_token / token - 1, abs=1e-12), one
            assert one[f"step_effect_{end}"] == pytest.approx(new_step_s / step_s - 1, abs=1e-12), one
    sizes = [max(abs(one["effect_low"]), abs(one["effect_high"])) for one in found["factors"]]
    assert sizes == sorted(sizes, reverse=True) and all(one["origin"] for one in found["factors"])
    assert {one["kind"] for one in found["factors"]} == {"assumed", "price", "network", "routing", "constant"}
    assert "break_even_usd_per_gpu_hour" not in found and found["format"] == 1
    assert planner.simulate(planner.load(found["scenario"])).step.time_s == step_s


def test_a_price_moves_only_the_cost_and_a_batch_mostly_the_step(alone):
    price, batch = factor(alone, PRICE), factor(alone, "training.global_batch")
    assert (price.low, price.high, price.step_effect_low, price.step_effect_high) == (1.3, 3.0, 0, 0)
    assert price.effect_high == pytest.approx(3.0 / 2.15 - 1)
    assert batch.high == 128 and 1 + batch.step_effect_high == pytest.approx(2 * (1 + batch.effect_high))
    assert alone.usd_per_billion_tokens == pytest.approx(1e9 * cost(alone.result))


def test_a_fitted_constant_spans_80_percent_of_its_posterior(alone):
    clock = factor(alone, "cluster.sustained_clock")
    name = "system._hopper.sustained_clock"
    low, high = shipped_table("scenarios/measured/free-constants.toml")["time"][name]
    std = math.log(high / low) / 4 * shipped_table("scenarios/fitted/support.toml")[name]["std_ratio"]
    expected = [clock.value * math.exp(z * std) for z in (-1.2816, 1.2816)]
    assert [clock.low, clock.high] == pytest.approx(expected, abs=6e-4) and clock.effect_low > 0 > clock.effect_high
    assert not [one.key for one in alone.factors if "efa" in one.key or "untrained" in one.key]


def test_what_is_illegal_does_not_fit_or_has_no_range_is_said(cli):
    capacity_gib = (simulated().memory.peak_gib + simulated({"training.recompute": "none"}).memory.needed_gib) / 2
    job = merged(JOB, {"cluster": {"memory_gib": capacity_gib}})
    job["about"] = {"assumed": [*JOB["about"]["assumed"], "failures.per_thousand_node_days", "training.document_len"]}
    Path("job.json").write_text(json.dumps(job))
    found = json.loads(cli("sensitivity", "job.json", "--json")[1])
    by_key = {one["key"]: one for one in found["factors"]}
    micro_batch, recompute = by_key["training.micro_batch"], by_key["training.recompute"]
    assert [(one["value"], one["kind"]) for one in micro_batch["problems"]] == [(8, "illegal")]
    assert (micro_batch["low"], micro_batch["high"], micro_batch["effect_high"]) == (2, 4, 0)
    assert ("none", "does not fit") in [(one["value"], one["kind"]) for one in recompute["problems"]]
    assert "none" not in (recompute["low"], recompute["high"])
    assert list(found["not_varied"]) == ["model", "failures.per_thousand_node_days", "training.document_len"]
    screen = " ".join(cli("sensitivity", "job.json")[1].split())
    assert "training.recompute = none: it needs" in screen and "training.micro_batch = 8: " in screen


def test_the_break_even_price_makes_a_token_cost_the_same(against):
    first, second = simulated(), simulated(OTHER_GPU)
    price = against.break_even_usd_per_gpu_hour
    assert price == pytest.approx(2.15 * first.step.time_s / second.step.time_s)
    assert cost(simulated(OTHER_GPU, {PRICE: price})) == pytest.approx(cost(first))
    assert against.versus.winner == ("second" if price > 3.0 else "first")


def test_the_break_even_price_is_for_a_token_when_the_gpus_and_the_batch_differ():
    larger = {"cluster.gpus": 32, "training.global_batch": 256}
    found = planner.sensitivity(JOB, versus=larger)
    assert cost(simulated(larger, {PRICE: found.break_even_usd_per_gpu_hour})) == pytest.approx(cost(simulated()))
    assert larger.keys() <= found.not_varied.keys() and not larger.keys() & {one.key for one in found.factors}
    assert factor(found, PRICE).applies_to == "both" and factor(found, PRICE).size < 1e-12


def test_the_intervals_are_those_of_the_lead_at_the_two_prices(against):
    versus, time = against.versus, lead(simulated(), simulated(OTHER_GPU))
    assert (versus.cost_ratio_low, versus.cost_ratio_high) == pytest.approx((time.low * 3 / 2.15, time.high * 3 / 2.15))
    assert versus.break_even_low_usd_per_gpu_hour == pytest.approx(2.15 / time.high)
    at_high_end = simulated(OTHER_GPU, {PRICE: versus.break_even_high_usd_per_gpu_hour})
    assert cost_lead(simulated(), at_high_end).chance_faster == pytest.approx(0.1)


def test_a_job_that_only_has_slower_links_is_never_thought_the_faster():
    def across_units(*overrides):
        return simulated({"cluster.domains_per_unit": 1}, *overrides)

    # No run has measured an oversubscribed spine, so the doubt is far larger than this change.
    slower = {"cluster.oversubscription": 1.05}
    fast, slow = across_units(), across_units(slower)
    down, up = cost_lead(fast, slow), cost_lead(slow, fast)
    assert down.low == up.high == 1 and (down.chance_faster, up.chance_faster) == (0, 1)
    assert (down.high, up.low) == pytest.approx((lead(fast, slow).high, lead(slow, fast).low))
    discounted = cost_lead(fast, across_units(slower, {PRICE: 2.15 * 0.98}))
    assert discounted.low == pytest.approx(0.98) and 0 < discounted.chance_faster < 1
    mixed = cost_lead(fast, across_units(slower, {"cluster.nic_gbps": 410}))
    assert mixed.low < 1 < mixed.high


def test_a_shared_assumption_moves_both_jobs_and_a_gpus_own_moves_one(against):
    sides = {}
    for one in against.factors:
        sides.setdefault(one.key, set()).add(one.applies_to)
    assert sides[PRICE] == sides["cluster.sustained_clock"] == {"first", "second"}
    assert sides["stack.tuning.attention_efficiency"] == sides["training.micro_batch"] == {"both"}
    for one in against.factors[:8]:
        for value, effect in ((one.low, one.effect_low), (one.high, one.effect_high)):
            first, second = sides_at(one, value, OTHER_GPU)
            assert against.versus.cost_ratio + effect == pytest.approx(cost(second) / cost(first), abs=1e-12), one


def test_near_a_tie_each_reversal_is_where_the_costs_cross(against):
    near_tie = OTHER_GPU | {PRICE: 0.99 * against.break_even_usd_per_gpu_hour}
    found = planner.sensitivity(JOB, versus=near_tie)
    assert found.versus.winner == "second"
    for one in found.factors:
        crosses = found.versus.cost_ratio + max(one.effect_low, one.effect_high) > 1
        assert (one.reverses_at is not None) == crosses, one
        if crosses:
            first, second = sides_at(one, one.reverses_at, near_tie)
            if isinstance(one.reverses_at, float):
                assert cost(second) == pytest.approx(cost(first), rel=0.004), one
            else:
                assert cost(second) > cost(first), one
    assert factor(found, PRICE, "second").reverses_at == pytest.approx(found.break_even_usd_per_gpu_hour, rel=0.005)
    assert factor(found, "cluster.sustained_clock", "first").reverses_at > found.result.scenario.system.sustained_clock


def test_a_job_that_does_not_fit_loses_however_cheap_and_is_told_how_to_fit():
    smaller = simulated({"training.micro_batch": 2}).memory.peak_gib
    cheap = {PRICE: 0.5, "cluster.memory_gib": (smaller + simulated().memory.needed_gib) / 2}
    found = planner.sensitivity(JOB, versus=cheap)
    assert found.versus.cost_ratio < 1 and found.versus.winner == "first"
    assert found.warnings[0].startswith("The second does not fit") and "It fits with" in found.warnings[0]
    assert factor(found, "training.micro_batch").reverses_at == 2
    assert verdict(found, found.versus).startswith("Only the first fits. If both did, a token costs")
    assert doubt_text(found, found.versus).endswith("if both fitted.")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--versus cluster.system=h200", "This is legal: --versus cluster.system=h200,training.precision="),
        ("--versus layout.epp=4", "layout.epp: unknown key"),
        ("--versus no-such-job", "no-such-job"),
        ("--versus layout.ep=4 --versus layout.ep=2", "takes one choice"),
        (f"--set {PRICE}=0", "must be above 0"),
    ],
)
def test_bad_input_is_named(cli, words, message):
    status, out, errors = cli("sensitivity", "composer-2.5", *words.split())
    assert (status, out) == (2, "") and message in errors


def test_another_scenario_takes_the_overrides_and_is_warned_of_them():
    other = merged(JOB, {"cluster": {"system": "h200", PRICE.partition(".")[2]: 2.5}})
    found = planner.sensitivity(JOB, {PRICE: 2.0}, versus=other)
    assert found.versus.differences == {"cluster.system": ["h100", "h200"]}
    assert f"replace the second's own {PRICE}" in found.warnings[0]
    assert f"both have the {PRICE} that you set" in found.warnings[1]


def test_no_effect_is_explained_by_the_links():
    def why(changes, model=MOE, **job):
        return why_no_effect(run(model, **job), run(model, **job, **changes))

    halved = {"cluster__oversubscription": 2}
    assert why(halved).startswith("No traffic crosses the spine: the job's 16 GPUs")
    assert why({"cluster__nic_gbps": 100}, cluster__gpus=8).startswith("No traffic crosses a NIC")
    # A ring leaves a unit of two nodes half as often as it leaves a node, so only at over 2:1 is the spine narrowest.
    two_units = {"cluster__gpus": 32, "cluster__domains_per_unit": 2}
    assert why(halved, **two_units).startswith("The spine is not the narrowest link")
    assert why({"cluster__oversubscription": 16}, **two_units) is None
    # With no SMs taken, and a long pass to hide behind, slower gathers cost next to nothing.
    long_passes = {"training__seq_len": 65536, "training__micro_batch": 4, "stack__tuning__collective_drag": 0}
    hidden = why({"cluster__nic_gbps": 100}, DENSE | {"layers": 32, "vocab": 1024}, **long_passes)
    assert "are hidden" in hidden and "The NIC is still idle for" in hidden
    assert why({"stack__dispatcher": "deepep"}) == "It has no effect with ep = 1."
    assert why({"cluster__usd_per_gpu_hour": 9}) == "A price does not change the step."


def test_two_equal_choices_have_no_winner_and_a_reason(cli):
    Path("job.json").write_text(json.dumps(JOB))
    screen = " ".join(cli("sensitivity", "job.json", "--versus", "cluster.oversubscription=2")[1].split())
    assert "A token costs the same with both" in screen and "Same speed No traffic crosses the spine" in screen
    assert "Reversed by" not in screen and "$2.15 a GPU-hour for the second" in screen


def test_the_dashboard_sets_a_job_against_the_pinned_one(against):
    pages = Pages({"job": JOB})
    pinned = State("job")
    state = State("job", view="sensitivity", baseline=pinned.query).changed(OTHER_GPU)
    assert pages.sensitivity(state).factors == against.factors
    assert f"${against.break_even_usd_per_gpu_hour:.2f}" in PARTS["sensitivity"](pages, state).html
    assert download(pages, state, "report", "0")[0] == "sensitivity.html"
