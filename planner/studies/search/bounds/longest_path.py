"""The bound between the closed forms and the simulation: the longest path over the schedule, with replayed passes.

It leaves out what transfers of different kinds cost each other: the links that they share, and the SMs that data
parallelism takes from the kernels.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from planner.sim.chunk_sync import gathers_ahead, gathers_whole, reduces_whole
from planner.sim.pass_runner import BackwardPart, syncs_between_passes
from planner.sim.pricing import Costs
from planner.spec.scenario import Scenario
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.block_replays import BlockReplay, timing_of
from planner.studies.search.bounds.columns import (
    BACKWARD,
    FIRST_FORWARD,
    FORWARD,
    HOST,
    RESOURCE_INDEX,
    SERIAL,
    Array,
    summed,
)
from planner.studies.search.bounds.schedule_graph import ActionKind, ScheduleGraph, Timing, weighted_graphs
from planner.studies.search.bounds.stages import Blocks, PipelineCut
from planner.workload.blocks import is_bucketed

# Passes are put together from single blocks, and a long flush is continued from two short ones. Neither is exact.
MARGIN = 0.003

Replayer = Callable[[int | None, int | None, BackwardPart], BlockReplay]
"""The replay of a kind of block's forward pass, of another's backward pass, or of both."""


class LongestPath:
    """For layouts that differ only in their shard widths. The path is that of the best of them in each respect.

    `ops` is by kind of block and column, and `sharding` by kind of block, column and widths.
    """

    def __init__(self, costs: Costs, cut: PipelineCut, ops: Array, sharding: Array, replayer: Replayer) -> None:
        self.costs = costs
        self.scenario = costs.job.scenario
        self.cut = cut
        self.replayer = replayer
        self.least = sharding.min(axis=-1)
        by_chunk, ops_by_chunk = cut.counts @ self.least, cut.counts @ ops
        self.gathers_s = by_chunk[:, columns.FLAT_GATHER]
        if self.scenario.layout.sharding == "fsdp":  # which gathers block by block even then
            self.gathers_s = by_chunk[:, FIRST_FORWARD][:, RESOURCE_INDEX["gather"]]
        self.forward_s, self.first_forward_s, self.backward_s = (
            (ops_by_chunk[:, own] + by_chunk[:, added])[:, :HOST].max(axis=1).tolist()
            for own, added in ((FORWARD, FORWARD), (FORWARD, FIRST_FORWARD), (BACKWARD, BACKWARD))
        )
        self.reductions = _Reductions(self.scenario, cut, sharding)
        self._of_blocks: dict[tuple[Blocks, Blocks, BackwardPart, bool, bool], Timing] = {}
        self._of_kinds: dict[ActionKind, Timing] = {}

    def passes_s(self, send_s: Callable[[int, int], float]) -> Array:
        """From the first pass until every gradient is reduced. By widths."""
        total_s = sum(weight * self._end_s(graph, send_s) for weight, graph in weighted_graphs(self.costs.job))
        return np.asarray((1 - MARGIN) * total_s)

    def _end_s(self, graph: ScheduleGraph, send_s: Callable[[int, int], float]) -> Array:
        for kind in graph.kinds:
            if kind not in self._of_kinds:
                self._of_kinds[kind] = self._timing(kind)
        timings = [self._of_kinds[kind] for kind in graph.kinds]
        ends_s = graph.ends_s(timings, [send_s(*channel) for channel in graph.channels])
        last = [index for index, kind in enumerate(graph.kinds) if kind.last_weights]
        chunks = np.array([graph.kinds[index].weights for index in last])
        last_passes_s = np.array([max(timings[index].seconds, timings[index].launch_to_end_s) for index in last])
        hidden_s = last_passes_s * self.reductions.overlaps[chunks]
        tails_s = np.maximum(self.reductions.queue_s[chunks] - hidden_s[:, None], self.reductions.exposed_s[chunks])
        end_s: Array = (ends_s[last, None] + tails_s).max(axis=0)
        return end_s

    def _timing_of_blocks(
        self, forward: Blocks, backward: Blocks, part: BackwardPart, first: bool, scatters: bool
    ) -> Timing:
        """Where FSDP `scatters` in the pass, a block waits for the one before it, at least if they are of one kind."""
        before_s = self.least[:, FIRST_FORWARD if first else FORWARD][:, SERIAL].tolist()
        regather_s = self.least[:, columns.BEFORE_BACKWARD].tolist()
        after_s = self.reductions.after_scattering_s if scatters else self.reductions.after_block_s
        scatter_s = self.least[:, columns.LAST_BACKWARD][:, RESOURCE_INDEX["reduce-scatter"]].tolist()
        pairs = self.cut.pairs(forward, backward)
        blocks = [
            (
                (0 if one is None else before_s[one])
                + (0 if other is None or part == "weights" else regather_s[other]),
                self.replayer(one, other, part),
                0 if other is None or part == "inputs" else after_s[other],
                scatter_s[other] if scatters and other is not None and following == other else 0,
            )
            for (one, other), (_, following) in pairwise([*pairs, (None, None)])
        ]
        return timing_of(blocks, self.costs.pass_overhead_s, syncs_between_passes(self.cut.schedule))

    def _timing(self, kind: ActionKind) -> Timing:
        """The timing of the action's blocks, or that of its busiest resource, with any wait for a whole chunk."""
        key = *self.cut.blocks_of(kind), kind.first_forward, self.reductions.scatters_in(kind)
        if key not in self._of_blocks:
            self._of_blocks[key] = self._timing_of_blocks(*key)
        timing = self._of_blocks[key]
        seconds, not_before_s, then_s = timing.seconds, 0.0, 0.0
        if kind.backward is not None and kind.weights is not None:
            seconds = max(seconds, self.backward_s[kind.backward])
        if kind.forward is not None:
            seconds = max(seconds, self.forward_s[kind.forward])
        if kind.forward is not None and kind.first_forward:
            if not gathers_whole(self.scenario, kind.forward):
                seconds = max(seconds, self.first_forward_s[kind.forward])
            elif gathers_ahead(self.scenario):
                so_far = slice(kind.forward + 1)  # the stage gathers its chunks one after the other
                not_before_s = float(self.cut.same_stage[kind.forward, so_far] @ self.gathers_s[so_far])
            else:
                seconds += float(self.gathers_s[kind.forward])
        if kind.weights is not None and kind.last_weights:
            then_s = self.reductions.blocking_s[kind.weights]
        host_lead_s = timing.host_lead_at_end_s
        if host_lead_s is not None:
            host_lead_s += seconds - timing.seconds
        return Timing(seconds, timing.launch_to_end_s, timing.launch_s, host_lead_s, not_before_s, then_s)


