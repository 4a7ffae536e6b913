"""The grid of a sweep: checking the swept keys, and reading each combination of their values as a scenario."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import product
from typing import Any

from planner.files.errors import ScenarioError, UnknownKey, refuse
from planner.files.read import plain
from planner.files.tree import Tree, flattened, nested
from planner.spec.loading import phases
from planner.spec.loading.aliases import duplicate_key_error, resolve_override_alias, resolve_override_aliases
from planner.spec.loading.keys import is_key
from planner.spec.loading.scenario import Source, phases_of, read_keys, read_scenario
from planner.spec.loading.serving import bears_on_serving, read_served
from planner.spec.scenario import Scenario
from planner.studies.common.metrics import is_searched
from planner.studies.sweeps.questions import SUBJECTS, Of

Over = Mapping[str, Sequence[Any]]
"""The keys to sweep and their values, as the caller gives them."""

Axes = dict[str, list[Any]]
"""The same, as lists of plain values."""

ScenarioOrError = Scenario | str
"""A point's scenario, or the message that says why it cannot be read."""


def size(over: Over) -> int:
    """The number of points, counted without building them. Raises unless each key has a list of values."""
    if not isinstance(over, Mapping):
        raise refuse("over", over, "must map keys to lists of values")
    for key, values in over.items():
        is_list = isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping)
        if not is_list or len(values) == 0:
            raise refuse(key, values, "must be a list of one or more values")
    return math.prod(map(len, over.values()))


def points(axes: Axes) -> list[Tree]:
    """Every combination of the values, with the last key changing fastest."""
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def checked_axes(over: Over, overrides: Tree, search: bool, sized: bool = False) -> Axes:
    """The axes with aliases resolved and with values that JSON can store.

    Raises if a value is repeated, or would have no effect. `search` and `sized` say whether each point's layout, and
    its fewest GPUs, will be searched for.
    """
    given = {}
    for key, values in over.items():
        given[str(key)] = [_as_json_value(value) for value in values]
    axes = _resolve_aliases(given)

    set_by = dict.fromkeys(leaf_keys(overrides), "--set")
    for key, values in axes.items():
        distinct = {json.dumps(value) for value in values}
        if len(distinct) < len(values):
            raise refuse(key, values, "a value appears twice")
        leaves = [leaf for value in values for leaf in leaf_keys({key: value})]
        for leaf in leaves:
            if leaf in set_by:
                raise ScenarioError(f"{leaf} is given by both --over {key} and {set_by[leaf]}. Remove one.")
        set_by |= dict.fromkeys(leaves, f"--over {key}")
    check_keys_have_effect(set_by, search, sized)
    return axes


def _as_json_value(value: object) -> Any:
    """NumPy's numbers become Python's. Dates, NaN and the like become text, which no numeric key accepts."""

    def encode_unknown(unknown: Any) -> Any:
        if hasattr(unknown, "item"):
            return unknown.item()
        return str(unknown)

    text = json.dumps(plain(value), default=encode_unknown)
    return json.loads(text, parse_constant=str)


def _resolve_aliases(given: Axes) -> Axes:
    """The axes with other frameworks' names for keys replaced by the planner's own."""
    axes: Axes = {}
    given_as: dict[str, str] = {}
    for given_key, given_values in given.items():
        key, values = _resolve_alias(given_key, given_values)
        if key in axes:
            raise duplicate_key_error(f"--over {given_as[key]}", f"--over {given_key}")
        axes[key] = values
        given_as[key] = given_key
    return axes


def _resolve_alias(key: str, values: list[Any]) -> tuple[str, list[Any]]:
    """One axis under the planner's name. It stays as given if a value is a table, or stands for several settings."""
    settings: list[tuple[str, Any]] = []
    for value in values:
        settings.extend(resolve_override_alias(key, value).items())
    has_tables = any(isinstance(value, dict) for value in values)
    if has_tables or len(settings) != len(values):
        return key, values
    own_key = settings[0][0]
    return own_key, [value for _, value in settings]


def leaf_keys(settings: Tree) -> list[str]:
    """The full dotted keys that these settings give a value, with tables expanded and aliases resolved."""
    leaves: list[str] = []
    for key, value in resolve_override_aliases(settings).items():
        leaves.extend(flattened(nested(key, value)))
    return leaves


def check_keys_have_effect(keys: Iterable[str], search: bool, sized: bool) -> None:
    """Refuse a key that the layout search would override, and a `search.*` key when nothing is searched."""
    for key in keys:
        if search and is_searched(key):
            pin = "search." + key.rpartition(".")[2]
            hint = "Remove it, or do without the search."
            if is_key(pin):
                hint = f"To fix it, use {pin}."
            raise ScenarioError(f"{key}: the layout search chooses it, so it would have no effect. {hint}")
        if key.startswith("search.") and not (search or sized):
            raise ScenarioError(f"{key}: has no effect unless the layout is searched. Add --search.")


