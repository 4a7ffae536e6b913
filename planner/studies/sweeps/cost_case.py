"""One case of a comparison of plans or of deployments, which are ranked by their cost."""

from dataclasses import replace

from planner.studies.programme.result import Plan
from planner.studies.serving.result import Serving
from planner.studies.step.difference import SAME_SPEED
from planner.studies.step.lead import Lead
from planner.studies.sweeps import headlines
from planner.studies.sweeps.compare_result import Alternative, Case, CostVerdict
from planner.studies.sweeps.cost_lead import plan_cost_lead, serving_cost_lead
from planner.studies.sweeps.questions import Of

NO_EFFECT_PHRASES = ("no effect", "does not reach", "does not choose")
OUTCOMES: dict[Of, tuple[str, ...]] = {
    "plan": ("cost_usd", "days_p50"),
    "inference": ("usd_per_million_tokens", "served_tokens_per_s_per_user"),
}


def case(name: str, alternatives: list[Alternative], brief: bool) -> Case:
    """Set each alternative against the first that has an answer."""
    baseline = next((one for one in alternatives if one.answer), None)
    if baseline is None:
        return Case(name, None, alternatives, brief=brief)
    compared = [
        replace(
            one,
            ratios=headlines.ratios(one.figures, baseline.figures),
            cost_lead=_lead(baseline, one),
            why_no_effect=None if one is baseline else _why_no_effect(baseline, one),
        )
        for one in alternatives
    ]
    return Case(name, baseline.name, compared, brief=brief, cost_verdict=_verdict(alternatives))


def assumed_keys(answer: object) -> list[str]:
    if isinstance(answer, Plan):
        return [key for phase in answer.phases for key in phase.assumed]
    return answer.assumed if isinstance(answer, Serving) else []


def _of(alternative: Alternative) -> Of:
    return "plan" if isinstance(alternative.answer, Plan) else "inference"


def _lead(baseline: Alternative, other: Alternative) -> Lead | None:
    match baseline.answer, other.answer:
        case Plan() as first, Plan() as second:
            return plan_cost_lead(first, second)
        case Serving() as first_served, Serving() as second_served:
            return serving_cost_lead(first_served, second_served)
    return None


def _verdict(alternatives: list[Alternative]) -> CostVerdict | None:
    usable = [one for one in alternatives if one.answer and not one.obstacle]
    if not usable:
        return None
    leader, *others = sorted(usable, key=lambda one: one.figures[headlines.COST[_of(one)][0]])
    if not others:
        return CostVerdict(leader.name, None, too_close=False, lead=None, within_doubt=[])
    leads = {other.name: _lead(other, leader) for other in others}
    within_doubt = [name for name, lead in leads.items() if lead is None or lead.too_close]
    return CostVerdict(leader.name, others[0].name, bool(within_doubt), leads[others[0].name], within_doubt)


def _why_no_effect(baseline: Alternative, other: Alternative) -> str | None:
    """If the two cost the same, and take as long: their own warnings about the keys that differ, or what shows why."""
    if not (baseline.answer and other.answer):
        return None
    of = _of(other)
    if any(
        abs(headlines.ratios(other.figures, baseline.figures).get(name, 0) - 1) > SAME_SPEED for name in OUTCOMES[of]
    ):
        return None
    keys = [key for key, value in other.settings.items() if value != baseline.settings[key]]
    if not keys:
        return "The two are the same."

    names = [".".join(key.split(".")[-2:]) for key in keys]  # a warning names a phase's key without the phase
    for answer in (other.answer, baseline.answer):
        for warning in headlines.warnings(of, answer.to_dict()):
            if any(name in warning for name in names) and any(phrase in warning for phrase in NO_EFFECT_PHRASES):
                return warning
    if of == "inference" and keys == ["inference.min_tokens_per_s_per_user"]:
        limit = "even the smallest batch misses it" if other.obstacle else "memory limits the batch first"
        return f"The floor does not choose the batch: {limit}."
    if of == "plan" and all(name.startswith("failures.") for name in names) and other.figures["stops"] < 1:
        return f"The median run has no failure: a run has {other.figures['stops']:.2g} of them on average."
    return None
