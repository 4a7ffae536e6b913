"""The command that plans a serving deployment."""

from typing import Annotated

import typer

from planner.cli.flags import FLAGS, Asked, takes_scenario
from planner.cli.options import AsJson, Force
from planner.cli.output import answer
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError


@takes_scenario(*FLAGS.keys() - {"model", "system"})
def inference(
    asked: Asked,
    gpus: Annotated[str | None, typer.Option(metavar="", help="Sets inference.gpus.")] = None,
    as_json: AsJson = False,
    report: ReportFile = None,
    force: Force = False,
) -> None:
    """Plan serving: the batch, tokens/s and cost per token.

    Example: planner inference kimi-k2.5-serving --set inference.tp=8
    """
    from planner.studies.serving import inference as study
    from planner.views.terminal.inference import inference_screen

    check_report(report, force)
    if gpus and "inference.gpus" in asked.overrides:
        raise ScenarioError("--gpus and --set both give inference.gpus. Keep one.")
    serving = study.inference(asked.source, asked.overrides | ({} if gpus is None else {"inference.gpus": gpus}))
    write_report(report, "inference", serving)
    answer(as_json, serving.to_dict(), lambda: inference_screen(serving))
