"""The manual's tables of keys, from the schema. `python -m planner.views.reference docs` rewrites them.

Each stands between `<!-- keys: NAME -->` and `<!-- end -->`. The rest of a page is prose, and is left as it is.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from planner.files.tree import Tree
from planner.files.write import write_text
from planner.spec.loading import aliases
from planner.spec.loading.keys import SECTIONS
from planner.spec.schema import json_schema
from planner.spec.values import SYNONYMS

PAGES = ("scenarios.md", "input.md")
MOST_NAMES = 12  # of shipped files, in a cell
_BLOCK = re.compile(r"(<!-- keys: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _grid(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    heads = list(heads)
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(heads), *lines[1:]]) + "\n"


def _code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" if word != "" else '`""`' for word in words)


def _bound(number: float) -> str:
    """Exact, and short where it is round."""
    whole = int(number)
    if whole >= 10**6 and str(whole).rstrip("0") == "1":
        return f"1e{len(str(whole)) - 1}"
    if whole > 2**16 and whole.bit_count() == 1:
        return f"2^{whole.bit_length() - 1}"
    return f"{whole if whole == number else number:,}"


def _values(key: Tree) -> str:
    """The plain forms of a value, in a few words."""
    words: list[str] = []
    for form in key["anyOf"]:
        kind = form.get("type")
        if "$comment" in form and "description" in form:
            words[-1] += " (binary suffixes)" if "1,024" in form["description"] else " (decimal suffixes)"
        elif "enum" in form:
            words.append(_code(form["enum"]) if len(form["enum"]) <= MOST_NAMES else "a name from `planner list`")
        elif "minimum" in form:
            words.append(f"{'a number, ' * (kind == 'number')}{_bound(form['minimum'])} to {_bound(form['maximum'])}")
        elif kind == "array":
            words.append(f"a list of {_values(form['items'])}")
        elif kind == "object":
            each = form["additionalProperties"]
            words.append(f"a table, each {_values(each)}" if each and not _inner(each) else "a table")
        elif kind and "$comment" not in form:
            words.append("a path" if "minLength" in form else {"string": "text"}.get(kind, kind))
    return "; or ".join(words)


def _inner(key: Tree) -> Tree:
    """The keys of a key that is a table, or a table of tables."""
    form = key["anyOf"][0]
    each = form.get("additionalProperties")
    return form.get("properties") or (_inner(each) if each else {})


def _rows(keys: Tree, prefix: str = "") -> Iterator[list[str]]:
    """Tables of one shape are listed once, under `*`."""
    for name, key in keys.items():
        default = f"`{json.dumps(key['default']).strip(chr(34))}`" if "default" in key else ""
        yield [f"`{prefix}{name}`", _values(key), default, key["description"]]
        if inner := _inner(key):
            alike = [other for other in keys if _inner(keys[other]) == inner]
            named = "properties" in key["anyOf"][0]
            if name == alike[-1]:
                yield from _rows(inner, f"{prefix}{'*' if alike[1:] else name}." + "*." * (not named))


def _blocks() -> dict[str, str]:
    tables, heads = json_schema()["definitions"], ("key", "values", "default", "meaning")
    blocks = {section: _grid(heads, _rows(tables[section]["properties"])) for section in SECTIONS}
    axes = list(_rows(tables["search"]["properties"]))
    pins = [", ".join(row[0] for row in axes if row[3].startswith("Choices of")), "see above", "", "Pins or limits."]
    blocks["search"] = _grid(heads, [pins, *(row for row in axes if not row[3].startswith("Choices of"))])
    names, reasons = aliases.SPELLINGS, aliases.DIFFERENT
    return blocks | {
        "spellings": _grid(
            ("key", "also"),
            ([f"`{key}`", _code(n for n in names if names[n] == key)] for key in dict.fromkeys(names.values())),
        ),
        "different": _grid(
            ("name", "why it is refused"),
            ([_code(n for n in reasons if reasons[n] == why), why] for why in dict.fromkeys(reasons.values())),
        ),
        "synonyms": _grid(("value", "also"), ([f"`{ours}`", _code(also)] for ours, also in SYNONYMS.items() if also)),
    }


def current_pages(folder: Path) -> dict[Path, str]:
    """The pages as they should be. A table that has no place in them yet gets one at the end of the first."""
    blocks, pages = _blocks(), {folder / name: (folder / name).read_text(encoding="utf-8") for name in PAGES}
    placed = {name for text in pages.values() for _, name, _ in _BLOCK.findall(text)}
    for name in (name for name in blocks if name not in placed):
        pages[folder / PAGES[0]] += f"\n## {name}\n\n<!-- keys: {name} -->\n<!-- end -->\n"
    return {path: _BLOCK.sub(lambda m: f"{m[1]}\n{blocks[m[2]]}\n{m[3]}", text) for path, text in pages.items()}


if __name__ == "__main__":
    for page, text in current_pages(Path(sys.argv[1] if sys.argv[1:] else "docs")).items():
        write_text(page, text)
