"""Loading a model, a system or a stack from its file (its profile), which may override another, its `base`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from planner.files.errors import ScenarioError, UnknownKey, refuse
from planner.files.read import MAX_CHAIN, read_table
from planner.files.tree import Tree, flattened, merged, without
from planner.spec.loading import catalog, huggingface
from planner.spec.loading.aliases import resolve_aliases
from planner.spec.loading.blanks import without_blanks
from planner.spec.loading.catalog import CatalogKind
from planner.spec.loading.keys import HOMES, is_key
from planner.spec.loading.origins import ANY_KEY, given_by, placed
from planner.spec.model import LAYERS, Model
from planner.spec.scenario import FORMAT
from planner.spec.table_errors import unknown_key
from planner.spec.values import T, check, validate

CURVES_FILE = "hardware/fitted/curves.toml"
CONSTANTS_FILE = "scenarios/fitted/constants.toml"
FITTED_KINDS: tuple[CatalogKind, ...] = ("system", "stack")

# The table of a scenario that overrides each kind of profile.
SECTION_OF_KIND: dict[CatalogKind, str] = {"model": "model", "system": "cluster", "stack": "stack"}


@contextmanager
def inside(path: Path) -> Iterator[None]:
    """Prefix the file's name to any error in the block that does not already start with it."""
    try:
        yield
    except ScenarioError as error:
        if str(error).startswith(str(path)):
            raise
        raise error.at(path) from None


def check_format(table: Tree) -> Tree:
    """Refuse a file whose `format` this release cannot read. Returns it without `format`, `$schema` and blanks."""
    version = table.get("format", FORMAT)
    if version not in (FORMAT, str(FORMAT)) or isinstance(version, bool):
        raise refuse("format", version, f"this release reads format {FORMAT}; a later one needs a newer moe-planner")
    return without_blanks(without(table, "format", "$schema"))


def check_chain(key: str, path: Path, chain: tuple[Path, ...]) -> None:
    """Refuse a cycle of files, or too long a chain. `chain` is those that led to `path` by `extends` or `base`."""
    if path in chain:
        cycle = [*chain[chain.index(path) :], path]
        names = " > ".join(file.name for file in cycle)
        raise ScenarioError(f"{key}: the files extend each other in a circle: {names}.")
    if len(chain) >= MAX_CHAIN:
        raise ScenarioError(f"{key}: a chain of files that extend each other is limited to {MAX_CHAIN}.")


@cache
def shipped_table(relative: str | Path) -> Tree:
    """A data file of the package, read once. Callers must not change it."""
    return read_table(catalog.data_path(relative))


@cache
def shipped_fit() -> Tree:
    """Every fitted constant that ships, as `fit[kind][profile's name]`, a table of that profile's keys."""
    return merged(read_fit(CURVES_FILE), read_fit(CONSTANTS_FILE))


def shipped_stack(like: str) -> Tree:
    """The shipped profile that a stack is `like`, without its fitted constants. Empty if it is like none."""
    return profile("stack", like, "stack.name", {}) if like else {}


def read_fit(relative: str | Path) -> Tree:
    """A file of fitted constants. A profile that does not ship, or a key that a profile does not have, is an error."""
    fit = shipped_table(relative)
    with inside(catalog.data_path(relative)):
        for kind, by_profile in fit.items():
            if kind not in FITTED_KINDS:
                raise unknown_key("", kind, list(FITTED_KINDS), {})
            _check_fitted_keys(kind, by_profile)
    return fit


def _check_fitted_keys(kind: CatalogKind, by_profile: Tree) -> None:
    for name, constants in by_profile.items():
        if name not in catalog.shipped(kind):
            raise unknown_key(kind, name, list(catalog.shipped(kind)), {})
        for key in flattened(constants):
            if not is_key(f"{SECTION_OF_KIND[kind]}.{key}"):
                raise UnknownKey(f"{kind}.{name}.{key}: unknown key.")


