"""The figures of plans and of deployments in words, for sweeps and comparisons of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from planner.studies.sweeps import headlines
from planner.studies.sweeps.compare_result import Alternative, Case, Comparison
from planner.studies.sweeps.questions import Of
from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.views.format.leads import chance, change, change_interval
from planner.views.format.settings import key_names, value_text
from planner.views.format.text import PlainRows, count, figure, plural, seconds
from planner.views.format.verdicts import no_effect_texts

MAX_WARNINGS = 4
ANSWERS: dict[Of, str] = {"plan": "a whole plan, with failures (--of plan)", "inference": "serving (--of inference)"}
COST_OF: dict[Of, str] = {"plan": "in all", "inference": "for a million tokens, input and output together"}


def usd(amount: float) -> str:
    """Such as "$0.0512", "$2.50" or "$1.25M"."""
    return f"${count(amount) if amount >= 1000 else figure(amount)}"


def share(value: float) -> str:
    return f"{value:z,.0%}"


class Row(NamedTuple):
    """A figure in a comparison's table. `ends` name the figures at the two ends of its 80% interval."""

    label: str
    text: Callable[[float], str]
    ends: tuple[str, str] | None = None


ROWS: dict[Of, dict[str, Row]] = {
    "plan": {
        "days_p50": Row("Days, median", figure, ("days_low", "days_high")),
        "days_p90": Row("Days, unlucky (p90)", figure),
        "cost_usd": Row("Cost", usd, ("cost_low_usd", "cost_high_usd")),
        "goodput": Row("Goodput", "{:.1%}".format),
        "gpus": Row("Most GPUs", value_text),
        "energy_mwh": Row("Energy, MWh", figure),
        "rl_step_s": Row("RL step", seconds),
        "rl_trainer_gpus": Row("RL trainer's GPUs", value_text),
        "rl_staleness_mean": Row("RL staleness, steps", "{:.1f}".format),
    },
    "inference": {
        "batch": Row("Batch", value_text),
        "served_tokens_per_s_per_user": Row("Tokens/s a user", figure),
        "first_token_s": Row("First token", seconds),
        "decode_tokens_per_s_per_gpu": Row("Decode tokens/s/GPU", figure),
        "usd_per_million_input": Row("A million input", usd),
        "usd_per_million_output": Row("A million output", usd),
        "usd_per_million_tokens": Row(
            "A million of both", usd, ("usd_per_million_tokens_low", "usd_per_million_tokens_high")
        ),
        "margin": Row("Margin on list price", share, ("margin_low", "margin_high")),
    },
}


def cost_text(of: Of, figures: dict[str, float]) -> str:
    cost, low, high = (usd(figures[name]) for name in headlines.COST[of])
    return f"{cost} {COST_OF[of]} (80% interval {low} to {high})"


# Sweeps


def cheapest(rows: Sequence[SweepRow]) -> SweepRow | None:
    """Any feasible row comes before one that is not."""

    def rank(row: SweepRow) -> tuple[bool, float]:
        return bool(row.obstacle), row.figures.get(headlines.COST[row.of][0], float("inf"))

    return min(rows, key=rank, default=None)


def row_remark(sweep: Sweep, row: SweepRow) -> str:
    """What a row's figures do not show: the deployment that was found, an obstacle, or a cliff."""
    if not row.result:
        return row.error or ""
    remarks = [headlines.deployment_text(row.result)] if sweep.search else []
    if row.fits and row.obstacle:
        remarks.append(f"it {row.obstacle}")
    if row.result.get("edge"):
        remarks.append("the cost sits on a cliff")
    return "; ".join(remarks)


def sweep_rows(sweep: Sweep, point_text: Callable[[SweepRow], str]) -> PlainRows:
    """The question, the best points, the price, and the commonest warnings."""
    rows = [("Question", ANSWERS[sweep.of])]
    usable = [row for row in sweep.rows if not row.obstacle]
    if best := cheapest(usable):
        rows.append(("Cheapest", f"{point_text(best)}: {cost_text(sweep.of, best.figures)}"))
        if best.result and (edge := best.result.get("edge")):
            rows.append(("Cliff", edge["warning"]))
        if sweep.of == "plan":
            soonest = min(usable, key=lambda row: row.figures["days_p50"])
            rows.append(("Soonest", f"{point_text(soonest)}: {figure(soonest.figures['days_p50'])} days"))
    legal = [row for row in sweep.rows if row.result]
    if len(legal) > 1 and all(row.figures == legal[0].figures for row in legal):
        rows.append(("No effect", "every legal point has the same figures"))
    if prices := [price for row in legal if row.result for price in headlines.prices(sweep.of, row.result)]:
        span = " to ".join(dict.fromkeys(f"${price:.2f}" for price in (min(prices), max(prices))))
        rows.append(("Price", f"{span} a GPU-hour, assumed unless you set cluster.usd_per_gpu_hour"))

    warnings = Counter(warning for row in legal for warning in row.warnings)
    for warning, times in warnings.most_common(MAX_WARNINGS):
        rows.append(("Warning", warning if times == len(legal) else f"{warning} ({plural(times, 'row')})"))
    if len(warnings) > MAX_WARNINGS:
        rows.append(("", f"and {len(warnings) - MAX_WARNINGS:,} more; CSV and JSON have each row's warnings"))
    return rows


