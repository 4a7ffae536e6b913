"""Every key moves the result, and in the direction that it does in a real framework."""

import json
import re
from functools import cache, reduce
from itertools import product
from pathlib import Path
from typing import get_args

import pytest
from hybrids import COMPRESSED, DELTANET, KDA
from jobs import DENSE, MLA, MOE, changed, run, small

import planner
from planner.files.tree import flattened
from planner.machine.collectives import Placement, transfer
from planner.machine.fabric import fabric_of
from planner.machine.kernels import Kernels
from planner.sim.timeline import timeline
from planner.spec.model import Model
from planner.spec.scenario import Cluster, Layout, Optimizer, SimulationSettings, Training
from planner.spec.search import KEYS, Search
from planner.spec.stack import FrameworkBehaviour, Supports, Switches
from planner.spec.system import System
from planner.spec.tuning import Tuning
from planner.studies.accuracy.fit.curves import with_curves
from planner.studies.frameworks.support import is_supported
from planner.workload.legality import legal_job
from planner.workload.ops import CollectiveKind, Routing

BASE = {"cluster__system": "b300", "training__micro_batch": 2, "layout__ep": 4, "optimizer__name": "muon"}
TIME, PEAK, ACTIVATIONS = "step.time_s", "memory.peak_gib", "memory.breakdown_gib.activations"
UPDATE, HOST = "optimizer.time_s", "step.breakdown_s.host"
TP, PP, CP = {"layout.tp": 2}, {"layout.pp": 2}, {"layout.cp": 2}
MEGATRON, FP8, DEEPEP = {"stack.name": "megatron"}, {"training.precision": "mxfp8"}, {"stack.dispatcher": "deepep"}
SHORT, LARGE = {"training.seq_len": 128}, {"training.seq_len": 32768}
FULL, TWO_UNITS = {"training.recompute": "full"}, {"cluster.domains_per_unit": 1, "layout.ep": 16}
PARAMS, ACTIVE, ATTENTION = "model.total_params", "model.active_params", "step.kernels_s.attention"
GQA, WINDOW = {"model": MOE}, {"model.window": 1024}
SPARSE = {"model.index_heads": 8, "model.index_dim": 64, "model.index_top_k": 512}
LORA = {"training.lora_rank": 16, "training.lora_targets": "attention"}
CPU_ADAM = {"optimizer.name": "adamw", "training.offload": "optimizer"}
LENGTHS = str(Path(__file__).with_name("document-lengths.csv"))
DISPATCHED = "step.communication.ep dispatch.sent_bytes_per_gpu"
WIDER = {"layers": 9, "hidden": 2560, "heads": 32, "head_dim": 192, "ffn": 9216, "vocab": 65536, "experts": 64}
WIDER |= {"expert_ffn": 2048, "shared_ffn": 2048, "q_rank": 1024, "kv_rank": 1024, "rope_dim": 128, "v_head_dim": 256}
WIDER_LINEAR = {"linear_heads": 32, "linear_key_dim": 256, "linear_value_dim": 256, "linear_conv": 8}
STAGE_TRAFFIC = "step.communication.pp send.sent_bytes_per_gpu"
EXTRAS = ("qkv_bias", "out_bias", "mlp_bias", "expert_bias", "router_bias", "attention_sinks", "shared_gate")

