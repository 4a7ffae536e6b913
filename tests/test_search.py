"""`search`, `size` and the advice, against simulating everything."""

import json
import math

import pytest
from jobs import DENSE, MLA, MOE, changed, keys, small
from search_trees import every_result

import planner
from planner.spec.loading.scenario import read_scenario
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.frameworks import limits
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.studies.search.search import best_layout
from planner.studies.step import advice_candidates
from planner.studies.step.advice import _repaired
from planner.workload.legality import legal_job

FLAGS = ("--model", "qwen3-0.6b", "--system", "h100", "--seq-len", "2k", "--global-batch", 16)
FSDP, PIPED = {"pp": 1, "sharding": "fsdp"}, {"pp": [2, 4], "sharding": "zero1", "dense_shard": {"min": 4}}
TWO = {"recompute": ["none", "full"], "cp": 1}
SPACES = {
    "dense, FSDP": (DENSE, FSDP | TWO | {"cp": [1, 2], "tp": [1, 2]}, {"cluster__memory_gib": 10}),
    "dense, pipelined": (DENSE, PIPED | TWO | {"tp": [1, 2], "micro_batch": [1, 2]}, {"cluster__memory_gib": 9}),
    "MoE, FSDP": (MOE, FSDP | TWO | {"tp": 1, "dense_shard": [8, 16]}, {"cluster__memory_gib": 14}),
    "MoE, pipelined": (MOE, PIPED | TWO | {"tp": 1, "ep": [1, 4]}, {"stack__name": "megatron"}),
    "MLA, Muon": (
        MLA,
        {"pp": [1, 2], "tp": 1, "cp": 1, "ep": [4, 8], "dense_shard": 8, "recompute": "none", "vpp": 1},
        {"optimizer__name": "muon", "stack__dispatcher": "deepep", "stack__ep_overlap": True},
    ),
}


def job(model=DENSE, gpus=16, batch=64):
    cluster, training = {"system": "h100", "gpus": gpus}, {"seq_len": 4096, "global_batch": batch}
    return {"model": model, "cluster": cluster, "training": training}


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.thorough
def test_the_gap_holds_against_simulating_everything(space):
    model, pins, changes = SPACES[space]
    overrides = keys(search=pins, **changes)
    results = every_result(job(model), overrides)
    by_default, exact, hurried = (
        best_layout(read_scenario(job(model), overrides | more))
        for more in ({}, {"search.gap": 0}, {"search.budget": 1})
    )
    best_s = min(result.step.time_s for result in results if result.memory.needed_gib <= exact.limit_gib)
    assert by_default.proven and by_default.simulated < len(results) / 3
    assert best_s <= by_default.best[0].step.time_s <= 1.01 * best_s
    assert (exact.gap, exact.unexplored, exact.best[0].step.time_s) == (0, 0, best_s)
    for found in (by_default, hurried):
        assert (1 - found.gap) * found.best[0].step.time_s <= best_s


DEEPSEEK = {
    "model": "deepseek-v3",
    "cluster": {"system": "h100", "gpus": 1024},
    "training": {"seq_len": 4096, "global_batch": 8192, "precision": "fp8-block"},
    "stack": {"name": "megatron"},
}


@pytest.mark.thorough
def test_a_large_job_beats_a_first_guess_and_even_the_least_budget_gives_a_sane_layout():
    guess = planner.load(DEEPSEEK, keys(layout__ep=8, training__micro_batch=4, training__recompute="full"))
    guess_s = planner.simulate(guess).step.time_s
    found = best_layout(read_scenario(DEEPSEEK))
    assert found.proven and found.best[0].step.time_s <= guess_s
    hurried = best_layout(read_scenario(DEEPSEEK, {"search.budget": 1}))
    assert not hurried.proven and hurried.simulated <= 2 and hurried.best[0].step.time_s < 1.5 * guess_s


@pytest.mark.thorough
def test_the_layout_of_a_measured_run_of_the_same_job_competes():
    """Its uneven stages are outside the space."""
    run = next(run for run in read_runs() if run.id == "bridge-26.08-01")
    published = legal_job(run.scenario).scenario
    without_layout = {table: keys for table, keys in run.scenario.written.items() if table != "layout"}
    found = best_layout(read_scenario(without_layout, {"search.budget": 8}))
    assert published.layout in [result.scenario.layout for result in found.results]
    assert found.best[0].step.time_s <= planner.simulate(published).step.time_s


