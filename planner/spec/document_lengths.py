"""Log-normal document lengths, each cut at the sequence's length, and the two figures that match a list of lengths."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

MOST_SIGMA = 4.0
MOST_MEAN = 2**26
BISECTIONS = 30
_NORMAL = NormalDist()


class LogNormal(NamedTuple):
    """Lengths by their `mean` and the standard deviation of their logarithm, which is above 0."""

    mean: float
    sigma: float

    def moment_below(self, power: int, length: float) -> float:
        """E[Lᵖ], counting only the documents that are shorter than `length`."""
        mu = math.log(self.mean) - self.sigma**2 / 2
        whole = math.exp(power * mu + (power * self.sigma) ** 2 / 2)
        return whole * _NORMAL.cdf((math.log(length) - mu) / self.sigma - power * self.sigma)

    def cut_moment(self, power: int, seq_len: float) -> float:
        """E[Lᵖ], once every longer document has lost what lies beyond `seq_len`."""
        return self.moment_below(power, seq_len) + math.pow(seq_len, power) * (1 - self.moment_below(0, seq_len))

    def span(self, seq_len: int) -> float:
        """E[L²]/E[L] after the cut: the length of the document that the mean token is in."""
        return self.cut_moment(2, seq_len) / self.cut_moment(1, seq_len)


def matching_figures(lengths: Sequence[int], seq_len: int, sigma: float | None = None) -> tuple[int, float]:
    """The `document_len` and `document_sigma` that have the same E[L] and E[L²] as `lengths`, both cut at `seq_len`.

    Real data is not log-normal, so the spread of its own logarithms would not give the right cost of attention.
    Where no `sigma` gives both, or one is given, the mean is that which gives the right span.
    """
    cut = [min(length, seq_len) for length in lengths]
    cut_mean = sum(cut) / len(cut)
    span = sum(length * length for length in cut) / sum(cut)
    if sigma == 0 or (sigma is None and min(cut) == max(cut)):
        return round(span), 0.0

    def mean_that_gives(target: float, figure: Callable[[LogNormal], float], sigma: float) -> float:
        return math.exp(solve(lambda log: figure(LogNormal(math.exp(log), sigma)), target, math.log(MOST_MEAN)))

    def span_with_the_right_mean(sigma: float) -> float:
        mean = mean_that_gives(cut_mean, lambda fitted: fitted.cut_moment(1, seq_len), sigma)
        return LogNormal(mean, sigma).span(seq_len)

    if sigma is None:
        # Where most documents fill a sequence, a wide spread would need a larger mean than the key takes.
        widest = solve(lambda sigma: -LogNormal(MOST_MEAN, sigma).span(seq_len), -span, MOST_SIGMA)
        sigma = max(0.001, round(solve(span_with_the_right_mean, span, widest), 3))
    return round(mean_that_gives(span, lambda fitted: fitted.span(seq_len), sigma)), sigma


def solve(rising: Callable[[float], float], target: float, high: float) -> float:
    """Where a rising function reaches `target`, from 0 to `high`. SciPy takes longer to import than this to run."""
    low = 0.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if rising(middle) < target:
            low = middle
        else:
            high = middle
    return (low + high) / 2
