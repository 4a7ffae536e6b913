"""The formulas of docs/modelling.md."""

import math

import pytest
from jobs import DENSE, MOE, run

T, H, GIB = 4096, 2048, 2**30


def sent_each(result, name):
    traffic = result.step.communication[name]
    return traffic.sent_bytes_per_gpu / traffic.calls


def test_the_sizes_of_exchanges():
    kv, half = 8 * (128 + 128), 1 / 2  # of a buffer, a GPU sends half in a group of two
    tensor = run(DENSE, layout={"tp": 2, "pp": 2}, training__global_batch=4)
    assert sent_each(tensor, "tp reduce-scatter") == 2 * T * H * half
    assert sent_each(tensor, "pp send") == 2 * T * H / 2
    gathered, ring = (run(DENSE, layout={"cp": 2, "cp_mode": mode}) for mode in ("all-gather", "ring"))
    assert sent_each(gathered, "cp gather") == 2 * (T / 2) * 2 * kv * half
    assert sent_each(ring, "cp ring") == 2 * (T / 2) * kv * (1 + 2) / 2


def test_the_bytes_that_go_to_the_experts():
    plain = run(MOE, layout__ep=8)
    skew = 1 + plain.scenario.stack.tuning.routing_spread * 1.4236 * math.sqrt(8 / 32)  # z(8), from the tables
    assert sent_each(plain, "ep dispatch") == pytest.approx(2 * T * H * 4 * skew * 7 / 8, rel=0.002)
    direct = run(MOE, layout__ep=8, training__routing="balanced", stack__dispatcher="deepep")
    reached = 1 - math.comb(32 - 4, 4) / math.comb(32, 4)
    assert sent_each(direct, "ep dispatch") == pytest.approx(2 * T * H * reached * 7)


def test_the_stored_state_the_update_and_the_model_flops():
    result = run(DENSE, layout__dense_shard=4)
    system, shard, held = result.scenario.system, result.model.total_params / 4, result.memory.breakdown_gib
    assert [held["weights"], held["optimizer"]] == pytest.approx([4 * shard / GIB, 2 * 4 * shard / GIB])
    bytes_per_s = system.hbm_tb_per_s * 1e12 * system.curves.memory_efficiency
    assert result.optimizer.compute_s == pytest.approx(shard * (3 * 4 + 4 + 2 * 4 + 4 * 4) / bytes_per_s, rel=0.01)
    layer = H * (2 * H + 2 * 8 * 128 + 3 * 8192) + 16 * (T / 2) * (128 + 128)
    flops = 6 * (8 * layer + 32768 * H) * result.step.tokens_per_s_per_gpu
    assert result.step.mfu == pytest.approx(flops / (system.bf16_tflops * 1e12))
