"""Who is where: the smallest mesh both ways, the groups in the racks, and the replicas across the cluster."""

from collections.abc import Sequence
from typing import NamedTuple

from planner.mesh.mesh import Axis
from planner.mesh.shards import ceil_div
from planner.mesh.shared_vs_independent import both_ways
from planner.sim.result import Result
from planner.studies.step.rank_placement import RankPlacement
from planner.views.figures.style import MEMORY, TIME, Panel, Spec, axis, cells, chart, note, rows_axis, tint
from planner.views.format.text import plural

SIDES: dict[str, tuple[Axis, ...]] = {
    "Dense mesh": ("tp", "cp", "dense_shard"),
    "Expert mesh": ("etp", "ep", "expert_shard"),
}
COLOURS = TIME | {"etp": TIME["tp"], "dense_shard": TIME["dp"], "expert_shard": TIME["dp"]}
STRENGTHS = (1, 0.3, 0.6, 0.18, 0.45)
MOST_LETTERED, MOST_IN_A_ROW = 32, 128
MOST_RACKS, MOST_GPUS = 4, 288
MOST_COLUMNS, MOST_ROWS = 32, 18
TITLE_PX, AXIS_PX = 26, 50


class Plot(NamedTuple):
    title: str
    trace: Spec
    x: Spec
    y: Spec


def _shaded(colour: str, numbers: Sequence[Sequence[int | None]], words: Sequence[Sequence[str]]) -> Spec:
    """Group 0 has the full colour, and the others take the paler shades in turn."""
    z = [[number and 1 + (number - 1) % (len(STRENGTHS) - 1) for number in row] for row in numbers]
    gaps = {"xgap": 1, "ygap": 1, "hoverinfo": "text"}
    return cells([tint(colour, strength) for strength in STRENGTHS]) | gaps | {"z": z, "hovertext": words}


def _grid(columns: Sequence[Sequence[Plot]], heights_px: Sequence[int]) -> Spec:
    """Plots side by side, each under its title."""
    total = sum(heights_px) + len(heights_px) * (TITLE_PX + AXIS_PX)
    drawn = chart([], {}, {}, total, annotations=[], margin={"l": 48, "r": 8, "t": 0, "b": 0})
    for column, plots in enumerate(columns):
        left, top = column * 1.08 / len(columns), total - TITLE_PX
        for plot, height in zip(plots, heights_px, strict=False):
            n = len(drawn["data"]) + 1
            x, y = (f"{name}{n if n > 1 else ''}" for name in "xy")
            fixed = {"showgrid": False, "fixedrange": True, "automargin": False}
            across, down = [left, min(1, left + 1.08 / len(columns) - 0.08)], [(top - height) / total, top / total]
            drawn["data"].append(plot.trace | {"xaxis": x, "yaxis": y})
            drawn["layout"][f"xaxis{x[1:]}"] = plot.x | fixed | {"domain": across, "anchor": y}
            drawn["layout"][f"yaxis{y[1:]}"] = plot.y | fixed | {"domain": down, "anchor": x}
            drawn["layout"]["annotations"].append(note(plot.title, left, top / total, xref="paper", yref="paper"))
            top -= height + TITLE_PX + AXIS_PX
    return drawn


def smallest(result: Result) -> Panel | None:
    """Nothing without expert parallelism, since the two kinds of mesh are then the same."""
    layout = result.scenario.layout
    if layout.ep == 1 or layout.tp * layout.cp % layout.etp:
        return None
    degrees = {name: getattr(layout, name) for name in ("tp", "cp", "etp", "ep", "pp")}
    sides = both_ways(dict(degrees), None)
    axes: list[Axis] = [name for name in ("tp", "cp", "etp", "ep", "pp") if degrees[name] > 1]
    width = min(MOST_IN_A_ROW, max(side.min_gpus for side in sides.values()))
    labels, traces, titles = [""], [], []
    for (kind, side), name in zip(sides.items(), ("Independent meshes", "One shared mesh"), strict=True):
        gpus, chosen = min(width, side.min_gpus), " (this layout)" * (kind == layout.mesh)
        cut = f", the first {gpus} drawn" * (gpus < side.min_gpus)
        heading = f"<b>{name}: {plural(side.min_gpus, 'GPU')}</b>{cut}{chosen}"
        titles.append(note(heading, -0.5, len(labels) - 0.5))
        for each in axes if side.mesh else ():
            numbers = side.mesh.groups[each].numbers(gpus) if side.mesh else []
            words = [f"GPU {rank}: {each} group {number}" for rank, number in enumerate(numbers)]
            shape: Spec = {"y": [len(labels) - 0.5, len(labels) + 0.5], "ygap": 3}
            if width <= MOST_LETTERED:
                letters = [[chr(ord("A") + number) for number in numbers]]
                shape |= {"text": letters, "texttemplate": "%{text}", "textfont": {"size": 11}, "xgap": 3}
            traces.append(_shaded(COLOURS[each], [numbers], [words]) | shape)
            labels.append(f"{each.upper()} = {degrees[each]}")
        labels.append("")
    x = axis("GPU (rank)", range=[-0.5, width - 0.5], dtick=ceil_div(width, 16), showgrid=False, fixedrange=True)
    drawn = chart(traces, x, rows_axis(labels[:-1], showline=False), 50 + 30 * (len(labels) - 1), annotations=titles)
    drawn["layout"]["margin"]["t"] = 0
    *most, last = (f"{each.upper()}={degrees[each]}" for each in axes)
    named = f"{', '.join(most)} and {last}" if most else last
    independent, shared = (side.min_gpus for side in sides.values())
    title = f"{named} on {plural(independent, 'GPU')}" + (f", not {shared:,}" if shared > independent else "")
    key = "GPUs with one letter form a group" if width <= MOST_LETTERED else "the full colour is GPU 0's group"
    caption = (
        f"In a row, {key}. This is the smallest mesh and says nothing about memory: "
        f"this job has {plural(result.scenario.cluster.gpus, 'GPU')}, and {'fits' if result.fits else 'does not fit'}."
    )
    return Panel("smallest", title, caption, drawn)


