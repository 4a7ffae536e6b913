"""The PyTorch export under a fake process group, and on a few real processes."""

import runpy
import socket

import pytest
import torch
import torch.distributed as dist
from framework_plans import exported, plan
from oracle_model import Moe, Transformer
from oracle_scenarios import small_scenario
from oracle_sharding import fake_world
from torch import nn
from torch.distributed.pipelining import PipelineStage, schedules

import planner
from planner.studies.frameworks.limits import unsupported_parts
from planner.studies.frameworks.pytorch.limits import TORCH_SCHEDULES
from planner.workload.blocks import Blocks
from planner.workload.legality import legal_job

DUALPIPE_V = "layout.schedule=dualpipe-v stack.compile=false stack.ep_overlap=false "
LAYOUTS = [
    {"cp": 2, "ep": 4, "dense_shard": 8, "expert_shard": 12, "expert_split": "experts"},
    {"tp": 2, "cp": 2, "pp": 2, "ep": 3, "etp": 2, "dense_shard": 6, "expert_shard": 2},
    {"mesh": "shared", "pp": 2, "ep": 2, "cp": 2, "tp": 2, "dense_shard": 12, "expert_split": "experts"},
    {"mesh": "shared", "ep": 3, "cp": 2, "tp": 2, "etp": 2, "dense_shard": 12, "expert_split": "experts"},
]


@pytest.fixture
def script(tmp_path):
    def write(scenario):
        text, job = exported(scenario, "pytorch")
        (tmp_path / "launch.py").write_text(text)
        return str(tmp_path / "launch.py"), job

    return write


def sharded(path, scenario):
    """The small MoE, cut by EP as a user would, and then given to the export's `shard`."""
    module, model = runpy.run_path(path), Transformer(scenario)
    meshes = module["build_meshes"]("cpu")
    group, moes = meshes["expert"].get_group("ep"), [layer.mlp for layer in model.layers if isinstance(layer.mlp, Moe)]
    for moe in moes:
        moe.ep_group = group
        for name, stack in list(moe.experts.named_parameters()):
            setattr(moe.experts, name, nn.Parameter(stack.detach().chunk(group.size())[group.rank()].clone()))
    experts = [moe.experts for moe in moes]
    return module["shard"](model, meshes, model.layers, experts, model.embedding, [model.norm, model.head]), group


@pytest.mark.parametrize(
    ("source", "settings", "line"),
    [
        ("composer-2.5", "", "experts.up: rank 0 stores (48, 64, 7168) of (48, 2048, 7168)"),
        (
            "one-node",
            "layout.mesh=shared cluster.gpus=16",
            "experts.up: rank 0 stores (4, 1408, 2048) of (8, 1408, 2048)",
        ),
        ("llama-3.1-8b", "layout.pp=2 layout.tp=2", "dense.weight: rank 0 stores (512, 4096) of (4096, 4096)"),
    ],
)
def test_it_runs_as_it_is(source, settings, line, script, capsys):
    runpy.run_path(script(plan(source, settings))[0], run_name="__main__")
    assert line in capsys.readouterr().out


@pytest.mark.parametrize("rank", [0, 29, 95])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_its_meshes_are_our_groups(layout, rank, script):
    path, job = script(small_scenario("gqa", 96, layout, microbatches=2))
    assert job.scenario.layout.mesh == layout.get("mesh", "independent")
    with fake_world(96, rank):
        meshes = runpy.run_path(path)["build_meshes"]("cpu").values()
        theirs = {axis: dist.get_process_group_ranks(m.get_group(axis)) for m in meshes for axis in m.mesh_dim_names}
    assert theirs == {axis: group.members(rank) for axis, group in job.mesh.groups.items() if axis != "world"}


