"""One step of a serving instance, simulated: a chunk of prefill, a token for each sequence of a batch, or both."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import simpy

from planner.engine.rank import Process, Rank, Tally, Task
from planner.engine.steady_state import repeat
from planner.machine.kernels import US
from planner.mesh.job import Job
from planner.mesh.mesh import Mesh
from planner.mesh.serving_instance import Instance
from planner.mesh.shards import ceil_div
from planner.sim.lowering import Program, lower, play
from planner.spec.cached import cached_property
from planner.spec.scenario import Cluster, Scenario, SimulationSettings, Training
from planner.studies.serving.pricing import ServingConstants, ServingCosts, engine_stack, with_one_shot_all_reduce
from planner.workload import params
from planner.workload.blocks import bare_block, model_blocks
from planner.workload.serving import ServedBlocks
from planner.workload.serving_builder import Batch, Precisions, ServingOpBuilder

Batches = tuple[Batch, ...]  # of one step: prompts, decoding sequences, or the one and then the other


class StepTime(NamedTuple):
    seconds: float
    breakdown_s: dict[str, float]  # kernels by kind, the host, and exposed communication
    overlapped: bool  # whether two half batches took turns


class Server:
    """One instance. Of a scenario it takes the model, the system and `[inference]`, and nothing about training.

    With `drafts`, decoding is speculative, and an MTP block makes that many draft tokens in each step.
    """

    def __init__(
        self, scenario: Scenario, instance: Instance, precisions: Precisions, drafts: int, constants: ServingConstants
    ) -> None:
        self.settings = scenario.inference
        self.instance = instance
        self.precisions = precisions
        self.drafts = drafts
        self.constants = constants
        served = replace(
            scenario,
            cluster=Cluster(system=scenario.cluster.system, gpus=instance.gpus),
            system=with_one_shot_all_reduce(scenario.system),
            training=Training(seq_len=1, global_batch=1, mtp_layers=min(1, drafts)),
            layout=instance.layout,
            simulation=SimulationSettings(),
        )
        mesh = Mesh.build(instance.layout, instance.gpus)
        self.costs: dict[bool, ServingCosts] = {}  # by whether the step decodes
        for decoding in (False, True):
            job = Job(replace(served, stack=engine_stack(constants, decoding)), mesh, microbatches=1)
            self.costs[decoding] = ServingCosts(job, constants)
        self.job = self.costs[False].job
        self.kinds = model_blocks(scenario.model, served.training.mtp_layers)
        self._times: dict[Batches, StepTime] = {}
        self._weight_bytes: dict[bool, float] = {}

    def weight_bytes(self, whole: bool = False) -> float:
        """What one GPU holds, or one `whole` copy of the model without the drafting block."""
        if whole not in self._weight_bytes:
            kinds = [kind for kind in self.kinds if not (whole and kind.role == "mtp")]
            self._weight_bytes[whole] = sum(
                count * self.precisions.stored_bytes(param if whole else params.local(param, self.job))
                for kind, count in Counter(kinds).items()
                for param in bare_block(kind, self.job).params
            )
        return self._weight_bytes[whole]

    @cached_property
    def working_bytes_per_token(self) -> float:
        """The activations that a step needs at once."""
        tokens = self.settings.prefill_chunk
        return self._blocks(self.prefill_batch(tokens)).working_bytes() / tokens

    def prefill_batch(self, tokens: float) -> Batch:
        """`tokens` of prompts in each attention group. A prompt longer than a chunk reads its cache once in each."""
        end = self.settings.input_len
        computed = self.settings.computed_len
        chunks = max(1.0, computed / tokens)
        sequences = tokens / computed * chunks
        return Batch(
            tokens=tokens,
            sequences=sequences,
            start=end - computed,
            end=end,
            context=end - computed + computed * (chunks + 1) / (2 * chunks),
            logits=sequences,
            decoding=False,
            groups=self.instance.dp,
        )

    def decode_batch(self, batch: int) -> Batch:
        """The fullest attention group's part of `batch` sequences, each with its drafts to check."""
        input_len, output_len = self.settings.input_len, self.settings.output_len
        sequences = ceil_div(batch, self.instance.dp)
        tokens = sequences * (1 + self.drafts)
        return Batch(
            tokens=tokens,
            sequences=sequences,
            start=input_len,
            end=input_len + output_len,
            context=input_len + output_len / 2,
            logits=tokens,
            decoding=True,
            groups=batch / sequences,
        )

    def step(self, batch: Batch, beside: Batch | None = None) -> StepTime:
        """One step over `batch`. In a mixed step that is the prompts, and the sequences `beside` them decode."""
        batches = (batch, beside) if beside else (batch,)
        if batches not in self._times:
            times = [self._simulate(batches, overlap) for overlap in self._overlap_choices(batches)]
            self._times[batches] = min(times, key=lambda time: time.seconds)
        return self._times[batches]

    def _overlap_choices(self, batches: Batches) -> tuple[bool, ...]:
        """Where tokens travel to their experts, two half batches may take turns. Unless told, both ways are tried."""
        if self.instance.ep == 1 or self.instance.dp == 1 or sum(batch.tokens for batch in batches) <= 1:
            return (False,)
        if self.settings.ep_overlap is None:
            return (False, True)
        return (self.settings.ep_overlap,)

    def _blocks(self, *batches: Batch) -> ServedBlocks:
        spread = self.constants.popularity_spread
        builder = partial(ServingOpBuilder, self.job.scenario, self.instance, self.precisions, spread)
        return ServedBlocks(builder, batches)

    def _programs(self, batches: Batches, overlap: bool) -> list[Program]:
        """The model, and then the drafting block: once over a prompt, and once with the head for each draft."""
        blocks = self._blocks(*(batch.half() if overlap else batch for batch in batches))
        costs = self.costs[blocks.build.batch.decoding]
        instructions = blocks.paired_instructions if overlap else blocks.instructions
        kinds = [kind for kind in self.kinds if not (batches[0].decoding and kind.role == "mtp")]
        by_kind = {kind: lower(costs, instructions(kind)) for kind in dict.fromkeys(kinds)}
        programs = [by_kind[kind] for kind in kinds]
        batch = batches[-1]
        if not batch.decoding:
            return programs
        if self.drafts:
            one_token_each = self._blocks(batch._replace(tokens=batch.sequences, logits=batch.sequences))
            mtp, head = self.kinds[-2:]
            draft = lower(self.costs[True], (*one_token_each.instructions(mtp), *one_token_each.instructions(head)))
            programs += [draft] * self.drafts
        scheduling_us = self.constants.step_us + batch.sequences * self.constants.sequence_us
        return [*programs, (Task("schedule", "host", scheduling_us * US / costs.system.host_speed),)]

    def _simulate(self, batches: Batches, overlap: bool) -> StepTime:
        programs = self._programs(batches, overlap)
        env = simpy.Environment()
        rank = Rank(env)

        def block(index: int) -> Process:
            return play(rank, programs[index])

        env.run(env.process(repeat(rank, [id(program) for program in programs], block)))
        totals = rank.totals()
        accounts_s, kernels_s = _section(totals, "time"), _section(totals, "kernel")
        slowdown = accounts_s.pop("compute") / sum(kernels_s.values())  # by transfers that take SMs
        breakdown_s = {kind: seconds * slowdown for kind, seconds in kernels_s.items()} | accounts_s
        return StepTime(env.now, breakdown_s, overlap)


def _section(totals: Tally, name: str) -> dict[str, float]:
    """The positive sums whose keys are `(name, part)`, by part."""
    return {key[1]: value for key, value in totals.items() if isinstance(key, tuple) and key[0] == name and value > 0}
