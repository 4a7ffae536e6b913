"""From a name, a file or a mapping, through `extends` and overrides, to a `Scenario`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from planner.spec import catalog, phases, profiles
from planner.spec.catalog import Kind
from planner.spec.errors import ScenarioError, did_you_mean, refuse
from planner.spec.files import Tree, flattened, merged, nested, parse_toml, plain, read_table
from planner.spec.inference import Inference
from planner.spec.model import REQUIRED, Model
from planner.spec.origins import Origins, given_by, placed
from planner.spec.programme import Checkpoints, Failures, Rl
from planner.spec.scenario import CLUSTER_KEYS, About, Cluster, Layout, Optimizer, Scenario, Simulation, Training
from planner.spec.search import Search
from planner.spec.spellings import SPELLINGS, TITAN_TABLE, respelt, respelt_overrides
from planner.spec.stack import Stack, Switches
from planner.spec.system import System
from planner.spec.values import Table, unknown_key, validate

Source = str | os.PathLike[str] | Mapping[str, Any]

SECTIONS: dict[str, type[Table]] = {
    "about": About,
    "model": Model,
    "cluster": System,
    "training": Training,
    "layout": Layout,
    "optimizer": Optimizer,
    "stack": Stack,
    "simulation": Simulation,
    "search": Search,
    "failures": Failures,
    "checkpoints": Checkpoints,
    "inference": Inference,
    "rl": Rl,
}
REFERENCES: dict[tuple[str, str], Kind] = {
    ("model", "base"): "model",
    ("cluster", "system"): "system",
    ("stack", "name"): "stack",
}
HOMES = SPELLINGS | {
    key: f"{section}.{key}"
    for section, keys in {
        **{section: SECTIONS[section].model_fields for section in ("rl", "inference", "checkpoints", "failures")},
        "search": Search.model_fields,
        "simulation": Simulation.model_fields,
        "model": Model.model_fields,
        "stack": Switches.model_fields,
        "optimizer": Optimizer.model_fields,
        "layout": Layout.model_fields,
        "training": Training.model_fields,
        "cluster": (*Cluster.model_fields, *CLUSTER_KEYS),
    }.items()
    for key in keys
}


class Written(dict[str, Any]):
    """A scenario's keys, from any number of files, with the file that gave each."""

    def __init__(self, tree: Tree, origins: Origins) -> None:
        super().__init__(tree)
        self.origins = origins

    def under(self, layer: Tree, folder: Path, place: str = "") -> "Written":
        """These keys with a layer over them, which came from `place` and whose paths start at `folder`."""
        try:
            layer, spelt = respelt(layer)
            tree = _laid_over(self, _anchored(layer, folder))
        except ScenarioError as error:
            raise placed(error, {"": place}) from None
        aliases = {key: f"{place}, at {name}" if place else name for key, name in spelt.items()}
        origins = {**self.origins, **given_by(place, layer), **aliases}
        if isinstance(self.get("model"), str) and "model.base" not in origins:
            origins["model.base"] = self.origins.get("model", "")
        if isinstance(layer.get("phase"), dict):  # changes to some phases leave the rest where it was
            origins["phase"] = self.origins.get("phase", "")
        return Written(tree, origins)


def parse_value(text: str) -> Any:
    """A value on the command line: TOML where it can be, and text otherwise."""
    try:
        (value,) = parse_toml(f"value = {text}").values()
    except (ValueError, RecursionError):
        return {"true": True, "false": False}.get(text.lower(), text)
    return plain(value)


def parse_settings(settings: Iterable[str]) -> Tree:
    """`key=value` words as overrides, under our names for the keys."""
    overrides: Tree = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not (key and equals and text):
            raise ScenarioError(f"--set {setting}: must be key=value, such as layout.ep=16.")
        overrides.pop(key, None)  # the last word on a key takes its place in the order
        overrides[key] = parse_value(text)
    return respelt_overrides(overrides)


def read_scenario(
    source: Source, overrides: Mapping[str, Any] | None = None, fit: Tree | None = None, folder: Path | None = None
) -> Scenario:
    """A scenario whose every value is valid alone.

    `fit` replaces the shipped fitted constants. Paths in the source start from `folder`, or the working one.
    """
    scenario = _built(read_keys(source, overrides, folder), profiles.shipped_fit() if fit is None else fit)
    phases_of(scenario)
    return scenario


def read_keys(source: Source, overrides: Mapping[str, Any] | None = None, folder: Path | None = None) -> Written:
    """The keys of a source after `extends` and overrides, with their values not yet checked. It is a source itself."""
    written = _overridden(gather(source, folder or Path.cwd()), overrides)
    return Written(phases.completed(written), _phase_origins(written, 0) | dict(written.origins))


