"""A layout search: its tables, and speed against memory."""

from collections.abc import Sequence

from planner.sim.result import Result
from planner.studies.search.result import SearchResult
from planner.views.figures import colours, plots
from planner.views.figures.panel import DataTable, Panel, labelled_notes
from planner.views.figures.plots import Spec
from planner.views.figures.search_tables import AddressOf, SearchTables
from planner.views.format.search import change_rows, effort_text, nothing_fits
from planner.views.format.settings import layout_words
from planner.views.format.text import figure, plural, seconds

TOO_LARGE_MARKER = {"color": colours.MUTED, "symbol": "x-thin-open", "size": 8}
FITTING_MARKER = {"color": colours.tint(colours.ACCENT, 0.4), "size": 8}
FRONTIER_MARKER = {"color": colours.ACCENT, "size": 8, "symbol": "diamond"}
BEST_MARKER = {"color": colours.ACCENT, "symbol": "star", "size": 17}
CURRENT_MARKER = {"color": colours.INK, "symbol": "circle-open", "size": 20, "line": {"width": 2}}


def panels(
    search: SearchResult,
    address_of: AddressOf | None = None,
    current: Result | None = None,
    command: Sequence[str] = (),
) -> list[Panel]:
    """`current` is a layout to mark among those that were simulated, and `command` the words that gave the answer."""
    chart = [_speed_against_memory_panel(search, address_of, current)] if search.results else []
    if search.best:
        tables = SearchTables(search, address_of)
        layouts = [tables.best(), *tables.targets(command), *chart, *tables.smaller()]
        return [tables.conclusion(), *layouts, *tables.trials()]
    fixes = [Panel("fixes", "What would make it fit", notes=labelled_notes("Fix", search.fixes))]
    return [*(fixes if search.fixes else []), *chart, _closest_panel(search, address_of)]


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


def _closest_panel(search: SearchResult, address_of: AddressOf | None) -> Panel:
    notes = change_rows(search) + labelled_notes("Note", search.notes)
    closest = search.closest
    if closest is None:
        return Panel("best", nothing_fits(search), effort_text(search), notes=notes)
    row = [layout_words(closest), seconds(closest.step.time_s), f"{closest.memory.needed_gib:,.1f} GiB"]
    table = DataTable(["Layout", ">Step", ">Needs"], [row], [address_of(closest)] if address_of else [])
    title = f"{nothing_fits(search)}; the closest layout"
    return Panel("best", title, effort_text(search), table=table, notes=notes)