# key, value, the other keys that let it matter, the figures that must fall, and those that must rise
EFFECTS = [
    *((f"model.{key}", value, {}, [], [PARAMS, PEAK]) for key, value in WIDER.items()),
    *((f"model.{key}", True, {}, [], [PARAMS, PEAK]) for key in EXTRAS),
    ("model.kv_heads", 2, GQA, [PARAMS, ACTIVATIONS], []),
    ("model.qk_norm", "head", GQA, [], [PARAMS, ACTIVATIONS]),
    ("model.qk_norm", "layer", GQA | {"model.qk_norm": "head"}, [], [PARAMS]),
    ("model.norms_per_layer", 4, {}, [], [PARAMS, ACTIVATIONS]),
    ("model.gated", False, {}, [PARAMS, ACTIVATIONS], []),
    ("model.tied_embeddings", True, {}, [PARAMS, "memory.breakdown_gib.weights"], []),
    ("model.top_k", 8, {}, [], [ACTIVE, DISPATCHED]),
    ("model.dense_layers", 4, {}, [PARAMS, DISPATCHED], []),
    ("model.moe_pattern", "DM", {}, [PARAMS, DISPATCHED], []),
    ("model.expert_groups", 4, DEEPEP, [DISPATCHED], []),
    ("model.top_groups", 2, DEEPEP | {"model.expert_groups": 4}, [], [DISPATCHED]),
    ("model.window", 1024, {}, [ATTENTION], []),
    ("model.window_kind", "chunked", WINDOW, [ATTENTION], []),
    ("model.window_pattern", "WF", WINDOW, [], [ATTENTION]),
    *((key, 2 * value, SPARSE, [], [ATTENTION]) for key, value in SPARSE.items()),
    ("model.index_pattern", "FS", SPARSE, [PARAMS, ATTENTION], []),
    ("training.indexer_loss", "none", SPARSE, [ATTENTION], []),
    ("training.indexer_loss", "dense", SPARSE | LARGE, [], [ATTENTION]),
    *((f"model.{key}", value, {"model": KDA}, [], [PARAMS, PEAK]) for key, value in WIDER_LINEAR.items()),
    ("model.mixer_pattern", "A-", {}, [PARAMS, ATTENTION], []),
    ("model.mixers_alone", True, {"model.mixer_pattern": "A-"}, [PARAMS, DISPATCHED], []),
    ("model.linear_kind", "kda", {"model": DELTANET}, [], [ATTENTION, ACTIVATIONS]),
    ("model.linear_key_heads", 4, {"model": KDA}, [PARAMS], []),
    ("model.linear_gate_rank", 128, {"model": KDA}, [PARAMS], []),
    ("model.attention_gate", True, {}, [], [PARAMS, ACTIVATIONS]),
    ("model.expert_latent", 512, {}, [PARAMS, DISPATCHED], []),
    ("model.latent_norm", True, {"model.expert_latent": 512}, [], [PARAMS, ACTIVATIONS]),
    ("model.residual_streams", 4, PP, [], [ACTIVATIONS, STAGE_TRAFFIC]),
    ("model.residual_block", 2, PP, [], [ACTIVATIONS, STAGE_TRAFFIC]),
    ("model.compress_pattern", "WWWS", {"model": COMPRESSED}, [PARAMS, ATTENTION], []),
    ("model.sparse_compression", 16, {"model": COMPRESSED}, [ATTENTION], []),
    ("model.heavy_compression", 16, {"model": COMPRESSED}, [], [ATTENTION]),
    ("model.out_groups", 8, {"model": COMPRESSED}, [], [PARAMS]),
    ("model.out_rank", 1024, {"model": COMPRESSED}, [], [PARAMS]),
    ("training.seq_len", 8192, {}, [], [TIME, PEAK]),
    ("training.global_batch", 128, {}, [], [TIME]),
    ("training.micro_batch", 1, {}, [ACTIVATIONS], [TIME]),
    ("training.tokens", "2B", {"training.tokens": "1B"}, [], ["run.days", "run.cost_usd"]),
    ("training.document_len", 512, {}, ["step.kernels_s.attention"], []),
    ("training.lora_rank", 16, {"training.lora_targets": "attention"}, [PEAK, UPDATE, "step.kernels_s.experts"], []),
    ("training.lora_rank", 64, LORA, [], ["model.trained_params", "memory.breakdown_gib.optimizer"]),
    ("training.lora_targets", "attention,experts", LORA, [], [TIME, ACTIVATIONS, "model.trained_params"]),
    ("training.frozen_dtype", "fp8", LORA, ["memory.breakdown_gib.weights"], []),
    ("training.frozen_dtype", "fp32", LORA, [], ["memory.breakdown_gib.weights"]),
    ("training.offload", "activations", {}, [ACTIVATIONS], [TIME, "memory.host_gib"]),
    ("training.offload", "optimizer", {"optimizer.name": "adamw"}, [PEAK], [UPDATE, "memory.host_gib"]),
    ("training.offload", "optimizer,weights", CPU_ADAM, ["memory.breakdown_gib.weights"], ["step.link_busy_s.to_host"]),
    ("training.offload_fraction", 0.5, CPU_ADAM, [UPDATE, "memory.host_gib"], [PEAK]),
    ("layout.sharding", "zero2", {"layout.sharding": "zero1"}, ["memory.breakdown_gib.gradients"], [TIME]),
    ("training.document_sigma", 1, {"training.document_len": 512}, [], [ATTENTION, "step.breakdown_s.dp"]),
    ("training.document_lengths", LENGTHS, {}, [ATTENTION], []),
    ("training.precision", "fp8", LARGE, ["step.kernels_s.gemm", ACTIVATIONS], ["step.kernels_s.memory_bound"]),
    ("training.precision", "nvfp4", FP8 | LARGE, [ACTIVATIONS], []),
    ("training.expert_forward_precision", "nvfp4", {"model.expert_ffn": 8192} | FP8, ["step.kernels_s.experts"], []),
    ("training.recompute", "full", {"training.recompute": "per-op"}, [ACTIVATIONS], ["step.breakdown_s.recompute"]),
    *(
        ("training.recompute", value, {}, [ACTIVATIONS], ["step.breakdown_s.recompute"])
        for value in ("per-op", ["attention"], ["mla_up_proj"], ["layernorm"], ["moe_act"], ["moe"], ["mlp"])
    ),
    ("training.recompute_layers", 3, FULL, ["step.breakdown_s.recompute"], [ACTIVATIONS]),
    ("training.routing", "balanced", LARGE, [TIME], []),
    ("training.routing", 2, LARGE, [], [TIME, ACTIVATIONS]),
    ("training.mtp_layers", 1, {}, [], [TIME, PEAK]),
    ("layout.tp", 2, {}, [ACTIVATIONS], ["step.breakdown_s.tp"]),
    ("layout.pp", 2, {}, [], ["step.breakdown_s.bubble"]),
    ("layout.vpp", 2, PP | LARGE, ["step.breakdown_s.bubble"], ["step.communication.pp send.calls"]),
    ("layout.cp", 2, {}, [ACTIVATIONS], ["step.link_busy_s.nvlink"]),
    ("layout.ep", 16, {}, ["memory.breakdown_gib.gathered"], ["step.breakdown_s.ep"]),
    ("layout.etp", 2, {}, ["memory.breakdown_gib.gathered"], ["step.breakdown_s.tp"]),
    ("layout.sharding", "zero1", {}, ["step.communication.dense gather.calls"], ["memory.breakdown_gib.weights"]),
    ("layout.sharding", "ddp", {"layout.sharding": "zero1"}, [], ["memory.breakdown_gib.optimizer"]),
    ("layout.dense_shard", 8, {}, ["step.communication.dense gather.alone_s"], [PEAK]),
    ("layout.expert_shard", 2, {}, [], ["memory.breakdown_gib.weights", UPDATE]),
    ("layout.mesh", "shared", CP | {"layout.ep": 8}, [], ["mesh.min_gpus", "step.breakdown_s.ep"]),
    ("layout.expert_split", "rows", {}, [], ["optimizer.expert_all_to_all_bytes_per_gpu"]),
    ("layout.reshard_after_forward", False, {}, ["step.communication.dense gather.calls"], [PEAK]),
    ("layout.schedule", "gpipe", PP, [], [ACTIVATIONS]),
    ("layout.stage_layers", [7, 1], PP, [], [TIME]),
    ("layout.microbatches_per_flush", 1, PP, [ACTIVATIONS], ["step.breakdown_s.bubble"]),
    ("layout.sequence_parallel", False, TP, [], [ACTIVATIONS]),
    ("layout.cp_mode", "ring", CP, [ACTIVATIONS], ["step.link_busy_s.nvlink"]),
    ("layout.cp_mode", "all-to-all", CP, [ACTIVATIONS], ["step.breakdown_s.cp"]),
    ("optimizer.name", "adamw", {}, [UPDATE], ["memory.breakdown_gib.optimizer"]),
    ("optimizer.state_dtype", "bf16", {}, ["memory.breakdown_gib.optimizer"], []),
    ("optimizer.master_dtype", "bf16", {}, ["memory.breakdown_gib.weights"], []),
    ("optimizer.distribution", "redundant", {}, [], [UPDATE]),
    ("optimizer.ns_steps", 10, {}, [], [UPDATE]),
    ("optimizer.ns_variant", "gram", {"model.expert_ffn": 512}, [UPDATE], []),
    ("optimizer.in_flight", 1, {}, [], [UPDATE]),
    ("optimizer.fuse_gate_up", True, {}, [], ["optimizer.expert_ns_flops"]),
    ("optimizer.share_across_replicas", True, {"layout.expert_shard": 1}, ["optimizer.compute_s"], []),
    ("optimizer.per_head", False, {}, [], ["optimizer.all_to_all_bytes_per_gpu"]),
    ("optimizer.layers_per_task", 1, {}, [], ["optimizer.compute_s"]),
    ("stack.dispatcher", "deepep", {}, ["step.breakdown_s.ep"], []),
    ("stack.dispatcher", "hybridep", DEEPEP | SHORT, [TIME], []),
    *(("stack.attention", name, {}, [], ["step.kernels_s.attention"]) for name in ("flash2", "flex")),
    ("stack.attention", "unfused", {}, [], [TIME, ACTIVATIONS]),
    ("stack.loss", "full", LARGE, [], [TIME, ACTIVATIONS]),
    ("stack.loss", "chunked", LARGE, [ACTIVATIONS], []),
    ("stack.cuda_graphs", "partial", SHORT | MEGATRON, [HOST], []),
    ("stack.cuda_graphs", "full", SHORT | MEGATRON | {"stack.cuda_graphs": "partial"}, [HOST], []),
    ("stack.ep_overlap", True, LARGE, ["step.breakdown_s.ep"], []),
    ("stack.ep_overlap", True, LARGE | MEGATRON, ["step.breakdown_s.ep"], []),
    ("stack.tp_overlap", True, TP | LARGE, ["step.breakdown_s.tp"], []),
    ("stack.dp_overlap", False, {}, [], ["step.breakdown_s.dp"]),
    ("stack.dp_overlap", False, {"layout.sharding": "zero1"}, [], [TIME]),
    ("stack.compile", False, {}, [], [TIME, ACTIVATIONS]),
    ("stack.fused_moe", True, MEGATRON, [TIME], []),
    ("training.capacity_factor", 1.0, {"training.routing": 2.0}, [TIME, ACTIVATIONS], []),
    ("stack.paged_stash", True, {"stack.cuda_graphs": "full"}, [ACTIVATIONS], []),
    ("stack.fp8_swiglu_input", True, {}, [ACTIVATIONS], []),
    ("stack.fp8_attention", True, {}, ["step.kernels_s.attention"], []),
    ("stack.grad_dtype", "bf16", {}, ["step.communication.dense reduce-scatter.sent_bytes_per_gpu"], []),
    ("stack.gather_dtype", "fp8", FP8, ["step.communication.dense gather.sent_bytes_per_gpu"], []),
    ("stack.habits.ep_overlap_by", "microbatches", {"stack.ep_overlap": True}, [], [ACTIVATIONS]),
    ("simulation.slow_gpus", {"3": 0.5}, LARGE, [], [TIME]),
    ("simulation.slow_nics", {"3": 0.1}, {}, [], ["step.breakdown_s.dp"]),
    ("simulation.slow_nvlinks", {"3": 0.1}, {}, [], [TIME]),
    ("simulation.hot_expert", 6, LARGE, [], [TIME, PEAK]),
    ("cluster.system", "h100", {}, ["memory.capacity_gib"], [TIME]),
    ("cluster.gpus", 32, {}, [TIME, PEAK], []),
    ("cluster.nic_gbps", 100, {}, [], [TIME]),
    ("cluster.oversubscription", 4, TWO_UNITS, [], [TIME]),
    ("cluster.gpus_per_domain", 4, {"layout.ep": 8}, [], ["step.breakdown_s.ep"]),
    ("cluster.scale_up", "mesh", {}, [], ["step.breakdown_s.ep"]),
    ("cluster.usd_per_gpu_hour", 99, {"training.tokens": "1B"}, [], ["run.cost_usd"]),
]


