"""The small MoE under real `fully_shard`, on two independent device meshes."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from oracle_lora import with_adapters
from oracle_model import Moe, Transformer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@contextmanager
def fake_world(size, rank=0):
    """This process as one rank of a world whose collectives move nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def device_mesh(**axes):
    """Axes are outermost first. One may be -1, for the ranks that are left."""
    shape = torch.arange(dist.get_world_size()).view(*axes.values()).shape
    return init_device_mesh("cpu", tuple(shape), mesh_dim_names=tuple(axes))


def sharded_model(scenario):
    """The model in torchtitan's FSDP units, and this rank's process groups by axis."""
    layout, stack, model = scenario.layout, scenario.stack, with_adapters(Transformer(scenario), scenario)
    data = device_mesh(dp=-1, cp=layout.cp)
    dense = device_mesh(dense_replicas=-1, dense_shard=layout.dense_shard)
    expert = device_mesh(expert_replicas=-1, expert_shard=layout.expert_shard, ep=layout.ep)
    groups = {axis: mesh.get_group(axis) for mesh in (data, dense, expert) for axis in mesh.mesh_dim_names}
    policy = MixedPrecisionPolicy(DTYPES[stack.gather_dtype], DTYPES[stack.grad_dtype])
    options = {"mp_policy": policy, "reshard_after_forward": layout.reshard_after_forward}
    if "weights" in scenario.training.offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
    cut = Shard({"experts": 0, "rows": 1}[layout.expert_split])

    fully_shard(model.embedding, mesh=dense, **options)
    for layer in model.layers:
        layer.attention.cp_group = groups["cp"] if layout.cp > 1 else None
        if isinstance(layer.mlp, Moe):
            layer.mlp.ep_group, experts = groups["ep"] if layout.ep > 1 else None, layer.mlp.experts
            for name, stacked in list(experts.named_parameters()):
                own = stacked.detach().chunk(layout.ep)[groups["ep"].rank()].clone()
                setattr(experts, name, nn.Parameter(own, stacked.requires_grad))
            mesh = expert["expert_replicas", "expert_shard"]
            fully_shard(experts, mesh=mesh, shard_placement_fn=lambda _: cut, **options)
        fully_shard(layer, mesh=dense, **options)
    fully_shard([model.norm, model.head], mesh=dense, **options | {"reshard_after_forward": False})
    fully_shard(model, mesh=dense, **options)
    return model, groups
