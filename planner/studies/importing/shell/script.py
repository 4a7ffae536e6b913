"""The commands that a bash script would start, worked out from its syntax tree. Nothing is run, and no file is opened.

Where the script's values do not decide a condition, both branches are followed, and what differs gets a hole.
"""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from planner.files.errors import ScenarioError, shown
from planner.studies.importing.shell import conditions
from planner.studies.importing.shell.conditions import UNDECIDED, Truth
from planner.studies.importing.shell.slurm import slurm_variables
from planner.studies.importing.shell.variables import Value, Variables, array
from planner.studies.importing.shell.words import Expander, source_of
from planner.studies.importing.unresolved import NAMELESS, holes, names_in, readable

MAX_STATEMENTS = 20_000
MAX_NESTING = 16
MAX_PARSED_CHARACTERS = 2**21  # in all, with every `eval` and `source`
_BASH = Language(tree_sitter_bash.language())
_PRINTERS = ("echo", "printf", "cat", ":")
_SUCCEEDS = re.compile(r"(cd|pushd|mkdir|export|source|\.|echo|set|module|conda|ulimit)\s")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:([-+*/]?)=(?!=)(.*)|([-+])\4\s*)", re.DOTALL)
_PLACEHOLDER = re.compile(r"(?<=[= ])<([A-Za-z][\w /.-]{0,80}[\w/])>")


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, Value]
    """As they stood when it started, with those that are set in front of it."""
    undecided: list[str]
    """The variables that decide whether it starts at all."""


class _Leave(Exception):
    """An `exit` or a `return`."""


