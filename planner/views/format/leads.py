"""A lead in words: how a plan's time compares with a baseline's, and how sure that is."""

from collections.abc import Iterable

from planner.studies.step.advice_result import Advice
from planner.studies.step.difference import SAME_SPEED
from planner.studies.step.lead import Lead


def chance(share: float) -> str:
    """A chance in whole percent, which is never shown as a certainty."""
    if share > 0.99:
        return ">99%"
    if share < 0.01:
        return "<1%"
    return f"{share:.0%}"


def change(ratio: float) -> str:
    """A ratio as a signed percentage or, from double on, as a factor: "-4.2%", "+35%", "2.4×"."""
    if ratio == 1:
        return "0%"
    if ratio >= 100:
        return f"{ratio:,.0f}×"
    if ratio >= 2:
        return f"{ratio:.3g}×"
    if abs(ratio - 1) < 0.0995:  # it rounds to under 10%, which leaves room for a decimal
        return f"{ratio - 1:+.1%}"
    return f"{ratio - 1:+.0%}"


def change_interval(lead: Lead) -> str:
    """The 80% interval of the change in time: "-12% to +4.1%"."""
    if lead.high - lead.low < SAME_SPEED:
        return "exact"
    return f"{change(lead.low)} to {change(lead.high)}"


def speed_interval(lead: Lead) -> str:
    """The same interval, of the change in tokens/s."""
    return change_interval(Lead(1 / lead.ratio, 1 / lead.high, 1 / lead.low, lead.chance_faster))


def lead_cell(lead: Lead) -> str:
    """The change in time for a table: "-4.2% (-12% to +4.1%)"."""
    if _is_same(lead):
        return "same"
    return f"{change(lead.ratio)} ({change_interval(lead)})"


def lead_phrase(lead: Lead) -> str:
    """To follow "takes": "4.2% less time (80% interval -12% to +4.1%; chance of being faster 74%)"."""
    if _is_same(lead):
        return "the same time"
    if lead.ratio >= 2:
        amount = f"{change(lead.ratio)} the time"
    else:
        amount = f"{change(lead.ratio)[1:]} {'less' if lead.ratio < 1 else 'more'} time"
    return f"{amount} (80% interval {change_interval(lead)}; chance of being faster {chance(lead.chance_faster)})"


def measured_gains(advice: Iterable[Advice]) -> list[str]:
    """For each change that a published pair of runs made too, what it did to their speed."""
    return [
        f"{one.text} gave {one.measured.gain:+.1%} in a similar published job ({one.measured.run_after}), against a "
        f"cross-validated prediction of {one.measured.predicted_gain:+.1%}."
        for one in advice
        if one.measured
    ]


def _is_same(lead: Lead) -> bool:
    return abs(lead.low - 1) < SAME_SPEED and abs(lead.high - 1) < SAME_SPEED
