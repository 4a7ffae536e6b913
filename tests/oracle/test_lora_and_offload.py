"""LoRA's and offload's state, FLOPs, traffic and saved activations, against PyTorch's."""

import pytest
import torch
from oracle_lora import with_adapters
from oracle_model import Transformer
from oracle_scenarios import MODELS, small_scenario
from oracle_sharding import fake_world, sharded_model
from oracle_step import trace_step
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

import planner
from planner.workload.blocks import Blocks
from planner.workload.checkpoint import checkpoint_bytes
from planner.workload.legality import legal_job
from planner.workload.offload import net_bytes

GPUS, GIB = 16, 2**30
LAYOUT = {"cp": 2, "ep": 4, "dense_shard": 8, "expert_shard": 2}
TARGETS = ["attention", "mlp", "experts", "attention,mlp,experts"]


def lora(targets, **training):
    return {f"training.{key}": value for key, value in {"lora_rank": 3, "lora_targets": targets, **training}.items()}


def state_after_a_step(scenario):
    """The bytes of one rank's weights, gradients and moments, each padded as its weight's shard is."""
    with fake_world(GPUS):
        model, _ = sharded_model(scenario)
        trained = [param for param in model.parameters() if param.requires_grad]
        optimizer = torch.optim.AdamW(trained)
        for param in trained:
            param.grad = torch.zeros_like(param)
        optimizer.step()
    moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    groups = list(model.parameters()), [param.grad for param in trained], moments
    return [sum(tensor.to_local().untyped_storage().nbytes() for tensor in group) for group in groups]


@pytest.mark.parametrize(("targets", "frozen_dtype"), list(zip(TARGETS, ["bf16", "fp32"] * 2, strict=True)))
@pytest.mark.parametrize("attention", MODELS)
def test_only_adapters_have_optimizer_state(attention, targets, frozen_dtype):
    scenario = small_scenario(attention, GPUS, LAYOUT, 1, lora(targets, frozen_dtype=frozen_dtype))
    weights, _, moments = state_after_a_step(scenario)
    result = planner.simulate(scenario)
    breakdown = result.memory.breakdown_gib
    assert (breakdown["weights"] * GIB, breakdown["optimizer"] * GIB) == (weights, moments)

    whole = with_adapters(Transformer(scenario), scenario)
    trained = sum(param.numel() for param in whole.parameters() if param.requires_grad)
    assert result.model.trained_params == trained == checkpoint_bytes(legal_job(scenario)) / 12


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize(("attention", "targets"), [("mla", "attention"), ("gqa", "attention,mlp,experts")])
def test_a_steps_flops_and_sharded_traffic(attention, targets, recompute):
    scenario = small_scenario(attention, GPUS, LAYOUT, 2, lora(targets, recompute=recompute, frozen_dtype="fp32"))
    trace, step = trace_step(scenario), planner.simulate(scenario).step
    # The planner recomputes an op whole, where PyTorch stops before the last adapter's second GEMM.
    last_gemm = 2 * 32 * 3 * 36 * 2 if recompute == "full" and "mlp" in targets else 0
    assert step.executed_flops_per_gpu == pytest.approx(trace.flops - trace.attention_flops / 2 + last_gemm, 1e-9)
    for mesh in ("dense", "expert"):
        for name, axis, collective in (
            ("reduce-scatter", "shard", "reduce-scatter"),
            ("all-reduce", "replicas", "all-reduce"),
        ):
            planned = step.communication.get(f"{mesh} {name}")
            assert (planned.sent_bytes_per_gpu if planned else 0) == trace.sent[f"{mesh}_{axis}", collective]


def test_model_flops():
    keys = lora("attention,experts", frozen_dtype="fp32")
    fused, unfused = (
        trace_step(small_scenario("mla", 1, {}, 1, keys | {"stack.attention": kernel}))
        for kernel in ("cudnn", "unfused")
    )
    linear = fused.flops - fused.attention_flops
    step = planner.simulate(small_scenario("mla", 1, {}, 1, keys)).step
    assert step.model_tflops_per_gpu * 1e12 * step.time_s == pytest.approx(linear + (unfused.flops - linear) / 2, 1e-9)


def saved_bytes(scenario, block):
    """What autograd keeps of one decoder block's forward pass in BF16, without the weights."""
    training = scenario.training
    layer = with_adapters(Transformer(scenario), scenario).bfloat16().layers[block]
    layer.norms.requires_grad_(False)  # the planner counts a norm the same either way
    kept = {}

    def pack(tensor):
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, torch.nn.Parameter):
            kept[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    shape = training.micro_batch, training.seq_len, scenario.model.hidden
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.graph.saved_tensors_hooks(pack, lambda one: one):
        layer(torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True))
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("block", [0, 1], ids=["dense", "moe"])
def test_what_freezing_changes_in_the_saved_activations(block, targets):
    full, adapted = (small_scenario("gqa", 1, {}, 1, keys) for keys in ({}, lora(targets)))
    planned = [net_bytes(Blocks(legal_job(one)).chunks[0][1 + block].passes.forward) for one in (full, adapted)]
    assert planned[1] - planned[0] == saved_bytes(adapted, block) - saved_bytes(full, block)


@pytest.mark.parametrize("keys", [{}, lora("attention,experts")], ids=["full", "lora"])
def test_the_host_has_all_the_state_of_fsdps_cpu_offload(keys):
    scenario = small_scenario("mla", GPUS, LAYOUT, 1, keys | {"training.offload": "optimizer,weights"})
    memory = planner.simulate(scenario).memory
    assert memory.host_gib * GIB == sum(state_after_a_step(scenario))
    assert [memory.breakdown_gib[part] for part in ("weights", "gradients", "optimizer")] == [0, 0, 0]


def test_the_host_has_what_checkpoints_hand_to_an_offloading_hook():
    scenario = small_scenario("gqa", 1, {}, 1, {"training.recompute": "full", "training.offload": "activations"})
    handed = sum(saved_bytes(scenario, block) for block in range(scenario.model.layers))
    assert planner.simulate(scenario).memory.host_gib * GIB == handed > 0
