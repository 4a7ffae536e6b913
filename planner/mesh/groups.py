"""A class of rank groups: every group that the same axes of a mesh span."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from planner.spec.cached import cached_property


@dataclass(frozen=True)
class Group:
    """Axes as (size, stride), innermost first. `Group(((2, 4),))` pairs rank 0 with 4, 1 with 5, 8 with 12.

    An enclosure is a run of consecutive ranks of a fixed length, such as an NVLink domain.
    """

    axes: tuple[tuple[int, int], ...]

    @classmethod
    @lru_cache(maxsize=4096)
    def of(cls, *axes: tuple[int, int]) -> Self:
        """The group over these axes, with adjacent ones joined and those of one rank dropped."""
        kept: list[tuple[int, int]] = []
        for size, stride in sorted(axes, key=lambda axis: axis[1]):
            if size <= 1:
                continue
            if kept and math.prod(kept[-1]) == stride:
                inner_size, inner_stride = kept[-1]
                kept[-1] = (inner_size * size, inner_stride)
            else:
                kept.append((size, stride))
        return cls(tuple(kept))

    @cached_property
    def size(self) -> int:
        return math.prod(size for size, _ in self.axes)

    def split(self, inner_size: int) -> tuple["Group", "Group"] | None:
        """The innermost `inner_size` members and the axes left over, if the axes can be cut there."""
        inner, outer = [], []
        left = inner_size
        for size, stride in self.axes:
            taken = min(left, size)
            if size % taken or left % taken:
                return None
            inner.append((taken, stride))
            outer.append((size // taken, stride * taken))
            left //= taken
        if left > 1:
            return None
        return Group.of(*inner), Group.of(*outer)

    def first(self, rank: int) -> int:
        """The lowest rank of the group that holds `rank`."""
        return rank - sum(rank // stride % size * stride for size, stride in self.axes)

    def members(self, rank: int) -> list[int]:
        """The ranks of the group that holds `rank`, in order."""
        ranks = [self.first(rank)]
        for size, stride in self.axes:
            ranks = [base + step * stride for step in range(size) for base in ranks]
        return ranks

    def numbers(self, gpus: int) -> list[int]:
        """For each of the first `gpus` ranks, its group's number, counted in order of appearance."""
        seen: dict[int, int] = {}
        return [seen.setdefault(self.first(rank), len(seen)) for rank in range(gpus)]

    def aligns(self, enclosure: int) -> bool:
        """Whether every group has the same number of members in each enclosure that it touches."""
        edges = (edge for size, stride in self.axes for edge in (stride, size * stride))
        return all(edge % enclosure == 0 or enclosure % edge == 0 for edge in edges)

    def fewest_together(self, enclosure: int, gpus: int) -> int:
        """The fewest members that any group has in an enclosure that it touches."""
        if gpus <= enclosure:
            return self.size
        if self.aligns(enclosure):
            return math.prod(min(size, max(1, enclosure // stride)) for size, stride in self.axes)
        import numpy as np  # only here, since most simulations never need it

        span = math.prod(self.axes[-1])
        ranks = np.arange(min(gpus, math.lcm(span, enclosure)))  # after these, the pattern repeats
        first_members = ranks - sum(ranks // stride % size * stride for size, stride in self.axes)
        _, together = np.unique(first_members * len(ranks) + ranks // enclosure, return_counts=True)
        return int(together.min())
