"""The words that a piece of a script expands to: quotes, variables, defaults and arithmetic."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from planner.studies.importing.shell import arithmetic
from planner.studies.importing.shell.variables import MAX_VALUE_CHARACTERS, Variables, is_by_index, items_of
from planner.studies.importing.unresolved import NAMELESS, holes, names_in

EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution")
MAX_TRIMMED_CHARACTERS = 1024
_BASH = Language(tree_sitter_bash.language())
_DELIMITERS = {"(", ")", "&&", "||"}
_BRACED = re.compile(r"\$\{(#(?=[\w@*]))?(\w+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|,,|\^\^|:|(?=\}$))")


class Piece(NamedTuple):
    """A part of a word. Only the result of an unquoted expansion is split at spaces."""

    text: str
    splits: bool = False
    starts_word: bool = False


def parse(text: str) -> Node:
    return Parser(_BASH).parse(f"{text}\n".encode(errors="replace")).root_node


def source_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def whole_words(leaves: list[Node]) -> list[list[Node]]:
    """The parser cuts some words, such as *"70b"* and A[2], in pieces, which stand with no space between them."""
    words: list[list[Node]] = []
    for leaf in leaves:
        last = words[-1][-1] if words else None
        if last and last.end_byte == leaf.start_byte and not {last.type, leaf.type} & _DELIMITERS:
            words[-1].append(leaf)
        else:
            words.append([leaf])
    return words


def _unescaped(text: str, quoted: bool) -> str:
    escapable = r'[$`"\\]' if quoted else "."
    return re.sub(rf"\\\n|\\({escapable})", lambda match: match[1] or "", text)


def _expansions_in(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.type in EXPANSIONS:
            yield child
        else:
            yield from _expansions_in(child)


class Expander:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables

    def words(self, node: Node) -> list[str]:
        words: list[str] = []
        is_open = False
        for piece in self._pieces(node, quoted=False):
            parts = re.split(r"\s+", piece.text) if piece.splits else [piece.text]
            for index, part in enumerate(parts):
                is_open = is_open and not index and not piece.starts_word
                if is_open:
                    words[-1] += part
                elif part or not piece.splits:
                    words.append(part)
                    is_open = True
        return words

    def text(self, node: Node) -> str:
        """The expansion as one string, as on the right of an assignment."""
        return _joined(self._pieces(node, quoted=False))

    def template(self, node: Node, start: int = 0, end: int | None = None) -> str:
        """A node's source, or a slice of it in bytes, expanded as if it stood in double quotes."""
        return _joined(self._between(node, start, end))

    def number(self, expression: str) -> str:
        return arithmetic.evaluate(expression.replace('"', ""), self.variables.text)

    def key(self, table: dict[str, str], index: str) -> str:
        """The key that a subscript stands for. In an array by index it is arithmetic, and may count from the end."""
        key = re.sub(r"\$\{?(\w+)\}?", lambda match: self.variables.text(match[1]), index).strip("\"'")
        if key in table or names_in(key) or not is_by_index(table):
            return key
        number = self.number(key)
        return str(max(map(int, table)) + 1 + int(number)) if number.startswith("-") else number

    def _between(self, node: Node, start: int, end: int | None) -> list[Piece]:
        source = (node.text or b"")[:end]
        pieces = []
        for child in _expansions_in(node):
            first = child.start_byte - node.start_byte
            if start <= first < len(source):
                first += len(child.text or b"") - len((child.text or b"").lstrip())  # the parser may take in spaces
                pieces.append(Piece(_unescaped(source[start:first].decode(errors="replace"), quoted=True)))
                pieces += self._pieces(child, quoted=True)
                start = child.end_byte - node.start_byte
        pieces.append(Piece(_unescaped(source[start:].decode(errors="replace"), quoted=True)))
        return [piece for piece in pieces if piece.text or piece.starts_word]

    def _pieces(self, node: Node, quoted: bool) -> list[Piece]:
        if node.type in ("concatenation", "command_name"):
            return [piece for child in node.children for piece in self._pieces(child, quoted)]
        if node.type == "string":
            pieces = self._between(node, 1, -1)
            return pieces or ([] if "@" in source_of(node) else [Piece("")])
        if node.type == "raw_string":
            return [Piece(source_of(node)[1:-1])]
        if node.type in EXPANSIONS:
            return [Piece(item, not quoted, index > 0) for index, item in enumerate(self._expansion(node))]
        if node.named_children or node.type == "ansi_c_string":
            return [Piece(holes([NAMELESS]))]
        return [Piece(_unescaped(source_of(node), quoted=False))]

    def _expansion(self, node: Node) -> list[str]:
        source = source_of(node).strip()
        if node.type == "simple_expansion":
            return self._variable(source[1:], None)
        if node.type == "expansion":
            return self._braced(node, source)
        if node.type == "arithmetic_expansion" or source.startswith("$(("):
            return [self.number(self.template(node).strip()[1:].replace("[", "(").replace("]", ")"))]
        inner = node.named_children
        if len(inner) == 1 and inner[0].type == "command" and source_of(inner[0]).startswith("expr "):
            return [self.number(" ".join(map(self.text, inner[0].named_children[1:])))]
        return [holes([NAMELESS])]

    def _variable(self, name: str, index: str | None) -> list[str]:
        if name in ("@", "*", "#"):
            arguments = self.variables.arguments
            return [str(len(arguments))] if name == "#" else arguments
        value = self.variables.get(name)
        if index is None or value is None:
            return [self.variables.text(name)]
        if index in ("@", "*"):
            return items_of(value) if index == "@" else [" ".join(items_of(value))]
        table = value if isinstance(value, dict) else {"0": value}
        key = self.key(table, index)
        if names_in(list(table.values())) and key != "0":  # a hole may stand for any number of items
            return [holes(names_in(list(table.values())))]
        return [table.get(key, "" if key.isdigit() else holes(names_in(key) or [NAMELESS]))]

    def _braced(self, node: Node, source: str) -> list[str]:
        match = _BRACED.match(source)
        if not match:
            return [holes([NAMELESS])]
        is_length, name, index, sign = match.groups()
        items = self._variable(name, index)
        text = " ".join(items)
        if is_length:
            return [holes(names_in(text)) or str(len(items) if index in ("@", "*") else len(text))]
        if not sign:
            return items
        start = len((node.text or b"").rstrip()) - len(source.encode()) + len(match[0].encode())
        operand = self.template(node, start, -1)
        if sign[-1] in "-=+?":
            return self._with_default(name, sign, items, re.sub(r"""^(["'])(.*)\1$""", r"\2", operand, flags=re.S))
        if names_in([text, operand]):
            return [holes(names_in([text, operand]))]
        return [_edited(text, sign, operand)]

    def _with_default(self, name: str, sign: str, items: list[str], operand: str) -> list[str]:
        is_unset = name not in self.variables.values and name not in "@*#"
        is_missing = is_unset or self.variables.values.get(name) == {} or (sign[0] == ":" and not any(items))
        if sign[-1] == "?":
            return items
        if is_unset:
            self.variables.taken_as_unset.setdefault(name, "" if sign[-1] == "+" else operand)
        if sign[-1] == "+":
            return [] if is_missing else [operand.replace('"', "")]
        if not is_missing:
            return items
        if sign[-1] == "=":
            self.variables.set(name, operand)
        return [operand.replace(holes([NAMELESS]), holes([name]))]


def _joined(pieces: list[Piece]) -> str:
    text = "".join(" " * piece.starts_word + piece.text for piece in pieces)
    return text if len(text) <= MAX_VALUE_CHARACTERS else holes([NAMELESS])


def _edited(text: str, sign: str, operand: str) -> str:
    """`${NAME,,}`, `${NAME%pattern}` and their like. A form that is not evaluated gives a hole."""
    if sign in (",,", "^^"):
        return text.lower() if sign == ",," else text.upper()
    is_plain = not re.search(r"""["'\\]""", operand) and len(text) + len(operand) <= MAX_TRIMMED_CHARACTERS
    if is_plain and sign[0] == "/" and not re.search(r"[*?\[]|^[#%/]|^$", operand):
        old, _, new = operand.partition("/")
        return text.replace(old, new, 1 if sign == "/" else -1)
    if is_plain and sign[0] in "#%":
        cuts = range(len(text) + 1)
        splits = [(text[:cut], text[cut:]) if sign[0] == "#" else (text[cut:], text[:cut]) for cut in cuts]
        kept = [rest for removed, rest in splits if fnmatchcase(removed, operand)] or [text]
        return min(kept, key=len) if len(sign) == 2 else max(kept, key=len)
    return holes([NAMELESS])