def figure(result, path):
    return reduce(dict.__getitem__, path.split("."), result.to_dict())


@cache
def with_setting(setting):
    return changed(small(MLA, **BASE), json.loads(setting))


@pytest.mark.parametrize(("key", "value", "setting", "falls", "rises"), EFFECTS, ids=str)
def test_the_effect_of_a_key(key, value, setting, falls, rises):
    before, after = with_setting(json.dumps(setting)), changed(small(MLA, **BASE), setting | {key: value})
    assert [path for path in falls if figure(after, path) >= figure(before, path)] == []
    assert [path for path in rises if figure(after, path) <= figure(before, path)] == []


def test_no_key_is_missing_from_the_table_of_effects():
    tables = {
        "model": Model,
        "cluster": Cluster,
        "training": Training,
        "layout": Layout,
        "optimizer": Optimizer,
        "stack": Switches,
        "simulation": SimulationSettings,
    }
    keys = {f"{name}.{key}" for name, table in tables.items() for key in table.model_fields}
    words, tested_below = (
        {"model.name", "model.description", "model.source"},
        {"model.context_len", "model.checkpoint_mtp_layers", "model.left_out", "simulation.unfolded"},
    )
    assert keys - {row[0] for row in EFFECTS} == words | tested_below


def test_unfolded_simulates_every_rank():
    job = {"cluster__gpus": 2, "training__global_batch": 2}
    assert [len(timeline(small(DENSE, **job, simulation__unfolded=on))) for on in (False, True)] == [1, 2]


