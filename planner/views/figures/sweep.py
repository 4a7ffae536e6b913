"""A sweep: curves along one key, and heat maps over two."""

from typing import Any, NamedTuple

from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.views.figures.style import (
    ALARM,
    BASELINE,
    SERIES,
    SYMBOLS,
    DataTable,
    Panel,
    Spec,
    axis,
    cells,
    chart,
    hover,
    literal,
    note,
    rule,
    tint,
)
from planner.views.format.settings import layout_text, value_text
from planner.views.format.text import plural
from planner.views.terminal.sweep import COLUMNS

MEASURES = {
    "tokens_per_s_per_gpu": ("Speed", "tokens/s/GPU"),
    "needed_gib": ("Memory", "needed on a GPU (GiB)"),
    "time_s": ("Step time", "step time (s)"),
    "optimizer_time_s": ("Optimizer step", "optimizer step (s)"),
    "usd_per_billion_tokens": ("Cost", "$ a billion tokens"),
    "days": ("Time to train", "days"),
}
MOST_ROWS, MOST_LABELLED = 300, 12


class SweepGrid(NamedTuple):
    """`best[j][i]` is the row at `x`'s value i and `y`'s value j: over any other keys, the fastest that fits."""

    x: str
    y: str | None
    best: list[list[SweepRow | None]]


def fastest(rows: list[SweepRow]) -> SweepRow | None:
    return max(rows, key=lambda row: (row.fits, row.figures.get("tokens_per_s_per_gpu", 0)), default=None)


