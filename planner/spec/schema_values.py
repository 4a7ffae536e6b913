"""The JSON Schema of single values, read off their types and validators.

A value has several forms, which become an `anyOf`. The first is the plain one, and those with a `$comment` are other
spellings of it, such as "32k" or "ZeRO-1". Pydantic's own schema has only the plain type, and would refuse those.
"""

from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from planner.files.tree import Tree
from planner.spec import scenario
from planner.spec.model import LayerPattern
from planner.spec.search import Search
from planner.spec.values import NAME, NUMERAL, OR_NONE, SYNONYMS, Range, Table

Forms = list[Tree]
"""The alternatives of an `anyOf`."""

AUTO = {"$ref": "#/definitions/auto"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def object_schema(properties: Tree) -> Tree:
    """A table that has these keys and no others."""
    return {"type": "object", "properties": properties, "additionalProperties": False}


def key_schema(description: str | None, forms: Forms) -> Tree:
    """A key that takes any of these forms, or "auto"."""
    return {"description": description or "", "anyOf": [*forms, AUTO]}


def table_schema(table: type[Table]) -> Tree:
    """A table's keys, each with its description, its forms, and its default if that is a single value."""
    keys = {}
    for name, field in table.model_fields.items():
        keys[name] = key_schema(field.description, field_forms(table, name))
        if isinstance(field.default, str | int | float) and field.default != "":
            keys[name]["default"] = field.default
    return object_schema(keys)


def field_forms(table: type[Table], name: str) -> Forms:
    """What may be written for one key of a table."""
    if table is scenario.Training and name == "routing":
        return choice_forms(scenario.ROUTINGS) + _type_forms(float, [scenario.LOAD_IMBALANCE])
    if table is scenario.Training and name == "recompute":
        return _recompute_forms()
    if table is scenario.Training and name == "lora_targets":
        return _some_of_forms(scenario.LORA_TARGETS)
    if table in (scenario.Training, Search) and name == "offload":
        return _some_of_forms(scenario.OFFLOADS)
    field = table.model_fields[name]
    forms = _type_forms(field.annotation, field.metadata)
    return [*forms, text_form(_any_spelling(["none"]))] if OR_NONE in field.metadata else forms


def _recompute_forms() -> Forms:
    """A policy, a list of modules, or such a list as text."""
    module_forms = choice_forms(scenario.RECOMPUTE_MODULES)
    module_forms.append(text_form(_any_spelling([scenario.MEGATRON_ATTENTION])))
    any_module = _any_spelling([*scenario.RECOMPUTE_MODULES, scenario.MEGATRON_ATTENTION])
    return [
        *choice_forms(scenario.RECOMPUTE_POLICIES),
        {"type": "array", "items": {"anyOf": module_forms}},
        text_form(rf"\[?(\s*({any_module})\s*,?)+\]?"),
    ]


def _some_of_forms(names: Iterable[str]) -> Forms:
    """A list of those names, or such a list as text. "none" is the empty one."""
    none = text_form(_any_spelling(["none"]))
    return [
        {"type": "array", "items": {"anyOf": [*choice_forms(names), none]}},
        text_form(rf"\[?(\s*({_any_spelling(names)})\s*,?)*\]?"),
        none,
    ]


def _type_forms(annotation: Any, validators: Iterable[Any] = ()) -> Forms:
    """What may be written for a type, given the validators that annotate it."""
    for validator in validators:
        rule = getattr(validator, "func", None)
        if isinstance(rule, Range):
            return _number_forms(rule)
        if isinstance(rule, LayerPattern):
            return [{"type": "string", "pattern": rule.pattern}]

    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is None:
        return [_plain_form(annotation)]
    if origin is Annotated:
        return _type_forms(arguments[0], arguments[1:])
    if origin in (Union, UnionType):
        forms = []
        for member in arguments:
            forms += _type_forms(member)
        return forms
    if origin is Literal:
        if NAME in validators:
            return choice_forms(arguments)
        return [{"enum": list(arguments)}]
    if origin in (tuple, list):
        return [{"type": "array", "items": {"anyOf": _type_forms(arguments[0])}}]
    if origin is dict:
        names = {"anyOf": _type_forms(arguments[0])}
        values = {"anyOf": _type_forms(arguments[1])}
        return [{"type": "object", "propertyNames": names, "additionalProperties": values}]
    raise TypeError(f"no JSON Schema for {annotation}")


def _plain_form(annotation: Any) -> Tree:
    """The form of a type that has no arguments."""
    if annotation is Any:
        return {}
    if annotation is NoneType:
        return {"type": "null", "$comment": "the default"}
    if issubclass(annotation, Table):
        return table_schema(annotation)
    return {"type": _JSON_TYPES[annotation]}


def _number_forms(rule: Range) -> Forms:
    """A number in its range, or the text of one, with any suffix that the key allows."""
    json_type = "integer" if rule.is_whole else "number"
    number = {"type": json_type, "minimum": rule.low, "maximum": rule.high}
    if not rule.suffixes:
        return [number, text_form(NUMERAL)]

    letters = "".join(rule.suffixes)
    text = text_form(f"{NUMERAL} ?[{letters}{letters.upper()}]?")
    meanings = []
    for letter, factor in rule.suffixes.items():
        usual_case = letter.upper().replace("K", "k")
        meanings.append(f"{usual_case} = {factor:,}")
    text["description"] = ", ".join(meanings)
    return [number, text]


def text_form(pattern: str) -> Tree:
    """Text that matches `pattern`, marked as another spelling of the plain form."""
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$", "$comment": "another spelling"}


def choice_forms(choices: Iterable[str]) -> Forms:
    """One of `choices`, or any spelling of one or of its synonyms."""
    choices = list(choices)
    words = []
    for choice in choices:
        words.append(choice)
        words.extend(SYNONYMS.get(choice, ()))
    return [{"enum": choices}, text_form(_any_spelling(words))]


def _any_spelling(words: Iterable[str]) -> str:
    """A pattern for any of `words`, in any case and with any separators. JSON Schema has no flag to ignore case."""
    patterns = []
    for word in words:
        characters = []
        for character in word:
            if character.isalpha():
                characters.append(f"[{character}{character.upper()}]")
            elif character not in "-_":
                characters.append(character)
        patterns.append("[-_ ]?".join(characters))
    return "|".join(patterns)
