"""One metric of a sweep, as curves along one key or as a heat map over two."""

from collections.abc import Callable
from typing import Any, NamedTuple

from planner.mesh.shards import ceil_div
from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.views.figures import colours, plots
from planner.views.figures.plots import Spec
from planner.views.format.settings import layout_text, value_text
from planner.views.terminal.sweep import COLUMNS

MAX_AXIS_LABELS = 12
MAX_LABEL_CHARACTERS = 24
MAX_COLUMNS_WITH_TEXT = 8  # with more values along x, there is no room to write a number at each
MAX_CELLS_WITH_GAPS = 40  # along either axis


class MetricTitles(NamedTuple):
    """What a metric is called above its panel, and on an axis."""

    panel: str
    axis: str


METRIC_TITLES = {
    "tokens_per_s_per_gpu": MetricTitles("Speed", "tokens/s/GPU"),
    "needed_gib": MetricTitles("Memory", "needed on a GPU (GiB)"),
    "time_s": MetricTitles("Step time", "step time (s)"),
    "optimizer_time_s": MetricTitles("Optimizer step", "optimizer step (s)"),
    "usd_per_billion_tokens": MetricTitles("Cost", "$ a billion tokens"),
    "days": MetricTitles("Time to train", "days"),
    "days_p50": MetricTitles("Time, with failures", "days in the median run"),
    "cost_usd": MetricTitles("Cost", "$"),
    "goodput": MetricTitles("Goodput", "share of the time"),
    "rl_step_s": MetricTitles("RL step", "step time (s)"),
    "usd_per_million_tokens": MetricTitles("Cost", "$ a million tokens, in and out"),
    "usd_per_million_output": MetricTitles("Cost of output", "$ a million output tokens"),
    "served_tokens_per_s_per_user": MetricTitles("Speed for a user", "tokens/s"),
    "batch": MetricTitles("Batch", "sequences in an instance"),
}
MORE_IS_BETTER = ("tokens_per_s_per_gpu", "goodput", "served_tokens_per_s_per_user", "batch")

RowGrid = list[list[SweepRow | None]]


class SweepGrid(NamedTuple):
    """A sweep reduced to one or two keys.

    `best[j][i]` is the row at value i of `x_key` and value j of `y_key`. Over any other keys, it is the fastest row
    that fits. Without a `y_key`, `best` has one line.
    """

    x_key: str
    y_key: str | None
    best: RowGrid


def all_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def point_text(row: SweepRow) -> str:
    """The swept keys' values at one point, as `--set` takes them."""
    return " ".join(f"{key}={value_text(value)}" for key, value in row.point.items())


def metric_text(row: SweepRow, metric: str) -> str:
    if metric not in row.figures:
        return ""
    _, format_value = COLUMNS[metric]
    return format_value(row.figures[metric])


def _tooltip(row: SweepRow, metric: str) -> str:
    if not row.result:
        return plots.escaped_lines([point_text(row), "illegal: see the table"])
    value = f"{METRIC_TITLES[metric].axis}: {metric_text(row, metric)}"
    if row.obstacle:
        value += f"; {row.obstacle}"
    layout = [layout_text(row.result)] if row.of == "run" else []
    return plots.escaped_lines([point_text(row), *layout, value])


def _category_axis(key: str, values: list[Any]) -> Spec:
    """An axis with the values at 0, 1, 2 and so on, of which an even sample is labelled."""
    stride = ceil_div(len(values), MAX_AXIS_LABELS)
    labels = [plots.escape(value_text(value)[-MAX_LABEL_CHARACTERS:]) for value in values[::stride]]
    return plots.axis(
        plots.escape(key),
        tickvals=list(range(0, len(values), stride)),
        ticktext=labels,
        showgrid=False,
        range=[-0.5, len(values) - 0.5],
    )


def _curve_axis(key: str, values: list[Any]) -> Spec:
    """An axis of numbers is logarithmic if they are positive and span a factor of four or more."""
    if not all_numbers(values):
        return _category_axis(key, values)
    scale = "log" if 0 < 4 * min(values) <= max(values) else "linear"
    axis = plots.axis(plots.escape(key), type=scale)
    if len(values) <= MAX_COLUMNS_WITH_TEXT:
        axis["tickvals"] = values
        axis["ticktext"] = [value_text(value) for value in values]
    return axis


def curves(sweep: Sweep, grid: SweepGrid, metric: str) -> Spec:
    """A curve for each value of the y key, or for an even sample of them if there are more values than colours."""
    x_values = sweep.over[grid.x_key]
    stride = ceil_div(len(grid.best), len(colours.SERIES))
    traces = []
    for series, y_index in enumerate(range(0, len(grid.best), stride)):
        name = _curve_name(sweep, grid, y_index)
        traces += _curve_traces(name, series, x_values, grid.best[y_index], metric)

    x_axis = _curve_axis(grid.x_key, x_values)
    y_axis = plots.axis(METRIC_TITLES[metric].axis, rangemode="tozero")
    chart = plots.chart(traces, x_axis, y_axis, showlegend=bool(grid.y_key))
    if metric == "needed_gib":
        chart["layout"] |= _capacity_line(sweep)
    return chart


def _curve_name(sweep: Sweep, grid: SweepGrid, y_index: int) -> str:
    if not grid.y_key:
        return ""
    short_key = grid.y_key.rpartition(".")[2]
    value = sweep.over[grid.y_key][y_index]
    return plots.escape(f"{short_key}={value_text(value)}")


