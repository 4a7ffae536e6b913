"""The report of a decision: a memo whose first screen is enough to sign on, or to refuse to."""

from dataclasses import replace

from planner.studies.decision.result import SERVING, Candidate, Decision
from planner.views.figures import cost_bars
from planner.views.figures.panel import Card, DataTable, Panel
from planner.views.format import memo, memo_tables
from planner.views.format.costs import usd
from planner.views.format.memo_tables import Grid
from planner.views.format.text import figure
from planner.views.report.cost_pages import scenario_panel
from planner.views.report.html import Headline, Report

UNCLEAR = "not a clear lead"
CAPTIONS = {
    "summary": "Training is all the phases. A million served tokens are input and output together, and the margin is "
    "on the list price. The caveats are explained further on.",
    "turns": "The layouts stay. A star marks a new cheapest. The table of serving has the other speed floors.",
    "frameworks": "The best step in the phase with the most tokens. The scenario's own stack is kept, unless another "
    "is clearly faster.",
}


def decision_report(decision: Decision) -> Report:
    top = Headline(
        title=decision.description or f"A decision among {len(decision.candidates)} candidates",
        subtitle=memo.programme_text(decision),
        cards=_cards(decision),
        lead=memo.verdict(decision),
        notes=memo.key_points(decision),
    )
    phases = memo_tables.phases(decision)
    serving = _panel(
        "serving", "The cost of a million tokens", memo_tables.serving(decision), memo.requests_text(decision)
    )
    sections = {
        "The candidates": [
            _panel("summary", "Side by side", memo_tables.summary(decision), CAPTIONS["summary"]),
            _panel("by-phase", "Phase by phase", memo_tables.by_phase(decision)),
            *_charts(decision),
        ],
        "What the choice turns on": [
            _panel(
                "turns",
                "The cost of training, if one thing changes",
                memo_tables.turning_points(decision),
                CAPTIONS["turns"],
            )
        ],
        "Caveats": [_panel("caveats", "What limits these figures", memo_tables.grave_caveats(decision))],
        "Training": [
            *(_panel(f"phase-{number}", title, grid) for number, (title, grid) in enumerate(phases.items())),
            _panel("frameworks", "What each framework runs", memo_tables.frameworks(decision), CAPTIONS["frameworks"]),
        ],
        "Serving": [replace(serving, notes=memo_tables.paybacks(decision))],
        "For the engineers": [
            Panel("method", "Method and assumptions", notes=memo.method_rows(decision)),
            _panel("warnings", "Further caveats", memo_tables.lesser_caveats(decision)),
            *_scenarios(decision),
        ],
    }
    shown = {
        heading: [one for one in panels if not one.table or one.table.rows] for heading, panels in sections.items()
    }
    return Report("compare", top, shown)


def _panel(panel_id: str, title: str, grid: Grid, caption: str = "") -> Panel:
    return Panel(panel_id, title, caption, table=DataTable(grid.headers, grid.rows))


def _cards(decision: Decision) -> list[Card]:
    best = decision.cheapest
    if best is None:
        return []
    cards = [_training_card("cheapest", "Cheapest to train", best, UNCLEAR if decision.within_doubt else "")]
    if (stock := memo.cheapest_on_stock(decision)) and stock is not best:
        cards.append(_training_card("stock", "Cheapest that a stock framework runs", stock, ""))
    if served := decision.cheapest_to_serve:
        doubts = _joined(UNCLEAR if decision.close_to_serve else "", memo_tables.flags(served, SERVING))
        cards.append(Card("served", "Cheapest to serve", served.name, memo.served_text(served), change=doubts))
    return cards


def _training_card(card_id: str, label: str, candidate: Candidate, doubt: str) -> Card:
    assert candidate.training
    plan = candidate.training.plan
    interval = memo.span(plan.cost_low_usd, plan.cost_high_usd, money=True)
    note = f"{usd(plan.cost_usd or 0)} ({interval}) and {figure(plan.days_p50 or 0)} days"
    return Card(card_id, label, candidate.name, note, change=_joined(doubt, memo_tables.flags(candidate)))


def _joined(*doubts: str) -> str:
    return "; ".join(filter(None, doubts))


def _charts(decision: Decision) -> list[Panel]:
    trained, served, list_prices = [], [], set()
    for one in decision.trainable:
        assert one.training
        plan = one.training.plan
        parts = {phase.name: phase.cost_usd or 0.0 for phase in plan.phases}
        trained.append(cost_bars.Bar(one.name, parts, plan.cost_low_usd or 0.0, plan.cost_high_usd or 0.0))
        if one.service:
            figures, serving = one.service.figures, one.service.serving
            total = figures["usd_per_million_tokens"]
            parts = {"input": total * serving.prefill_share, "output": total * (1 - serving.prefill_share)}
            ends = figures["usd_per_million_tokens_low"], figures["usd_per_million_tokens_high"]
            served.append(
                cost_bars.Bar(one.name, parts, *ends, one.service.obstacle or ("on a cliff" if serving.edge else None))
            )
            list_prices.add(one.service.list_usd_per_million_tokens)
    panels = [cost_bars.panel("training-costs", "The cost of training", trained, wide=False)] if trained else []
    if served:
        list_usd = list_prices.pop() if len(list_prices) == 1 else None
        panels.append(
            cost_bars.panel("serving-costs", "The cost of a million served tokens", served, list_usd, wide=False)
        )
    return panels


def _scenarios(decision: Decision) -> list[Panel]:
    panels = []
    for number, one in enumerate(decision.candidates):
        if one.training:
            panels.append(
                scenario_panel(
                    f"plan-{number}", f"{one.name}: the programme", one.training.plan.to_dict()["scenario"], "plan"
                )
            )
        if one.service:
            panels.append(
                scenario_panel(f"served-{number}", f"{one.name}: serving", one.service.serving.scenario, "inference")
            )
    return [replace(panel, wide=False) for panel in panels]
