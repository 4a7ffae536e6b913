"""A schedule as a graph of actions that wait for each other, and the longest path through it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from planner.mesh.job import Job
from planner.mesh.schedules.base import Schedule
from planner.studies.search.bounds.columns import Array
from planner.workload.overlap import pairs_microbatches

NOWHERE = 0  # the slot of an input that is not waited for


class ActionKind(NamedTuple):
    """An action without its microbatch numbers. Each of the first three is a chunk, or None."""

    forward: int | None
    backward: int | None  # for the inputs' gradients
    weights: int | None  # for the weights' gradients
    first_forward: bool  # of that chunk on that stage
    last_weights: bool


class Timing(NamedTuple):
    """How long an action takes, as a replay in the simulator does."""

    seconds: float
    launch_to_end_s: float
    launch_s: float
    host_lead_at_end_s: float | None
    not_before_s: float = 0.0
    then_s: float = 0.0  # for which the stage is busy once it has sent its results


_Sends = tuple[tuple[int, int], ...]
"""A slot and a channel for each."""
_Node = tuple[int, int, int, int, _Sends]
"""An action's stage, its kind, the slots that hold the arrival times of its two inputs, and its sends.

A search makes very many nodes, and plain tuples are much quicker to make.
"""


class ScheduleGraph:
    """One flush of a schedule, with its actions in an order in which each comes after those that it waits for."""

    def __init__(self, schedule: Schedule, microbatches: int, paired: bool) -> None:
        self.schedule = schedule
        self.microbatches = microbatches
        self.paired = paired
        self.blocks_on_sends = schedule.blocks_on_sends and not paired
        self._kinds: dict[tuple[Any, ...], int] = {}  # by the fields of an `ActionKind`
        self._channels: dict[tuple[int, int, int], int] = {}
        by_stage = [self._nodes_of(stage) for stage in range(schedule.pp)]
        self._nodes = self._in_running_order(by_stage)
        self._kinds_by_stage = np.array([node[1] for nodes in by_stage for node in nodes])
        self._stage_starts = np.cumsum([0, *map(len, by_stage[:-1])])
        self.kinds = [ActionKind(*kind) for kind in self._kinds]
        self.channels = [(source, target) for source, target, _ in self._channels]
        """The two stages at the ends of each queue of sends."""

    def _slot(self, chunk: int, way: int) -> int:
        """Of the first microbatch's input to a chunk, which comes along the chunks (`way` is 1) or back (-1)."""
        if not (0 <= chunk < self.schedule.chunks and 0 <= chunk - way < self.schedule.chunks):
            return NOWHERE
        return 1 + (2 * chunk + (way < 0)) * self.microbatches

    def _routes(self, stage: int, way: int) -> dict[int, list[tuple[int, _Sends]]]:
        """By chunk of the stage and by microbatch: the slot of the pass's input, and its sends."""
        routes: dict[int, list[tuple[int, _Sends]]] = {}
        for chunk in self.schedule.held_chunks(stage):
            first_in, first_out = self._slot(chunk, way), self._slot(chunk + way, way)
            targets = [self.schedule.stage_of(chunk + way, parity) for parity in (0, 1) if first_out]
            channels = [self._channels.setdefault((stage, target, way), len(self._channels)) for target in targets]
            routes[chunk] = [
                (first_in and first_in + number, ((first_out + number, channels[number % 2]),) if first_out else ())
                for number in range(self.microbatches)
            ]
        return routes

    def _nodes_of(self, stage: int) -> list[_Node]:
        weights_left = dict.fromkeys(self.schedule.held_chunks(stage), self.microbatches // self.schedule.copies)
        along, back = self._routes(stage, 1), self._routes(stage, -1)
        begun: set[int] = set()
        kinds = self._kinds
        nodes = []
        for forward, backward, weights, split in self.schedule.actions(stage, self.microbatches, self.paired):
            weights = None if split else backward or weights
            first_forward = last_weights = False
            if forward and forward.chunk not in begun:
                begun.add(forward.chunk)
                first_forward = True
            if weights:
                weights_left[weights.chunk] -= 1
                last_weights = not weights_left[weights.chunk]
            kind = (
                forward and forward.chunk,
                backward and backward.chunk,
                weights and weights.chunk,
                first_forward,
                last_weights,
            )
            first_input, sends = along[forward.chunk][forward.microbatch] if forward else (NOWHERE, ())
            second_input, more_sends = back[backward.chunk][backward.microbatch] if backward else (NOWHERE, ())
            nodes.append((stage, kinds.setdefault(kind, len(kinds)), first_input, second_input, sends + more_sends))
        return nodes

    def _in_running_order(self, by_stage: list[list[_Node]]) -> list[_Node]:
        arrived = {NOWHERE}
        waiting = [nodes[::-1] for nodes in by_stage]
        order: list[_Node] = []
        while any(waiting):
            done_before = len(order)
            for nodes in waiting:
                while nodes:
                    _, _, first_input, second_input, sends = nodes[-1]
                    if first_input not in arrived or second_input not in arrived:
                        break
                    order.append(nodes.pop())
                    for slot, _ in sends:
                        arrived.add(slot)
            assert len(order) > done_before, "the schedule's stages wait for each other"
        return order

    def ends_s(self, timings: Sequence[Timing], sends_s: Sequence[float]) -> Array:
        """For each kind of action, when the last one ends, given a timing for each kind and a time for each channel.

        This is the search's hottest loop, so it compares where `max` would read better.
        """
        gpu_s, host_s = [0.0] * self.schedule.pp, [0.0] * self.schedule.pp
        arrival_s = [0.0] * (1 + 2 * self.schedule.chunks * self.microbatches)
        free_s = [0.0] * len(self.channels)
        ends_s = [0.0] * len(self.kinds)
        blocks_on_sends = self.blocks_on_sends
        plain_timings: list[tuple[Any, ...]] = list(map(tuple, timings))  # which are quicker to unpack
        for stage, kind, first_input, second_input, sends in self._nodes:
            seconds, launch_to_end_s, launch_s, host_lead_s, now_s, then_s = plain_timings[kind]
            if gpu_s[stage] > now_s:
                now_s = gpu_s[stage]
            if arrival_s[first_input] > now_s:
                now_s = arrival_s[first_input]
            if arrival_s[second_input] > now_s:
                now_s = arrival_s[second_input]
            now_s += seconds
            if host_s[stage] + launch_to_end_s > now_s:
                now_s = host_s[stage] + launch_to_end_s
            host_s[stage] = host_s[stage] + launch_s if host_lead_s is None else now_s - host_lead_s
            if now_s > ends_s[kind]:
                ends_s[kind] = now_s
            for slot, channel in sends:
                sent_s = (now_s if now_s > free_s[channel] else free_s[channel]) + sends_s[channel]
                arrival_s[slot] = free_s[channel] = sent_s
                if blocks_on_sends:
                    now_s = sent_s
            gpu_s[stage] = now_s + then_s
        return np.array(ends_s)

    def peak_bytes(self, rises: Array, nets: Array) -> Array:
        """By stage, if each kind of action holds `rises` more at its peak and `nets` more at its end."""
        kinds = self._kinds_by_stage
        before = np.cumsum(nets[kinds]) - nets[kinds]
        peaks: Array = np.maximum.reduceat(before + rises[kinds], self._stage_starts) - before[self._stage_starts]
        return peaks


@lru_cache(maxsize=256)
def _graph(schedule: Schedule, microbatches: int, paired: bool) -> ScheduleGraph:
    return ScheduleGraph(schedule, microbatches, paired)


def weighted_graphs(job: Job) -> list[tuple[float, ScheduleGraph]]:
    """Graphs whose weighted sum stands for a flush. A long one is continued from two short ones, as it is simulated."""
    schedule, microbatches, paired = job.schedule, job.microbatches, pairs_microbatches(job.scenario)
    least, period = schedule.steady_state(paired)
    short = least + (microbatches - least) % period
    if microbatches <= 2 * short + period:
        return [(1, _graph(schedule, microbatches, paired))]
    periods = (microbatches - short) // period
    return [(1 - periods, _graph(schedule, short, paired)), (periods, _graph(schedule, short + period, paired))]
