"""One training step, simulated: the microbatches, and then the optimizer."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import simpy

from planner.engine.rank import Process, Rank
from planner.engine.steady_state import PipelineOutcome
from planner.mesh.job import Job
from planner.mesh.stragglers import simulated_pipelines
from planner.sim import document_waits
from planner.sim.optimizer import OptimizerUpdate
from planner.sim.pass_runner import PassRunner
from planner.sim.pipeline import Pipeline
from planner.sim.pricing import Costs
from planner.sim.replay import Replays
from planner.sim.result import GIB
from planner.sim.slowest_rank import SlowestRanks
from planner.sim.unfolded import unfolded_ranks
from planner.spec.cached import cached_property
from planner.spec.scenario import Scenario
from planner.workload.blocks import Blocks
from planner.workload.document_luck import Waits


@dataclass(frozen=True)
class Options:
    """`record` keeps every span for a trace. Without `shortcuts`, nothing that repeats is skipped."""

    record: bool = False
    shortcuts: bool = True


class UpdatedRank(NamedTuple):
    """A rank after the optimizer step, whose timeline starts at 0."""

    rank: Rank
    end_s: float


class Simulation:
    """The two phases of a step, each simulated when it is first asked for."""

    def __init__(self, job: Job, options: Options | None = None, blocks: Blocks | None = None) -> None:
        """`blocks` can be those of a like job, if only its prices differ."""
        self.job = job
        self.options = options or Options()
        self.pipelines = simulated_pipelines(job)
        self.unfolded = bool(job.scenario.simulation.unfolded) or len(self.pipelines) > 1
        self.costs = Costs(job)
        self.blocks = blocks or Blocks(job)
        self._shorten = self.options.shortcuts and not self.options.record
        runner = PassRunner(self.costs, skip=self._shorten and not self.unfolded)
        self._slowest = SlowestRanks(self.costs, self.pipelines[0])
        replays = None if self.unfolded else Replays(runner, self.options.record)
        slow_replays = {
            stage: Replays(runner, self.options.record, partial(self._slowest.rank, stage=stage))
            for stage in (() if self.unfolded else self._slowest.slow_stages)
        }
        self.pipeline = Pipeline(runner, self.blocks, self._make_ranks, replays, slow_replays)

    def with_memory_constants(self, scenario: Scenario) -> "Simulation":
        """The same timeline, for a scenario that differs only in the memory that is added to its ledgers."""
        other = copy.copy(self)
        other.job = replace(self.job, scenario=scenario)
        return other

    def _make_ranks(self, env: simpy.Environment) -> list[Rank]:
        """One rank for each stage, its slowest, unless several of a stage have to be simulated."""
        if self.unfolded:
            return unfolded_ranks(env, self.costs, self.pipelines, self.options.record)
        return [self._slowest.rank(env, stage, self.options.record) for stage in range(self.job.scenario.layout.pp)]

    @cached_property
    def microbatches(self) -> PipelineOutcome:
        return document_waits.with_waits(self.pipeline.outcome(self._shorten), self.document_waits_s)

    @cached_property
    def document_waits_s(self) -> Waits:
        return document_waits.waits_s(self.costs, self.blocks)

    @cached_property
    def updates(self) -> list[OptimizerUpdate]:
        """For each stage. Stages that own like blocks share one."""
        owned = [self.pipeline.owned_blocks(stage) for stage in range(self.job.scenario.layout.pp)]
        dp_costs = self.pipeline.runner.dp_costs
        by_blocks = {blocks: OptimizerUpdate(dp_costs, blocks) for blocks in dict.fromkeys(owned)}
        return [by_blocks[blocks] for blocks in owned]

    def resident_bytes(self, stage: int) -> dict[str, float]:
        """What a stage's ranks hold between steps, by category. The ledgers count from here."""
        update = self.updates[stage]
        sizes = update.resident_bytes(self.pipeline.held_blocks(stage))
        sizes["optimizer"] += update.uneven_bytes()
        sizes["buffers"] = self.job.scenario.stack.tuning.workspace_gib * GIB + self.pipeline.receive_bytes(stage)
        return sizes

    def _twin(self, stage: int) -> int | None:
        """The other stage that holds this one's chunks, if the schedule keeps two copies of the model."""
        schedule = self.job.schedule
        if schedule.copies == 1:
            return None
        return schedule.stage_of(schedule.owned_chunks(stage)[0], microbatch=1)

    @cached_property
    def optimizer(self) -> list[UpdatedRank]:
        env = simpy.Environment()
        ranks = self._make_ranks(env)
        end_s: dict[Rank, float] = {}

        def update(rank: Rank) -> Process:
            yield from self.updates[rank.stage].run(rank, self.pipeline.held_blocks(rank.stage), self._twin(rank.stage))
            end_s[rank] = env.now

        for rank in ranks:
            env.process(update(rank))
        env.run()
        return [UpdatedRank(rank, end_s[rank]) for rank in ranks]

    @property
    def slowest_update(self) -> UpdatedRank:
        """The rank that finishes its update last and, among those, computes longest."""
        return max(self.optimizer, key=lambda done: (done.end_s, done.rank.tally["time", "optimizer"]))
