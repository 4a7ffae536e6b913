"""The truth of `[ ... ]` and `[[ ... ]]`, where the script's own values decide it."""

import operator
from collections.abc import Iterator
from fnmatch import fnmatchcase

from tree_sitter import Node

from planner.studies.importing.shell.words import Expander, source_of
from planner.studies.importing.unresolved import NAMELESS, holes, names_in, without_holes

Truth = bool | list[str]
"""True, false, or the names of the variables that would decide it."""
UNDECIDED: Truth = [NAMELESS]

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_GROUPS = ("test_command", "binary_expression", "unary_expression", "parenthesized_expression")


def negated(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else truth


def both(first: Truth, second: Truth) -> Truth:
    if first is False or second is False:
        return False
    names = [name for truth in (first, second) if isinstance(truth, list) for name in truth]
    return names or True


def any_of(first: Truth, second: Truth) -> Truth:
    return negated(both(negated(first), negated(second)))


def test_command(node: Node, expander: Expander) -> Truth:
    bracket, *words = _leaves(node, expander)
    if bracket == "((":
        return is_not_zero(expander.number(expander.template(node)))
    return test(words[:-1], expander, has_patterns=bracket == "[[")


def is_not_zero(number: str) -> Truth:
    return names_in(number) or number != "0"


def _leaves(node: Node, expander: Expander) -> Iterator[str]:
    for child in node.children:
        if child.type in _GROUPS:
            yield from _leaves(child, expander)
        elif child.type in ("extglob_pattern", "regex") and any(sign in source_of(child) for sign in "$(\"'"):
            yield holes([NAMELESS])
        else:
            yield expander.text(child)


def test(words: list[str], expander: Expander, has_patterns: bool = False) -> Truth:
    for signs, combine in ((("||", "-o"), any_of), (("&&", "-a"), both)):
        depth = 0
        for index, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in signs and index and not depth:
                sides = (words[:index], words[index + 1 :])
                return combine(*(test(side, expander, has_patterns) for side in sides))
    match words:
        case ["!", *rest]:
            return negated(test(rest, expander, has_patterns))
        case ["(", *inner, ")"]:
            return test(inner, expander, has_patterns)
        case ["-n", text] | [text]:
            return _is_filled(text, expander)
        case ["-z", text]:
            return negated(_is_filled(text, expander))
        case [left, sign, right]:
            return names_in([left, right]) or _compared(left, sign, right, expander, has_patterns)
    return UNDECIDED  # it asks about a file


def _is_filled(text: str, expander: Expander) -> Truth:
    """A script that asks whether a variable is empty allows for its being unset, as a default does."""
    names = names_in(text)
    if without_holes(text) and not names:
        return True
    if without_holes(text) or any(name == NAMELESS or name in expander.variables.values for name in names):
        return names
    for name in names:
        expander.variables.taken_as_unset.setdefault(name, "")
    return False


def _compared(left: str, sign: str, right: str, expander: Expander, has_patterns: bool) -> Truth:
    if sign in ("=", "==", "!="):
        is_same = left == right or (has_patterns and fnmatchcase(left, right))
        return is_same != (sign == "!=")
    if sign in _NUMERIC:
        numbers = [expander.number(left), expander.number(right)]
        return names_in(numbers) or bool(_NUMERIC[sign](*map(int, numbers)))
    return UNDECIDED
