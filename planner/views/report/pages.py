"""What each command's report holds.

Some figures need simulations beyond the command's answer. The caller runs those and passes their results in.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import PurePath

import tomli_w

from planner.files.tree import Tree, without
from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.accuracy.result import Validation
from planner.studies.assumptions.result import Sensitivity
from planner.studies.diagnosis.result import Diagnosis
from planner.studies.importing.result import IMPORTED
from planner.studies.programme.result import Plan
from planner.studies.search.result import SearchResult, Sizing
from planner.studies.serving.result import Serving, ServingSearch
from planner.studies.step.advice_result import Advice
from planner.studies.step.details_result import StepDetails
from planner.studies.sweeps.compare_result import Comparison
from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.views.figures import (
    accuracy,
    compare,
    diagnosis,
    headline,
    inference,
    inference_search,
    plan,
    search,
    sensitivity,
    size,
    sweep,
    tabs,
)
from planner.views.figures.panel import Panel, labelled_notes
from planner.views.figures.rl_accuracy import rl_errors_panel
from planner.views.figures.sweep_charts import point_text
from planner.views.format import assumptions
from planner.views.format import diagnosis as diagnosis_text
from planner.views.format.gaps import sizing_caveat, sweep_caveat
from planner.views.format.settings import key_names
from planner.views.format.text import count, figure, plural, seconds
from planner.views.format.verdicts import unproven_text
from planner.views.report.html import Headline, Report
from planner.views.terminal import inference as inference_text
from planner.views.terminal import inference_search as inference_search_text
from planner.views.terminal import plan as plan_text
from planner.views.terminal import sweep as sweep_text
from planner.views.terminal.run import nearest_runs_text

MAX_SWEEP_WARNINGS = 4
MAX_NAMES_IN_TITLE = 4


def step_headline(result: Result, baseline: Result | None = None) -> Headline:
    notes = labelled_notes("Warning", result.warnings)
    notes.append(("Evidence", nearest_runs_text(result)))
    if result.scenario.about.description.startswith(IMPORTED):
        notes.append(("Imported", result.scenario.about.description.removeprefix(IMPORTED)))
    assumed = result.scenario.about.assumed
    if assumed:
        notes.append(("Assumed", ", ".join(key_names(assumed))))
    return Headline(
        title=headline.title(result),
        subtitle=headline.subtitle(result),
        cards=headline.cards(result, baseline),
        lead=result.bottleneck,
        notes=notes,
    )


def _step_sections(result: Result, details: StepDetails, baseline: Result | None = None) -> dict[str, list[Panel]]:
    sections = tabs.all_tabs(result, details, baseline)
    sections["Overview"].append(headline.evidence_panel(result))
    sections["Scenario"] = [_scenario_panel(result.scenario.to_dict())]
    return sections


def _scenario_panel(tree: Tree, title: str = "The resolved scenario", number: int = 0, command: str = "run") -> Panel:
    """A scenario as TOML. `number` keeps the ids of several on one page apart."""
    caption = f"Save this as a .toml file, and planner {command} gives the same numbers."
    if "about" in tree:  # an override may have made the description untrue
        tree = tree | {"about": without(tree["about"], "description")}
    return Panel(f"scenario-{number}", title, caption, code=tomli_w.dumps(tree), folded=True)


def _unresolved_scenario_panel(scenario: Scenario) -> Panel:
    """The scenario as it was written, for a report that has no layout to resolve it with."""
    return Panel("asked", "The scenario", code=tomli_w.dumps(scenario.written))


def run_report(
    result: Result, advice: Sequence[Advice], details: StepDetails, baseline: Result | None = None
) -> Report:
    sections = _step_sections(result, details, baseline)
    sections["Overview"].insert(0, headline.advice_panel(advice))
    return Report("run", step_headline(result, baseline), sections)


def featured_in_search(found: SearchResult) -> Result | None:
    """The layout that a search's report shows in full: the winner, or else the one that comes closest to fitting."""
    if found.best:
        return found.best[0]
    return found.closest