NARROW = {"search": {"tp": 1, "cp": 1, "pp": [1, 2], "ep": [4, 8], "vpp": {"max": 2}, "micro_batch": [1, 2]}}


def test_each_target_gets_a_layout_that_it_exports_unchanged_and_a_search_for_it_finds_the_same():
    source = job("qwen3-30b-a3b", gpus=32) | NARROW
    found = planner.search(source, top=2)
    assert list(found.launchable) == ["torchtitan", "megatron", "pytorch"]
    for to, result in found.launchable.items():
        launch = plan_launch(result.scenario, to)
        assert not launch.unsupported and launch.nearest.step.time_s == result.step.time_s
        only = planner.search(source, top=2, to=to)
        assert only.proven and all(to in targets for targets in only.runs_on)
        assert only.best[0].step.time_s == pytest.approx(result.step.time_s, rel=0.03)
        assert only.launchable[to] is only.best[0]


def test_a_row_that_no_target_runs_is_marked_and_a_target_without_a_layout_says_why():
    found = planner.search(job(MOE), keys(search={"schedule": "dualpipe", "pp": 2, "tp": 1, "cp": 1, "ep": 4}), top=2)
    assert found.runs_on == [[], []]
    assert found.launchable == dict.fromkeys(found.targets) and len(found.targets) == 3
    assert "no model of this shape" in found.targets["torchtitan"].why_none
    assert all("dualpipe" in found.targets[to].why_none for to in ("megatron", "pytorch"))
    with pytest.raises(planner.ScenarioError, match="must be torchtitan, megatron or pytorch"):
        planner.search(job(), to="jax")


def test_an_unmeasured_leader_is_set_beside_a_layout_that_is_measured():
    pins = {"pp": 4, "vpp": 1, "tp": 1, "cp": 1, "sharding": "zero1", "schedule": ["1f1b", "zero-bubble"]}
    found = planner.search(job(batch=256), keys(search=pins), top=1)
    assert found.best[0].evidence.unmeasured == ["the zero-bubble schedule"]
    assert found.recommended.scenario.layout.schedule == "1f1b" and not found.recommended.evidence.unmeasured
    assert [trial.result for trial in found.trials[:2]] == [found.recommended, found.best[0]]


def test_on_megatron_an_fp8_search_gathers_in_fp8_unless_told_otherwise_and_so_its_winner_can_be_exported():
    source = job(gpus=8) | {"search": FSDP | TWO, "stack": {"name": "megatron"}}
    found = planner.search(source, {"training.precision": "fp8"}, top=1)
    assert found.changes == ('stack.gather_dtype = "fp8"',) and found.runs_on == [["megatron"]]
    assert found.launchable["megatron"] is found.best[0]
    told = planner.search(source, {"training.precision": "fp8", "stack.gather_dtype": "bf16"}, top=1)
    assert not told.changes and told.best[0].scenario.stack.gather_dtype == "bf16"


def test_one_trial_can_be_exported_even_if_none_of_the_best_can():
    pins = {"schedule": ["dualpipe", "1f1b"], "pp": 4, "tp": 1, "cp": 1, "ep": 4, "sharding": "zero1"}
    found = planner.search(job(MOE | {"layers": 4}, batch=32), keys(search=pins), top=2)
    assert found.runs_on == [[], []] and found.export_to == "megatron"
    assert found.trials[-1].result is found.launchable["megatron"]


def test_size_spends_a_small_budget_on_a_good_layout_and_not_on_the_first_that_fits():
    overrides = keys(search={"pp": 1, "cp": 1})
    whole, hurried = (planner.size(job(), overrides | more).result for more in ({}, {"search.budget": 1}))
    assert hurried.step.time_s < 1.1 * whole.step.time_s


def test_an_interrupted_search_gives_the_best_so_far_with_a_gap_that_holds():
    def interrupt(status):
        if "best so far" in status:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        planner.search(job(MOE) | NARROW, progress=interrupt)
    so_far, whole = stop.value.found, best_layout(read_scenario(job(MOE) | NARROW))
    assert so_far.interrupted and so_far.simulated == 1
    assert (1 - so_far.gap) * so_far.best[0].step.time_s <= whole.best[0].step.time_s


