"""Pipeline bubbles against the closed forms of their papers, with equal stages and free links."""

import itertools
from collections import Counter
from typing import get_args

import pytest
import simpy
from jobs import DENSE, MOE, run, small

import planner
from planner.mesh.schedules import SCHEDULES, schedule_named
from planner.spec.stack import ScheduleName

SHAPES = [(2, 8), (4, 8), (4, 16), (8, 16), (8, 48)]


def bubble(schedule, pp, vpp, microbatches, f, b, w, both=None):
    """A stage's idle time. A chunk's passes take f, b (inputs) and w (weights); an overlapped pair takes `both`."""
    env, busy = simpy.Environment(), Counter()
    done = {(way, c, m): env.event() for way in (1, -1) for c in range(pp * vpp) for m in range(microbatches)}

    def stage(number):
        for action in schedule_named(schedule, pp, vpp).actions(number, microbatches, paired=both is not None):
            ends = [(way, *step) for way, step in ((1, action.forward), (-1, action.backward)) if step]
            for way, chunk, microbatch in ends:
                assert schedule_named(schedule, pp, vpp).stage_of(chunk, microbatch) == number
                yield done.get(
                    (way, chunk - way, microbatch), done[1, chunk, microbatch] if way < 0 else env.timeout(0)
                )
            seconds = (
                both if len(ends) == 2 else w if action.weights else f if action.forward else b + w * (not action.split)
            )
            busy[number] += seconds
            yield env.timeout(seconds)
            for end in ends:
                done[end].succeed()

    env.run(env.all_of([env.process(stage(number)) for number in range(pp)]))
    assert all(event.triggered for event in done.values())
    return env.now - min(busy.values())


@pytest.mark.parametrize(("pp", "m"), SHAPES)
def test_gpipe_and_1f1b_idle_for_pp_minus_one_microbatches(pp, m):
    assert bubble("gpipe", pp, 1, m, 3, 4, 2) == bubble("1f1b", pp, 1, m, 3, 4, 2) == (pp - 1) * (3 + 4 + 2)


@pytest.mark.parametrize("vpp", [2, 3, 4])
@pytest.mark.parametrize(("pp", "m"), [*SHAPES, (4, 10), (8, 21)])
def test_interleaving_divides_the_bubble_by_vpp(pp, m, vpp):
    assert bubble("interleaved", pp, vpp, m, 3, 4, 2) == (pp - 1) * (3 + 4 + 2)  # of a chunk: a stage's over vpp


@pytest.mark.parametrize(("pp", "m"), SHAPES)
def test_zb_h1(pp, m):
    assert bubble("zero-bubble", pp, 1, m, 3, 4, 2) == (pp - 1) * (3 + 4 - 2)


