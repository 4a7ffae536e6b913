"""Which node to take first. These are guesses at how far bounds fall short: they save work, and rule nothing out."""

import math

from planner.studies.search.tree import Siblings

# By level: a good layout's figure over its bound. A dive takes bounds for looser, and so goes down sooner.
# An outline has its shape's, so that shapes are taken in the order that they would have if all were priced.
USUAL_EXCESS = (1, 1.05, 1.05, 1.04, 1.012, 1.01)
DIVE_EXCESS = (1.5, 1.25, 1.25, 1.15, 1.012, 1.01)
MEMORY_EXCESS = (1.3, 1.2, 1.2, 1.05, 1, 1)
EXCESS_PER_STAGE = 0.001  # of the pipeline, whose stages also make a layout dearer to simulate
DEEP_PIPELINE = 40  # stages, beyond which the excess grows no more


def _depth_excess(siblings: Siblings) -> float:
    return 1 + EXCESS_PER_STAGE * min(siblings.pp, DEEP_PIPELINE)


def expected_s(siblings: Siblings, bound_s: float) -> float:
    """The step time that the best layout under a node is likely to have."""
    return bound_s * USUAL_EXCESS[siblings.level] * _depth_excess(siblings)


def cautious_s(siblings: Siblings, bound_s: float) -> float:
    """The same for a dive, which prefers a narrow node to a promising one, and a shallow pipeline to a deep one."""
    return bound_s * DIVE_EXCESS[siblings.level] * _depth_excess(siblings) ** 2


def expected_gib(siblings: Siblings, bound_gib: float) -> float:
    return bound_gib * MEMORY_EXCESS[siblings.level]


def narrowest_first(siblings: Siblings, bound: float) -> float:
    """By level, and within a level by bound."""
    return math.atan(bound) - math.pi * siblings.level
