"""What each rank stores, against the tensors that `fully_shard` allocates."""

import pytest
import torch
from oracle_scenarios import MODELS, small_scenario
from oracle_sharding import fake_world, sharded_model

import planner
from planner.workload.blocks import Blocks
from planner.workload.legality import legal_job
from planner.workload.params import stored_elements

GPUS = 32
LAYOUTS = {
    "whole experts": {"cp": 2, "ep": 4, "dense_shard": 8, "expert_shard": 2, "expert_split": "experts"},
    "empty ranks": {"ep": 2, "dense_shard": 32, "expert_shard": 16, "expert_split": "experts"},
    "rows": {"cp": 4, "ep": 4, "dense_shard": 4, "expert_shard": 4, "expert_split": "rows"},
}


def allocated(param):
    """Elements in the shard's storage, which has the padding that its shape leaves out."""
    return param.to_local().untyped_storage().nbytes() // param.element_size()


@pytest.mark.parametrize("rank", [0, GPUS - 1])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("attention", MODELS)
def test_each_padded_shard(attention, layout, rank):
    scenario = small_scenario(attention, GPUS, LAYOUTS[layout])
    with fake_world(GPUS, rank):
        model, _ = sharded_model(scenario)
    units = [model.embedding, *model.layers, torch.nn.ModuleList([model.norm, model.head])]
    job = legal_job(scenario)
    for block, unit in zip(Blocks(job).chunks[0], units, strict=True):
        planned = sorted((p.routed, p.shape[-2:], stored_elements(p, job)) for p in block.params)
        assert planned == sorted((p.ndim == 3, tuple(p.shape[-2:]), allocated(p)) for p in unit.parameters())
    if rank:
        assert any(allocated(p) > p.to_local().numel() for p in model.parameters()), "the sizes force no padding"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_adamw_state_in_the_memory_breakdown(layout):
    scenario = small_scenario("mla", GPUS, LAYOUTS[layout])
    with fake_world(GPUS):
        model, _ = sharded_model(scenario)
        optimizer = torch.optim.AdamW(model.parameters())
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        optimizer.step()
    moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    breakdown = planner.simulate(scenario).to_dict()["memory"]["breakdown_gib"]
    assert breakdown["weights"] * 2**30 == sum(allocated(p) * p.element_size() for p in model.parameters())
    assert breakdown["optimizer"] * 2**30 == sum(moment.to_local().nbytes for moment in moments)


def test_fsdp2_does_not_pad_rows():
    """The planner pads them, so an uneven split by rows is beyond what these tests can check."""
    scenario = small_scenario("gqa", GPUS, {"ep": 4, "expert_shard": 8, "expert_split": "rows"})
    with fake_world(GPUS), pytest.raises(NotImplementedError, match="uneven sharding on dim 1"):
        sharded_model(scenario)
