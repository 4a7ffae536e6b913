"""The command that plans a whole programme."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

import planner
from planner.cli.flags import Asked, takes_scenario
from planner.cli.options import AsJson, Force
from planner.cli.output import answer, progress
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.spec.loading.scenario import parse_settings, read_keys

if TYPE_CHECKING:
    from planner.studies.programme.result import Plan


def _what_if(asked: Asked, change: str, tell: Callable[[str], None]) -> "Plan":
    """The same scenario with one more setting, or another scenario under the same settings."""
    try:
        if "=" in change:
            return planner.plan(asked.source, asked.overrides | parse_settings([change]), progress=tell)
        other, own = planner.plan(change, asked.overrides, progress=tell), flattened(read_keys(change))
    except ScenarioError as error:
        raise ScenarioError(f"--versus {change}: {error}") from None
    now = flattened(other.scenario.written)
    replaced = [key for key in own if own[key] != now.get(key) and not key.startswith(("about.", "phase"))]
    warnings = [f"The command line replaces its own {', '.join(replaced)}."] * bool(replaced)
    return replace(other, warnings=warnings + other.warnings)


@takes_scenario()
def plan(
    asked: Asked,
    versus: Annotated[
        list[str] | None,
        typer.Option(metavar="WHAT", help="Also plan another scenario, or this one with a KEY=VALUE. Repeatable."),
    ] = None,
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
    with progress() as say:
        found = planner.plan(*asked, progress=say)
        others = {change: _what_if(asked, change, say) for change in versus or ()}
    tree, day = found.to_dict(), start.date() if start else None
    tree |= {"versus": {change: other.to_dict() for change, other in others.items()}} if others else {}
    tree |= {"end_p50": end_date(day, found.days_p50), "end_p90": end_date(day, found.days_p90)} if day else {}
    write_report(report, "plan", found, others, day)
    answer(as_json, tree, lambda: plan_screen(found, others, day))
