"""Where the ranks are: the process groups in the first racks, and the replicas across the whole cluster."""

from collections.abc import Sequence
from typing import NamedTuple

from planner.mesh.mesh import Axis
from planner.mesh.shards import ceil_div
from planner.sim.result import Result
from planner.studies.step.rank_placement import RankPlacement
from planner.views.figures import colours, plots
from planner.views.figures.mesh import AXIS_COLOURS, group_heat_map
from planner.views.figures.panel import Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import plural

# How much of the cluster the plots of groups show.
MAX_RACKS = 4
MAX_GPUS = 288
# The most cells in a plot of replicas.
MAX_COLUMNS = 32
MAX_ROWS = 18
# The room around a subplot.
TITLE_PX = 26
X_AXIS_PX = 50
COLUMN_GAP = 0.08  # of the figure's width


class MeshAxes(NamedTuple):
    """The axes of the dense mesh or of the expert mesh. Each mesh has a column of plots."""

    title: str
    parallel_axes: tuple[Axis, ...]
    shard_axis: Axis
    replica_axis: Axis


DENSE_AXES = MeshAxes("Dense mesh", ("tp", "cp"), "dense_shard", "dense_replicas")
EXPERT_AXES = MeshAxes("Expert mesh", ("etp", "ep"), "expert_shard", "expert_replicas")


class Subplot(NamedTuple):
    """One heat map of a figure that holds several."""

    title: str
    trace: Spec
    x_axis: Spec
    y_axis: Spec


def _meshes(result: Result) -> list[MeshAxes]:
    if result.model.routed_expert_params:
        return [DENSE_AXES, EXPERT_AXES]
    return [DENSE_AXES]


def groups_panel(result: Result, placement: RankPlacement) -> Panel:
    """A plot of the first racks for each axis that has more than one rank."""
    mesh = placement.mesh
    gpus = min(mesh.gpus, MAX_RACKS * placement.fabric.rack, MAX_GPUS)
    columns = []
    for mesh_axes in _meshes(result):
        axes = [axis for axis in (*mesh_axes.parallel_axes, mesh_axes.shard_axis) if mesh.size(axis) > 1]
        if not axes:
            axes = [mesh_axes.shard_axis]
        columns.append([_groups_plot(placement, mesh_axes.title, axis, gpus) for axis in axes])

    caption = f"The first {gpus} of {mesh.gpus:,} GPUs." if gpus < mesh.gpus else "The same GPUs in every plot."
    caption += " The full colour is the group that holds GPU 0; the other groups take the paler shades in turn."
    return Panel("groups", "Groups in the racks", caption, _subplot_grid(columns))


def _groups_plot(placement: RankPlacement, mesh_title: str, axis: Axis, gpus: int) -> Subplot:
    """A node is a row of GPUs. Racks stand side by side, with an empty column between them."""
    fabric = placement.fabric
    node_gpus = fabric.rails
    rack_gpus = fabric.rack
    racks = ceil_div(gpus, rack_gpus)
    rows = ceil_div(min(gpus, rack_gpus), node_gpus)
    columns_per_rack = node_gpus + 1
    columns = racks * columns_per_rack - 1

    group = placement.mesh.groups[axis]
    numbers: list[list[int | None]] = [[None] * columns for _ in range(rows)]
    tooltips = [[""] * columns for _ in range(rows)]
    for rank, number in enumerate(group.numbers(gpus)):
        place = fabric.place(rank)
        row = rank % rack_gpus // node_gpus
        column = place.rack * columns_per_rack + place.rail
        numbers[row][column] = number
        tooltips[row][column] = f"GPU {rank}, node {place.node}, rack {place.rack}<br>{axis} group {number}"

    rack_middles = [rack * columns_per_rack + (node_gpus - 1) / 2 for rack in range(racks)]
    rack_labels = [f"rack {rack}" for rack in range(racks)]
    group_count = placement.mesh.gpus // group.size
    return Subplot(
        title=f"<b>{mesh_title}</b> · {axis}: {plural(group_count, 'group')} of {group.size:,}",
        trace=group_heat_map(AXIS_COLOURS[axis], numbers, tooltips),
        x_axis=plots.axis("GPUs of a node", tickvals=rack_middles, ticktext=rack_labels),
        y_axis=_node_axis("node", rows),
    )


def _node_axis(title: str, rows: int) -> Spec:
    return plots.axis(title, range=[rows - 0.5, -0.5], dtick=ceil_div(rows, 4))


def replicas_panel(result: Result, placement: RankPlacement) -> Panel:
    """The whole cluster. A cell is a node and a column is a rack, or as many of each as keep the plot small."""
    fabric = placement.fabric
    racks = result.cluster.racks
    column_racks = ceil_div(racks, MAX_COLUMNS)
    column_nodes = column_racks * fabric.rack // fabric.rails
    rows = max(count for count in range(1, MAX_ROWS + 1) if column_nodes % count == 0)
    cell_nodes = column_nodes // rows
    columns = [[_replicas_plot(placement, mesh_axes, column_racks, cell_nodes)] for mesh_axes in _meshes(result)]

    caption = (
        f"All {plural(racks, 'rack')}; a cell is {plural(cell_nodes, 'node')}, shaded by its first GPU. "
        "The full colour is a stage's first replica: the GPUs that share one copy of its state."
    )
    if placement.mesh.size("pp") > 1:
        caption += " With one replica, the shades are the stages."
    return Panel("replicas", "Replicas across the cluster", caption, _subplot_grid(columns))