@pytest.mark.parametrize(("pp", "m"), SHAPES)
@pytest.mark.parametrize(("f", "b", "w"), [(3, 3, 2), (1, 1, 1)])
def test_dualpipe(pp, m, f, b, w):
    """(PP/2 - 1)(F&B + B - 3W) in the DeepSeek-V3 report, where B is a whole backward pass and F is B - W."""
    assert bubble("dualpipe", pp, 1, m, f, b, w, both=f + b + w) == (pp // 2 - 1) * ((f + b + w) + (b + w) - 3 * w)


@pytest.mark.parametrize(("pp", "m"), [*SHAPES, (3, 7), (5, 10)])
@pytest.mark.parametrize(("f", "b", "w"), [(3, 3, 2), (1, 1, 1)])
def test_dualpipe_v(pp, m, f, b, w):
    """DeepSeek's DualPipe README gives DualPipe's bubble, for PP = 2·pp chunks on PP/2 devices."""
    assert bubble("dualpipe-v", pp, 2, m, f, b, w, both=f + b + w) == (pp - 1) * ((f + b + w) + (b + w) - 3 * w)


def most_in_flight(schedule, stage, microbatches):
    """The most passes whose activations a stage holds at once. A pair's forward pass counts before its backward."""
    held = most = 0
    for action in schedule.actions(stage, microbatches, paired=True):
        held += action.forward is not None
        most = max(most, held)
        held -= action.backward is not None
    return most


@pytest.mark.parametrize(("pp", "m"), [(2, 8), (3, 11), (4, 16), (8, 48)])
def test_dualpipe_v_keeps_pp_plus_one_chunks_activations_on_every_stage(pp, m):
    """The same README's "PP + 1"."""
    schedule = schedule_named("dualpipe-v", pp, 2)
    assert [most_in_flight(schedule, stage, m) for stage in range(pp)] == [2 * pp + 1] * pp


def legal_cases(name):
    """A schedule at several sizes, with each count of microbatches that it takes, paired where it can be."""
    for pp in (2, 3, 4, 5):
        schedule = schedule_named(name, pp, SCHEDULES[name].fixed_vpp or 3)
        try:
            schedule.check_stages()
        except planner.ScenarioError:
            continue
        pairings = {False, schedule.pairs_microbatches(stack_overlaps_by_microbatch=True)}
        for microbatches, paired in itertools.product(range(1, 4 * pp), pairings):
            if schedule.shortfall(microbatches) is None:
                yield schedule, microbatches, paired


def test_every_value_of_the_key_is_a_schedule_and_no_other_is():
    assert set(get_args(ScheduleName)) == set(SCHEDULES)
    with pytest.raises(planner.ScenarioError, match="must be 1f1b, interleaved"):
        schedule_named("chimera", 4, 1)


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_count_of_microbatches_deadlocks(name):
    for schedule, microbatches, paired in legal_cases(name):
        assert bubble(name, schedule.pp, schedule.vpp, microbatches, 3, 4, 2, 9 if paired else None) >= 0


@pytest.mark.parametrize("name", SCHEDULES)
def test_what_a_schedule_states_is_what_its_order_does(name):
    for schedule, microbatches, paired in legal_cases(name):
        for stage in range(schedule.pp):
            actions = list(schedule.actions(stage, microbatches, paired))
            ahead = [one.forward.chunk for one in itertools.takewhile(lambda one: not one.backward, actions)]
            held = schedule.held_chunks(stage)
            assert schedule.in_flight(stage, microbatches, paired) == [ahead.count(chunk) for chunk in held]
            assert {one.forward.chunk for one in actions if one.forward} == set(held)

            deferred = [one.backward for one in actions if one.split]
            assert sorted(one.weights for one in actions if one.weights) == sorted(deferred)
            assert bool(deferred) == schedule.splits_backward
            late = list(itertools.takewhile(lambda one: one.weights, reversed(actions)))
            assert len(late) <= schedule.late_weight_passes(stage)


def ideal(**layout):
    """The whole simulator, with a vocabulary so small and links and host so fast that the stages are equal."""
    free = {f"cluster__curves__nvlink__send__{key}": 0 for key in ("latency_us", "ramp_us")}
    return run(
        DENSE | {"layers": 32, "vocab": 1},
        cluster={"gpus": 4, "nvlink_gb_per_s": 1e9, "host_speed": 1e9},
        training={"global_batch": 16, "seq_len": 16384},
        layout={"pp": 4, "sharding": "ddp"} | layout,
        **free,
    )


@pytest.mark.parametrize(
    ("layout", "share"),
    [
        ({"schedule": "gpipe"}, 3 / 16),
        ({"schedule": "1f1b"}, 3 / 16),
        ({"vpp": 2}, 3 / 16 / 2),
        ({"vpp": 4}, 3 / 16 / 4),
        ({"microbatches_per_flush": 4}, 3 / 4),
    ],
)
def test_the_simulated_step_has_the_closed_form_bubble(layout, share):
    breakdown = ideal(**layout).step.breakdown_s
    assert breakdown["bubble"] / breakdown["compute"] == pytest.approx(share, rel=0.01)


def test_the_schedules_trade_bubble_for_memory():
    gpipe, plain, zero, dual = (ideal(schedule=name) for name in ("gpipe", "1f1b", "zero-bubble", "dualpipe"))
    assert dual.step.breakdown_s["bubble"] < zero.step.breakdown_s["bubble"] < plain.step.breakdown_s["bubble"]
    held = [result.memory.breakdown_gib for result in (gpipe, plain, dual)]
    assert held[0]["activations"] / held[1]["activations"] == pytest.approx(16 / 4, rel=0.05)
    assert held[2]["weights"] / held[1]["weights"] == pytest.approx(2, rel=0.01)


def test_dualpipe_v_has_one_copy_of_the_weights_and_half_a_microbatch_more_activations():
    plain, dual, v = (ideal(schedule=name) for name in ("1f1b", "dualpipe", "dualpipe-v"))
    assert v.scenario.layout.vpp == 2
    assert v.step.breakdown_s["bubble"] < plain.step.breakdown_s["bubble"] / 2
    for part in ("weights", "gradients", "optimizer"):
        assert v.memory.breakdown_gib[part] == pytest.approx(plain.memory.breakdown_gib[part], rel=0.01)
    ratio = v.memory.breakdown_gib["activations"] / plain.memory.breakdown_gib["activations"]
    assert ratio == pytest.approx((2 * 4 + 1) / 2 / 4, rel=0.03)  # 2·pp + 1 half stages, against pp whole ones
    assert "pp twin gradients" in dual.step.communication
    assert "pp twin gradients" not in v.step.communication


def test_dualpipe_v_turns_round_without_a_send_and_needs_no_second_table_for_mtp():
    def layers_on_stage(layers):
        return run(MOE, layout={"pp": 2, "schedule": "dualpipe-v", "stage_layers": layers}, training__mtp_layers=1)

    outer, inner = layers_on_stage([4, 0, 0, 4]), layers_on_stage([0, 4, 4, 0])
    assert (outer.memory.stage, inner.memory.stage) == (0, 1)
    for result in (outer, inner):  # of its four passes, each stage has two that end a chain or stay on the stage
        assert result.step.communication["pp send"].calls == 2 * result.mesh.microbatches
        assert "pp twin gradients" not in result.step.communication


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"pp": 1}, "needs layout.pp above 1"),
        ({"pp": 2, "vpp": 4}, "it has 2 chunks a rank, but vpp = 4.*layout.vpp = .auto"),
        ({"pp": 8}, "pp·vpp = 16 chunks.*Try 5"),
        ({"pp": 4, "microbatches_per_flush": 4}, "at least 2·pp = 8 microbatches a flush, and has 4"),
        ({"pp": 2, "stage_layers": [4, 4]}, "must be pp·vpp = 4 numbers"),
    ],
)
def test_dualpipe_v_says_what_it_needs(layout, message):
    with pytest.raises(planner.ScenarioError, match=message):
        small(DENSE, layout=layout | {"schedule": "DualPipeV"})