def _racks(where: RankPlacement, title: str, name: Axis, gpus: int) -> Plot:
    """A node is a row of GPUs, and racks stand side by side."""
    fabric, group = where.fabric, where.mesh.groups[name]
    racks, nodes, pitch = ceil_div(gpus, fabric.rack), ceil_div(min(gpus, fabric.rack), fabric.rails), fabric.rails + 1
    numbers: list[list[int | None]] = [[None] * (racks * pitch - 1) for _ in range(nodes)]
    words = [[""] * (racks * pitch - 1) for _ in range(nodes)]
    for rank, number in enumerate(group.numbers(gpus)):
        place = fabric.place(rank)
        row, column = rank % fabric.rack // fabric.rails, place.rack * pitch + place.rail
        numbers[row][column] = number
        words[row][column] = f"GPU {rank}, node {place.node}, rack {place.rack}<br>{name} group {number}"
    middles = [rack * pitch + (fabric.rails - 1) / 2 for rack in range(racks)]
    x = axis("GPUs of a node", tickvals=middles, ticktext=[f"rack {rack}" for rack in range(racks)])
    y = axis("node", range=[nodes - 0.5, -0.5], dtick=ceil_div(nodes, 4))
    sizes = f"{plural(where.mesh.gpus // group.size, 'group')} of {group.size:,}"
    return Plot(f"<b>{title}</b> · {name}: {sizes}", _shaded(COLOURS[name], numbers, words), x, y)


def _sides(result: Result) -> dict[str, tuple[Axis, ...]]:
    return dict(list(SIDES.items())[: 2 if result.model.routed_expert_params else 1])


def groups(result: Result, where: RankPlacement) -> Panel:
    mesh, fabric = where
    gpus = min(mesh.gpus, MOST_RACKS * fabric.rack, MOST_GPUS)
    columns = [
        [_racks(where, side, name, gpus) for name in [a for a in axes if mesh.size(a) > 1] or axes[-1:]]
        for side, axes in _sides(result).items()
    ]
    height = min(176, max(36, 17 * len(columns[0][0].trace["z"])))
    part = f"The first {gpus} of {mesh.gpus:,} GPUs" if gpus < mesh.gpus else "The same GPUs in every plot"
    caption = f"{part}. The full colour is the group that holds GPU 0; the other groups take the paler shades in turn."
    return Panel("groups", "Groups in the racks", caption, _grid(columns, [height] * max(map(len, columns))))


def _replicas(where: RankPlacement, title: str, name: Axis, across: int, down: int) -> Plot:
    """A cell stands for `down` GPUs, and a column for `across` racks."""
    mesh, fabric = where
    column, numbers, words, seen = across * fabric.rack, [], [], dict[int, int]()
    for start in range(0, mesh.gpus, down):
        end = min(start + down, mesh.gpus) - 1
        ends = [where.copy_of(name, rank) for rank in (start, end)]
        numbers.append(seen.setdefault(ends[0][1 if mesh.size(name) > 1 else 0], len(seen)))
        named = (f"stage {stage}, " * (mesh.size("pp") > 1) + f"replica {replica:,}" for stage, replica in ends)
        words.append(f"GPUs {start:,} to {end:,}<br>{' to '.join(dict.fromkeys(named))}")
    rows, columns = ceil_div(min(column, mesh.gpus), down), ceil_div(mesh.gpus, column)
    padding = rows * columns - len(numbers)
    z, text = [[*numbers, *[None] * padding][row::rows] for row in range(rows)], words + [""] * padding
    trace = _shaded(MEMORY["weights"], z, [text[row::rows] for row in range(rows)])
    trace["x"] = [i * across - 0.5 for i in range(columns + 1)]
    x = axis("rack", tickformat=",", dtick=across * ceil_div(columns, 8))
    y = axis("node" if down == fabric.rails else "", range=[rows - 0.5, -0.5], dtick=ceil_div(rows, 4))
    stages = f" of each of {mesh.size('pp')} stages" * (mesh.size("pp") > 1)
    heading = f"<b>{title}</b> · {plural(mesh.size(name), 'replica')}{stages}"
    return Plot(heading, trace, x, y | {"showticklabels": down == fabric.rails})


def replicas(result: Result, where: RankPlacement) -> Panel:
    """A cell is a node, or as many nodes or racks as keep the picture small."""
    fabric, racks = where.fabric, result.cluster.racks
    across = ceil_div(racks, MOST_COLUMNS)
    nodes = across * fabric.rack // fabric.rails
    rows = max(n for n in range(1, MOST_ROWS + 1) if nodes % n == 0)
    names: tuple[Axis, ...] = ("dense_replicas", "expert_replicas")
    down = nodes // rows * fabric.rails
    plots = [[_replicas(where, side, name, across, down)] for side, name in zip(_sides(result), names, strict=False)]
    caption = (
        f"All {plural(racks, 'rack')}; a cell is {plural(nodes // rows, 'node')}, shaded by its first GPU. "
        "The full colour is a stage's first replica: the GPUs that share one copy of its state."
        + " With one replica, the shades are the stages."
        * (where.mesh.size("pp") > 1)
    )
    height = min(176, max(36, 17 * len(plots[0][0].trace["z"])))
    return Panel("replicas", "Replicas across the cluster", caption, _grid(plots, [height]))
