"""The manual's tables of keys, made from the JSON Schema. `python -m planner.views.reference docs` rewrites them.

Each stands between `<!-- keys: NAME -->` and `<!-- end -->`. The rest of a page is prose, and is left as it is.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from planner.files.tree import Tree, without
from planner.files.write import write_text
from planner.spec.loading import aliases
from planner.spec.loading.keys import SECTIONS
from planner.spec.schema import json_schema
from planner.spec.search import AXES
from planner.spec.values import SYNONYMS

PAGES = ("scenarios.md", "input.md")
MAX_CHOICES_IN_CELL = 12
_GENERATED_BLOCK = re.compile(r"<!-- keys: (\S+) -->\n.*?<!-- end -->", re.DOTALL)


class KeyRow(NamedTuple):
    """A row of a table of keys. The fields' names are its column headings."""

    key: str
    values: str
    default: str
    meaning: str


def _markdown_table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    rule = "|" + "---|" * len(headings)
    lines = [_markdown_row(headings), rule, *map(_markdown_row, rows)]
    return "\n".join(lines) + "\n"


def _markdown_row(cells: Iterable[str]) -> str:
    escaped = [cell.replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _code_list(words: Iterable[str]) -> str:
    """The words in backticks, with commas between them."""
    visible = [word or '""' for word in words]
    return ", ".join(f"`{word}`" for word in visible)


def _bound(number: float) -> str:
    """One end of a range, exactly. A large power of ten or of two is written as one."""
    if number != int(number):
        return f"{number:,}"
    whole = int(number)
    digits = str(whole)
    if whole >= 10**6 and digits.rstrip("0") == "1":
        return f"1e{len(digits) - 1}"
    if whole > 2**16 and whole.bit_count() == 1:
        return f"2^{whole.bit_length() - 1}"
    return f"{whole:,}"


def _describe_values(key: Tree) -> str:
    """What a key takes, in a few words. Of its other spellings, only a number's suffixes are mentioned."""
    phrases: list[str] = []
    for form in key["anyOf"]:
        is_other_spelling = "$comment" in form
        is_auto = "$ref" in form
        if not is_other_spelling and not is_auto:
            phrases.append(_describe_form(form))
        elif "description" in form:
            base = "binary" if "1,024" in form["description"] else "decimal"
            phrases[-1] += f" ({base} suffixes)"
    return "; or ".join(phrases)


def _describe_form(form: Tree) -> str:
    """One alternative of an `anyOf`, in words."""
    match form:
        case {"enum": choices} if len(choices) > MAX_CHOICES_IN_CELL:
            return "a name from `planner list`"
        case {"enum": choices}:
            return _code_list(choices)
        case {"type": "integer", "minimum": low, "maximum": high}:
            return f"{_bound(low)} to {_bound(high)}"
        case {"type": "number", "minimum": low, "maximum": high}:
            return f"a number, {_bound(low)} to {_bound(high)}"
        case {"type": "array", "items": item}:
            return f"a list of {_describe_values(item)}"
        case {"type": "object", "additionalProperties": item} if item and not _nested_keys(item):
            return f"a table, each {_describe_values(item)}"
        case {"type": "object"}:
            return "a table"
        case {"type": "string", "minLength": _}:
            return "a path"
        case {"type": "string"}:
            return "text"
        case {"type": str(json_type)}:
            return json_type
    raise ValueError(f"no words for {form}")


def _nested_keys(key: Tree) -> Tree:
    """The keys inside a key that is a table, or a dictionary of tables. Any other key has none."""
    form = key["anyOf"][0]
    if "properties" in form:
        return dict(form["properties"])
    if form.get("additionalProperties"):
        return _nested_keys(form["additionalProperties"])
    return {}


def _default(key: Tree) -> str:
    if "default" not in key:
        return ""
    text = json.dumps(key["default"]).strip('"')
    return f"`{text}`"


def _key_rows(keys: Tree, prefix: str = "") -> Iterator[KeyRow]:
    """A row for each key, nested ones too. Tables with the same keys share rows, under `*`, after the last of them."""
    for name, key in keys.items():
        yield KeyRow(f"`{prefix}{name}`", _describe_values(key), _default(key), key["description"])

        nested_keys = _nested_keys(key)
        if not nested_keys:
            continue
        alike = [other for other in keys if _nested_keys(keys[other]) == nested_keys]
        if name != alike[-1]:
            continue
        path = name if len(alike) == 1 else "*"
        is_dictionary = "properties" not in key["anyOf"][0]
        if is_dictionary:
            path += ".*"
        yield from _key_rows(nested_keys, f"{prefix}{path}.")


def _section_table(section: str, keys: Tree) -> str:
    if section == "search":  # its axes share one row
        axes = KeyRow(key=_code_list(AXES), values="see above", default="", meaning="Pins or limits.")
        rows = [axes, *_key_rows(without(keys, *AXES))]
    else:
        rows = list(_key_rows(keys))
    return _markdown_table(KeyRow._fields, rows)


def _names_by_value(mapping: Mapping[str, str]) -> dict[str, list[str]]:
    """The inverse of a mapping in which several names have one value."""
    groups: dict[str, list[str]] = {}
    for name, value in mapping.items():
        groups.setdefault(value, []).append(name)
    return groups


def _also_written_table(heading: str, others: Mapping[str, Sequence[str]]) -> str:
    rows = [(f"`{ours}`", _code_list(names)) for ours, names in others.items() if names]
    return _markdown_table((heading, "also"), rows)


def _generated_tables() -> dict[str, str]:
    """Every table's Markdown, under the name in its marker."""
    definitions = json_schema()["definitions"]
    tables = {}
    for section in SECTIONS:
        tables[section] = _section_table(section, definitions[section]["properties"])
    tables["spellings"] = _also_written_table("key", _names_by_value(aliases.SPELLINGS))
    refused = [(_code_list(names), reason) for reason, names in _names_by_value(aliases.DIFFERENT).items()]
    tables["different"] = _markdown_table(("name", "why it is refused"), refused)
    tables["synonyms"] = _also_written_table("value", SYNONYMS)
    return tables


def current_pages(folder: Path) -> dict[Path, str]:
    """The text that each page should have. A table that has no marker yet gets one at the end of the first page."""
    tables = _generated_tables()
    pages = {}
    marked = set()
    for page in PAGES:
        text = (folder / page).read_text(encoding="utf-8")
        pages[folder / page] = text
        marked.update(_GENERATED_BLOCK.findall(text))
    for name in tables:
        if name not in marked:
            pages[folder / PAGES[0]] += f"\n## {name}\n\n<!-- keys: {name} -->\n<!-- end -->\n"

    def filled(block: re.Match[str]) -> str:
        name = block[1]
        return f"<!-- keys: {name} -->\n\n{tables[name]}\n<!-- end -->"

    return {path: _GENERATED_BLOCK.sub(filled, text) for path, text in pages.items()}


def main(folder: str = "docs") -> None:
    for path, text in current_pages(Path(folder)).items():
        write_text(path, text)


if __name__ == "__main__":
    main(*sys.argv[1:2])
