"""Models, systems and stacks from their files, each of which may start from a `base`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from planner.files.errors import ScenarioError, refuse
from planner.files.read import MAX_CHAIN, read_table
from planner.files.tree import Tree, merged
from planner.spec.loading import catalog, huggingface
from planner.spec.loading.aliases import respelt
from planner.spec.loading.catalog import CatalogKind
from planner.spec.loading.origins import given_by, placed
from planner.spec.model import LAYERS, Model
from planner.spec.scenario import FORMAT
from planner.spec.values import T, check, validate

CURVES_FILE = "hardware/fitted/curves.toml"
CONSTANTS_FILE = "scenarios/fitted/constants.toml"
TABLES: dict[CatalogKind, str] = {"model": "model", "system": "cluster", "stack": "stack"}


@contextmanager
def inside(path: Path) -> Iterator[None]:
    """Put the file's name before any error about its contents."""
    try:
        yield
    except ScenarioError as error:
        raise error if str(error).startswith(str(path)) else error.at(path) from None


def check_format(table: Tree) -> Tree:
    """The table without an editor's `$schema`, or its optional `format`, which must be one that this release reads."""
    version = table.get("format", FORMAT)
    if version not in (FORMAT, str(FORMAT)) or isinstance(version, bool):
        raise refuse("format", version, f"this release reads format {FORMAT}; a later one needs a newer moe-planner")
    return {key: value for key, value in table.items() if key not in ("format", "$schema")}


@cache
def shipped_table(relative: str | Path) -> Tree:
    """A data file, read once. Callers must not change it."""
    return read_table(catalog.data_path(relative))


@cache
def shipped_fit() -> Tree:
    """Every fitted constant that ships: kind, then the name of a shipped file, then its keys."""
    return merged(shipped_table(CURVES_FILE), shipped_table(CONSTANTS_FILE))


def check_chain(key: str, path: Path, chain: tuple[Path, ...]) -> None:
    """`chain` is the files that led to this one, each by its key `extends` or `base`."""
    if path in chain:
        circle = " > ".join(file.name for file in (*chain[chain.index(path) :], path))
        raise ScenarioError(f"{key}: the files extend each other in a circle: {circle}.")
    if len(chain) >= MAX_CHAIN:
        raise ScenarioError(f"{key}: a chain of files that extend each other is limited to {MAX_CHAIN}.")


def profile(
    kind: CatalogKind,
    reference: object,
    key: str,
    fit: Tree,
    chain: tuple[Path, ...] = (),
    origins: dict[str, str] | None = None,
) -> Tree:
    """A file's keys over its base's. A shipped file also gets its fitted constants from `fit`.

    The keys of a user's files are added to `origins`, as a scenario would name them.
    """
    path, origins = catalog.locate(kind, reference, key), {} if origins is None else origins
    check_chain(key, path, chain)
    is_shipped, start = reference in catalog.shipped(kind), None
    with inside(path):
        table = shipped_table(path) if is_shipped else read_table(path)
        if is_config := kind == "model" and huggingface.is_config(table):
            table = huggingface.from_config(table)
        table = _section(check_format(table), kind)
        table = respelt({kind: table})[0][kind] if kind == "model" else table
        if "base" in table:
            base = catalog.anchored(kind, table.pop("base"), path.parent)
            start = profile(kind, base, "base", fit, (*chain, path), origins)
        if not is_shipped:
            origins |= given_by(str(path), table, f"{TABLES[kind]}.")
        if kind == "model":
            table = table if start is None else _derived(start, table)
            table = table | {"name": _config_name(path) if is_config else path.stem}
            validate(Model, table, "model")
            return table
    table = merged(start or {}, table)
    return merged(table, fit.get(kind, {}).get(reference, {}) | {"like": reference}) if is_shipped else table


def overlaid(
    table: type[T], kind: CatalogKind, reference: object, key: str, fit: Tree, changes: Tree, homes: Tree
) -> T:
    """A system or a stack, with a scenario's keys over its profile's. An error names the profile that is at fault."""
    origins: dict[str, str] = {}
    keys = profile(kind, reference, key, fit, origins=origins)
    try:
        return validate(table, merged(keys, changes), TABLES[kind], homes)
    except ScenarioError as error:
        origins |= {} if reference in catalog.shipped(kind) else {"": str(reference)}
        raise placed(error, origins | given_by("", changes, f"{TABLES[kind]}.")) from None


def _section(table: Tree, kind: CatalogKind) -> Tree:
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
    if "layers" in changes:
        kept["dense_layers"] = min(model.dense_layers, check("model.layers", changes["layers"], LAYERS))
    return kept | {"head_dim": model.plain_dim, "name": f"{model.name} (changed)"} | changes


def load_model(value: object) -> Model:
    """The model for the value of the key `model`: a name, a path or a table."""
    if not isinstance(value, dict):
        return validate(Model, profile("model", value, "model", {}), "model")
    changes = {key: item for key, item in value.items() if key != "base"}
    if "base" not in value:
        return validate(Model, changes, "model")
    if not changes:
        return load_model(value["base"])
    return validate(Model, _derived(profile("model", value["base"], "model.base", {}), changes), "model")