def profile(
    kind: CatalogKind,
    reference: object,
    key: str,
    fit: Tree,
    chain: tuple[Path, ...] = (),
    origins: dict[str, str] | None = None,
) -> Tree:
    """The keys of a profile, merged over those of its bases. A shipped one also gets its constants from `fit`.

    `reference` is a shipped name or an absolute path, and an error about it quotes it as the value of `key`. `chain` is
    the files that led here through `base`. The keys of a user's files are added to `origins`, under the dotted names
    that they have in a scenario.
    """
    path = catalog.locate(kind, reference, key)
    check_chain(key, path, chain)
    is_shipped = reference in catalog.shipped(kind)
    with inside(path):
        table = shipped_table(path) if is_shipped else read_table(path)
        own_keys = _own_keys(table, kind)
        base = None
        if "base" in own_keys:
            base_reference = catalog.anchored(kind, own_keys.pop("base"), path.parent)
            base = profile(kind, base_reference, "base", fit, (*chain, path), origins)
        if origins is not None and not is_shipped:
            origins |= given_by(str(path), own_keys, f"{SECTION_OF_KIND[kind]}.")
        if kind == "model":
            return _checked_model(base, own_keys, name=_model_name(path, table))

    keys = merged(base or {}, own_keys)
    if is_shipped:
        fitted = fit.get(kind, {}).get(reference, {})
        keys = merged(keys, fitted | {"like": reference})
    return keys


def _own_keys(table: Tree, kind: CatalogKind) -> Tree:
    """The keys that one file gives to a profile of this kind, under our names, in a new table."""
    if kind == "model" and huggingface.is_config(table):
        table = huggingface.from_config(table)
    table = check_format(table)

    # One file can hold both a `[system]` and a `[stack]`, as a calibrated profile does.
    if table and table.keys() <= {"system", "stack"}:
        if not isinstance(table.get(kind), dict):
            raise ScenarioError(f"has no [{kind}] table.")
        table = dict(table[kind])

    if kind == "model":
        under_our_names, _ = resolve_aliases({"model": table})
        table = under_our_names["model"]
    return table


def load_profile(table: type[T], kind: CatalogKind, reference: object, *, key: str, fit: Tree, overrides: Tree) -> T:
    """A system or a stack: its `profile` with a scenario's `overrides`, validated. An error names the file at fault."""
    section = SECTION_OF_KIND[kind]
    origins: dict[str, str] = {}
    keys = profile(kind, reference, key, fit, origins=origins)
    try:
        return validate(table, merged(keys, overrides), section, HOMES)
    except ScenarioError as error:
        if reference not in catalog.shipped(kind):
            origins[ANY_KEY] = str(reference)
        origins |= given_by("", overrides, f"{section}.")  # the caller knows where those came from
        raise placed(error, origins) from None


def _model_name(path: Path, table: Tree) -> str:
    """A model is named after its file, or after the folder of a Hugging Face `config.json`."""
    if path.stem == "config" and huggingface.is_config(table):
        return path.parent.name
    return path.stem


def _checked_model(base: Tree | None, keys: Tree, name: str) -> Tree:
    """The keys of a model file, validated here so that an error names this file, and not one that is based on it."""
    if base is not None:
        keys = _derived_model(base, keys)
    keys = keys | {"name": name}
    validate(Model, keys, "model")
    return keys


def _derived_model(base: Tree, changes: Tree) -> Tree:
    """The keys of a model that overrides some of another's. It keeps the base's `head_dim`, even a default one."""
    model = validate(Model, base, "model")
    inherited = model.model_dump(exclude_defaults=True, exclude={"description", "source"})
    if "layers" in changes:
        layers = check("model.layers", changes["layers"], LAYERS)
        inherited["dense_layers"] = min(model.dense_layers, layers)
    inherited["head_dim"] = model.nope_dim
    inherited["name"] = f"{model.name} (changed)"
    return inherited | changes


def load_model(value: object) -> Model:
    """The model for the value of the key `model`: a name, a path or a table."""
    if not isinstance(value, dict):
        keys = profile("model", value, "model", fit={})
    elif "base" not in value:
        keys = value
    elif value.keys() == {"base"}:
        return load_model(value["base"])
    else:
        base = profile("model", value["base"], "model.base", fit={})
        keys = _derived_model(base, without(value, "base"))
    return validate(Model, keys, "model")
