"""The fixed text of the PyTorch export. `script.py` fills in its fields."""

SCRIPT = '''\
{comments}# That shards a skeleton of one layer. Run alone, with no GPU, it does the same
# under a fake process group. To train, import build_meshes and shard.

import os
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import {offload_import}MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

{constants}


def build_meshes(device="cuda"):
    """The same ranks, seen by the data, the dense weights and the experts."""

    def mesh(ranks, **axes):
        shaped = ranks.reshape(*axes.values()).contiguous()
        return DeviceMesh(device, shaped, mesh_dim_names=tuple(axes))

    ranks = torch.arange(GPUS)
    data = mesh(ranks, pp=PP, dp=DP, cp=CP, tp=TP)
    dense = mesh(
        ranks, pp=PP, dense_replicas=DENSE_REPLICAS, dense_shard=DENSE_SHARD, tp=TP
    )
{shared}    expert = mesh(
        ranks,
        pp=PP,
        expert_replicas=EXPERT_REPLICAS,
        expert_shard=EXPERT_SHARD,
        ep=EP,
        etp=ETP,
    )
    return {{"data": data, "dense": dense, "expert": expert}}


def shard(model, meshes, blocks, experts=(), embedding=None, head=()):
    """Shard this rank's part of the model, after TP, EP and PP have cut it.

    blocks: the transformer layers. head: the last norm and the output layer.
    experts: for each MoE layer, the module with this rank's EXPERTS // EP
    experts, whose weights are stacked as (experts, out, in).
    """
    options = {{
        "mp_policy": MixedPrecisionPolicy(GATHER_DTYPE, GRAD_DTYPE),
        "reshard_after_forward": RESHARD_AFTER_FORWARD,
{offload}    }}
    dense = meshes["dense"]["dense_replicas", "dense_shard"]
    expert = meshes["expert"]["expert_replicas", "expert_shard"]
{cast}    for module in experts:
        fully_shard(
            module,
            mesh=expert,
            shard_placement_fn=lambda _: Shard(EXPERT_SPLIT_DIM),
            **options,
        )
        # Experts see the tokens of all their EP group, so their mean is over
        # more ranks than their mesh holds.
        module.set_gradient_divide_factor(DP * CP)
        module.set_force_sum_reduction_for_comms(True)
    for index, block in enumerate(blocks):
        if index < RECOMPUTE_LAYERS:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if COMPILE:
            block.compile()
        fully_shard(block, mesh=dense, **options)
    if embedding is not None:
        fully_shard(embedding, mesh=dense, **options)
    if head:  # the backward pass starts here, so it stays gathered
        kept = options | {{"reshard_after_forward": False}}
        fully_shard(list(head), mesh=dense, **kept)
    return fully_shard(model, mesh=dense, **options)


def skeleton():
    """One layer with the plan's widths, on the meta device."""
    with torch.device("meta"):
        block = nn.Module()
        block.dense = nn.Linear(HIDDEN, HIDDEN, bias=False)
        if EXPERTS:
            stack = torch.empty(EXPERTS // EP, EXPERT_FFN // ETP, HIDDEN)
            block.experts = nn.Module()
            block.experts.up = nn.Parameter(stack)
    return nn.Sequential(block), [block.experts] if EXPERTS else []


def main():
    launched = "RANK" in os.environ
    device = "cuda" if launched and torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if launched:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
    else:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=GPUS)
    meshes = build_meshes(device)
    model, experts = skeleton()
    shard(model, meshes, list(model), experts)
    if dist.get_rank() == 0:
        for mesh in meshes.values():
            print(dict(zip(mesh.mesh_dim_names, mesh.shape)))
        for name, weight in model.named_parameters():
            whole, held = tuple(weight.shape), tuple(weight.to_local().shape)
            print(f"{{name[2:]}}: rank 0 stores {{held}} of {{whole}}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
'''

SHARED_MESH = """\
    # One shared mesh: an EP group strides over the TP and CP ranks.
    ranks = ranks.view(PP, -1, EP, TP * CP // ETP, ETP).transpose(2, 3)
"""

OFFLOAD_OPTION = """\
        "offload_policy": CPUOffloadPolicy(),  # so the optimizer runs on the CPU
"""

CAST = """\
    model.to(MASTER_DTYPE)
"""

CAST_WITH_LORA = """\
    for weight in model.parameters():  # add the adapters and freeze the rest first
        weight.data = weight.data.to(MASTER_DTYPE if weight.requires_grad else FROZEN_DTYPE)
"""
