"""The arguments and options that several commands share."""

from typing import Annotated, Any

import typer

import planner
from planner.cli import completion


def scenario_argument(help_: str = "A shipped name, or a TOML, JSON or YAML file.") -> Any:
    """The SCENARIO argument, for use inside `Annotated`."""
    return typer.Argument(metavar="SCENARIO", help=help_, autocompletion=completion.of("scenario"))


ScenarioName = Annotated[str, scenario_argument()]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. Repeatable.")]
EnvOption = Annotated[
    list[str] | None, typer.Option("--env", metavar="NAME=VALUE", help="A launch script's variable. Repeatable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]


def load(name: str, settings: list[str] | None) -> "planner.Scenario":
    """Load the scenario that SCENARIO and the `--set` options describe."""
    from planner.spec.loading.scenario import parse_settings

    return planner.load(name, parse_settings(settings or ()))


def parse_env(assignments: list[str] | None) -> dict[str, str]:
    """The variables that the `--env` options give."""
    from planner.files.errors import ScenarioError

    for assignment in assignments or ():
        if "=" not in assignment:
            raise ScenarioError(f"--env {assignment}: must be NAME=VALUE, such as NNODES=4.")
    return dict(assignment.split("=", 1) for assignment in assignments or ())


def target_names() -> list[str]:
    from planner.studies.frameworks.limits import FRAMEWORKS

    return list(FRAMEWORKS)


def checked_target(flag: str, name: str) -> str:
    """An export target's name, in any case."""
    from planner.files.errors import either, refuse

    if name.lower() not in target_names():
        raise refuse(flag, name, f"must be {either(target_names())}")
    return name.lower()
