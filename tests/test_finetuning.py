"""LoRA, offload and ZeRO-2, against closed forms and against simulating without shortcuts."""

import pytest
from jobs import DENSE, MOE, changed, run, small

import planner
from planner.sim.step import Options, Simulation
from planner.sim.summary import step_time_s, summarise
from planner.spec.loading import catalog
from planner.studies.assumptions.ranges import assumptions_of
from planner.workload import lora
from planner.workload.builder import OpBuilder
from planner.workload.layers import distinct_layers
from planner.workload.legality import legal_job
from planner.workload.ops import Gemm

GIB = 2**30
NODE = {"cluster__gpus": 8, "training__global_batch": 32}
ZERO1 = NODE | {"layout__sharding": "zero1"}
DENSE_ADAPTERS = 8 * 16 * ((2048 + 2048) * 2 + (2048 + 1024) * 2 + (2048 + 8192) * 3)  # layers · rank · (in + out)


def sent_bytes(result, name):
    return result.step.communication[name].sent_bytes_per_gpu


def test_lora_adapts_every_matrix_unless_told_and_only_adapters_travel():
    result = run(DENSE, **ZERO1, training__lora_rank=16)
    assert result.scenario.training.lora_targets == ("attention", "mlp")
    assert result.model.trained_params == DENSE_ADAPTERS
    assert sent_bytes(result, "dense reduce-scatter") == pytest.approx(7 / 8 * 4 * DENSE_ADAPTERS)
    assert sent_bytes(result, "dense gather") == pytest.approx(7 / 8 * 2 * DENSE_ADAPTERS)
    gib = result.memory.breakdown_gib
    assert gib["weights"] * GIB == pytest.approx(2 * (result.model.total_params + DENSE_ADAPTERS))
    assert (gib["gradients"] + gib["optimizer"]) * GIB == pytest.approx((4 + 12 / 8) * DENSE_ADAPTERS)


def test_in_every_shipped_layer_only_adapters_have_weight_gradients():
    """B's gradients cover all the adapted outputs, however the layer fuses its matrices."""
    for name in catalog.names("model"):
        scenario = small(name, training__lora_rank=7)
        build = OpBuilder(scenario)
        for layer in distinct_layers(scenario.model):
            instructions = [one for op in lora.training_ops(layer, build) for one in op.backward]
            gradients = [one for one in instructions if isinstance(one, Gemm) and one.weight_grad]
            assert all(7 in (gemm.m, gemm.n) for gemm in gradients), (name, layer)
            computed = sum(gemm.groups * gemm.m * gemm.n for gemm in gradients if gemm.n == 7)
            adapters = lora.adapters(layer, scenario.training)
            assert computed == sum(one.elements for one in adapters if one.name.endswith(" B")) > 0, (name, layer)


def test_frozen_weights_are_gathered_as_they_are_stored_if_that_is_fp8():
    bf16, fp32, fp8 = (
        sent_bytes(run(DENSE, **NODE, training__lora_rank=1, training__frozen_dtype=dtype), "dense gather")
        for dtype in ("bf16", "fp32", "fp8")
    )
    matrices = 8 * 2048 * (2 * 2048 + 2 * 1024 + 3 * 8192)
    assert fp32 == bf16 and bf16 - fp8 == pytest.approx(4 * 2 * 7 / 8 * matrices)  # microbatches · passes


def test_a_matrix_that_is_stored_in_fp8_is_held_in_bf16_while_its_gemm_runs():
    def workspace_bytes(dtype):
        scenario = small(MOE, training__lora_rank=16, training__frozen_dtype=dtype, training__lora_targets="attention")
        layers, build = distinct_layers(scenario.model), OpBuilder(scenario)
        (moe,) = (layer for layer in layers if any(param.routed for param in layer.params()))
        return max(op.workspace_bytes for op in lora.training_ops(moe, build))

    assert workspace_bytes("bf16") < workspace_bytes("fp8") == 32 * 2 * 1024 * 2048 * 2  # every expert's gate and up


def test_a_frozen_matrix_without_an_adapter_does_not_gather_its_input_again():
    job = ZERO1 | {"stack__name": "megatron", "layout__tp": 2, "training__lora_rank": 8}
    one, both = (run(DENSE, **job, training__lora_targets=targets) for targets in ("attention", "attention,mlp"))
    calls = [result.step.communication["tp all-gather"].calls for result in (one, both)]
    assert calls[1] - calls[0] == 8 * one.mesh.microbatches


