"""The FLOPs of a step, against `FlopCounterMode`.

Unfused attention is plain matmuls over the whole square of scores, so its count is compared as it is. For a
fused kernel PyTorch also counts the whole square, causal or not; the planner counts the half that is computed.
"""

import pytest
from oracle_scenarios import MODELS, small_scenario
from oracle_step import trace_step
from torch.utils.checkpoint import set_checkpoint_early_stop

import planner

LAYOUT = {"cp": 2, "ep": 4, "dense_shard": 8, "expert_shard": 2}
FULL = {"training.recompute": "full"}
UNFUSED = {"stack.attention": "unfused"}


def planned_step(scenario):
    return planner.simulate(scenario).to_dict()["step"]


def causal_flops(trace):
    assert trace.attention_flops, "the fused kernel was not counted"
    return trace.flops - trace.attention_flops / 2


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("attention", MODELS)
def test_fused_attention(attention, recompute):
    scenario = small_scenario(attention, 16, LAYOUT, 1, {"training.recompute": recompute})
    assert planned_step(scenario)["executed_flops_per_gpu"] == pytest.approx(causal_flops(trace_step(scenario)), 1e-9)


@pytest.mark.parametrize("cp", [1, 2])
@pytest.mark.parametrize("attention", MODELS)
def test_unfused_attention(attention, cp):
    scenario = small_scenario(attention, 16, LAYOUT | {"cp": cp}, 1, UNFUSED)
    assert planned_step(scenario)["executed_flops_per_gpu"] == pytest.approx(trace_step(scenario).flops, 1e-9)


def test_some_layers_recomputed_over_two_microbatches():
    scenario = small_scenario("gqa", 16, LAYOUT, 2, FULL | {"training.recompute_layers": 2})
    assert planned_step(scenario)["executed_flops_per_gpu"] == pytest.approx(causal_flops(trace_step(scenario)), 1e-9)


def test_checkpoints_that_run_to_the_end():
    scenario = small_scenario("gqa", 16, LAYOUT, 1, FULL | {"stack.habits.recompute_stops_early": False})
    with set_checkpoint_early_stop(False):
        trace = trace_step(scenario)
    assert planned_step(scenario)["executed_flops_per_gpu"] == pytest.approx(causal_flops(trace), 1e-9)


@pytest.mark.parametrize("attention", MODELS)
def test_model_flops_leave_out_recompute_and_masked_scores(attention):
    fused, unfused = (trace_step(small_scenario(attention, 1, {}, 1, keys)) for keys in ({}, UNFUSED))
    linear = fused.flops - fused.attention_flops
    step = planned_step(small_scenario(attention, 1, {}, 1, FULL))
    planned = step["model_tflops_per_gpu"] * 1e12 * step["time_s"]
    assert planned == pytest.approx(linear + (unfused.flops - linear) / 2, 1e-9)
