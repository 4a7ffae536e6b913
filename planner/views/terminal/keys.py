"""What `planner schema KEY` prints: a key, or every key of a table, with its meaning, values and default."""

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from planner.files.errors import ScenarioError, did_you_mean
from planner.views.format.keys import ANY_NAME, Key, all_keys


def keys_under(dotted: str) -> list[Key]:
    """The key of that name, and those inside it."""
    keys = all_keys()
    asked = dotted.split(".")
    found = [key for key in keys if _is_under(key, asked)]
    if not found:
        known = {".".join(key.path) for key in keys} | {key.path[0] for key in keys}
        in_full = [name for name in sorted(known) if name.endswith(f".{dotted}")]
        hint = did_you_mean(in_full[0] if in_full else dotted, in_full or sorted(known))
        raise ScenarioError(f"{dotted}: no table of a scenario has that name or that key.{hint}")
    return found


def _is_under(key: Key, asked: list[str]) -> bool:
    if len(key.path) < len(asked):
        return False
    return all(name in (word, ANY_NAME) for name, word in zip(key.path, asked, strict=False))


def keys_screen(keys: list[Key]) -> RenderableType:
    parts: list[RenderableType] = []
    for key in keys:
        words = f"{key.meaning}\nValues: {key.values}."
        if key.default:
            words += f" Default: `{key.default}`."
        parts.append(Text(".".join(key.path), style="bold"))
        parts.append(Padding.indent(Text(words), 4))
    return Group(*parts)
