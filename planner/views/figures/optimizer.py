"""The optimizer step: its own timeline, its time at other expert shard widths, and Muon's matrices."""

from math import log10

from planner.engine.record import MAIN, Span
from planner.sim.result import Result
from planner.studies.step.details_result import AtWidth
from planner.views.figures import colours, plots
from planner.views.figures.exposure import Exposure
from planner.views.figures.headline import fit_words
from planner.views.figures.panel import DataTable, Panel
from planner.views.figures.plots import Spec
from planner.views.figures.timeline import span_row
from planner.views.format.text import data, flops, seconds
from planner.views.terminal.run import OPTIMIZERS

PUBLISHED_MUON_S = 0.2  # cursor.com/blog/composer-2-5, for the 1T model, with no GPU count or mesh
MS_PER_S = 1000
TIMELINE_ROWS = ("Newton-Schulz", "momentum, update", "GPU waits", "all-to-all", "other transfers")


def timeline_panel(result: Result, spans: list[Span]) -> Panel:
    """`spans` are those of the rank that finishes the optimizer step last."""
    step = result.optimizer
    rows = _spans_by_row(spans)
    exposure = Exposure(spans)
    traces = [span_row(row, name, rows[name], exposure, units_per_s=MS_PER_S) for row, name in enumerate(rows)]
    chart = plots.chart(
        traces,
        x_axis=plots.axis("time in the optimizer step (ms)", range=[0, MS_PER_S * step.time_s]),
        y_axis=plots.row_axis(list(rows)),
        height_px=70 + 34 * len(rows),
    )
    caption = (
        f"The busiest GPU computes for {seconds(step.compute_s)} "
        f"and communicates for {seconds(step.communication_s)}, "
        f"in {seconds(step.time_s)}. Drag to zoom."
    )
    return Panel("update", f"The {OPTIMIZERS[step.name]} step", caption, chart)


def _spans_by_row(spans: list[Span]) -> dict[str, list[Span]]:
    """Those of `TIMELINE_ROWS` that have any spans, in that order."""
    rows: dict[str, list[Span]] = {name: [] for name in TIMELINE_ROWS}
    for span in spans:
        rows[_row_name(span)].append(span)
    return {name: row_spans for name, row_spans in rows.items() if row_spans}


def _row_name(span: Span) -> str:
    if span.stream != MAIN:
        if "all-to-all" in span.name:
            return "all-to-all"
        return "other transfers"
    if span.name.startswith("newton-schulz"):
        return "Newton-Schulz"
    if span.account == "waiting":
        return "GPU waits"
    return "momentum, update"


def shard_widths_panel(result: Result, widths: dict[int, AtWidth]) -> Panel:
    """`widths` has the optimizer step and the memory at each expert shard width."""
    is_muon = result.optimizer.name == "muon"
    times_in_view_s = [at.step.time_s for at in widths.values()]
    if is_muon:
        times_in_view_s.append(PUBLISHED_MUON_S)
    log_range = [log10(min(times_in_view_s)) - 0.2, log10(max(times_in_view_s)) + 0.2]

    x_axis = plots.axis("expert shard width (GPUs)", type="log", tickvals=list(widths), tickformat=",", fixedrange=True)
    y_axis = plots.axis("time (s)", type="log", range=log_range, **plots.LOG_TICKS, fixedrange=True)
    traces = [_width_curve(widths), _own_width_marker(result)]
    if too_large := {width: at for width, at in widths.items() if not at.fits}:
        traces.append(_too_large_markers(too_large))
    chart = plots.chart(traces, x_axis, y_axis, height_px=300, showlegend=True)
    caption = "The same GPUs at other widths." if too_large else "The same GPUs at other widths, all of which fit."
    if is_muon:
        chart["layout"] |= _published_line()
        caption += (
            f" Cursor gives {PUBLISHED_MUON_S} s for its 1T model, with no GPU count: a check, and not a fitted point."
        )
    return Panel("widths", "Optimizer time against expert shard width", caption, chart)


def _points(widths: dict[int, AtWidth]) -> Spec:
    tooltips = [
        f"{width:,} wide: {seconds(step.time_s)}<br>"
        f"{seconds(step.compute_s)} computing, {seconds(step.communication_s)} communicating<br>"
        f"needs {needed_gib:,.1f} GiB, and {fit_words(fits)}"
        for width, (step, needed_gib, fits) in widths.items()
    ]
    return {"x": list(widths), "y": [at.step.time_s for at in widths.values()], **plots.hover(tooltips)}


def _width_curve(widths: dict[int, AtWidth]) -> Spec:
    line = {"color": colours.TIME["optimizer"]}
    return plots.scatter("lines+markers", name="optimizer step", line=line, marker={"size": 8}, **_points(widths))


def _too_large_markers(widths: dict[int, AtWidth]) -> Spec:
    marker = {"symbol": "x", "size": 13, "color": colours.ALARM}
    return plots.scatter("markers", name="does not fit", marker=marker, **_points(widths))


def _own_width_marker(result: Result) -> Spec:
    return {
        "type": "scatter",
        "name": "this layout",
        "marker": {"symbol": "circle-open", "size": 16, "color": colours.INK, "line": {"width": 2}},
        "x": [result.mesh.expert_shard],
        "y": [result.optimizer.time_s],
        "hoverinfo": "skip",
        "mode": "markers",
    }


def _published_line() -> Spec:
    """On a logarithmic axis, Plotly places a shape by its value but an annotation by the value's logarithm."""
    text = f"published for 1T: {PUBLISHED_MUON_S} s"
    return {
        "shapes": [plots.horizontal_line(PUBLISHED_MUON_S, colours.MUTED)],
        "annotations": [plots.horizontal_line_label(text, log10(PUBLISHED_MUON_S), colours.MUTED)],
    }


def matrices_panel(result: Result) -> Panel:
    rows = [
        [
            matrices.weights,
            f"{matrices.rows} × {matrices.columns}",
            f"{matrices.count:,}",
            f"{matrices.owned:,}",
            f"{matrices.tasks:,}",
            flops(matrices.ns_flops_per_gpu),
            seconds(matrices.ns_s),
            data(matrices.sent_bytes_per_gpu),
        ]
        for matrices in result.optimizer.matrices
    ]
    table = DataTable(["Weights", "Shape", ">Matrices", ">Owned", ">Tasks", ">Work", ">Time", ">Sent"], rows)
    caption = "Matrices are those of one shard group; the other columns are for its busiest GPU."
    return Panel("matrices", "Newton-Schulz by shape", caption, table=table)
