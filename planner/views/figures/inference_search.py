"""A search for a serving deployment: the cheapest, and cost against each user's speed."""

from planner.studies.serving.result import FrontierPoint, Serving, ServingSearch
from planner.views.figures import colours, plots
from planner.views.figures.panel import DataTable, Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import figure
from planner.views.terminal.inference import usd
from planner.views.terminal.inference_search import HEADERS, ranking_rows, searched_words

REQUESTS = 1000


def panels(found: ServingSearch) -> list[Panel]:
    caption = f"Of {searched_words(found)}."
    ranking = Panel(
        "serving-ranking", "The cheapest deployments", caption, table=DataTable(HEADERS, ranking_rows(found))
    )
    return [_frontier_panel(found), ranking] if found.frontier else [ranking]


def _frontier_panel(found: ServingSearch) -> Panel:
    frontier = plots.scatter(
        "lines+markers",
        name="the cheapest at each speed",
        x=[point.served_tokens_per_s_per_user for point in found.frontier],
        y=[REQUESTS * point.usd_per_request for point in found.frontier],
        line={"color": colours.ACCENT},
        **plots.hover([_tooltip(point) for point in found.frontier]),
    )
    traces = [frontier, _marker(found.featured, "the cheapest" if found.best else "the closest", "circle-open")]
    if found.own:
        traces.append(_marker(found.own, "yours", "x-thin-open"))
    shapes, annotations = [], []
    if floor := found.featured.settings.get("min_tokens_per_s_per_user"):
        shapes.append(plots.vertical_line(floor, colours.ALARM))
        annotations.append(plots.vertical_line_label(" floor", floor, colours.ALARM, at_top=True))
    if list_usd := found.featured.cost.list_usd_per_request:
        speeds = [0, found.frontier[-1].served_tokens_per_s_per_user]
        line = {"color": colours.BASELINE, "dash": "dot"}
        traces.append(
            plots.scatter(
                "lines", name="list price", x=speeds, y=[REQUESTS * list_usd] * 2, line=line, hoverinfo="skip"
            )
        )
    chart = plots.chart(
        traces,
        x_axis=plots.axis("tokens/s per user", rangemode="tozero"),
        y_axis=plots.axis("US dollars for 1,000 requests", type="log", dtick="D2", tickformat="~g"),
        showlegend=True,
        shapes=shapes,
        annotations=annotations,
    )
    caption = (
        "Over the batches of the cheapest deployments and of the fastest, so another floor may have a cheaper one. "
        "Hover for a point's keys."
    )
    return Panel("serving-frontier", "Cost against each user's speed", caption, chart)


def _marker(serving: Serving, name: str, symbol: str) -> Spec:
    return plots.scatter(
        "markers",
        name=name,
        x=[serving.served_tokens_per_s_per_user],
        y=[REQUESTS * serving.cost.usd_per_request],
        marker={"color": colours.INK, "symbol": symbol, "size": 13, "line": {"width": 2}},
        hoverinfo="skip",
    )


def _tooltip(point: FrontierPoint) -> str:
    keys = " ".join(f"{key.removeprefix('inference.')}={value}" for key, value in point.changes.items())
    return (
        f"{keys}<br>{figure(point.served_tokens_per_s_per_user)} tokens/s per user<br>"
        f"{usd(REQUESTS * point.usd_per_request)} for 1,000 requests<br>"
        f"{usd(point.usd_per_million_output)} per million out"
    )
