"""Sharded Muon on real processes: the planner chooses the batches, and `fully_shard` has cut the matrices.

The model's random weights stand in for the momentum.
"""

import os
import socket
from collections import Counter, defaultdict
from datetime import timedelta

import torch
import torch.distributed as dist
from oracle_scenarios import small_scenario
from oracle_sharding import sharded_model
from torch.nn.functional import pad
from torch.utils.flop_counter import FlopCounterMode

from planner.workload import muon
from planner.workload.blocks import Blocks
from planner.workload.legality import legal_job

RANKS = 4


def muon_scenario(attention, layout, overrides):
    return small_scenario(attention, RANKS, layout, 1, {"optimizer.name": "muon"} | overrides)


def muon_update(matrix, blocks, steps):
    """What `torch.optim.Muon` does to zero weights, taking each block of rows as a matrix of its own."""
    weights = [torch.zeros_like(block, dtype=torch.float32) for block in matrix.chunk(blocks)]
    for weight, block in zip(weights, matrix.chunk(blocks), strict=True):
        weight.grad = block.float()
    torch.optim.Muon(weights, lr=1, weight_decay=0, momentum=0, nesterov=False, ns_steps=steps).step()
    return torch.cat(weights).bfloat16()


def hidden_matrices(model, per_head):
    """The name, the weight and the number of heads of each weight that Muon updates."""
    for name, weight in model.layers.named_parameters():
        if weight.ndim > 1:
            module = model.layers.get_submodule(name.rpartition(".")[0])
            yield name, weight, getattr(module, "heads", 1) if per_head else 1


def run_rank(rank, cases, folder):
    """Run every case, and save the outcomes as `<rank>.pt`."""
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60))
    torch.save({name: _run(muon_scenario(*case)) for name, case in cases.items()}, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def _run(scenario):
    job, settings = legal_job(scenario), scenario.optimizer
    model, groups = sharded_model(scenario)
    updates, waiting = {}, defaultdict(list)
    for name, weight, heads in hidden_matrices(model, settings.per_head):
        updates[name] = weight.detach().bfloat16()
        kind, shards = _shards(updates[name], heads)
        waiting[kind] += shards
    sent, owned = Counter(), []
    with FlopCounterMode(display=False) as flops:
        for task in muon.plan(job, Blocks(job).chunks[0]):
            matrix = task.matrix
            queue = waiting[matrix.routed, matrix.rows, matrix.columns, matrix.blocks, bool(matrix.cut_over)]
            batch, queue[:] = queue[: task.count], queue[task.count :]
            if matrix.cut_over:
                (axis,) = matrix.cut_over
                count, size = _exchange(batch, task, groups[axis], settings.ns_steps)
                sent["experts" if matrix.routed else "dense"] += size
            else:
                count = len(batch)
                for whole in batch:
                    whole.copy_(muon_update(whole, matrix.blocks, settings.ns_steps))
            owned.append(count)
    return {
        "updates": {name: update.full_tensor() for name, update in updates.items()},
        "ep_rank": groups["ep"].rank(),
        "sent": {weights: sent[weights] for weights in ("dense", "experts")},
        "owned": owned,
        "flops": flops.get_total_flops(),
    }


def _shards(weight, heads):
    """The kind of a sharded weight, read from its DTensor, and a view of this rank's part of each matrix."""
    local, ranks, (rows, columns) = weight.to_local(), weight.device_mesh.size(-1), weight.shape[-2:]
    if weight.ndim == 3:
        return (True, rows, columns, 1, ranks > 1 and weight.placements[-1].dim == 1), list(local)
    if heads % ranks == 0:
        return (False, len(local), columns, heads // ranks, False), [local]
    return (False, rows, columns, heads, True), [local]


def _exchange(batch, task, group, steps):
    """Update a batch of shards in place. Returns the matrices that this rank took, and the bytes that it sent."""
    ranks, me, rows = group.size(), group.rank(), task.matrix.rows
    height = len(torch.arange(rows).chunk(ranks)[0])
    outgoing = torch.zeros(ranks, task.owned, height, task.matrix.columns, dtype=torch.bfloat16)
    for index, shard in enumerate(batch):
        outgoing[index % ranks, index // ranks, : len(shard)] = shard
    arrived, returned = torch.empty_like(outgoing), torch.empty_like(outgoing)
    dist.all_to_all_single(arrived, outgoing, group=group)
    mine = len(batch[me::ranks])
    for slot in range(mine):
        update = muon_update(arrived[:, slot].flatten(0, 1)[:rows], task.matrix.blocks, steps)
        arrived[:, slot] = pad(update, (0, 0, 0, ranks * height - rows)).unflatten(0, (ranks, height))
    dist.all_to_all_single(returned, arrived, group=group)
    for index, shard in enumerate(batch):
        shard.copy_(returned[index % ranks, index // ranks, : len(shard)])
    return mine, sum(trip[peer].nbytes for trip in (outgoing, arrived) for peer in range(ranks) if peer != me)
