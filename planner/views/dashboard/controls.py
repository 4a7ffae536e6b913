"""What the sidebar's controls show in a state, and what a choice in a menu does to the state."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.spec.loading import catalog, phases
from planner.spec.loading.scenario import phases_of
from planner.spec.scenario import Scenario
from planner.views.dashboard import menus
from planner.views.dashboard.menus import MENUS, Subject, value_of
from planner.views.dashboard.state import REFERENCE_KEYS, LocalScenarios, State, is_shipped, plain_name, setting_text
from planner.views.format.text import count, plural
from planner.workload.legality import legal_job

SCENARIO = "scenario"  # the menu of scenarios
FOCUS = "focus"  # the menu of a programme's phases
OTHERS = "others"  # the text box for any key that has no menu in the view
OWN = "(own)"  # a menu's value for an upload, or for a file from the command line
BASE = "(base)"  # the value of `FOCUS` for the keys that all phases start from
CONFLICT = "△"  # marks a value that is legal only after a second change

Option = dict[str, str]
"""An entry of a Dash menu: its "value" and its "label"."""


class ControlContents(NamedTuple):
    """What one control shows, and the key that it sets, which may be a phase's. The text box has no options."""

    key: str
    value: str
    options: Sequence[Option] = ()


def component_id(control: str) -> str:
    return "control-" + control.replace(".", "-")


def contents(state: State, offered: LocalScenarios, fallbacks: Sequence[State] = ()) -> dict[str, ControlContents]:
    """The controls of the state's view. If its scenario cannot be read, the menus are those of a fallback."""
    by_control = {SCENARIO: _scenario_menu(state, offered)}
    keys_with_menus: set[str] = set()
    for shown in (state, *fallbacks):
        with suppress(ScenarioError):  # the main area shows the message
            by_control |= _menus(shown, offered)
            if shown is state:
                keys_with_menus = {control.key for control in by_control.values()}
            break
    other_changes = [f"{key}={text}" for key, text in state.changes.items() if key not in keys_with_menus]
    return by_control | {OTHERS: ControlContents(OTHERS, shlex.join(other_changes))}


def _scenario_menu(state: State, offered: LocalScenarios) -> ControlContents:
    labels = {name: name for name in (*offered, *catalog.names("scenario"))}
    if "scenario" in state.uploads:
        labels[OWN] = state.uploads["scenario"].name
        selected = OWN
    elif state.scenario in offered:
        selected = state.scenario
    else:
        selected = plain_name("scenario", state.scenario) or state.scenario
    return ControlContents(SCENARIO, selected, _as_options(labels))


def _menus(state: State, offered: LocalScenarios) -> dict[str, ControlContents]:
    """In the Plan view they set the keys of one phase, or of the base. Those of RL always reach an RL phase."""
    base = state.read_for_view(offered)
    subject: Subject = "plan" if state.view == "plan" else "serving" if state.view == "serving" else "step"
    by_phase = phases_of(base) if subject == "plan" else {}
    names = [name for name in by_phase if "." not in name]  # a dotted key cannot name any other
    focus = state.focus if state.focus in names else ""
    rl_phase = focus or next((name for name in names if by_phase[name].rl), "")

    by_control = {}
    if names:
        labels = {BASE: "all, unless a phase sets the key"} | {name: name for name in names}
        by_control[FOCUS] = ControlContents(FOCUS, focus or BASE, _as_options(labels))
    for key, menu in MENUS.items():
        if subject in menu.subjects:
            phase = focus
        elif subject == "plan" and "rl" in menu.subjects and by_phase.get(rl_phase, base).rl:
            phase = rl_phase
        else:
            continue
        scenario = by_phase.get(phase, base)
        if subject == "plan" and key == "training.tokens" and scenario.rl:
            continue
        if subject == "serving" or key.startswith("inference."):
            is_legal = menus.serving_values(scenario, key)
        else:
            is_legal = menus.training_values([scenario] if phase else _reached(base, by_phase, key), key)
        target = f"phase.{phase}.{key}" if phase else key
        options = _own_options(state, scenario, key, offered) + _value_options(scenario, key, is_legal)
        by_control[key] = ControlContents(target, _selected(state, scenario, key, target), options)
    return by_control


