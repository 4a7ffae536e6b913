"""The statements that set and unset variables, but for those that need a command to run."""

import re

from tree_sitter import Node

from planner.studies.importing.shell import conditions
from planner.studies.importing.shell.conditions import UNDECIDED, Truth
from planner.studies.importing.shell.variables import Value, array, items_of
from planner.studies.importing.shell.words import Expander, source_of
from planner.studies.importing.unresolved import holes, names_in

_CALCULATION = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:([-+*/]?)=(?!=)(.*)|([-+])\4\s*)", re.DOTALL)


def name_in(node: Node) -> str:
    """The variable that an assignment or a declaration is of."""
    return re.split(r"\W", source_of(node))[0]


def assign(node: Node, expander: Expander) -> None:
    target, sign, *rest = node.children
    name, variables = name_in(target), expander.variables
    old = variables.values.get(name, "") if sign.type == "+=" or target.type == "subscript" else ""
    if rest and rest[0].type == "array":
        variables.set(name, _array(rest[0], old, expander))
        return
    text = expander.text(rest[0]) if rest else ""
    if target.type == "subscript" or (old and isinstance(old, dict)):
        table = _as_table(old)
        key = expander.key(table, expander.text(target.named_children[-1])) if target.type == "subscript" else "0"
        variables.set(name, table | {key: (table.get(key, "") if sign.type == "+=" else "") + text})
    else:
        variables.set(name, f"{old or ''}{text}")


def _as_table(value: Value) -> dict[str, str]:
    return dict(value) if isinstance(value, dict) else array([value] if value else [])


def _array(node: Node, old: Value, expander: Expander) -> dict[str, str]:
    table = _as_table(old)
    end = max((int(key) + 1 for key in table if re.fullmatch("[0-9]{1,9}", key)), default=0)
    for child in node.named_children:
        if re.match(r"\[[^\]]+\]=", source_of(child)):
            key, _, item = expander.text(child)[1:].partition("]=")
            table[key] = item
            end = int(key) + 1 if re.fullmatch("[0-9]{1,9}", key) else end
        elif child.type != "comment":
            for word in expander.words(child):
                table[str(end)] = word
                end += 1
    return table


def unset(word: str, expander: Expander) -> None:
    """A variable, or one item of it as in `A[2]`. As in bash, an array without items is unset."""
    name, _, index = word.removesuffix("]").partition("[")
    variables = expander.variables
    if index in ("", "@", "*"):
        variables.set(name, {})
        return
    table = _as_table(variables.values.get(name, ""))
    key = expander.key(table, index)
    if doubts := names_in([key, *items_of(table)]):  # a hole may stand for any number of items
        variables.set(name, {place: item + holes(doubts) for place, item in table.items()})
    else:
        variables.set(name, {place: item for place, item in table.items() if place != key})


def calculate(expression: str, expander: Expander) -> Truth:
    """`(( ... ))` or `let`, which may assign."""
    assignment = _CALCULATION.fullmatch(expression)
    if not assignment:
        return conditions.is_not_zero(expander.number(expression))
    name, sign, right, step = assignment.groups()
    value = f"{name} {step} 1" if step else f"{name} {sign} ({right})" if sign else right
    expander.variables.set(name, expander.number(value))
    return UNDECIDED
