"""The sidebar's controls: what each shows and offers, and what an edit to one does to the state."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from planner.files.errors import ScenarioError, shown
from planner.spec.loading import catalog
from planner.spec.loading.scenario import parse_settings
from planner.spec.scenario import Scenario
from planner.studies.common.legal_values import choices
from planner.views.dashboard.state import REFERENCE_KEYS, LocalScenarios, State, is_shipped, plain_name, setting_text
from planner.views.format.text import count, plural
from planner.workload.legality import legal_job

# Under each heading, the label of each scenario key that has a menu.
GROUPS = {
    "Job": {
        "model": "Model",
        "cluster.system": "System",
        "cluster.gpus": "GPUs",
        "training.seq_len": "Sequence length",
        "training.precision": "Precision",
        "training.global_batch": "Global batch",
        "training.micro_batch": "Micro-batch",
        "training.recompute": "Recompute",
        "training.tokens": "Tokens to train",
    },
    "Mesh": {
        "layout.cp": "Context (CP)",
        "layout.ep": "Expert (EP)",
        "layout.tp": "Tensor (TP)",
        "layout.pp": "Pipeline (PP)",
        "layout.dense_shard": "Dense shard",
        "layout.expert_shard": "Expert shard",
        "layout.sharding": "Sharding",
        "layout.mesh": "Meshes",
    },
    "Optimizer": {"optimizer.name": "Optimizer", "optimizer.ns_variant": "Newton-Schulz"},
}
KEYS = [key for group in GROUPS.values() for key in group]
SCENARIO = "scenario"  # the menu of scenarios
OTHERS = "others"  # the text box for any key that has no menu
OWN = "(own)"  # a menu's value for an upload, or for a file from the command line
CONFLICT = "△"  # marks a value that is legal only after a second change

Option = dict[str, str]
"""An entry of a Dash menu: its "value" and its "label"."""


class ControlContents(NamedTuple):
    """What one control shows. The text box has no options."""

    value: str
    options: Sequence[Option] = ()


def contents(state: State, offered: LocalScenarios) -> dict[str, ControlContents]:
    """What each control shows in a state. The keys' menus are left out if the scenario cannot be read."""
    other_changes = [f"{key}={text}" for key, text in state.changes.items() if key not in KEYS]
    by_control = {
        SCENARIO: _scenario_menu(state, offered),
        OTHERS: ControlContents(shlex.join(other_changes)),
    }
    try:
        scenario = state.read(offered)
        resolved = _resolved_if_legal(scenario)
        for key in KEYS:
            options = _own_options(state, scenario, key, offered) + _value_options(scenario, resolved, key)
            by_control[key] = ControlContents(_selected(state, scenario, key), options)
    except ScenarioError:
        pass  # the main area shows the message
    return by_control


def _scenario_menu(state: State, offered: LocalScenarios) -> ControlContents:
    labels = {name: name for name in (*offered, *catalog.names("scenario"))}
    if "scenario" in state.uploads:
        labels[OWN] = state.uploads["scenario"].name
        selected = OWN
    elif state.scenario in offered:
        selected = state.scenario
    else:
        selected = plain_name("scenario", state.scenario) or state.scenario
    return ControlContents(selected, _as_options(labels))


def _as_options(labels: Mapping[str, str]) -> list[Option]:
    return [{"value": value, "label": label} for value, label in labels.items()]


def _resolved_if_legal(scenario: Scenario) -> Scenario:
    """The scenario with its "auto" values filled in, or as it is if its layout is illegal."""
    try:
        return legal_job(scenario).scenario
    except ScenarioError:
        return scenario


def _value(scenario: Scenario, key: str) -> Any:
    if key == "model":
        return scenario.written["model"]
    section, name = key.split(".")
    return getattr(getattr(scenario, section), name)


def _selected(state: State, scenario: Scenario, key: str) -> str:
    value = _value(scenario, key)
    if key in REFERENCE_KEYS:
        kind = REFERENCE_KEYS[key]
        uses_upload = kind in state.uploads and key not in state.changes
        if uses_upload or not is_shipped(kind, value):
            return OWN
    return setting_text(value)


def _label(key: str, value: Any) -> str:
    if key == "training.tokens":
        return count(value) if value else "not set"
    if isinstance(value, tuple):  # modules to recompute, which the line under the page's title names
        return value[0] if len(value) == 1 else plural(len(value), "module")
    if isinstance(value, int):
        return f"{value:,}"
    return setting_text(value)


def _own_options(state: State, scenario: Scenario, key: str, offered: LocalScenarios) -> list[Option]:
    """The option, if any, that goes back to an uploaded model or system, or to one that the scenario describes."""
    if key not in REFERENCE_KEYS:
        return []
    kind = REFERENCE_KEYS[key]
    if kind in state.uploads:
        return _as_options({OWN: state.uploads[kind].name})
    original = scenario
    if _selected(state, scenario, key) != OWN:
        try:
            original = state.changed({}, without=[key]).read(offered)
        except ScenarioError:
            return []
    if is_shipped(kind, _value(original, key)):
        return []
    label = original.model.name if key == "model" else "own profile"
    return _as_options({OWN: label})


def _value_options(scenario: Scenario, resolved: Scenario, key: str) -> list[Option]:
    """The values that some layout allows, and the current one."""
    current = _value(scenario, key)
    is_legal = dict(choices(scenario, key))
    if key not in REFERENCE_KEYS:
        is_legal[current] = True
    values = list(is_legal)
    if isinstance(current, int):
        values.sort(key=lambda value: value or 0)

    labels = {}
    for value in values:
        label = _label(key, value)
        if not is_legal[value] and value != current:
            label += f" {CONFLICT}"
        labels[setting_text(value)] = label
    if current is None and _value(resolved, key):
        labels["auto"] = f"auto: {_label(key, _value(resolved, key))}"
    return _as_options(labels)


def apply_edits(state: State, edits: Mapping[str, str]) -> State:
    """The state after some controls were set to new values."""
    for control, text in edits.items():
        if control == SCENARIO:
            if text != OWN:
                state = State(text, view=state.view, baseline=state.baseline)
        elif control == OTHERS:
            earlier_keys = [key for key in state.changes if key not in KEYS]
            state = state.changed(parse_settings(_shell_words(text)), without=earlier_keys)
        else:
            state = _with_menu_value(state, control, text)
    return state


def _with_menu_value(state: State, key: str, text: str) -> State:
    """Choosing a value drops earlier changes inside it, such as `model.layers` when a model is chosen."""
    superseded = [changed for changed in state.changes if changed == key or changed.startswith(f"{key}.")]
    state = state.changed({}, without=superseded)
    if text == OWN:
        return state
    return replace(state, changes={**state.changes, key: text})


def _shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ScenarioError(f"{shown(text)}: a quotation mark is not closed.") from None