# Comparisons


def case_table(of: Of, case: Case, alternatives: Sequence[Alternative], missing: str) -> Iterator[list[str]]:
    """A label and a cell for each alternative: the settings that differ, and then the figures."""
    keys = list(alternatives[0].settings)
    for key, name in zip(keys, key_names(keys), strict=True):
        values = [one.settings[key] for one in alternatives]
        yield [name, *(missing if value is None else value_text(value) for value in values)]
    if of == "inference":
        yield [
            "Instance",
            *(headlines.deployment_text(one.answer.to_dict()) if one.answer else missing for one in alternatives),
        ]
    yield ["Feasible", *(_status(one) for one in alternatives)]

    for name, row in ROWS[of].items():
        if not any(name in one.figures for one in case.alternatives):
            continue
        yield [row.label, *(_figure_cell(case, one, name, row) or missing for one in alternatives)]
        if ends := row.ends:
            spans = [
                " to ".join(row.text(one.figures[end]) for end in ends if end in one.figures) for one in alternatives
            ]
            yield ["  80% interval", *spans]
        if name == headlines.COST[of][0]:
            leads = [None if one.name == case.baseline else one.cost_lead for one in alternatives]
            yield ["  of the change", *(change_interval(lead) if lead else "" for lead in leads)]
            yield ["  chance it is lower", *(chance(lead.chance_faster) if lead else "" for lead in leads)]


def _status(alternative: Alternative) -> str:
    if alternative.answer is None:
        return "illegal"
    if alternative.obstacle:
        return f"no: {alternative.obstacle}"
    return "yes, on a cliff" if getattr(alternative.answer, "edge", None) else "yes"


def _figure_cell(case: Case, alternative: Alternative, name: str, row: Row) -> str:
    if name not in alternative.figures:
        return ""
    text = row.text(alternative.figures[name])
    ratio = alternative.ratios.get(name, 1)
    is_share = name in ("margin", "goodput")
    return text if ratio == 1 or is_share else f"{text} ({change(ratio)})"


def verdict_text(case: Case) -> str:
    verdict = case.cost_verdict
    if verdict is None:
        return "None is feasible."
    if verdict.runner_up is None:
        return f"Only {verdict.leader} is feasible."
    lead = verdict.lead
    if lead is None or lead.ratio == 1:
        return f"No winner: {verdict.leader} and {verdict.runner_up} have the same cost."
    claim = f"{verdict.leader} costs {change(lead.ratio)[1:]} less than {verdict.runner_up}"
    sentences = [
        f"No clear winner: {claim}." if verdict.too_close else f"{claim}.",
        f"The change's 80% interval is {change_interval(lead)}, and the chance that it is the cheaper is "
        f"{chance(lead.chance_faster)}.",
    ]
    if verdict.within_doubt and verdict.within_doubt != [verdict.runner_up]:
        sentences.append(f"Too close to it to call: {', '.join(verdict.within_doubt)}.")
    on_cliffs = [one.name for one in case.alternatives if getattr(one.answer, "edge", None) and not one.obstacle]
    if on_cliffs:
        sentences.append(f"A small change could reverse this: {', '.join(on_cliffs)} on a cliff.")
    return " ".join(sentences)


def case_rows(case: Case) -> PlainRows:
    rows = [("Verdict", verdict_text(case))]
    timed = [one for one in case.alternatives if "days_p50" in one.figures and not one.obstacle]
    soonest = min(timed, key=lambda one: one.figures["days_p50"], default=None)
    if soonest and case.cost_verdict and soonest.name != case.cost_verdict.leader:
        rows.append(("Soonest", f"{soonest.name}, in {figure(soonest.figures['days_p50'])} days"))
    for one in case.alternatives:
        if one.error:
            rows.append(("Illegal", f"{one.name}: {one.error}"))
    return rows + [("No effect", text) for text in no_effect_texts(case)]


def comparison_rows(comparison: Comparison) -> PlainRows:
    """What holds across the cases. A warning is given once, and names its alternatives unless all have it."""
    rows = [("Question", ANSWERS[comparison.of])]
    if comparison.search:
        rows.append(("Instances", "each is the cheapest that the search found for it"))
    if comparison.assumed:
        rows.append(("Assumed", ", ".join(key_names(comparison.assumed))))
    rows += [("Note", note) for note in comparison.notes]

    warned: dict[str, list[str]] = {}
    answered = [(case, one, one.answer) for case in comparison.cases for one in case.alternatives if one.answer]
    for case, one, answer in answered:
        for warning in dict.fromkeys(headlines.warnings(comparison.of, answer.to_dict())):
            warned.setdefault(warning, []).append(f"{one.name} ({case.name})" if case.name else one.name)
    for warning, names in warned.items():
        rows.append(("Warning", warning if len(names) == len(answered) else f"{', '.join(names)}: {warning}"))
    return rows