def _curve_traces(name: str, series: int, x_values: list[Any], line: list[SweepRow | None], metric: str) -> list[Spec]:
    """A dotted curve of hollow points through every row, under a solid curve through the rows that fit."""
    if all_numbers(x_values):
        mode = "lines+markers"
        positions = x_values
    else:
        mode = "markers"
        positions = list(range(len(x_values)))
    points = [(x, row) for x, row in zip(positions, line, strict=True) if row]
    points.sort(key=lambda point: point[0])
    rows = [row for _, row in points]

    colour = colours.SERIES[series]
    symbol = colours.SERIES_SYMBOLS[series]
    common = {
        "type": "scatter",
        "x": [x for x, _ in points],
        "legendgroup": name,
        **plots.hover([_tooltip(row, metric) for row in rows]),
        "mode": mode,
    }
    every_row = {
        **common,
        "line": {"color": colour, "dash": "dot", "width": 1},
        "showlegend": False,
        "y": [row.figures.get(metric) for row in rows],
        "marker": {"color": colour, "size": 8, "symbol": f"{symbol}-open"},
    }
    fitting_rows = {
        **common,
        "y": [None if row.obstacle else row.figures.get(metric) for row in rows],
        "name": name,
        "marker": {"color": colour, "size": 8, "symbol": symbol},
        "line": {"color": colour},
    }
    return [every_row, fitting_rows]


def _capacity_line(sweep: Sweep) -> Spec:
    """The layout of a line at the GPU's capacity. It is empty unless every point has the same capacity."""
    capacities_gib = {row.figures["capacity_gib"] for row in sweep.rows if row.result}
    if len(capacities_gib) != 1:
        return {}
    (capacity_gib,) = capacities_gib
    return {
        "shapes": [plots.horizontal_line(capacity_gib, colours.ALARM)],
        "annotations": [plots.horizontal_line_label("capacity", capacity_gib, colours.ALARM, side="right")],
    }


def heat_map(sweep: Sweep, grid: SweepGrid, metric: str) -> Spec:
    """Two layers of cells: the points that fit on a colour scale, and the others in grey."""
    assert grid.y_key
    x_values = sweep.over[grid.x_key]
    y_values = sweep.over[grid.y_key]
    traces = []

    fitting = _map_cells(grid.best, lambda row: None if row.obstacle else row)
    if _has_rows(fitting):
        values = _map_cells(fitting, lambda row: row.figures.get(metric))
        traces.append({**_colour_scale(values, metric), **_cell_text(grid, fitting, metric), "z": values})

    others = _map_cells(grid.best, lambda row: row if row.obstacle else None)
    if _has_rows(others):
        too_large_grey = colours.tint(colours.BASELINE, 0.6)
        illegal_grey = colours.tint(colours.BASELINE, 0.12)
        greys = plots.indexed_heat_map([too_large_grey, illegal_grey])
        is_illegal = _map_cells(others, lambda row: int(not row.result))
        traces.append({**greys, **_cell_text(grid, others, metric), "z": is_illegal})

    height_px = 90 + 30 * min(max(len(y_values), 5), MAX_AXIS_LABELS)
    return plots.chart(traces, _category_axis(grid.x_key, x_values), _category_axis(grid.y_key, y_values), height_px)


def _map_cells(rows: RowGrid, value_of: Callable[[SweepRow], Any], empty: str | None = None) -> list[list[Any]]:
    """Apply a function to each row of a grid. A cell that has no row gives `empty`."""
    return [[value_of(row) if row else empty for row in line] for line in rows]


def _has_rows(rows: RowGrid) -> bool:
    return any(any(line) for line in rows)


def _cell_text(grid: SweepGrid, layer: RowGrid, metric: str) -> Spec:
    """A layer's tooltips and, where there is room, the gaps between its cells and the text in them."""
    y_count = len(layer)
    x_count = len(layer[0])
    properties: Spec = {}
    if max(x_count, y_count) <= MAX_CELLS_WITH_GAPS:
        properties |= {"xgap": 2, "ygap": 2}
    properties |= plots.hover(_map_cells(grid.best, lambda row: _tooltip(row, metric), empty=""))
    if x_count <= MAX_COLUMNS_WITH_TEXT and y_count <= MAX_AXIS_LABELS:
        properties["text"] = _map_cells(layer, lambda row: metric_text(row, metric) or row.obstacle or "", empty="")
        properties["texttemplate"] = "%{text}"
    return properties


def _colour_scale(values: list[list[float | None]], metric: str) -> Spec:
    """Brighter is better. The scale spans at least a tenth of its top, so that a small difference looks small."""
    numbers = [value for line in values for value in line if value is not None]
    lowest = min(numbers, default=0)
    highest = max(numbers, default=0)
    padding = max(0, 0.1 * highest - (highest - lowest)) / 2
    return {
        "type": "heatmap",
        "colorscale": "Viridis",
        "colorbar": {
            "title": {"text": METRIC_TITLES[metric].axis, "side": "right", "font": {"size": 12}},
            "thickness": 10,
            "outlinewidth": 0,
            "separatethousands": True,
        },
        "hoverongaps": False,
        "zmin": lowest - padding,
        "zmax": highest + padding,
        "reversescale": metric not in MORE_IS_BETTER,
    }
