"""The optimizer step: gradient clipping, AdamW, and Muon's tasks in flight."""

from collections.abc import Sequence

import simpy

from planner.engine.rank import Process, Rank, Task
from planner.mesh.mesh import weight_axes
from planner.sim.data_parallel import DataParallelCosts
from planner.sim.lanes import OPTIMIZER_ACCOUNT, OPTIMIZER_STREAM
from planner.spec.dtypes import BF16, DTYPE_BYTES, ELEMENT_BYTES, FP32
from planner.spec.scenario import Scenario
from planner.workload import muon
from planner.workload.blocks import Block, WeightGroup, flat_groups
from planner.workload.builder import cast_bytes
from planner.workload.muon import MuonTask
from planner.workload.ops import Collective
from planner.workload.params import cached_weight_bytes

LARGE_BATCH = 2**20  # matrices for each rank: so many that no latency counts


def master_copy_bytes(scenario: Scenario) -> float:
    """What a master weight takes beside a BF16 weight that stays.

    Megatron needs its precision-aware optimizer for BF16 moments. In a BF16 run, that stores only the 16 bits that
    the weight lacks. With FP8 and FP4 recipes the master weights stay whole.
    """
    optimizer = scenario.optimizer
    master_bytes = DTYPE_BYTES[optimizer.master_dtype]
    if master_bytes <= BF16:
        return 0
    precision_aware = optimizer.name == "adamw" and optimizer.state_dtype == "bf16"
    if scenario.stack.habits.stores_master_remainders and precision_aware and scenario.training.precision == "bf16":
        return master_bytes - BF16
    return master_bytes


