"""The truth of `[ ... ]` and `[[ ... ]]`, where the script's own values decide it."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from planner.studies.importing.shell.patterns import glob_matches, regex_matches
from planner.studies.importing.shell.words import Expander, source_of, whole_words
from planner.studies.importing.unresolved import NAMELESS, names_in, without_holes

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


class Operand(NamedTuple):
    """A word of a test. Inside `[[ ... ]]` it has its `source` too, since it may be a pattern."""

    text: str
    source: str | None = None


def test_command(node: Node, expander: Expander) -> Truth:
    bracket = node.children[0].type
    if bracket == "((":
        return is_not_zero(expander.number(expander.template(node)))
    operands = [
        Operand("".join(map(expander.text, word)), "".join(map(source_of, word)) if bracket == "[[" else None)
        for word in whole_words(list(_leaves(node))[1:-1])
    ]
    return test(operands, expander)


def is_not_zero(number: str) -> Truth:
    return names_in(number) or number != "0"


def _leaves(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.type in _GROUPS:
            yield from _leaves(child)
        else:
            yield child


def test(operands: list[Operand], expander: Expander) -> Truth:
    words = [operand.text for operand in operands]
    for signs, combine in ((("||", "-o"), any_of), (("&&", "-a"), both)):
        depth = 0
        for index, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in signs and index and not depth:
                return combine(test(operands[:index], expander), test(operands[index + 1 :], expander))
    match words:
        case ["!", *_]:
            return negated(test(operands[1:], expander))
        case ["(", *_, ")"]:
            return test(operands[1:-1], expander)
        case ["-n", text] | [text]:
            return _is_filled(text, expander)
        case ["-z", text]:
            return negated(_is_filled(text, expander))
        case [left, sign, _]:
            return _compared(left, sign, operands[2], expander)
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


def _compared(left: str, sign: str, right: Operand, expander: Expander) -> Truth:
    if sign == "!=":
        return negated(_compared(left, "=", right, expander))
    if right.source is not None and sign in ("=", "==", "=~"):
        return (regex_matches if sign == "=~" else glob_matches)(left, right.source, expander)
    if names := names_in([left, right.text]):
        return names
    if sign in ("=", "=="):
        return left == right.text
    if sign in _NUMERIC:
        numbers = [expander.number(left), expander.number(right.text)]
        return names_in(numbers) or bool(_NUMERIC[sign](*map(int, numbers)))
    return UNDECIDED
