"""From a name, a file or a mapping, through `extends` and overrides, to a `Scenario`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError, UnknownKey, did_you_mean, refuse
from planner.files.read import parse_toml, plain
from planner.files.tree import Tree, without
from planner.spec.inference import Inference
from planner.spec.loading import lengths_file, phases, profiles
from planner.spec.loading.aliases import SPELLINGS, TITAN_TABLE, resolve_override_aliases
from planner.spec.loading.keys import HOMES, SECTIONS, read_about
from planner.spec.loading.origins import Origins, given_by, placed
from planner.spec.loading.overlay import Written, gather, laid_over, overridden, without_auto, without_phases
from planner.spec.model import Model
from planner.spec.programme import Checkpoints, Failures, Rl
from planner.spec.scenario import Cluster, Layout, Optimizer, Scenario, SimulationSettings, Training
from planner.spec.search import Search
from planner.spec.stack import Stack
from planner.spec.system import System
from planner.spec.table_errors import unknown_key
from planner.spec.values import validate

Source = str | os.PathLike[str] | Mapping[str, Any]
"""A shipped scenario's name, a path to a file, or a mapping of the same keys."""


def parse_value(text: str) -> Any:
    """A value from the command line: parsed as TOML if it is valid TOML, and otherwise kept as text."""
    try:
        (value,) = parse_toml(f"value = {text}").values()
    except (ValueError, RecursionError):
        return {"true": True, "false": False}.get(text.lower(), text)
    return plain(value)


def parse_settings(settings: Iterable[str]) -> Tree:
    """The overrides in the `key=value` arguments of `--set`, under our names for the keys."""
    overrides: Tree = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        key = key.strip()
        text = text.strip()
        if not key or not text:
            raise ScenarioError(f"--set {setting}: must be key=value, such as layout.ep=16.")
        overrides.pop(key, None)  # overrides apply in order, so a repeated key moves to the end
        overrides[key] = parse_value(text)
    return resolve_override_aliases(overrides)


def read_scenario(
    source: Source, overrides: Mapping[str, Any] | None = None, fit: Tree | None = None, folder: Path | None = None
) -> Scenario:
    """A scenario whose tables are valid, in its phases too. Whether its layout is legal is not checked here.

    `fit` replaces the shipped fitted constants. Paths in the source are relative to `folder`, or the working one.
    """
    written = read_keys(source, overrides, folder)
    if fit is None:
        fit = profiles.shipped_fit()
    scenario = _build(written, fit)
    phases_of(scenario)  # raises if a phase is not valid
    return scenario


def read_keys(source: Source, overrides: Mapping[str, Any] | None = None, folder: Path | None = None) -> Written:
    """The keys of a source after `extends` and overrides, not yet validated. The result is itself a source."""
    written = overridden(gather(source, folder or Path.cwd()), overrides)
    tree = phases.with_required_keys(written)
    origins = dict(written.origins)
    named_phases = phases.named(written.get("phase"))
    if named_phases:  # the base may have taken required keys from the first
        name, phase = next(iter(named_phases.items()))
        origins = _phase_origins(name, phase, origins) | origins
    return Written(tree, origins)


def phases_of(scenario: Scenario) -> dict[str, Scenario]:
    """The scenario of each `[[phase]]`, by name: the base with that phase's overrides."""
    base = without_phases(scenario.written)
    scenarios = {}
    for name, phase in phases.named(scenario.written.get("phase")).items():
        origins = {**scenario.origins, **_phase_origins(name, phase, scenario.origins)}
        with phases.inside(name):
            tree = without_auto(laid_over(base, phase))
            scenarios[name] = _build(Written(tree, origins), profiles.shipped_fit(), earlier=scenario)
    return scenarios


def _phase_origins(name: str, phase: Tree, origins: Origins) -> dict[str, str]:
    """A phase's keys come from the file that lists the phases, unless they were overridden as `phase.NAME.key`."""
    found = given_by(origins.get("phase", ""), phase)
    for key, place in found.items():
        found[key] = origins.get(f"phase.{name}.{key}", place)
    return found


