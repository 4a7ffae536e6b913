"""All the microbatches of a step, on all the stages, until every gradient is reduced."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import simpy

from planner.engine.completion import Completion
from planner.engine.rank import Process, Rank, Tally, Task
from planner.engine.steady_state import HOST_LEAD, PipelineOutcome, extrapolated
from planner.files.errors import refuse
from planner.mesh.effort import MAX_PASSES
from planner.sim.pass_runner import PassRunner, Work
from planner.sim.replay import Replays
from planner.sim.stage import Receives, StageRunner
from planner.workload.blocks import Block, Blocks, flat_groups
from planner.workload.ops import Collective

CHEAP_PASSES = 64  # so few replayed passes cost less than a second simulation would
LONGEST_RUN = 2 * MAX_PASSES  # where the runs that were counted beforehand do not settle

MakeRanks = Callable[[simpy.Environment], list[Rank]]


class _LastPass(NamedTuple):
    """A rank as its last pass ended."""

    end_s: float
    host_lead_s: float
    exposed_dp_s: float
    exposed_offload_s: float


class Pipeline:
    """The stages of one job. A job without pipeline parallelism has one."""

    def __init__(
        self,
        runner: PassRunner,
        blocks: Blocks,
        make_ranks: MakeRanks,
        replays: Replays | None,
        slow_replays: Mapping[int, Replays],
    ) -> None:
        """`slow_replays` is by stage, for those whose passes take longer than the others'."""
        self.runner = runner
        self.costs = runner.costs
        self.job = runner.costs.job
        self.schedule = self.job.schedule
        self.chunks = blocks.chunks
        self.make_ranks = make_ranks
        self.replays = replays
        self.stages = StageRunner(runner, blocks, replays)
        self._slow_stages = {stage: StageRunner(runner, blocks, own) for stage, own in slow_replays.items()}

    def held_blocks(self, stage: int) -> list[Block]:
        """The blocks whose weights a stage computes with."""
        return [block for chunk in self.schedule.held_chunks(stage) for block in self.chunks[chunk]]

    def owned_blocks(self, stage: int) -> tuple[Block, ...]:
        """The blocks whose optimizer state a stage has."""
        return tuple(block for chunk in self.schedule.owned_chunks(stage) for block in self.chunks[chunk])

    def receive_bytes(self, stage: int) -> float:
        """The buffers that a stage keeps for its neighbours' sends, if it has them for every microbatch."""
        if not self.costs.stack.habits.keeps_receives:
            return 0.0
        return self.schedule.receives(stage) * self.job.flush * self.stages.boundary.bytes

    def outcome(self, shorten: bool) -> PipelineOutcome:
        """With `shorten`, long runs of microbatches and of flushes are extrapolated.

        Each rank's tally also has its bytes by category: at the `peak`, at the `end`, and each one's own `high`.
        """
        per_flush = self.job.flush
        flushes = self.job.microbatches // per_flush
        is_cheap = self.replays and self.job.microbatches * self.schedule.chunks <= CHEAP_PASSES
        if not shorten or is_cheap:
            return self._simulate(flushes, per_flush)
        least, period = self.schedule.steady_state(self.stages.paired)

        def short_run(count: int, microbatches: int) -> PipelineOutcome:
            if 2 * self.schedule.chunks * count * microbatches > LONGEST_RUN:
                rule = f"the pipeline finds no steady state in {LONGEST_RUN:,} passes, which is the limit"
                raise refuse("training.global_batch", self.job.scenario.training.global_batch, rule, ["a smaller one"])
            return self._simulate(count, microbatches)

        def some_flushes(count: int) -> PipelineOutcome:
            return extrapolated(partial(short_run, count), per_flush, least, period)

        return extrapolated(some_flushes, flushes, least=2, period=1)

    def _simulate(self, flushes: int, microbatches: int) -> PipelineOutcome:
        env = simpy.Environment()
        ranks = self.make_ranks(env)
        receives: dict[int, Receives] = defaultdict(lambda: defaultdict(partial(Completion, env)))
        last_passes: dict[Rank, _LastPass] = {}

        def step(rank: Rank) -> Process:
            dp = self.runner.data_parallel(rank)
            yield from rank.wait(env.timeout(self.costs.step_overhead_s), "host")
            rank.sync()
            stages = self._slow_stages.get(rank.stage, self.stages)
            yield from stages.run(rank, dp, flushes, microbatches, receives[rank.pipeline])
            last_passes[rank] = _LastPass(
                env.now, env.now - rank.host_s, rank.tally["time", "dp"], rank.tally["time", "offload"]
            )
            yield from dp.finish(self.held_blocks(rank.stage))
            if exchange := self._twin_gradient_exchange(rank.stage):
                yield rank.launch("pp twin", exchange)

        env.run(env.all_of([env.process(step(rank)) for rank in ranks]))
        slowest_gpu_s = self.costs.slowest_replica_excess * max(map(_kernel_s, ranks))
        passes_end_s = max(last.end_s for last in last_passes.values())
        tallies = [_final_tally(rank, last_passes[rank], passes_end_s, slowest_gpu_s) for rank in ranks]
        return PipelineOutcome(env.now + slowest_gpu_s, tallies, [rank.record for rank in ranks if rank.record])

    def _twin_gradient_exchange(self, stage: int) -> Task | None:
        """Weights that two stages both hold, by DualPipe, tied embeddings or MTP, need their gradients added."""
        scenario, schedule = self.job.scenario, self.schedule
        ends = [schedule.stage_of(0, 0), schedule.stage_of(schedule.chunks - 1, 0)]
        two_tables = scenario.model.tied_embeddings or scenario.training.mtp_layers
        if schedule.copies > 1:
            blocks = self.owned_blocks(stage)
            twin = schedule.stage_of(schedule.owned_chunks(stage)[0], microbatch=1)
        elif two_tables and stage in ends and not schedule.ends_share_a_stage:
            blocks = self.chunks[0][:1]
            twin = ends[1] if stage == ends[0] else ends[0]
        else:
            return None
        size_bytes = sum(group.stored for group in flat_groups(blocks)) * self.runner.dp_costs.grad_bytes
        return self.costs.send(Collective("pp twin gradients", "send", ("pp",), size_bytes), stage, twin)

    def pace_s(self, stage: int) -> float:
        """A stage's time for one microbatch in the steady state, if it never waited for its neighbours' passes."""
        chunks = [self.chunks[chunk] for chunk in self.schedule.owned_chunks(stage)]
        if self.stages.paired:
            works = [Work(forward=one, backward=other) for one, other in zip(chunks, chunks[::-1], strict=True)]
        else:
            works = [work for chunk in chunks for work in (Work(forward=chunk), Work(backward=chunk))]
        return self._period_s(works)

    def forward_s(self, stage: int) -> float:
        """The same for the forward passes alone."""
        return self._period_s([Work(forward=self.chunks[chunk]) for chunk in self.schedule.owned_chunks(stage)])

    def _period_s(self, works: list[Work]) -> float:
        """The time of one round of some passes that repeat, once the host has had a round to settle."""
        replays = self.replays or Replays(self.runner, record=False)
        env = simpy.Environment()
        rank = Rank(env)

        def one_round() -> Process:
            for work in works:
                yield from rank.run(replays.task(work))

        env.run(env.process(one_round()))
        start_s = env.now
        env.run(env.process(one_round()))
        return env.now - start_s


def _kernel_s(rank: Rank) -> float:
    """The time of the kernels that a rank has run, when nothing slows them."""
    return sum(seconds for key, seconds in rank.totals().items() if isinstance(key, tuple) and key[0] == "kernel")


def _final_tally(rank: Rank, last_pass: _LastPass, passes_end_s: float, slowest_gpu_s: float) -> Tally:
    """A stage that is done waits: in the bubble until every stage's passes end, and for gradients after that."""
    tally = rank.totals()
    tally["time", "bubble"] += passes_end_s - last_pass.end_s
    tally["time", "offload"] += last_pass.exposed_offload_s - rank.tally["time", "offload"]
    tally["time", "dp"] += last_pass.exposed_dp_s - rank.tally["time", "dp"] + rank.env.now - passes_end_s
    tally["time", "slowest_gpu"] = slowest_gpu_s
    tally[HOST_LEAD] = last_pass.host_lead_s
    ledger = rank.ledger
    for moment, sizes in (("peak", ledger.at_peak), ("end", ledger.now), ("high", ledger.category_peaks)):
        for category, size in sizes.items():
            tally[moment, category] = size
    return tally
