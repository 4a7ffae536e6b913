"""One step of a serving instance, simulated: a chunk of prefill, or a token for every sequence of a batch."""

import copy
from collections import Counter
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import simpy

from planner.engine.rank import Process, Rank, Task
from planner.engine.steady_state import repeat
from planner.machine.kernels import US, blend
from planner.mesh.job import Job
from planner.mesh.mesh import Mesh
from planner.mesh.serving_instance import Instance
from planner.mesh.shards import ceil_div
from planner.sim.pass_runner import play
from planner.sim.pricing import Costs, KernelCost, Program
from planner.spec.dtypes import BF16
from planner.spec.loading import profiles
from planner.spec.scenario import Cluster, Scenario, SimulationSettings, Training
from planner.spec.stack import Stack
from planner.spec.system import System
from planner.spec.values import validate
from planner.workload import params
from planner.workload.blocks import bare_block, chunk_kinds
from planner.workload.ops import FusedAttention, Gemm, Kernel
from planner.workload.serving import (
    WEIGHT_BYTES,
    WEIGHT_ONLY,
    Batch,
    CachedAttention,
    Precisions,
    ServedBlocks,
    param_bytes,
)

FITTED_FILE = "scenarios/fitted/serving.toml"


class Constants(NamedTuple):
    """scenarios/measured/serving-constants.toml explains each."""

    kernel_gap_us: float
    sequence_us: float
    gemm_efficiency: float
    weight_only_efficiency: float
    paged_attention_efficiency: float
    routing_spread: float


def shipped_constants() -> Constants:
    return Constants(**profiles.shipped_table(FITTED_FILE)["constants"])


class StepTime(NamedTuple):
    seconds: float
    breakdown_s: dict[str, float]  # kernels by kind, the host, and exposed communication
    overlapped: bool


@cache
def _engine() -> Stack:
    return validate(Stack, profiles.profile("stack", "_serving", "stack", profiles.shipped_fit()), "stack")


def _stack(constants: Constants, decoding: bool) -> Stack:
    """While decoding, the NIC moves tokens without holding any SMs."""
    stack, rate = _engine(), constants.gemm_efficiency
    tuning = {"gemm_efficiency": rate, "expert_efficiency": rate, "routing_spread": constants.routing_spread}
    habits = stack.habits.model_copy(update={"dispatch_sms": 0} if decoding else {})
    return stack.model_copy(update={"tuning": stack.tuning.model_copy(update=tuning), "habits": habits})


def _with_one_shot_sums(system: System) -> System:
    """Inside an NVLink domain an engine's all-reduce reads every peer at once, where NCCL's hops round a ring."""
    links = system.curves.nvlink
    links = links.model_copy(update={"all_reduce": links.all_reduce.model_copy(update={"hop_us": 0.0})})
    return system.model_copy(update={"curves": system.curves.model_copy(update={"nvlink": links})})


class ServingCosts(Costs):
    def __init__(self, job: Job, constants: Constants) -> None:
        super().__init__(job)
        self.constants = constants

    @cached_property
    def _weight_only(self) -> Costs:
        """BF16 GEMMs, on a GPU that reads their weights as much sooner as they are smaller."""
        costs = Costs(self.job)
        costs.kernels = copy.copy(self.kernels)
        costs.kernels.bytes_per_s *= BF16 / WEIGHT_BYTES[WEIGHT_ONLY]
        costs.kernels.clock *= self.constants.weight_only_efficiency
        return costs

    def price(self, kernel: Kernel) -> KernelCost:
        price = super().price(kernel)
        return price._replace(
            seconds=price.seconds + self.constants.kernel_gap_us * US * getattr(kernel, "launches", 1)
        )

    def _gemm(self, g: Gemm) -> KernelCost:
        return self._weight_only.price(replace(g, dtype="bf16")) if g.dtype == WEIGHT_ONLY else super()._gemm(g)

    def _attention(self, a: FusedAttention) -> KernelCost:
        price = super()._attention(a)
        if not isinstance(a, CachedAttention):
            return price
        seconds = blend(price.seconds, self.kernels.sweep_s(a.cache_bytes), 3)
        return price._replace(seconds=seconds / (self.constants.paged_attention_efficiency if a.decoding else 1))


