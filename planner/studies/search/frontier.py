"""The open nodes of a search tree, and the order in which one query takes them."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from planner.studies.search.limits import TIME, Limits
from planner.studies.search.tree import Level, SearchTree, Siblings, are_within

PRICED_AHEAD = 0.1  # of an outline's bound

Place = tuple[Siblings, int]
"""A node, by its index among its siblings."""
Priority = Callable[[Siblings, float], float]
"""From a node's siblings and its bound on the objective. The lowest is taken first."""


class Query(NamedTuple):
    """Which open nodes are worth taking, and in what order."""

    limits: Limits
    objective: int
    """The metric to minimise."""
    priority: Priority
    cutoff: Callable[[Siblings], float]
    """A node is left open if its bound on the objective is not under this. It may only fall as the query goes on."""


_Waiting = list[tuple[float, int]]
"""Some siblings' bounds on an objective, each with its node's index. The lowest comes last."""


def _waiting(siblings: Siblings, query: Query) -> _Waiting:
    indices = np.flatnonzero(siblings.is_open & are_within(siblings.bounds, query.limits))
    bounds: Sequence[float] = siblings.bounds[query.objective, indices].tolist()
    return sorted(zip(bounds, indices.tolist(), strict=True), reverse=True)


class Frontier:
    """Every layout of the space lies under one open node, unless it was simulated or its bounds break the limits."""

    def __init__(self, tree: SearchTree) -> None:
        self.tree = tree
        self.groups = tree.root()

    def expand(self, siblings: Siblings, index: int) -> None:
        """Replace a node by its children. If that is interrupted, the node stays open."""
        self.groups += self.tree.children(siblings, index)
        siblings.is_open[index] = False

    def _price(self, outlines: Siblings, index: int, query: Query) -> None:
        """Expand an outline, and with it those that the query is about to take."""
        bounds = outlines.bounds[query.objective]
        soon = bounds < min(query.cutoff(outlines), (1 + PRICED_AHEAD) * bounds[index])
        soon &= outlines.is_open & are_within(outlines.bounds, query.limits)
        soon[index] = True
        self.groups += self.tree.shapes(outlines, np.flatnonzero(soon).tolist())
        outlines.is_open[soon] = False

    def in_order(self, query: Query) -> Iterator[Place]:
        """The open nodes that are worth taking, with any that are added meanwhile.

        An outline only stands in for its shape, so it is priced here when its turn comes.
        """
        self.groups = [siblings for siblings in self.groups if siblings.is_open.any()]
        heap: list[tuple[float, int, Siblings, _Waiting | None]] = []
        arrivals = count()

        def push(siblings: Siblings, bound: float, waiting: _Waiting | None) -> None:
            heapq.heappush(heap, (query.priority(siblings, bound), next(arrivals), siblings, waiting))

        seen = 0
        while True:
            for siblings in self.groups[seen:]:  # most never have a turn, so they are sorted only then
                push(siblings, siblings.least[query.objective], None)
            seen = len(self.groups)
            if not heap:
                return
            _, _, siblings, waiting = heapq.heappop(heap)
            bound, index = waiting.pop() if waiting else (siblings.least[query.objective], None)
            if bound >= query.cutoff(siblings):
                continue
            if index is None:
                waiting = _waiting(siblings, query)
            elif siblings.is_open[index] and siblings.level == Level.OUTLINE:
                self._price(siblings, index, query)
            elif siblings.is_open[index]:
                yield siblings, index
            if waiting:
                push(siblings, waiting[-1][0], waiting)

    def least_time_s(self, limits: Limits) -> float:
        """No layout within the limits that has yet to be simulated has a shorter step."""
        bounds, _ = self._open(limits)
        return float(bounds.min(initial=math.inf))

    def layouts_within(self, limits: Limits) -> int:
        """How many layouts lie under the open nodes whose bounds are within the limits."""
        _, layouts = self._open(limits)
        return int(layouts.sum())

    def _open(self, limits: Limits) -> tuple[np.ndarray, np.ndarray]:
        if not self.groups:
            return np.empty(0), np.empty(0)
        bounds = np.concatenate([siblings.bounds for siblings in self.groups], axis=1)
        is_open = np.concatenate([siblings.is_open for siblings in self.groups]) & are_within(bounds, limits)
        return bounds[TIME, is_open], np.concatenate([siblings.layouts for siblings in self.groups])[is_open]
