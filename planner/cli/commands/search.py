"""The commands that choose a parallel layout: `search` and `size`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import planner
from planner.cli.flags import ScenarioArguments, takes_scenario
from planner.cli.options import AsJson, Force
from planner.cli.output import answer, next_step, progress, say
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.write import check_writable, write_text

BudgetOption = Annotated[str | None, typer.Option(metavar="N", help="Sets search.budget: how much to simulate.")]
WinnerFile = Annotated[
    Path | None, typer.Option("--output", "--save", "-o", metavar="FILE", help="Save the winner as a .toml scenario.")
]


@takes_scenario()
def search(
    arguments: ScenarioArguments,
    top: Annotated[int, typer.Option(metavar="N", help="How many layouts to show.")] = 5,
    budget: BudgetOption = None,
    output: WinnerFile = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Find the best layouts. Pin an axis with --set search.ep=8, or limit it with --set search.pp.max=4.

    \b
    Example: planner search --model kimi-k2.5 --system b300 --gpus 512 \\
                 --seq-len 32k --global-batch 1024
    """
    from planner.views.terminal.search import search_screen

    if output:
        check_writable(output, ".toml", force)
    check_report(report, force)
    overrides = _with_budget(arguments.overrides, budget)
    with progress() as set_status:
        found = planner.search(arguments.source, overrides, top=top, progress=set_status, parallel=True)
    # The screen comes first, in case the disk is full. The files are written even if the screen's pipe is closed.
    try:
        answer(as_json, found.to_dict(), lambda: search_screen(found))
    finally:
        if output:
            _save_winner(output, next(iter(found.best), None))
        write_report(report, "search", found)


@takes_scenario(without=["gpus"])
def size(
    arguments: ScenarioArguments,
    days: Annotated[float | None, typer.Option(metavar="D", help="Finish training.tokens in this many days.")] = None,
    optimizer_time: Annotated[
        float | None, typer.Option(metavar="S", help="Bring the optimizer step under this many seconds.")
    ] = None,
    budget: BudgetOption = None,
    output: WinnerFile = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Find the fewest GPUs that fit, or that meet a target.

    Example: planner size composer-2.5 --tokens 1T --days 30
    """
    from planner.views.terminal.search import size_screen

    if output:
        check_writable(output, ".toml", force)
    check_report(report, force)
    overrides = _with_budget(arguments.overrides, budget)
    with progress() as set_status:
        sizing = planner.size(
            arguments.source, overrides, days=days, optimizer_time_s=optimizer_time, progress=set_status
        )
    try:
        answer(as_json, sizing.to_dict(), lambda: size_screen(sizing))
    finally:
        if output:
            _save_winner(output, sizing.result)
        write_report(report, "size", sizing)


def _with_budget(overrides: dict[str, Any], budget: str | None) -> dict[str, Any]:
    if budget is None:
        return overrides
    return overrides | {"search.budget": budget}


def _save_winner(path: Path, winner: "planner.Result | None") -> None:
    """Write the winner's scenario as TOML, or say that there is no winner."""
    import tomli_w

    if winner is None:
        say(f"There is no winner to write to {path}.")
        return
    tree = winner.scenario.to_file()
    write_text(path, tomli_w.dumps(tree))
    if "phase" in tree:
        _warn_of_illegal_phases(path, tree)
    say(next_step(path))


def _warn_of_illegal_phases(path: Path, tree: dict[str, Any]) -> None:
    """Phases inherit the winner's layout, which was chosen for the base scenario and may be illegal for them."""
    from planner.spec.loading.scenario import phases_of, read_scenario
    from planner.workload.legality import legal_job

    for name, phase in phases_of(read_scenario(tree)).items():
        if phase.rl:  # it trains on only a part of its GPUs
            continue
        try:
            legal_job(phase)
        except ScenarioError as error:
            say(f"warning: in {path}, phase {name} cannot take the winner's layout: {error}")
            say(f"Search for its own with --set phase={name}, and write that into the phase.")
