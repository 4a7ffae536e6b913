"""The `--report` option. The studies, figures and templates are imported only when it is given."""

from pathlib import Path
from typing import Annotated, Any

import typer

from planner.cli.output import say

ReportFile = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Also write one .html file that works offline.")
]


def check_report(path: Path | None, force: bool) -> None:
    """Refuse a file that cannot be written. Call this before the command's work, so that a bad name wastes none."""
    if path is None:
        return
    from planner.files.write import check_writable

    check_writable(path, ".html", force)


def write_report(path: Path | None, command: str, *answer: object) -> None:
    """Write a command's report, if `--report` was given.

    `answer` is the command's result. For "run" the advice follows it, for "search" the command's words, and for
    "plan" the what-ifs and the start date.
    """
    if path is None:
        return
    from planner.files.write import write_text

    write_text(path, _report_html(command, answer))
    say(f"Wrote {path}.")


def _report_html(command: str, answer: tuple[Any, ...]) -> str:
    """Run the further simulations that the report's figures need, and then render it."""
    from planner import __version__
    from planner.studies.programme.failures import goodput_by_size
    from planner.studies.step.details import step_details
    from planner.views.figures.plan import largest_phase
    from planner.views.report import cost_pages, html, memo_page, pages

    match command, answer:
        case "run", (result, advice):
            report = pages.run_report(result, advice, step_details(result.scenario))
        case "search", (found, words):
            featured = pages.featured_in_search(found)
            details = step_details(featured.scenario) if featured else None
            report = pages.search_report(found, details, words)
        case "size", (sizing,):
            featured = pages.featured_in_size(sizing)
            details = step_details(featured.scenario) if featured else None
            report = pages.size_report(sizing, details)
        case "plan", (plan, what_ifs, start):
            goodput = goodput_by_size(largest_phase(plan).exposure)
            report = pages.plan_report(plan, goodput, what_ifs, start)
        case "sweep", (sweep,):
            report = (pages if sweep.of == "run" else cost_pages).sweep_report(sweep)
        case "compare", (comparison,):
            report = (pages if comparison.of == "run" else cost_pages).compare_report(comparison)
        case "decision", (decision,):
            report = memo_page.decision_report(decision)
        case "sensitivity", (found,):
            report = pages.sensitivity_report(found)
        case "diagnose", (diagnosis,):
            report = pages.diagnosis_report(diagnosis)
        case "inference", (serving,):
            report = pages.inference_report(serving)
        case "inference --search", (found,):
            report = pages.inference_search_report(found)
        case "validate", (validation,):
            report = pages.validate_report(validation)
        case _:
            raise ValueError(f"{command!r} has no report that takes {len(answer)} arguments")
    return html.document(report, __version__)
