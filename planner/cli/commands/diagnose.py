"""The `diagnose` command, which says why a measured run differs from its prediction."""

from pathlib import Path
from typing import Annotated

import typer

import planner
from planner.cli.options import AsJson, EnvOption, Force, SetOption, parse_env
from planner.cli.output import answer, progress_bar
from planner.cli.report import ReportFile, check_report, write_report


def diagnose(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE", help="Scripts, logs, measured runs, nccl-tests logs and traces, in any mix."),
    ],
    settings: SetOption = None,
    env: EnvOption = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Say why a real run is slower than predicted.

    Example: planner diagnose train.sh train.log all_reduce.log rank0.json.gz
    """
    from planner.spec.loading.scenario import parse_settings
    from planner.views.terminal.diagnosis import diagnosis_screen

    check_report(report, force)
    overrides = parse_settings(settings or ())
    with progress_bar("Causes") as advance:
        found = planner.diagnose(files, overrides, env=parse_env(env), progress=advance, parallel=True)
    write_report(report, "diagnose", found)
    answer(as_json, found.to_dict(), lambda: diagnosis_screen(found))
