"""The `inference` command, which plans a serving deployment."""

from typing import Annotated

import typer

import planner
from planner.cli.flags import FLAG_KEYS, ScenarioArguments, takes_scenario
from planner.cli.options import AsJson, Force
from planner.cli.output import answer
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError

TRAINING_FLAGS = FLAG_KEYS.keys() - {"model", "system"}


@takes_scenario(without=TRAINING_FLAGS)
def inference(
    arguments: ScenarioArguments,
    gpus: Annotated[str | None, typer.Option(metavar="", help="Sets inference.gpus.")] = None,
    search: Annotated[
        bool,
        typer.Option("--search", help="Find the cheapest GPUs, TP, EP, pools and batch. --set and --gpus pin any."),
    ] = False,
    as_json: AsJson = False,
    report: ReportFile = None,
    force: Force = False,
) -> None:
    """Plan serving: the batch, tokens/s and cost per token.

    Example: planner inference kimi-k2.5-serving --set inference.tp=8
    """
    from planner.views.terminal.inference import inference_screen
    from planner.views.terminal.inference_search import search_screen

    check_report(report, force)
    overrides = dict(arguments.overrides)
    if gpus and "inference.gpus" in overrides:
        raise ScenarioError("--gpus and --set both give inference.gpus. Keep one.")
    if gpus is not None:
        overrides["inference.gpus"] = gpus
    if search:
        found = planner.search_inference(arguments.source, overrides)
        write_report(report, "inference --search", found)
        answer(as_json, found.to_dict(), lambda: search_screen(found))
        return
    serving = planner.inference(arguments.source, overrides)
    write_report(report, "inference", serving)
    answer(as_json, serving.to_dict(), lambda: inference_screen(serving))
