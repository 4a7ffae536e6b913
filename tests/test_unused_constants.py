"""A constant or a habit that a scenario sets in vain is named, and one that is named really changes nothing."""

import random

import pytest
from hybrids import HYBRIDS
from jobs import DENSE, MLA, MOE, run, small
from random_plans import LAYOUTS, LORA, SETTINGS, pick

import planner
from planner.files.tree import flattened
from planner.sim.diagnostics.unused_constants import unused_constants
from planner.workload.legality import legal_job

CHOICES = SETTINGS | LAYOUTS | LORA
CHOICES |= {
    "model": [DENSE, DENSE, MOE, MOE, MLA, MOE | {"expert_bias": True}, *HYBRIDS.values()],
    "cluster.gpus": [1, 8, 16, 16, 16],
    "training.lora_rank": ["auto", "auto", "auto", 16],
    "training.routing": ["natural", "balanced", "untrained"],
    "training.offload": ["none", "none", "optimizer", "activations"],
    "stack.compile": [False, True],
}
ALWAYS_IN_PLAY = {
    *("launch_us", "small_launch_share", "pass_overhead_us", "step_overhead_us", "elementwise_passes"),
    *("gemm_efficiency", "slack", "workspace_gib", "fused_kernels", "hidden_dropout"),
}


def random_scenario(seed):
    generator = random.Random(seed)
    while True:
        settings = pick(CHOICES, generator)
        try:
            return planner.load(small(settings.pop("model")).written, settings)
        except planner.ScenarioError:
            continue


def other_values(scenario):
    """Another legal value for every constant and habit."""
    others = {}
    for key, value in flattened({"stack": scenario.stack.model_dump(include={"tuning", "habits"})}).items():
        if isinstance(value, bool):
            others[key] = not value
        elif isinstance(value, str):
            others[key] = "chunks" if value == "microbatches" else "microbatches"
        else:
            others[key] = value // 2 if isinstance(value, int) else value * 1.5
    return others


def named_as_idle(scenario, changes):
    job = legal_job(planner.load(scenario.written, changes))
    return [key for _, keys in unused_constants(job) for key in keys]


def figures(scenario):
    result = planner.simulate(scenario)
    return result.step.time_s, result.memory.needed_gib, result.memory.peak_gib, result.memory.host_gib


@pytest.mark.parametrize("seed", range(30))
def test_what_is_named_changes_nothing(seed):
    scenario = random_scenario(seed)
    others = other_values(scenario)
    idle = {key: others[key] for key in named_as_idle(scenario, others)}
    idle = {key: idle[key] for key in named_as_idle(scenario, idle)}  # a changed habit may have made others idle
    assert len(idle) > 15
    assert figures(planner.load(scenario.written, idle)) == pytest.approx(figures(scenario), rel=1e-9)


def test_every_constant_and_habit_is_either_always_in_play_or_sometimes_named():
    scenarios = [*map(random_scenario, range(30)), small(DENSE, cluster__gpus=1)]
    others = other_values(scenarios[0])
    named = {key for scenario in scenarios for key in named_as_idle(scenario, other_values(scenario))}
    assert {key.rpartition(".")[2] for key in others.keys() - named} == ALWAYS_IN_PLAY


def test_the_warning_names_the_key_and_the_reason():
    warning = "stack.tuning.paired_turn_us: no effect with microbatches that ep_overlap does not pair."
    job = {"stack__name": "megatron", "layout__ep": 8, "stack__tuning__paired_turn_us": 100}
    assert warning in run(**job).warnings
    assert warning not in run(**job, stack__ep_overlap=True).warnings
    assert warning in planner.simulate(planner.load(small(**job).to_file())).warnings


@pytest.mark.parametrize(
    ("key", "value", "idle", "in_play"),
    [
        ("networks.efa.latency", 9, {}, {"cluster.network": "efa"}),
        ("ring_chunk_kib", 4000, {"cluster.gpus": 8}, {}),
        ("spine_hop_us", 50, {}, {"cluster.domains_per_unit": 1}),
        ("low_precision_clock", 0.8, {}, {"training.precision": "fp8"}),
        ("speed_spread", 0.05, {"cluster.gpus": 1}, {}),
    ],
)
def test_a_constant_of_the_cluster_is_named_just_where_it_changes_nothing(key, value, idle, in_play):
    change = {f"cluster.{key}": value}
    for settings, is_idle in ((idle, True), (in_play, False)):
        scenario = planner.load(small().written, settings)
        assert (named_as_idle(scenario, change) == list(change)) == is_idle
        assert (figures(planner.load(scenario.written, change)) == figures(scenario)) == is_idle


def test_a_profile_and_a_shipped_value_are_not_named(tmp_path):
    profile = tmp_path / "ours.toml"
    profile.write_text('base = "megatron"\n[tuning]\nrouter_launches = 50\n')
    assert run(DENSE, stack__name=str(profile)).warnings == []
    shipped = small(DENSE).stack.tuning.router_launches
    assert run(DENSE, stack__tuning__router_launches=shipped).warnings == []
