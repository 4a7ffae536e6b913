"""The optimizer step: gradient clipping, AdamW on the GPU or the CPU, and Muon's tasks in flight."""

from collections.abc import Sequence

import simpy

from planner.engine.rank import Process, Rank, Task
from planner.mesh.mesh import weight_axes
from planner.sim.data_parallel_costs import DataParallelCosts
from planner.sim.host import cpu_adam_s
from planner.sim.lanes import OPTIMIZER_ACCOUNT, OPTIMIZER_STREAM
from planner.spec.dtypes import BF16, DTYPE_BYTES, ELEMENT_BYTES, FP32
from planner.spec.scenario import Scenario
from planner.workload import muon
from planner.workload.blocks import Block, WeightGroup, flat_groups
from planner.workload.builder import cast_bytes
from planner.workload.muon import Matrix, MuonTask
from planner.workload.offload import host_share, weights_host_share
from planner.workload.ops import Collective, HostCopy
from planner.workload.params import cached_weight_bytes, frozen_bytes

LARGE_BATCH = 2**20  # matrices for each rank: so many that no latency counts


def master_copy_bytes(scenario: Scenario) -> float:
    """What a master weight takes beside a BF16 weight that stays.

    Megatron needs its precision-aware optimizer for BF16 moments. In a BF16 run, that stores only the 16 bits that
    the weight lacks. With FP8 and FP4 recipes the master weights stay whole.
    """
    optimizer = scenario.optimizer
    master_bytes = DTYPE_BYTES[optimizer.master_dtype]
    if master_bytes <= BF16:
        return 0 if optimizer.master_dtype == "bf16" else master_bytes  # a BF16 weight is its own master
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
        self._kernels: dict[tuple[str, float], Task] = {}
        self._orthogonalisations: dict[tuple[Matrix, int], Task] = {}

        # One rank's elements
        self.stored = sum(group.stored for group in self.weight_groups)
        self.muon_elements = sum(task.elements for task in self.tasks)
        self.adamw_elements = max(0.0, self.stored - self.muon_elements)
        self.training = self.job.scenario.training
        self.cpu_elements = host_share(self.training, "optimizer") * self.adamw_elements
        self.host_weights = weights_host_share(self.training, frozen=False) * self.stored  # with their gradients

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
        scenario = self.job.scenario
        moments = (self.stored + self.adamw_elements - 2 * self.cpu_elements) * self.moment_bytes
        groups = flat_groups(held)
        frozen = [group for block in held for group in block.frozen_groups]
        if self.fsdp:
            return {"weights": sum(self._shard_bytes(one)[0] for one in groups + frozen), "optimizer": moments}
        whole = sum(group.buffer for group in groups)
        quantisable = sum(group.quantisable * group.padded / group.stored for group in groups)
        gradients = sum(group.stored for group in groups) if scenario.layout.sharding == "zero2" else whole
        masters = self.stored if scenario.stack.habits.offload_keeps_master else self.stored - self.cpu_elements
        return {
            "weights": whole * BF16 + quantisable * cached_weight_bytes(scenario) + sum(map(self._whole_bytes, frozen)),
            "gradients": gradients * self.grad_bytes,
            "optimizer": masters * self.master_copy_bytes + moments,
        }

    def host_bytes(self, held: Sequence[Block]) -> float:
        """What the rank keeps in its host's memory. The CPU needs a master weight, two moments and a gradient."""
        state_bytes = self.cpu_elements * (self.master_bytes + 2 * self.moment_bytes + self.grad_bytes)
        return state_bytes + sum(self._shard_bytes(group)[1] for block in held for group in block.frozen_groups)

    def _shard_bytes(self, group: WeightGroup) -> tuple[float, float]:
        """FSDP's shard of some weights: the part on the GPU, and that on the host."""
        size_bytes, share = self.dp_costs.stored_bytes(group), self.dp_costs.host_share(group)
        return (1 - share) * size_bytes, share * size_bytes

    def _whole_bytes(self, frozen: WeightGroup) -> float:
        """Frozen weights that stay on every rank. Those stored in FP8 need no quantised copy."""
        quantisable = frozen.quantisable * frozen.used / frozen.stored
        cached_bytes = 0 if self.training.frozen_dtype == "fp8" else cached_weight_bytes(self.job.scenario)
        return frozen_bytes(self.training, frozen.used, quantisable) + quantisable * cached_bytes

    def uneven_bytes(self) -> float:
        """Under ZeRO-1 an owner stores whole matrices, so the busiest has this much state over an even share."""
        if self.job.scenario.layout.sharding not in ("zero1", "zero2") or self.settings.distribution != "owner":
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
        clipping_bytes = 3 * (self.stored - self.host_weights) * self.grad_bytes
        adamw_bytes = (self.adamw_elements - self.cpu_elements) * self.adamw_traffic
        muon_bytes = self.muon_elements * (self.momentum_traffic + self.update_traffic)
        refresh_bytes = 0 if self.fsdp else sum(self._refresh_bytes(self.weight_groups))
        compute_s = (clipping_bytes + adamw_bytes + muon_bytes + refresh_bytes) / self.costs.kernels.bytes_per_s
        compute_s += cpu_adam_s(self.costs.system, self.cpu_elements)
        compute_s += sum(copy.bytes for copy in self._host_copies()) / (self.costs.system.host_link_gb_per_s * 1e9)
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
        yield from rank.run(self._kernel("adamw", (self.adamw_elements - self.cpu_elements) * self.adamw_traffic))
        if self.cpu_elements:
            yield from self._cpu_adamw(rank)
        if twin is not None:
            yield from self._send_to_twin(rank, twin)
        if not self.fsdp:
            yield from self._refresh_weights(rank, flat_groups(held))

    def _cpu_adamw(self, rank: Rank) -> Process:
        """The GPU waits while gradients go to the host, the CPU updates, and the new weights come back."""
        copies = self._host_copies()
        for copy in copies[:1]:
            yield from rank.wait(rank.launch(OPTIMIZER_STREAM, self.dp_costs.host_copy(copy)), "waiting")
        seconds = cpu_adam_s(self.costs.system, self.cpu_elements)
        yield from rank.run(Task("adamw on the cpu", OPTIMIZER_ACCOUNT, seconds, on_cpu=True))
        for copy in copies[1:]:
            yield from rank.wait(rank.launch(OPTIMIZER_STREAM, self.dp_costs.host_copy(copy)), "waiting")

    def _host_copies(self) -> list[HostCopy]:
        """The copy before the CPU's update and the one after it, unless the weights live on the host anyway."""
        if self.host_weights or not self.cpu_elements:
            return []
        as_master = self.fsdp or self.job.scenario.stack.habits.offload_keeps_master
        return [
            HostCopy("offload gradients", self.cpu_elements * self.grad_bytes, to_host=True),
            HostCopy("offload weights", self.cpu_elements * (self.master_bytes if as_master else BF16), to_host=False),
        ]

    def _send_to_twin(self, rank: Rank, twin: int) -> Process:
        """Each rank sends its shard in the dtype in which the twin keeps it."""
        size_bytes = self.stored * (self.master_bytes if self.fsdp else BF16)
        if task := self.costs.send(Collective("pp twin weights", "send", ("pp",), size_bytes), rank.stage, twin):
            yield from rank.wait(rank.launch(OPTIMIZER_STREAM, task), "waiting")

    def _clip(self, rank: Rank) -> Process:
        """Read the gradients for their norm, agree on it with every rank, and scale them."""
        gradient_bytes = (self.stored - self.host_weights) * self.grad_bytes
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
        gradients = self.stored if self.job.scenario.layout.sharding == "zero2" else whole
        rounding_bytes = self.stored * (self.master_bytes + BF16) + gradients * self.grad_bytes
        quantises = ELEMENT_BYTES[dtype] < BF16 and not self.training.lora_rank
        return rounding_bytes, cast_bytes(whole, dtype) if quantises else 0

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
        if (name, size_bytes) not in self._kernels:
            seconds = self.costs.kernels.memory_bound_s(size_bytes)
            self._kernels[name, size_bytes] = Task(name, OPTIMIZER_ACCOUNT, seconds)
        return self._kernels[name, size_bytes]

    def _launch(self, rank: Rank, collectives: Sequence[Collective]) -> simpy.Event | None:
        """Queue collectives on the optimizer's stream. Returns the end of the last, if any has to travel."""
        done = None
        for collective in collectives:
            if task := self.costs.collective(collective):
                done = rank.launch(OPTIMIZER_STREAM, task)
        return done

    def _newton_schulz(self, task: MuonTask) -> Task:
        key = task.matrix, task.owned
        if key not in self._orthogonalisations:
            self._orthogonalisations[key] = self._price_newton_schulz(*key)
        return self._orthogonalisations[key]

    def _price_newton_schulz(self, matrix: Matrix, owned: int) -> Task:
        rows, columns = matrix.rows // matrix.blocks, matrix.columns
        count = owned * matrix.blocks
        flops = owned * matrix.flops(self.settings)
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
