"""`planner sweep` and `planner compare`."""

import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from planner.cli import completion
from planner.cli.options import AsJson, Force, SetOption, scenario_argument
from planner.cli.output import answer, progress, progress_bar, say
from planner.cli.report import ReportFile, check_report, write_report

if TYPE_CHECKING:
    from planner.studies.sweeps.grid import Axes
    from planner.studies.sweeps.journal import Journal
    from planner.studies.sweeps.sweep_result import Sweep

OverOption = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,C", help="A key and its values. Repeatable.")]
SearchOption = Annotated[bool, typer.Option("--search", help="Give each its own best layout or deployment.")]
OF_HELP = "The question: {}. By default, the one that reads the varied keys."
MAX_PRINTED_ROWS = 40  # a longer sweep that is written to a file is only summarised on the screen


def sweep(
    scenario: Annotated[str, scenario_argument("A shipped name or a file; without --over, a stored sweep.")],
    over: OverOption = None,
    settings: SetOption = None,
    of: Annotated[str | None, typer.Option(metavar="QUESTION", help=OF_HELP.format("run, plan or inference"))] = None,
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
    from planner.files.errors import ScenarioError
    from planner.spec.loading.scenario import parse_settings
    from planner.studies.sweeps.journal import Journal, read_sweep
    from planner.studies.sweeps.questions import checked_question
    from planner.studies.sweeps.sweep import SweepPlan

    _check_output(output, force)
    check_report(report, force)

    stored = None if over else read_sweep(Path(scenario))
    if stored:
        if settings or search or scheduler is not None:
            raise ScenarioError(f"{scenario} is a stored sweep, which --set, --search and --scheduler cannot change.")
        if of is not None and checked_question(of) != stored.of:
            raise ScenarioError(f"{scenario} is a stored sweep of `{stored.of}`, which --of cannot change.")
        _write_and_print(stored, output, report, as_json)
        return

    with progress():
        plan = SweepPlan.read(scenario, _parse_axes(over), parse_settings(settings or ()), search, of)
    total_rows = len(plan.scenarios)
    with Journal(_journal_folder(output), plan.digest()) as journal:
        _say_if_resuming(journal, total_rows, is_beside_output=output is not None)
        logging.getLogger("distributed.client").disabled = True  # it logs tracebacks for errors that get a message here
        try:
            with progress_bar("Points") as advance:
                result = plan.run(journal, scheduler, advance)
            _check_output(output, force)  # the file may have appeared meanwhile
            _write_and_print(result, output, report, as_json)
        except BaseException:
            _keep_unless_empty(journal, total_rows)
            raise
        journal.remove()


def _parse_axes(over: list[str] | None) -> "Axes":
    from planner.cli.over import parse_over, split_thousands

    words = over or []
    axes = parse_over(words)
    for warning in split_thousands(words):
        say(f"warning: {warning}")
    return axes


def _check_output(output: Path | None, force: bool) -> None:
    from planner.files.errors import ScenarioError
    from planner.files.write import check_writable

    if output is None:
        return
    suffix = output.suffix.lower()
    if suffix not in (".csv", ".json"):
        raise ScenarioError(f"{output}: the name must end in .csv or .json.")
    check_writable(output, suffix, force)


def _journal_folder(output: Path | None) -> Path:
    """The folder of the output file, or else the user's cache."""
    if output:
        return output.parent
    default_cache = os.path.expanduser("~/.cache")  # noqa: PTH111 - `Path.expanduser` raises if there is no home
    return Path(os.environ.get("XDG_CACHE_HOME") or default_cache) / "moe-planner"


def _say_if_resuming(journal: "Journal", total_rows: int, is_beside_output: bool) -> None:
    from planner.views.format.text import plural

    finished = len(journal.rows())
    if finished:
        say(f"Resuming: {finished:,} of {plural(total_rows, 'row')} finished earlier.")
    elif is_beside_output:
        others = journal.others()
        if others:
            say(f"Not resuming from {others[0]}: its scenario, keys or planner version differ.")


def _keep_unless_empty(journal: "Journal", total_rows: int) -> None:
    """After a failure or Ctrl-C, say where the finished rows are. A journal without any is removed."""
    from planner.views.format.text import plural

    finished = len(journal.rows())
    if not finished:
        journal.remove()
        return
    say(f"Kept {finished:,} of {plural(total_rows, 'row')} in {journal.path}")
    say("The same command resumes, and `planner sweep` on that file shows them.")


def _write_and_print(result: "Sweep", output: Path | None, report: Path | None, as_json: bool) -> None:
    from planner.views.format.text import console
    from planner.views.terminal.sweep import sweep_screen, sweep_summary

    if output:
        _write_rows(result, output)
    write_report(report, "sweep", result)
    if output and len(result.rows) > MAX_PRINTED_ROWS:
        answer(as_json, result.to_dict(), lambda: sweep_summary(result))
    else:
        answer(as_json, result.to_dict(), lambda: sweep_screen(result, console().width))


def _write_rows(result: "Sweep", output: Path) -> None:
    from planner.files.write import write_text
    from planner.views.format.text import plural
    from planner.views.terminal.sweep import sweep_csv

    if output.suffix.lower() == ".csv":
        write_text(output, sweep_csv(result))
    else:
        write_text(output, json.dumps(result.to_dict(), allow_nan=False) + "\n")
    say(f"Wrote {plural(len(result.rows), 'row')} to {output}.")


def compare(
    scenarios: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SCENARIO",
            help="Shipped names or files: scenarios, or one study.",
            autocompletion=completion.of("scenario", studies=True),
        ),
    ] = None,
    over: OverOption = None,
    settings: SetOption = None,
    of: Annotated[
        str | None, typer.Option(metavar="QUESTION", help=OF_HELP.format("run, plan, inference or decision"))
    ] = None,
    search: SearchOption = False,
    size: Annotated[bool, typer.Option("--size", help="Also find the fewest GPUs that each fits on.")] = False,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Set alternatives side by side, or choose a base model.

    \b
    Example: planner compare composer-2.5 --over cluster.system=b300,gb300
    Which base model to train and serve, as a memo, in about three minutes:
             planner compare decision --report memo.html
    """
    import planner
    from planner.files.errors import ScenarioError
    from planner.spec.loading.scenario import parse_settings
    from planner.studies.sweeps.questions import DECISION
    from planner.studies.sweeps.study_file import read_study
    from planner.views.format.text import console
    from planner.views.terminal.compare import compare_screen
    from planner.views.terminal.decision import decision_screen

    if not scenarios:
        raise ScenarioError(_what_to_compare())
    axes = _parse_axes(over)
    overrides = parse_settings(settings or ())
    check_report(report, force)
    if (of or read_study(scenarios).of or "").lower() == DECISION:
        if size:
            raise ScenarioError("--size: a decision does not search for the fewest GPUs.")
        with progress_bar("Programmes and deployments") as advance:
            decision = planner.decide(scenarios, axes, overrides, progress=advance)
        write_report(report, "decision", decision)
        answer(as_json, decision.to_dict(), lambda: decision_screen(decision))
        return
    with progress_bar("Comparing") as advance:
        comparison = planner.compare(scenarios, axes, overrides, of=of, search=search, size=size, progress=advance)
    write_report(report, "compare", comparison)
    answer(as_json, comparison.to_dict(), lambda: compare_screen(comparison, console().width))


def _what_to_compare() -> str:
    from planner.spec.loading.catalog import shipped_studies
    from planner.studies.sweeps.study_file import read_study

    width = max(map(len, shipped_studies()))
    studies = "".join(f"\n  {name:{width}}  {read_study([name]).description}" for name in shipped_studies())
    return (
        f"name two scenarios, one scenario with --over, or a study. These ship:{studies}\n"
        "For example, in about three minutes: planner compare decision --report memo.html"
    )
