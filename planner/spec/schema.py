"""The JSON Schema of a scenario file, for editors and for the manual. It is read off the tables that load one.

It checks each key and value alone. Rules between keys, and which keys are required once `extends` is followed, are left
to the loader.
"""

from typing import Any

from planner.files.tree import Tree
from planner.spec import search
from planner.spec.loading import aliases, catalog, defaults
from planner.spec.loading.catalog import CatalogKind
from planner.spec.loading.keys import SECTIONS
from planner.spec.loading.phases import MAX_PHASES
from planner.spec.scenario import FORMAT, Cluster
from planner.spec.schema_values import (
    AUTO,
    Forms,
    choice_forms,
    field_forms,
    key_schema,
    object_schema,
    table_schema,
    text_form,
)

# The descriptions of the keys that are not fields of a table.
_MODEL = "A preset, a path to a config.json, its folder or a model file, or a table."
_BASE = "A preset or a path that the other keys override. Changing `hidden` or `heads` keeps the base's `head_dim`."
_STACK = "A shipped stack, or a path to a profile. `custom` is an in-house PyTorch stack with torchtitan's constants."
_DEFAULTS = "The defaults that an echoed scenario shows. A key that keeps its value here stays a default."
_PHASE = (
    "A list of a programme's phases, each of which overrides the rest of the file; a table of changes to phases, by "
    "name; or the name of one phase, to run it alone."
)


def json_schema() -> dict[str, Any]:
    """The schema, in draft 7, which editors support best."""
    definitions = _section_definitions()
    sections: Tree = {}
    for name in definitions:
        sections[name] = {"anyOf": [{"$ref": f"#/definitions/{name}"}, AUTO]}
    sections["model"]["anyOf"] += _name_or_path_forms("model")
    sections["model"]["description"] = _MODEL

    top_level_aliases = {"patternProperties": _alias_patterns("")}
    phase_name = {"description": "What to call the phase.", "type": "string"}
    definitions["phase"] = object_schema({"name": phase_name} | sections) | top_level_aliases
    definitions["auto"] = {"description": "Resets a key to its default.", "anyOf": choice_forms(["auto"])}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A moe-planner scenario",
        **object_schema(_file_keys() | sections),
        **top_level_aliases,
        "definitions": definitions,
    }


def _file_keys() -> Tree:
    """The keys that a file can have, and a phase cannot."""
    phase = {"$ref": "#/definitions/phase"}
    phase_forms: Forms = [
        {"type": "array", "items": phase, "minItems": 1, "maxItems": MAX_PHASES},
        {"type": "object", "additionalProperties": phase},
        {"type": "string"},
    ]
    return {
        "$schema": {"description": "Where an editor finds this schema.", "type": "string"},
        "format": {"description": "The format of the file. A later one is refused.", "enum": [FORMAT, str(FORMAT)]},
        "extends": {
            "description": "A shipped scenario or a path, to start from.",
            "anyOf": _name_or_path_forms("scenario"),
        },
        "phase": key_schema(_PHASE, phase_forms),
        "study": {"description": "The alternatives that `planner compare` sets side by side.", "type": "object"},
    }


def _section_definitions() -> Tree:
    """The schema of each top-level table, with the aliases that it accepts."""
    tables = {section: table_schema(table) for section, table in SECTIONS.items()}
    for key in tables["cluster"]["properties"].values():
        key.pop("default", None)  # the system's profile gives the default
    for axis in search.AXES:
        tables["search"]["properties"][axis]["anyOf"] = [*_axis_forms(axis), AUTO]
    for section, keys in _leading_keys().items():
        tables[section]["properties"] = keys | tables[section]["properties"]
    tables["about"]["properties"][defaults.KEY] = {"description": _DEFAULTS, "anyOf": [{"type": "object"}]}

    tables[aliases.TITAN_TABLE] = object_schema({}) | {"description": "torchtitan's names for keys of `[layout]`."}
    for section, table in tables.items():
        table["patternProperties"] = _alias_patterns(section)
    return tables


def _leading_keys() -> dict[str, Tree]:
    """The keys that come before a profile's own in each table: which profile it is, and the job's GPUs."""
    cluster = table_schema(Cluster)["properties"]
    cluster["system"]["anyOf"] = [*_name_or_path_forms("system"), AUTO]
    return {
        "model": {"base": key_schema(_BASE, _name_or_path_forms("model"))},
        "cluster": cluster,
        "stack": {"name": key_schema(_STACK, _name_or_path_forms("stack")) | {"default": "custom"}},
    }


def _axis_forms(axis: str) -> Forms:
    """An axis of `[search]`: one value of the scenario's key, a list of them, or a `min` and a `max`."""
    section, name = search.KEYS[axis].split(".")
    one_value = field_forms(SECTIONS[section], name)
    forms = [
        *one_value,
        {"type": "array", "items": {"anyOf": one_value}, "minItems": 1},
        text_form(r".*,.*|\[.*\]"),
    ]
    if axis in search.NUMERIC_AXES:
        limits = {
            "min": {"description": "The smallest value to try.", "anyOf": one_value},
            "max": {"description": "The largest value to try.", "anyOf": one_value},
        }
        forms.append(object_schema(limits))
    return forms


def _name_or_path_forms(kind: CatalogKind) -> Forms:
    return [{"enum": catalog.names(kind)}, {"type": "string", "minLength": 1}]


def _alias_patterns(table: str) -> Tree:
    """The frameworks' names that `table` accepts. As patterns, an editor accepts them but does not suggest them."""
    patterns = {}
    for alias in aliases.SPELLINGS:
        key = aliases.our_key(table, alias)
        if key is None:
            continue
        section, name = key.split(".")
        forms: Forms = [{"$ref": f"#/definitions/{section}/properties/{name}"}]
        if alias in aliases.VALUES:
            forms.append({"enum": list(aliases.VALUES[alias])})
            if table == "search":
                forms.append({"type": "array"})
        patterns[f"^{alias.replace('_', '[-_]')}$"] = {"anyOf": forms}
    return patterns