def test_zero2_keeps_a_shard_of_the_gradients_and_reduces_every_microbatch():
    one, two = (run(DENSE, **NODE, layout__sharding=name) for name in ("zero1", "zero2"))
    assert two.memory.breakdown_gib["gradients"] == pytest.approx(one.memory.breakdown_gib["gradients"] / 8)
    assert sent_bytes(two, "dense reduce-scatter") == pytest.approx(4 * sent_bytes(one, "dense reduce-scatter"))
    assert sent_bytes(two, "dense gather") == pytest.approx(sent_bytes(one, "dense gather"))


@pytest.mark.parametrize(("stack", "freed", "copied"), [("custom", 12, 4 + 2), ("megatron", 8, 4 + 4)])
def test_an_offloaded_optimizer_costs_its_copies_and_the_cpus_update(stack, freed, copied):
    rates = {"cluster__host_link_gb_per_s": 10, "cluster__cpu_adam_gparams_per_s": 0.5}
    on_gpu = run(DENSE, **ZERO1, **rates, stack__name=stack)
    half = changed(on_gpu.scenario, {"training.offload": "optimizer", "training.offload_fraction": 0.5})
    elements = on_gpu.model.total_params / 8 / 2
    saved_gib = on_gpu.memory.breakdown_gib["optimizer"] - half.memory.breakdown_gib["optimizer"]
    assert (saved_gib * GIB, half.memory.host_gib * GIB) == pytest.approx((freed * elements, 16 * elements))
    assert half.step.time_s - on_gpu.step.time_s == pytest.approx(elements * (1 / 0.5e9 + copied / 10e9), rel=0.01)


def test_activations_that_are_copied_in_line_cost_the_way_there_and_back():
    kept = run(DENSE, **ZERO1, training__recompute="full", stack__cuda_graphs="full")
    offloaded = changed(kept.scenario, {"training.offload": "activations", "cluster.host_link_gb_per_s": 1})
    inputs = 8 * 4096 * 2048 * 2
    assert offloaded.memory.host_gib * GIB == inputs
    assert offloaded.step.time_s - kept.step.time_s == pytest.approx(4 * 2 * inputs / 1e9, rel=0.01)


def test_overlapped_copies_are_free_until_the_link_is_the_slower():
    kept = run(DENSE, **ZERO1, stack__name="megatron")
    fast, slow = (
        changed(kept.scenario, {"training.offload": "activations", "cluster.host_link_gb_per_s": rate})
        for rate in (5000, 1)
    )
    assert fast.step.time_s == pytest.approx(kept.step.time_s, rel=0.005)
    assert slow.step.time_s == pytest.approx(4 * 2 * slow.memory.host_gib * GIB / 1e9, rel=0.01)


def test_weights_and_activations_share_the_link():
    job = NODE | {"cluster__host_link_gb_per_s": 1, "stack__habits__overlaps_activation_offload": True}
    result = run(DENSE, **job, training__offload="optimizer,weights,activations")
    weights_s, activations_s = (sent_bytes(result, f"offload {name}") / 1e9 for name in ("weights", "activations back"))
    assert result.step.link_busy_s["from_host"] == pytest.approx(weights_s + activations_s)
    # The two ways are independent. In the backward pass, though, weights and activations both come from the host.
    assert weights_s / 2 < result.step.time_s - 2 * activations_s < weights_s
    assert result.step.breakdown_s["offload"] > 0.95 * result.step.time_s


def test_the_host_holds_the_activations_of_every_microbatch_in_flight():
    result = run(DENSE, **ZERO1, layout__pp=4, training__recompute="full", training__offload="activations")
    assert result.memory.host_gib * GIB == 4 * result.scenario.layout.stage_layers[0] * 4096 * 2048 * 2


@pytest.mark.parametrize(
    "changes",
    [
        {"training__offload": "optimizer,weights,activations", "stack__habits__overlaps_activation_offload": True},
        {"training__offload": "weights,activations", "training__lora_rank": 8, "layout__pp": 2, "layout__ep": 2},
        {"layout__sharding": "zero2", "layout__pp": 2, "layout__dense_shard": 2, "training__offload": "optimizer"},
    ],
)
def test_shortcuts_and_folding_change_little_and_nothing_leaks(changes):
    def simulation(shortcuts=True, **more):
        return Simulation(
            legal_job(small(MOE, **NODE, **changes, **more, training__routing="balanced")), Options(shortcuts=shortcuts)
        )

    quick = simulation()
    assert step_time_s(quick) == pytest.approx(step_time_s(simulation(shortcuts=False)), rel=1e-3)
    assert step_time_s(quick) == pytest.approx(step_time_s(simulation(simulation__unfolded=True)), rel=0.02)
    assert sum(summarise(quick).step.breakdown_s.values()) == pytest.approx(step_time_s(quick))
    for tally in quick.microbatches.tallies:
        assert [tally["end", part] for part in ("activations", "buffers")] == pytest.approx([0, 0], abs=1)


