"""What ships with the package, and the choice between a shipped name and a path."""

import os
import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Literal

from planner.files.errors import ScenarioError, did_you_mean, refuse, shown
from planner.files.read import read_table
from planner.spec.values import canonical

CatalogKind = Literal["scenario", "model", "system", "stack"]

FOLDERS: dict[CatalogKind, str] = {
    "scenario": "scenarios",
    "model": "scenarios/models",
    "system": "hardware",
    "stack": "scenarios/stacks",
}

# Words of a longer name that change nothing here. Any other, such as PCIe or 40GB, makes it another thing.
_IDLE: dict[CatalogKind, str] = {
    "model": r"^meta-|(-(instruct|base|chat|thinking|hf|v0\.1))+$",
    "system": r"^(nvidia-)?([hd]gx-)?|-sxm\d?\b|(?<=gb[23]00)-nvl72$|(?<=h200)-141gb$",
    "stack": r"^nemo-(?=automodel)|(?<=megatron)-(lm|core)$",
}
_OTHER_NAMES = {"h100-80gb": "h100", "h100-80gb-hbm3": "h100", "h100-hbm3": "h100", "h800-80gb": "h800"}


def data_path(relative: str | Path) -> Path:
    """A data file: inside the package once installed, beside it in a checkout."""
    package = Path(str(resources.files("planner")))
    return (package if (package / "hardware").is_dir() else package.parent) / relative


@cache
def shipped(kind: CatalogKind) -> dict[str, Path]:
    """The shipped files of one kind, by name. Those that start with `_` are only bases for others."""
    return {path.stem: path for path in sorted(data_path(FOLDERS[kind]).glob("*.toml"), key=lambda path: path.stem)}


def names(kind: CatalogKind) -> list[str]:
    """The names that a user can give."""
    return [name for name in shipped(kind) if not name.startswith("_")]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?|[^-\w]", name)


def shipped_name(kind: CatalogKind, written: str) -> str | None:
    """The shipped name that is meant by `H100-SXM`, `llama3.1-8B` or `moonshotai/Kimi-K2.5`, if any."""
    owner, slash, name = str(canonical(written[:200])).rpartition("/")
    name = re.sub(_IDLE.get(kind, "$"), "", name)
    found = next((known for known in names(kind) if _words(known) == _words(_OTHER_NAMES.get(name, name))), None)
    if found and slash:  # only the model's own publisher, so that a mistyped folder is not taken for a preset
        source = read_table(shipped(kind)[found]).get("source", "").lower()
        return found if f"huggingface.co/{owner.rpartition('huggingface.co/')[2]}/" in source else None
    return found


def anchored(kind: CatalogKind, reference: object, folder: Path) -> object:
    """A shipped name in its plain form, or a path made absolute against `folder`. Other values pass through."""
    if not isinstance(reference, str) or reference == "auto":
        return reference
    if reference in shipped(kind):
        return reference
    if canonical(reference) in shipped(kind):
        return canonical(reference)
    if re.search("[\0\ud800-\udc7f]", reference):  # no file has such a name
        return reference
    path = folder / os.path.expanduser(reference)  # noqa: PTH111 - leaves an unknown user alone
    if not os.path.exists(path) and (name := shipped_name(kind, reference)):  # noqa: PTH110
        return name
    is_path = "/" in reference or path.suffix.lower() in (".toml", ".json", ".yaml", ".yml") or os.path.exists(path)  # noqa: PTH110
    return os.path.abspath(path) if reference and is_path else reference  # noqa: PTH100


def locate(kind: CatalogKind, reference: object, key: str) -> Path:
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
