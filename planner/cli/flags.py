"""A scenario from flags alone, or flags on top of a scenario."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, NamedTuple

import typer

from planner.cli import completion
from planner.cli.options import SetOption, scenario_argument
from planner.files.errors import ScenarioError
from planner.spec.loading import catalog
from planner.spec.loading.scenario import Source, parse_settings

FLAGS = {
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
REQUIRED = ("model", "system", "gpus", "seq_len", "global_batch")
COMPLETIONS = {str(kind): completion.of(kind) for kind in catalog.FOLDERS}


class Asked(NamedTuple):
    source: Source
    overrides: dict[str, Any]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _option(name: str) -> Any:
    return typer.Option(_flag(name), metavar="VALUE", help=f"Sets {FLAGS[name]}.", autocompletion=COMPLETIONS.get(name))


def takes_scenario(*without: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command SCENARIO, `--set` and the flags in place of its first parameter, which gets them as `Asked`."""
    names = [name for name in FLAGS if name not in without]
    help_ = "A shipped name, or a TOML, JSON or YAML file. The flags can stand in for it."
    shared: dict[str, Any] = {
        "scenario": Annotated[str | None, scenario_argument(help_)],
        "settings": SetOption,
        **{n: Annotated[str | None, _option(n)] for n in names},
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def wrapper(scenario: str | None, settings: list[str] | None, **given: Any) -> None:
            flags = {FLAGS[name]: value for name in names if (value := given.pop(name)) is not None}
            overrides = parse_settings(settings or ())
            if twice := [name for name in names if FLAGS[name] in flags.keys() & overrides.keys()]:
                raise ScenarioError(f"{_flag(twice[0])} and --set both give {FLAGS[twice[0]]}. Keep one.")
            missing = [_flag(name) for name in REQUIRED if name in names and FLAGS[name] not in flags | overrides]
            if scenario is None and missing:
                raise ScenarioError(f"Give a scenario, such as composer-2.5, or these flags: {', '.join(missing)}.")
            command(Asked({} if scenario is None else scenario, flags | overrides), **given)

        own = list(inspect.signature(command).parameters.values())[1:]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        first = [inspect.Parameter(name, kind, default=None, annotation=hint) for name, hint in shared.items()]
        wrapper.__signature__ = inspect.Signature([*first[:2], *own, *first[2:]])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*first, *own)}
        return wrapper

    return decorate
