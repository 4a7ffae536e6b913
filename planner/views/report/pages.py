"""What each command's report holds."""

from collections.abc import Mapping, Sequence

import tomli_w

from planner.sim.result import Result
from planner.studies.validation import Validation
from planner.views.figures import accuracy, answer
from planner.views.figures.style import Panel
from planner.views.figures.views import VIEWS
from planner.views.report.html import Headline, Report
from planner.views.text import plural


def headline(result: Result, baseline: Result | None = None) -> Headline:
    about = result.scenario.about
    notes = [("Warning", warning) for warning in result.warnings]
    notes += [("Assumed", ", ".join(key.rpartition(".")[2] for key in about.assumed))] * bool(about.assumed)
    cards = answer.cards(result, baseline)
    return Headline(answer.title(result), answer.subtitle(result), cards, result.bottleneck, notes)


def scenario_toml(result: Result) -> str:
    return tomli_w.dumps(result.scenario.to_dict())


def _scenario(result: Result, title: str = "The resolved scenario", number: int = 0) -> Panel:
    caption = "Save this as a .toml file, and `planner run` gives these numbers again."
    return Panel(f"scenario-{number}", title, caption, code=scenario_toml(result))


def _step(result: Result) -> Mapping[str, Sequence[Panel]]:
    return {name: view(result) for name, view in VIEWS.items()} | {"Scenario": [_scenario(result)]}


def run(result: Result, baseline: Result | None = None) -> Report:
    return Report("run", headline(result, baseline), _step(result))


def validate(validation: Validation) -> Report:
    how = "Nothing was refitted."
    if validation.cross_validated:
        how = "Cross-validated: each run is predicted with constants fitted without its family."
    title = f"Predictions against {plural(len(validation.predictions), 'measured run')}"
    top = Headline(title, how, accuracy.cards(validation))
    return Report("validate", top, {"Predicted against measured": accuracy.panels(validation)})