@pytest.mark.thorough
def test_every_figure_of_a_profile_moves_some_result():
    settings = [
        {"stack.loss": "full", "stack.attention": "unfused", "stack.compile": False, "training.precision": "nvfp4"},
        MEGATRON
        | SHORT
        | FP8
        | TP
        | FULL
        | {"model.expert_bias": True, "stack.dispatcher": "hybridep", "stack.ep_overlap": True},
        DEEPEP | FULL | {"stack.loss": "chunked", "stack.ep_overlap": True, "model.head_dim": 32, "cluster.gpus": 32},
        TWO_UNITS | {"training.tokens": "1B"},
        {"layout.sharding": "zero1", "cluster.gpus": 128, "training.global_batch": 256},
        MEGATRON | {"stack.attention": "flash2", "layout.pp": 2},
        {"stack.name": "torchtitan", "stack.loss": "chunked", "training.micro_batch": 4},
        CP | {"stack.cuda_graphs": "full", "training.routing": "balanced", "stack.habits.graph_capacity_factor": 2.0},
        MEGATRON | FP8 | PP | {"layout.sharding": "zero1", "stack.gather_dtype": "fp8"},
        MEGATRON | {"layout.sharding": "zero1", "optimizer.name": "adamw", "optimizer.state_dtype": "bf16"},
        PP | {"layout.dense_shard": 4},
        {"layout.dense_shard": 4, "training.global_batch": 128, "training.routing": "untrained"},
        DEEPEP | FP8 | {"stack.cuda_graphs": "full", "stack.paged_stash": True},
        DEEPEP | {"stack.cuda_graphs": "full", "stack.ep_overlap": True},
        MEGATRON | FP8 | {"layout.sharding": "ddp"},
        MEGATRON | DEEPEP | {"cluster.system": "gb300", "layout.ep": 8},
        DEEPEP | {"training.routing": "balanced"},
        CPU_ADAM | {"layout.sharding": "zero1", "training.offload": "optimizer,activations"},
        CP | {"model": KDA} | SPARSE,
    ]
    scenario = small(MLA, **BASE)
    bases = [changed(scenario, setting) for setting in settings]
    tables = {"cluster": System, "stack.habits": FrameworkBehaviour, "stack.tuning": Tuning}
    idle = []
    for key in (f"{name}.{key}" for name, table in tables.items() for key in table.model_fields):
        for setting, base in zip(settings, bases, strict=True):
            old = reduce(getattr, key.replace("cluster", "system").split("."), base.scenario)
            new = not old if isinstance(old, bool) else old // 2 or 2 if isinstance(old, int) else old
            new = (old + 1 if old == 1 else old * 0.7) if isinstance(old, float) else new
            if new != old and key != "cluster.nvlink_gpus":
                result = changed(scenario, setting | {key: new}).to_dict()
                if result | {"scenario": None} != base.to_dict() | {"scenario": None}:
                    break
        else:
            idle.append(key.rpartition(".")[2])
    words = ["description", "like", "sources", "precisions", "network", "networks", "curves", "ep_overlap_by"]
    words += ["vendor", "scale_up"]
    assert set(idle) == {*words, "nvlink_gpus", "anchors"}


