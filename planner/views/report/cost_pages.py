"""The reports of sweeps and comparisons whose points are plans or deployments."""

import tomli_w

from planner.files.tree import Tree
from planner.studies.sweeps import headlines
from planner.studies.sweeps.compare_result import Case, Comparison
from planner.studies.sweeps.questions import Of
from planner.studies.sweeps.sweep_result import Sweep
from planner.views.figures import compare, cost_bars, sweep
from planner.views.figures.panel import MISSING, DataTable, Panel
from planner.views.figures.sweep_charts import point_text
from planner.views.format import costs
from planner.views.format.text import plural
from planner.views.format.verdicts import tally
from planner.views.report.html import Headline, Report

SUBJECTS: dict[Of, str] = {"plan": "Plans", "inference": "Serving"}


def sweep_report(found: Sweep) -> Report:
    sections = sweep.sections(found)
    best = costs.cheapest(found.rows)
    if best and best.result:
        title = f"The scenario at {point_text(best)}"
        sections["Scenario"] = [scenario_panel("scenario", title, best.result["scenario"], found.of)]
    models = dict.fromkeys(_model_name(row.result) for row in found.rows if row.result)
    usable = sum(not row.obstacle for row in found.rows)
    notes = costs.sweep_rows(found, point_text)
    top = Headline(
        title=f"{SUBJECTS[found.of]}: a sweep over {', '.join(found.over)}",
        subtitle=f"{', '.join(models)}: {usable:,} of {plural(len(found.rows), 'point')} feasible. "
        f"Simulated by moe-planner {found.version}.",
        lead=next(
            (f"The cheapest is {text}." for label, text in notes if label == "Cheapest"), "No point is feasible."
        ),
        notes=[(label, text) for label, text in notes if label != "Cheapest"],
    )
    return Report("sweep", top, sections)


def _model_name(answer: Tree) -> str:
    return str(answer["phases"][0]["result"]["model"]["name"] if "phases" in answer else answer["model"])


def compare_report(comparison: Comparison) -> Report:
    of, cases = comparison.of, comparison.cases
    sections = {
        case.name or "Alternatives": _case_panels(of, case, f"case-{number}") for number, case in enumerate(cases)
    }
    answered = [(compare.label_of(one, case), one.answer) for case in cases for one in case.alternatives if one.answer]
    sections["Scenarios"] = [
        scenario_panel(f"scenario-{number}", label, answer.to_dict()["scenario"], of)
        for number, (label, answer) in enumerate(answered)
    ]
    top = Headline(
        title=f"{SUBJECTS[of]}: {plural(len(cases[0].alternatives), 'alternative')} side by side",
        subtitle=comparison.description,
        lead=tally(comparison) if len(cases) > 1 else costs.verdict_text(cases[0]),
        notes=costs.comparison_rows(comparison),
    )
    return Report("compare", top, sections)


def _case_panels(of: Of, case: Case, id_prefix: str) -> list[Panel]:
    panels = []
    cost, low, high = headlines.COST[of]
    bars = [
        cost_bars.Bar(one.name, {"cost": one.figures[cost]}, one.figures[low], one.figures[high], one.obstacle)
        for one in case.alternatives
        if cost in one.figures
    ]
    if bars:
        panels.append(cost_bars.panel(f"{id_prefix}-cost", f"Cost {costs.COST_OF[of]}", bars))
    for number, columns in enumerate(compare.columns_by_table(case)):
        table = DataTable(
            ["", *(f">{one.name}" for one in columns)], list(costs.case_table(of, case, columns, MISSING))
        )
        notes = [] if number else costs.case_rows(case)
        panels.append(Panel(f"{id_prefix}-table-{number}", "Side by side", table=table, notes=notes))
    return panels


def scenario_panel(panel_id: str, title: str, tree: Tree, command: str) -> Panel:
    caption = f"Save this as a .toml file, and planner {command} gives the same numbers."
    return Panel(panel_id, title, caption, code=tomli_w.dumps(tree), folded=True)
