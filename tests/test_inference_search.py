"""The search for a deployment against trying everything, and the cliffs that an answer can sit on."""

import itertools
import json

import pytest
from jobs import DENSE, MOE
from test_inference import deployed, source

import planner
from planner.studies.serving import space
from planner.studies.serving.operating_point import OperatingPoint

FLOOR = "inference.min_tokens_per_s_per_user"
SIZES = (1, 2, 4)
# Little memory, so that the batches are few enough to try each.
TIGHT = {"memory_fraction": 0.06, "input_len": 16384, "output_len": 4096, "prefill_chunk": 4096}


@pytest.fixture(autouse=True)
def small_space(monkeypatch):
    monkeypatch.setattr(space, "MOST_GPUS", max(SIZES))
    monkeypatch.setattr("planner.studies.serving.inference.CURVE_POINTS", 2)


def every_point(model):
    """The user's speed and a request's GPU-seconds, for each instance, pool, prefill instance and batch."""
    shapes = [
        (gpus, tp, ep)
        for gpus, tp, ep in itertools.product(SIZES, SIZES, SIZES if "experts" in model else [1])
        if gpus % tp == 0 and gpus % ep == 0
    ]
    base = deployed(model, **TIGHT)
    pools = [{"pools": "together"}]
    pools += [
        {"pools": "separate", "prefill_gpus": gpus, "prefill_tp": tp, "prefill_ep": ep} for gpus, tp, ep in shapes
    ]
    for (gpus, tp, ep), keys in itertools.product(shapes, pools):
        deployment = base.changed(gpus=gpus, tp=tp, ep=ep, **keys)
        if deployment.prefill.largest_batch:
            for batch in range(gpus // tp, deployment.decode.largest_batch + 1, gpus // tp):
                point = OperatingPoint(deployment, batch)
                yield point.served_tokens_per_s_per_user, point.request_gpu_s


@pytest.mark.parametrize("model", [DENSE, pytest.param(MOE, marks=pytest.mark.thorough)])
def test_it_finds_what_trying_everything_finds(model):
    points = list(every_point(model))
    speeds = sorted(speed for speed, _ in points)
    winners = set()
    for floor in (speeds[0], speeds[len(speeds) // 3], speeds[len(speeds) * 3 // 4], 0.98 * speeds[-1]):
        (found,) = planner.search_inference(source(model, **TIGHT), {FLOOR: floor}, top=1).best
        assert found.fits and found.served_tokens_per_s_per_user >= floor
        least_gpu_s = min(gpu_s for speed, gpu_s in points if speed >= floor)
        assert (16384 + 4096) / found.total_tokens_per_s_per_gpu == pytest.approx(least_gpu_s, rel=1e-9)
        winners.add((found.gpus, found.batch))
    assert len(winners) > 2


def test_each_answer_loads_again_and_the_frontier_trades_cost_for_speed():
    found = planner.search_inference(source(MOE, gpus=1, **TIGHT), {FLOOR: 300}, top=3)
    costs = [serving.cost.usd_per_request for serving in found.best]
    assert len(costs) == 3 and costs == sorted(costs)
    assert costs[0] < found.own.cost.usd_per_request and found.own.gpus == 1
    assert planner.inference(found.best[0].scenario).cost == found.best[0].cost
    for slower, faster in itertools.pairwise(found.frontier):
        assert slower.served_tokens_per_s_per_user < faster.served_tokens_per_s_per_user
        assert slower.usd_per_request < faster.usd_per_request
    fastest = found.frontier[-1]
    assert planner.inference(source(MOE, **TIGHT), fastest.changes).cost.usd_per_request == fastest.usd_per_request


@pytest.mark.parametrize(
    "pins", [{"gpus": 2}, {"tp": 2, "pools": "together"}, {"ep": 3}, {"prefill_gpus": 4}, {"batch": 6}]
)
def test_overrides_pin_and_the_files_own_keys_do_not(pins):
    overrides = {f"inference.{key}": value for key, value in pins.items()}
    found = planner.search_inference(source(MOE, gpus=4, tp=4, **TIGHT), overrides, top=2)
    assert len(found.best) == 2 and found.deployments > 2
    for serving in found.best:
        assert (serving.settings | {"prefill_gpus": serving.prefill.gpus}).items() >= pins.items()


def test_no_expert_is_cut_through_a_block_of_fp8():
    def shardings(precision):
        scenario = deployed("qwen3-30b-a3b", precision=precision).scenario
        return {instance.etp for instance in space.searched_instances(scenario, 4, None, None)}

    assert (shardings("fp8-block"), shardings("bf16")) == ({1, 2}, {1, 2, 4})  # of a width of 768
    assert "engines refuse" in " ".join(planner.inference(source("qwen3-30b-a3b", gpus=4, tp=4, batch=1)).warnings)


def test_no_expert_is_cut_into_unequal_shards():
    scenario = deployed("qwen3-30b-a3b", precision="bf16").scenario
    assert [instance.ep for instance in space.searched_instances(scenario, 5, None, None)] == [5]
    uneven = planner.inference(source("qwen3-30b-a3b", precision="bf16", gpus=5, ep=1, batch=1))
    assert "width of 768 5 ways gives unequal shards" in " ".join(uneven.warnings)


def test_a_cliff_below_a_missed_floor_is_at_the_speed_that_is_reached():
    missed = planner.inference(source(DENSE, **TIGHT), {FLOOR: 1e6})
    assert f"at the top speed of {missed.served_tokens_per_s_per_user:.3g} tokens/s" in missed.edge.warning


def test_when_nothing_will_do_it_shows_the_closest():
    slow = planner.search_inference(source(DENSE, **TIGHT), {FLOOR: 1e6})
    assert (slow.best, slow.closest.batch, slow.closest.fits) == ([], 1, True)
    large = planner.search_inference(source("llama-3.1-405b"))
    assert (large.best, large.closest.gpus, large.closest.fits, large.frontier) == ([], 4, False, [])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"inference.measured_decode_tokens_per_s_per_gpu": 10}, "holds for one deployment"),
        ({"inference.tp": 3}, "inference.tp = 3: must divide"),
        ({"inference.prefill_tp": 3}, "inference.prefill_tp = 3: must divide"),
        ({"inference.prefill_gpus": 2, "inference.pools": "together"}, "needs inference.pools"),
    ],
)
def test_bad_input_names_its_cause(overrides, message):
    with pytest.raises(planner.ScenarioError, match=message):
        planner.search_inference(source(DENSE), overrides)


