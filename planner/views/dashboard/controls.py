"""The sidebar: what each control shows and offers, and what a change to it does to the state."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner.files.errors import ScenarioError, shown
from planner.mesh.job import legal_job
from planner.spec.loading import catalog
from planner.spec.loading.scenario import parse_settings
from planner.spec.scenario import Scenario
from planner.studies.common.legal_values import choices
from planner.views.dashboard.state import NAMING, Offered, State, is_shipped, plain_name, spelt
from planner.views.format.text import count, plural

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
SCENARIO, OTHERS = "scenario", "others"
OWN = "(own)"  # the value of an upload, or of a file from the command line
CONFLICT = "△"

Option = dict[str, str]


def _value(scenario: Scenario, key: str) -> Any:
    section, _, name = key.partition(".")
    return getattr(getattr(scenario, section), name) if name else scenario.written["model"]


def _text(state: State, scenario: Scenario, key: str) -> str:
    value = _value(scenario, key)
    if key in NAMING and not is_shipped(NAMING[key], value):
        return OWN
    return OWN if NAMING.get(key) in state.uploads and key not in state.changes else spelt(value)


def _label(key: str, value: Any) -> str:
    if key == "training.tokens":
        return count(value) if value else "not set"
    if isinstance(value, tuple):  # modules to recompute, which the line under the title names
        return value[0] if len(value) == 1 else plural(len(value), "module")
    return f"{value:,}" if isinstance(value, int) else spelt(value)


def _own(state: State, scenario: Scenario, key: str, offered: Offered) -> list[Option]:
    """The option that goes back to an uploaded model or system, or to one that the scenario itself describes."""
    if NAMING[key] in state.uploads:
        return [{"value": OWN, "label": state.uploads[NAMING[key]].name}]
    with suppress(ScenarioError):
        start = scenario if _text(state, scenario, key) == OWN else state.changed({}, [key]).read(offered)
        if not is_shipped(NAMING[key], _value(start, key)):
            return [{"value": OWN, "label": start.model.name if key == "model" else "own profile"}]
    return []


def _options(scenario: Scenario, key: str, filled: Scenario) -> list[Option]:
    now = _value(scenario, key)
    offered = dict(choices(scenario, key)) | ({} if key in NAMING else {now: True})
    values = sorted(offered, key=lambda value: value or 0) if isinstance(now, int) else list(offered)
    labels = {
        spelt(value): _label(key, value) + ("" if offered[value] or value == now else f" {CONFLICT}")
        for value in values
    }
    if now is None and (default := _value(filled, key)):
        labels["auto"] = f"auto: {_label(key, default)}"
    return [{"value": value, "label": label} for value, label in labels.items()]


def properties(state: State, offered: Offered) -> dict[str, dict[str, Any]]:
    """For each control, its value and its options. Those of the keys are left out if the scenario cannot be read."""
    upload = state.uploads.get("scenario")
    names = {name: name for name in (*offered, *catalog.names("scenario"))} | ({OWN: upload.name} if upload else {})
    chosen = state.scenario if state.scenario in offered else plain_name("scenario", state.scenario) or state.scenario
    others = (f"{key}={text}" for key, text in state.changes.items() if key not in KEYS)
    made: dict[str, dict[str, Any]] = {
        SCENARIO: {
            "value": OWN if upload else chosen,
            "options": [{"value": value, "label": label} for value, label in names.items()],
        },
        OTHERS: {"value": shlex.join(others)},
    }
    with suppress(ScenarioError):
        scenario = filled = state.read(offered)
        with suppress(ScenarioError):
            filled = legal_job(scenario).scenario
        for key in KEYS:
            own = _own(state, scenario, key, offered) if key in NAMING else []
            made[key] = {"value": _text(state, scenario, key), "options": own + _options(scenario, key, filled)}
    return made


def moved(state: State, values: Mapping[str, str]) -> State:
    """The state after controls were moved to these values."""
    for control, text in values.items():
        if control == SCENARIO:
            state = state if text == OWN else State(text, view=state.view, baseline=state.baseline)
        elif control == OTHERS:
            state = state.changed(parse_settings(_words(text)), [key for key in state.changes if key not in KEYS])
        else:
            parts = [key for key in state.changes if key == control or key.startswith(f"{control}.")]
            state = state.changed({}, parts)
            state = state if text == OWN else replace(state, changes={**state.changes, control: text})
    return state


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ScenarioError(f"{shown(text)}: a quotation mark is not closed.") from None
