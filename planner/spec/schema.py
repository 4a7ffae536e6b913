"""A JSON Schema of a scenario file, for editors and for the manual. It is read off the tables that load one.

It checks each key and value alone. Rules between keys, and which keys are required once `extends` is followed, are the
loader's. Of a value's forms, the first is the plain one, and those with a `$comment` are other spellings.
"""

import ast
import inspect
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from planner.files.tree import Tree
from planner.spec import scenario, search
from planner.spec.loading import aliases, catalog
from planner.spec.loading.catalog import CatalogKind
from planner.spec.loading.keys import SECTIONS
from planner.spec.loading.phases import MAX_PHASES
from planner.spec.model import Letters
from planner.spec.scenario import FORMAT, Cluster
from planner.spec.values import NAME, NUMERAL, SYNONYMS, Range, Table

Forms = list[Tree]

_PLAIN_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_AUTO = {"$ref": "#/definitions/auto"}
_BASE = "A preset or a path that the other keys override. Changing `hidden` or `heads` keeps the base's `head_dim`."
_PHASE = (
    "The phases of a programme, each laid over the rest; changes to some by name; or the name of one to take alone."
)
_STACK = "A shipped stack, or a path to a profile. `custom` is an in-house PyTorch stack with torchtitan's constants."


def json_schema() -> dict[str, Any]:
    """The schema, in draft 7, which editors know best."""
    tables = {section: _table(table) for section, table in SECTIONS.items()}
    own = {
        "model": {"base": _key(_BASE, _reference("model"))},
        "cluster": _table(Cluster)["properties"]
        | {"system": _key(_descriptions(Cluster)["system"], _reference("system"))},
        "stack": {"name": _key(_STACK, _reference("stack")) | {"default": "custom"}},
    }
    for section, keys in own.items():
        tables[section]["properties"] = keys | tables[section]["properties"]
    tables[aliases.TITAN_TABLE] = _object({}) | {"description": "torchtitan's names for keys of `[layout]`."}
    for section, table in tables.items():
        table["patternProperties"] = _other_names(section)
    top: Tree = {section: {"anyOf": [{"$ref": f"#/definitions/{section}"}, _AUTO]} for section in tables}
    top["model"]["anyOf"] += _reference("model")
    top["model"]["description"] = "A preset, a path to a config.json, its folder or a model file, or a table."
    phase = _object({"name": {"description": "What to call the phase.", "type": "string"}} | top)
    phases = {"type": "array", "items": {"$ref": "#/definitions/phase"}, "minItems": 1, "maxItems": MAX_PHASES}
    by_name = {"type": "object", "additionalProperties": {"$ref": "#/definitions/phase"}}
    file = {
        "$schema": {"description": "Where an editor finds this schema.", "type": "string"},
        "format": {"description": "The format of the file. A later one is refused.", "enum": [FORMAT, str(FORMAT)]},
        "extends": {"description": "A shipped scenario or a path, to start from.", "anyOf": _reference("scenario")},
        "phase": _key(_PHASE, [phases, by_name, {"type": "string"}]),
        "study": {"description": "The alternatives that `planner compare` sets side by side.", "type": "object"},
    }
    anywhere = {"patternProperties": _other_names("")}
    auto = {"description": "Resets a key to its default.", "anyOf": _words(["auto"])}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A moe-planner scenario",
        **_object(file | top),
        **anywhere,
        "definitions": tables | {"phase": phase | anywhere, "auto": auto},
    }


def _object(properties: Tree) -> Tree:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _key(description: str, forms: Forms) -> Tree:
    return {"description": description, "anyOf": [*forms, _AUTO]}


@cache
def _descriptions(table: type[Table]) -> dict[str, str]:
    """The string under each key. Pydantic could collect them, but it would parse the source at every start."""
    found = {}
    for owner in (owner for owner in reversed(table.__mro__) if issubclass(owner, Table)):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        for pair in pairwise(getattr(definition, "body", ())):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(words))):
                    found[key] = " ".join(words.split())
    return found


def _table(table: type[Table]) -> Tree:
    keys = {}
    for name, field in table.model_fields.items():
        forms = _axis(name) if table is search.Search and name in search.AXES else _field(table, name)
        keys[name] = _key(field.description or _descriptions(table).get(name, ""), forms)
        from_profile = table is SECTIONS["cluster"] or field.default == ""
        if isinstance(field.default, str | int | float) and not from_profile:
            keys[name]["default"] = field.default
    return _object(keys)