class OptimizerUpdate:
    """The optimizer state that one stage stores for `blocks`, and the program that updates it."""

    def __init__(self, dp_costs: DataParallelCosts, blocks: Sequence[Block]) -> None:
        self.dp_costs = dp_costs
        self.costs = dp_costs.costs
        self.job = self.costs.job
        self.settings = self.job.scenario.optimizer
        self.fsdp = self.job.scenario.layout.sharding == "fsdp"
        self.weight_groups = flat_groups(blocks)
        self.tasks = muon.plan(self.job, blocks) if self.settings.name == "muon" else []

        # One rank's elements
        self.stored = sum(group.stored for group in self.weight_groups)
        self.muon_elements = sum(task.elements for task in self.tasks)
        self.adamw_elements = max(0.0, self.stored - self.muon_elements)

        # The bytes of one element
        self.master_bytes = dp_costs.master_bytes
        self.moment_bytes = DTYPE_BYTES[self.settings.state_dtype]
        self.grad_bytes = self.master_bytes if self.fsdp else dp_costs.grad_bytes
        self.master_copy_bytes = master_copy_bytes(self.job.scenario)

        # What each pass reads and writes for one element
        self.adamw_traffic = self.grad_bytes + 2 * self.master_bytes + 4 * self.moment_bytes
        self.momentum_traffic = self.grad_bytes + 2 * self.moment_bytes + BF16
        self.update_traffic = BF16 + 2 * self.master_bytes

    def resident_bytes(self, held: Sequence[Block]) -> dict[str, float]:
        """What stays allocated between steps on a rank that computes with `held`. Muon has one moment, AdamW two."""
        moments = (self.stored + self.adamw_elements) * self.moment_bytes
        groups = flat_groups(held)
        if self.fsdp:
            return {"weights": sum(group.stored for group in groups) * self.master_bytes, "optimizer": moments}
        whole = sum(group.buffer for group in groups)
        quantisable = sum(group.quantisable * group.padded / group.stored for group in groups)
        return {
            "weights": whole * BF16 + quantisable * cached_weight_bytes(self.job.scenario),
            "gradients": whole * self.grad_bytes,
            "optimizer": self.stored * self.master_copy_bytes + moments,
        }

    def uneven_bytes(self) -> float:
        """Under ZeRO-1 an owner stores whole matrices, so the busiest has this much state over an even share."""
        if self.job.scenario.layout.sharding != "zero1" or self.settings.distribution != "owner":
            return 0.0
        extra = 0.0
        for task in self.tasks:
            ranks = self.job.mesh.size(weight_axes(task.matrix.routed).shard)
            extra += task.owned * ranks * task.matrix.shard - task.elements
        return max(0.0, extra) * (self.moment_bytes + self.master_copy_bytes)

    def lower_bounds_s(self) -> tuple[float, float]:
        """The least time that computing and communicating take. Each adds up over any split of the weights.

        They leave out every latency, and take Muon's matrices to be dealt out evenly, in batches of any size.
        """
        clipping_bytes = 3 * self.stored * self.grad_bytes
        adamw_bytes = self.adamw_elements * self.adamw_traffic
        muon_bytes = self.muon_elements * (self.momentum_traffic + self.update_traffic)
        refresh_bytes = 0 if self.fsdp else sum(self._refresh_bytes(self.weight_groups))
        compute_s = (clipping_bytes + adamw_bytes + muon_bytes + refresh_bytes) / self.costs.kernels.bytes_per_s
        link_s = 0.0
        for task in self.tasks:
            share = task.count / (LARGE_BATCH * muon.owners(self.job, task.matrix))
            large = muon.task_of(self.job, task.matrix, round(task.count / share), LARGE_BATCH)
            compute_s += share * self._newton_schulz(large).seconds
            transfers = filter(None, map(self.costs.collective, (*large.out, *large.back)))
            link_s += share * sum(one.seconds * max(load for _, load in one.load) for one in transfers)
        return compute_s, link_s

    def run(self, rank: Rank, held: Sequence[Block], twin: int | None) -> Process:
        """Update the stage's own blocks. With DualPipe it also holds those of its `twin`, and the two swap weights."""
        yield from self._clip(rank)
        yield from self._muon(rank)
        yield from rank.run(self._kernel("adamw", self.adamw_elements * self.adamw_traffic))
        if twin is not None:
            yield from self._send_to_twin(rank, twin)
        if not self.fsdp:
            yield from self._refresh_weights(rank, flat_groups(held))

    def _send_to_twin(self, rank: Rank, twin: int) -> Process:
        """Each rank sends its shard in the dtype in which the twin keeps it."""
        size_bytes = self.stored * (self.master_bytes if self.fsdp else BF16)
        if task := self.costs.send(Collective("pp twin weights", "send", ("pp",), size_bytes), rank.stage, twin):
            yield from rank.wait(rank.launch(OPTIMIZER_STREAM, task), "waiting")

    def _clip(self, rank: Rank) -> Process:
        """Read the gradients for their norm, agree on it with every rank, and scale them."""
        gradient_bytes = self.stored * self.grad_bytes
        yield from rank.run(self._kernel("gradient norm", gradient_bytes))
        norm = Collective("gradient norm", "all_reduce", ("world",), FP32)
        yield from rank.wait(self._launch(rank, [norm]), "waiting")
        yield from rank.run(self._kernel("clip", 2 * gradient_bytes))

    def _refresh_weights(self, rank: Rank, held: Sequence[WeightGroup]) -> Process:
        """Weights that stay on every rank are rounded from the master copy, gathered, and quantised once."""
        rounding_bytes, quantising_bytes = self._refresh_bytes(held)
        yield from rank.run(self._kernel("round weights", rounding_bytes))
        if not self.job.scenario.stack.dp_overlap:  # else the next step's forward pass gathers them
            for group in held:
                if gather := self.dp_costs.gather(group):
                    yield from rank.wait(rank.launch(OPTIMIZER_STREAM, gather), "waiting")
        if quantising_bytes:
            yield from rank.run(self._kernel("quantise weights", quantising_bytes))

    def _refresh_bytes(self, held: Sequence[WeightGroup]) -> tuple[float, float]:
        """The traffic of rounding the weights and clearing their gradients, and that of quantising them."""
        whole = sum(group.padded for group in held)
        dtype = self.job.scenario.training.precision
        rounding_bytes = self.stored * (self.master_bytes + BF16) + whole * self.grad_bytes
        return rounding_bytes, cast_bytes(whole, dtype) if ELEMENT_BYTES[dtype] < BF16 else 0

    def _muon(self, rank: Rank) -> Process:
        """A software pipeline of up to `in_flight` tasks: the newest on its way out, the oldest on its way back."""
        tasks = self.tasks
        window = min(self.settings.in_flight, len(tasks))
        arrived: dict[int, simpy.Event | None] = {}
        returned: dict[int, simpy.Event | None] = {}
        for newest in range(len(tasks) + window):
            middle = newest - window // 2
            oldest = newest - window
            if oldest >= 0:
                yield from rank.wait(returned.pop(oldest), "waiting")
                yield from rank.run(self._kernel("update", tasks[oldest].elements * self.update_traffic))
                rank.allocate((("buffers", -_buffer_bytes(tasks[oldest])),))
            if newest < len(tasks):
                rank.allocate((("buffers", _buffer_bytes(tasks[newest])),))
                yield from rank.run(self._kernel("momentum", tasks[newest].elements * self.momentum_traffic))
                arrived[newest] = self._launch(rank, tasks[newest].out)
            if 0 <= middle < len(tasks):
                yield from rank.wait(arrived.pop(middle), "waiting")
                if tasks[middle].owned:
                    yield from rank.run(self._newton_schulz(tasks[middle]))
                returned[middle] = self._launch(rank, tasks[middle].back)

    def _kernel(self, name: str, size_bytes: float) -> Task:
        return Task(name, OPTIMIZER_ACCOUNT, self.costs.kernels.memory_bound_s(size_bytes))

    def _launch(self, rank: Rank, collectives: Sequence[Collective]) -> simpy.Event | None:
        """Queue collectives on the optimizer's stream. Returns the end of the last, if any has to travel."""
        done = None
        for collective in collectives:
            if task := self.costs.collective(collective):
                done = rank.launch(OPTIMIZER_STREAM, task)
        return done

    def _newton_schulz(self, task: MuonTask) -> Task:
        matrix = task.matrix
        rows, columns = matrix.rows // matrix.blocks, matrix.columns
        count = task.owned * matrix.blocks
        flops = task.owned * matrix.flops(self.settings)
        symmetric = self.settings.ns_variant != "standard"
        seconds = self.costs.kernels.newton_schulz_s(rows, columns, count, flops, symmetric)
        scratch_bytes = count * (rows * columns + 2 * min(rows, columns) ** 2) * BF16
        return Task(
            f"newton-schulz {count} of {rows}×{columns}",
            OPTIMIZER_ACCOUNT,
            seconds,
            memory_at_start=(("buffers", scratch_bytes),),
            memory_at_end=(("buffers", -scratch_bytes),),
            counts=((("flops", OPTIMIZER_ACCOUNT), flops), (("newton-schulz", matrix), seconds)),
        )


def _buffer_bytes(task: MuonTask) -> float:
    """The task's shards, and its whole matrices if they have to be put together."""
    elements = task.elements
    if task.out:
        elements += task.owned * task.matrix.rows * task.matrix.columns
    return elements * BF16