def phases_of(scenario: Scenario) -> dict[str, Scenario]:
    """Each `[[phase]]` laid over the base, by name."""
    whole, built = Written(scenario.written, scenario.origins), {}
    base = _without_phases(whole)
    for number, (name, phase) in enumerate(phases.named(whole.get("phase")).items()):
        with phases.inside(name):
            tree, origins = _without_auto(_laid_over(base, phase)), {**whole.origins, **_phase_origins(whole, number)}
            built[name] = _built(Written(tree, origins), profiles.shipped_fit(), scenario)
    return built


def _without_phases(tree: Tree) -> Tree:
    return {key: value for key, value in tree.items() if key != "phase"}


def _phase_origins(written: Written, number: int) -> dict[str, str]:
    """A phase's keys are from where the phases are, unless one was changed by the phase's name."""
    origins = written.origins
    return {
        key: origins.get(f"phase.{name}.{key}", origins.get("phase", ""))
        for name, phase in list(phases.named(written.get("phase")).items())[number : number + 1]
        for key in given_by("", phase)
    }


def _overridden(written: Written, overrides: Mapping[str, Any] | None) -> Written:
    if not isinstance(overrides, Mapping | None):
        raise refuse("overrides", overrides, "must map dotted keys to values")
    folder, changes = Path.cwd(), respelt_overrides(plain(overrides or {}))
    if phases.is_name(changes.get("phase")):  # the other overrides are for the phase that is picked
        first = [*(key for key in changes if key.startswith("phase.")), "phase"]
        changes = {key: changes[key] for key in (*first, *changes)}
    for key, value in changes.items():
        if key in ("extends", "format"):
            raise refuse(key, value, "belongs in a scenario file, and cannot be overridden")
        written = written.under(nested(key, value), folder)
    return Written(_without_auto(written), written.origins)


def changed(scenario: Scenario, overrides: Mapping[str, Any]) -> Scenario:
    """The scenario as it would have loaded with these further overrides. Files that they leave alone are not read."""
    return _built(_overridden(Written(scenario.written, scenario.origins), overrides), profiles.shipped_fit(), scenario)


def gather(source: object, folder: Path, place: str = "") -> Written:
    """The keys of a source over those of what it extends. `place` is the file that a mapping was read from."""
    if isinstance(source, Written):
        return source
    if isinstance(source, Mapping):
        return _extended(plain(source), folder, place, place, ())
    return _from_file(plain(source), "scenario", folder, "", "", ())


def _from_file(reference: object, key: str, folder: Path, holder: str, top: str, chain: tuple[Path, ...]) -> Written:
    """`holder` is the file that names this one, and `top` the first of the user's own."""
    reference = catalog.anchored("scenario", reference, folder)
    try:
        path = catalog.locate("scenario", reference, key)
        profiles.check_chain(key, path, chain)
    except ScenarioError as error:
        raise placed(error, {"": holder}) from None
    own = "" if reference in catalog.shipped("scenario") else str(path)
    place = f"{reference}, which {Path(top).name} extends" if top else own
    return _extended(read_table(path), path.parent, place, top or own, (*chain, path))


def _extended(table: Tree, folder: Path, place: str, top: str, chain: tuple[Path, ...]) -> Written:
    try:
        table = profiles.check_format(table)
    except ScenarioError as error:
        raise placed(error, {"": place}) from None
    if "extends" not in table:
        return Written({}, {"": top}).under(table, folder, place)
    return _from_file(table.pop("extends"), "extends", folder, place, top, chain).under(table, folder, place)


def _anchored(tree: Tree, folder: Path) -> Tree:
    """The tree with each of its paths made absolute."""
    if "model" in tree:
        tree = tree | {"model": catalog.anchored("model", tree["model"], folder)}
    for (section, key), kind in REFERENCES.items():
        if isinstance(tree.get(section), dict) and key in tree[section]:
            tree = merged(tree, {section: {key: catalog.anchored(kind, tree[section][key], folder)}})
    if "phase" in tree:
        tree = tree | {"phase": phases.each(tree["phase"], lambda phase: _anchored(respelt(phase)[0], folder))}
    return tree


def _laid_over(base: Tree, over: Tree) -> Tree:
    """`over` on `base`. A changed key loses its published or assumed mark."""
    if phases.is_name(over.get("phase")):
        base = _laid_over(_without_phases(base), phases.one(base.get("phase"), str(over["phase"])))
        over = _without_phases(over)
    if isinstance(over.get("phase"), dict):
        over = over | {"phase": phases.amended(base.get("phase"), over["phase"], _laid_over)}
    model = over.get("model")
    if isinstance(model, dict) and "model" in base:
        if all(key in model for key in REQUIRED) and "base" not in model:
            base = base | {"model": {}}
        elif not isinstance(base["model"], dict):
            base = base | {"model": {"base": base["model"]}}
    result = merged(base, over)
    if isinstance(base.get("about"), dict) and isinstance(result["about"], dict):
        old, new = (_about(_without_auto(tree.get("about", {}), "about.")) for tree in (base, over))
        before, after = flattened(base), flattened(result)
        lost = {key for key in before if before[key] != after.get(key)} | {*new.published, *new.assumed}
        for mark in ("published", "assumed"):
            kept = [key for key in getattr(old, mark) if key not in lost]
            result = merged(result, {"about": {mark: [*kept, *getattr(new, mark)]}})
    return result


