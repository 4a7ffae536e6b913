"""The `plan` command, which plans a whole training programme."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

import planner
from planner.cli.flags import ScenarioArguments, takes_scenario
from planner.cli.options import AsJson, Force
from planner.cli.output import answer, progress
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError

if TYPE_CHECKING:
    from planner.studies.programme.result import Plan


@takes_scenario()
def plan(
    arguments: ScenarioArguments,
    versus: Annotated[
        list[str] | None,
        typer.Option(metavar="WHAT", help="Also plan another scenario, or this one with KEY=VALUE,... Repeatable."),
    ] = None,
    rl_modes: Annotated[
        bool,
        typer.Option("--rl-modes", help="Compare sync and async RL, colocated and separate."),
    ] = False,
    start: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="DATE", help="Give end dates from this day on.")
    ] = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Plan a whole programme: its days, failures, cost and power.

    Example: planner plan composer-2.5-programme --versus composer-2.5-25x-tasks
    """
    from planner.views.terminal.plan import end_date, plan_screen

    check_report(report, force)
    with progress() as set_status:
        baseline = planner.plan(arguments.source, arguments.overrides, progress=set_status, rl_modes=rl_modes)
        alternatives = {change: _plan_alternative(arguments, change, set_status) for change in versus or ()}

    tree = baseline.to_dict()
    if alternatives:
        tree["versus"] = {change: alternative.to_dict() for change, alternative in alternatives.items()}
    start_date = None
    if start:
        start_date = start.date()
        tree["end_p50"] = end_date(start_date, baseline.days_p50)
        tree["end_p90"] = end_date(start_date, baseline.days_p90)
    write_report(report, "plan", baseline, alternatives, start_date)
    answer(as_json, tree, lambda: plan_screen(baseline, alternatives, start_date))


def _plan_alternative(arguments: ScenarioArguments, change: str, set_status: Callable[[str], None]) -> "Plan":
    """Plan one `--versus`: the same scenario with further overrides, or another scenario with the same overrides."""
    from planner.cli.over import parse_versus
    from planner.spec.loading.scenario import read_keys

    try:
        if (changes := parse_versus(change)) is not None:
            return planner.plan(arguments.source, arguments.overrides | changes, progress=set_status)
        alternative = planner.plan(change, arguments.overrides, progress=set_status)
        without_overrides = read_keys(change)
    except ScenarioError as error:
        raise ScenarioError(f"--versus {change}: {error}") from None

    replaced = _replaced_keys(without_overrides, alternative.scenario.written)
    if not replaced:
        return alternative
    warning = f"The command line replaces its own {', '.join(replaced)}."
    return replace(alternative, warnings=[warning, *alternative.warnings])


def _replaced_keys(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The dotted keys of `before` that have another value in `after`, leaving out `[about]` and the phases."""
    from planner.files.tree import flattened

    new_values = flattened(after)
    changed = [key for key, value in flattened(before).items() if value != new_values.get(key)]
    return [key for key in changed if not key.startswith(("about.", "phase"))]
