"""The screen of `planner mesh`: the smallest independent and shared meshes, and which rank is in which group."""

from collections.abc import Iterator
from string import ascii_uppercase

from rich.console import Group, RenderableType
from rich.text import Text

from planner.mesh.mesh import Mesh
from planner.mesh.shared_vs_independent import AXES, MeshOption
from planner.views.format.text import bold, plural

RANKS_PER_ROW = 16
MAX_RANKS_DRAWN = 64
LABEL_WIDTH = 14
COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
TITLES = {"independent": "Independent meshes", "shared": "One shared mesh"}
MEANINGS = {"independent": "EP groups reuse the ranks of CP and DP", "shared": "EP is an axis beside CP"}
LEGEND = (
    "Ranks with the same letter in a row form one group. A mesh is not a promise that a model fits in its "
    "memory: `planner run` answers that."
)


def mesh_screen(sides: dict[str, MeshOption], own_kind: str | None = None) -> RenderableType:
    """`sides` has the keys "independent" and "shared". `own_kind` is the one that a scenario has, if one was given."""
    parts: list[RenderableType] = [_headline(sides["independent"], sides["shared"])]
    for kind, side in sides.items():
        parts.append("")
        title = TITLES[kind] + (" (the scenario's)" if kind == own_kind else "")
        if side.mesh is None:
            parts.append(f"{title}: {MEANINGS[kind]}")
            parts.append(Text(f"  {side.problem}"))
        else:
            parts.append(f"{title} on {plural(side.mesh.gpus, 'GPU')}: {MEANINGS[kind]}")
            parts += _drawing(side.mesh)
    return Group(*parts, "", LEGEND)


def _headline(independent: MeshOption, shared: MeshOption) -> Text:
    text = f"Smallest mesh: {plural(independent.min_gpus, 'GPU')} with independent meshes"
    if shared.possible:
        return bold(f"{text}, against {plural(shared.min_gpus, 'GPU')} with a shared one.")
    return bold(f"{text}; no shared mesh has these degrees.")


def _drawing(mesh: Mesh) -> Iterator[Text]:
    """Rows of ranks, and under each a line for each axis, with the letter of each rank's group."""
    drawn = min(mesh.gpus, MAX_RANKS_DRAWN)
    for start in range(0, drawn, RANKS_PER_ROW):
        stop = min(start + RANKS_PER_ROW, drawn)
        ranks = "".join(f"{rank:>4}" for rank in range(start, stop))
        yield bold("  rank".ljust(LABEL_WIDTH) + ranks)
        for axis in AXES:
            group = mesh.groups[axis]
            if group.size == 1:
                continue
            line = Text(f"  {axis}".ljust(LABEL_WIDTH))
            for number in group.numbers(stop)[start:]:
                line.append(f"{_letters(number):>4}", style=COLOURS[number % len(COLOURS)])
            yield line
    if drawn < mesh.gpus:
        yield Text(f"  ... and {plural(mesh.gpus - drawn, 'more rank')}")


def _letters(number: int) -> str:
    """A to Z, then AA, AB and so on, as a spreadsheet names its columns."""
    rounds, index = divmod(number, len(ascii_uppercase))
    if rounds == 0:
        return ascii_uppercase[index]
    return _letters(rounds - 1) + ascii_uppercase[index]