@pytest.mark.parametrize(
    ("key", "value", "changes"),
    [
        ("precisions", ["bf16"], {"training__precision": "fp8"}),
        ("nvlink_gpus", 4, {}),
        ("vendor", "amd", {"stack__dispatcher": "hybridep"}),
    ],
)
def test_a_figure_that_moves_no_result_decides_what_is_legal(key, value, changes):
    small(**changes)
    with pytest.raises(planner.ScenarioError, match=f"does not (have it|run on)|cluster.{key}"):
        small(**changes, cluster={"system": "h100", "gpus": 16, key: value})


def test_every_constant_of_a_curve_moves_some_price():
    def prices(system):
        kernels, fabric, routing = Kernels(system), fabric_of(system, 64), Routing(64, 4)
        gemms = product(system.curves.gemm, (False, True))
        attentions = product(("bf16", "fp8"), (False, True), (False, True))
        collectives = product(get_args(CollectiveKind), (Placement(8, 8, 8), Placement(32, 8, 32)))
        return [
            *(kernels.grouped_gemm_s(4096, 4096, 4096, dtype, 8, 2, looped) for dtype, looped in gemms),
            *(kernels.attention_s(1e12, 2048, *kind) for kind in attentions),
            *(kernels.newton_schulz_s(1024, 1024, 1, 1e12, symmetric) for symmetric in (False, True)),
            *(
                transfer(system.curves, fabric, c, 1e8, at, routing if c == "dispatch" else None)
                for c, at in collectives
            ),
        ]

    system = small(cluster__system="b300").system
    constants, before = flattened(system.curves.model_dump(exclude={"attention_kernels"})), prices(system)
    idle = {key for key, old in constants.items() if prices(with_curves(system, {key: 0.9 * old or 1})) == before}
    only_for_nvlink = {key for key in constants if key.startswith("network.") and key.endswith(".few_peers")}
    assert idle == only_for_nvlink | {"nvlink.send.hop_us", "network.send.hop_us"}
    warned = run(DENSE, cluster__curves=with_curves(system, dict.fromkeys(idle, 0.5)).curves.model_dump()).warnings
    assert set(re.findall(r"cluster\.curves\.([\w.]+)", " ".join(warned))) == idle


