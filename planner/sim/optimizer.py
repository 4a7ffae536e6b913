"""The optimizer step: gradient clipping, AdamW, and Muon's tasks in flight."""

from collections.abc import Sequence

import simpy

from planner.engine.ledger import MemoryChange
from planner.engine.rank import Process, Rank, Task
from planner.mesh.mesh import weight_axes
from planner.sim.data_parallel import DataParallelCosts, joined
from planner.sim.lanes import OPTIMIZER_ACCOUNT, OPTIMIZER_STREAM
from planner.sim.pricing import Costs
from planner.spec.dtypes import BF16, DTYPE_BYTES, ELEMENT_BYTES
from planner.workload import muon
from planner.workload.blocks import Block
from planner.workload.builder import cast_bytes
from planner.workload.ops import Collective

LARGE_BATCH = 2**20


class OptimizerUpdate:
    """The state that one stage stores, and the program that updates it."""

    def __init__(self, traffic: DataParallelCosts, blocks: Sequence[Block]) -> None:
        self.costs: Costs = traffic.costs
        scenario = self.costs.job.scenario
        self.traffic, self.settings, self.units = traffic, scenario.optimizer, joined(blocks)
        self.fsdp = scenario.layout.sharding == "fsdp"
        self.tasks = muon.plan(self.costs.job, blocks) if self.settings.name == "muon" else []
        self.stored = sum(unit.stored for unit in self.units)
        self.adamw = max(0.0, self.stored - sum(task.elements for task in self.tasks))
        self.master, self.moment = traffic.master, DTYPE_BYTES[self.settings.state_dtype]
        self.master_copy = self.master if self.master > BF16 else 0  # without FSDP, beside the BF16 weights
        self.grad = self.master if self.fsdp else traffic.grad
        # What each pass reads and writes for one element.
        self.adamw_bytes = self.grad + 2 * self.master + 4 * self.moment
        self.momentum_bytes, self.update_bytes = self.grad + 2 * self.moment + BF16, BF16 + 2 * self.master

    def state(self, held: Sequence[Block]) -> MemoryChange:
        """What stays allocated between steps on a rank that computes with `held`. Muon has one moment, AdamW two."""
        moments = (self.stored + self.adamw) * self.moment
        if self.fsdp:
            return ("weights", sum(unit.stored for unit in joined(held)) * self.master), ("optimizer", moments)
        whole = sum(unit.padded for unit in joined(held))
        master = self.stored * self.master_copy
        return ("weights", whole * BF16), ("gradients", whole * self.grad), ("optimizer", master + moments)

    def uneven_bytes(self) -> float:
        """Under ZeRO-1 an owner stores whole matrices, so the busiest has this much state over an even share."""
        job = self.costs.job
        if job.scenario.layout.sharding != "zero1" or self.settings.distribution != "owner":
            return 0.0
        ranks = {routed: job.mesh.size(weight_axes(routed).shard) for routed in (False, True)}
        extra = sum(task.owned * ranks[task.matrix.routed] * task.matrix.shard - task.elements for task in self.tasks)
        return max(0.0, extra) * (self.moment + self.master_copy)

    def _sweep(self, name: str, size: float) -> Task:
        return Task(name, OPTIMIZER_ACCOUNT, self.costs.kernels.sweep_s(size))

    def _launch(self, rank: Rank, trip: Sequence[Collective]) -> simpy.Event | None:
        done = None
        for exchange in trip:
            if task := self.costs.exchange(exchange):
                done = rank.launch(OPTIMIZER_STREAM, task)
        return done

    def least_s(self) -> tuple[float, float]:
        """Bounds on the time that computing and communicating take, which add up over any split of the weights.

        They leave out every latency, and take Muon's matrices to be dealt out evenly, in batches of any size.
        """
        muon_bytes = sum(task.elements for task in self.tasks) * (self.momentum_bytes + self.update_bytes)
        swept = 3 * self.stored * self.grad + self.adamw * self.adamw_bytes + muon_bytes
        compute_s, link_s = swept / self.costs.kernels.bytes_per_s, 0.0
        for task in self.tasks:
            share = task.count / (LARGE_BATCH * muon.owners(self.costs.job, task.matrix))
            large = muon.task_of(self.costs.job, task.matrix, round(task.count / share), LARGE_BATCH)
            compute_s += share * self._newton_schulz(large).seconds
            transfers = filter(None, map(self.costs.exchange, (*large.out, *large.back)))
            link_s += share * sum(t.seconds * max(load for _, load in t.load) for t in transfers)
        return compute_s, link_s

    def run(self, rank: Rank) -> Process:
        """Clipping reads the gradients for their norm, agrees on it with every rank, and scales them."""
        yield from rank.run(self._sweep("gradient norm", self.stored * self.grad))
        yield from rank.wait(self._launch(rank, [Collective("gradient norm", "all_reduce", ("world",), 4)]), "waiting")
        yield from rank.run(self._sweep("clip", 2 * self.stored * self.grad))
        yield from self._muon(rank)
        yield from rank.run(self._sweep("adamw", self.adamw * self.adamw_bytes))
        if not self.fsdp:
            yield from self._refresh(rank)

    def _refresh(self, rank: Rank) -> Process:
        """Weights that stay on every rank are rounded from the master copy, gathered, and quantised once."""
        whole, dtype = sum(unit.padded for unit in self.units), self.costs.job.scenario.training.precision
        yield from rank.run(self._sweep("round weights", self.stored * (self.master + BF16) + whole * self.grad))
        for unit in () if self.traffic.stack.dp_overlap else self.units:
            if gather := self.traffic.gather(unit):
                yield from rank.wait(rank.launch(OPTIMIZER_STREAM, gather), "waiting")
        if ELEMENT_BYTES[dtype] < BF16:
            yield from rank.run(self._sweep("quantise weights", cast_bytes(whole, dtype)))

    def _muon(self, rank: Rank) -> Process:
        """Up to `in_flight` tasks are open: the newest on their way out, the oldest on their way back."""
        tasks, window = self.tasks, min(self.settings.in_flight, len(self.tasks))
        arrived: dict[int, simpy.Event | None] = {}
        returned: dict[int, simpy.Event | None] = {}
        for i in range(len(tasks) + window):
            if (oldest := i - window) >= 0:
                yield from rank.wait(returned.pop(oldest), "waiting")
                yield from rank.run(self._sweep("update", tasks[oldest].elements * self.update_bytes))
                rank.hold((("buffers", -self._buffers(tasks[oldest])),))
            if i < len(tasks):
                rank.hold((("buffers", self._buffers(tasks[i])),))
                yield from rank.run(self._sweep("momentum", tasks[i].elements * self.momentum_bytes))
                arrived[i] = self._launch(rank, tasks[i].out)
            if 0 <= (middle := i - window // 2) < len(tasks):
                yield from rank.wait(arrived.pop(middle), "waiting")
                if tasks[middle].owned:
                    yield from rank.run(self._newton_schulz(tasks[middle]))
                returned[middle] = self._launch(rank, tasks[middle].back)

    def _buffers(self, task: muon.MuonTask) -> float:
        """The task's shards, and its whole matrices if they have to be put together."""
        return (task.elements + bool(task.out) * task.owned * task.matrix.rows * task.matrix.columns) * BF16

    def _newton_schulz(self, task: muon.MuonTask) -> Task:
        matrix, settings = task.matrix, self.settings
        rows, count, flops = (
            matrix.rows // matrix.blocks,
            task.owned * matrix.blocks,
            task.owned * matrix.flops(settings),
        )
        seconds = self.costs.kernels.newton_schulz_s(
            rows, matrix.columns, count, flops, settings.ns_variant != "standard"
        )
        scratch = count * (rows * matrix.columns + 2 * min(rows, matrix.columns) ** 2) * BF16
        counts = ((("flops", OPTIMIZER_ACCOUNT), flops), (("newton-schulz", matrix), seconds))
        name = f"newton-schulz {count} of {rows}×{matrix.columns}"
        return Task(
            name, OPTIMIZER_ACCOUNT, seconds, rise=(("buffers", scratch),), fall=(("buffers", -scratch),), counts=counts
        )