def search_report(found: SearchResult, details: StepDetails | None, command: Sequence[str] = ()) -> Report:
    """`details` are those of the layout `featured_in_search`, if there is one. `command` gave the answer."""
    sections = {"Search": search.panels(found, current=found.own, command=command)}
    result = featured_in_search(found)
    if result is None:
        sections["Scenario"] = [_unresolved_scenario_panel(found.scenario)]
        return Report("search", Headline("No layout was found"), sections)
    assert details
    sections |= _step_sections(result, details)
    adjective = "best" if found.best else "closest"
    title = f"The {adjective} layout for {headline.title(result)}"
    if found.to:
        title += f" with {found.to}"
    if not found.proven:
        title += ": not proven"
    return Report("search", replace(step_headline(result), title=title), sections)


def featured_in_size(sizing: Sizing) -> Result | None:
    """The job that a sizing's report shows in full: the one that meets the targets, or else the smallest that fits."""
    return sizing.result or sizing.smallest_fit


def size_report(sizing: Sizing, details: StepDetails | None) -> Report:
    """`details` are those of the job `featured_in_size`, if there is one."""
    title = size.verdict(sizing) + ("" if sizing.proven else ": not proven")
    caveat = sizing_caveat(sizing)
    result = featured_in_size(sizing)
    if result is None:
        top = Headline(title, sizing.scenario.model.name, lead=caveat, notes=labelled_notes("Note", sizing.notes))
        return Report("size", top, {"Scenario": [_unresolved_scenario_panel(sizing.scenario)]})
    assert details
    top = step_headline(result)
    subtitle = f"{top.title} · {top.subtitle}"
    if not sizing.result:
        subtitle = f"The smallest that fits is {subtitle}"
    sections = {"Size": size.panels(sizing), **_step_sections(result, details)}
    return Report("size", replace(top, title=title, subtitle=subtitle, lead=caveat or top.lead), sections)


def sweep_report(found: Sweep) -> Report:
    sections = sweep.sections(found)
    fastest = sweep.fastest(found.rows)
    if fastest and fastest.result:
        title = f"The resolved scenario at {point_text(fastest)}"
        sections["Scenario"] = [_scenario_panel(fastest.result["scenario"], title)]
    top = Headline(
        title=f"A sweep over {', '.join(found.over)}",
        subtitle=_sweep_subtitle(found),
        lead=f"{sweep_caveat(found)} {_sweep_lead(fastest)}".strip(),
        notes=[*_sweep_notes(found), *labelled_notes("Warning", _sweep_warnings(found))],
    )
    return Report("sweep", top, sections)


def _sweep_subtitle(found: Sweep) -> str:
    fitting = sum(row.fits for row in found.rows)
    illegal = sum(not row.result for row in found.rows)
    tally = f"{fitting:,} of {plural(len(found.rows), 'point')} fit; {illegal:,} illegal"
    if found.search:
        tally += "; each has its own best layout"
    return f"{tally}. Simulated by moe-planner {found.version}."


def _sweep_lead(fastest: SweepRow | None) -> str:
    if fastest is None or not fastest.fits:
        return "No point fits."
    metrics = fastest.figures
    return (
        f"Of those that fit, {point_text(fastest)} gets the most from a GPU: "
        f"{figure(metrics['tokens_per_s_per_gpu'])} tokens/s/GPU, and {seconds(metrics['time_s'])} a step "
        f"(80% interval {figure(metrics['time_low_s'])} to {figure(metrics['time_high_s'])} s)."
    )