def test_every_key_of_supports_bars_some_layout():
    barred = {
        "sharding": (["zero1"], {}),
        "schedule": (["gpipe"], PP),
        "recompute": (["full"], {}),
        "two_replica_counts": (False, {"layout.dense_shard": 8}),
        "pipelined_fsdp": (False, PP),
        "muon_with_fsdp": (False, {}),
        "limits_of": ("torchtitan", {"layout.etp": 2}),
    }
    assert barred.keys() == Supports.model_fields.keys() - {"token_chunks"}  # which is of a switch, and no layout
    for key, (value, setting) in barred.items():
        both = (setting, setting | {f"stack.supports.{key}": value})
        jobs = [legal_job(planner.load(small(MLA, **BASE).written, overrides)) for overrides in both]
        assert list(map(is_supported, jobs)) == [True, False], key


def test_every_key_of_search_binds_the_answer():
    pins = dict.fromkeys(("tp", "pp", "vpp", "cp", "ep", "etp", "expert_shard", "micro_batch"), 2)
    pins |= {"dense_shard": 4, "sharding": "fsdp", "schedule": "gpipe", "recompute": "full", "mesh": "shared"}
    pins |= {"cp_mode": "ring", "sequence_parallel": False, "expert_split": "rows", "reshard_after_forward": True}
    assert {*pins, "offload", "headroom", "budget", "gap"} == Search.model_fields.keys()
    found = planner.search(small(cluster__gpus=32, search=pins | {"headroom": 0.5}))
    assert found.limit_gib == found.scenario.system.memory_gib / 2
    assert {axis: figure(found.best[0], f"scenario.{KEYS[axis]}") for axis in pins} == pins
    free = {key: value for key, value in pins.items() if key not in ("micro_batch", "recompute")}
    counts = [planner.search(small(cluster__gpus=32, search=free | {"budget": n})).simulated for n in (1, 3)]
    assert counts == [1, 3]


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"optimizer__ns_steps": 3}, "optimizer.ns_steps: no effect with AdamW."),
        ({"layout__cp_mode": "ring"}, "layout.cp_mode: no effect with cp = 1."),
        (
            {"stack__tuning__scan_efficiency": 2},
            "stack.tuning.scan_efficiency: no effect with a model that has no linear layers.",
        ),
        (
            {"stack__tuning__sparse_attention_efficiency": 0.5},
            "stack.tuning.sparse_attention_efficiency: no effect with a model that has no sparse attention.",
        ),
        ({"stack__dispatcher": "deepep"}, "stack.dispatcher: no effect with ep = 1."),
        ({"training__recompute": ["moe"]}, "recomputing moe: no effect with a dense model."),
        ({"stack__tp_overlap": True}, "stack.tp_overlap: no effect with tp = 1."),
        ({"layout__expert_shard": 4}, "layout.expert_shard: no effect with a dense model."),
        ({"layout__expert_split": "experts"}, "layout.expert_split: no effect with a dense model."),
        ({"layout__microbatches_per_flush": 2}, "layout.microbatches_per_flush: no effect with pp = 1."),
        ({"layout__sharding": "ddp", "stack__gather_dtype": "fp32"}, "stack.gather_dtype: no effect with ddp."),
        (
            {"layout": {"sharding": "zero1", "dense_shard": 1}, "stack__gather_dtype": "fp32"},
            "stack.gather_dtype: no effect with zero1 over one rank.",
        ),
        ({"layout__stage_layers": [8]}, "layout.stage_layers: no effect with pp = 1."),
        ({"layout__schedule": "interleaved"}, "layout.schedule: no effect with pp = 1."),
        ({"model__context_len": 1024}, "training.seq_len = 4096 is longer than the model's context of 1024."),
        (
            {"model__checkpoint_mtp_layers": 1},
            "The model has multi-token prediction (MTP) layers, which are counted only with training.mtp_layers = 1.",
        ),
        ({"model__left_out": ["dropout"]}, "The model has dropout, whose time and masks are not counted."),
    ],
)
def test_a_key_that_cannot_matter_gets_a_warning(changes, warning):
    assert run(DENSE).warnings == run(DENSE, stack__name="megatron").warnings == []
    assert [text for text in run(DENSE, **changes).warnings if "published" not in text] == [warning]


