"""The scenarios, models, systems and stacks that ship with the package, and finding a file by name or by path.

Paths from users go through `os.path`, because `pathlib` raises on an impossible name or an unknown `~user`.
"""

# ruff: noqa: PTH100, PTH110, PTH111

import os
import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Literal

from planner.files.errors import ScenarioError, did_you_mean, either, refuse, shown
from planner.files.read import read_table
from planner.spec.values import canonical

CatalogKind = Literal["scenario", "model", "system", "stack"]

FOLDERS: dict[CatalogKind, str] = {
    "scenario": "scenarios",
    "model": "scenarios/models",
    "system": "hardware",
    "stack": "scenarios/stacks",
}

# The parts of a longer name that can be dropped. Any other, such as PCIe or NVL, names something that does not ship.
_IGNORED_PARTS: dict[CatalogKind, str] = {
    "model": r"^(meta|nvidia)-|(-(instruct|base|chat|thinking|hf|bf16|8k|v0\.1))+$",
    "system": r"^(nvidia-|amd-)?([hd]gx-|instinct-)?|-sxm\d?\b|-oam$|(?<=gb[23]00)-nvl72$|(?<=h200)-141gb$",
    "stack": r"^nemo-(?=automodel)|(?<=megatron)-(lm|core)$",
}
_OTHER_NAMES = {
    "h100-80gb": "h100",
    "h100-80gb-hbm3": "h100",
    "h100-hbm3": "h100",
    "h800-80gb": "h800",
    "a800-80gb": "a800",
    "h20-96gb": "h20",
}
ADDING_A_SYSTEM = (
    'To add a GPU, give a TOML file with base = "{base}" and its own bf16_tflops, fp8_tflops, memory_gib and so on: '
    "see docs/hardware.md."
)
_MAX_NAME_CHARACTERS = 200
_NOT_IN_A_FILE_NAME = "[\0\ud800-\udc7f]"


def data_path(relative: str | Path) -> Path:
    """A data file: inside the package once installed, beside it in a checkout."""
    package = Path(str(resources.files("planner")))
    if (package / "hardware").is_dir():
        return package / relative
    return package.parent / relative


@cache
def shipped(kind: CatalogKind) -> dict[str, Path]:
    """The shipped files of one kind, by name. Those that start with `_` are only bases for others."""
    paths = data_path(FOLDERS[kind]).glob("*.toml")
    by_name = {path.stem: path for path in paths}
    return dict(sorted(by_name.items()))


@cache
def shipped_studies() -> dict[str, Path]:
    """The file of each shipped study, by name."""
    folder = data_path("scenarios/studies")
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def names(kind: CatalogKind) -> list[str]:
    """The shipped names of one kind that a user can give."""
    return [name for name in shipped(kind) if not name.startswith("_")]


def _words(name: str) -> list[str]:
    """A name's runs of letters, numbers and symbols, so that "llama3.1-8b" and "llama-3.1-8b" compare equal."""
    return re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?|[^-\w]", name)


def _is_published_by(path: Path, owner: str) -> bool:
    """Whether a shipped file's source is a Hugging Face repository of `owner`, which is a name or a URL."""
    account = owner.rpartition("huggingface.co/")[2]
    source = read_table(path).get("source", "").lower()
    return f"huggingface.co/{account}/" in source


def shipped_name(kind: CatalogKind, written: str) -> str | None:
    """The shipped name that is meant by `H100-SXM`, `llama3.1-8B` or `moonshotai/Kimi-K2.5`, if any."""
    owner, slash, name = str(canonical(written[:_MAX_NAME_CHARACTERS])).rpartition("/")
    if kind in _IGNORED_PARTS:
        name = re.sub(_IGNORED_PARTS[kind], "", name)
    words = _words(_OTHER_NAMES.get(name, name))
    for known in names(kind):
        if _words(known) != words:
            continue
        if slash and not _is_published_by(shipped(kind)[known], owner):
            return None  # it is a mistyped folder, and not a repository
        return known
    return None


def anchored(kind: CatalogKind, reference: object, folder: Path) -> object:
    """A reference that no longer depends on `folder`: a shipped name in its plain form, or an absolute path.

    A plain shipped name wins over a file of that name, and a file wins over a longer name such as `H100-SXM`.
    Anything else passes through, for `locate` to refuse.
    """
    if not isinstance(reference, str) or reference in ("", "auto") or reference in shipped(kind):
        return reference
    if canonical(reference) in shipped(kind):
        return canonical(reference)
    if re.search(_NOT_IN_A_FILE_NAME, reference):
        return reference

    path = folder / os.path.expanduser(reference)
    if os.path.exists(path):
        return os.path.abspath(path)
    name = shipped_name(kind, reference)
    if name:
        return name
    looks_like_path = "/" in reference or path.suffix.lower() in (".toml", ".json", ".yaml", ".yml")
    if looks_like_path:
        return os.path.abspath(path)
    return reference


def locate(kind: CatalogKind, reference: object, key: str) -> Path:
    """The file for a reference that has been through `anchored`. An error quotes it as the value of `key`."""
    if not isinstance(reference, str):
        raise refuse(key, reference, f"must be the name of a shipped {kind}, or a path")
    if reference in shipped(kind):
        return shipped(kind)[reference]

    path = Path(reference)
    if not path.is_absolute():
        problem = f"no such {kind}"
    elif not os.path.exists(path):
        problem = "no such file"
    elif kind == "model" and path.is_dir():
        return path / "config.json"
    else:
        return path
    hint = unknown_name_hint(kind, path.name) or f" `planner list` shows the shipped {kind}s."
    raise ScenarioError(f"{key} = {shown(reference)}: {problem}.{hint}")


def unknown_name_hint(kind: CatalogKind, written: str) -> str:
    """Sentences to append to the refusal of a name that does not ship, or none.

    A GPU's name that is one character from a shipped one is another GPU, so a lookalike is never offered.
    """
    if kind == "scenario" and written in shipped_studies():
        return f" It is a study: `planner compare {written}` runs it."
    if kind != "system":
        return did_you_mean(written, names(kind))
    name = shipped_name(kind, written.removesuffix(".toml"))
    if name:
        return f" Did you mean {name}?"
    sizes = [known for known in names(kind) if re.fullmatch(r"(.+)-\d+gb", known) and _same_chip(known, written)]
    if sizes:
        return f" Say which: {either(sizes)}."
    is_amd = re.search(r"amd|instinct|radeon|(^|[^a-z])mi-?\d", written.lower())
    return f" `planner list` shows the shipped systems. {ADDING_A_SYSTEM.format(base='mi300x' if is_amd else 'h100')}"


def _same_chip(known: str, written: str) -> bool:
    """Whether a name lacks only the size of the memory, as `A100` does."""
    return shipped_name("system", f"{written}-{known.rpartition('-')[2]}") == known
