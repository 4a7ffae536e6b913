"""The commands that choose a layout."""

from pathlib import Path
from typing import Annotated

import typer

import planner
from planner.cli.flags import Asked, takes_scenario
from planner.cli.options import AsJson, Force
from planner.cli.output import answer, next_step, progress, say
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.write import check_writable, write_text
from planner.mesh.job import legal_job
from planner.spec.loading.scenario import phases_of, read_scenario
from planner.views.terminal.search import search_screen, size_screen

Budget = Annotated[str | None, typer.Option(metavar="N", help="Sets search.budget: how much to simulate.")]
Save = Annotated[
    Path | None, typer.Option("--output", "--save", "-o", metavar="FILE", help="Save the winner as a .toml scenario.")
]


def _overrides(asked: Asked, budget: str | None) -> dict[str, object]:
    return asked.overrides | ({} if budget is None else {"search.budget": budget})


def _save(path: Path | None, result: planner.Result | None) -> None:
    import tomli_w

    if path and result:
        write_text(path, tomli_w.dumps(tree := result.scenario.to_file()))
        for name, phase in phases_of(read_scenario(tree)).items() if "phase" in tree else ():
            try:
                if not phase.rl:  # an RL phase trains on only a part of its GPUs
                    legal_job(phase)
            except ScenarioError as error:
                say(f"warning: in {path}, phase {name} cannot take the winner's layout: {error}")
                say(f"Search for its own with --set phase={name}, and write that into the phase.")
    if path:
        say(next_step(path) if result else f"There is no winner to write to {path}.")


@takes_scenario()
def search(
    asked: Asked,
    top: Annotated[int, typer.Option(metavar="N", help="How many layouts to show.")] = 5,
    budget: Budget = None,
    output: Save = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Find the best layouts. Pin an axis with --set search.ep=8, or limit it with --set search.pp.max=4.

    \b
    Example: planner search --model kimi-k2.5 --system b300 --gpus 512 \\
                 --seq-len 32k --global-batch 1024
    """
    if output:
        check_writable(output, ".toml", force)
    check_report(report, force)
    with progress() as tell:
        found = planner.search(asked.source, _overrides(asked, budget), top=top, progress=tell, parallel=True)
    try:
        answer(as_json, found.to_dict(), lambda: search_screen(found))
    finally:  # a closed pipe does not cost the files, nor a full disk the screen
        _save(output, found.best[0] if found.best else None)
        write_report(report, "search", found)


@takes_scenario("gpus")
def size(
    asked: Asked,
    days: Annotated[float | None, typer.Option(metavar="D", help="Finish training.tokens in this many days.")] = None,
    optimizer_time: Annotated[
        float | None, typer.Option(metavar="S", help="Bring the optimizer step under this many seconds.")
    ] = None,
    budget: Budget = None,
    output: Save = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Find the fewest GPUs that fit, or that meet a target.

    Example: planner size composer-2.5 --tokens 1T --days 30
    """
    if output:
        check_writable(output, ".toml", force)
    check_report(report, force)
    with progress() as tell:
        overrides = _overrides(asked, budget)
        sizing = planner.size(asked.source, overrides, days=days, optimizer_time_s=optimizer_time, progress=tell)
    try:
        answer(as_json, sizing.to_dict(), lambda: size_screen(sizing))
    finally:
        _save(output, sizing.result)
        write_report(report, "size", sizing)
