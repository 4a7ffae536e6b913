"""Bash's integer arithmetic, as in `$(( ... ))`, on text in which `$NAME` is already expanded."""

import operator
import re
from collections.abc import Callable

from planner.studies.importing.unresolved import CLOSE, NAMELESS, OPEN, holes, names_in

MAX_TOKENS = 200
LARGEST = 2**63
_HOLE = f"{OPEN}[^{OPEN}{CLOSE}]*{CLOSE}"
_TOKEN = re.compile(rf"{_HOLE}|\w+|\*\*|<<|>>|[<>=!]=|&&|\|\||\+\+|--|\S")
_NAME = re.compile(rf"{_HOLE}|\b[A-Za-z_]\w*")


def _quotient(left: int, right: int) -> int:
    """Bash rounds toward zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


# From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda left, right: left << min(right, 64), ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda left, right: left - right * _quotient(left, right)},
    {"**": lambda left, right: int(left ** min(right, 64))},
]
_BINARY = {sign: (level, apply) for level, signs in enumerate(_LEVELS) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_}


def evaluate(expression: str, variable: Callable[[str], str]) -> str:
    """The value as text. It is a hole if it turns on a variable that is one, or if this is not plain arithmetic."""
    text = _NAME.sub(lambda name: name[0] if names_in(name[0]) else f"({variable(name[0]) or 0})", expression)
    unknown = holes(names_in(text) or [NAMELESS])
    tokens = _TOKEN.findall(text)[::-1]
    if len(tokens) > MAX_TOKENS:
        return unknown
    try:
        value = _choice(tokens)
    except (ValueError, IndexError, ArithmeticError):
        return unknown
    return unknown if tokens or value is None else str(value)


def _take(tokens: list[str], sign: str) -> None:
    if tokens.pop() != sign:
        raise ValueError(f"{sign} is missing")


def _choice(tokens: list[str]) -> int | None:
    """`tokens` is reversed, and is used up from its end. None is a value that a hole decides."""
    value = _binary(tokens, 0)
    if tokens[-1:] != ["?"]:
        return value
    tokens.pop()
    if_true = _choice(tokens)
    _take(tokens, ":")
    if_false = _choice(tokens)
    return None if value is None else if_true if value else if_false


def _binary(tokens: list[str], loosest: int) -> int | None:
    value = _operand(tokens)
    while tokens and tokens[-1] in _BINARY and _BINARY[tokens[-1]][0] >= loosest:
        sign = tokens.pop()
        level, apply = _BINARY[sign]
        right = _binary(tokens, level if sign == "**" else level + 1)
        if value is None or right is None:  # one side may settle `&&` or `||`
            value = 0 if sign == "&&" and 0 in (value, right) else 1 if sign == "||" and (value or right) else None
            continue
        value = int(apply(value, right))
        if abs(value) >= LARGEST:
            raise OverflowError
    return value


def _operand(tokens: list[str]) -> int | None:
    token = tokens.pop()
    if token in _UNARY:
        value = _operand(tokens)
        return None if value is None else int(_UNARY[token](value))
    if token == "(":
        value = _choice(tokens)
        _take(tokens, ")")
        return value
    return None if names_in(token) else int(token, 8 if token.startswith("0") else 10)
