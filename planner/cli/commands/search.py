"""The commands that choose a parallel layout: `search` and `size`."""

import gc
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import planner
from planner.cli import EXIT_INTERRUPTED
from planner.cli.flags import ScenarioArguments, takes_scenario
from planner.cli.options import AsJson, Force, checked_target, target_names
from planner.cli.output import answer, next_step, progress, say
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.write import check_writable, write_text

if TYPE_CHECKING:
    from planner.studies.search.result import SearchResult, Sizing

OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
HEAP_KEPT_BYTES = 2**24

BudgetOption = Annotated[str | None, typer.Option(metavar="N", help="Sets search.budget: how much to simulate.")]
GapOption = Annotated[
    str | None, typer.Option(metavar="SHARE", help="Sets search.gap: stop once no layout can be this much quicker.")
]
TargetOption = Annotated[
    str | None,
    typer.Option(
        "--for",
        metavar="TARGET",
        help="Search only what torchtitan, megatron or pytorch runs as it is.",
        autocompletion=target_names,
    ),
]
WinnerFile = Annotated[
    Path | None, typer.Option("--output", "--save", "-o", metavar="FILE", help="Save the winner as a .toml scenario.")
]


@takes_scenario(imports=True)
def search(
    arguments: ScenarioArguments,
    to: TargetOption = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many layouts to show.")] = 5,
    gap: GapOption = None,
    budget: BudgetOption = None,
    output: WinnerFile = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Find the best layouts. Pin an axis with --set search.ep=8, or limit it with --set search.pp.max=4.

    Ctrl-C prints the best so far.

    \b
    Example: planner search --model kimi-k2.5 --system b300 --gpus 512 \\
                 --seq-len 32k --global-batch 1024
    """
    from planner.studies.search.result import SearchInterrupted
    from planner.views.format.text import console
    from planner.views.terminal.search import search_screen

    to = None if to is None else checked_target("--for", to)
    if output:
        check_writable(output, ".toml", force)
    check_report(report, force)
    effort = _given(gap=gap, budget=budget)
    overrides = _with_effort(arguments.overrides, effort)
    command = ["planner search", *arguments.typed, *(f"--{name} {shlex.quote(text)}" for name, text in effort.items())]
    _set_up_memory()
    try:
        with progress() as set_status:
            found = planner.search(arguments.source, overrides, top=top, progress=set_status, parallel=True, to=to)
    except SearchInterrupted as stop:
        found = stop.found
    # The screen comes first, in case the disk is full. The files are written even if the screen's pipe is closed.
    try:
        answer(as_json, found.to_dict(), lambda: search_screen(found, command, console().width))
    finally:
        if output:
            _save_search(output, found, effort)
        write_report(report, "search", found, command)
    if found.interrupted:
        raise typer.Exit(EXIT_INTERRUPTED)


@takes_scenario(without=["gpus"])
def size(
    arguments: ScenarioArguments,
    days: Annotated[float | None, typer.Option(metavar="D", help="Finish training.tokens in this many days.")] = None,
    optimizer_time: Annotated[
        float | None, typer.Option(metavar="S", help="Bring the optimizer step under this many seconds.")
    ] = None,
    gap: GapOption = None,
    budget: BudgetOption = None,
    output: WinnerFile = None,
    report: ReportFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Find the fewest GPUs that fit, or that meet a target.

    Ctrl-C prints the best so far.

    Example: planner size composer-2.5 --tokens 1T --days 30
    """
    from planner.studies.search.result import SizingInterrupted
    from planner.views.terminal.size import size_screen

    if output:
        check_writable(output, ".toml", force)
    check_report(report, force)
    effort = _given(gap=gap, budget=budget)
    overrides = _with_effort(arguments.overrides, effort)
    _set_up_memory()
    try:
        with progress() as set_status:
            sizing = planner.size(
                arguments.source, overrides, days=days, optimizer_time_s=optimizer_time, progress=set_status
            )
    except SizingInterrupted as stop:
        sizing = stop.found
    try:
        answer(as_json, sizing.to_dict(), lambda: size_screen(sizing))
    finally:
        if output:
            _save_sizing(output, sizing, effort)
        write_report(report, "size", sizing)
    if sizing.interrupted:
        raise typer.Exit(EXIT_INTERRUPTED)


def _set_up_memory() -> None:
    """Most of a search's objects stay in its caches, where the collector would scan them for nothing.

    Its arrays come and go. Once glibc has freed one large block, it stops giving their pages back to the system.
    """
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    bytes(HEAP_KEPT_BYTES)


def _given(**options: str | None) -> dict[str, str]:
    return {name: text for name, text in options.items() if text is not None}


def _with_effort(overrides: dict[str, Any], effort: dict[str, str]) -> dict[str, Any]:
    return overrides | {f"search.{name}": text for name, text in effort.items()}


def _save_search(path: Path, found: "SearchResult", effort: dict[str, str]) -> None:
    from planner.views.saved_winner import search_cautions, search_file

    if not found.best:
        say(f"There is no winner to write to {path}.")
        return
    _save(path, search_file(found, effort), found.best[0], search_cautions(found))
    say(next_step(path, export_to=found.to))


def _save_sizing(path: Path, sizing: "Sizing", effort: dict[str, str]) -> None:
    from planner.views.saved_winner import size_cautions, size_file

    if sizing.result is None:
        say(f"There is no winner to write to {path}.")
        return
    _save(path, size_file(sizing, effort), sizing.result, size_cautions(sizing))
    say(next_step(path))


def _save(path: Path, text: str, winner: "planner.Result", cautions: Iterable[str]) -> None:
    write_text(path, text)
    for caution in cautions:
        say(f"{path}: {caution}")
    tree = winner.scenario.as_given()
    if "phase" in tree:
        _warn_of_illegal_phases(path, tree)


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
