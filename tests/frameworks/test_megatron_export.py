"""The Megatron script, through bash, Megatron's own parser and checks, and its rank groups."""

import os
import subprocess
import sys
from importlib.metadata import version
from itertools import dropwhile
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
from framework_plans import exported, our_groups, plan
from megatron.core import parallel_state, utils
from megatron.core.distributed.fsdp.mcore_adapter_v2 import FullyShardedDataParallelV2
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer import transformer_config
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training import argument_utils, arguments
from oracle_sharding import fake_world
from random_plans import launchable_job

from planner.studies.frameworks.limits import unsupported_parts
from planner.studies.frameworks.megatron.script import TARGET
from planner.workload.legality import legal_job
from planner.workload.params import cached_weight_bytes

MEGATRON = "stack.name=megatron "
ZERO1 = MEGATRON + "layout.sharding=zero1 "
MUON = "optimizer.name=muon optimizer.fuse_gate_up=true "
PLANS = [
    ("composer-2.5", ""),
    ("composer-2.5-h100", ""),
    ("one-node", "layout.mesh=shared cluster.gpus=16"),
    (
        "deepseek-v3",
        ZERO1
        + "cluster.system=gb300 cluster.gpus=256 training.global_batch=2048 layout.pp=4 layout.vpp=4 layout.ep=32 "
        "training.precision=mxfp8 training.mtp_layers=1 training.recompute=mla_up_proj,moe_act stack.fused_moe=true "
        "stack.dispatcher=hybridep stack.ep_overlap=true stack.cuda_graphs=full optimizer.state_dtype=bf16",
    ),
    ("deepseek-v3.2", ZERO1 + MUON + "layout.ep=8 layout.cp=2 layout.pp=2 training.precision=fp8-block"),
    ("gpt-oss-20b", MEGATRON + "layout.ep=4 layout.tp=2 layout.dense_shard=8 layout.expert_shard=4"),
    (
        "mixtral-8x7b",
        ZERO1 + "layout.tp=2 layout.cp=2 layout.ep=2 layout.etp=2 layout.pp=2 layout.cp_mode=ring layout.dense_shard=4 "
        "layout.expert_shard=2 stack.cuda_graphs=partial stack.attention=flash3 stack.grad_dtype=bf16",
    ),
    (
        "llama-3.1-8b",
        ZERO1 + "layout.pp=4 layout.vpp=2 layout.stage_layers=[0,5,5,5,6,6,5,0] training.global_batch=72 "
        "training.recompute=full training.recompute_layers=2 training.precision=fp8 stack.gather_dtype=fp8",
    ),
    (
        "qwen3-0.6b",
        MEGATRON + "layout.sharding=ddp training.precision=fp16 training.document_len=512 training.tokens=1B",
    ),
    ("qwen3-30b-a3b", ZERO1 + "layout.ep=8 layout.pp=2 layout.schedule=dualpipe-v"),
    (
        "qwen3-30b-a3b",
        ZERO1 + "cluster.system=b300 layout.ep=8 training.precision=mxfp8 training.recompute=none stack.fused_moe=true "
        "stack.dispatcher=hybridep stack.cuda_graphs=full stack.paged_stash=true training.capacity_factor=1.25",
    ),
    ("qwen3-30b-a3b", ZERO1 + "layout.ep=8 training.capacity_factor=1.25 training.routing=untrained"),
    ("qwen3-30b-a3b", ZERO1 + "layout.ep=8 training.capacity_factor=1.25 stack.cuda_graphs=partial"),
    ("moonlight-16b-a3b", ZERO1 + MUON + "cluster.system=b300 layout.ep=8 training.precision=mxfp8"),
]


def _fused_adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad):
    """Megatron reads only the signature."""


