"""Memory on the timeline: what is allocated now, and what was at the peak."""

from collections import defaultdict

MemoryChange = tuple[tuple[str, float], ...]


class Ledger:
    """Bytes by category. A ledger that starts empty in the middle of a step can go below zero."""

    def __init__(self) -> None:
        self.now: dict[str, float] = defaultdict(float)
        self.total = 0.0
        self.peak = 0.0
        self.at_peak: dict[str, float] = {}
        self.highs: dict[str, float] = defaultdict(float)  # each category's own peak

    def apply(self, change: MemoryChange) -> None:
        """Allocate, or free what is negative, all in one instant."""
        for category, size in change:
            self.now[category] += size
            self.total += size
            if size > 0 and self.now[category] > self.highs[category]:
                self.highs[category] = self.now[category]
        if self.total > self.peak + 1:  # rounding must not move the peak between equal moments
            self.peak, self.at_peak = self.total, dict(self.now)

    def reach(self, highs: MemoryChange) -> None:
        """Note that each category is about to rise by this much, at moments of its own."""
        for category, size in highs:
            if self.now[category] + size > self.highs[category]:
                self.highs[category] = self.now[category] + size
