"""The command that writes launch settings."""

from pathlib import Path, PurePath
from typing import Annotated

import typer

from planner.cli.options import AsJson, Force, ScenarioName, SetOption, checked_target, load, target_names
from planner.cli.output import answer, say


def export(
    scenario: ScenarioName,
    to: Annotated[
        str, typer.Option(metavar="TARGET", help="torchtitan, megatron or pytorch.", autocompletion=target_names)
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
    from planner.files.write import check_writable, write_text
    from planner.studies.frameworks.nearest_plan import plan_launch
    from planner.studies.frameworks.targets import TARGETS
    from planner.views.export import render_export
    from planner.views.format.text import visible

    target = checked_target("--to", to)
    if output:
        check_writable(output, PurePath(TARGETS[target].filename).suffix, force)

    script = render_export(plan_launch(load(scenario, settings), target))
    if output:
        write_text(output, script.text)
    if as_json:
        answer(as_json, script.to_dict(), str)
    elif output:
        wrote = f"Wrote {output}.\nIts header says how to launch it, and what is left to you."
        print(visible(f"{script.summary}\n\n{wrote}"))
    else:
        print(script.text, end="", flush=True)
        say(f"\n{script.summary}")
