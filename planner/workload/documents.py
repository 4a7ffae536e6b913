"""The documents that attention sees. Whole ones fill a packed sequence, and any that is longer is cut short."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from planner.spec.document_lengths import LogNormal
from planner.spec.scenario import Training

BANDS = 32
TAIL = 4  # standard deviations. The tokens beyond them join the first band and the last


class Band(NamedTuple):
    """Documents of about one length."""

    length: float
    token_share: float


def are_uneven(training: Training) -> bool:
    return bool(training.document_len and training.document_sigma)


def document_span(training: Training) -> float:
    """The length of the document that the mean token is in, E[L²]/E[L]. Plain causal attention is linear in it."""
    return mean_over_tokens(training, lambda length: length)


def mean_over_tokens(training: Training, of_length: Callable[[float], float]) -> float:
    """The mean of what a token costs, given that cost in a document of each length, such as the keys that it sees."""
    if not are_uneven(training):
        return of_length(min(training.document_len or training.seq_len, training.seq_len))
    return sum(band.token_share * of_length(band.length) for band in bands(training))


def bands(training: Training) -> tuple[Band, ...]:
    """For documents that `are_uneven`."""
    return _bands(LogNormal(training.document_len or training.seq_len, training.document_sigma), training.seq_len)


@lru_cache(maxsize=256)
def _bands(lengths: LogNormal, seq_len: int) -> tuple[Band, ...]:
    """Each band has its own E[L²]/E[L], so that a cost that is linear in the length comes out exact."""
    centre = math.log(lengths.mean) + lengths.sigma**2 / 2  # of the logarithm, when tokens are counted
    high = min(math.log(seq_len), centre + TAIL * lengths.sigma)
    low = min(high, centre) - TAIL * lengths.sigma
    edges = [*(math.exp(low + (high - low) * step / BANDS) for step in range(1, BANDS)), seq_len]
    moments = [(0.0, 0.0), *((lengths.moment_below(1, edge), lengths.moment_below(2, edge)) for edge in edges)]
    total = lengths.cut_moment(1, seq_len)
    moments.append((total, lengths.cut_moment(2, seq_len)))  # the documents that were cut
    found = []
    for (tokens_before, squares_before), (tokens, squares) in pairwise(moments):
        share = (tokens - tokens_before) / total
        if share > 1e-9:
            found.append(Band(min(seq_len, max(1, (squares - squares_before) / (tokens - tokens_before))), share))
    return tuple(found)