class Server:
    """One instance. Of a scenario it takes the model, the system and `[inference]`, and nothing about training."""

    def __init__(
        self, scenario: Scenario, instance: Instance, precisions: Precisions, drafts: int, constants: Constants
    ) -> None:
        self.asked, self.instance, self.precisions = scenario.inference, instance, precisions
        self.drafts, self.constants, layout = drafts, constants, instance.layout
        served = replace(
            scenario,
            cluster=Cluster(system=scenario.cluster.system, gpus=instance.gpus),
            system=_with_one_shot_sums(scenario.system),
            training=Training(seq_len=1, global_batch=1, mtp_layers=min(1, drafts)),
            layout=layout,
            simulation=SimulationSettings(),
        )
        mesh = Mesh.build(layout, instance.gpus)
        self.costs = {
            decoding: ServingCosts(Job(replace(served, stack=_stack(constants, decoding)), mesh, 1), constants)
            for decoding in (False, True)
        }
        self.job = self.costs[False].job
        (self.kinds,) = chunk_kinds(served, (scenario.model.layers,))
        self._times: dict[Batch, StepTime] = {}

    def weight_bytes(self, whole: bool = False) -> float:
        """What one GPU holds, or one `whole` copy of the model without the drafting layer."""
        total = 0.0
        for kind, count in Counter(kind for kind in self.kinds if not (whole and kind.role == "mtp")).items():
            for param in bare_block(kind, self.job).params:
                total += count * param_bytes(param if whole else params.local(param, self.job), self.precisions)
        return total

    def working_bytes(self, batch: Batch) -> float:
        return self._blocks(batch).working_bytes(self.kinds)

    def prefill_batch(self, tokens: float) -> Batch:
        """`tokens` of prompts in each attention group. A prompt longer than a chunk reads its cache once in each."""
        end, new = self.asked.input_len, self.asked.computed_len
        chunks = max(1.0, new / tokens)
        context = end - new + new * (chunks + 1) / (2 * chunks)
        sequences = tokens / new * chunks
        return Batch(tokens, sequences, end - new, end, context, sequences, False, self.instance.dp)

    def decode_batch(self, batch: int) -> Batch:
        """The fullest attention group's part of `batch` sequences, each with its drafts to check."""
        sequences, start, more = ceil_div(batch, self.instance.dp), self.asked.input_len, self.asked.output_len
        tokens = sequences * (1 + self.drafts)
        return Batch(tokens, sequences, start, start + more, start + more / 2, tokens, True, batch / sequences)

    def step(self, batch: Batch) -> StepTime:
        """With tokens travelling to their experts, two half batches may take turns; unless told, if that is quicker."""
        if batch not in self._times:
            can = self.instance.ep > 1 and self.instance.dp > 1 and batch.tokens > 1
            ways = (False, True) if self.asked.ep_overlap is None else (self.asked.ep_overlap,)
            times = (self._simulate(batch, way) for way in (ways if can else (False,)))
            self._times[batch] = min(times, key=lambda time: time.seconds)
        return self._times[batch]

    def _blocks(self, batch: Batch) -> ServedBlocks:
        return ServedBlocks(self.costs[batch.decoding].job, self.instance, self.precisions, batch)

    def _programs(self, batch: Batch, overlap: bool) -> list[Program]:
        """The model, and then the drafting layer: once over a prompt, or once with the head for each draft."""
        costs, blocks = self.costs[batch.decoding], self._blocks(batch.part(1 / 2) if overlap else batch)
        steps = blocks.paired if overlap else blocks.steps
        kinds = [kind for kind in self.kinds if not (batch.decoding and kind.role == "mtp")]
        made = {kind: costs.program(steps(kind)) for kind in dict.fromkeys(kinds)}
        programs = [made[kind] for kind in kinds]
        if batch.decoding and self.drafts:
            one_each = self._blocks(batch._replace(tokens=batch.sequences, logits=batch.sequences))
            programs += [
                costs.program((*one_each.steps(self.kinds[-2]), *one_each.steps(self.kinds[-1])))
            ] * self.drafts
        if batch.decoding:
            host_s = batch.sequences * self.constants.sequence_us * US / costs.system.host_speed
            programs.append((Task("schedule", "host", host_s),))
        return programs

    def _simulate(self, batch: Batch, overlap: bool) -> StepTime:
        programs, env = self._programs(batch, overlap), simpy.Environment()
        rank = Rank(env)

        def block(index: int) -> Process:
            return play(rank, programs[index])

        env.run(env.process(repeat(rank, [id(program) for program in programs], block)))
        totals = [(key, value) for key, value in rank.totals().items() if isinstance(key, tuple)]
        times, kernels = ({key[1]: s for key, s in totals if key[0] == what and s > 0} for what in ("time", "kernel"))
        slowed = times.pop("compute") / sum(kernels.values())  # by transfers that take SMs
        return StepTime(env.now, {kind: s * slowed for kind, s in kernels.items()} | times, overlap)