class Shell:
    """`files` has the text of each script that the user gave, by file name. Only those can be sourced."""

    def __init__(self, env: Mapping[str, str], files: Mapping[str, str], is_wanted: Callable[[list[str]], bool]):
        self.variables = Variables(env)
        self.expander = Expander(self.variables)
        self.files = files
        self.is_wanted = is_wanted
        self.commands: list[Command] = []
        self.documents: list[str] = []
        """The here-documents that hold JSON."""
        self.included: set[str] = set()
        self.missing: list[str] = []
        """The files that it sources, and that were not given."""
        self.cut_off: list[str] = []
        """The flags that stand where a command's name would, after a broken continuation."""
        self._functions: dict[str, Node] = {}
        self._hidden: list[dict[str, Value | None]] = []  # by `local`, for each function that has not returned
        self._undecided: list[str] = []
        self._statements = self._nesting = self._parsed = 0

    def read(self, text: str) -> None:
        self._parsed += len(text)
        if self._parsed > MAX_PARSED_CHARACTERS:
            raise ScenarioError(f"the script expands past the limit of {MAX_PARSED_CHARACTERS:,} characters.")
        for name, value in slurm_variables(text).items():
            self.variables.values.setdefault(name, value)
        text = re.sub("`#[^`\n]*`", "", text)  # a comment inside a command
        text = _PLACEHOLDER.sub(holes([NAMELESS]), text)  # "<Specify path>" would be a redirection
        root = Parser(_BASH).parse(f"{text}\n".encode(errors="replace")).root_node
        for part in root.children if not root.is_error else [root]:
            if not part.has_error or _can_be_skipped(part):
                continue
            line = min(_first_error(part).start_point.row, text.count("\n"))
            written = readable(text.split("\n")[line].strip())
            raise ScenarioError(f"line {line + 1} cannot be read as bash: {shown(written)}.")
        self._nested(root)

    def _nested(self, body: Node) -> None:
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise ScenarioError(f"scripts and functions call each other more than {MAX_NESTING} deep.")
        try:
            self._all(body.named_children)
        except _Leave:
            pass
        finally:
            self._nesting -= 1

    def _all(self, nodes: list[Node]) -> Truth:
        truth: Truth = True
        for node in nodes:
            if node.type != "comment":
                truth = self._statement(node)
        return truth

    def _statement(self, node: Node) -> Truth:
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise ScenarioError(f"the script takes more than the limit of {MAX_STATEMENTS:,} statements.")
        if node.has_error:
            for name in re.findall(r"\b([A-Za-z_]\w*+)\+?=", source_of(node)):
                self.variables.set(name, holes([name]))
            return UNDECIDED
        match node.type:
            case "command":
                return self._command(node)
            case "test_command":
                return conditions.test_command(node, self.expander)
            case "negated_command":
                return conditions.negated(self._all(node.named_children))
            case "list":
                return self._list(node)
            case "compound_statement" if source_of(node).startswith("(("):
                return self._calculate(self.expander.template(node, 2, -2))
            case "redirected_statement":
                return self._redirected(node)
            case "variable_assignment":
                self._assign(node)
                return True
            case "declaration_command" | "variable_assignments":
                if self._hidden and node.children[0].type == "local":
                    for child in node.named_children:
                        local = re.split(r"\W", source_of(child))[0]
                        self._hidden[-1].setdefault(local, self.variables.values.get(local))
                self._all([child for child in node.named_children if child.type == "variable_assignment"])
            case "unset_command":
                for name in node.named_children:
                    self.variables.set(source_of(name), "")
            case "function_definition":
                self._functions[source_of(node.named_children[0])] = node.named_children[-1]
            case "if_statement":
                self._if(node.children)
            case "case_statement":
                subject, *items = node.named_children
                self._case(self.expander.text(subject), [item for item in items if item.type == "case_item"])
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case "subshell":
                before = dict(self.variables.values)
                self._nested(node)
                self.variables.values = before
            case "compound_statement" | "pipeline" | "do_group":
                self._all(node.named_children)
        return UNDECIDED

    # Assignments

    def _assign(self, node: Node) -> None:
        target, sign, *rest = node.children
        name = source_of(target).partition("[")[0]
        old = self.variables.values.get(name, "") if sign.type == "+=" or target.type == "subscript" else ""
        if rest and rest[0].type == "array":
            self.variables.set(name, self._array(rest[0], old))
            return
        text = self.expander.text(rest[0]) if rest else ""
        if target.type == "subscript" or isinstance(old, dict):
            key = self.expander.text(target.named_children[-1]) if target.type == "subscript" else "0"
            table = old if isinstance(old, dict) else {}
            self.variables.set(name, table | {key: (table.get(key, "") if sign.type == "+=" else "") + text})
        else:
            self.variables.set(name, old + text)

    def _array(self, node: Node, old: Value) -> dict[str, str]:
        table = dict(old) if isinstance(old, dict) else array([old] if old else [])
        for child in node.named_children:
            if re.match(r"\[[^\]]+\]=", source_of(child)):
                key, _, item = self.expander.text(child)[1:].partition("]=")
                table[key] = item
            elif child.type != "comment":
                for word in self.expander.words(child):
                    table[str(len(table))] = word
        return table

    def _calculate(self, expression: str) -> Truth:
        """`(( ... ))` or `let`, which may assign."""
        assignment = _ASSIGNMENT.fullmatch(expression)
        if not assignment:
            return conditions.is_not_zero(self.expander.number(expression))
        name, sign, right, step = assignment.groups()
        value = f"{name} {step} 1" if step else f"{name} {sign} ({right})" if sign else right
        self.variables.set(name, self.expander.number(value))
        return UNDECIDED

    # Conditions and loops

    def _branch(self, truth: Truth, if_true: Callable[[], object], if_false: Callable[[], object] = bool) -> None:
        if isinstance(truth, bool):
            (if_true if truth else if_false)()
            return
        before, outer = self.variables.values, self._undecided
        outcomes = []
        self._undecided = list(dict.fromkeys(outer + truth))
        for branch in (if_true, if_false):
            self.variables.values = dict(before)
            try:
                branch()
                outcomes.append(self.variables.values)
            except _Leave:
                continue
        self._undecided = outer
        self.variables.values = outcomes[0] if outcomes else before
        if len(outcomes) == 2:
            self.variables.join(outcomes[1], truth)

    def _list(self, node: Node) -> Truth:
        first, *_, second = node.named_children
        is_and = any(child.type == "&&" for child in node.children)
        truth = self._statement(first)
        if truth == UNDECIDED and _SUCCEEDS.match(source_of(first)) and first.type != "list":
            truth = True
        results: list[Truth] = []
        self._branch(truth if is_and else conditions.negated(truth), lambda: results.append(self._statement(second)))
        if not results:
            return truth
        return (conditions.both if is_and else conditions.any_of)(truth, results[0])

    def _if(self, children: list[Node]) -> None:
        """The children of an `if`, or those of an `elif` and the clauses after it."""
        then = next(index for index, child in enumerate(children) if child.type == "then")
        clauses = [child for child in children[then:] if child.type in ("elif_clause", "else_clause")]
        body = [child for child in children[then:] if child.is_named and child not in clauses]

        def otherwise() -> None:
            if clauses and clauses[0].type == "else_clause":
                self._all(clauses[0].named_children)
            elif clauses:
                self._if(clauses[0].children + clauses[1:])

        truth = self._all([child for child in children[:then] if child.is_named])
        self._branch(truth, partial(self._all, body), otherwise)

    def _case(self, subject: str, items: list[Node]) -> None:
        if not items:
            return
        patterns = items[0].children_by_field_name("value")
        texts = [self.expander.text(pattern) for pattern in patterns]
        body = [child for child in items[0].named_children if child not in patterns]
        truth = "*" in texts or names_in([subject, *texts]) or any(fnmatchcase(subject, text) for text in texts)
        self._branch(truth, partial(self._all, body), partial(self._case, subject, items[1:]))

    def _loop(self, node: Node) -> None:
        """A loop over known words is followed. After any other, all that its body sets has a hole."""
        body = node.named_children[-1]
        if node.type == "for_statement":
            name = source_of(node.named_children[0])
            words = [word for value in node.children_by_field_name("value") for word in self.expander.words(value)]
            leaves_early = re.search(r"\b(break|continue)\b", source_of(body))
            if words and not names_in(words) and not leaves_early and not re.search("[*{]", "".join(words)):
                for word in words:
                    self.variables.set(name, word)
                    self._statement(body)
                return
            self.variables.set(name, holes([name]))
        self._branch(UNDECIDED, partial(self._statement, body))

    # Commands

    def _redirected(self, node: Node) -> Truth:
        body, *redirects = node.named_children
        # The parser hangs the words after a redirection on it, though they are the command's.
        later = [word for redirect in redirects for word in redirect.children_by_field_name("destination")[1:]]
        truth = self._command(body, later) if body.type == "command" else self._statement(body)
        for redirect in redirects:
            parts = {child.type: child for child in redirect.children}
            if "heredoc_body" not in parts:
                continue
            is_literal = source_of(parts["heredoc_start"])[:1] in "'\"\\"
            text = source_of(parts["heredoc_body"]) if is_literal else self.expander.template(parts["heredoc_body"])
            if text.lstrip().startswith("{"):
                self.documents.append(text)
            elif re.match(r"(sbatch|bash|sh)\b", source_of(body)) or text.lstrip().startswith(("#!", "#SBATCH")):
                self.read(text)
        return truth

    def _command(self, node: Node, later: list[Node] | None = None) -> Truth:
        words: list[str] = []
        prefixes = [child for child in node.named_children if child.type == "variable_assignment"]
        for child in node.named_children + (later or []):
            if child not in prefixes and child.type != "comment" and not child.type.endswith("redirect"):
                words += self.expander.words(child)
        if not prefixes:
            return self._start(words)
        before = dict(self.variables.values)
        self._all(prefixes)
        truth = self._start(words)
        self.variables.values = before
        return truth

    def _start(self, words: list[str]) -> Truth:
        match words:
            case ["true" | "false" as word]:
                return word == "true"
            case ["test", *rest]:
                return conditions.test(rest, self.expander)
            case ["exit" | "return", *_] if self._undecided or self.commands or words[0] == "return":
                raise _Leave  # an earlier `exit` is a check of the arguments, which are asked for by name instead
            case ["let", *expressions]:
                for expression in expressions:
                    self._calculate(expression)
            case ["shift", *count]:
                places = int(count[0]) if count and re.fullmatch("[0-9]{1,3}", count[0]) else 1
                given = sum(name.isdigit() for name in self.variables.values)
                self._set_arguments([self.variables.text(str(place)) for place in range(places + 1, given + 1)])
            case ["read" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
                for name in filter(str.isidentifier, names):
                    self.variables.set(name, holes([name]))
            case ["eval", *rest]:
                self.read(" ".join(rest))
            case ["source" | ".", path, *_]:
                if not self._include(path):
                    self.missing.append(readable(path))
            case [name, *arguments] if name in self._functions:
                self._with_arguments(arguments, partial(self._call, self._functions[name]))
            case [flag, *_] if flag.startswith("--") and self.commands:
                self.cut_off.append(readable(flag))
            case [name, *_] if name not in _PRINTERS:
                self._program(words)
        return UNDECIDED

    def _call(self, function: Node) -> None:
        self._hidden.append({})
        self._nested(function)
        for name, value in self._hidden.pop().items():
            if value is None:
                self.variables.values.pop(name, None)
            else:
                self.variables.values[name] = value

    def _program(self, words: list[str]) -> None:
        for index, word in enumerate(words):
            if PurePosixPath(word).name in self.files and (not index or not words[index - 1].startswith("--")):
                before = dict(self.variables.values)
                self._with_arguments(words[index + 1 :], partial(self._include, word))
                self.variables.values = before
                return
            if index and re.fullmatch("-[a-z]*c", word) and words[index - 1].endswith("sh") and words[index + 1 :]:
                self.read(words[index + 1])
                return
        if self.is_wanted(words):
            self.commands.append(Command(words, dict(self.variables.values), self._undecided))

    def _include(self, path: str) -> bool:
        name = PurePosixPath(path).name
        if name in self.files:
            self.included.add(name)
            self.read(self.files[name])
        return name in self.files

    def _set_arguments(self, arguments: list[str]) -> None:
        named = {name: value for name, value in self.variables.values.items() if not name.isdigit()}
        self.variables.values = named | {str(place): word for place, word in enumerate(arguments, 1)}

    def _with_arguments(self, arguments: list[str], call: Callable[[], object]) -> None:
        outer = {name: value for name, value in self.variables.values.items() if name.isdigit()}
        self._set_arguments(arguments)
        call()
        self._set_arguments([])
        self.variables.values |= outer


def _can_be_skipped(statement: Node) -> bool:
    """The parser stumbles on some valid bash. A short statement that has no flags then only loses what it assigns."""
    source = source_of(statement)
    is_self_contained = not statement.is_error and not statement.is_missing and statement.type != "function_definition"
    return is_self_contained and len(source) < 1000 and not re.search(r"--\w|\b(source|eval|let)\b|\.(sh|py)\b", source)


def _first_error(node: Node) -> Node:
    return next((_first_error(child) for child in node.children if child.has_error), node)
