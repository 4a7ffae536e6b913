"""A class of rank groups: every group that the same axes of a mesh span."""

import math
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Group:
    """Axes as (size, stride), innermost first. `Group(((2, 4),))` pairs rank 0 with 4, 1 with 5, 8 with 12."""

    axes: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, *axes: tuple[int, int]) -> Self:
        """The group over these axes, with neighbours joined and single ranks dropped."""
        kept: list[tuple[int, int]] = []
        for size, stride in sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: axis[1]):
            if kept and kept[-1][0] * kept[-1][1] == stride:
                kept[-1] = (kept[-1][0] * size, kept[-1][1])
            else:
                kept.append((size, stride))
        return cls(tuple(kept))

    @property
    def size(self) -> int:
        return math.prod(size for size, _ in self.axes)

    def split(self, inner: int) -> tuple["Group", "Group"] | None:
        """The innermost `inner` members and the axes left over, if the axes can be cut there."""
        near, far = [], []
        for size, stride in self.axes:
            taken = min(inner, size)
            if size % taken or inner % taken:
                return None
            near.append((taken, stride))
            far.append((size // taken, stride * taken))
            inner //= taken
        return (Group.of(*near), Group.of(*far)) if inner == 1 else None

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
        """For each of the first ranks, its group's number, counted in order of appearance."""
        seen: dict[int, int] = {}
        return [seen.setdefault(self.first(rank), len(seen)) for rank in range(gpus)]

    def aligns(self, enclosure: int) -> bool:
        """With `enclosure` consecutive ranks to a box, whether every group has the same share of each of its boxes."""
        edges = (edge for size, stride in self.axes for edge in (stride, size * stride))
        return all(edge % enclosure == 0 or enclosure % edge == 0 for edge in edges)

    def fewest_together(self, enclosure: int, gpus: int) -> int:
        """The fewest members that any group has in one of its boxes."""
        if gpus <= enclosure:
            return self.size
        if self.aligns(enclosure):
            return math.prod(min(size, max(1, enclosure // stride)) for size, stride in self.axes)
        import numpy as np

        ranks = np.arange(min(gpus, math.lcm(math.prod(self.axes[-1]), enclosure)))
        first = ranks - sum(ranks // stride % size * stride for size, stride in self.axes)
        return int(np.unique(first * len(ranks) + ranks // enclosure, return_counts=True)[1].min())
