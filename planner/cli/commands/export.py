"""The command that writes launch settings."""

from pathlib import Path, PurePath
from typing import Annotated

import typer

from planner.cli.options import AsJson, Force, ScenarioName, SetOption, load
from planner.cli.output import answer, say
from planner.files.errors import either, refuse
from planner.files.write import check_writable, write_text
from planner.views.format.text import visible


def _targets() -> list[str]:
    from planner.views.export import TARGETS

    return list(TARGETS)


def export(
    scenario: ScenarioName,
    to: Annotated[
        str, typer.Option(metavar="TARGET", help="torchtitan, megatron or pytorch.", autocompletion=_targets)
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .py file, or .sh for megatron.")
    ] = None,
    settings: SetOption = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write the settings that launch a plan.

    If the target cannot express a part of it, you get the nearest plan that it can, and what that costs.

    Example: planner export composer-2.5 --to megatron -o launch.sh
    """
    from planner.views import export as view

    if (target := to.lower()) not in view.TARGETS:
        raise refuse("--to", to, f"must be {either(view.TARGETS)}")
    if output:
        check_writable(output, PurePath(view.TARGETS[target].filename).suffix, force)
    made = view.export(load(scenario, settings), target)
    if output:
        write_text(output, made.text)
    if as_json:
        answer(as_json, made.to_dict(), str)
    elif output:
        print(visible(f"{made.summary}\n\nWrote {output}.\nIts header says how to launch it, and what is left to you."))
    else:
        print(made.text, end="", flush=True)
        say(f"\n{made.summary}")
