"""Shorthand flags such as `--model` and `--gpus`, which override a scenario's keys or stand in for the scenario."""

import inspect
import os
import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

import planner
from planner.cli import completion
from planner.cli.options import EnvOption, SetOption, parse_env, scenario_argument
from planner.cli.output import say
from planner.files.errors import ScenarioError

if TYPE_CHECKING:
    from planner.spec.loading.scenario import Source

Command = Callable[..., None]

# The scenario key that each flag sets, by the name of the flag's parameter.
FLAG_KEYS = {
    "model": "model",
    "system": "cluster.system",
    "gpus": "cluster.gpus",
    "seq_len": "training.seq_len",
    "global_batch": "training.global_batch",
    "precision": "training.precision",
    "tokens": "training.tokens",
    "optimizer": "optimizer.name",
    "stack": "stack.name",
}
REQUIRED_WITHOUT_SCENARIO = ("model", "system", "gpus", "seq_len", "global_batch")
COMPLETIONS = {
    "model": completion.of("model"),
    "system": completion.of("system"),
    "stack": completion.of("stack"),
}


class ScenarioArguments(NamedTuple):
    """The scenario that a command line describes, as the two arguments of `planner.load`."""

    source: "Source"
    overrides: dict[str, Any]
    typed: list[str]
    """The same as it was typed, quoted for a shell. An option and its value are one item."""
    launch_files: tuple[str, ...] = ()
    """The files that `source` was imported from, if it was."""


def takes_scenario(without: Collection[str] = (), imports: bool = False) -> Callable[[Command], Command]:
    """A decorator that gives a command SCENARIO, `--set` and the shorthand flags, except those named in `without`.

    They replace the command's first parameter in the signature that Typer reads. The command receives them in that
    parameter, as one `ScenarioArguments`. With `imports`, a real run's launch files may stand for SCENARIO.
    """
    names = [name for name in FLAG_KEYS if name not in without]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(scenario: str | None, settings: list[str] | None, **options: Any) -> None:
            flags = {name: options.pop(name) for name in names}
            arguments = _combine(scenario, settings, flags)
            if imports:
                arguments = _imported(arguments, options.pop("files") or [], options.pop("env") or [])
            command(arguments, **options)

        parameters = _parameters(command, names)
        if imports:
            files = typer.Argument(metavar="FILE", help="If SCENARIO is a launch script or a log, the others.")
            parameters.append(_optional_parameter("files", Annotated[list[str] | None, files]))
            parameters.append(_optional_parameter("env", EnvOption))
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _combine(scenario: str | None, settings: list[str] | None, flags: dict[str, str | None]) -> ScenarioArguments:
    """Merge the flags with `--set`. `flags` has every flag that the command offers, with None for those not given."""
    from planner.spec.loading.scenario import parse_settings

    from_settings = parse_settings(settings or ())
    from_flags = {}
    for name, value in flags.items():
        if value is None:
            continue
        key = FLAG_KEYS[name]
        if key in from_settings:
            raise ScenarioError(f"{_spelling(name)} and --set both give {key}. Keep one.")
        from_flags[key] = value
    overrides = from_flags | from_settings
    typed = [f"{_spelling(name)} {shlex.quote(value)}" for name, value in flags.items() if value is not None]
    typed += [f"--set {shlex.quote(setting)}" for setting in settings or ()]
    if scenario is not None:
        return ScenarioArguments(scenario, overrides, [shlex.quote(scenario), *typed])

    required = [name for name in REQUIRED_WITHOUT_SCENARIO if name in flags]
    missing = [_spelling(name) for name in required if FLAG_KEYS[name] not in overrides]
    if missing:
        raise ScenarioError(f"Give a scenario, such as composer-2.5, or these flags: {', '.join(missing)}.")
    return ScenarioArguments({}, overrides, typed)


def _imported(arguments: ScenarioArguments, more_files: list[str], env: list[str]) -> ScenarioArguments:
    """The scenario that launch files describe, if that is what SCENARIO is. Otherwise the arguments as they are."""
    first = arguments.source
    if not isinstance(first, str) or not (more_files or _is_launch_file(first, arguments.overrides)):
        if env:
            raise ScenarioError("--env gives a launch script's variables, and no launch script is given.")
        return arguments

    from planner.views.terminal.imported import remarks

    run = planner.import_run([first, *more_files], arguments.overrides, env=parse_env(env))
    for remark in remarks(run):
        say(f"note: {remark}")
    typed = [arguments.typed[0], *map(shlex.quote, more_files), *arguments.typed[1:]]
    typed += [f"--env {shlex.quote(assignment)}" for assignment in env]
    return ScenarioArguments(run.written, {}, typed, (first, *more_files))


def _is_launch_file(name: str, overrides: dict[str, Any]) -> bool:
    """A file that loads as a scenario is one, and does not wait for the importer."""
    from planner.spec.loading import catalog
    from planner.spec.loading.scenario import read_scenario

    if name in catalog.shipped("scenario") or not os.path.isfile(name):  # noqa: PTH113 - the name may be impossible
        return False
    with suppress(ScenarioError):
        read_scenario(name, overrides)
        return False

    from planner.studies.importing.files import is_launch_file

    return is_launch_file(Path(name))


def _parameters(command: Command, flag_names: list[str]) -> list[inspect.Parameter]:
    """The decorated command's parameters, in the order of its help: SCENARIO, `--set`, its own options, the flags."""
    scenario = scenario_argument("A shipped name, or a TOML, JSON or YAML file. The flags can stand in for it.")
    _, *own_options = inspect.signature(command).parameters.values()
    return [
        _optional_parameter("scenario", Annotated[str | None, scenario]),
        _optional_parameter("settings", SetOption),
        *own_options,
        *(_flag_parameter(name) for name in flag_names),
    ]


def _flag_parameter(name: str) -> inspect.Parameter:
    option = typer.Option(
        _spelling(name),
        metavar="VALUE",
        help=f"Sets {FLAG_KEYS[name]}.",
        autocompletion=COMPLETIONS.get(name),
    )
    return _optional_parameter(name, Annotated[str | None, option])


def _optional_parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)


def _spelling(name: str) -> str:
    """A flag as it is typed: `--seq-len` for `seq_len`."""
    return "--" + name.replace("_", "-")
