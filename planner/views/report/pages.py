"""What each command's report holds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date

import tomli_w

from planner.files.tree import Tree
from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.accuracy.result import Validation
from planner.studies.programme.result import Plan
from planner.studies.search.result import SearchResult, Sizing
from planner.studies.serving.result import Serving
from planner.studies.step.advice_result import Advice
from planner.studies.sweeps.compare_result import Comparison
from planner.studies.sweeps.sweep_result import Sweep
from planner.views.figures import accuracy
from planner.views.figures import compare as comparisons
from planner.views.figures import headline as answer
from planner.views.figures import inference as servings
from planner.views.figures import plan as plans
from planner.views.figures import search as searches
from planner.views.figures import size as sizes
from planner.views.figures import sweep as sweeps
from planner.views.figures.style import Panel
from planner.views.figures.tabs import VIEWS, overview
from planner.views.format.settings import key_names
from planner.views.format.text import figure, plural, seconds
from planner.views.report.html import Headline, Report
from planner.views.terminal import inference as serving_words
from planner.views.terminal import plan as plan_words

MOST_WARNINGS = 4


def headline(result: Result, baseline: Result | None = None) -> Headline:
    about = result.scenario.about
    notes = [("Warning", warning) for warning in result.warnings]
    notes += [("Assumed", ", ".join(key_names(about.assumed)))] * bool(about.assumed)
    cards = answer.cards(result, baseline)
    return Headline(answer.title(result), answer.subtitle(result), cards, result.bottleneck, notes)


def _scenario(tree: Tree, title: str = "The resolved scenario", number: int = 0, command: str = "run") -> Panel:
    caption = f"Save this as a .toml file, and planner {command} gives the same numbers."
    return Panel(f"scenario-{number}", title, caption, code=tomli_w.dumps(tree), folded=True)


def _asked(scenario: Scenario) -> dict[str, Sequence[Panel]]:
    """With no answer there is nothing resolved, so a report holds the question."""
    return {"Scenario": [Panel("asked", "The scenario", code=tomli_w.dumps(scenario.written))]}


def _step(result: Result) -> dict[str, Sequence[Panel]]:
    return {name: view(result) for name, view in VIEWS.items()} | {"Scenario": [_scenario(result.scenario.to_dict())]}


def run(result: Result, advice: Sequence[Advice], baseline: Result | None = None) -> Report:
    first = {"Overview": [answer.advice(advice), *overview(result, baseline)]}
    return Report("run", headline(result, baseline), _step(result) | first)


def search(found: SearchResult) -> Report:
    """The search, and then the winner or the closest layout in full."""
    sections, result = (
        {"Search": searches.panels(found, current=found.own)},
        found.best[0] if found.best else found.closest,
    )
    if result is None:
        return Report("search", Headline("No layout was found"), sections | _asked(found.scenario))
    top = replace(
        headline(result), title=f"The {'best' if found.best else 'closest'} layout for {answer.title(result)}"
    )
    return Report("search", top, sections | _step(result))


def size(sizing: Sizing) -> Report:
    """The counts side by side, and then the answer in full, or else the smallest that fits."""
    result = sizing.result or sizing.smallest_fit
    if result is None:
        notes = [("Note", note) for note in sizing.notes]
        return Report(
            "size", Headline(sizes.verdict(sizing), sizing.scenario.model.name, notes=notes), _asked(sizing.scenario)
        )
    top = headline(result)
    shown = top.title if sizing.result else f"The smallest that fits is {top.title}"
    top = replace(top, title=sizes.verdict(sizing), subtitle=f"{shown} · {top.subtitle}")
    return Report("size", top, {"Size": sizes.panels(sizing)} | _step(result))


def sweep(found: Sweep) -> Report:
    rows, best = found.rows, sweeps.fastest(found.rows)
    results = [row.result for row in rows if row.result]
    tally = (
        f"{sum(row.fits for row in rows):,} of {plural(len(rows), 'point')} fit; {len(rows) - len(results):,} illegal"
    )
    warnings = Counter(warning for result in results for warning in result["warnings"]).most_common()
    notes = [("Warning", f"{warning} ({plural(times, 'point')})") for warning, times in warnings]
    if len(notes) > MOST_WARNINGS:
        notes[MOST_WARNINGS:] = [("Warning", f"And {len(notes) - MOST_WARNINGS} more, which --output writes.")]
    sections, lead = sweeps.sections(found), "No point fits."
    if best and best.result:
        sections["Scenario"] = [
            _scenario(best.result["scenario"], f"The resolved scenario at {sweeps.point_words(best)}")
        ]
    if best and best.fits:
        low, high, rate = (figure(best.figures[key]) for key in ("time_low_s", "time_high_s", "tokens_per_s_per_gpu"))
        step = f"{seconds(best.figures['time_s'])} a step (80% interval {low} to {high} s)"
        lead = (
            f"Of those that fit, {sweeps.point_words(best)} gets the most from a GPU: {rate} tokens/s/GPU, and {step}."
        )
    tally += "; each has its own best layout" * found.search + f". Simulated by moe-planner {found.version}."
    return Report("sweep", Headline(f"A sweep over {', '.join(found.over)}", tally, (), lead, notes), sections)


def compare(found: Comparison) -> Report:
    named = [(case, one, one.result) for case in found.cases for one in case.alternatives if one.result]
    labels = [comparisons.label_of(one, case) for case, one, _ in named]
    results = dict(zip(labels, (result for *_, result in named), strict=True))
    notes = [("Note", note) for note in found.notes] + [("Assumed", ", ".join(found.assumed))] * bool(found.assumed)
    for warning in dict.fromkeys(warning for result in results.values() for warning in result.warnings):
        whose = [label for label, result in results.items() if warning in result.warnings]
        notes.append(("Warning", warning + f" ({'; '.join(whose)})" * (len(whose) < len(results))))
    sections = {
        case.name or "Alternatives": comparisons.panels(case, f"case-{n}") for n, case in enumerate(found.cases)
    }
    scenarios = [_scenario(r.scenario.to_dict(), label, n) for n, (label, r) in enumerate(results.items())]
    title = " against ".join(one.name for one in found.cases[0].alternatives[:4])
    title += " and others" * (len(found.cases[0].alternatives) > 4)
    words = " · ".join(
        filter(None, (found.description, "Each has the best layout that the search found" * found.search))
    )
    top = Headline(title, words, comparisons.cards(found), "", notes)
    return Report("compare", top, sections | {"Resolved scenarios": scenarios})


def serving_headline(serving: Serving) -> Headline:
    title, notes = serving_words.title(serving), serving_words.notes(serving)
    return Headline(title, servings.subtitle(serving), servings.cards(serving), notes=notes)


def inference(serving: Serving) -> Report:
    sections = {"Serving": servings.panels(serving), "Scenario": [_scenario(serving.scenario, command="inference")]}
    return Report("inference", serving_headline(serving), sections)


def plan(found: Plan, others: Mapping[str, Plan] | None = None, start: date | None = None) -> Report:
    small = [(label, text.replace("\n", "; ")) for label, text in plan_words.answers(found, start)]
    words, cards = found.scenario.about.description, plans.cards(found, start)
    top = Headline(plan_words.title(found), words, cards, "", small + plan_words.notes(found, others or {}))
    scenario = _scenario(found.to_dict()["scenario"], "The scenario", command="plan")
    return Report("plan", top, {"Programme": plans.panels(found, others or {}), "Scenario": [scenario]})


def validate(validation: Validation) -> Report:
    how = "Nothing was refitted."
    if validation.cross_validated:
        how = "Cross-validated: each run is predicted with constants fitted without its family."
    title = f"Predictions against {plural(len(validation.predictions), 'measured run')}"
    top = Headline(title, how, accuracy.cards(validation))
    serving = {"Serving": accuracy.serving_panels(validation.serving)} if validation.serving else {}
    return Report("validate", top, {"Predicted against measured": accuracy.panels(validation)} | serving)
