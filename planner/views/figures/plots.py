"""Building blocks for Plotly figures, so that all of them look alike.

A function's further keyword arguments are Plotly's own properties, and override the defaults.
"""

import html
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from planner.views.figures import colours

Spec = dict[str, Any]
"""A Plotly figure, or a part of one such as a trace or an axis."""

FONT = '-apple-system, BlinkMacSystemFont, "Segoe UI", Roboto, "Liberation Sans", Arial, sans-serif'
MEMORY_AXIS_TITLE = "memory on the fullest GPU (GiB)"
# Ticks at 1, 2, 5, 10, 20 and so on, for a logarithmic axis.
LOG_TICKS = {
    "tickvals": [digit * 10.0**exponent for exponent in range(-5, 10) for digit in (1, 2, 5)],
    "tickformat": ",~r",
}


def escape(text: object) -> str:
    """Plotly reads HTML tags in its labels, so any text from a user must pass through here."""
    return html.escape(str(text), quote=False)


def escaped_lines(lines: Iterable[str]) -> str:
    return "<br>".join(escape(line) for line in lines)


def chart(traces: Sequence[Spec], x_axis: Spec, y_axis: Spec, height_px: int = 320, **layout: Any) -> Spec:
    """A whole figure."""
    top_margin_px = 30 if layout.get("showlegend") else 20
    defaults = {
        "height": height_px,
        "margin": {"l": 56, "r": 16, "t": top_margin_px, "b": 44},
        "font": {"family": FONT, "size": 12, "color": colours.INK},
        "hoverlabel": {
            "bgcolor": "white",
            "bordercolor": colours.MUTED,
            "font": {"color": colours.INK},
            "align": "left",
        },
        "hovermode": "closest",
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": False,
        "xaxis": x_axis,
        "yaxis": y_axis,
    }
    return {"data": list(traces), "layout": defaults | layout}


def axis(title: str = "", **properties: Any) -> Spec:
    return {
        "title": {"text": title, "standoff": 8, "font": {"size": 12, "color": colours.MUTED}},
        "gridcolor": colours.GRID,
        "linecolor": colours.GRID,
        "zeroline": False,
        "automargin": True,
        "ticks": "",
        "separatethousands": True,
        "ticklabelstandoff": 2,
        **properties,
    }


def row_axis(labels: Sequence[str], **properties: Any) -> Spec:
    """A y axis of labelled rows, with row 0 at the top. Rows are numbered, so that two with one label stay apart."""
    rows = axis(
        range=[len(labels) - 0.5, -0.5],
        showgrid=False,
        fixedrange=True,
        tickvals=row_numbers(labels),
        ticktext=list(labels),
        ticklabelstandoff=6,
    )
    return rows | properties


def row_numbers(rows: Sequence[object]) -> list[int]:
    """The y values that put one item in each row of a `row_axis`."""
    return list(range(len(rows)))


def scatter(mode: str, **properties: Any) -> Spec:
    return {"type": "scatter", "mode": mode, **properties}


def horizontal_bars(**properties: Any) -> Spec:
    return {"type": "bar", "orientation": "h", **properties}


def labelled_bars(values: list[float], colour: list[str] | str, labels: list[str], **properties: Any) -> Spec:
    """A bar in each row of a `row_axis`, with its label at its end. `colour` is for all bars, or one for each."""
    return {
        "x": values,
        "y": row_numbers(values),
        **horizontal_bars(width=0.56, marker={"color": colour}),
        "text": labels,
        "textposition": "outside",
        "cliponaxis": False,
        "constraintext": "none",
        **hover(labels),
        **properties,
    }


def waterfall_starts(sizes: Sequence[float]) -> list[float]:
    """Where each bar starts, if it starts where the one before it ends."""
    return [0, *accumulate(sizes[:-1])]


def indexed_heat_map(palette: Sequence[str]) -> Spec:
    """A heat map, still without its data, whose values are indices into `palette`."""
    scale = []
    for index, colour in enumerate(palette):
        scale.append([index / len(palette), colour])
        scale.append([(index + 1) / len(palette), colour])
    return {
        "type": "heatmap",
        "colorscale": scale,
        "showscale": False,
        "hoverongaps": False,
        "zmin": -0.5,
        "zmax": len(palette) - 0.5,
    }


def hover(texts: Sequence[Any]) -> Spec:
    """The properties that give each point of a trace its own tooltip."""
    return {"hovertext": list(texts), "hoverinfo": "text"}


def vertical_line(x: float, colour: str, dash: str = "dash") -> Spec:
    return _line(colour, dash, x0=x, x1=x, y0=0, y1=1, yref="paper")


def horizontal_line(y: float, colour: str, dash: str = "dash") -> Spec:
    return _line(colour, dash, y0=y, y1=y, x0=0, x1=1, xref="paper")


def _line(colour: str, dash: str, **ends: Any) -> Spec:
    return {"type": "line", "line": {"color": colour, "width": 1.5, "dash": dash}, **ends}


def annotation(text: str, x: float, y: float, **properties: Any) -> Spec:
    return {
        "text": text,
        "x": x,
        "y": y,
        "showarrow": False,
        "xanchor": "left",
        "yanchor": "bottom",
        **properties,
    }


def vertical_line_label(text: str, x: float, colour: str, *, at_top: bool, xanchor: str = "left") -> Spec:
    """The label of a `vertical_line`, above the plot or at its foot."""
    y = 1 if at_top else 0
    return annotation(text, x, y, xanchor=xanchor, yref="paper", font={"color": colour})


def horizontal_line_label(text: str, y: float, colour: str, *, side: str = "left") -> Spec:
    """The label of a `horizontal_line`, at its "left" or "right" end."""
    x = {"left": 0, "right": 1}[side]
    return annotation(text, x, y, xanchor=side, xref="paper", font={"color": colour})
