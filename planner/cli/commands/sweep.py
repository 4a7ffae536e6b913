"""The commands that answer for many scenarios at once."""

import json
import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from planner.cli import completion
from planner.cli.options import AsJson, Force, SetOption, scenario_argument
from planner.cli.output import answer, progress, progress_bar, say
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.write import check_writable, write_text
from planner.spec.loading.scenario import parse_settings
from planner.studies.sweeps.grid import Axes, parse_over, split_thousands
from planner.studies.sweeps.journal import PATTERN, Journal, read_sweep
from planner.studies.sweeps.sweep import SweepPlan
from planner.studies.sweeps.sweep_result import Sweep
from planner.views.format.text import console, plural
from planner.views.terminal.sweep import sweep_csv, sweep_screen, sweep_summary

OverOption = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,C", help="A key and its values. Repeatable.")]
SearchOption = Annotated[bool, typer.Option("--search", help="Give each its own best layout.")]
LONG = 40  # rows: a longer table is not also printed when it goes to a file


def _axes(over: list[str] | None) -> Axes:
    axes = parse_over(over or ())
    for warning in split_thousands(over or ()):
        say(f"warning: {warning}")
    return axes


def sweep(
    scenario: Annotated[str, scenario_argument("A shipped name or a file; without --over, a stored sweep.")],
    over: OverOption = None,
    settings: SetOption = None,
    search: SearchOption = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the rows to a .csv or .json file.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Simulate every combination of some keys' values.

    If a sweep is interrupted, the same command resumes it.

    \b
    Example: planner sweep composer-2.5 --over layout.ep=4,8,16 \\
                 --over training.micro_batch=1,2,4 -o rows.csv
    """
    if output:
        if output.suffix.lower() not in (".csv", ".json"):
            raise ScenarioError(f"{output}: the name must end in .csv or .json.")
        check_writable(output, output.suffix.lower(), force)
    check_report(report, force)
    if not over and (stored := read_sweep(Path(scenario))):
        if settings or search or scheduler is not None:
            raise ScenarioError(f"{scenario} is a stored sweep, which --set, --search and --scheduler cannot change.")
        _deliver(stored, output, report, as_json)
        return
    with progress():
        plan = SweepPlan.of(scenario, _axes(over), parse_settings(settings or ()), search)
    logging.getLogger("distributed.client").disabled = True  # it logs a traceback for what is reported here in a line
    journal = Journal(output.parent if output else _cache(), plan.digest())
    _greet(journal, len(plan.scenarios), beside_output=bool(output))
    try:
        with progress_bar("Points") as advance:
            found = plan.run(journal, scheduler, advance)
        if output:
            check_writable(output, output.suffix.lower(), force)  # it may have appeared meanwhile
        _deliver(found, output, report, as_json)
    except BaseException:
        if kept := len(journal.rows()):
            say(f"Kept {kept:,} of {plural(len(plan.scenarios), 'row')} in {journal.path}")
            say("The same command resumes, and `planner sweep` on that file shows them.")
        else:
            journal.remove()
        raise
    journal.remove()


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "moe-planner"  # noqa: PTH111


def _greet(journal: Journal, total: int, beside_output: bool) -> None:
    if kept := len(journal.rows()):
        say(f"Resuming: {kept:,} of {plural(total, 'row')} finished earlier.")
    elif beside_output:
        for other in sorted(set(journal.path.parent.glob(PATTERN.format("*"))) - {journal.path})[:1]:
            say(f"Not resuming from {other}: its scenario, keys or planner version differ.")


def _deliver(found: Sweep, output: Path | None, report: Path | None, as_json: bool) -> None:
    if output:
        is_csv = output.suffix.lower() == ".csv"
        write_text(output, sweep_csv(found) if is_csv else json.dumps(found.to_dict(), allow_nan=False) + "\n")
        say(f"Wrote {plural(len(found.rows), 'row')} to {output}.")
    write_report(report, "sweep", found)
    brief = output and len(found.rows) > LONG
    answer(as_json, found.to_dict(), lambda: sweep_summary(found) if brief else sweep_screen(found, console().width))


def compare(
    scenarios: Annotated[
        list[str],
        typer.Argument(
            metavar="SCENARIO",
            help="Shipped names or files: scenarios, or one study.",
            autocompletion=completion.of("scenario", studies=True),
        ),
    ],
    over: OverOption = None,
    settings: SetOption = None,
    search: SearchOption = False,
    size: Annotated[bool, typer.Option("--size", help="Also find the fewest GPUs that each fits on.")] = False,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Set alternatives side by side, with their differences.

    \b
    Example: planner compare composer-2.5 --over cluster.system=b300,gb300
    A shipped study: planner compare base-models
    """
    from planner.studies.sweeps.compare import compare as run_comparison
    from planner.views.terminal.compare import compare_screen

    axes, overrides = _axes(over), parse_settings(settings or ())
    check_report(report, force)
    with progress_bar("Comparing") as advance:
        found = run_comparison(scenarios, axes, overrides, search=search, size=size, progress=advance)
    write_report(report, "compare", found)
    answer(as_json, found.to_dict(), lambda: compare_screen(found, console().width))
