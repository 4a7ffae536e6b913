"""Pipeline bubbles against the closed forms of their papers, with equal stages and free links."""

from collections import Counter

import pytest
import simpy
from jobs import DENSE, run

from planner.mesh.schedules import schedule_named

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


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "gpipe", "zero-bubble"])
@pytest.mark.parametrize("paired", [False, True])
def test_no_count_of_microbatches_deadlocks(schedule, paired):
    for pp in (2, 3, 5):
        for m in range(1, 4 * pp):
            pair = 9 if paired and schedule in ("1f1b", "interleaved") else None
            assert bubble(schedule, pp, 3 if schedule == "interleaved" else 1, m, 3, 4, 2, pair) > 0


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
