"""Memory on the timeline: what is allocated now, and what was at the peak."""

from collections import defaultdict

MemoryChange = tuple[tuple[str, float], ...]
"""Bytes by category, to allocate or, if negative, to free."""

COMPUTE_POOL = "compute pool"
"""Among the categories' peaks, that of activations and buffers together: both are the compute stream's."""
IN_COMPUTE_POOL = frozenset({"activations", "buffers"})


class Ledger:
    """Bytes by category. A ledger that starts empty in the middle of a step can go below zero."""

    def __init__(self) -> None:
        self.now: dict[str, float] = defaultdict(float)
        self.total = 0.0
        self.compute_pool = 0.0
        self.peak = 0.0
        self.at_peak: dict[str, float] = {}
        self.category_peaks: dict[str, float] = defaultdict(float)  # each at a moment of its own

    def apply(self, change: MemoryChange) -> None:
        """Allocate and free, all in one instant."""
        now, peaks = self.now, self.category_peaks
        grew = False
        for category, size in change:
            level = now[category] = now[category] + size
            self.total += size
            if category in IN_COMPUTE_POOL:
                self.compute_pool += size
            if size > 0:
                grew = True
                if level > peaks[category]:
                    peaks[category] = level
        if not grew:
            return
        if self.compute_pool > peaks[COMPUTE_POOL]:
            peaks[COMPUTE_POOL] = self.compute_pool
        if self.total > self.peak + 1:  # rounding must not move the peak between equal moments
            self.peak = self.total
            self.at_peak = dict(self.now)

    def note_rises(self, rises: MemoryChange) -> None:
        """Each category is about to rise by this much for a while, though not all at the same moment."""
        for category, size in rises:
            level = self.compute_pool if category == COMPUTE_POOL else self.now[category]
            if level + size > self.category_peaks[category]:
                self.category_peaks[category] = level + size