def varied_keys(axes: Axes) -> list[str]:
    return list(
        dict.fromkeys(leaf for key, values in axes.items() for value in values for leaf in leaf_keys({key: value}))
    )


def written_keys(source: Source, axes: Axes, overrides: Tree) -> Tree:
    """The keys of the first point, not yet validated. A misspelt key is raised, and other errors wait."""
    _check_keys_exist(source, axes, overrides)
    for key in varied_keys(axes):
        if key != without_phase(key):
            phases.pick(read_keys(source).get("phase"), key.split(".")[1])  # raises if there is no such phase
    try:
        return read_keys(source, overrides | {key: values[0] for key, values in axes.items()})
    except ScenarioError:
        return {}


def check_options(of: Of, overrides: Tree, search: bool, sized: bool = False) -> None:
    """Refuse the options and the overrides that the question has no use for."""
    if of != "run" and sized:
        raise ScenarioError(f"--size finds the fewest GPUs for {SUBJECTS['run']}, and not for {SUBJECTS[of]}.")
    if of == "plan" and search:
        raise ScenarioError(
            "--search: a plan keeps its layouts. `planner compare --of decision` searches each phase's."
        )
    for key in leaf_keys(overrides) if of == "inference" else ():
        if not bears_on_serving(key):
            raise ScenarioError(f"{key}: has no effect on serving. An instance is set in [inference].")


def read_points(source: Source, axes: Axes, overrides: Tree, of: Of = "run") -> Iterator[ScenarioOrError]:
    """Each point's scenario, or its error message.

    An error that no one point causes is raised: an unknown key, or a source that cannot be read at any point.
    """
    _check_keys_exist(source, axes, overrides)
    base = _try_to_read(source, overrides, of)
    if isinstance(base, UnknownKey):
        raise base

    all_points = points(axes)
    errors = []
    for point in all_points:
        settings = overrides | point
        if "model" in point:
            # The model goes first, or it would undo an override such as `model.layers`.
            settings = {"model": point["model"]} | settings
        scenario = _try_to_read(source, settings, of)
        if isinstance(scenario, ScenarioError):
            errors.append(str(scenario))
            yield str(scenario)
        else:
            yield scenario
    if isinstance(base, ScenarioError) and len(errors) == len(all_points):
        raise ScenarioError(errors[0])


def _check_keys_exist(source: Source, axes: Axes, overrides: Tree) -> None:
    for key, values in axes.items():
        for value in values:
            unknown = [leaf for leaf in leaf_keys({key: value}) if not is_key(without_phase(leaf))]
            if unknown:
                read_scenario(source, overrides | {key: value})  # raises a better message, with the nearest key
                raise UnknownKey(f"{unknown[0]}: unknown key.")


def without_phase(key: str) -> str:
    """`phase.NAME.rl.tasks` sets `rl.tasks`."""
    parts = key.split(".", 2)
    return parts[2] if parts[0] == "phase" and len(parts) == 3 else key


def _try_to_read(source: Source, overrides: Tree, of: Of) -> Scenario | ScenarioError:
    try:
        scenario = read_served(source, overrides)[0] if of == "inference" else read_scenario(source, overrides)
    except ScenarioError as error:
        return error
    # If the layout proves illegal, the point is the cause, so the message should not name a file.
    return replace(scenario, origins={})


def with_parsed_numbers(axes: Axes, scenarios: Sequence[ScenarioOrError]) -> Axes:
    """The axes with text such as "32k" and "1T" replaced by the numbers read from it, to be plotted and sorted."""
    parsed: dict[tuple[str, str], Any] = {}
    for point, scenario in zip(points(axes), scenarios, strict=True):
        if isinstance(scenario, str):
            continue
        for key, value in point.items():
            if _starts_with_digit(value) and (key, value) not in parsed:
                parsed[key, value] = _number_read(scenario, key, value)

    numeric_axes: Axes = {key: [] for key in axes}
    for key, values in axes.items():
        for value in values:
            if _starts_with_digit(value):
                value = parsed.get((key, value), value)
            numeric_axes[key].append(value)
    return numeric_axes


def _starts_with_digit(value: object) -> bool:
    return isinstance(value, str) and value[:1].isdigit()


def _number_read(scenario: Scenario, key: str, text: str) -> int | float | str:
    """The scenario's value of `key` if that is a number, or else `text`, which it was read from."""
    if key != without_phase(key):
        scenario = phases_of(scenario).get(key.split(".")[1], scenario)
    value = flattened(scenario.to_dict()).get(without_phase(key))
    if isinstance(value, int | float):
        return value
    return text
