"""The smallest mesh for a job's parallel degrees, as independent dense and expert meshes and as one shared mesh."""

from collections.abc import Sequence

from planner.mesh.mesh import Axis, Mesh
from planner.mesh.shards import ceil_div
from planner.mesh.shared_vs_independent import both_ways
from planner.sim.result import Result
from planner.spec.scenario import Layout
from planner.views.figures import colours, plots
from planner.views.figures.headline import fit_words
from planner.views.figures.panel import Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import plural

DEGREE_AXES: tuple[Axis, ...] = ("tp", "cp", "etp", "ep", "pp")
KIND_TITLES = {"independent": "Independent meshes", "shared": "One shared mesh"}
AXIS_COLOURS = colours.TIME | {
    "etp": colours.TIME["tp"],
    "dense_shard": colours.TIME["dp"],
    "expert_shard": colours.TIME["dp"],
}
SHADE_STRENGTHS = (1, 0.3, 0.6, 0.18, 0.45)
MAX_GPUS_IN_A_ROW = 128
MAX_LETTERED_GPUS = 32


def group_heat_map(colour: str, groups: Sequence[Sequence[int | None]], tooltips: Sequence[Sequence[str]]) -> Spec:
    """A grid of cells, each shaded by the number of its process group. A cell whose group is None is left empty."""
    palette = [colours.tint(colour, strength) for strength in SHADE_STRENGTHS]
    return {
        **plots.indexed_heat_map(palette),
        "xgap": 1,
        "ygap": 1,
        "hoverinfo": "text",
        "z": [[_shade(group) for group in row] for row in groups],
        "hovertext": tooltips,
    }


def _shade(group: int | None) -> int | None:
    """Group 0 has the full colour, and the others take the paler shades in turn."""
    if group is None or group == 0:
        return group
    paler_shades = len(SHADE_STRENGTHS) - 1
    return 1 + (group - 1) % paler_shades


def has_two_kinds(layout: Layout) -> bool:
    """Whether there is a shared mesh to compare. Without expert parallelism it is the same as the independent one."""
    return layout.ep > 1 and (layout.tp * layout.cp) % layout.etp == 0


def smallest_mesh_panel(result: Result) -> Panel:
    """For each kind of mesh, a heading and then a row of GPUs for each parallel axis."""
    layout = result.scenario.layout
    kinds = both_ways({axis: getattr(layout, axis) for axis in DEGREE_AXES}, None)
    degrees = {axis: getattr(layout, axis) for axis in DEGREE_AXES if getattr(layout, axis) > 1}
    columns = min(MAX_GPUS_IN_A_ROW, max(side.min_gpus for side in kinds.values()))
    lettered = columns <= MAX_LETTERED_GPUS

    row_labels: list[str] = []
    headings = []
    traces = []
    for kind, side in kinds.items():
        gpus_drawn = min(columns, side.min_gpus)
        row_labels.append("")  # the heading's row
        heading = _heading(kind, side.min_gpus, gpus_drawn, is_own=kind == layout.mesh)
        headings.append(plots.annotation(heading, x=-0.5, y=len(row_labels) - 0.5))
        if side.mesh is None:
            continue
        for axis, degree in degrees.items():
            traces.append(_axis_row(side.mesh, axis, gpus_drawn, row=len(row_labels), lettered=lettered))
            row_labels.append(f"{axis.upper()} = {degree}")

    x_axis = plots.axis(
        "GPU (rank)",
        range=[-0.5, columns - 0.5],
        dtick=ceil_div(columns, 16),
        showgrid=False,
        fixedrange=True,
    )
    y_axis = plots.row_axis(row_labels, showline=False)
    chart = plots.chart(traces, x_axis, y_axis, height_px=50 + 30 * len(row_labels), annotations=headings)
    chart["layout"]["margin"]["t"] = 0
    title = _title(degrees, kinds["independent"].min_gpus, kinds["shared"].min_gpus)
    return Panel("smallest", title, _caption(result, lettered), chart)


def _heading(kind: str, gpus: int, gpus_drawn: int, is_own: bool) -> str:
    heading = f"<b>{KIND_TITLES[kind]}: {plural(gpus, 'GPU')}</b>"
    if gpus_drawn < gpus:
        heading += f", the first {gpus_drawn} drawn"
    if is_own:
        heading += " (this layout)"
    return heading


def _axis_row(mesh: Mesh, axis: Axis, gpus: int, row: int, lettered: bool) -> Spec:
    """The first `gpus` GPUs, shaded by their process group along one axis."""
    groups = mesh.groups[axis].numbers(gpus)
    tooltips = [f"GPU {rank}: {axis} group {group}" for rank, group in enumerate(groups)]
    trace = group_heat_map(AXIS_COLOURS[axis], [groups], [tooltips])
    trace |= {"y": [row - 0.5, row + 0.5], "ygap": 3}
    if lettered:
        letters = [chr(ord("A") + group) for group in groups]
        trace |= {"text": [letters], "texttemplate": "%{text}", "textfont": {"size": 11}, "xgap": 3}
    return trace


def _title(degrees: dict[Axis, int], independent_gpus: int, shared_gpus: int) -> str:
    """Such as "CP=2 and EP=8 on 8 GPUs, not 16"."""
    *others, last = [f"{axis.upper()}={degree}" for axis, degree in degrees.items()]
    title = f"{last} on {plural(independent_gpus, 'GPU')}"
    if others:
        title = f"{', '.join(others)} and {title}"
    if shared_gpus > independent_gpus:
        title += f", not {shared_gpus:,}"
    return title


def _caption(result: Result, lettered: bool) -> str:
    key = "GPUs with one letter form a group" if lettered else "the full colour is GPU 0's group"
    return (
        f"In a row, {key}. This is the smallest mesh and says nothing about memory: "
        f"this job has {plural(result.scenario.cluster.gpus, 'GPU')}, and {fit_words(result.fits)}."
    )