def _sweep_notes(found: Sweep) -> list[tuple[str, str]]:
    """What was swept, on which assumptions, and the terminal's lines on the best points and the price."""
    results = [row.result for row in found.rows if row.result]
    if not results:
        return []
    scenarios = [result["scenario"] for result in results]
    models = _some(result["model"]["name"] for result in results)
    systems = _some(PurePath(scenario["cluster"]["system"]).name for scenario in scenarios)
    lengths = _some(f"{scenario['training']['seq_len']:,}" for scenario in scenarios)
    tokens = _some(count(one["training"]["tokens"]) for one in scenarios if "tokens" in one["training"])
    run = f"Days and cost are for {tokens} tokens, with no failures" if tokens else "training.tokens is not set"
    fitting = [row for row in found.rows if row.fits]
    rows = [*(sweep_text.best_rows(fitting) if fitting else ()), sweep_text.price_row(results)]
    notes = [("Job", f"{models} on {systems}, in sequences of {lengths}. {run}.")]
    notes += [(label, str(text)) for label, text in rows]
    assumed = dict.fromkeys(key for scenario in scenarios for key in scenario.get("about", {}).get("assumed", ()))
    if unswept := [key for key in assumed if key not in found.over]:
        notes.append(("Assumed", ", ".join(key_names(unswept))))
    return notes


def _some(texts: Iterable[str]) -> str:
    """The first few distinct ones."""
    distinct = list(dict.fromkeys(texts))
    more = " and others" if len(distinct) > MAX_NAMES_IN_TITLE else ""
    return ", ".join(distinct[:MAX_NAMES_IN_TITLE]) + more


def _sweep_warnings(found: Sweep) -> list[str]:
    """The most frequent warnings, each with the number of points that gave it."""
    counts: Counter[str] = Counter()
    for row in found.rows:
        if row.result:
            counts.update(row.result["warnings"])
    lines = [f"{warning} ({plural(points, 'point')})" for warning, points in counts.most_common(MAX_SWEEP_WARNINGS)]
    if len(counts) > MAX_SWEEP_WARNINGS:
        lines.append(f"And {len(counts) - MAX_SWEEP_WARNINGS} more, which --output writes.")
    return lines


def compare_report(comparison: Comparison) -> Report:
    results = _results_by_label(comparison)
    sections = {}
    if len(comparison.cases) > 1:
        sections["All the cases"] = [compare.verdicts_panel(comparison)]
    for number, case in enumerate(comparison.cases):
        sections[case.name or "Alternatives"] = compare.panels(case, id_prefix=f"case-{number}")
    sections["Resolved scenarios"] = [
        _scenario_panel(result.scenario.to_dict(), label, number)
        for number, (label, result) in enumerate(results.items())
    ]
    top = Headline(
        title=_comparison_title(comparison),
        subtitle=_comparison_subtitle(comparison),
        cards=compare.cards(comparison),
        notes=_comparison_notes(comparison, results),
    )
    return Report("compare", top, sections)


def _results_by_label(comparison: Comparison) -> dict[str, Result]:
    results = {}
    for case in comparison.cases:
        for alternative in case.alternatives:
            if alternative.result:
                results[compare.label_of(alternative, case)] = alternative.result
    return results


def _comparison_title(comparison: Comparison) -> str:
    names = [alternative.name for alternative in comparison.cases[0].alternatives]
    title = " against ".join(names[:MAX_NAMES_IN_TITLE])
    if len(names) > MAX_NAMES_IN_TITLE:
        title += " and others"
    return title


def _comparison_subtitle(comparison: Comparison) -> str:
    parts = []
    if comparison.description:
        parts.append(comparison.description)
    if caveat := unproven_text(comparison):
        parts.append(caveat)
    elif comparison.search:
        parts.append("Each has the best layout that the search found")
    return " · ".join(parts)


def _comparison_notes(comparison: Comparison, results: dict[str, Result]) -> list[tuple[str, str]]:
    """A warning is given once, and names its alternatives unless it holds for all of them."""
    notes = labelled_notes("Note", comparison.notes)
    if comparison.assumed:
        notes.append(("Assumed", ", ".join(comparison.assumed)))
    warnings = dict.fromkeys(warning for result in results.values() for warning in result.warnings)
    for warning in warnings:
        labels = [label for label, result in results.items() if warning in result.warnings]
        if len(labels) < len(results):
            notes.append(("Warning", f"{warning} ({'; '.join(labels)})"))
        else:
            notes.append(("Warning", warning))
    return notes


