"""Command-line options, as `getopts` and bash itself read them."""

import re
from collections.abc import Iterator
from typing import NamedTuple


class Option(NamedTuple):
    letter: str
    value: str
    words_read: int


def getopts(letters: str, arguments: list[str]) -> Iterator[Option]:
    """In `letters`, a colon follows each option that takes a value. An unknown option is "?"."""
    words_read = 0
    while words_read < len(arguments) and re.match("-.", arguments[words_read]):
        word = arguments[words_read]
        words_read += 1
        if word == "--":
            yield Option("", "", words_read)
            return
        for place, letter in enumerate(word[1:], 2):
            if letter == ":" or letter not in letters:
                yield Option("?", "", words_read)
            elif f"{letter}:" not in letters:
                yield Option(letter, "", words_read)
            elif word[place:]:
                yield Option(letter, word[place:], words_read)
                break
            elif words_read < len(arguments):
                words_read += 1
                yield Option(letter, arguments[words_read - 1], words_read)
            else:
                yield Option("?", "", words_read)


def inline_script(words: list[str]) -> list[str]:
    """The text that `bash -c` is given, then its name and its arguments. There are none for any other command."""
    if not re.fullmatch("(.*/)?(ba|da|z)?sh", words[0]):
        return []
    is_inline, place = False, 1
    while place < len(words) and re.fullmatch(r"[-+][\w-]+", words[place]):
        letters = "" if words[place].startswith("--") else words[place]
        is_inline |= "c" in letters
        place += 1 + letters.lower().count("o")  # as in -o pipefail
    return words[place:] if is_inline else []
