"""Who wins each case of a comparison, by how much and why, for the screen and the report."""

from collections import Counter

from planner.studies.sweeps.compare_result import Case, Comparison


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
    if verdict.too_close:
        return f"No clear winner: {verdict.leader} leads by {lead}. It saves on {gap.reason}."
    return f"{verdict.leader} wins by {lead}. It saves on {gap.reason}."


def tally(comparison: Comparison) -> str:
    """Such as "Of 9 cases, Independent wins 2, Shared wins 3, and 4 have no clear winner."."""
    wins = Counter(case.winner for case in comparison.cases)
    counts = [f"{one.name} wins {wins[one.name] or 'none'}" for one in comparison.cases[0].alternatives]
    if wins[None]:
        counts.append(f"{wins[None]} {'has' if wins[None] == 1 else 'have'} no clear winner")
    return f"Of {len(comparison.cases)} cases, {', '.join(counts[:-1])}, and {counts[-1]}."
