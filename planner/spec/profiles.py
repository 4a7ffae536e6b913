"""Models, systems and stacks from their files, each of which may start from a `base`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from planner.spec import catalog, huggingface
from planner.spec.catalog import Kind
from planner.spec.errors import ScenarioError, refuse
from planner.spec.files import Tree, merged, read_table
from planner.spec.model import Model
from planner.spec.scenario import FORMAT
from planner.spec.values import validate

CURVES_FILE = "hardware/fitted/curves.toml"
CONSTANTS_FILE = "scenarios/fitted/constants.toml"


@contextmanager
def inside(path: Path) -> Iterator[None]:
    """Put the file's name before any error about its contents."""
    try:
        yield
    except ScenarioError as error:
        raise error if str(error).startswith(str(path)) else ScenarioError(f"{path}: {error}") from None


def check_format(table: Tree) -> Tree:
    """The table without its optional `format` key, which must be one that this release reads."""
    version = table.get("format", FORMAT)
    if version != FORMAT or isinstance(version, bool):
        raise refuse("format", version, f"this release reads format {FORMAT}; a later one needs a newer moe-planner")
    return {key: value for key, value in table.items() if key != "format"}


@cache
def shipped_table(relative: str | Path) -> Tree:
    """A data file, read once. Callers must not change it."""
    return read_table(catalog.data_path(relative))


@cache
def shipped_fit() -> Tree:
    """Every fitted constant that ships: kind, then the name of a shipped file, then its keys."""
    return merged(shipped_table(CURVES_FILE), shipped_table(CONSTANTS_FILE))


def profile(kind: Kind, reference: object, key: str, fit: Tree, chain: tuple[Path, ...] = ()) -> Tree:
    """A file's keys over its base's. A shipped file also gets its fitted constants from `fit`."""
    path = catalog.locate(kind, reference, key)
    if path in chain:
        raise refuse(key, reference, "the files start from each other in a circle")
    is_shipped = reference in catalog.shipped(kind)
    with inside(path):
        table = shipped_table(path) if is_shipped else read_table(path)
        if kind == "model" and huggingface.is_config(table):
            return huggingface.from_config(table) | {"name": _config_name(path)}
        table = _section(check_format(table), kind)
        if "base" in table:
            base = catalog.anchored(kind, table.pop("base"), path.parent)
            start = profile(kind, base, "base", fit, (*chain, path))
            table = _derived(start, table) if kind == "model" else merged(start, table)
    if kind == "model":
        return table | {"name": path.stem}
    return merged(table, fit.get(kind, {}).get(reference, {}) | {"like": reference}) if is_shipped else table


def _section(table: Tree, kind: Kind) -> Tree:
    """One file can hold both a `[system]` and a `[stack]`, as a calibrated profile does."""
    if not table or table.keys() - {"system", "stack"}:
        return table
    if not isinstance(table.get(kind), dict):
        raise ScenarioError(f"has no [{kind}] table.")
    return dict(table[kind])


def _config_name(path: Path) -> str:
    return path.parent.name if path.stem == "config" else path.stem


def _derived(base: Tree, changes: Tree) -> Tree:
    """A model that overrides keys of another. Its heads keep their width."""
    model = validate(Model, base, "model")
    kept = model.model_dump(exclude_defaults=True, exclude={"description", "source"})
    if changes.get("layers", model.layers) != model.layers and isinstance(changes["layers"], int):
        kept["dense_layers"] = min(model.dense_layers, max(0, changes["layers"]))
    return kept | {"head_dim": model.plain_dim, "name": f"{model.name} (changed)"} | changes


def load_model(value: object) -> Model:
    """The model for the value of the key `model`: a name, a path or a table."""
    if not isinstance(value, dict):
        table = profile("model", value, "model", {})
        with inside(catalog.locate("model", value, "model")):
            return validate(Model, table, "model")
    changes = {key: item for key, item in value.items() if key != "base"}
    if "base" not in value:
        return validate(Model, changes, "model")
    if not changes:
        return load_model(value["base"])
    return validate(Model, _derived(profile("model", value["base"], "model.base", {}), changes), "model")