def test_a_search_and_a_run_say_that_dualpipe_v_has_two_chunks(cli):
    status, _, errors = cli("search", "one-node", "--set", "search.schedule=dualpipe-v", "--set", "search.vpp=1")
    assert status == 2 and "dualpipe-v has vpp = 2" in errors
    settings = ("cluster.gpus=16", "layout.pp=2", "layout.vpp=1", "layout.schedule=dualpipe-v")
    status, _, errors = cli("run", "one-node", "--json", *(word for one in settings for word in ("--set", one)))
    assert status == 0 and "layout.vpp = 1 is not used" in errors


def test_the_slowest_stage_sets_the_pace():
    even, uneven = ideal(), ideal(stage_layers=[8, 14, 8, 2])
    assert uneven.step.breakdown_s["compute"] / even.step.breakdown_s["compute"] == pytest.approx(14 / 8, rel=0.01)
    assert uneven.memory.stage == 1
    assert ideal(stage_layers=[0, 16, 16, 0]).step.time_s > uneven.step.time_s


def test_pytorchs_pipelining_keeps_a_receive_buffer_for_every_microbatch():
    def needed(stack, batch):
        result = run(
            DENSE, layout={"pp": 4, "stage_layers": [0, 8, 0, 0]}, stack__name=stack, training__global_batch=batch
        )
        return result.memory.needed_gib * 2**30

    assert needed("torchtitan", 128) - needed("torchtitan", 64) == pytest.approx(16 * 2 * 4096 * DENSE["hidden"] * 2)
    assert needed("megatron", 128) == pytest.approx(needed("megatron", 64))
