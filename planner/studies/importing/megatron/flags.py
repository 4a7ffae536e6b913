"""Megatron's flags by one name each, from a command line, a table or a log's argument dump, and what is known of each.

The name is that of the dump, with hyphens. So `--disable-bias-linear` is `add-bias-linear`, with the value false.
"""

import re
from functools import cache
from typing import Any

from planner.files.errors import refuse
from planner.files.tree import Tree
from planner.spec.loading.profiles import shipped_table
from planner.studies.frameworks.megatron.flags import DIRECT_FLAGS
from planner.studies.importing.unresolved import holes, names_in, no_value, readable, without_holes

TABLE = "scenarios/frameworks/megatron-flags.toml"
STRAY = "further flags"
"""The name under which a variable is kept that stands where flags would."""
_HOLDS_FLAGS = re.compile("ARG|OPT|FLAG|PARAMS|EXTRA", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@cache
def names_of(kind: str) -> frozenset[str]:
    """One of the table's lists."""
    names = frozenset(shipped_table(TABLE)[kind].split())
    return names.union(DIRECT_FLAGS) if kind == "mapped" else names


def unmodelled_defaults() -> Tree:
    defaults: Tree = shipped_table(TABLE)["unmodelled"]
    return defaults


def is_known(name: str) -> bool:
    return name in names_of("mapped") or name in names_of("harmless") or name in unmodelled_defaults()


def named(flag: str) -> tuple[str, bool]:
    """A flag's name, and whether the flag turns that off."""
    table = shipped_table(TABLE)
    name = flag.lstrip("-").replace("_", "-")
    if name in table["opposites"]:
        return table["opposites"][name], True
    name = table["synonyms"].get(name, name)
    positive = re.sub("^(no|disable)-", "", name)
    if not is_known(name) and is_known(positive):
        return positive, True
    return name, False


def is_mapped(flag: str) -> bool:
    return named(without_holes(flag))[0] in names_of("mapped")


def parsed(text: str) -> Any:
    """A value as Megatron prints it, or as a command line gives it. Anything but a number or a constant stays text."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"-?([0-9]{1,18}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return re.sub(r"^(torch|AttnBackend)\.", "", text).replace("bfloat16", "bf16").replace("float32", "fp32")


def from_words(words: list[str]) -> Tree:
    """The flags of a command line. As in argparse, the last of a repeated flag wins."""
    groups: list[list[str]] = [["--"]]
    for word in words:
        if word.startswith("--"):
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    flags: Tree = {}
    for flag, *values in groups:
        name, is_opposite = named(without_holes(flag))
        is_switch = is_opposite or not name or name in names_of("switches")
        strays = [value for place, value in enumerate(values) if _stands_for_flags(value, name, place + is_switch)]
        if strays or (not name and names_in(flag)):
            flags[STRAY] = flags.get(STRAY, "") + holes(names_in([flag, *strays]))
        values = [value for value in values if value not in strays]
        if not name:
            continue
        value = parsed(" ".join(values)) if values else True
        if values == ["none"]:  # a choice, and not Python's None
            value = "none"
        if names_in([flag, *values]):
            value = holes(names_in([flag, *values]))
        flags[name] = not value if is_opposite and isinstance(value, bool) else value
    return flags


def _stands_for_flags(word: str, flag: str, values_before: int) -> bool:
    """Whether a word is a variable that may hold flags, and not a value of the flag before it."""
    names = names_in(word)
    if not names or without_holes(word):
        return False
    if not is_known(flag) or (values_before and flag.endswith(("data-path", "modules", "scope", "spec"))):
        return not flag or any(map(_HOLDS_FLAGS.search, names))
    return values_before > 0


def from_table(table: Tree, env: dict[str, str], used: set[str]) -> Tree:
    """The flags of a YAML file. `true` is a bare flag, `false` leaves a dashed one out, and `${NAME}` is from `env`."""

    def fill(match: re.Match[str]) -> str:
        name, default = match[1] or match[3], match[2]
        used.add(name)
        return env.get(name, holes([name]) if default is None else default)

    tables = [table, *(value for value in table.values() if isinstance(value, dict))]
    entries = [(key, value) for keys in tables for key, value in keys.items() if not isinstance(value, dict)]
    if any(key.startswith("--") for key, _ in entries):  # other tables hold the environment
        entries = [(key, value) for key, value in entries if key.startswith("--")]
    flags: Tree = {}
    for key, value in entries:
        is_plain_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        text = " ".join(value) if is_plain_list else str(value)
        value = parsed(re.sub(r"\$\{(\w+)(?::?-([^}$]*))?\}|\$(\w+)", fill, text))
        name, is_opposite = named(key)
        if value is not None and (value is not False or not key.startswith("--")):
            flags[name] = not value if is_opposite and isinstance(value, bool) else value
    return flags


class Flags:
    """A run's flags, read with Megatron's defaults. One with a hole reads as absent, and is asked for elsewhere."""

    def __init__(self, values: Tree) -> None:
        self.values = values

    def get(self, name: str, default: Any = None) -> Any:
        assert name in names_of("mapped"), f"{name} is read, so {TABLE} must list it as mapped"
        value = self.values.get(name)
        return default if value is None or names_in(value) else value

    def is_open(self, name: str) -> bool:
        return bool(names_in(self.values.get(name)))

    def on(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise refuse(f"--{name}", value, "is a switch, and takes no value but true or false")
        return bool(value)

    def whole(self, name: str, default: int = 0) -> int:
        value = self.get(name, default)
        if value is True or value == "":
            raise no_value(f"--{name}")
        if isinstance(value, str):  # Megatron-DeepSpeed prints some as lists
            value = parsed(value.strip("[]"))
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value != int(value):
            raise refuse(f"--{name}", self.get(name), "must be a whole number")
        return int(value) or default

    def sizes(self, **defaults: int) -> Tree:
        """Whole-number flags of the model, under the keys that the exporter writes them from."""
        by_flag = {name.replace("_", "-"): default for name, default in defaults.items()}
        return {DIRECT_FLAGS[name].key.removeprefix("model."): self.whole(name, size) for name, size in by_flag.items()}

    def words(self, name: str) -> list[str]:
        return re.findall(r"[\w+]+", str(self.get(name, "")))

    def choice(self, name: str, choices: dict[Any, Any], default: Any) -> Any:
        value = self.get(name, default)
        if value not in choices and (value is True or value == ""):
            raise no_value(f"--{name}")
        if value not in choices:
            raise refuse(f"--{name}", value, "not a value that the planner knows", filter(None, choices))
        return choices[value]


def as_written(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--{name} off"
    return f"--{name} {readable(str(value))[:80]}"
