"""The `sensitivity` command, which ranks a job's assumptions by their effect."""

from typing import TYPE_CHECKING, Annotated

import typer

import planner
from planner.cli import completion
from planner.cli.flags import ScenarioArguments, takes_scenario
from planner.cli.options import AsJson, Force
from planner.cli.output import answer, progress_bar
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError

if TYPE_CHECKING:
    from planner.spec.loading.scenario import Source


@takes_scenario()
def sensitivity(
    arguments: ScenarioArguments,
    versus: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="A second choice: another scenario, or this one with KEY=VALUE,...",
            autocompletion=completion.of("scenario"),
        ),
    ] = None,
    every_factor: Annotated[bool, typer.Option("--all", help="Show every factor, and not only the largest.")] = False,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Rank the assumptions by their effect on cost.

    With --versus, by their effect on a choice, with what would reverse it.

    \b
    Example: planner sensitivity composer-2.5 --versus cluster.system=gb300
    """
    from planner.views.terminal.sensitivity import sensitivity_screen

    check_report(report, force)
    second = _second_choice(versus or [])
    with progress_bar("Factors") as advance:
        found = planner.sensitivity(
            arguments.source, arguments.overrides, versus=second, progress=advance, parallel=True
        )
    write_report(report, "sensitivity", found)
    answer(as_json, found.to_dict(), lambda: sensitivity_screen(found, every_factor))


def _second_choice(words: list[str]) -> "Source | None":
    """The scenario or the changes that `--versus` gives. It is a list only so that a second one is not lost."""
    from planner.cli.over import parse_versus

    if not words:
        return None
    if len(words) > 1:
        raise ScenarioError("--versus takes one choice here. Join several keys with commas, or use `planner compare`.")
    try:
        changes = parse_versus(words[0])
    except ScenarioError as error:
        raise ScenarioError(f"--versus {words[0]}: {error}") from None
    return words[0] if changes is None else changes