@pytest.fixture(autouse=True)
def gpu_libraries(monkeypatch):
    """Megatron's checks ask which GPU and which Transformer Engine it has: answer with recent ones."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(major=9, minor=0))
    monkeypatch.setattr(utils, "get_te_version", lambda: utils.PkgVersion("2.19.0"))
    monkeypatch.setattr(transformer_config, "_validate_dsa_kernel_backend_dependencies", MagicMock())
    for module, prefix in ((moe_utils, "fused_"), (rope_utils, "fused_apply_rotary")):
        for name in (name for name, kernel in vars(module).items() if name.startswith(prefix) and kernel is None):
            monkeypatch.setattr(module, name, MagicMock())
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.optimizers", SimpleNamespace(FusedAdam=_fused_adam))


def words_of(script):
    """What bash hands to torchrun, and the variable that the script exports for it."""
    fake = 'torchrun() { printf "%s\\0" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"; }\n'
    variables = os.environ | {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(
        ["bash", "-eu"], input=fake + script, text=True, capture_output=True, env=variables, check=True
    )
    return done.stdout.split("\0")[:-1]


def parsed(script, monkeypatch):
    """The arguments and the checked configuration, on the world that the script's own torchrun line starts."""
    connections, *words = words_of(script)
    nodes = int(words[words.index("--nnodes") + 1]) if "--nnodes" in words else 1
    monkeypatch.setenv("WORLD_SIZE", str(nodes * int(words[words.index("--nproc-per-node") + 1])))
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", connections)
    monkeypatch.setattr(sys, "argv", list(dropwhile(lambda word: not word.startswith("pretrain_"), words)))
    args = arguments.validate_args(arguments.parse_args())
    config = argument_utils.pretrain_cfg_container_from_args(args)
    config.finalize()
    if args.use_megatron_fsdp and args.megatron_fsdp_version == 2:
        layer = MagicMock(modules=lambda: [MagicMock(MoELayer)])
        groups = SimpleNamespace(dp_cp=1, expt_dp=1, ep=MagicMock(size=lambda: args.expert_model_parallel_size))
        FullyShardedDataParallelV2._validate_config(config.model.transformer, config.ddp, layer, groups, False)
    return args, config


def test_the_version_is_the_one_named():
    assert version("megatron-core") == TARGET.version


@pytest.mark.parametrize(("source", "settings"), PLANS)
def test_the_arguments_hold_the_plan(source, settings, monkeypatch):
    script, job = exported(plan(source, settings), "megatron")
    args, config = parsed(script, monkeypatch)
    model, layout, training, built = (
        job.scenario.model,
        job.scenario.layout,
        job.scenario.training,
        config.model.transformer,
    )
    assert args.global_batch_size // (args.micro_batch_size * args.data_parallel_size) == job.microbatches
    assert (args.seq_length, args.micro_batch_size) == (training.seq_len, training.micro_batch)
    assert (built.num_layers, built.hidden_size, built.num_query_groups) == (
        model.layers,
        model.hidden,
        model.key_heads,
    )
    assert (built.num_moe_experts or 0, built.virtual_pipeline_model_parallel_size or 1) == (model.experts, layout.vpp)
    if model.experts:
        assert built.moe_layer_freq == [int(model.is_moe(layer)) for layer in range(model.layers)]
    if layout.pp > 1:
        chunks = [
            built.pipeline_model_parallel_layout.layout[i % layout.pp][i // layout.pp]
            for i in range(layout.pp * layout.vpp)
        ]
        assert tuple(sum(part.name == "decoder" for part in chunk) for chunk in chunks) == layout.stage_layers


@pytest.mark.parametrize(("source", "settings"), PLANS)
def test_rank_generator_gives_our_groups(source, settings, monkeypatch):
    script, job = exported(plan(source, settings), "megatron")
    args, _ = parsed(script, monkeypatch)
    tp, cp, pp = args.tensor_model_parallel_size, args.context_parallel_size, args.pipeline_model_parallel_size
    etp, ep, order = args.expert_tensor_parallel_size, args.expert_model_parallel_size, "tp-cp-ep-dp-pp"
    dense = parallel_state.RankGenerator(tp=tp, ep=1, dp=args.data_parallel_size, pp=pp, cp=cp, order=order)
    expert = parallel_state.RankGenerator(
        tp=etp, ep=ep, dp=args.world_size // (etp * ep * pp), pp=pp, cp=1, order=order
    )
    theirs = {axis: dense.get_ranks(axis) for axis in ("tp", "cp", "dp", "pp")}
    theirs |= {"etp": expert.get_ranks("tp"), "ep": expert.get_ranks("ep")} if args.num_experts else {}
    assert {axis: sorted(groups) for axis, groups in theirs.items()} == {axis: our_groups(job, axis) for axis in theirs}


@pytest.mark.parametrize(("source", "settings"), [PLANS[0], PLANS[5], PLANS[6]])
def test_its_process_groups_shard_as_ours_do(source, settings, monkeypatch):
    script, job = exported(plan(source, settings), "megatron")
    args, config = parsed(script, monkeypatch)
    rank, state = job.mesh.gpus - 11, parallel_state
    with fake_world(args.world_size, rank):
        state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=config.ddp.num_distributed_optimizer_instances,
            expert_num_distributed_optimizer_instances=config.ddp.expert_num_distributed_optimizer_instances,
            create_gloo_process_groups=False,
        )
        groups = {
            "dense_shard": state.get_data_parallel_group(with_context_parallel=True, partial_data_parallel=True),
            "expert_shard": state.get_expert_data_parallel_group(partial_expert_data_parallel=True),
            "expert_replicas": state._INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP,
            "dense_replicas": state._INTER_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP,
        }
        theirs = {axis: dist.get_process_group_ranks(group) for axis, group in groups.items()}
        state.destroy_model_parallel()
    assert theirs == {axis: job.mesh.groups[axis].members(rank) for axis in theirs}