def test_a_job_whose_host_is_too_small_does_not_fit_and_is_told_to_offload_less():
    scenario = small(DENSE, **ZERO1, training__offload="optimizer", cluster__host_memory_gib=0.5)
    result = planner.simulate(scenario)
    assert result.memory.fits_gpu and not result.fits and "host" in result.bottleneck
    first, *_ = planner.advise(scenario)
    assert first.changes == {"training.offload": "none"} and first.result.fits


def test_to_fit_leaves_room_in_the_host_and_a_nearly_full_one_is_warned_of():
    job = ZERO1 | {"training__offload": "optimizer"}
    host_gib = run(DENSE, **job).memory.host_gib
    alone = {"cluster__gpus": 1, "training__offload": "optimizer", "training__recompute": "full"}
    crowded = 0.9 * run(DENSE, **alone).memory.host_gib
    first, *_ = planner.advise(small(DENSE, **alone, cluster__memory_gib=9, cluster__host_memory_gib=crowded))
    assert first.changes == {"training.offload_fraction": 0.85}  # 95% of 0.9, rounded down
    for room, warned in ((1.02, True), (1.1, False)):
        warnings = run(DENSE, **job, cluster__host_memory_gib=room * host_gib).warnings
        assert any("spare in the host" in warning for warning in warnings) == warned


@pytest.mark.parametrize(("stored", "narrower"), [("fp32", "bf16"), ("bf16", "fp8")])
def test_to_fit_may_store_frozen_weights_narrower(stored, narrower):
    job = {"cluster__gpus": 1, "training__seq_len": 256, "training__global_batch": 1, "training__lora_rank": 8}
    job |= {"layout__sharding": "zero1", "training__frozen_dtype": stored}
    needed_gib = run(MOE, **job).memory.needed_gib
    ways = planner.advise(small(MOE, **job, cluster__memory_gib=0.9 * needed_gib))
    (way,) = (way for way in ways if way.changes == {"training.frozen_dtype": narrower})
    assert way.result.fits and way.affects_numerics


@pytest.mark.parametrize(
    ("command", "phrases"),
    [
        ("run", ["does not fit: in the host, 15.0 of"]),
        ("sweep --over training.offload_fraction=1,0.5", ["needs 15.0 of 10.0 GiB in the host"]),
        (
            "compare --over training.offload_fraction=1,0.5",
            ["the host's memory, 7.5 of 10.0 GiB against 15.0 of 10.0", "5.0 GiB a GPU over in the host"],
        ),
        ("export --to pytorch", ["HOST FULL", "OUT OF HOST MEMORY, by 5.0 GiB"]),
    ],
)
def test_every_answer_says_when_it_is_the_host_that_is_full(cli, tmp_path, command, phrases):
    (tmp_path / "job.toml").write_text(
        """model = "llama-3.1-8b"
        cluster = { system = "h100", gpus = 8, host_memory_gib = 10 }
        training = { seq_len = 4096, global_batch = 8, offload = ["optimizer"] }"""
    )
    _, out, err = cli(*command.split(), "job.toml")
    assert [phrase for phrase in phrases if phrase not in " ".join((out + err).split())] == []


@pytest.mark.parametrize("key", ["training.lora_rank", "training.capacity_factor", "rl.max_staleness"])
def test_none_turns_a_key_off(key):
    table, name = key.split(".")
    switched_on = planner.load("composer-2.5", {key: 2, "rl.tasks": 1000})
    assert getattr(getattr(planner.load(switched_on.written, {key: "none"}), table), name) is None


def test_gathering_in_fp8_what_is_stored_so_is_warned_of():
    job = NODE | {"training__lora_rank": 16, "training__precision": "fp8", "stack__gather_dtype": "fp8"}
    results = [run(DENSE, **job, training__frozen_dtype=dtype) for dtype in ("bf16", "fp8")]
    assert [any("gather_dtype: no effect" in line for line in one.warnings) for one in results] == [False, True]


def test_a_search_gives_only_layouts_that_fit_in_the_host():
    pins = {"search__tp": 1, "search__pp": 1, "search__cp": 1, "search__sharding": "zero1"}
    job = NODE | pins | {"training__offload": "activations", "cluster__host_link_gb_per_s": 5000}
    roomy, tight = (planner.search(small(DENSE, **job, cluster__host_memory_gib=gib), top=1) for gib in (256, 0.5))
    assert roomy.best[0].memory.host_gib > 0.5 >= tight.best[0].memory.host_gib


