"""Where independent meshes beat one shared mesh, by cluster size and micro-batch, and why."""

import textwrap

from planner.studies.step.mesh_study_result import BestWidths, MeshCell, MeshGrid
from planner.views.figures import colours, plots
from planner.views.figures.headline import percent_change
from planner.views.figures.panel import MISSING, DataTable, Panel
from planner.views.figures.plots import Spec
from planner.views.format.leads import speed_interval
from planner.views.format.text import plural, seconds

PANEL_ID = "mesh-grid"
TITLE = "Independent meshes against one shared mesh"
OUTCOME_COLOURS = {
    "independent wins": colours.tint(colours.ACCENT, 0.45),
    "too close to call": colours.GRID,
    "shared wins": colours.tint(colours.TIME["dp"], 0.6),
    "neither runs": "#ffffff",
}
TOOLTIP_COLUMNS = 60
MIN_NOTED_GAIN = 0.03  # of widths that do not fit


def not_applicable_panel(why: str) -> Panel:
    return Panel(PANEL_ID, TITLE, f"This does not apply. {why}")


def grid_panel(grid: MeshGrid) -> Panel:
    """The verdict at the scenario's own point, a heat map of the gain, and a row of the table for each point."""
    cells = sorted(grid.cells, key=lambda cell: cell.point)
    headers = [
        ">GPUs",
        ">Micro-batch",
        ">Global batch",
        ">Independent",
        ">Shared",
        ">Gain",
        ">80% interval",
        ">From widths",
        "Why",
    ]
    notes = [
        (
            "Gain",
            f"in tokens/s of independent meshes, each side at its best dense/expert shard widths within "
            f"{grid.limit_gib:,.0f} GiB a GPU. It is too close to call if its 80% interval includes zero. The global "
            "batch grows with the cluster, and all else is as in the scenario.",
        ),
        (
            "From widths",
            "is what independent meshes gain by giving dense and expert weights different replica counts. The rest "
            "comes from which GPUs form the groups: a shared mesh puts EP outside TP and CP.",
        ),
    ]
    caption = verdict(grid.cells[0])
    if not grid.is_complete:
        caption += f" Simulating the others: {len(grid.cells)} of {len(grid.points)} done…"
    table = DataTable(headers, [_row(cell) for cell in cells])
    return Panel(PANEL_ID, TITLE, caption, _heat_map(grid), table, legend=OUTCOME_COLOURS, notes=notes)


def outcome(cell: MeshCell) -> str:
    """A key of `OUTCOME_COLOURS`. A mesh also wins by being the only one that runs."""
    if cell.lead and cell.lead.too_close:
        return "too close to call"
    if cell.speedup:
        return "independent wins" if cell.speedup > 1 else "shared wins"
    if cell.independent.result:
        return "independent wins"
    if cell.shared.result:
        return "shared wins"
    return "neither runs"


def verdict(cell: MeshCell) -> str:
    """One sentence on the scenario's own point."""
    where = f"At this scenario's {plural(cell.point.gpus, 'GPU')} and micro-batch of {cell.point.micro_batch}"
    if cell.lead is None:
        return f"{where}, {_gain(cell)}. {_why(cell)}"
    claim = {
        "independent wins": "independent meshes win",
        "shared wins": "independent meshes lose",
        "too close to call": "independent meshes do not clearly win",
    }[outcome(cell)]
    return f"{where}, {claim}: {_gain(cell)} in tokens/s against a shared mesh (80% interval {_interval(cell)})."


def _gain(cell: MeshCell) -> str:
    if cell.speedup:
        return percent_change(cell.speedup)
    if cell.independent.result:
        return "only independent runs"
    if cell.shared.result:
        return "only shared runs"
    return "neither runs"


def _interval(cell: MeshCell) -> str:
    return speed_interval(cell.lead).replace("-", "−") if cell.lead else MISSING


def _why(cell: MeshCell) -> str:
    sides = {"Independent": cell.independent, "Shared": cell.shared}
    sentences = [f"{name}: {side.problem}" for name, side in sides.items() if side.problem]
    if cell.difference and cell.speedup:
        faster = "Independent" if cell.speedup > 1 else "Shared"
        reason = cell.difference.reason
        sentences.append(f"{faster} saves on {reason}." if cell.difference.part else f"{reason.capitalize()}.")
    for name, side in sides.items():
        if side.result and side.too_large:
            gain = side.result.step.time_s / side.too_large.step.time_s - 1
            if gain > MIN_NOTED_GAIN:
                mesh = side.too_large.mesh
                sentences.append(
                    f"Memory keeps {name.lower()} from {mesh.dense_shard:,}/{mesh.expert_shard:,}, which would be "
                    f"{gain:.0%} faster and needs {side.too_large.memory.needed_gib:,.0f} GiB."
                )
    return " ".join(sentences)


def _widths_and_step(side: BestWidths) -> str:
    if side.result is None:
        return MISSING
    mesh = side.result.mesh
    return f"{mesh.dense_shard:,}/{mesh.expert_shard:,} · {seconds(side.result.step.time_s)}"


def _row(cell: MeshCell) -> list[str]:
    return [
        *(f"{number:,}" for number in cell.point),
        _widths_and_step(cell.independent),
        _widths_and_step(cell.shared),
        percent_change(cell.speedup) if cell.speedup else MISSING,
        _interval(cell),
        percent_change(cell.width_speedup) if cell.width_speedup else MISSING,
        _why(cell),
    ]


def _tooltip(cell: MeshCell) -> str:
    sides = [f"Independent: {_widths_and_step(cell.independent)}", f"Shared: {_widths_and_step(cell.shared)}"]
    return plots.escaped_lines([*sides, *textwrap.wrap(_why(cell), TOOLTIP_COLUMNS)])


def _heat_map(grid: MeshGrid) -> Spec:
    """A row for each cluster size and a column for each micro-batch. The scenario's own cell is outlined."""
    sizes = sorted({point.gpus for point in grid.points})
    micro_batches = sorted({point.micro_batch for point in grid.points})
    cell_at = {(cell.point.gpus, cell.point.micro_batch): cell for cell in grid.cells}
    rows = [[cell_at.get((gpus, micro_batch)) for micro_batch in micro_batches] for gpus in sizes]
    outcomes = list(OUTCOME_COLOURS)
    trace = {
        **plots.indexed_heat_map(list(OUTCOME_COLOURS.values())),
        "z": [[outcomes.index(outcome(cell)) if cell else None for cell in row] for row in rows],
        "text": [[_gain(cell) if cell else "" for cell in row] for row in rows],
        "texttemplate": "%{text}",
        "textfont": {"size": 13, "color": colours.INK},
        "xgap": 3,
        "ygap": 3,
        **plots.hover([[_tooltip(cell) if cell else "" for cell in row] for row in rows]),
    }
    x_axis = plots.axis(
        "micro-batch",
        tickvals=plots.row_numbers(micro_batches),
        ticktext=[str(micro_batch) for micro_batch in micro_batches],
        showgrid=False,
        fixedrange=True,
    )
    y_axis = plots.row_axis([plural(gpus, "GPU") for gpus in sizes], showline=False)
    x, y = micro_batches.index(grid.points[0].micro_batch), sizes.index(grid.points[0].gpus)
    corners = {"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
    outline = {"type": "rect", "line": {"color": colours.INK, "width": 1.5}, **corners}
    return plots.chart([trace], x_axis, y_axis, height_px=70 + 42 * len(sizes), shapes=[outline])
