"""The class of a kernel, from its name."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from planner.spec.loading.profiles import shipped_table

PATTERNS_FILE = "scenarios/diagnosis/kernels.toml"
UNCLASSED = "unclassed"


class _Rule(NamedTuple):
    name: str
    pattern: re.Pattern[str]
    unless: list[str]


@cache
def _rules() -> list[_Rule]:
    tables = shipped_table(PATTERNS_FILE)["class"]
    return [_Rule(table["name"], re.compile("|".join(table["patterns"])), table.get("unless", [])) for table in tables]


@lru_cache(maxsize=4096)
def kernel_class(name: str) -> str:
    """A field of `Parts`."""
    name = name.lower()
    for rule in _rules():
        if rule.pattern.search(name) and not any(re.search(pattern, name) for pattern in rule.unless):
            return rule.name
    return UNCLASSED