def sensitivity_report(found: Sensitivity) -> Report:
    lead = ""
    notes = []
    scenarios = [_scenario_panel(found.result.scenario.to_dict())]
    if versus := found.versus:
        lead = assumptions.verdict(found, versus)
        notes = [*assumptions.verdict_rows(found, versus, in_full=True), *assumptions.job_rows(found)]
        scenarios = [
            _scenario_panel(found.result.scenario.to_dict(), "The first"),
            _scenario_panel(versus.result.scenario.to_dict(), "The second", number=1),
        ]
    top = Headline(
        title=assumptions.title(found),
        cards=sensitivity.cards(found),
        lead=lead,
        notes=[*notes, *assumptions.caveat_rows(found)],
    )
    return Report("sensitivity", top, {"Sensitivity": sensitivity.panels(found), "Scenario": scenarios})


def diagnosis_report(found: Diagnosis) -> Report:
    warnings = [warning for warning in [diagnosis_text.separation(found)] if warning]
    top = Headline(
        title=f"Diagnosis of {plural(len(found.runs), 'run')}" if found.runs else "Diagnosis",
        cards=diagnosis.cards(found),
        lead=diagnosis_text.verdict(found),
        notes=[*labelled_notes("Warning", warnings), *labelled_notes("Note", found.notes)],
    )
    sections = {"Diagnosis": diagnosis.panels(found)}
    for number, run in enumerate(found.runs):
        sections.setdefault("Scenario", []).append(_scenario_panel(run.result.scenario.to_dict(), run.id, number))
    return Report("diagnose", top, sections)


def inference_report(serving: Serving) -> Report:
    top = Headline(
        title=inference_text.title(serving),
        subtitle=inference.subtitle(serving),
        cards=inference.cards(serving),
        notes=inference_text.notes(serving),
    )
    sections = {
        "Serving": inference.panels(serving),
        "Scenario": [_scenario_panel(serving.scenario, command="inference")],
    }
    return Report("inference", top, sections)


def inference_search_report(found: ServingSearch) -> Report:
    report = inference_report(found.featured)
    top = replace(report.headline, title=inference_search_text.title(found))
    return Report("inference", top, {"Search": inference_search.panels(found), **report.sections})


def plan_report(
    programme: Plan,
    goodput: plan.GoodputCurves,
    what_ifs: Mapping[str, Plan] | None = None,
    start: date | None = None,
) -> Report:
    """`goodput` holds the curves of the programme's `largest_phase`, and `start` is its first day."""
    what_ifs = what_ifs or {}
    answers = [(label, text.replace("\n", "; ")) for label, text in plan_text.headline_rows(programme, start)]
    top = Headline(
        title=plan_text.title(programme),
        subtitle=_plan_subtitle(programme),
        cards=plan.cards(programme, start),
        notes=answers + plan_text.notes(programme, what_ifs),
    )
    sections = {
        "Programme": plan.panels(programme, goodput, what_ifs),
        "Scenario": [_scenario_panel(programme.to_dict()["scenario"], "The scenario", command="plan")],
    }
    return Report("plan", top, sections)


def _plan_subtitle(programme: Plan) -> str:
    """What was planned. The scenario's own description would not follow a change to it."""
    return " · ".join(
        f"{phase.name}: {count(phase.tokens)} tokens at length {phase.scenario.training.seq_len:,}"
        for phase in programme.phases
    )


def validate_report(validation: Validation) -> Report:
    title = f"Predictions against {plural(len(validation.predictions), 'measured run')}"
    method = "Nothing was refitted."
    if validation.cross_validated:
        method = "Cross-validated: each run is predicted with constants fitted without its family."
    sections = {"Predicted against measured": accuracy.training_panels(validation)}
    if validation.serving:
        sections["Serving"] = accuracy.serving_panels(validation.serving)
    if validation.rl:
        sections["RL"] = [rl_errors_panel(validation.rl)]
    return Report("validate", Headline(title, method, accuracy.cards(validation)), sections)
