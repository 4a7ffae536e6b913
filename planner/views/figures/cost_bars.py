"""Costs side by side: a bar for each, made of its parts, with a whisker for its 80% interval."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from textwrap import wrap
from typing import NamedTuple

from planner.views.figures import colours, plots
from planner.views.figures.panel import Panel
from planner.views.figures.plots import Spec
from planner.views.format.costs import usd


class Bar(NamedTuple):
    """Dollars by part. A `remark`, such as "does not fit", follows the name."""

    name: str
    parts: Mapping[str, float]
    low: float
    high: float
    remark: str | None = None


def panel(panel_id: str, title: str, bars: Sequence[Bar], list_usd: float | None = None, wide: bool = True) -> Panel:
    """`list_usd` is a price, which is drawn as a line."""
    palette = dict(zip(dict.fromkeys(part for bar in bars for part in bar.parts), cycle(colours.SERIES)))
    traces = [_part(bars, part, colour) for part, colour in palette.items()]
    names = [f"{bar.name} ({bar.remark})" if bar.remark else bar.name for bar in bars]
    chart = plots.chart(
        [*traces, _whiskers(bars)],
        x_axis=plots.axis("dollars", rangemode="tozero", fixedrange=True, tickprefix="$"),
        y_axis=plots.row_axis([plots.escaped_lines(wrap(name, width=28, max_lines=2)) for name in names]),
        height_px=80 + 36 * len(bars),
        barmode="stack",
    )
    if list_usd:
        chart["layout"]["shapes"] = [plots.vertical_line(list_usd, colours.ALARM)]
        chart["layout"]["annotations"] = [
            plots.vertical_line_label("list price", list_usd, colours.ALARM, at_top=True, xanchor="center")
        ]
    legend = palette if len(palette) > 1 else {}
    return Panel(panel_id, title, "The whisker is the 80% interval.", chart, legend=legend, wide=wide)


def _part(bars: Sequence[Bar], part: str, colour: str) -> Spec:
    values = [bar.parts.get(part, 0.0) for bar in bars]
    return plots.horizontal_bars(
        width=0.55,
        name=plots.escape(part),
        marker={"color": colour},
        x=values,
        y=plots.row_numbers(values),
        **plots.hover([plots.escape(f"{part}: {usd(value)}") for value in values]),
    )


def _whiskers(bars: Sequence[Bar]) -> Spec:
    totals = [sum(bar.parts.values()) for bar in bars]
    pairs = list(zip(bars, totals, strict=True))
    return plots.scatter(
        "markers",
        marker={"color": colours.INK},
        error_x={
            "array": [bar.high - total for bar, total in pairs],
            "arrayminus": [total - bar.low for bar, total in pairs],
            "color": colours.INK,
            "thickness": 1,
        },
        x=totals,
        y=plots.row_numbers(bars),
        **plots.hover([f"{usd(total)} ({usd(bar.low)} to {usd(bar.high)})" for bar, total in pairs]),
    )