@pytest.mark.parametrize(
    ("key", "value", "setting", "idle"),
    [
        ("layout.mesh", "shared", {}, True),
        ("layout.mesh", "shared", {"layout.ep": 1, "layout.dense_shard": 4}, False),
        ("layout.expert_split", "rows", {"layout.expert_shard": 1}, True),
        ("layout.microbatches_per_flush", 1, {"layout.schedule": "gpipe"}, False),
        ("training.recompute_layers", 6, FULL | PP, True),
        ("training.recompute_layers", 3, FULL | PP, False),
        ("optimizer.share_across_replicas", True, {"layout.sharding": "ddp"}, True),
        ("stack.ep_overlap", True, MEGATRON | {"training.global_batch": 32}, True),
        ("stack.compile", True, {"stack.name": "automodel"}, True),
        ("stack.compile", True, GQA | {"stack.name": "automodel", "training.recompute": "per-op"}, False),
        ("cluster.oversubscription", 4, {}, True),
        ("cluster.oversubscription", 4, TWO_UNITS, False),
        (
            "simulation.slow_nics",
            {"1": 0.1},
            {"cluster.gpus": 4, "training.global_batch": 8, "simulation.unfolded": True},
            True,
        ),
    ],
    ids=str,
)
def test_a_key_is_said_to_have_no_effect_only_where_it_has_none(key, value, setting, idle):
    before, after = with_setting(json.dumps(setting)), changed(small(MLA, **BASE), setting | {key: value})
    assert all(figure(before, path) == figure(after, path) for path in (TIME, PEAK, "step.communication")) == idle
    assert any(text.startswith(f"{key}: no effect") for text in after.warnings) == idle


def test_activations_are_those_of_korthikanti_et_al():
    """34·s·b·h bytes a layer, less the two dropout masks; over tp with sequence parallelism (arXiv 2205.05198)."""
    gpt = {"hidden": 4096, "heads": 32, "ffn": 16384, "gated": False, "vocab": 256}

    def per_layer(**layout):
        sizes = [
            run(gpt | {"layers": n}, stack__name="megatron", layout={"sharding": "zero1"} | layout) for n in (10, 20)
        ]
        return (figure(sizes[1], ACTIVATIONS) - figure(sizes[0], ACTIVATIONS)) / 10 * 2**30 / 4096**2

    assert per_layer() == pytest.approx(32, rel=0.01)
    assert per_layer(tp=4) == pytest.approx(32 / 4, rel=0.01)
    assert per_layer(tp=4, sequence_parallel=False) == pytest.approx(8 + 24 / 4, rel=0.01)


