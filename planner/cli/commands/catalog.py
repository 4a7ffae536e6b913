"""The commands that print what ships with the planner: `list`, `show`, `init` and `schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from planner.cli import completion
from planner.cli.options import AsJson, Force
from planner.cli.output import answer, next_step, print_json
from planner.files.write import check_writable, write_text


def list_shipped(as_json: AsJson = False) -> None:
    """List what ships, by name.

    These are scenarios, models, systems, stacks and studies.

    Example: planner list
    """
    from planner.views.terminal import catalog

    listing = catalog.listing()
    answer(as_json, listing, lambda: catalog.list_screen(listing))


def show(
    name: Annotated[
        str,
        typer.Argument(metavar="NAME", help="A name from `planner list`.", autocompletion=completion.any_shipped_name),
    ],
    as_json: AsJson = False,
) -> None:
    """Print one shipped item with its sources.

    Example: planner show b300
    """
    from planner.views.terminal import catalog

    item = catalog.item(name)
    if as_json:
        print_json(item)
    else:
        print(catalog.item_toml(item), end="", flush=True)


def init(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="Where to write it; standard output if absent.")
    ] = None,
    force: Force = False,
) -> None:
    """Write a commented starter scenario.

    Example: planner init job.toml
    """
    from importlib import resources

    starter = resources.files("planner.cli").joinpath("starter.toml").read_text(encoding="utf-8")
    if file is None:
        print(starter, end="", flush=True)
        return
    check_writable(file, ".toml", force)
    write_text(file, starter)
    print(next_step(file))


def schema(
    key: Annotated[
        str | None, typer.Argument(metavar="KEY", help="A table or a dotted key, to explain in words.")
    ] = None,
) -> None:
    """Explain keys, or print the JSON Schema for editors.

    With KEY, it gives the meaning, values and default of that key, or of every key in that table.

    Example: planner schema stack.habits
    """
    if key is None:
        from planner.spec.schema import json_schema

        print(json.dumps(json_schema(), indent=2), flush=True)
        return

    from planner.views.format.text import console
    from planner.views.terminal.keys import keys_screen, keys_under

    console().print(keys_screen(keys_under(key)))