def test_a_shared_mesh_has_other_ep_groups_and_the_export_says_so():
    job = legal_job(plan("one-node", "layout.mesh=shared cluster.gpus=16"))
    theirs = parallel_state.RankGenerator(tp=1, ep=8, dp=2, pp=1, cp=1, order="tp-cp-ep-dp-pp").get_ranks("ep")
    assert theirs != our_groups(job, "ep")
    assert "layout.mesh" in [part.key for part in unsupported_parts(job, "megatron")]


@pytest.mark.parametrize(
    ("key", "settings", "refusal"),
    [
        ("layout.dense_shard", ZERO1 + "layout.dense_shard=8", "can only differ"),
        ("layout.tp", MEGATRON + "layout.tp=2 layout.dense_shard=8", "tensor_model_parallel_size=2"),
        (
            "training.precision",
            MEGATRON + "layout.dense_shard=8 training.precision=fp8 stack.gather_dtype=fp8",
            "MXFP8",
        ),
        ("optimizer.per_head", MEGATRON + MUON + "optimizer.distribution=owner", "per_head"),
        ("stack.ep_overlap", ZERO1 + "layout.pp=2 stack.ep_overlap=true", "virtual_pipeline"),
        ("stack.cuda_graphs", ZERO1 + "stack.cuda_graphs=partial training.recompute=full", "full recompute"),
    ],
)
def test_megatron_refuses_what_we_say_it_cannot_express(key, settings, refusal, monkeypatch):
    job = legal_job(plan("qwen3-30b-a3b", "layout.ep=8 " + settings))
    assert [part.key for part in unsupported_parts(job, "megatron")] == [key]
    with pytest.raises((AssertionError, ValueError), match=refusal):
        parsed(TARGET.text(job, ""), monkeypatch)


@pytest.mark.parametrize("seed", range(30))
def test_megatron_takes_a_random_plan_that_has_no_obstacle(seed, monkeypatch):
    job = launchable_job("megatron", seed)
    args, config = parsed(TARGET.text(job, ""), monkeypatch)
    assert args.global_batch_size // (args.micro_batch_size * args.data_parallel_size) == job.microbatches
    keeps_both_copies = bool(args.fp8 or args.fp4) and not config.model.transformer.fp8_param
    assert keeps_both_copies == (cached_weight_bytes(job.scenario) > 0)


@pytest.mark.parametrize("master", ["fp32", "bf16"])
@pytest.mark.parametrize("sent", ["fp32", "bf16"])
def test_megatron_fsdp_stores_and_sends_gradients_in_the_plans_dtypes(master, sent, monkeypatch):
    job = legal_job(plan("qwen3-0.6b", f"{MEGATRON} optimizer.master_dtype={master} stack.grad_dtype={sent}"))
    ddp = parsed(TARGET.text(job, ""), monkeypatch)[1].ddp
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    assert (ddp.megatron_fsdp_main_grads_dtype, ddp.megatron_fsdp_grad_comm_dtype) == (dtypes[master], dtypes[sent])


def test_its_distributed_adam_takes_fp16_master_weights(monkeypatch):
    job = legal_job(plan("qwen3-0.6b", f"{ZERO1} optimizer.master_dtype=fp16"))
    args, _ = parsed(TARGET.text(job, ""), monkeypatch)
    assert args.use_precision_aware_optimizer and args.main_params_dtype in ("fp16", torch.float16)


@pytest.mark.parametrize(("system", "backend"), [("b300", "deepep"), ("gb300", "deepepv2")])
def test_it_takes_either_version_of_deepep(system, backend, monkeypatch):
    script, _ = exported(
        plan("qwen3-30b-a3b", f"{ZERO1} cluster.system={system} layout.ep=16 stack.dispatcher=deepep"), "megatron"
    )
    assert parsed(script, monkeypatch)[1].model.transformer.moe_flex_dispatcher_backend == backend


def test_it_refuses_to_store_quantised_weights_under_ddp(monkeypatch):
    script, _ = exported(plan("qwen3-0.6b", MEGATRON + "layout.sharding=ddp training.precision=fp8"), "megatron")
    with pytest.raises(AssertionError, match="only supported with distributed optimizer"):
        parsed(script.replace("--bf16", "--bf16 --fp8-param-gather"), monkeypatch)
