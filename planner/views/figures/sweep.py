"""A sweep's sections: curves along one key, heat maps over two, and a table of its points."""

from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.views.figures import colours, sweep_charts
from planner.views.figures.panel import DataTable, Panel
from planner.views.figures.sweep_charts import METRIC_TITLES, SweepGrid
from planner.views.format import costs
from planner.views.format.settings import value_text
from planner.views.format.text import plural
from planner.views.terminal.sweep import COLUMNS, SHOWN, row_remark

MAX_TABLE_ROWS = 300


def sections(sweep: Sweep) -> dict[str, list[Panel]]:
    """A curve and a heat map for each metric that the sweep has. With one key that varies, there are no heat maps."""
    available = {metric for row in sweep.rows for metric in row.figures}
    metrics = [metric for metric in METRIC_TITLES if metric in available and metric in SHOWN[sweep.of]]
    grid = _grid(sweep)

    hidden_keys = [key for key in _varying_keys(sweep) if key not in (grid.x_key, grid.y_key)]
    curve_caption = "A hollow point does not fit."
    map_caption = "Brighter is better; a grey cell does not fit or is illegal."
    if sweep.of != "run":
        curve_caption = "A hollow point is not feasible: the table says why."
        map_caption = "Brighter is better; a grey cell is not feasible."
    if hidden_keys:
        best_over = f" Each is the best over {', '.join(hidden_keys)}."
        curve_caption += best_over
        map_caption += best_over
    if len(grid.best) > len(colours.SERIES):
        curve_caption += f" Not every {grid.y_key} is drawn."

    curves = []
    heat_maps = []
    for metric in metrics:
        title = METRIC_TITLES[metric].panel
        chart = sweep_charts.curves(sweep, grid, metric)
        curves.append(Panel(f"curve-{metric}", title, curve_caption, chart, wide=False))
        if grid.y_key:
            chart = sweep_charts.heat_map(sweep, grid, metric)
            heat_maps.append(Panel(f"map-{metric}", title, map_caption, chart, wide=False))
    in_table = metrics if sweep.of == "run" else [metric for metric in SHOWN[sweep.of] if metric in available]
    return {"Curves": curves, "Heat maps": heat_maps, "Rows": [_table_panel(sweep, in_table)]}


def fastest(rows: list[SweepRow]) -> SweepRow | None:
    """The row with the highest throughput per GPU. Any row that fits comes before one that does not."""
    return max(rows, key=lambda row: (row.fits, row.figures.get("tokens_per_s_per_gpu", 0)), default=None)


def _varying_keys(sweep: Sweep) -> list[str]:
    return [key for key, values in sweep.over.items() if len(values) > 1]


def _axis_keys(sweep: Sweep) -> tuple[str, str | None]:
    """The keys for the x and y axes. The GPU count is preferred, then numeric keys, then those with the most values."""

    def preference(key: str) -> tuple[bool, bool, int]:
        values = sweep.over[key]
        return key == "cluster.gpus", sweep_charts.all_numbers(values), len(values)

    varying = sorted(_varying_keys(sweep), key=preference, reverse=True)
    if len(varying) >= 2:
        return varying[0], varying[1]
    if varying:
        return varying[0], None
    return max(sweep.over, key=preference), None


def _grid(sweep: Sweep) -> SweepGrid:
    x_key, y_key = _axis_keys(sweep)
    x_values = sweep.over[x_key]
    y_count = len(sweep.over[y_key]) if y_key else 1
    cells: list[list[list[SweepRow]]] = [[[] for _ in x_values] for _ in range(y_count)]
    for row in sweep.rows:
        x_index = x_values.index(row.point[x_key])
        y_index = sweep.over[y_key].index(row.point[y_key]) if y_key else 0
        cells[y_index][x_index].append(row)
    best_of = fastest if sweep.of == "run" else costs.cheapest
    best = [[best_of(cell) for cell in line] for line in cells]
    return SweepGrid(x_key, y_key, best)


def _table_panel(sweep: Sweep, metrics: list[str]) -> Panel:
    headers = [*sweep.over, "Fits"]
    for metric in metrics:
        header, _ = COLUMNS[metric]
        headers.append(f">{header}")
    headers.append("")
    rows = [_table_row(sweep, row, metrics) for row in sweep.rows[:MAX_TABLE_ROWS]]
    caption = ""
    if len(sweep.rows) > MAX_TABLE_ROWS:
        caption = f"The first {MAX_TABLE_ROWS}; --output writes them all."
    return Panel("rows", plural(len(sweep.rows), "point"), caption, table=DataTable(headers, rows))


def _table_row(sweep: Sweep, row: SweepRow, metrics: list[str]) -> list[str]:
    values = [value_text(row.point[key]) for key in sweep.over]
    numbers = [sweep_charts.metric_text(row, metric) for metric in metrics]
    return [*values, _fit_cell(row), *numbers, row_remark(sweep, row)]


def _fit_cell(row: SweepRow) -> str:
    if not row.result:
        return "illegal"
    if row.fits:
        return "yes"
    return "no"