def _field(table: type[Table], name: str) -> Forms:
    if table is scenario.Training and name == "routing":
        return _words(scenario.ROUTINGS) + _forms(float, [scenario.SKEW])
    if table is scenario.Training and name == "recompute":
        module = [*_words(scenario.RECOMPUTE_MODULES), _text(_loose(scenario.MEGATRON_ATTENTION))]
        any_module = "|".join(map(_loose, (*scenario.RECOMPUTE_MODULES, scenario.MEGATRON_ATTENTION)))
        listed = _text(rf"\[?(\s*({any_module})\s*,?)+\]?")
        return [*_words(scenario.RECOMPUTE_POLICIES), {"type": "array", "items": {"anyOf": module}}, listed]
    field = table.model_fields[name]
    return _forms(field.annotation, field.metadata)


def _axis(axis: str) -> Forms:
    section = search.KEYS[axis].partition(".")[0]
    one = {"anyOf": _field(SECTIONS[section], axis)}
    ends = {
        end: {"description": f"The {word} value to try."} | one for end, word in (("min", "least"), ("max", "most"))
    }
    several = [{"type": "array", "items": one, "minItems": 1}, _text(r".*,.*|\[.*\]")]
    return [*one["anyOf"], *several, *[_object(ends)] * (axis in search.NUMBERS)]


def _forms(annotation: Any, rules: Iterable[Any] = ()) -> Forms:
    """What may be written for a type, under the validators that annotate it."""
    origin, parts, rules = get_origin(annotation), get_args(annotation), list(rules)
    for rule in (getattr(rule, "func", None) for rule in rules):
        if isinstance(rule, Range):
            return _numbers(rule)
        if isinstance(rule, Letters):
            return [{"type": "string", "pattern": rule.pattern}]
    if origin is Annotated:
        return _forms(parts[0], parts[1:])
    if origin in (Union, UnionType):
        return [form for part in parts for form in _forms(part)]
    if origin is Literal:
        return _words(parts) if NAME in rules else [{"enum": list(parts)}]
    if origin in (tuple, list):
        return [{"type": "array", "items": {"anyOf": _forms(parts[0])}}]
    if origin is dict:
        names, values = ({"anyOf": _forms(part)} for part in parts)
        return [{"type": "object", "propertyNames": names, "additionalProperties": values}]
    if annotation is NoneType:
        return [{"type": "null", "$comment": "the default"}]
    if isinstance(annotation, type) and issubclass(annotation, Table):
        return [_table(annotation)]
    return [{"type": _PLAIN_TYPES[annotation]} if annotation in _PLAIN_TYPES else {}]


def _numbers(rule: Range) -> Forms:
    number = {"type": "integer" if rule.is_whole else "number", "minimum": rule.low, "maximum": rule.high}
    suffixes = "".join(rule.suffixes)
    if not suffixes:
        return [number, _text(NUMERAL)]
    words = ", ".join(f"{letter if letter == 'k' else letter.upper()} = {n:,}" for letter, n in rule.suffixes.items())
    return [number, _text(f"{NUMERAL} ?[{suffixes}{suffixes.upper()}]?") | {"description": words}]


def _text(pattern: str) -> Tree:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$", "$comment": "another spelling"}


def _loose(word: str) -> str:
    """A pattern for a word in any case, and with any separators. JSON Schema has no flag for case."""
    return "[-_ ]?".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word if c not in "-_")


def _words(choices: Iterable[str]) -> Forms:
    choices = list(choices)
    spelt = (word for choice in choices for word in (choice, *SYNONYMS.get(choice, ())))
    return [{"enum": choices}, _text("|".join(map(_loose, spelt)))]


def _reference(kind: CatalogKind) -> Forms:
    return [{"enum": catalog.names(kind)}, {"type": "string", "minLength": 1}]


def _other_names(table: str) -> Tree:
    """The frameworks' names as patterns, which an editor accepts but does not offer."""
    names = {}
    for name in aliases.SPELLINGS:
        if key := aliases.our_key(table, name):
            ours = {"$ref": "#/definitions/{}/properties/{}".format(*key.split("."))}
            theirs = [{"enum": list(aliases.VALUES[name])}] if name in aliases.VALUES else []
            lists = [{"type": "array"}] if theirs and table == "search" else []
            names[f"^{name.replace('_', '[-_]')}$"] = {"anyOf": [ours, *theirs, *lists]}
    return names
