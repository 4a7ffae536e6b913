"""Who wins each case of a comparison, by how much and why, for the screen and the report."""

from collections import Counter
from collections.abc import Iterator

from planner.studies.sweeps.compare_result import Alternative, Case, Comparison, Verdict
from planner.views.format.gaps import SWEEP_REMEDY, gap_percent
from planner.views.format.leads import chance, speed_interval

MAX_NAMED = 4  # of the searches that are not proven
MAX_NAMED_LOSERS = 2  # in a tally


def verdict_text(case: Case) -> str:
    """The margin and the reason, or why the case has no verdict."""
    verdict = case.verdict
    if verdict is None:
        fitting = [one.name for one in case.alternatives if one.result and one.result.fits]
        return f"Only {fitting[0]} is legal." if fitting else "None fits."
    gap = verdict.difference
    if gap.part is None:
        return f"No winner: {verdict.leader} and {verdict.runner_up} have the same speed."
    if gap.part == "memory":
        return f"{verdict.leader} fits and {verdict.runner_up} does not: {gap.reason}."
    lead = f"{gap.speedup - 1:.1%}"
    if len(case.alternatives) > 2:
        lead += f" over {verdict.runner_up}"
    claim = f"{verdict.leader} wins by {lead}"
    if verdict.too_close:
        claim = f"No clear winner: {verdict.leader} leads by {lead}"
    return " ".join([f"{claim}. It saves on {gap.reason}.", *_doubts(verdict)])


def _doubts(verdict: Verdict) -> Iterator[str]:
    yield (
        f"The lead's 80% interval is {speed_interval(verdict.lead)}, and the chance that it is the faster is "
        f"{chance(verdict.lead.chance_faster)}."
    )
    if verdict.within_doubt and verdict.within_doubt != [verdict.runner_up]:
        yield f"Too close to it to call: {', '.join(verdict.within_doubt)}."
    if verdict.within_gap:
        yield f"A layout that the search did not rule out could close the lead over {', '.join(verdict.within_gap)}."


def no_effect_texts(case: Case) -> list[str]:
    """Why some alternatives are as fast as the baseline. Those with one reason share a sentence."""
    names: dict[str, list[str]] = {}
    for one in case.alternatives:
        if one.why_no_effect:
            names.setdefault(one.why_no_effect, []).append(one.name)
    return [f"{_first_few(same)}. {reason}" for reason, same in names.items()]


def unproven_text(comparison: Comparison) -> str:
    """The caveat for a headline, or nothing if every search proved its answer."""
    layouts = [
        f"{_name(one, case)} by up to {gap_percent(one.gap or 0.0)}"
        for case in comparison.cases
        for one in case.unproven
    ]
    sizes = [_name(one, case) for case in comparison.cases for one in case.unproven_sizes]
    sentences = []
    if layouts:
        sentences.append(f"The best layouts are not proven. Others could be quicker: {_first_few(layouts)}.")
    if sizes:
        sentences.append(f"The fewest GPUs are not proven. Fewer might do for {_first_few(sizes)}.")
    return " ".join([*sentences, SWEEP_REMEDY]) if sentences else ""


def _name(alternative: Alternative, case: Case) -> str:
    return f"{alternative.name} ({case.name})" if case.name else alternative.name


def _first_few(phrases: list[str]) -> str:
    named = ", ".join(phrases[:MAX_NAMED])
    if len(phrases) > MAX_NAMED:
        named += f", and {len(phrases) - MAX_NAMED} more"
    return named


def tally(comparison: Comparison) -> str:
    """Such as "Of 9 cases, Independent wins 2, Shared wins 3, and 4 have no clear winner."."""
    wins = Counter(case.winner for case in comparison.cases)
    names = [one.name for one in comparison.cases[0].alternatives]
    counts = [f"{name} wins {wins[name] or 'none'}" for name in names]
    losers = sum(not wins[name] for name in names)
    if MAX_NAMED_LOSERS < losers < len(names):
        counts = [*(f"{name} wins {wins[name]}" for name in names if wins[name]), f"the other {losers} win none"]
    if wins[None]:
        counts.append(f"{wins[None]} {'has' if wins[None] == 1 else 'have'} no clear winner")
    return f"Of {len(comparison.cases)} cases, {', '.join(counts[:-1])}, and {counts[-1]}."