def test_the_command_ranks_and_draws(cli, tmp_path):
    words = ("inference", "--model", "qwen3-8b", "--system", "h100", "--set", f"{FLOOR}=100", "--search")
    status, screen, _ = cli(*words, "--report", "out.html")
    assert status == 0 and max(map(len, screen.splitlines())) <= 80
    best = json.loads(cli(*words, "--json")[1])["best"][0]
    assert f"${best['cost']['usd_per_million_output']:.2f} out" in " ".join(screen.split())
    assert "serving-frontier" in (tmp_path / "out.html").read_text()


def test_a_floor_near_one_users_speed_is_a_cliff_and_its_neighbours_are_real_answers(cli):
    def glm(overrides):
        return planner.inference("kimi-k2.5-serving", {"model": "glm-5"} | overrides)

    on_it = glm({FLOOR: 40})
    assert (on_it.edge.cause, on_it.warnings[0]) == ("floor", on_it.edge.warning)
    lower = on_it.to_dict()["edge"]["beside"][0]
    beside = glm(lower["changes"])
    assert (lower["changes"], beside.edge) == ({FLOOR: 30}, None)
    assert (lower["batch"], lower["margin"]) == (beside.batch, beside.cost.margin)
    assert on_it.cost.usd_per_million_output > 3 * beside.cost.usd_per_million_output
    screen = " ".join(cli("inference", "kimi-k2.5-serving", "--model", "glm-5")[1].split())
    assert screen.count(f"${beside.cost.usd_per_million_output:.2f} at 30") == 1


def test_weights_that_nearly_fill_the_memory_are_a_cliff():
    keys = source("llama-3.1-70b", gpus=1, input_len=1000, memory_fraction=0.93)
    full = planner.inference(keys)
    wider = full.edge.beside[-1]
    roomy = planner.inference(keys, wider.changes)
    assert (full.edge.cause, roomy.gpus, roomy.edge) == ("memory", 2, None)
    assert wider.usd_per_request == roomy.cost.usd_per_request < full.cost.usd_per_request / 2
    assert planner.inference(keys, {"inference.batch": full.batch}).edge is None