@pytest.mark.parametrize("statuses", [1, 3])
def test_an_interrupted_sizing_gives_a_count_that_works_and_admits_the_right_one(statuses):
    source, overrides = job("qwen3-32b", batch=120), keys(search=PINS, training__tokens="2B")
    seen = []

    def interrupt(status):
        if seen or "best so far" in status:
            seen.append(status)
        if len(seen) == statuses:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        planner.size(source, overrides, progress=interrupt)
    so_far, whole = stop.value.found, planner.size(source, overrides)
    assert so_far.interrupted and not so_far.proven and not whole.interrupted
    assert so_far.result.memory.needed_gib <= 0.9 * so_far.result.memory.capacity_gib
    assert whole.gpus in (so_far.gpus, *so_far.unsettled)


def interrupted_size(source, overrides, **targets):
    def interrupt(status):
        if "best so far" in status:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        planner.size(source, overrides, progress=interrupt, **targets)
    return stop.value.found


def test_an_interrupted_sizings_gap_covers_the_offloads_that_it_had_not_reached():
    source = {"model": "qwen3-8b", "cluster": {"system": "gb200"}, "training": {"seq_len": 131072, "global_batch": 16}}
    overrides = keys(search={"offload": ["optimizer", "activations"], "pp": 1, "tp": 1, "cp": 1})
    so_far, whole = interrupted_size(source, overrides), planner.size(source, overrides)
    assert so_far.gpus == whole.gpus
    assert (1 - so_far.gap) * so_far.result.step.time_s <= whole.result.step.time_s < so_far.result.step.time_s
    assert not any("were searched" in note for note in so_far.notes)


def test_a_sizing_that_is_interrupted_before_any_count_meets_the_target_gives_one_that_fits():
    source, overrides = job("qwen3-32b", batch=120), keys(search=PINS, training__tokens="2B")
    so_far = interrupted_size(source, overrides, days=0.2)
    assert so_far.gpus is None and so_far.smallest_fit.fits
    assert planner.size(source, overrides, days=0.2).gpus in so_far.unsettled


def test_every_layout_returned_runs_to_the_same_numbers_and_changes_only_the_layout():
    found = planner.search(job(MOE), keys(search__tp=1, search__pp={"max": 2}, layout__ep=4), budget=15)
    times = [result.step.time_s for result in found.best]
    assert len(times) == 5 and times == sorted(times)
    for result in json.loads(json.dumps(found.to_dict()))["best"]:
        scenario = planner.load(result["scenario"])
        assert planner.simulate(scenario).to_dict() == result
        assert (scenario.cluster.gpus, scenario.training.global_batch, scenario.training.precision) == (16, 64, "bf16")
        assert scenario.layout.ep == 4 and scenario.layout.pp <= 2
        assert result["memory"]["needed_gib"] <= 0.9 * result["memory"]["capacity_gib"]
    for faster, leaner in zip(found.tradeoff, found.tradeoff[1:], strict=False):
        assert leaner.step.time_s >= faster.step.time_s and leaner.memory.needed_gib < faster.memory.needed_gib


def test_searching_for_the_targets_in_worker_processes_gives_the_same_answer():
    here, there = (planner.search(job(), keys(search=FSDP), budget=6, parallel=on) for on in (False, True))
    assert here.to_dict() == there.to_dict()


def test_flags_alone_will_do_and_the_saved_winner_runs(cli):
    status, out, _ = cli("search", *FLAGS, "--gpus", 8, "--budget", 6, "--set", "search.tp=1", "-o", "w.toml", "--json")
    assert status == 0
    winner = json.loads(out)["best"][0]
    del winner["scenario"]["search"]["budget"]  # it was for that search alone
    assert json.loads(cli("run", "w.toml", "--json")[1]) == winner
    assert "fits" in cli("run", *FLAGS, "--gpus", 8)[1]
    status, _, error = cli("search", *FLAGS)
    assert status == 2 and "--gpus" in error


