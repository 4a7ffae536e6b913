"""The arguments that commands share, and the two forms of an answer."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import RenderableType

import planner
from planner.spec.loading import parse_settings
from planner.spec.scenario import FORMAT
from planner.views.text import console

ScenarioName = Annotated[str, typer.Argument(metavar="SCENARIO", help="A shipped name, or a TOML, JSON or YAML file.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. Repeatable.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]


def load(name: str, settings: list[str] | None) -> planner.Scenario:
    return planner.load(name, parse_settings(settings or ()))


def answer(as_json: bool, tree: dict[str, Any], screen: Callable[[], RenderableType]) -> None:
    if as_json:
        print(json.dumps({"format": FORMAT} | tree, indent=2, allow_nan=False), flush=True)
    else:
        console().print(screen())


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A line that says how far the work is, on standard error and only if that is a terminal."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        yield lambda _: None
        return
    with errors.status("reading") as status:
        yield status.update
