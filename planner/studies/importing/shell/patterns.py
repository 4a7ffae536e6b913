"""Whether a text matches the pattern of `case`, `==` or `=~`. What is quoted in a pattern stands for itself."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import StringConstraints, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from planner.studies.importing.shell.words import Expander, parse
from planner.studies.importing.unresolved import NAMELESS, holes, names_in

MAX_CHARACTERS = 1024
_PART = re.compile(r"""'([^']*)'|\\(.)|"((?:[^"\\]|\\.)*)"|([^'"\\]+)|.""", re.DOTALL)


def glob_matches(text: str, source: str, expander: Expander) -> bool | list[str]:
    """`source` is the pattern as the script has it. Where that cannot be decided, the names that would decide it."""
    pattern = _expanded(source, expander, lambda literal: re.sub(r"[*?\[(]", r"[\g<0>]", literal))
    if pattern == "*":
        return True
    if names := names_in([text, pattern]):
        return names
    if re.search(r"[@?*+!]\(|\[:|\\", pattern) or len(pattern) > MAX_CHARACTERS:  # bash's extensions
        return [NAMELESS]
    return fnmatchcase(text, pattern.replace("[^", "[!"))


def regex_matches(text: str, source: str, expander: Expander) -> bool | list[str]:
    """pydantic's engine knows POSIX's classes, and takes linear time whatever the pattern. Python's does neither."""
    pattern = _expanded(source, expander, lambda literal: re.sub(r"[][\\.^$*+?(){}|]", r"\\\g<0>", literal))
    expander.variables.values["BASH_REMATCH"] = holes([NAMELESS])
    if names := names_in([text, pattern]):
        return names
    if re.search(r"\\\w|\(\?|\[[^]]*\\", pattern) or len(pattern) > MAX_CHARACTERS:  # where the dialects differ
        return [NAMELESS]
    try:
        TypeAdapter(Annotated[str, StringConstraints(pattern=pattern)]).validate_python(text)
    except SchemaError:
        return [NAMELESS]
    except ValidationError:
        return False
    return True


def _expanded(source: str, expander: Expander, escaped: Callable[[str], str]) -> str:
    pattern = ""
    for part in _PART.finditer(source):
        single, after_backslash, double, bare = part.groups()
        if bare is not None:
            pattern += _with_values(bare, expander)
        elif double is not None:
            pattern += _escaped_unless_open(_with_values(double, expander), escaped)
        else:
            literal = after_backslash or single
            pattern += holes([NAMELESS]) if literal is None else escaped(literal)
    return pattern


def _escaped_unless_open(text: str, escaped: Callable[[str], str]) -> str:
    return text if names_in(text) else escaped(text)


def _with_values(text: str, expander: Expander) -> str:
    """The parser leaves most patterns as plain text, so their parts are parsed again."""
    if not re.search(r"\$[\w{(]|[`\\]", text):
        return text
    root = parse(f'X="{text}"')
    return holes([NAMELESS]) if root.has_error else expander.text(root.children[0].children[-1])