def test_when_nothing_fits_the_closest_is_named_with_a_fix_that_works():
    overrides = keys(search={"pp": 1, "tp": 1, "cp": 1, "sharding": "fsdp"})
    found = planner.search(job("llama-3.1-70b", 8), overrides, budget=8)
    assert not found.best and not found.closest.fits
    least = min(result.memory.needed_gib for result in every_result(job("llama-3.1-70b", 8), overrides))
    assert found.closest.memory.needed_gib == pytest.approx(least)
    assert "it fits on 32," in " ".join(found.fixes)
    assert planner.search(job("llama-3.1-70b", 32), overrides, budget=4).best


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"search.gap": 3}, "not a percentage. Try 0.03"),
        ({"search.gap": "0.5%"}, "Try 0.005"),
        ({"search.tpp": 2}, "search.tp"),
        ({"search.pp": {"min": 4, "max": 2}}, "min is above max"),
        ({"search.schedule": "dualpipe", "stack.name": "megatron"}, "does not run it"),
        ({"cluster.gpus": 13}, "No layout"),
        ({"search.tp": 3}, "freeing search.tp"),
        ({"search.pp": 1, "search.schedule": "zero-bubble"}, "freeing"),
        ({"search.tp": 16, "stack.name": "torchtitan"}, "must divide the 8 KV heads"),
        ({"layout.stage_layers": [4, 4]}, "Set it on the winner"),
        (
            {"model": "kimi-k2.5", "cluster.gpus": 46080, "training.global_batch": 46080, "search.etp.max": 64},
            "layouts, and the limit is 500,000,000",
        ),
    ],
)
def test_a_search_that_cannot_be_done_is_refused(overrides, message):
    with pytest.raises(planner.ScenarioError, match=message):
        planner.search(job(), overrides)


PINS = {"tp": 1, "cp": 1, "pp": 1, "sharding": "fsdp", "micro_batch": 1, "recompute": "full"}


def test_a_search_offers_only_layouts_that_export_can_launch_and_names_choices_that_it_dropped():
    overrides = keys(stack__name="torchtitan", optimizer__name="muon", search__ep=[7, 8, 16])
    found = planner.search(job("moonlight-16b-a3b", batch=16), overrides, budget=8)
    gaps = {
        gap.key
        for result in found.results
        for gap in limits.unsupported_parts(legal_job(result.scenario), "torchtitan")
    }
    assert found.best and gaps == {"stack.attention"}
    assert "search.ep = 7" in found.notes[0] and "stack.attention" in found.notes[1]


def test_size_refuses_a_gpu_count_and_a_pin_that_no_count_allows():
    for overrides, message in (({"cluster.gpus": 64}, "chooses it"), ({"search.tp": 3}, "Free search.tp")):
        with pytest.raises(planner.ScenarioError, match=message):
            planner.size(job(), overrides)


@pytest.mark.parametrize("target", [{}, {"days": 0.4}, {"optimizer_time_s": 0.012}])
def test_size_finds_what_trying_every_count_finds(target):
    source, overrides = job("qwen3-32b", batch=120), keys(search=PINS, training__tokens="2B")
    sizing, works = planner.size(source, overrides, **target), {}
    for gpus in (8, 24, 40, 120):  # 120 sequences spread over no other whole number of nodes
        works[gpus] = [
            result.run.gpu_hours
            for result in every_result(source, overrides | {"cluster.gpus": gpus})
            if result.memory.needed_gib <= 0.9 * result.memory.capacity_gib
            and result.run.days <= target.get("days", math.inf)
            and result.optimizer.time_s <= target.get("optimizer_time_s", math.inf)
        ]
    assert sizing.gpus == min(gpus for gpus in works if works[gpus]) >= 24 + bool(target)
    assert sizing.smallest_fit.scenario.cluster.gpus == 24
    assert sizing.cheapest.run.gpu_hours == pytest.approx(min(h for hours in works.values() for h in hours), rel=0.01)


def test_size_says_when_no_count_will_do(cli):
    status, out, _ = cli("size", *FLAGS, "--set", "search.pp=1", "--tokens", "1T", "--days", 0.01)
    assert status == 0 and "No GPU count" in out
    status, _, error = cli("size", *FLAGS, "--days", 1)
    assert status == 2 and "training.tokens" in error


