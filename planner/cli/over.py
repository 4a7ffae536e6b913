"""Reading `--over KEY=A,B,C` from a command line."""

import re
from collections.abc import Iterable, Iterator

from planner.files.errors import ScenarioError
from planner.spec.loading.scenario import parse_value
from planner.studies.sweeps.grid import Axes

_QUOTED_TEXT_OR_CHARACTER = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


_NUMBER_WITH_A_COMMA = re.compile(r"""(?<![\w."'])(?=(\d{1,3},\d{3})(?![\w."']))""")  # matches may overlap


def parse_over(words: Iterable[str]) -> Axes:
    """Parse `key=a,b,c` arguments. Each value is read as `--set` reads it."""
    over: Axes = {}
    for word in words:
        key, _, text = word.partition("=")
        key = key.strip()
        values = [value.strip() for value in _split_at_commas(text.strip())]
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


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas that are outside brackets, braces and quotes."""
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
    if depth != 0:
        raise ScenarioError(f"--over {text}: the brackets do not match.")
    return values