def changed(scenario: Scenario, overrides: Mapping[str, Any]) -> Scenario:
    """The scenario as it would have loaded with these further overrides. Files that they leave alone are not read."""
    written = overridden(Written(scenario.written, scenario.origins), overrides)
    return _build(written, profiles.shipped_fit(), earlier=scenario)


def _build(written: Written, fit: Tree, earlier: Scenario | None = None) -> Scenario:
    """Validate every table. An error names the file that its key came from.

    The model, the system and the stack of an `earlier` scenario are reused where their keys are the same.
    """
    try:
        _check_top_level(written)
        tree: Tree = {section: {} for section in SECTIONS} | written
        tree["stack"] = {"name": "custom"} | tree["stack"]
        cluster = _cluster(tree["cluster"])
        return Scenario(
            about=read_about(tree["about"]),
            model=_model(tree["model"], earlier),
            cluster=cluster,
            system=_system(tree["cluster"], fit, earlier),
            training=lengths_file.with_figures(validate(Training, tree["training"], "training", HOMES)),
            layout=validate(Layout, tree["layout"], "layout", HOMES),
            optimizer=validate(Optimizer, tree["optimizer"], "optimizer", HOMES),
            stack=_stack(tree["stack"], fit, earlier),
            simulation=validate(SimulationSettings, tree["simulation"], "simulation", HOMES),
            search=validate(Search, tree["search"], "search", HOMES),
            failures=validate(Failures, tree["failures"], "failures", HOMES),
            checkpoints=validate(Checkpoints, tree["checkpoints"], "checkpoints", HOMES),
            inference=validate(Inference, tree["inference"], "inference", HOMES),
            rl=validate(Rl, tree["rl"], "rl", HOMES) if tree["rl"] else None,
            written=tree,
            origins=written.origins,
        )
    except ScenarioError as error:
        raise placed(error, written.origins) from None


def _check_top_level(tree: Tree) -> None:
    for key, value in tree.items():
        if key == TITAN_TABLE and isinstance(value, dict) and value:
            name = next(iter(value))  # every known name has been moved to `[layout]`
            hint = did_you_mean(name, SPELLINGS) or " Our own keys go under [layout]."
            raise UnknownKey(f"{key}.{name}: unknown key.{hint}")
        if key not in SECTIONS and key != "phase":
            raise unknown_key("", key, [*SECTIONS, "phase", "extends"], HOMES)
        if key in ("model", "phase") or isinstance(value, dict):
            continue
        if key in ("optimizer", "stack"):
            raise refuse(key, value, "must be a table", [f"{key}.name"])
        raise refuse(key, value, "must be a table")
    if "model" not in tree:
        raise ScenarioError("model is required: a preset's name, a path to a config.json, or a table.")


def _cluster(table: Tree) -> Cluster:
    """The job's own keys of `[cluster]`. Every other key must be one of the system's."""
    known = [*Cluster.model_fields, *System.model_fields]
    for key in table:
        if key not in known:
            raise unknown_key("cluster", key, known, HOMES)
    return validate(Cluster, without(table, *System.model_fields), "cluster")


def _identical(first: object, second: object) -> bool:
    """Stricter than `==`, to which `true` is 1."""
    return repr(first) == repr(second)


def _model(value: object, earlier: Scenario | None) -> Model:
    if earlier and _identical(earlier.written["model"], value):
        return earlier.model
    return profiles.load_model(value)


def _system(table: Tree, fit: Tree, earlier: Scenario | None) -> System:
    if earlier and _identical(without(earlier.written["cluster"], "gpus"), without(table, "gpus")):
        return earlier.system
    overrides = without(table, *Cluster.model_fields)
    return profiles.load_profile(System, "system", table["system"], key="cluster.system", fit=fit, overrides=overrides)


def _stack(table: Tree, fit: Tree, earlier: Scenario | None) -> Stack:
    if earlier and _identical(earlier.written["stack"], table):
        return earlier.stack
    overrides = without(table, "name")
    return profiles.load_profile(Stack, "stack", table["name"], key="stack.name", fit=fit, overrides=overrides)
