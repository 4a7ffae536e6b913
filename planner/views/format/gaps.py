"""A search's gap in words, for every answer that rests on a search."""

import math

from planner.spec.search import PROVEN_GAP, Search
from planner.studies.search.result import SearchResult, Sizing
from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.views.format.text import plural

SWEEP_REMEDY = "Raise search.budget, or lower search.gap."


def gap_percent(gap: float) -> str:
    """Rounded up, since a gap is a bound."""
    return f"{math.ceil(round(1000 * gap, 6)) / 10:.1f}%"


def proof(gap: float, proven: bool) -> str:
    """To follow a layout or its step."""
    if proven:
        return f"proven to a gap of {gap_percent(gap)}"
    return f"not proven: another could be {gap_percent(gap)} quicker"


def remedy(found: SearchResult | Sizing) -> str:
    """What would prove an answer."""
    if found.interrupted:
        return "Let the search finish to prove it."
    return _remedy_for(found.scenario.search)


def _remedy_for(search: Search) -> str:
    ways = []
    if search.budget:
        ways.append("a larger search.budget, or none")
    if search.target_gap > PROVEN_GAP:
        ways.append(f"a search.gap of {PROVEN_GAP:g} or less")
    return f"To search further, give {', and '.join(ways or ['a search.budget'])}."


def sizing_caveat(sizing: Sizing) -> str:
    """For a headline, or nothing if the answer is proven."""
    if sizing.proven:
        return ""
    doubts = ["it was interrupted"] if sizing.interrupted else []
    if sizing.unsettled:
        doubts.append(f"{min(sizing.unsettled):,} GPUs might do")
    if sizing.gap > PROVEN_GAP:
        doubts.append(f"other layouts could be {gap_percent(sizing.gap)} quicker")
    return f"This is not proven: {', and '.join(doubts)}. {remedy(sizing)}"


def sweep_caveat(sweep: Sweep) -> str:
    """For a headline, or nothing if every search proved its layout."""
    if sweep.unproven:
        widest = gap_percent(max(row.gap or 0.0 for row in sweep.unproven))
        points = plural(len(sweep.unproven), "point")
        return f"The best layout is not proven at {points}: others could be up to {widest} quicker. {SWEEP_REMEDY}"
    if sweep.of == "run" and sweep.search and any(row.fits and row.gap is None for row in sweep.rows):
        return "The best layouts are not proven: the release that stored this sweep did not record their gaps."
    return ""


def row_gap(row: SweepRow) -> str:
    """To follow the layout of a sweep's row."""
    if row.gap is None:
        return ""
    return f"; {'' if row.proven else 'not proven, '}gap {gap_percent(row.gap)}"
