"""The report of a plan or a deployment, set against that of a baseline."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from planner.files.tree import Tree, flattened
from planner.spec.loading import phases
from planner.studies.programme.result import Plan
from planner.studies.serving.result import Serving
from planner.views.figures import inference, plan
from planner.views.figures.headline import BASELINE_HEADERS, NO_CHANGE, fit_words, percent_change
from planner.views.figures.panel import MISSING, Card, DataTable, Panel
from planner.views.format.settings import value_text
from planner.views.report.html import Report

SAME_WORK = 0.01  # plans whose tokens differ by less, as by rounding to whole steps, do the same work
MORE_IS_BETTER = {"goodput", "prefill", "decode", "user"}
REQUEST_KEYS = ("input_len", "output_len", "prefix_cache_hits")


class Side(NamedTuple):
    """What is compared of one answer."""

    keys: Tree
    fits: bool
    cards: Sequence[Card]
    figures: Mapping[str, float | None]  # by a card's id


def plan_against(report: Report, now: Plan, baseline: Plan) -> Report:
    """The days and the cost are those with failures."""
    tokens = [sum(phase.tokens for phase in one.phases) for one in (now, baseline)]
    return _against(report, _plan_side(now), _plan_side(baseline), math.isclose(*tokens, rel_tol=SAME_WORK))


def serving_against(report: Report, now: Serving, baseline: Serving) -> Report:
    is_same_work = all(now.settings[key] == baseline.settings[key] for key in REQUEST_KEYS)
    return _against(report, _serving_side(now), _serving_side(baseline), is_same_work)


def _plan_side(answer: Plan) -> Side:
    written = answer.scenario.written
    keys = written | {"model": answer.scenario.model.name, "phase": phases.named(written.get("phase"))}
    if isinstance(written["model"], dict) and "base" in written["model"]:
        keys["model"] = written["model"]
    figures = {
        "days": answer.days_p50,
        "cost": answer.cost_usd,
        "goodput": answer.goodput,
        "power": answer.peak_power_kw,
        "energy": answer.energy_mwh,
    }
    return Side(keys, answer.fits, plan.cards(answer, None), figures)


def _serving_side(answer: Serving) -> Side:
    figures = {
        "prefill": answer.prefill_tokens_per_s_per_gpu,
        "decode": answer.decode_tokens_per_s_per_gpu,
        "user": answer.served_tokens_per_s_per_user,
        "cost": answer.cost.usd_per_million_output,
    }
    return Side(answer.scenario | {"model": answer.model}, answer.fits, inference.cards(answer), figures)


def _against(report: Report, now: Side, baseline: Side, is_same_work: bool) -> Report:
    """A change is called better or worse only if both fit, and do the same work."""
    is_fair = is_same_work and now.fits and baseline.fits
    cards = [_with_change(card, now, baseline, is_fair) for card in report.headline.cards]
    before = {card.id: card.value for card in baseline.cards}
    rows = _differing_key_rows(now.keys, baseline.keys)
    if now.fits != baseline.fits:
        rows.append(["Memory", fit_words(baseline.fits), fit_words(now.fits), ""])
    rows += [[card.label, before[card.id], card.value, card.change] for card in cards if card.change]
    panel = Panel("differences", "Against the baseline", table=DataTable(BASELINE_HEADERS, rows))
    return Report(report.command, replace(report.headline, cards=cards), {"Baseline": [panel], **report.sections})


def _with_change(card: Card, now: Side, baseline: Side, is_fair: bool) -> Card:
    value, baseline_value = now.figures.get(card.id), baseline.figures.get(card.id)
    if not (value and baseline_value):
        return card
    change = percent_change(value / baseline_value)
    trend = ""
    if is_fair and change != NO_CHANGE:
        trend = "good" if (value > baseline_value) == (card.id in MORE_IS_BETTER) else "bad"
    return card._replace(change=change, trend=trend)


def _differing_key_rows(now: Tree, baseline: Tree) -> list[list[str]]:
    sides = [flattened(baseline), flattened(now)]
    rows = []
    for key in sides[0] | sides[1]:
        old_text, new_text = (value_text(side[key]) if side.get(key, {}) != {} else MISSING for side in sides)
        if old_text != new_text and "about" not in key.split("."):
            rows.append([key, old_text, new_text, ""])
    return rows