def test_zero1_keeps_megatrons_bytes_for_each_parameter():
    result = run(DENSE, stack__name="megatron", layout__sharding="zero1")
    held = [
        result.memory.breakdown_gib[name] * 2**30 / result.model.total_params
        for name in ("weights", "gradients", "optimizer")
    ]
    assert held == pytest.approx([2, 4, 12 / 16])


def test_tensor_parallelism_sends_what_megatron_does():
    """Two all-reduces forward and two backward in each layer, and one each for the embedding and the head."""
    traffic = run(DENSE, stack__name="megatron", layout={"tp": 4, "sequence_parallel": False}).step.communication[
        "tp all-reduce"
    ]
    assert traffic.calls == 16 * (8 * 4 + 2)
    assert traffic.sent_bytes_per_gpu == pytest.approx(traffic.calls * 4096 * 2048 * 2 * 2 * 3 / 4)


def test_one_slow_gpu_sets_the_pace_for_all():
    scenario = small(DENSE, training__seq_len=32768)
    slowed = changed(scenario, {"simulation.slow_gpus.5": 0.8}).step.time_s / planner.simulate(scenario).step.time_s
    assert slowed == pytest.approx(1 / 0.8, rel=0.02)


def test_under_a_pipeline_mtp_gives_the_last_stage_an_embedding_table_and_adds_its_gradients():
    def last_stage(**changes):
        layout = {"pp": 2, "sharding": "ddp", "stage_layers": [0, 8]}
        result = run(DENSE, layout=layout, training__mtp_layers=1, **changes)
        assert result.memory.stage == 1 and "pp twin gradients" in result.step.communication
        return result.memory.breakdown_gib["weights"] * 2**30

    assert last_stage() - last_stage(model__tied_embeddings=True) == pytest.approx(2 * DENSE["vocab"] * DENSE["hidden"])


@pytest.mark.parametrize("mode", ["all-gather", "ring"])
def test_sparse_attention_moves_only_latents_and_never_expands_other_ranks_keys(mode):
    sparse = MLA | {"index_heads": 8, "index_dim": 64, "index_top_k": 512}
    one, four = (run(sparse, layout={"cp": cp, "cp_mode": mode}, training__micro_batch=cp).step for cp in (1, 4))
    assert four.executed_flops_per_gpu == pytest.approx(one.executed_flops_per_gpu)
    traffic = four.communication["cp ring" if mode == "ring" else "cp reduce-scatter"]
    latents = 3 * 4096 * (MLA["kv_rank"] + MLA["rope_dim"]) * 2 * MLA["layers"] * 4  # of three ranks, in 4 microbatches
    assert traffic.sent_bytes_per_gpu == pytest.approx(latents * (3 if mode == "ring" else 1))


def test_all_gather_cp_saves_only_a_ranks_own_keys_and_values():
    def kept(mode, layers):
        memory = run(DENSE | {"layers": layers}, layout={"cp": 8, "cp_mode": mode}).memory
        return memory.breakdown_gib["activations"]

    assert kept("all-gather", 16) - kept("all-gather", 8) == pytest.approx(kept("ring", 16) - kept("ring", 8))


def test_recomputing_fused_attention_frees_only_its_softmax_statistics():
    def freed(layers):
        memories = (run(DENSE | {"layers": layers}, training__recompute=r).memory for r in ("none", ["attention"]))
        whole, less = (memory.breakdown_gib["activations"] * 2**30 for memory in memories)
        return whole - less

    assert freed(16) - freed(8) == pytest.approx(8 * 4096 * DENSE["heads"] * 4)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"cluster__nic_gbps": 25}, "H100 with nic_gbps = 25"),
        ({"layout": {"pp": 2, "schedule": "dualpipe"}, "stack__name": "megatron"}, "megatron has no dualpipe"),
        ({"layout__pp": 2, "stack__supports": {"schedule": ["gpipe"]}}, "custom has no 1f1b"),
        ({"layout__sharding": "zero1", "training__precision": "fp8", "cluster__memory_gib": 9}, "fp8-param-gather"),
    ],
)
def test_an_answer_that_rests_on_something_unusual_says_so(changes, warning):
    assert warning in " ".join(run(DENSE, **changes).warnings)