@pytest.mark.parametrize(
    "layout",
    [
        {"cp": 2, "ep": 4, "dense_shard": 8, "expert_shard": 4, "expert_split": "rows"},
        {"mesh": "shared", "cp": 2, "ep": 2, "dense_shard": 8},
    ],
)
def test_a_rank_stores_what_we_count(layout, script):
    path, job = script(small_scenario("mla", 32, layout))
    with fake_world(32):
        theirs = sum(weight.to_local().numel() for weight in sharded(path, job.scenario)[0].parameters())
    assert theirs == sum(unit.stored for block in Blocks(job).chunks[0] for unit in block.weight_groups)


def use_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0")))


def _compare_gradients(rank, path, scenario, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    (model, ep), whole = sharded(path, scenario), Transformer(scenario)
    tokens = torch.randint(101, (4, 2, 32), generator=torch.Generator().manual_seed(1))
    model(tokens[rank]).square().mean().backward()
    torch.stack([whole(batch).square().mean() for batch in tokens]).mean().backward()
    for (name, weight), expected in zip(model.named_parameters(), whole.parameters(), strict=True):
        wanted = expected.grad.chunk(ep.size())[ep.rank()] if ".experts." in name else expected.grad
        assert (weight.grad.full_tensor() - wanted).norm() < 1e-3 * wanted.norm(), name
    dist.destroy_process_group()


def test_gradients_equal_those_of_one_process(script, tmp_path, monkeypatch):
    """Two dense replicas and one of the experts, with recompute, in FP32."""
    use_loopback(monkeypatch)
    layout = {"ep": 2, "dense_shard": 2, "expert_shard": 2, "expert_split": "rows"}
    fp32 = {"stack.gather_dtype": "fp32", "stack.attention": "unfused"}
    path, _ = script(small_scenario("gqa", 4, layout, overrides=fp32 | {"training.recompute": "full"}))
    arguments = (path, small_scenario("gqa", 4, layout, overrides=fp32), tmp_path / "store")
    torch.multiprocessing.spawn(_compare_gradients, arguments, nprocs=4)


def test_pytorch_knows_each_schedule_by_our_name_for_it():
    for names in TORCH_SCHEDULES.values():
        assert schedules.get_schedule_class(names.one_chunk)
        assert issubclass(schedules.get_schedule_class(names.several_chunks), schedules.PipelineScheduleMulti)


def built_schedule(constants, rank, layer=lambda: nn.Linear(4, 4)):
    """PyTorch's schedule on one stage, built from an export's constants as a user would."""
    chunks = [chunk for chunk, stage in enumerate(constants["CHUNK_STAGES"]) if stage == rank]
    stages = [PipelineStage(layer(), chunk, len(constants["CHUNK_LAYERS"]), torch.device("cpu")) for chunk in chunks]
    schedule_class = schedules.get_schedule_class(constants["SCHEDULE"])
    return schedule_class(stages, constants["MICROBATCHES_PER_FLUSH"], loss_fn=nn.functional.mse_loss)


def our_passes(action):
    """An action's passes in PyTorch's notation: the chunk, the kind of pass, and the microbatch."""
    backward_kind = "I" if action.split else "B"
    passes = {"F": action.forward, backward_kind: action.backward, "W": action.weights}
    return [f"{one.chunk}{kind}{one.microbatch}" for kind, one in passes.items() if one]


@pytest.mark.parametrize("pp", [2, 4])
def test_its_dualpipe_v_has_our_stages_and_our_order(pp, script):
    path, job = script(plan("llama-3.1-8b", DUALPIPE_V + f"layout.pp={pp}"))
    constants = runpy.run_path(path)
    with fake_world(pp):
        theirs = built_schedule(constants, rank=0)
    assert theirs.stage_index_to_group_rank == dict(enumerate(constants["CHUNK_STAGES"]))
    for stage, actions in theirs.pipeline_order.items():
        their_order = [[str(one) for one in action.sub_actions or [action]] for action in actions]
        assert their_order == [our_passes(action) for action in job.schedule.actions(stage, job.flush, paired=True)]


def test_its_dualpipe_v_needs_as_many_microbatches_as_ours(script):
    settings = DUALPIPE_V + "layout.pp=4 "
    constants = runpy.run_path(script(plan("llama-3.1-8b", settings + "training.global_batch=64"))[0])
    with fake_world(4):
        assert constants["MICROBATCHES_PER_FLUSH"] == 8
        built_schedule(constants, rank=0)
        with pytest.raises(ValueError, match="at least as many microbatches"):
            built_schedule(constants | {"MICROBATCHES_PER_FLUSH": 7}, rank=0)
    with pytest.raises(planner.ScenarioError, match="at least 2·pp"):
        legal_job(plan("llama-3.1-8b", settings + "training.global_batch=56"))


def test_its_dualpipe_v_refuses_a_compiled_model(script):
    settings = DUALPIPE_V + "layout.pp=2 "
    compiled = legal_job(plan("llama-3.1-8b", settings.replace("compile=false", "compile=true")))
    assert [part.key for part in unsupported_parts(compiled, "pytorch")] == ["layout.schedule"]
    constants = runpy.run_path(script(plan("llama-3.1-8b", settings))[0])
    with fake_world(2), pytest.raises(RuntimeError, match=r"torch\.compile"):
        built_schedule(constants, rank=0, layer=lambda: torch.compile(nn.Linear(4, 4)))


def _run_dualpipe_v(rank, path, job, store):
    """One step, in which each pass must end before the next begins, in our order for passes that are not paired."""
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    schedule = built_schedule(runpy.run_path(path), rank)
    finished = []

    def recorded(run_pass, chunk, kind):
        def run(microbatch, *arguments, **keywords):
            before = len(finished)
            output = run_pass(microbatch, *arguments, **keywords)
            assert len(finished) == before
            finished.append(f"{chunk}{kind}{microbatch}")
            return output

        return run

    for stage in schedule._stages:
        stage.forward_one_chunk = recorded(stage.forward_one_chunk, stage.stage_index, "F")
        stage.backward_one_chunk = recorded(stage.backward_one_chunk, stage.stage_index, "B")
    if rank == 0:  # both ends of the V
        schedule.step(torch.ones(job.flush, 4), target=torch.zeros(job.flush, 4))
    else:
        schedule.step()
    ours = [our_passes(action)[0] for action in job.schedule.actions(rank, job.flush, paired=False)]
    assert finished == [name.replace("I", "B") for name in ours if "W" not in name]
    dist.destroy_process_group()


def test_its_dualpipe_v_runs_a_pair_one_after_the_other(script, tmp_path, monkeypatch):
    use_loopback(monkeypatch)
    settings = DUALPIPE_V + "layout.pp=2 layout.ep=8"
    overlapping = legal_job(plan("qwen3-30b-a3b", settings.replace("ep_overlap=false", "ep_overlap=true")))
    assert [part.key for part in unsupported_parts(overlapping, "pytorch")] == ["stack.ep_overlap"]
    path, job = script(plan("qwen3-30b-a3b", settings))
    torch.multiprocessing.spawn(_run_dualpipe_v, (path, job, tmp_path / "store"), nprocs=2)


def test_it_offloads_and_keeps_frozen_weights_in_their_own_dtype(script):
    settings = "training.lora_rank=8 training.lora_targets=attention training.offload=optimizer,weights"
    module = runpy.run_path(script(plan("qwen3-0.6b", settings))[0])
    block = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 8)).to("meta")
    with fake_world(32):
        module["shard"](nn.Sequential(block), module["build_meshes"]("cpu"), [block])
        group = block._get_fsdp_state()._fsdp_param_group
    assert (block[0].weight.dtype, block[1].weight.dtype) == (torch.bfloat16, torch.float32)
    assert all(weight.offload_to_cpu for weight in group.fsdp_params)
