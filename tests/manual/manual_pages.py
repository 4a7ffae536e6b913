"""A page of the manual as what a reader would do with it. docs/architecture.md gives the rules."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"(?:[A-Z_]+=\S+ )*(planner|make|pip|python3?) ")
PLACEHOLDER = re.compile(r"(?<![\w./-])[A-Z]{3,}(?![\w-])")


class Shown(NamedTuple):
    """`label` is a file's name, or an excerpt's selection. `lines` are the page's, from 0, with any fences."""

    kind: str
    text: str
    lines: range
    label: str = ""


def tokens(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


def shown_in(text) -> Iterator[Shown]:
    for token in tokens(text):
        lines = range(*token.map or (0, 0))
        if token.type == "fence":
            yield _fenced(token.info, token.content, lines)
        elif token.type == "code_block":
            for line in filter(None, token.content.splitlines()):
                if COMMAND.match(line):
                    yield _command(line, lines)
                else:
                    yield Shown("formula" if " = " in line else "unknown", line, lines)
        for span in token.children or ():
            if span.type == "code_inline" and COMMAND.match(span.content):
                only_a_name = re.fullmatch(r"planner \w+", span.content)
                yield Shown("synopsis", span.content, lines) if only_a_name else _command(span.content, lines)


def _command(line, lines):
    line = line[COMMAND.match(line).start(1) :]
    is_synopsis = line.startswith("planner ") and PLACEHOLDER.search(line.partition(" #")[0])
    return Shown("synopsis" if is_synopsis else "command", line, lines)


def _fenced(info, text, lines):
    language, _, label = info.partition(" ")
    if language in ("text", "python"):
        return Shown("excerpt" if language == "text" else "python", text, lines, label)
    if language == "toml":
        named = re.match(r"# (\S+\.toml)\n", text)
        return Shown("file", text, lines, named[1]) if named else Shown("toml", text, lines)
    return Shown("file" if label else "unknown", text, lines, label)


def excerpt(output, selection):
    """The parts of `output` that `selection` names, with a line of dots wherever words are left out between them."""
    lines = [line.rstrip() for line in output.rstrip().splitlines()]
    kept, at = [], 0
    for part in selection.split(", ") if selection else ():
        first, dots, last = (words.strip() for words in part.partition(".."))
        start = _line_starting(first, lines, at)
        end = (_line_starting(last, lines, start) if last else start) + 1
        while end < len(lines) and lines[end] and (lines[end].startswith(" ") or (dots and not last)):
            end += 1
        if kept:
            kept += ["..."] if any(lines[at:start]) else lines[at:start]
        kept, at = kept + lines[start:end], end
    return "".join(f"{line}\n" for line in kept or lines)


def _line_starting(words, lines, at):
    found = [number for number in range(at, len(lines)) if lines[number] and lines[number].lstrip().startswith(words)]
    assert found, f"no further line starts with {words!r} in:\n" + "\n".join(lines)
    return found[0]
