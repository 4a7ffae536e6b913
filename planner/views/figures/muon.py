"""The optimizer step: its own timeline, and what a wider expert shard would do for it."""

from math import log10

from planner.engine.record import MAIN, Span
from planner.sim.result import OptimizerStep, Result
from planner.views.figures.style import (
    DECADES,
    INK,
    MUTED,
    TIME,
    DataTable,
    Panel,
    axis,
    chart,
    hover,
    note,
    rows_axis,
    rule,
)
from planner.views.figures.timeline import strip
from planner.views.format.text import data, flops, seconds
from planner.views.terminal.run import OPTIMIZERS

PUBLISHED_S = 0.2  # cursor.com/blog/composer-2-5, for the 1T model, with no GPU count or mesh
ROWS = ("Newton-Schulz", "momentum, update", "GPU waits", "all-to-all", "other transfers")


def _row(span: Span) -> str:
    if span.stream != MAIN:
        return ROWS[3] if "all-to-all" in span.name else ROWS[4]
    return ROWS[0] if span.name.startswith("newton-schulz") else ROWS[2] if span.account == "waiting" else ROWS[1]


def update_timeline(result: Result, spans: list[Span]) -> Panel:
    step = result.optimizer
    rows = {name: some for name in ROWS if (some := [span for span in spans if _row(span) == name])}
    traces = [strip(row, some, 1000) | {"name": name} for row, (name, some) in enumerate(rows.items())]
    x = axis("time in the optimizer step (ms)", range=[0, 1000 * step.time_s])
    caption = (
        f"The busiest GPU computes for {seconds(step.compute_s)} and communicates for {seconds(step.communication_s)}"
        f", in {seconds(step.time_s)}. Drag to zoom."
    )
    drawn = chart(traces, x, rows_axis(list(rows)), 70 + 34 * len(rows))
    return Panel("update", f"The {OPTIMIZERS[step.name]} step", caption, drawn)


def shard_widths(result: Result, steps: dict[int, OptimizerStep]) -> Panel:
    elapsed, muon = [step.time_s for step in steps.values()], result.optimizer.name == "muon"
    words = [
        f"{width:,} wide: {seconds(step.time_s)}<br>{seconds(step.compute_s)} computing, "
        f"{seconds(step.communication_s)} communicating"
        for width, step in steps.items()
    ]
    look = {"mode": "lines+markers", "line": {"color": TIME["optimizer"]}, "marker": {"size": 8}}
    traces = [{"type": "scatter", "name": "optimizer step", "x": list(steps), "y": elapsed, **look, **hover(words)}]
    here = {"x": [result.mesh.expert_shard], "y": [result.optimizer.time_s], "hoverinfo": "skip", "mode": "markers"}
    ring = {"symbol": "circle-open", "size": 16, "color": INK, "line": {"width": 2}}
    traces.append({"type": "scatter", "name": "this layout", "marker": ring, **here})
    shown = [log10(time) for time in (*elapsed, *[PUBLISHED_S] * muon)]
    x = axis("expert shard width (GPUs)", type="log", tickvals=list(steps), tickformat=",", fixedrange=True)
    y = axis("time (s)", type="log", range=[min(shown) - 0.2, max(shown) + 0.2], **DECADES)
    drawn = chart(traces, x, y | {"fixedrange": True}, 300, showlegend=True)
    caption = "The same GPUs at other widths; a narrow one may not fit in memory."
    if muon:
        mark = note(f"published for 1T: {PUBLISHED_S} s", 0, log10(PUBLISHED_S), xref="paper", font={"color": MUTED})
        drawn["layout"] |= {"shapes": [rule("y", PUBLISHED_S, MUTED)], "annotations": [mark]}
        caption += (
            f" Cursor gives {PUBLISHED_S} s for its 1T model, with no GPU count: a check, and not a fitted point."
        )
    return Panel("widths", "Optimizer time against expert shard width", caption, drawn)


def matrices(result: Result) -> Panel:
    rows = [
        [
            *(m.weights, f"{m.rows} × {m.columns}", f"{m.count:,}", f"{m.owned:,}", f"{m.tasks:,}"),
            *(flops(m.ns_flops_per_gpu), seconds(m.ns_s), data(m.sent_bytes_per_gpu)),
        ]
        for m in result.optimizer.matrices
    ]
    table = DataTable(["Weights", "Shape", ">Matrices", ">Owned", ">Tasks", ">Work", ">Time", ">Sent"], rows)
    caption = "Matrices are those of one shard group; the other columns are for its busiest GPU."
    return Panel("matrices", "Newton-Schulz by shape", caption, table=table)
