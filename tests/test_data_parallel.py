"""What data parallelism sends and stores, and when, against closed forms."""

import pytest
from jobs import DENSE, MOE, run, small

from planner.sim.result import GIB
from planner.sim.timeline import timeline

HIDDEN, FFN, VOCAB, LAYERS = DENSE["hidden"], DENSE["ffn"], DENSE["vocab"], DENSE["layers"]
LAYER_MATRICES = 3 * HIDDEN * HIDDEN + 3 * HIDDEN * FFN  # k and v are half as wide as q
NORMS = (2 * LAYERS + 1) * HIDDEN
PARAMS = LAYERS * LAYER_MATRICES + 2 * VOCAB * HIDDEN + NORMS
MEGATRON = {"stack__name": "megatron", "layout__sharding": "zero1"}


def sent(result, name):
    return result.step.communication[name].sent_bytes_per_gpu


def spans(lane, name):
    return [span for span in lane.record.spans if span.name == name]


def warned(result, words):
    return any(words in warning for warning in result.warnings)


@pytest.mark.parametrize(("stack", "times"), [("torchtitan", 4), ("custom", 1)])
def test_torchtitan_all_reduces_between_replicas_on_each_of_four_microbatches(stack, times):
    result = run(DENSE, stack__name=stack, stack__grad_dtype="fp32", layout__dense_shard=8)
    assert sent(result, "dense all-reduce") == pytest.approx(times * PARAMS / 8 * 4)


def test_an_fp8_gather_leaves_embeddings_and_norms_in_bf16():
    result = run(DENSE, **MEGATRON, training__precision="fp8", stack__gather_dtype="fp8")
    matrices = LAYERS * LAYER_MATRICES
    assert sent(result, "dense gather") == pytest.approx((matrices + 2 * (PARAMS - matrices)) * 15 / 16)


def test_an_fp8_gather_leaves_routers_in_bf16():
    def gathered(experts):
        fp8 = {"training__precision": "fp8", "stack__gather_dtype": "fp8"}
        return sent(run(MOE | {"experts": experts}, **MEGATRON, **fp8), "dense gather")

    assert gathered(64) - gathered(32) == pytest.approx(7 * 32 * HIDDEN * 2 * 15 / 16)


def test_megatron_gathers_mxfp8_weights_in_bf16():
    result = run(DENSE, **MEGATRON, cluster__system="b300", training__precision="mxfp8", stack__gather_dtype="fp8")
    assert sent(result, "dense gather") == pytest.approx(2 * PARAMS * 15 / 16)
    assert warned(result, "gathers in BF16")


def test_the_norms_gradients_are_added_across_tp_with_sequence_parallelism_alone():
    tp = {**MEGATRON, "layout__tp": 2, "stack__grad_dtype": "fp32"}
    assert sent(run(DENSE, **tp), "dense tp all-reduce") == pytest.approx(NORMS * 4)
    assert "dense tp all-reduce" not in run(DENSE, **tp, layout__sequence_parallel=False).step.communication


@pytest.mark.parametrize(
    ("stack", "state", "precision", "bytes_each"),
    [
        ("megatron", "bf16", "bf16", 2 + 4),
        ("megatron", "fp32", "bf16", 4 + 8),
        ("megatron", "bf16", "fp8", 4 + 4),
        ("custom", "bf16", "bf16", 4 + 4),
    ],
)
def test_master_weights_are_remainders_only_in_the_precision_aware_optimizer(stack, state, precision, bytes_each):
    settings = {"optimizer": {"name": "adamw", "state_dtype": state}, "training__precision": precision}
    result = run(DENSE, stack__name=stack, layout__sharding="zero1", **settings)
    assert result.memory.breakdown_gib["optimizer"] * GIB == pytest.approx(PARAMS / 16 * bytes_each)


def test_a_bucket_of_fewer_matrices_than_owners_takes_its_largest_for_every_rank():
    muon = {"optimizer": {"name": "muon", "distribution": "owner"}, "stack__grad_dtype": "fp32"}
    result = run(DENSE, **MEGATRON, **muon, cluster__gpus=64)
    buffer = PARAMS - LAYERS * LAYER_MATRICES + 64 * 2 * HIDDEN * FFN  # gate and up are one matrix
    assert result.memory.breakdown_gib["weights"] * GIB == pytest.approx(2 * buffer)
    assert result.memory.breakdown_gib["gradients"] * GIB == pytest.approx(4 * buffer)
    assert sent(result, "dense reduce-scatter") == pytest.approx(4 * buffer * 63 / 64)


