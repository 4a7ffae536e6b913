"""The `--report` option. The figures and templates are imported only when it is given."""

from pathlib import Path
from typing import Annotated

import typer

import planner
from planner.cli.output import say
from planner.files.write import check_writable, write_text

ReportFile = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Also write one .html file that works offline.")
]


def check_report(path: Path | None, force: bool) -> None:
    """Call this before the work, so that a bad name costs none of it."""
    if path:
        check_writable(path, ".html", force)


def write_report(path: Path | None, command: str, *answer: object) -> None:
    """`answer` is what the function of the command's name in `planner.views.report.pages` takes."""
    if path:
        from planner.views.report import html, pages

        write_text(path, html.document(getattr(pages, command)(*answer), planner.__version__))
        say(f"Wrote {path}.")
