"""One training step of the sharded model on fake tensors, with every collective and FLOP counted."""

from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from oracle_sharding import fake_world, sharded_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode


class Wire(TorchDispatchMode):
    """Calls, and bytes sent to other ranks, by (axis, collective). It sees each c10d op that PyTorch dispatches."""

    def __init__(self, groups):
        super().__init__()
        self.axes = {group.group_name: axis for axis, group in groups.items()}
        self.calls, self.sent = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            if group.size() > 1:
                collective, for_each_peer = self._transfer(func.__name__.partition(".")[0], args, group.size())
                self.calls[self.axes[group.group_name], collective] += 1
                self.sent[self.axes[group.group_name], collective] += for_each_peer * (group.size() - 1)
        return func(*args, **(kwargs or {}))

    @staticmethod
    def _transfer(op, args, ranks):
        match op, args:
            case "_allgather_base_", (_, shard, *_):
                return "all-gather", shard.nbytes
            case "_reduce_scatter_base_", (shard, *_):
                return "reduce-scatter", shard.nbytes
            case "allreduce_", ([whole], *_):  # a ring: a reduce-scatter and then an all-gather
                return "all-reduce", 2 * whole.nbytes / ranks
            case "alltoall_base_", (_, rows, _, [], [], *_):
                return "all-to-all", rows.nbytes // ranks
        raise NotImplementedError(f"{op} is not counted")


class Trace(NamedTuple):
    calls: Counter
    sent: Counter
    flops: int
    attention_flops: int  # the part of `flops` in fused attention kernels, counted over the whole square of scores


def trace_step(scenario):
    training, layout = scenario.training, scenario.layout
    with fake_world(scenario.cluster.gpus):
        model, groups = sharded_model(scenario)
        microbatches = training.global_batch // (groups["dp"].size() * training.micro_batch)
        with FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False) as flops, Wire(groups) as wire:
            tokens = torch.zeros(training.micro_batch, training.seq_len // layout.cp, dtype=torch.long)
            for index in range(microbatches):
                is_last = index == microbatches - 1
                model.set_requires_all_reduce(is_last or scenario.stack.habits.all_reduces_every_microbatch)
                model(tokens).sum().backward()
    attention = sum(count for op, count in flops.get_flop_counts()["Global"].items() if "attention" in str(op))
    return Trace(wire.calls, wire.sent, flops.get_total_flops(), attention)