def test_advice_is_three_changes_whose_gains_are_simulated():
    scenario = small(MOE, layout__ep=8, training__recompute="full", stack__name="torchtitan")
    advice, before = planner.advise(scenario), planner.simulate(scenario).step.time_s
    gains = [before / changed(scenario, one.changes).step.time_s - 1 for one in advice]
    assert len(gains) == 3 and gains == sorted(gains, reverse=True) and gains[-1] > 0
    assert [one.gain for one in advice] == pytest.approx(gains)


def test_advice_for_a_job_that_does_not_fit_makes_it_fit():
    scenario = small("llama-3.1-8b", training__micro_batch=4, training__seq_len=8192)
    advice = planner.advise(scenario)
    assert advice and not planner.simulate(scenario).fits
    assert all(changed(scenario, one.changes).fits for one in advice)


def test_advice_adds_gpus_beyond_the_batch_and_leaves_out_needless_changes():
    scenario = small("llama-3.1-70b", cluster__gpus=8, training={"seq_len": 8192, "global_batch": 8})
    (one,) = (way for way in planner.advise(scenario) if "training.offload" not in way.changes)
    assert changed(scenario, one.changes).fits and one.changes["cluster.gpus"] > 8
    if "optimizer.state_dtype" in one.changes:
        memory = changed(scenario, one.changes | {"optimizer.state_dtype": "fp32"}).memory
        assert memory.needed_gib > 0.95 * memory.capacity_gib


SUPPORTED = {"stack.supports.schedule": ["1f1b", "interleaved", "zero-bubble", "dualpipe-v"]}


def test_a_search_offers_a_schedule_that_fixes_two_chunks_a_stage():
    overrides = keys(search={"pp": 4, "tp": 1, "cp": 1, "vpp": {"max": 2}, "recompute": "none"}) | SUPPORTED
    layouts = [result.scenario.layout for result in planner.search(job(), overrides, budget=12).results]
    assert {layout.vpp for layout in layouts if layout.schedule == "dualpipe-v"} == {2}


@pytest.mark.parametrize(
    ("layout", "schedule", "expected"),
    [
        ({"stage_layers": [4, 4]}, "dualpipe-v", {"layout.stage_layers": "auto"}),
        ({"vpp": 4}, "dualpipe-v", {"layout.vpp": "auto"}),
        (
            {"schedule": "dualpipe-v", "vpp": 2, "stage_layers": [2, 2, 2, 2]},
            "zero-bubble",
            {"layout.stage_layers": "auto", "layout.vpp": "auto"},
        ),
    ],
)
def test_advice_to_change_the_schedule_resets_the_chunks_that_no_longer_suit_it(layout, schedule, expected):
    scenario = planner.load(job() | {"layout": {"pp": 2, "sharding": "zero1"} | layout}, SUPPORTED)
    result = planner.simulate(scenario)
    change = {"layout.schedule": schedule}
    assert change in advice_candidates.for_speed(result, result.memory.capacity_gib)
    changes, repaired = _repaired(result.scenario, change)
    assert changes == change | expected
    assert repaired.layout.schedule == schedule


def test_no_target_has_a_slower_layout_than_one_of_the_best_that_it_runs():
    """On torchtitan's stack, the search for plain PyTorch is a separate one, which stops at its own gap."""
    job = {
        "model": "llama-3.1-8b",
        "cluster": {"system": "h100", "gpus": 16},
        "training": {"seq_len": 8192, "global_batch": 64, "precision": "fp8"},
        "stack": {"name": "torchtitan"},
        "search": {"pp": 1, "tp": 1, "cp": 1, "gap": 0.3},
    }
    found = planner.search(job)
    assert "pytorch" in found.runs_on[0]
    assert found.launchable["pytorch"].step.time_s <= found.best[0].step.time_s


def test_size_says_what_it_changed_beside_the_layout():
    job = {
        "model": "qwen3-8b",
        "cluster": {"system": "h100"},
        "training": {"seq_len": 4096, "global_batch": 16, "precision": "fp8"},
        "stack": {"name": "megatron"},
        "search": {"pp": 1, "tp": 1, "cp": 1},
    }
    assert 'Changed for megatron: stack.gather_dtype = "fp8".' in planner.size(job).notes