class _Reductions:
    """What follows each chunk's last backward pass. The arrays are by chunk and, where they have two axes, widths."""

    def __init__(self, scenario: Scenario, cut: PipelineCut, sharding: Array) -> None:
        chunks = range(len(cut.blocks))
        fsdp = scenario.layout.sharding == "fsdp"
        every_pass_reduces = fsdp or scenario.layout.sharding == "zero2"
        at_the_end = not every_pass_reduces and not scenario.stack.dp_overlap
        whole = np.array([at_the_end or reduces_whole(scenario, chunk) for chunk in chunks])
        by_block = np.array([every_pass_reduces or is_bucketed(scenario, chunk) for chunk in chunks])
        loads = np.where(
            by_block[:, None, None],
            summed(cut.counts, sharding[:, columns.LAST_BACKWARD] - sharding[:, BACKWARD]),
            summed(cut.counts, sharding[:, columns.FLAT_REDUCTION]),
        )
        queued = cut.same_stage if at_the_end else np.tril(cut.same_stage)

        self.overlaps = ~whole
        """Whether the reduction begins during that pass."""
        self.queue_s = summed(queued, loads).max(axis=1)
        """Its time, with that of the reductions that the stage starts later."""
        waits_in_the_pass = ~whole & (not scenario.stack.dp_overlap)
        self.exposed_s = loads[:, SERIAL] * ~waits_in_the_pass[:, None]
        """The part that nothing can hide. A wait between two blocks may only take the place of one for the host."""
        self._in_every_pass = fsdp and scenario.layout.pp == 1
        self._in_last_pass = (~whole & fsdp).tolist()
        steady_s, last_s = (
            sharding[:, one_pass][:, SERIAL] - sharding[:, columns.BEFORE_BACKWARD]
            for one_pass in (BACKWARD, columns.LAST_BACKWARD)
        )
        self.after_block_s = self.after_scattering_s = steady_s.min(axis=-1).tolist()
        """By kind of block, what follows its gradients at the best widths: in any pass, and where FSDP scatters."""
        if scenario.layout.pp > 1 and any(self._in_last_pass):  # what was exposed is then in the pass
            is_embedding = np.arange(len(sharding)) == cut.blocks[0][0]  # whose reduction outlives it
            self.exposed_s = (cut.counts * is_embedding) @ (last_s - steady_s) * scenario.stack.dp_overlap
            self.after_scattering_s = np.where(is_embedding[:, None], steady_s, last_s).min(axis=-1).tolist()
        self.blocking_s = (loads.max(axis=1).min(axis=1) * whole * fsdp).tolist()
        """How long the stage waits for it, at the best widths."""

    def scatters_in(self, kind: ActionKind) -> bool:
        """Whether FSDP reduces each block's gradients as the action computes them."""
        if kind.weights is None:
            return False
        return self._in_every_pass or (kind.last_weights and self._in_last_pass[kind.weights])