def _without_auto(tree: Tree, prefix: str = "") -> Tree:
    """The tree without the keys that "auto" resets, each of which must be a real key."""
    kept: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            kept[key] = _without_auto(value, f"{prefix}{key}.")
        elif not (isinstance(value, str) and value.lower() == "auto" and is_key(prefix + key)):
            kept[key] = value
    return kept


def is_key(dotted: str) -> bool:
    section, *path = dotted.split(".")
    table: Any = SECTIONS.get(section)
    if (section, ".".join(path)) in (*REFERENCES, ("cluster", "gpus"), ("phase", "")):
        return True
    for part in path:
        if hasattr(table, "model_fields"):
            table = table.model_fields[part].annotation if part in table.model_fields else None
        else:
            table = getattr(table, "__args__", [None])[-1]
    return table is not None


def _built(written: Written, fit: Tree, earlier: Scenario | None = None) -> Scenario:
    try:
        return _build(written, written.origins, fit, earlier)
    except ScenarioError as error:
        raise placed(error, written.origins) from None


def _build(tree: Tree, origins: Origins, fit: Tree, earlier: Scenario | None) -> Scenario:
    for key, value in tree.items():
        if key == TITAN_TABLE and isinstance(value, dict) and value:
            name = next(iter(value))
            hint = did_you_mean(name, SPELLINGS) or " Our own keys go under [layout]."
            raise ScenarioError(f"{key}.{name}: unknown key.{hint}")
        if key not in (*SECTIONS, "phase"):
            raise unknown_key("", key, [*SECTIONS, "phase", "extends"], HOMES)
        if key not in ("model", "phase") and not isinstance(value, dict):
            raise refuse(key, value, "must be a table", [f"{key}.name"] if key in ("optimizer", "stack") else [])
    if "model" not in tree:
        raise ScenarioError("model is required: a preset's name, a path to a config.json, or a table.")
    tree = {section: {} for section in SECTIONS} | tree
    tree["stack"] = {"name": "custom"} | tree["stack"]
    figures = {key: value for key, value in tree["cluster"].items() if key not in Cluster.model_fields}
    for key in figures.keys() - System.model_fields.keys():
        raise unknown_key("cluster", key, [*Cluster.model_fields, *System.model_fields], HOMES)
    cluster = validate(Cluster, {key: value for key, value in tree["cluster"].items() if key not in figures}, "cluster")

    def same(section: str) -> bool:
        """Compared as text, since true equals 1."""
        old, new = (each[section] for each in (earlier.written if earlier else tree, tree))
        return repr(old | {"gpus": 0}) == repr(new | {"gpus": 0}) if section == "cluster" else repr(old) == repr(new)

    def system() -> System:
        return profiles.overlaid(System, "system", cluster.system, "cluster.system", fit, figures, HOMES)

    def stack() -> Stack:
        switches = {key: value for key, value in tree["stack"].items() if key != "name"}
        return profiles.overlaid(Stack, "stack", tree["stack"]["name"], "stack.name", fit, switches, HOMES)

    return Scenario(
        about=_about(tree["about"]),
        model=earlier.model if earlier and same("model") else profiles.load_model(tree["model"]),
        cluster=cluster,
        system=earlier.system if earlier and same("cluster") else system(),
        training=validate(Training, tree["training"], "training", HOMES),
        layout=validate(Layout, tree["layout"], "layout", HOMES),
        optimizer=validate(Optimizer, tree["optimizer"], "optimizer", HOMES),
        stack=earlier.stack if earlier and same("stack") else stack(),
        simulation=validate(Simulation, tree["simulation"], "simulation", HOMES),
        search=validate(Search, tree["search"], "search", HOMES),
        failures=validate(Failures, tree["failures"], "failures", HOMES),
        checkpoints=validate(Checkpoints, tree["checkpoints"], "checkpoints", HOMES),
        inference=validate(Inference, tree["inference"], "inference", HOMES),
        rl=validate(Rl, tree["rl"], "rl", HOMES) if tree["rl"] else None,
        written=tree,
        origins=origins,
    )


def _about(table: Tree) -> About:
    about = validate(About, table, "about")
    for key in (*about.published, *about.assumed):
        if not is_key(key):
            raise ScenarioError(f"about marks {key}, which is not a key.{did_you_mean(key, set(HOMES.values()))}")
    return about
