"""The smallest mesh both ways, and which rank is in which group."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from planner.mesh.shared_vs_independent import AXES, Side
from planner.views.format.text import plural

PER_ROW, MOST_DRAWN = 16, 64
COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
TITLES = {"independent": "Independent meshes", "shared": "One shared mesh"}
MEANINGS = {"independent": "EP groups reuse the ranks of CP and DP", "shared": "EP is an axis beside CP"}


def _drawing(side: Side) -> Iterator[Text]:
    if side.mesh is None:
        yield Text(f"  {side.problem}")
        return
    drawn = min(side.mesh.gpus, MOST_DRAWN)
    for start in range(0, drawn, PER_ROW):
        ranks = range(start, min(start + PER_ROW, drawn))
        yield Text("  rank".ljust(14) + "".join(f"{rank:>4}" for rank in ranks), style="bold")
        for axis in AXES:
            group = side.mesh.groups[axis]
            if group.size > 1:
                numbers = group.numbers(ranks.stop)[start:]
                yield Text.assemble(
                    f"  {axis}".ljust(14), *((f"{_letter(n):>4}", COLOURS[n % len(COLOURS)]) for n in numbers)
                )
    if drawn < side.mesh.gpus:
        yield Text(f"  ... and {plural(side.mesh.gpus - drawn, 'more rank')}")


def _letter(number: int) -> str:
    return (_letter(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def mesh_screen(sides: dict[str, Side]) -> RenderableType:
    independent, shared = (plural(sides[kind].min_gpus, "GPU") for kind in TITLES)
    other = (
        f", against {shared} with a shared one" if sides["shared"].possible else "; no shared mesh has these degrees"
    )
    parts: list[RenderableType] = [Text(f"Smallest mesh: {independent} with independent meshes{other}.", "bold")]
    for kind, side in sides.items():
        on = f" on {plural(side.mesh.gpus, 'GPU')}" if side.mesh else ""
        parts += ["", f"{TITLES[kind]}{on}: {MEANINGS[kind]}", *_drawing(side)]
    note = (
        "Ranks with the same letter in a row form one group. This is the smallest mesh, not a promise that a "
        "model fits in its memory: `planner run` answers that."
    )
    return Group(*parts, "", note)
