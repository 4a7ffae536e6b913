"""The commands that read measurements: `validate` and `calibrate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from planner.cli import completion
from planner.cli.options import AsJson, Force
from planner.cli.output import answer, progress
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.write import check_writable, write_text


def validate(
    runs: Annotated[
        Path | None,
        typer.Argument(metavar="RUNS", help="Your runs, one JSON object a line; the shipped ones if absent."),
    ] = None,
    profile: Annotated[Path | None, typer.Option(metavar="FILE", help="Predict with this calibrated profile.")] = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Compare predictions with measured runs.

    Example: planner validate my-runs.jsonl
    """
    from planner.studies.accuracy import validation
    from planner.views.terminal.accuracy import validation_screen

    check_report(report, force)
    with progress() as set_status:
        comparison = validation.validate(runs, profile, set_status)
    write_report(report, "validate", comparison)
    answer(as_json, comparison.to_dict(), lambda: validation_screen(comparison))


def calibrate(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="Measured runs, nccl-tests logs and GEMM timings, in any mix.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PROFILE", help="The .toml profile to write.")],
    system: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The system to start from, if the files do not name it.",
            autocompletion=completion.of("system"),
        ),
    ] = None,
    network: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="What joins the nodes in the logs: infiniband, roce, efa or tcp."),
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Fit a profile to your own measurements.

    Example: planner calibrate my-runs.jsonl all_reduce.log -o ours.toml
    """
    import tomli_w

    from planner.studies.accuracy import calibration
    from planner.views.terminal.accuracy import calibration_screen

    check_writable(output, ".toml", force)
    with progress() as set_status:
        fitted = calibration.calibrate(files, system, set_status, network)
    bases = [table.get("base") for table in fitted.profile.values() if isinstance(table, dict)]
    if str(output.absolute()) in bases:
        raise ScenarioError(f"{output}: the new profile starts from this one, so it needs another name.")
    write_text(output, tomli_w.dumps(fitted.profile))
    answer(as_json, asdict(fitted), lambda: calibration_screen(fitted, str(output)))
