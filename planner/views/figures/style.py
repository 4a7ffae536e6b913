"""The pieces of a page, one colour for each thing, and what all figures share."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Spec = dict[str, Any]

INK, MUTED, RULE, ACCENT, ALARM = "#1c2733", "#5d6b7a", "#e6eaef", "#0072b2", "#b3400a"
# After the palettes of Okabe and Ito and of Paul Tol. A test keeps those that meet in a figure apart for every eye.
TIME = {
    "compute": "#0072b2",
    "backward": "#1f2466",
    "recompute": "#88ccee",
    "host": "#161616",
    "bubble": "#dddddd",
    "optimizer": "#882255",
    "tp": "#eedd55",
    "cp": "#44aa99",
    "ep": "#c44e00",
    "pp": "#b58cf0",
    "dp": "#e69f00",
}
MEMORY = {
    "weights": "#5544aa",
    "gradients": "#ee8899",
    "optimizer": TIME["optimizer"],
    "activations": "#999933",
    "gathered": "#9cf0c8",
    "buffers": "#117733",
    "runtime": "#6b7785",
    "slack": "#bcc6d6",
}
SERIES = ("#0072b2", "#e69f00", "#44aa99", "#882255", "#88ccee", "#161616")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "pentagon")
DECADES = {"tickvals": [m * 10.0**e for e in range(-5, 10) for m in (1, 2, 5)], "tickformat": ",~r"}
BASELINE = "#9aa5b1"
FONT = '-apple-system, BlinkMacSystemFont, "Segoe UI", Roboto, "Liberation Sans", Arial, sans-serif'


class Card(NamedTuple):
    """A headline figure. `tone` and `trend` are "good", "bad" or empty."""

    id: str
    label: str
    value: str
    note: str
    tone: str = ""
    change: str = ""
    trend: str = ""


class DataTable(NamedTuple):
    """A header that starts with ">" marks a column of numbers. `links` has an address for each row, or none."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    links: Sequence[str] = ()


@dataclass(frozen=True)
class Panel:
    id: str
    title: str
    caption: str = ""
    figure: Spec | None = None
    table: DataTable | None = None
    code: str = ""
    folded: bool = False
    download: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[tuple[str, str]] = ()
    wide: bool = True


def literal(text: object) -> str:
    """Plotly reads tags in its labels, so users' text is escaped."""
    return html.escape(str(text), quote=False)


def tint(colour: str, strength: float) -> str:
    """The colour thinned with white."""
    return "#" + "".join(f"{round(255 - (255 - part) * strength):02x}" for part in bytes.fromhex(colour[1:]))


def axis(title: str = "", **more: Any) -> Spec:
    lines = {"gridcolor": RULE, "linecolor": RULE, "zeroline": False, "automargin": True, "ticks": ""}
    lines |= {"separatethousands": True, "ticklabelstandoff": 2}
    return {"title": {"text": title, "standoff": 8, "font": {"size": 12, "color": MUTED}}, **lines, **more}


def rows_axis(labels: Sequence[str], **more: Any) -> Spec:
    """Row 0 is at the top. Rows are numbered, so that two with one label stay apart."""
    ticks: Spec = {"tickvals": list(range(len(labels))), "ticktext": list(labels), "ticklabelstandoff": 6}
    return axis(range=[len(labels) - 0.5, -0.5], showgrid=False, fixedrange=True, **ticks) | more


def chart(traces: Sequence[Spec], x: Spec, y: Spec, height: int = 320, **more: Any) -> Spec:
    layout = {
        "height": height,
        "margin": {"l": 56, "r": 16, "t": 30 if more.get("showlegend") else 20, "b": 44},
        "font": {"family": FONT, "size": 12, "color": INK},
        "hoverlabel": {"bgcolor": "white", "bordercolor": MUTED, "font": {"color": INK}, "align": "left"},
        "hovermode": "closest",
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": False,
        "xaxis": x,
        "yaxis": y,
    }
    return {"data": list(traces), "layout": layout | more}


def rule(direction: str, value: float, colour: str = INK, dash: str = "dash") -> Spec:
    """A line across the whole plot, at a value of "x" or "y"."""
    other = "y" if direction == "x" else "x"
    ends = {f"{direction}0": value, f"{direction}1": value, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper"}
    return {"type": "line", "line": {"color": colour, "width": 1.5, "dash": dash}, **ends}


def note(text: str, x: float, y: float, **more: Any) -> Spec:
    return {"text": text, "x": x, "y": y, "showarrow": False, "xanchor": "left", "yanchor": "bottom", **more}


def hover(texts: Sequence[Any]) -> Spec:
    return {"hovertext": list(texts), "hoverinfo": "text"}


def cells(colours: Sequence[str]) -> Spec:
    """A heat map whose values are indices into `colours`."""
    scale = [[(i + edge) / len(colours), colour] for i, colour in enumerate(colours) for edge in (0, 1)]
    limits = {"zmin": -0.5, "zmax": len(colours) - 0.5}
    return {"type": "heatmap", "colorscale": scale, "showscale": False, "hoverongaps": False, **limits}


def row_bars(values: list[float], colours: list[str] | str, labels: list[str], **more: object) -> Spec:
    text = {"text": labels, "textposition": "outside", "cliponaxis": False, "constraintext": "none"}
    shape = {"type": "bar", "orientation": "h", "width": 0.56, "marker": {"color": colours}}
    return {"x": values, "y": list(range(len(values))), **shape, **text, **hover(labels), **more}
