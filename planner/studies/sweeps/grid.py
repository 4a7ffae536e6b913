"""The points of a sweep: from `key=a,b,c` words to every combination, each read as a scenario."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import product
from typing import Any

from planner.files.errors import ScenarioError, UnknownKey, refuse
from planner.files.read import plain
from planner.files.tree import Tree, flattened, nested
from planner.spec.loading.aliases import respelt_override, respelt_overrides, twice
from planner.spec.loading.keys import is_key
from planner.spec.loading.scenario import Source, parse_value, read_scenario
from planner.spec.scenario import Scenario
from planner.studies.common.metrics import is_searched

Over = Mapping[str, Sequence[Any]]
Axes = dict[str, list[Any]]

_PIECE = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)  # quoted text, or one character


def parse_over(words: Iterable[str]) -> Axes:
    """`key=a,b,c` words. Each value is read as `--set` reads it; commas in brackets or quotes do not separate."""
    over: Axes = {}
    for word in words:
        key, _, text = (part.strip() for part in word.partition("="))
        values = [value.strip() for value in _split(text)]
        if not (key and all(values)):
            raise ScenarioError(f"--over {word}: must be a key and its values, such as layout.ep=8,16,32.")
        if any(re.fullmatch(r"0\d\d", value) for value in values):
            raise ScenarioError(f"--over {word}: commas separate values, so write 1024 and not 1,024.")
        if key in over:
            raise ScenarioError(f"--over {key} is given twice. Put all its values in one list.")
        over[key] = [parse_value(value) for value in values]
    return over


def split_thousands(words: Iterable[str]) -> Iterator[str]:
    """Warnings of neighbouring values that read as one length or count, as 32,768 does and 64,128 does not."""
    for word in words:
        for whole in re.findall(r"(?<![\w.\"'])(?=(\d{1,3},\d{3})(?![\w.\"']))", word):
            if (number := int(whole.replace(",", ""))) % 4096 == 0:
                yield f"--over reads {whole} as two values. For one, write {number}."


def _split(text: str) -> Iterator[str]:
    value, depth = "", 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            yield value
            value = ""
        else:
            value += piece
    if depth:
        raise ScenarioError(f"--over {text}: the brackets do not match.")
    yield value


def size(over: Over) -> int:
    """The number of points, found without making any."""
    if not isinstance(over, Mapping):
        raise refuse("over", over, "must map keys to lists of values")
    for key, values in over.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized) or not len(values):
            raise refuse(key, values, "must be a list of one or more values")
    return math.prod(map(len, over.values()))


def checked_axes(over: Over, overrides: Tree, search: bool, sized: bool = False) -> Axes:
    """The values in the form that JSON stores, once it is sure that none would be ignored."""
    axes = _respelt({str(key): [_storable(value) for value in values] for key, values in over.items()})
    taken = dict.fromkeys(leaves(overrides), "--set")
    for key, values in axes.items():
        if len({json.dumps(value) for value in values}) < len(values):
            raise refuse(key, values, "a value appears twice")
        own = [leaf for value in values for leaf in leaves({key: value})]
        for leaf in own:
            if leaf in taken:
                raise ScenarioError(f"{leaf} is given by both --over {key} and {taken[leaf]}. Remove one.")
        taken |= dict.fromkeys(own, f"--over {key}")
    check_effect(taken, search, sized)
    return axes


def _respelt(given: Axes) -> Axes:
    """The axes under our names for their keys. One whose values are tables keeps its name."""
    axes: Axes = {}
    spelt: dict[str, str] = {}
    for key, values in given.items():
        pairs = [pair for value in values for pair in respelt_override(key, value).items()]
        ours, read = pairs[0][0], [value for _, value in pairs]
        if len(pairs) != len(values) or any(isinstance(value, dict) for value in values):
            ours, read = key, values
        if ours in axes:
            raise twice(f"--over {spelt[ours]}", f"--over {key}")
        axes[ours], spelt[ours] = read, key
    return axes


def leaves(settings: Tree) -> list[str]:
    """The dotted keys that these settings give a value, under our names."""
    return [leaf for key, value in respelt_overrides(settings).items() for leaf in flattened(nested(key, value))]


def check_effect(keys: Iterable[str], search: bool, sized: bool) -> None:
    for key in keys:
        if search and is_searched(key):
            pin = f"search.{key.rpartition('.')[2]}"
            hint = f"To fix it, use {pin}." if is_key(pin) else "Remove it, or do without the search."
            raise ScenarioError(f"{key}: the layout search chooses it, so it would have no effect. {hint}")
        if not (search or sized) and key.startswith("search."):
            raise ScenarioError(f"{key}: has no effect unless the layout is searched. Add --search.")


def _storable(value: object) -> Any:
    """NumPy's numbers become Python's. Dates, NaN and the like become text, which no numeric key accepts."""
    text = json.dumps(plain(value), default=lambda other: other.item() if hasattr(other, "item") else str(other))
    return json.loads(text, parse_constant=str)


def points(axes: Axes) -> list[Tree]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def read_points(source: Source, axes: Axes, overrides: Tree) -> Iterator[Scenario | str]:
    """Each point's scenario, or why it has none. A fault that is not one point's own is raised."""
    for key, values in axes.items():
        for value in values:
            if unknown := [leaf for leaf in leaves({key: value}) if not is_key(leaf)]:
                read_scenario(source, overrides | {key: value})  # its message offers the nearest key
                raise UnknownKey(f"{unknown[0]}: unknown key.")
    base = _read(source, overrides)
    if isinstance(base, UnknownKey):
        raise base
    faults = []
    for point in (everywhere := points(axes)):
        first = {"model": point["model"]} if "model" in point else {}  # or it would undo `model.layers`
        found = _read(source, first | overrides | point)
        if isinstance(found, ScenarioError):
            faults.append(str(found))
            yield str(found)
        else:
            yield found
    if isinstance(base, ScenarioError) and len(faults) == len(everywhere):
        raise ScenarioError(faults[0])


def _read(source: Source, overrides: Tree) -> Scenario | ScenarioError:
    """A layout that is illegal at some point is the point's doing, so that message names no file."""
    try:
        return replace(read_scenario(source, overrides), origins={})
    except ScenarioError as error:
        return error


def as_read(axes: Axes, scenarios: Sequence[Scenario | str]) -> Axes:
    """The axes with "32k" and "1T" as the numbers that they were read as, which can be plotted and sorted."""
    numbers: dict[tuple[str, str], Any] = {}
    for point, scenario in zip(points(axes), scenarios, strict=True):
        for key, value in point.items():
            if isinstance(value, str) and value[:1].isdigit() and (key, value) not in numbers:
                read = None if isinstance(scenario, str) else flattened(scenario.to_dict()).get(key, value)
                numbers |= {} if read is None else {(key, value): read if isinstance(read, int | float) else value}
    return {
        key: [numbers.get((key, value), value) if isinstance(value, str) else value for value in values]
        for key, values in axes.items()
    }
