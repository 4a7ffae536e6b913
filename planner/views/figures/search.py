"""A layout search: speed against memory, and the best layouts."""

from collections.abc import Callable, Sequence

from planner.sim.result import Result
from planner.studies.search.result import SearchResult
from planner.views.figures import colours, plots
from planner.views.figures.panel import DataTable, Panel, labelled_notes
from planner.views.figures.plots import Spec
from planner.views.format.phrases import interval
from planner.views.format.settings import layout_words
from planner.views.format.text import figure, plural, seconds

AddressOf = Callable[[Result], str]
"""Gives the dashboard address that loads a layout. A report has no addresses."""

TOO_LARGE_MARKER = {"color": colours.MUTED, "symbol": "x-thin-open", "size": 8}
FITTING_MARKER = {"color": colours.tint(colours.ACCENT, 0.4), "size": 8}
FRONTIER_MARKER = {"color": colours.ACCENT, "size": 8, "symbol": "diamond"}
BEST_MARKER = {"color": colours.ACCENT, "symbol": "star", "size": 17}
CURRENT_MARKER = {"color": colours.INK, "symbol": "circle-open", "size": 20, "line": {"width": 2}}


def panels(search: SearchResult, address_of: AddressOf | None = None, current: Result | None = None) -> list[Panel]:
    """`current` is a layout to mark among those that were simulated."""
    shown = []
    if search.fixes:
        shown.append(Panel("fixes", "What would make it fit", notes=labelled_notes("Fix", search.fixes)))
    if search.results:
        shown.append(_speed_against_memory_panel(search, address_of, current))
    shown.append(_best_layouts_panel(search, address_of))
    return shown


def _speed_against_memory_panel(search: SearchResult, address_of: AddressOf | None, current: Result | None) -> Panel:
    traces = _search_traces(search, address_of)
    if current:
        ring = _points("the scenario's layout", [current], CURRENT_MARKER, address_of=None)
        ring["hoverinfo"] = "skip"
        traces.append(ring)

    capacity_gib = search.results[0].memory.capacity_gib
    capacity_label = plots.vertical_line_label(
        f"capacity {capacity_gib:,.1f}", capacity_gib, colours.ALARM, at_top=False, xanchor="right"
    )
    chart = plots.chart(
        traces,
        x_axis=plots.axis("memory needed on the fullest GPU (GiB)"),
        y_axis=plots.axis("tokens/s/GPU", tickformat=","),
        height_px=380,
        showlegend=True,
        shapes=[plots.vertical_line(capacity_gib, colours.ALARM)],
        annotations=[capacity_label],
    )
    hint = "Click a point to load its layout." if address_of else "Hover over a point for its layout."
    caption = f"{plural(search.screened, 'layout')} screened, and {search.simulated:,} simulated. {hint}"
    return Panel("search", "Speed against memory", caption, chart)


def _search_traces(search: SearchResult, address_of: AddressOf | None) -> list[Spec]:
    """Every layout that was simulated, the Pareto frontier, and the winner. A trace with no points is left out."""
    too_large = [result for result in search.results if not result.fits]
    fitting = [result for result in search.results if result.fits]
    frontier = sorted(search.tradeoff, key=lambda result: result.memory.needed_gib)
    frontier_trace = _points("fastest for its memory", frontier, FRONTIER_MARKER, address_of)
    frontier_trace["mode"] = "lines+markers"
    frontier_trace["line"] = {"color": colours.ACCENT, "width": 1.5, "shape": "hv"}
    traces = [
        _points("does not fit", too_large, TOO_LARGE_MARKER, address_of),
        _points("fits", fitting, FITTING_MARKER, address_of),
        frontier_trace,
        _points("best", search.best[:1], BEST_MARKER, address_of),
    ]
    return [trace for trace in traces if trace["x"]]


def _points(name: str, results: Sequence[Result], marker: Spec, address_of: AddressOf | None) -> Spec:
    trace = plots.scatter(
        "markers",
        name=name,
        marker=marker,
        x=[result.memory.needed_gib for result in results],
        y=[result.step.tokens_per_s_per_gpu for result in results],
        **plots.hover([_tooltip(result) for result in results]),
    )
    if address_of:
        trace["customdata"] = [address_of(result) for result in results]
    return trace


def _tooltip(result: Result) -> str:
    return (
        f"{layout_words(result)}<br>"
        f"{figure(result.step.tokens_per_s_per_gpu)} tokens/s/GPU, {seconds(result.step.time_s)} a step<br>"
        f"needs {result.memory.needed_gib:,.1f} GiB"
    )


def _best_layouts_panel(search: SearchResult, address_of: AddressOf | None) -> Panel:
    if search.best:
        title = "The best layouts"
        results = search.best
    elif search.closest:
        title = "Nothing fits; the closest layout"
        results = [search.closest]
    else:
        title = "Nothing fits"
        results = []
    links = []
    if address_of:
        links = [address_of(result) for result in results]
    headers = ["Layout", ">Step", ">80% interval", ">Tokens/s/GPU", ">MFU", ">Needs"]
    table = DataTable(headers, [_table_row(result) for result in results], links)
    return Panel("best", title, _ranking_caveats(search), table=table, notes=labelled_notes("Note", search.notes))


def _table_row(result: Result) -> list[str]:
    step = result.step
    return [
        layout_words(result),
        seconds(step.time_s),
        interval(step),
        figure(step.tokens_per_s_per_gpu),
        f"{step.mfu:.1%}",
        f"{result.memory.needed_gib:,.1f} GiB",
    ]


def _ranking_caveats(search: SearchResult) -> str:
    """The memory limit, and how far the order of the layouts can be trusted."""
    headroom = search.scenario.search.headroom
    sentences = [f"A layout may need {search.limit_gib:,.1f} GiB, which leaves {headroom:.0%} headroom."]
    if search.too_close:
        sentences.append(f"The first {search.too_close + 1} are too close to call: time them on the cluster.")
    if search.best and search.own:
        if search.own.fits:
            sentences.append(f"The scenario's own layout takes {seconds(search.own.step.time_s)}.")
        else:
            sentences.append("The scenario's own layout does not fit.")
    if search.unexplored:
        others = plural(search.unexplored, "other")
        sentences.append(f"Bounds do not rule out {others}; a larger search.budget simulates more.")
    return " ".join(sentences)