def _replicas_plot(placement: RankPlacement, mesh_axes: MeshAxes, column_racks: int, cell_nodes: int) -> Subplot:
    mesh = placement.mesh
    column_gpus = column_racks * placement.fabric.rack
    cell_gpus = cell_nodes * placement.fabric.rails
    rows = ceil_div(min(column_gpus, mesh.gpus), cell_gpus)
    columns = ceil_div(mesh.gpus, column_gpus)
    trace = _replicas_heat_map(placement, mesh_axes.replica_axis, cell_gpus, rows, columns)
    trace["x"] = [column * column_racks - 0.5 for column in range(columns + 1)]

    title = f"<b>{mesh_axes.title}</b> · {plural(mesh.size(mesh_axes.replica_axis), 'replica')}"
    if mesh.size("pp") > 1:
        title += f" of each of {mesh.size('pp')} stages"
    x_axis = plots.axis("rack", tickformat=",", dtick=column_racks * ceil_div(columns, 8))
    rows_are_nodes = cell_nodes == 1
    y_axis = _node_axis("node" if rows_are_nodes else "", rows)
    y_axis["showticklabels"] = rows_are_nodes
    return Subplot(title, trace, x_axis, y_axis)


def _replicas_heat_map(placement: RankPlacement, replica_axis: Axis, cell_gpus: int, rows: int, columns: int) -> Spec:
    """Cells run down the columns. Each is shaded by its first GPU's replica, or by its stage if there is only one."""
    mesh = placement.mesh
    numbers: list[list[int | None]] = [[None] * columns for _ in range(rows)]
    tooltips = [[""] * columns for _ in range(rows)]
    numbers_seen: dict[int, int] = {}  # in order of appearance, so that neighbours differ even if a cell skips some
    for cell, first_rank in enumerate(range(0, mesh.gpus, cell_gpus)):
        if mesh.size(replica_axis) > 1:
            owner = placement.replica_of(replica_axis, first_rank)
        else:
            owner = placement.stage_of(first_rank)
        last_rank = min(first_rank + cell_gpus, mesh.gpus) - 1
        column, row = divmod(cell, rows)
        numbers[row][column] = numbers_seen.setdefault(owner, len(numbers_seen))
        tooltips[row][column] = _cell_tooltip(placement, replica_axis, first_rank, last_rank)
    return group_heat_map(colours.MEMORY["weights"], numbers, tooltips)


def _cell_tooltip(placement: RankPlacement, replica_axis: Axis, first_rank: int, last_rank: int) -> str:
    first = _replica_name(placement, replica_axis, first_rank)
    last = _replica_name(placement, replica_axis, last_rank)
    tooltip = f"GPUs {first_rank:,} to {last_rank:,}<br>{first}"
    if last != first:
        tooltip += f" to {last}"
    return tooltip


def _replica_name(placement: RankPlacement, replica_axis: Axis, rank: int) -> str:
    name = f"replica {placement.replica_of(replica_axis, rank):,}"
    if placement.mesh.size("pp") > 1:
        return f"stage {placement.stage_of(rank)}, {name}"
    return name


def _subplot_grid(columns: Sequence[Sequence[Subplot]]) -> Spec:
    """One figure of subplots in columns, each under its title. All have as many rows of cells as the first."""
    cell_rows = len(columns[0][0].trace["z"])
    plot_px = min(176, max(36, 17 * cell_rows))
    pitch_px = TITLE_PX + plot_px + X_AXIS_PX
    total_px = pitch_px * max(len(subplots) for subplots in columns)
    chart = plots.chart([], {}, {}, total_px, annotations=[], margin={"l": 48, "r": 8, "t": 0, "b": 0})
    span = 1 + COLUMN_GAP  # the last column's gap lies outside the figure
    for column, subplots in enumerate(columns):
        left = column * span / len(columns)
        right = min(1, left + span / len(columns) - COLUMN_GAP)
        for row, subplot in enumerate(subplots):
            top_px = total_px - TITLE_PX - row * pitch_px
            bottom_px = top_px - plot_px
            _add_subplot(chart, subplot, x_domain=[left, right], y_domain=[bottom_px / total_px, top_px / total_px])
    return chart


def _add_subplot(chart: Spec, subplot: Subplot, x_domain: list[float], y_domain: list[float]) -> None:
    """The domains are fractions of the figure. Plotly names the axes x, x2, x3 and so on."""
    number = len(chart["data"]) + 1
    suffix = str(number) if number > 1 else ""
    chart["data"].append(subplot.trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"})

    layout = chart["layout"]
    fixed = {"showgrid": False, "fixedrange": True, "automargin": False}
    layout[f"xaxis{suffix}"] = {**subplot.x_axis, **fixed, "domain": x_domain, "anchor": f"y{suffix}"}
    layout[f"yaxis{suffix}"] = {**subplot.y_axis, **fixed, "domain": y_domain, "anchor": f"x{suffix}"}
    title = plots.annotation(subplot.title, x=x_domain[0], y=y_domain[1], xref="paper", yref="paper")
    layout["annotations"].append(title)