def _reached(base: Scenario, by_phase: Mapping[str, Scenario], key: str) -> list[Scenario]:
    """The phases that take a key from the base, or else the base itself."""
    tables = phases.named(base.written.get("phase"))
    return [phase for name, phase in by_phase.items() if key not in flattened(tables[name])] or [base]


def _as_options(labels: Mapping[str, str]) -> list[Option]:
    return [{"value": value, "label": label} for value, label in labels.items()]


def _selected(state: State, scenario: Scenario, key: str, target: str) -> str:
    value = value_of(scenario, key)
    if key in REFERENCE_KEYS:
        kind = REFERENCE_KEYS[key]
        uses_upload = kind in state.uploads and state.changes.keys().isdisjoint({key, target})
        if uses_upload or not is_shipped(kind, value):
            return OWN
    return setting_text(value)


def _label(key: str, value: Any) -> str:
    if value is None:
        return MENUS[key].unset
    if key in ("training.tokens", "rl.tasks"):
        return count(value)
    if isinstance(value, tuple):
        return value[0] if len(value) == 1 else _list_label(key, value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,.10g}"
    return setting_text(value)


def _list_label(key: str, names: tuple[str, ...]) -> str:
    if key == "training.recompute":  # the line under the page's title names them
        return plural(len(names), "module")
    return ", ".join(names) or ("default" if key == "training.lora_targets" else "none")


def _own_options(state: State, scenario: Scenario, key: str, offered: LocalScenarios) -> list[Option]:
    """The option, if any, that goes back to an uploaded model or system, or to one that the scenario describes."""
    if key not in REFERENCE_KEYS:
        return []
    kind = REFERENCE_KEYS[key]
    if kind in state.uploads:
        return _as_options({OWN: state.uploads[kind].name})
    original = scenario
    if is_shipped(kind, value_of(scenario, key)):
        try:
            original = state.changed({}, without=[key]).read_for_view(offered)
        except ScenarioError:
            return []
    if is_shipped(kind, value_of(original, key)):
        return []
    label = original.model.name if key == "model" else "own profile"
    return _as_options({OWN: label})


def _value_options(scenario: Scenario, key: str, is_legal: Mapping[Any, bool]) -> list[Option]:
    """The values in `is_legal`, and the current one."""
    current = value_of(scenario, key)
    values = list(is_legal)
    if key not in REFERENCE_KEYS:
        values = [current if value == current else value for value in dict.fromkeys([*values, current])]
    if isinstance(current, int | float):
        values.sort(key=lambda value: -1 if value is None else value)

    labels = {}
    for value in values:
        label = _label(key, value)
        if value != current and not is_legal[value]:
            label += f" {CONFLICT}"
        labels[setting_text(value)] = label
    if current is None and key.startswith("layout."):
        with suppress(ScenarioError):
            labels["auto"] = f"auto: {_label(key, value_of(legal_job(scenario).scenario, key))}"
    return _as_options(labels)


def apply_edits(state: State, edits: Mapping[str, str]) -> State:
    """The state after choices in menus, by the key that each sets."""
    for key, text in edits.items():
        if key == SCENARIO:
            if text != OWN:
                uploads = dict(state.uploads)
                uploads.pop("scenario", None)
                state = State(text, uploads, view=state.view, baseline=state.baseline)
        elif key == FOCUS:
            state = replace(state, focus="" if text == BASE else text)
        else:
            state = _with_menu_value(state, key, text)
    return state


def _with_menu_value(state: State, key: str, text: str) -> State:
    """Choosing a value drops earlier changes inside it, such as `model.layers` when a model is chosen."""
    superseded = [changed for changed in state.changes if changed == key or changed.startswith(f"{key}.")]
    state = state.changed({}, without=superseded)
    if text == OWN:
        return state
    return replace(state, changes={**state.changes, key: text})