def test_to_fit_offloads_where_nothing_else_would_do_on_the_same_gpus():
    first, *_ = planner.advise(small(DENSE, cluster__gpus=1, cluster__memory_gib=6, training__recompute="full"))
    assert first.result.fits and "optimizer" in first.changes["training.offload"] and not first.affects_numerics


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training__lora_rank": 8, "training__lora_targets": "experts"}, "nothing would be trained"),
        ({"training__offload": "optimizer", "optimizer__name": "muon"}, "AdamW but not Muon"),
        ({"training__offload": "weights"}, "Try optimizer,weights"),
        ({"training__offload": "optimizer,weights", "layout__sharding": "zero2"}, "Try fsdp"),
    ],
)
def test_what_cannot_run_is_refused(changes, message):
    with pytest.raises(planner.ScenarioError, match=message):
        run(DENSE, **changes)


@pytest.mark.parametrize(
    ("key", "value"), [("lora_targets", "mlp"), ("frozen_dtype", "fp8"), ("offload_fraction", 0.5)]
)
def test_a_key_without_the_one_that_it_qualifies_is_warned_of(key, value):
    assert any(f"training.{key}: no effect" in line for line in run(DENSE, **{f"training__{key}": value}).warnings)


@pytest.mark.parametrize("unfolded", [False, True])
def test_a_slow_gpu_does_not_slow_the_cpus_update(unfolded):
    job = NODE | {"training__offload": "optimizer", "simulation__unfolded": unfolded}
    healthy, slow = run(DENSE, **job), run(DENSE, **job, simulation__slow_gpus={3: 0.5})
    assert slow.step.breakdown_s["compute"] > 1.5 * healthy.step.breakdown_s["compute"]
    assert slow.optimizer.time_s == pytest.approx(healthy.optimizer.time_s, rel=0.02)


@pytest.mark.parametrize("lora_rank", ["auto", 16])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_offload_that_takes_more_memory_says_why(precision, lora_rank):
    job = ZERO1 | {"stack__name": "megatron", "training__precision": precision, "training__lora_rank": lora_rank}
    plain, offloaded = run(DENSE, **job), run(DENSE, **job, training__offload="optimizer")
    takes_more = offloaded.memory.needed_gib > plain.memory.needed_gib
    warned = any("more memory than the offload frees" in warning for warning in offloaded.warnings)
    assert takes_more == warned == (precision == "fp8" and lora_rank == "auto")


def test_adapters_on_a_loop_of_experts_get_a_warning():
    job = ZERO1 | {"stack__name": "megatron", "training__lora_rank": 16}
    adapted, spared = run(MOE, **job), run(MOE, **job, training__lora_targets="attention,mlp")
    assert [any("one by one" in warning for warning in one.warnings) for one in (adapted, spared)] == [True, False]


STATE_IN_THE_HOST = {"training__offload": "optimizer,weights", "training__recompute": "full"}


def test_the_cpus_sums_of_gradients_are_named_where_they_outweigh_the_link():
    def warned(**changes):
        return any("The CPU takes" in text for text in run(**STATE_IN_THE_HOST, **changes).warnings)

    assert warned(cluster__cpu_adam_gparams_per_s=0.1)
    assert not warned(cluster__cpu_adam_gparams_per_s=100, cluster__host_link_gb_per_s=1)


def test_sensitivity_varies_the_cpu_and_its_link_only_where_something_is_offloaded():
    keys = {"cluster.cpu_adam_gparams_per_s", "cluster.host_link_gb_per_s"}
    offloading, plain = (assumptions_of(small(**job), [])[0].keys() for job in (STATE_IN_THE_HOST, {}))
    assert keys <= offloading and keys.isdisjoint(plain)


@pytest.mark.parametrize(("model", "host_gib"), [("qwen3-235b-a22b", 256), ("llama-3.1-70b", 64)])
def test_to_fit_adds_gpus_where_the_host_is_full(model, host_gib):
    job = small(model, **STATE_IN_THE_HOST, cluster__gpus=8, cluster__host_memory_gib=host_gib)
    assert not planner.simulate(job).memory.fits_host
    assert any(way.result.fits for way in planner.advise(job))


def test_lora_says_where_it_takes_more_memory_or_time_than_full_training():
    job = {"training__precision": "fp8", "training__seq_len": 16384}
    full, adapted = run(DENSE, **job), run(DENSE, **job, training__lora_rank=16)
    assert adapted.memory.breakdown_gib["activations"] > full.memory.breakdown_gib["activations"]
    assert any("save their inputs in BF16" in text for text in adapted.warnings)
    in_part = run(DENSE, **job, training__lora_rank=16, training__lora_targets="attention")
    assert in_part.memory.breakdown_gib["activations"] < full.memory.breakdown_gib["activations"]
    assert not any("save their inputs in BF16" in text for text in in_part.warnings)
    full, adapted = run(DENSE, training__seq_len=512), run(DENSE, training__seq_len=512, training__lora_rank=16)
    assert adapted.step.time_s > full.step.time_s
    assert any("LoRA may be slower" in text for text in adapted.warnings)