@pytest.mark.parametrize(
    ("stack", "layout", "during_the_pass"),
    [
        ("megatron", {"sharding": "zero1"}, [True, False]),
        ("megatron", {"sharding": "zero1", "vpp": 2, "schedule": "interleaved"}, [False, False]),
        ("torchtitan", {"sharding": "fsdp"}, [False, False]),
        ("custom", {"sharding": "fsdp"}, [True, True]),
    ],
)
def test_which_stages_reduce_gradients_during_their_last_backward_pass(stack, layout, during_the_pass):
    for lane, expected in zip(
        timeline(small(DENSE, stack__name=stack, layout=layout | {"pp": 2})), during_the_pass, strict=True
    ):
        last = max(spans(lane, "backward"), key=lambda span: span.start_s)
        inside = (last.start_s + 0.1 * last.seconds, last.start_s + 0.99 * last.seconds)
        assert any(inside[0] < span.start_s < inside[1] for span in spans(lane, "dense reduce-scatter")) == expected


def test_interleaved_stages_gather_ahead_so_more_replicas_cost_little():
    """NVIDIA's Nemotron-4 340B (dgxc-benchmarking, NeMo 24.09) takes 4.61 s on 128 H100s and 4.70 s on 512."""

    def step_s(gpus):
        model = {"layers": 96, "hidden": 18432, "heads": 96, "kv_heads": 8, "ffn": 73728, "gated": False}
        layout = {"sharding": "zero1", "tp": 8, "pp": 8, "vpp": 12, "schedule": "interleaved"}
        job = {"cluster__gpus": gpus, "training__global_batch": gpus // 4, "optimizer__name": "adamw"}
        stack = {"name": "megatron", "grad_dtype": "bf16"}
        return run(model | {"vocab": 256000}, layout=layout, stack=stack, **job).step.time_s

    assert step_s(512) / step_s(128) == pytest.approx(4.70 / 4.61, abs=0.03)


@pytest.mark.parametrize(("schedule", "vpp", "ahead"), [("interleaved", 2, True), ("1f1b", 1, False)])
def test_fsdp_gathers_before_a_stages_input_arrives_only_with_several_chunks_a_stage(schedule, vpp, ahead):
    first, second = timeline(small(DENSE, layout={"sharding": "fsdp", "pp": 2, "vpp": vpp, "schedule": schedule}))
    sent_s = min(span.start_s + span.seconds for span in spans(first, "forward"))
    assert (min(span.start_s for span in spans(second, "dense gather")) < sent_s) == ahead


def test_dualpipes_twins_swap_their_new_weights():
    result = run(DENSE, layout={"pp": 2, "schedule": "dualpipe", "sharding": "zero1"}, optimizer__name="adamw")
    assert sent(result, "pp twin weights") == pytest.approx(PARAMS / 2 / 8 * 2, rel=1e-3)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble", "gpipe"])
def test_overlap_costs_a_pipeline_that_gathers_ahead_under_two_percent(schedule):
    job = {"layout": {"pp": 4, "sharding": "zero1", "schedule": schedule}, "training__global_batch": 32}
    on, off = (run(DENSE, **job, cluster__gpus=64, stack__dp_overlap=switch) for switch in (True, False))
    assert on.step.time_s < 1.02 * off.step.time_s


def test_a_capacity_that_nothing_reaches_and_an_unused_network_are_warned_of():
    def capacity(factor, model=MOE, **changes):
        return warned(run(model, training__capacity_factor=factor, **changes), "training.capacity_factor: no effect")

    skewed = {"layout__ep": 8, "training__routing": 1.5}
    assert capacity(1.2, DENSE)
    assert capacity(2, **skewed)
    assert not capacity(1.2, **skewed)
    assert not capacity(2, **skewed, stack__cuda_graphs="full")
    assert warned(run(cluster__gpus=8, cluster__network="roce"), "cluster.network: no effect")
    assert not warned(run(cluster__network="roce"), "cluster.network")


def test_hybrideps_buffer_is_runtime_memory():
    plain, hybrid = (run(layout__ep=8, stack__dispatcher=name).memory for name in ("all-to-all", "hybridep"))
    added_gib = hybrid.breakdown_gib["runtime"] - plain.breakdown_gib["runtime"]
    assert added_gib * GIB == pytest.approx(8 * 4096 * HIDDEN * 2)


def test_gathers_that_follow_each_other_down_the_pipeline_are_warned_of():
    job = {**MEGATRON, "layout__pp": 8, "cluster__gpus": 128}
    on, off = (run(DENSE, **job, stack__dp_overlap=switch) for switch in (True, False))
    assert on.step.time_s > off.step.time_s
    assert warned(on, "stack.dp_overlap delays")
    assert not warned(off, "stack.dp_overlap delays")


@pytest.mark.parametrize(("seq_len", "slower"), [(128, True), (32768, False)])
def test_token_chunks_that_cost_more_than_they_hide_are_warned_of(seq_len, slower):
    job = {"layout__ep": 16, "training__seq_len": seq_len, "stack__name": "custom"}
    on, off = (run(**job, stack__ep_overlap=switch) for switch in (True, False))
    assert (on.step.time_s > off.step.time_s) == slower
    assert warned(on, "stack.ep_overlap makes") == slower
