"""The commands that a bash script would start, worked out from its syntax tree. Nothing is run, and no file is opened.

Where the script's values do not decide a condition, both branches are followed, and what differs gets a hole.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from tree_sitter import Node

from planner.files.errors import ScenarioError, shown
from planner.studies.importing.shell import assignments, conditions, options, slurm
from planner.studies.importing.shell.conditions import UNDECIDED, Operand, Truth
from planner.studies.importing.shell.patterns import glob_matches
from planner.studies.importing.shell.variables import Value, Variables
from planner.studies.importing.shell.words import Expander, parse, source_of, whole_words
from planner.studies.importing.unresolved import NAMELESS, holes, names_in, readable

MAX_STATEMENTS = 20_000
MAX_NESTING = 16
MAX_PARSED_CHARACTERS = 2**21  # in all, with every `eval` and `source`
_PRINTERS = ("echo", "printf", "cat", ":")
_SUCCEEDS = ("cd", "pushd", "popd", "mkdir", "set", "module", "conda", "ulimit", "source", ".", "echo", "printf", ":")
_READS_ARGUMENTS = re.compile(r"\$([#1]|\{[#1][}:-])")
_PLACEHOLDER = re.compile(r"(?<=[= ])<([A-Za-z][\w /.-]{0,80}[\w/])>")


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, Value]
    """As they stood when it started, with those that are set in front of it."""
    undecided: list[str]
    """The variables that decide whether it starts at all."""


class _Leave(Exception):
    """An `exit` or a `return`."""

    def __init__(self, truth: Truth) -> None:
        self.truth = truth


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
        self.late_directives: list[str] = []
        self.lacks_options = False
        """Whether it reads its options in a loop, and is given none."""
        self._submitted: dict[str, str] = {}  # by the options of `sbatch`
        self._functions: dict[str, Node] = {}
        self._hidden: list[dict[str, Value | None]] = []  # by `local`, for each function that has not returned
        self._undecided: list[str] = []
        self._statements = self._nesting = self._parsed = self._doubtful_leaves = 0

    def read(self, text: str, is_sourced: bool = False) -> Truth:
        self._parsed += len(text)
        if self._parsed > MAX_PARSED_CHARACTERS:
            raise ScenarioError(f"the script expands past the limit of {MAX_PARSED_CHARACTERS:,} characters.")
        if not is_sourced:
            self.late_directives += slurm.late_directives(text)
            self.variables.values = slurm.job_variables(text, self._submitted) | self.variables.values
        text = re.sub("`#[^`\n]*`", "", text)  # a comment inside a command
        text = _PLACEHOLDER.sub(holes([NAMELESS]), text)  # "<Specify path>" would be a redirection
        root = parse(text)
        for part in root.children if not root.is_error else [root]:
            if not part.has_error or _can_be_skipped(part):
                continue
            line = min(_first_error(part).start_point.row, text.count("\n"))
            written = readable(text.split("\n")[line].strip())
            raise ScenarioError(f"line {line + 1} cannot be read as bash: {shown(written)}.")
        return self._nested(root.named_children)

    def _nested(self, nodes: list[Node]) -> Truth:
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise ScenarioError(f"scripts and functions call each other more than {MAX_NESTING} deep.")
        doubtful_before = self._doubtful_leaves
        try:
            truth = self._all(nodes)
        except _Leave as leave:
            truth = leave.truth
        self._nesting -= 1
        return truth if self._doubtful_leaves == doubtful_before else UNDECIDED  # it may have left with another status

    def _subshell(self, nodes: list[Node]) -> Truth:
        """What it sets is lost when it ends."""
        before = dict(self.variables.values)
        truth = self._nested(nodes)
        self.variables.values = before
        return truth

    def _all(self, nodes: list[Node]) -> Truth:
        truth: Truth = True
        for node in nodes:
            if node.next_sibling and node.next_sibling.type == "&":
                before = dict(self.variables.values)
                self._statement(node)
                self.variables.values, truth = before, True
            elif node.type != "comment":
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
                return assignments.calculate(self.expander.template(node, 2, -2), self.expander)
            case "redirected_statement":
                return self._redirected(node)
            case "variable_assignment":
                assignments.assign(node, self.expander)
                return True
            case "declaration_command" | "variable_assignments":
                self._declare(node)
                return True
            case "unset_command":
                self._unset(["".join(map(self.expander.text, word)) for word in whole_words(node.named_children)])
                return True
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
                return self._subshell(node.named_children)
            case "pipeline":
                return [self._subshell([part]) for part in node.named_children][-1]
            case "compound_statement" | "do_group":
                return self._all(node.named_children)
        return UNDECIDED

    def _declare(self, node: Node) -> None:
        is_local = node.children[0].type in ("local", "declare") and not re.search(r" -\w*g", source_of(node)[:16])
        for child in node.named_children:
            name = assignments.name_in(child)
            if self._hidden and is_local and name and name not in self._hidden[-1]:
                self._hidden[-1][name] = self.variables.values.get(name)
                if child.type != "variable_assignment":
                    self.variables.values[name] = {}
            if child.type == "variable_assignment":
                self._statement(child)

    def _unset(self, words: list[str]) -> None:
        for word in words:
            if "-f" in words:
                self._functions.pop(word, None)
            elif not word.startswith("-"):
                assignments.unset(word, self.expander)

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
                self._doubtful_leaves += 1
        self._undecided = outer
        self.variables.values = outcomes[0] if outcomes else before
        if len(outcomes) == 2:
            self.variables.join(outcomes[1], truth)

    def _list(self, node: Node) -> Truth:
        first, *_, second = node.named_children
        is_and = any(child.type == "&&" for child in node.children)
        truth = self._statement(first)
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
        sources = [""]
        for child in takewhile(lambda child: child.type != ")", items[0].children):
            if child.type == "|":
                sources.append("")
            elif child in patterns:
                sources[-1] += source_of(child)
        body = [child for child in items[0].named_children if child not in patterns]
        truth = reduce(conditions.any_of, (glob_matches(subject, source, self.expander) for source in sources))
        self._branch(truth, partial(self._all, body), partial(self._case, subject, items[1:]))

    def _loop(self, node: Node) -> None:
        """A loop over known words or arguments is followed. After any other, all that its body sets has a hole."""
        body = node.named_children[-1]
        leaves_early = bool(re.search(r"\b(break|continue)\b", source_of(body)))
        arguments = self.variables.arguments
        can_follow = node.children[0].type == "while" and not names_in(arguments) and not (arguments and leaves_early)
        if can_follow and self._follows_arguments(node.named_children[0], body):
            self.lacks_options |= not arguments and not self._hidden
            return
        if node.type == "for_statement":
            name = source_of(node.named_children[0])
            words = [word for value in node.children_by_field_name("value") for word in self.expander.words(value)]
            if words and not names_in(words) and not leaves_early and not re.search("[*{]", "".join(words)):
                for word in words:
                    self.variables.set(name, word)
                    self._statement(body)
                return
            self.variables.set(name, holes([name]))
        self._branch(UNDECIDED, partial(self._statement, body))

    def _follows_arguments(self, condition: Node, body: Node) -> bool:
        """Whether this is `while getopts ...` or a loop that shifts the arguments, and was followed to its end."""
        arguments = self.variables.arguments
        match [self.expander.text(child) for child in condition.named_children if condition.type == "command"]:
            case ["getopts", letters, name] if not names_in(letters):
                self.variables.set("OPTIND", "1")
                for option in options.getopts(letters, arguments):
                    self.variables.set("OPTIND", str(option.words_read + 1))
                    if option.letter:
                        self.variables.set(name, option.letter)
                        self.variables.set("OPTARG", option.value)
                        self._statement(body)
                return True
        if not _READS_ARGUMENTS.search(source_of(condition)):
            return False
        for _ in range(len(arguments) + 1):
            truth = self._statement(condition)
            if truth is not True:
                return truth is False
            self._statement(body)
        return False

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
                self._program([*(self.expander.text(word) for word in body.named_children), "bash", "-c", text])
        return truth

    def _command(self, node: Node, later: list[Node] | None = None) -> Truth:
        words: list[str] = []
        prefixes = [child for child in node.named_children if child.type == "variable_assignment"]
        for child in node.named_children + (later or []):
            if child not in prefixes and child.type != "comment" and not child.type.endswith("redirect"):
                words += self.expander.words(child)
        hidden = {name: self.variables.values.get(name) for name in map(assignments.name_in, prefixes)}
        self._all(prefixes)
        try:
            return self._start(words)
        finally:
            self.variables.restore(hidden)

    def _start(self, words: list[str]) -> Truth:
        match words:
            case ["true" | "false" as word]:
                return word == "true"
            case ["test", *rest]:
                return conditions.test([Operand(word) for word in rest], self.expander)
            case ["exit" | "return", *status] if self._undecided or self.commands or words[0] == "return":
                # An earlier `exit` is a check of the arguments, which are asked for by name instead.
                raise _Leave(status == ["0"] if status and status[0].isdigit() else UNDECIDED)
            case ["let", *expressions]:
                for expression in expressions:
                    assignments.calculate(expression, self.expander)
            case ["shift", *count]:
                places = int(count[0]) if count and re.fullmatch("[0-9]{1,3}", count[0]) else 1
                given = sum(name.isdigit() for name in self.variables.values)
                self._set_arguments([self.variables.text(str(place)) for place in range(places + 1, given + 1)])
            case ["read" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
                for name in filter(str.isidentifier, names):
                    self.variables.set(name, holes([name]))
            case ["eval", *rest]:
                return self.read(" ".join(rest), is_sourced=True)
            case ["source" | ".", path, *_] if PurePosixPath(path).name not in self.files:
                self.missing.append(readable(path))
            case ["source" | ".", path]:
                self._include(path, is_sourced=True)
            case ["source" | ".", path, *arguments]:
                self._with_arguments(arguments, partial(self._include, path, is_sourced=True))
            case [name, *arguments] if name in self._functions:
                return self._with_arguments(arguments, partial(self._call, self._functions[name]))
            case [flag, *_] if flag.startswith("--") and self.commands:
                self.cut_off.append(readable(flag))
            case [name, *_] if name not in _PRINTERS:
                self._program(words)
        return True if words and words[0] in _SUCCEEDS else UNDECIDED

    def _call(self, function: Node) -> Truth:
        self._hidden.append({})
        truth = self._nested([function])
        self.variables.restore(self._hidden.pop())
        return truth

    def _program(self, words: list[str]) -> None:
        """Another process: it may be given variables by `env` or by Slurm, and none of its own come back."""
        before, submitted = dict(self.variables.values), self._submitted
        for index, word in enumerate(words):
            rest = words[index + 1 :]
            if word == "srun":
                self.variables.values |= slurm.step_variables(rest, before)
            elif word == "sbatch":
                self._submitted = slurm.options_of(rest)
            elif word == "env":
                for setting in takewhile(re.compile(r"[A-Za-z_]\w*=").match, rest):
                    self.variables.set(*setting.split("=", 1))
            elif PurePosixPath(word).name in self.files and not _is_a_value(words, index):
                self._with_arguments(rest, partial(self._include, word))
                break
            elif word.endswith("sh") and (inline := options.inline_script(words[index:])):
                self._with_arguments(inline[2:], partial(self.read, inline[0]))
                break
        else:
            if self.is_wanted(words):
                self.commands.append(Command(words, dict(self.variables.values), self._undecided))
        self.variables.values, self._submitted = before, submitted

    def _include(self, path: str, is_sourced: bool = False) -> Truth:
        name = PurePosixPath(path).name
        self.included.add(name)
        return self.read(self.files[name], is_sourced)

    def _set_arguments(self, arguments: list[str]) -> None:
        named = {name: value for name, value in self.variables.values.items() if not name.isdigit()}
        self.variables.values = named | {str(place): word for place, word in enumerate(arguments, 1)}

    def _with_arguments(self, arguments: list[str], call: Callable[[], Truth]) -> Truth:
        outer = {name: value for name, value in self.variables.values.items() if name.isdigit()}
        self._set_arguments(arguments)
        truth = call()
        self._set_arguments([])
        self.variables.values |= outer
        return truth


def _is_a_value(words: list[str], index: int) -> bool:
    """Whether a word follows a flag that it may belong to. Many of Slurm's flags take no value."""
    before = words[index - 1] if index else ""
    return before.startswith("--") and "=" not in before and words[0] not in ("sbatch", "srun")


def _can_be_skipped(statement: Node) -> bool:
    """The parser stumbles on some valid bash. A short statement that has no flags then only loses what it assigns."""
    source = source_of(statement)
    is_self_contained = not statement.is_error and not statement.is_missing and statement.type != "function_definition"
    return is_self_contained and len(source) < 1000 and not re.search(r"--\w|\b(source|eval|let)\b|\.(sh|py)\b", source)


def _first_error(node: Node) -> Node:
    return next((_first_error(child) for child in node.children if child.has_error), node)
