"""Reading `--over KEY=A,B,C` and `--versus KEY=VALUE,KEY=VALUE` from a command line."""

import os
import re
from collections.abc import Iterable, Iterator

from planner.files.errors import ScenarioError
from planner.files.tree import Tree
from planner.spec.loading.keys import SECTIONS
from planner.spec.loading.scenario import parse_settings, parse_value
from planner.studies.sweeps.grid import Axes

_QUOTED_TEXT_OR_CHARACTER = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)
_KEY_AND_EQUALS = re.compile(r"\s*([A-Za-z_-][\w .-]*)=")
_NUMBER_WITH_A_COMMA = re.compile(r"""(?<![\w."'])(?=(\d{1,3},\d{3})(?![\w."']))""")  # matches may overlap


def parse_over(words: Iterable[str]) -> Axes:
    """Parse `key=a,b,c` arguments. Each value is read as `--set` reads it."""
    over: Axes = {}
    for word in words:
        key, _, text = word.partition("=")
        key = key.strip()
        pieces, brackets_match = _split_at_commas(text.strip())
        if not brackets_match:
            raise ScenarioError(f"--over {text.strip()}: the brackets do not match.")
        values = [value.strip() for value in pieces]
        if not key or not all(values):
            raise ScenarioError(f"--over {word}: must be a key and its values, such as layout.ep=8,16,32.")
        if any(re.fullmatch(r"0\d\d", value) for value in values):
            raise ScenarioError(f"--over {word}: commas separate values, so write 1024 and not 1,024.")
        if key in over:
            raise ScenarioError(f"--over {key} is given twice. Put all its values in one list.")
        over[key] = [parse_value(value) for value in values]
    return over


def split_thousands(words: Iterable[str]) -> Iterator[str]:
    """A warning for each pair of values that is probably one number with a thousands separator.

    The sign is that the joined number is a multiple of 4096, as 32,768 is and 64,128 is not.
    """
    for word in words:
        for text in _NUMBER_WITH_A_COMMA.findall(word):
            number = int(text.replace(",", ""))
            if number % 4096 == 0:
                yield f"--over reads {text} as two values. For one, write {number}."


def parse_versus(word: str) -> Tree | None:
    """The overrides in `--versus KEY=VALUE,KEY=VALUE`, or None if the word names a scenario.

    Each value is read as `--set` reads it. A comma starts another setting only if a key and `=` follow it, so a value
    can be a list or have thousands separators. An error does not quote the word: the caller puts it in front.
    """
    if "=" not in word or os.path.isfile(word):  # noqa: PTH113 - `Path.is_file` raises if the word is too long
        return None
    overrides: Tree = {}
    for setting in _split_settings(word):
        key, _, text = setting.partition("=")
        if not key.strip() or not text.strip():
            raise ScenarioError("must be a scenario, or keys and values such as layout.pp=8,training.micro_batch=2.")
        for name, value in parse_settings([setting]).items():
            if name in overrides:
                raise ScenarioError(f"{name} is given twice. Keep one.")
            overrides[name] = value
    return overrides


def _split_settings(word: str) -> list[str]:
    (first, *pieces), _ = _split_at_commas(word)
    settings = [first]
    for piece in pieces:
        if _starts_a_setting(piece, after=settings[-1]):
            settings.append(piece)
        else:
            settings[-1] += f",{piece}"
    return settings


def _starts_a_setting(piece: str, after: str) -> bool:
    """Free text and file names can hold `,name=` themselves. After those, only one of our own keys starts a setting."""
    match = _KEY_AND_EQUALS.match(piece)
    if not match:
        return False
    if match[1].strip().partition(".")[0] in (*SECTIONS, "model", "phase"):
        return True
    key, _, text = after.partition("=")
    is_text = key.strip().startswith("about.") or os.path.exists(f"{text},{piece}".strip())  # noqa: PTH110 - as above
    return not is_text


def _split_at_commas(text: str) -> tuple[list[str], bool]:
    """The pieces between the commas that are outside brackets, braces and quotes, and whether the brackets match."""
    values = [""]
    depth = 0
    for token in _QUOTED_TEXT_OR_CHARACTER.findall(text):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1

        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return values, depth == 0
