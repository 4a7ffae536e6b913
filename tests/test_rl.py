import json
from pathlib import Path

import pytest
from jobs import keys, small

import planner
from planner.spec.loading.scenario import read_scenario
from planner.studies.programme.rl import loop_sim, split
from planner.studies.programme.rl.constants import shipped_rl_constants
from planner.studies.programme.rl.episodes import context_lengths, draw_episodes
from planner.studies.programme.rl.plan import plan_rl
from planner.studies.programme.rl.split import Splitter
from planner.studies.programme.rl.trainer import trainer_step
from planner.studies.programme.rl.weight_sync import weight_sync
from planner.workload.legality import legal_job

ONE_TURN = keys(rl__turns=1, rl__output_tokens=1000, rl__turn_median_s=0)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(split, "POPULATION_TURNS", 2**13)
    monkeypatch.setattr(loop_sim, "MIN_MEASURED_EPISODES", 256)


def scenario(**changes):
    loop = {"tasks": 1000, "turns": 4, "output_tokens": 200, "turn_median_s": 0.2, "swap_s": 0.01, "sync_gb_per_s": 50}
    return read_scenario(
        small().written, keys(**{"rl": loop, "cluster__gpus": 8, "training__global_batch": 60} | changes)
    )


def at(trainer_gpus, **changes):
    loaded = scenario(**changes)
    return Splitter(loaded, loaded.rl, shipped_rl_constants()).split(loaded.rl, trainer_gpus)


def trainer(**changes):
    loaded = scenario(cluster__gpus=4, **changes)
    return trainer_step(legal_job(loaded), loaded.rl, draw_episodes(loaded.rl, 4096, 1024))