def _numeric(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def _grid(sweep: Sweep) -> SweepGrid:
    """The GPU count goes along x if it varies, and otherwise the numbers with the most values."""
    over = sweep.over
    x, *rest = sorted(over, key=lambda k: (len(over[k]) < 2, k != "cluster.gpus", not _numeric(over[k]), -len(over[k])))
    y = next((key for key in rest if len(over[key]) > 1), None)
    places: list[list[list[SweepRow]]] = [[[] for _ in over[x]] for _ in (over[y] if y else [None])]
    for row in sweep.rows:
        places[over[y].index(row.point[y]) if y else 0][over[x].index(row.point[x])].append(row)
    return SweepGrid(x, y, [[fastest(rows) for rows in line] for line in places])


def point_words(row: SweepRow) -> str:
    return " ".join(f"{key}={value_text(value)}" for key, value in row.point.items())


def _words(row: SweepRow, measure: str) -> str:
    if not row.result:
        return f"{literal(point_words(row))}<br>illegal: see the table"
    value = f"{MEASURES[measure][1]}: {_shown(row, measure)}" + ("" if row.fits else "; does not fit")
    return "<br>".join(map(literal, (point_words(row), layout_text(row.result), value)))


def _shown(row: SweepRow, measure: str) -> str:
    return COLUMNS[measure][1](row.figures[measure]) if measure in row.figures else ""


def _named(key: str, values: list[Any]) -> Spec:
    """An axis with a place for each value, and at most a dozen labels."""
    places = list(range(0, len(values), (len(values) - 1) // MOST_LABELLED + 1))
    labels = [literal(value_text(values[place])[-24:]) for place in places]
    return axis(literal(key), tickvals=places, ticktext=labels, showgrid=False, range=[-0.5, len(values) - 0.5])


def _curves(sweep: Sweep, grid: SweepGrid, measure: str) -> Spec:
    values, traces = sweep.over[grid.x], []
    places = values if _numeric(values) else list(range(len(values)))
    for n, j in enumerate(range(0, len(grid.best), (len(grid.best) - 1) // len(SERIES) + 1)):
        found = sorted(((x, row) for x, row in zip(places, grid.best[j], strict=True) if row), key=lambda at: at[0])
        look = {"color": SERIES[n], "size": 8, "symbol": SYMBOLS[n]}
        name = literal(f"{grid.y.rpartition('.')[2]}={value_text(sweep.over[grid.y][j])}") if grid.y else ""
        xs, ys = [x for x, _ in found], [row.figures.get(measure) for _, row in found]
        fitting = [y if row.fits else None for y, (_, row) in zip(ys, found, strict=True)]
        both = {"type": "scatter", "x": xs, "legendgroup": name, **hover([_words(row, measure) for _, row in found])}
        mode = {"mode": "lines+markers" if _numeric(values) else "markers"}
        faint = {"line": {"color": SERIES[n], "dash": "dot", "width": 1}, "showlegend": False}
        traces.append(both | mode | faint | {"y": ys, "marker": look | {"symbol": f"{SYMBOLS[n]}-open"}})
        traces.append(both | mode | {"y": fitting, "name": name, "marker": look, "line": {"color": SERIES[n]}})
    x = _named(grid.x, values)
    if _numeric(values):
        ticks = {"tickvals": values, "ticktext": list(map(value_text, values))} if len(values) <= 8 else {}
        x = axis(literal(grid.x), type="log" if 0 < 4 * min(values) <= max(values) else "linear", **ticks)
    drawn = chart(traces, x, axis(MEASURES[measure][1], rangemode="tozero"), showlegend=bool(grid.y))
    capacities = list({row.figures["capacity_gib"] for row in sweep.rows if row.result})
    if measure == "needed_gib" and len(capacities) == 1:
        mark = note("capacity", 1, capacities[0], xref="paper", xanchor="right", font={"color": ALARM})
        drawn["layout"] |= {"shapes": [rule("y", capacities[0], ALARM)], "annotations": [mark]}
    return drawn


def _range(values: list[Any], measure: str) -> Spec:
    """Brighter is better, and the scale spans at least a tenth, so that a small difference looks small."""
    low, high = min(values, default=0), max(values, default=0)
    pad = max(0, 0.1 * high - (high - low)) / 2
    return {"zmin": low - pad, "zmax": high + pad, "reversescale": measure != "tokens_per_s_per_gpu"}


def _heat_map(sweep: Sweep, grid: SweepGrid, measure: str) -> Spec:
    assert grid.y
    xs, ys = sweep.over[grid.x], sweep.over[grid.y]
    shared = {"xgap": 2, "ygap": 2} if max(len(xs), len(ys)) <= 40 else {}
    shared |= hover([[_words(row, measure) if row else "" for row in line] for line in grid.best])
    traces = []
    for fits in (True, False):
        rows = [[row if row and row.fits == fits else None for row in line] for line in grid.best]
        z = [[row and (row.figures.get(measure) if fits else int(not row.result)) for row in line] for line in rows]
        text = [[(_shown(row, measure) or "illegal") if row else "" for row in line] for line in rows]
        bar = {
            "title": {"text": MEASURES[measure][1], "side": "right", "font": {"size": 12}},
            "thickness": 10,
            "outlinewidth": 0,
            "separatethousands": True,
        }
        scale: Spec = {"type": "heatmap", "colorscale": "Viridis", "colorbar": bar, "hoverongaps": False}
        scale |= _range([value for line in z for value in line if value is not None], measure)
        labels = {"text": text, "texttemplate": "%{text}"} if len(xs) <= 8 and len(ys) <= MOST_LABELLED else {}
        if any(any(line) for line in rows):
            traces.append(
                (scale if fits else cells([tint(BASELINE, 0.6), tint(BASELINE, 0.12)])) | shared | labels | {"z": z}
            )
    return chart(traces, _named(grid.x, xs), _named(grid.y, ys), 90 + 30 * min(max(len(ys), 5), MOST_LABELLED))


def sections(sweep: Sweep) -> dict[str, list[Panel]]:
    known = {name for row in sweep.rows for name in row.figures}
    measures, grid = [name for name in MEASURES if name in known], _grid(sweep)
    others = [key for key, values in sweep.over.items() if key not in grid[:2] and len(values) > 1]
    chosen = f" Each is the best over {', '.join(others)}." if others else ""
    some = f" Not every {grid.y} is drawn." * (len(grid.best) > len(SERIES))
    hollow, grey = (
        f"A hollow point does not fit.{chosen}{some}",
        f"Brighter is better; a grey cell does not fit or is illegal.{chosen}",
    )
    return {
        "Curves": [Panel(f"curve-{m}", MEASURES[m][0], hollow, _curves(sweep, grid, m), wide=False) for m in measures],
        "Heat maps": [
            Panel(f"map-{m}", MEASURES[m][0], grey, _heat_map(sweep, grid, m), wide=False) for m in measures if grid.y
        ],
        "Rows": [_rows(sweep, measures)],
    }


def _rows(sweep: Sweep, measures: list[str]) -> Panel:
    rows = [
        [
            *(value_text(row.point[key]) for key in sweep.over),
            "yes" if row.fits else "no" if row.result else "illegal",
            *(_shown(row, measure) for measure in measures),
            row.error or (layout_text(row.result) if sweep.search and row.result else ""),
        ]
        for row in sweep.rows[:MOST_ROWS]
    ]
    table = DataTable([*sweep.over, "Fits", *(f">{COLUMNS[measure][0]}" for measure in measures), ""], rows)
    cut = f"The first {MOST_ROWS}; --output writes them all." * (len(sweep.rows) > MOST_ROWS)
    return Panel("rows", plural(len(sweep.rows), "point"), cut, table=table)
