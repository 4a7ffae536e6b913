"""What ships with the package, and the choice between a shipped name and a path."""

import os
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Literal

from planner.spec.errors import ScenarioError, did_you_mean, refuse, shown
from planner.spec.values import canonical

Kind = Literal["scenario", "model", "system", "stack"]

FOLDERS: dict[Kind, str] = {
    "scenario": "scenarios",
    "model": "scenarios/models",
    "system": "hardware",
    "stack": "scenarios/stacks",
}


def data_path(relative: str | Path) -> Path:
    """A data file: inside the package once installed, beside it in a checkout."""
    package = Path(str(resources.files("planner")))
    return (package if (package / "hardware").is_dir() else package.parent) / relative


@cache
def shipped(kind: Kind) -> dict[str, Path]:
    """The shipped files of one kind, by name. Those that start with `_` are only bases for others."""
    return {path.stem: path for path in sorted(data_path(FOLDERS[kind]).glob("*.toml"), key=lambda path: path.stem)}


def names(kind: Kind) -> list[str]:
    """The names that a user can give."""
    return [name for name in shipped(kind) if not name.startswith("_")]


def anchored(kind: Kind, reference: object, folder: Path) -> object:
    """A shipped name in its plain form, or a path made absolute against `folder`. Other values pass through."""
    if not isinstance(reference, str) or reference == "auto":
        return reference
    if reference in shipped(kind):
        return reference
    if canonical(reference) in shipped(kind):
        return canonical(reference)
    path = folder / os.path.expanduser(reference)  # noqa: PTH111 - leaves an unknown user alone
    is_path = "/" in reference or path.suffix.lower() in (".toml", ".json", ".yaml", ".yml") or os.path.exists(path)  # noqa: PTH110
    return os.path.abspath(path) if reference and is_path else reference  # noqa: PTH100


def locate(kind: Kind, reference: object, key: str) -> Path:
    """The file for an anchored reference, which was the value of `key`."""
    if not isinstance(reference, str):
        raise refuse(key, reference, f"must be the name of a shipped {kind}, or a path")
    if reference in shipped(kind):
        return shipped(kind)[reference]
    path = Path(reference)
    if path.is_absolute() and os.path.exists(path):  # noqa: PTH110 - false, not an error, for an impossible name
        return path / "config.json" if kind == "model" and path.is_dir() else path
    problem = "no such file" if path.is_absolute() else f"no such {kind}"
    hint = did_you_mean(path.name, names(kind)) or f" `planner list` shows the shipped {kind}s."
    raise ScenarioError(f"{key} = {shown(reference)}: {problem}.{hint}")
