"""One training step, simulated: the microbatches, and then the optimizer."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import simpy

from planner.engine.rank import Rank
from planner.mesh.job import Job
from planner.sim.optimizer import OptimizerUpdate
from planner.sim.pass_runner import PassRunner
from planner.sim.pipeline import Pipeline, PipelineOutcome
from planner.sim.pricing import Costs
from planner.sim.replay import Replays
from planner.sim.unfolded import every_rank
from planner.spec.scenario import Scenario
from planner.workload.blocks import Block, Blocks


@dataclass(frozen=True)
class Options:
    """`record` keeps every span for a trace. Without `shortcuts`, nothing that repeats is skipped."""

    record: bool = False
    shortcuts: bool = True


class Simulation:
    """The two phases of a step, each simulated when it is first asked for."""

    def __init__(self, job: Job, options: Options | None = None, blocks: Blocks | None = None) -> None:
        """`blocks` can be those of a like job, if only its prices differ."""
        options = options or Options()
        self.job, self.options, self.unfolded = job, options, bool(job.scenario.simulation.unfolded)
        self.costs, self.blocks = Costs(job), blocks or Blocks(job)
        self.shorten = options.shortcuts and not options.record
        passes = PassRunner(self.costs, skip=self.shorten and not self.unfolded)
        replays = None if self.unfolded else Replays(passes, options.record)
        self.pipeline = Pipeline(passes, self.blocks, self._ranks, replays)

    def reweighed(self, scenario: Scenario) -> "Simulation":
        """The same timeline, for a scenario that differs only in the memory that is added to its ledgers."""
        other = copy.copy(self)
        other.job = replace(self.job, scenario=scenario)
        return other

    def _ranks(self, env: simpy.Environment) -> list[Rank]:
        if self.unfolded:
            return every_rank(env, self.costs, self.options.record)
        return [Rank(env, stage, self.options.record) for stage in range(self.job.scenario.layout.pp)]

    @cached_property
    def microbatches(self) -> PipelineOutcome:
        return self.pipeline.outcome(self.shorten)

    @cached_property
    def updates(self) -> list[OptimizerUpdate]:
        """For each stage. DualPipe's two copies of a chunk share one optimizer state."""
        schedule, made = self.job.schedule, dict[tuple[Block, ...], OptimizerUpdate]()
        owned = [sum(self.pipeline.owned_chunks(stage), ()) for stage in range(schedule.pp)]
        for blocks in dict.fromkeys(owned):
            made[blocks] = OptimizerUpdate(self.pipeline.passes.traffic, blocks)
        return [made[blocks] for blocks in owned]

    def resident(self, stage: int) -> dict[str, float]:
        """The bytes that a stage's ranks hold between steps. The ledgers count from here."""
        workspace, update = self.job.scenario.stack.tuning.workspace_gib * 2**30, self.updates[stage]
        state = dict(
            update.state(self.pipeline.blocks_of(stage)), buffers=workspace + self.pipeline.receive_bytes(stage)
        )
        return state | {"optimizer": state["optimizer"] + update.uneven_bytes()}

    @cached_property
    def optimizer(self) -> list[tuple[Rank, float]]:
        """Each rank after its update, which starts from an empty timeline, and when it finished."""
        env = simpy.Environment()
        ranks, ends = self._ranks(env), dict[Rank, float]()
        for rank in ranks:
            process = env.process(self.updates[rank.stage].run(rank))
            process.callbacks.append(lambda _, rank=rank: ends.update({rank: env.now}))  # type: ignore[misc]
        env.run()
        return [(rank, ends[rank]) for rank in ranks]

    @property
    def slowest_update(self) -> tuple[Rank, float]:
        """The rank that finishes its update last and, among those, computes longest."""
        return max(self.optimizer, key=lambda done: (done[1], done[0].tally["time", "optimizer"]))