@pytest.mark.parametrize(("batch", "instance"), [(2, {"gpus": 1}), (96, {"gpus": 1}), (16, {"gpus": 2, "ep": 2})])
def test_an_episode_takes_what_inference_gives_a_user_at_the_same_load(batch, instance):
    episode = ONE_TURN | {"rl.output_tokens": 3500, "inference": instance}
    found = at(6, **episode, rl__environments=batch * 2 // instance["gpus"], training__global_batch=6)
    request = instance | {"input_len": 596, "output_len": 3500, "batch": batch}
    served = planner.inference(small().written, {"inference": request})
    if batch < 96:  # where the trainer keeps up, so that no environment is blocked
        assert found.decode_batch == pytest.approx(batch, rel=0.02)
    assert found.episode_s == pytest.approx(3500 / served.served_tokens_per_s_per_user, rel=0.06)


def test_a_full_fleet_has_the_throughput_of_inference_at_its_batch():
    found = at(6, inference__batch=32, rl__environments=600)
    loaded = scenario(inference__batch=32)
    rollouts = Splitter(loaded, loaded.rl, shipped_rl_constants()).rollouts
    turn_tokens = rollouts.settings["input_len"] + rollouts.settings["output_len"]
    expected_s = 60 * 4 * turn_tokens / rollouts.total_tokens_per_s_per_gpu / 2
    assert (found.generation_s, found.step_s) == pytest.approx((expected_s, expected_s), rel=0.03)


@pytest.mark.parametrize("turns", [1, 4])
@pytest.mark.parametrize("output", [100, 900])
def test_the_mean_output_is_as_asked_after_episodes_are_cut(turns, output):
    loaded = scenario(rl__turns=turns, rl__output_tokens=output, rl__output_sigma=1.5, rl__prompt_tokens=300)
    episodes = draw_episodes(loaded.rl, 4096, 4000)
    assert episodes.mean_output == pytest.approx(turns * output, rel=1e-3)
    assert episodes.lengths.max() == pytest.approx(4096)
    assert episodes.lengths.mean() == pytest.approx(episodes.mean_computed + episodes.mean_output, rel=0.05)
    merged = episodes.in_rounds(2)
    assert (merged.decode_context, merged.mean_wait_s) == pytest.approx((episodes.decode_context, episodes.mean_wait_s))


def test_short_episodes_are_packed_and_cost_the_trainer_their_share():
    full = trainer(**ONE_TURN)
    quarter = trainer(**ONE_TURN, rl__output_sigma=0.01, rl__prompt_tokens=24)
    packed = planner.simulate(small(cluster__gpus=4, training__global_batch=60, training__document_len=1024)).step
    assert full.updates_s == planner.simulate(small(cluster__gpus=4, training__global_batch=60)).step.time_s
    fixed_s = packed.breakdown_s["dp"] + packed.breakdown_s["optimizer"]
    assert quarter.updates_s == pytest.approx((packed.time_s - fixed_s) / 4 + fixed_s, rel=0.05)


def test_minibatches_are_whole_optimizer_steps():
    third = planner.simulate(small(cluster__gpus=4, training__global_batch=20)).step
    assert trainer(rl__minibatches=3).updates_s == pytest.approx(3 * third.time_s)


def test_every_rank_of_the_trainer_has_an_episode_in_each_minibatch():
    loaded = scenario(rl__minibatches=20)
    assert Splitter(loaded, loaded.rl, shipped_rl_constants()).legal_trainer_gpus(loaded.rl) == [1, 2, 3]


def test_a_nearly_empty_minibatch_still_reduces_its_gradients():
    short = ONE_TURN | {"rl.output_tokens": 10, "rl.prompt_tokens": 10, "rl.output_sigma": 0.01}
    found = trainer(**short, rl__minibatches=15)
    fixed_s = found.result.step.breakdown_s["dp"] + found.result.step.breakdown_s["optimizer"]
    assert found.updates_s == pytest.approx(15 * fixed_s, rel=0.1)


def test_by_default_a_delta_pauses_the_fleet_no_longer_than_whole_weights():
    loop, constants = scenario(rl__swap_s="auto").rl, shipped_rl_constants()
    whole = loop.model_copy(update={"weight_sync": "whole"})
    small_model, kimi = (weight_sync(loop, size, constants).swap_s for size in (16e9, 1030e9))
    assert small_model <= weight_sync(whole, 16e9, constants).send_s < 2
    assert 10 < kimi < 17  # as Moonshot's checkpoint-engine takes


def test_the_slow_end_of_a_tuned_loop_is_that_of_the_published_software():
    tuned, stock = (scenario(**ONE_TURN, rl__mode="sync", rl__software=name) for name in ("tuned", "stock"))
    splitter = Splitter(tuned, tuned.rl, shipped_rl_constants())
    (tuned_low_s, tuned_high_s), (stock_low_s, stock_high_s) = (
        splitter.step_interval_s(each.rl, splitter.split(each.rl, 4)) for each in (tuned, stock)
    )
    assert tuned_low_s < stock_low_s
    assert tuned_high_s == pytest.approx(stock_high_s, rel=0.1)


def test_a_turn_that_is_not_the_one_asked_for_is_warned_of():
    def warnings(**changes):
        loaded = scenario(**ONE_TURN, cluster__gpus=2, training__global_batch=2, rl__mode="sync", **changes)
        return str(plan_rl(loaded, loaded.rl).warnings)

    assert "a prompt of 3,096 tokens. Set rl.output_sigma, or training.seq_len = 1100" in warnings(
        rl__prompt_tokens=100
    )
    assert "prompt_tokens" not in warnings(rl__prompt_tokens=100, training__seq_len=1100)
    assert "inference.output_len: the rollouts serve this" in warnings(inference__output_len=50)
    assert "output_len" not in warnings(inference__output_len="auto")


def test_a_synchronous_step_is_its_stages_one_after_another():
    found = at(4, rl__mode="sync", rl__logprob_passes=1, rl__weight_sync="whole", rl__whole_sync_s=7)
    assert found.step_s == pytest.approx(found.generation_s + found.trainer_s + 7)
    assert found.staleness_p99 == 0
    assert at(4, rl__max_staleness=0).step_s == at(4, rl__mode="sync").step_s


def test_colocated_gpus_take_turns_and_move_the_trainers_state_to_the_host_and_back():
    loaded = scenario(rl__colocated=True, rl__mode="sync", training__global_batch=64, cluster__host_link_gb_per_s=10)
    found = plan_rl(loaded, loaded.rl)
    chosen = found.chosen
    assert (chosen.trainer_gpus, chosen.rollout_gpus) == (8, 8)
    assert chosen.swap_s == pytest.approx(2 * 12 * found.trainer.model.total_params / 8 / 10e9, rel=0.01)
    assert chosen.step_s == pytest.approx(chosen.generation_s + chosen.trainer_s + chosen.sync_s + chosen.swap_s)


def test_stock_software_is_slower_on_both_sides():
    common = ONE_TURN | {"rl.mode": "sync", "rl.weight_sync": "whole"}
    tuned, stock = at(4, **common), at(4, **common, rl__software="stock")
    slowdown = shipped_rl_constants().stock_slowdown
    assert (stock.trainer_s / tuned.trainer_s, stock.generation_s / tuned.generation_s) == pytest.approx([slowdown] * 2)
    assert stock.sync_s > tuned.sync_s


@pytest.mark.thorough
def test_plan_sets_the_modes_side_by_side_each_as_it_would_be_planned_alone(cli):
    loaded = scenario(**ONE_TURN, rl__output_sigma=1, training__global_batch=8)
    Path("rl.json").write_text(json.dumps({name: table for name, table in loaded.written.items() if table}))
    modes = json.loads(cli("plan", "rl.json", "--rl-modes", "--json")[1])["phases"][0]["rl"]["modes"]
    assert [(each["mode"], each["colocated"]) for each in modes] == [
        (mode, colocated) for mode in ("async", "sync") for colocated in (False, True)
    ]
    alone = planner.plan("rl.json", {"rl.mode": "sync"}).phases[0].rl.chosen
    assert (modes[2]["trainer_gpus"], modes[2]["step_s"]) == (alone.trainer_gpus, alone.step_s)
    assert "sync, colocated" in cli("plan", "rl.json", "--rl-modes", "--set", "rl.mode=sync")[1]
    assert "no modes of RL" in str(planner.plan("one-node", {"training.tokens": "1B"}, rl_modes=True).warnings)


@pytest.mark.parametrize(
    ("changes", "unused"),
    [
        ({"rl__mode": "sync", "rl__max_staleness": 2}, "rl.max_staleness"),
        ({"rl__mode": "sync", "rl__colocated": True}, "rl.rollout_gpus"),
        ({"rl__mode": "sync", "rl__weight_sync": "whole"}, "rl.sync_gb_per_s, rl.swap_s"),
        ({"rl__max_staleness": 0, "rl__whole_sync_s": 1}, "rl.whole_sync_s"),
        ({"rl__mode": "sync", "rl__output_sigma": 1, "rl__prompt_tokens": 3296}, "rl.output_sigma"),
    ],
)
def test_a_key_that_the_mode_does_not_read_says_so(changes, unused):
    loaded = scenario(cluster__gpus=2, rl__rollout_gpus=1, training__global_batch=2, **changes)
    assert any(warning.startswith(f"{unused}: no effect") for warning in plan_rl(loaded, loaded.rl).warnings)


def test_the_default_episode_is_that_of_the_published_coding_agent_traces():
    loaded = planner.load("composer-2.5", {"rl.tasks": 1, "training.seq_len": 80_000})
    read = context_lengths(loaded.rl, 80_000)
    assert (len(read), read[0], read[-1]) == (33, 12_000, 80_000 - 350)
    assert sum(read) / (33 * 350) == pytest.approx(131, abs=1)


def test_the_teacher_and_a_log_probability_pass_each_cost_a_forward_pass():
    one_turn = keys(rl__turns=1, rl__output_tokens=1, stack__cuda_graphs="full")
    whole = trainer(**one_turn, rl__feedback_share=1.0, rl__logprob_passes=2)
    step = whole.result.step
    assert 0.27 < whole.teacher_s / (step.time_s - step.breakdown_s["optimizer"]) < 0.42  # a backward pass is about two
    assert whole.logprob_s == pytest.approx(2 * whole.teacher_s, rel=0.01)
    assert trainer(**one_turn, rl__feedback_share=0.25).teacher_s == whole.teacher_s / 4


@pytest.mark.parametrize("mode", ["async", pytest.param("sync", marks=pytest.mark.thorough)])
def test_the_split_is_the_fastest_of_all_that_are_legal(mode):
    many = scenario(**ONE_TURN, cluster__gpus=24, inference__batch=16, rl__mode=mode, training__global_batch=120)
    found, splitter = plan_rl(many, many.rl), Splitter(many, many.rl, shipped_rl_constants())
    legal = splitter.legal_trainer_gpus(many.rl)
    assert len(found.splits) < len(legal)
    assert found.chosen.step_s == pytest.approx(min(splitter.split(many.rl, gpus).step_s for gpus in legal), rel=0.01)


def test_measured_rates_set_the_fleets_pace_and_a_given_split_is_kept():
    rates = {"measured_prefill_tokens_per_s_per_gpu": 8000, "measured_decode_tokens_per_s_per_gpu": 100, "batch": 8}
    pinned = scenario(inference=rates, inference__gpus=2, rl__rollout_gpus=2)
    found = plan_rl(pinned, pinned.rl)
    assert (found.chosen.trainer_gpus, found.chosen.rollout_gpus, found.steps) == (6, 2, 134)
    assert found.chosen.step_s == pytest.approx(60 * ((4096 - 800) / 8000 + 800 / 100) / 2 + 0.01, rel=0.01)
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
        ({"rl__minibatches": 61}, "training.global_batch has only 60 episodes"),
        ({"rl__minibatches": 31, "layout__ep": 2}, "has 2 data-parallel ranks, and each needs an episode. Try 30."),
        ({"rl__colocated": True, "rl__weight_sync": "delta"}, "Try whole."),
        ({"rl__colocated": True, "inference__gpus": 16}, "fewer than the GPUs of one rollout instance"),
    ],
)
def test_an_impossible_loop_is_refused(changes, message):
    with pytest.raises(planner.ScenarioError) as error:
        planner.plan(scenario(**changes))
    assert message in str(error.value)


def test_an_episode_that_outgrows_the_cache_is_warned_of():
    def warnings(seq_len):
        loaded = scenario(
            **ONE_TURN,
            rl__output_sigma=2,
            rl__prompt_tokens=100,
            rl__mode="sync",
            cluster__gpus=2,
            training={"seq_len": seq_len, "global_batch": 2},
            inference={"gpus": 1, "memory_fraction": 0.04},
        )
        return str(plan_rl(loaded, loaded.rl).warnings)

    assert "do not fit in a GPU's cache" in warnings(2**17)
    assert "do not fit in a GPU's cache" not in warnings(2**11)
