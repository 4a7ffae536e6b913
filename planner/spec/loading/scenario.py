"""From a name, a file or a mapping, through `extends` and overrides, to a `Scenario`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError, UnknownKey, did_you_mean, refuse
from planner.files.read import parse_toml, plain
from planner.files.tree import Tree
from planner.spec.inference import Inference
from planner.spec.loading import phases, profiles
from planner.spec.loading.aliases import SPELLINGS, TITAN_TABLE, respelt_overrides
from planner.spec.loading.keys import HOMES, SECTIONS, read_about
from planner.spec.loading.origins import Origins, given_by, placed
from planner.spec.loading.overlay import Written, gather, laid_over, overridden, without_auto, without_phases
from planner.spec.programme import Checkpoints, Failures, Rl
from planner.spec.scenario import Cluster, Layout, Optimizer, Scenario, SimulationSettings, Training
from planner.spec.search import Search
from planner.spec.stack import Stack
from planner.spec.system import System
from planner.spec.values import unknown_key, validate

Source = str | os.PathLike[str] | Mapping[str, Any]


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
    written = overridden(gather(source, folder or Path.cwd()), overrides)
    return Written(phases.completed(written), _phase_origins(written, 0) | dict(written.origins))


def phases_of(scenario: Scenario) -> dict[str, Scenario]:
    """Each `[[phase]]` laid over the base, by name."""
    whole, built = Written(scenario.written, scenario.origins), {}
    base = without_phases(whole)
    for number, (name, phase) in enumerate(phases.named(whole.get("phase")).items()):
        with phases.inside(name):
            tree, origins = without_auto(laid_over(base, phase)), {**whole.origins, **_phase_origins(whole, number)}
            built[name] = _built(Written(tree, origins), profiles.shipped_fit(), scenario)
    return built


def _phase_origins(written: Written, number: int) -> dict[str, str]:
    """A phase's keys are from where the phases are, unless one was changed by the phase's name."""
    origins = written.origins
    return {
        key: origins.get(f"phase.{name}.{key}", origins.get("phase", ""))
        for name, phase in list(phases.named(written.get("phase")).items())[number : number + 1]
        for key in given_by("", phase)
    }


def changed(scenario: Scenario, overrides: Mapping[str, Any]) -> Scenario:
    """The scenario as it would have loaded with these further overrides. Files that they leave alone are not read."""
    return _built(overridden(Written(scenario.written, scenario.origins), overrides), profiles.shipped_fit(), scenario)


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
            raise UnknownKey(f"{key}.{name}: unknown key.{hint}")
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
        about=read_about(tree["about"]),
        model=earlier.model if earlier and same("model") else profiles.load_model(tree["model"]),
        cluster=cluster,
        system=earlier.system if earlier and same("cluster") else system(),
        training=validate(Training, tree["training"], "training", HOMES),
        layout=validate(Layout, tree["layout"], "layout", HOMES),
        optimizer=validate(Optimizer, tree["optimizer"], "optimizer", HOMES),
        stack=earlier.stack if earlier and same("stack") else stack(),
        simulation=validate(SimulationSettings, tree["simulation"], "simulation", HOMES),
        search=validate(Search, tree["search"], "search", HOMES),
        failures=validate(Failures, tree["failures"], "failures", HOMES),
        checkpoints=validate(Checkpoints, tree["checkpoints"], "checkpoints", HOMES),
        inference=validate(Inference, tree["inference"], "inference", HOMES),
        rl=validate(Rl, tree["rl"], "rl", HOMES) if tree["rl"] else None,
        written=tree,
        origins=origins,
    )
