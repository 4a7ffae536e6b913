"""A step along time: its streams and stages, and its memory."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from planner.engine.record import MAIN, Span
from planner.sim.lanes import OPTIMIZER_ACCOUNT, OPTIMIZER_STREAM, Lane
from planner.sim.result import GIB, LIVE_MEMORY, Result
from planner.views.figures.style import (
    ALARM,
    MEMORY,
    MUTED,
    TIME,
    Panel,
    Spec,
    axis,
    cells,
    chart,
    note,
    rows_axis,
    rule,
    tint,
)
from planner.views.format.text import seconds

PASSES = "schedule"
MOST_LANES, PIXELS = 64, 600
COLOURS = TIME | {"waiting": TIME["bubble"], "repeat": MUTED}
LEGEND = {
    "backward": "backward pass",
    "bubble": "idle",
    "waiting": "idle",
    "dp": "dp and FSDP",
    "repeat": "a repeated pass",
}
# A margin that Plotly had to work out would make it paint every row twice.
FIXED = {"automargin": False}
MARGIN = {"l": 104, "r": 16, "t": 22, "b": 44}


def _account(span: Span) -> str:
    """A transfer is booked by the axis that it crosses, but the optimizer's time includes its own."""
    return OPTIMIZER_ACCOUNT if span.stream == OPTIMIZER_STREAM else span.account


def strip(row: int, spans: Iterable[Span], per_second: int = 1) -> Spec:
    """One stream as a heat map with a cell for each span, which a browser paints far faster than it does bars."""
    edges, accounts, words, known = [0.0], dict[str, int](), [], dict[tuple[str, float], str]()
    shades: list[int | None] = []
    for span in sorted(spans, key=attrgetter("start_s")):
        name, account, start_s, time_s = span.name, _account(span), span.start_s, span.seconds
        start, end = start_s * per_second, round((start_s + time_s) * per_second, 7)
        if start > edges[-1] + 2e-7:
            edges.append(round(start, 7))
            shades.append(None)
            words.append("")
        if end > edges[-1]:
            edges.append(end)
            shades.append(2 * accounts.setdefault(account, len(accounts)) + len(shades) % 2)  # neighbours differ
            words.append(known.get((name, time_s)) or known.setdefault((name, time_s), f"{name}: {seconds(time_s)}"))
    colours = cells([shade for a in accounts or ["bubble"] for shade in (COLOURS[a], tint(COLOURS[a], 0.86))])
    return colours | {"x": edges, "y": [row - 0.4, row + 0.4], "z": [shades], "text": [words], "hoverinfo": "text"}


def _hairlines(row: int, spans: list[Span], end_s: float) -> Spec:
    """A heat map drops what is narrower than a pixel, which would make a stream of short transfers look idle."""
    starts = (span.start_s for span in spans if span.seconds < end_s / PIXELS)
    path = "".join(f"M{start:.7f},{row - 0.4:g}V{row + 0.4:g}" for start in starts)
    return {"type": "path", "path": path, "line": {"color": COLOURS[_account(spans[0])], "width": 0.4}}


def _by_pass(spans: list[Span]) -> tuple[list[Span], dict[int, list[Span]]]:
    """The passes in order, and the compute stream by place: 2n + 1 is inside pass n, and an even place is between."""
    whole = sorted((span for span in spans if span.stream == PASSES), key=attrgetter("start_s"))
    edges = [edge for span in whole for edge in (span.start_s, span.start_s + span.seconds)]
    places = defaultdict(list)
    for span in spans:
        if span.stream == MAIN and span.seconds:
            places[bisect_right(edges, span.start_s + span.seconds / 2)].append(span)
    return [span._replace(account="backward") if span.name.startswith("backward") else span for span in whole], places


def _passes(spans: list[Span]) -> list[Span]:
    """Each pass as one block, and whatever else the compute stream did between them."""
    whole, places = _by_pass(spans)
    return whole + [span for place, some in places.items() if place % 2 == 0 for span in some]


def _repeats(spans: list[Span]) -> list[Span]:
    """The passes whose ops were shown earlier. Without them the compute stream would look idle."""
    whole, places = _by_pass(spans)
    return [span._replace(account="repeat") for n, span in enumerate(whole) if 2 * n + 1 not in places]


def _last_waits(spans: list[Span], end_s: float) -> list[Span]:
    """A rank waits for the others before its update and after it. No event of its own records that."""
    own = [span for span in spans if span.stream in (MAIN, PASSES)]
    update_s = min(span.start_s for span in own if span.account == OPTIMIZER_ACCOUNT)
    ends = [span.start_s + span.seconds for span in own]
    done_s = max((end for span, end in zip(own, ends, strict=True) if span.start_s < update_s), default=0)
    gaps = (done_s, update_s), (max(ends), end_s)
    return [Span(MAIN, "wait: other ranks", "bubble", start, end - start) for start, end in gaps if end - start > 1e-6]


def _rows(lanes: list[Lane], fullest: int, end_s: float) -> dict[str, list[Span]]:
    """A row of passes for each lane, and then the streams of the fullest."""
    shown = sorted({*range(0, len(lanes), (len(lanes) - 1) // MOST_LANES + 1), len(lanes) - 1})
    whole = {i: lanes[i].record.spans + _last_waits(lanes[i].record.spans, end_s) for i in {*shown, fullest}}
    rows = {lanes[i].name: _passes(whole[i]) for i in shown} if len(lanes) > 1 else {}
    if len(lanes) == 1 and sum(span.stream == PASSES for span in whole[0]) > 1:
        rows["passes"] = _passes(whole[0])
    streams: dict[str, list[Span]] = defaultdict(list, {MAIN: _repeats(whole[fullest])})
    for span in whole[fullest]:
        streams[span.stream].append(span)
    return rows | {stream: spans for stream, spans in streams.items() if spans and stream != PASSES}


def _fullest(result: Result, lanes: list[Lane]) -> int:
    if not result.scenario.simulation.unfolded:
        return result.memory.stage
    return max(range(len(lanes)), key=lambda i: max(sum(held.values()) for _, held in lanes[i].record.memory))


def streams(result: Result, lanes: list[Lane]) -> Panel:
    fullest = _fullest(result, lanes)
    rows = _rows(lanes, fullest, result.step.time_s)
    used = {_account(span) for spans in rows.values() for span in spans}
    legend = {LEGEND.get(account, account): colour for account, colour in COLOURS.items() if account in used}
    traces = [strip(row, spans) | {"name": name} for row, (name, spans) in enumerate(rows.items())]
    sides = [(row, spans) for row, (name, spans) in enumerate(rows.items()) if name == spans[0].stream != MAIN]
    shapes = [shape for side in sides if (shape := _hairlines(*side, result.step.time_s))["path"]]
    caption = "Drag to zoom, hover for an op and its time, double-click to go back."
    if above := list(rows).index(MAIN):
        shapes.append(rule("y", above - 0.5, MUTED, "solid"))
        caption += f" Below the line are the streams of {lanes[fullest].name}"
        caption += (
            "." if result.scenario.simulation.unfolded else "; a repeated pass has the ops and transfers of its first."
        )
    x, y = axis("time in the step (s)", range=[0, result.step.time_s], **FIXED), rows_axis(list(rows), **FIXED)
    drawn = chart(traces, x, y, 66 + len(rows) * (26 if len(rows) <= 16 else 17), margin=MARGIN, shapes=shapes)
    return Panel("streams", "Streams and stages", caption, drawn, legend=legend)


def _thinned(moments: list[tuple[float, dict[str, float]]], end_s: float) -> list[tuple[float, dict[str, float]]]:
    """The fullest moment of each short stretch, and its last if a lull follows: no peak is lost or drawn out."""
    stretches: dict[int, list[int]] = defaultdict(list)
    for i, (at, _) in enumerate(moments):
        stretches[int(at / end_s * PIXELS / 2)].append(i)
    kept = {0, *(max(some, key=lambda i: sum(moments[i][1].values())) for some in stretches.values())}
    kept |= {some[-1] for n, some in stretches.items() if not stretches.keys() & {n + 1, n + 2}}
    return [*(moments[i] for i in sorted(kept)), (end_s, moments[-1][1])]


def memory_over_time(result: Result, lanes: list[Lane]) -> Panel:
    lane, capacity = lanes[_fullest(result, lanes)], result.memory.capacity_gib
    moments = _thinned(lane.record.memory, result.step.time_s)
    times, traces = [round(at, 6) for at, _ in moments], list[Spec]()
    for name in sorted(LIVE_MEMORY, key=lambda name: name not in ("weights", "optimizer")):
        sizes = [round(held[name] / GIB, 3) for _, held in moments]
        area = {
            "stackgroup": "live",
            "fillcolor": MEMORY[name],
            "line": {"width": 0, "shape": "hv", "color": MEMORY[name]},
        }
        traces.append({"type": "scatter", "mode": "lines", "name": name, "x": times, "y": sizes, **area})
    y = axis("live tensors (GiB)", range=[0, 1.12 * max(capacity, result.memory.peak_gib)], hoverformat=",.1f")
    x = axis("time in the step (s)", range=[0, result.step.time_s], hoverformat=".3f")
    mark = note(f"capacity {capacity:,.1f} GiB", 0, capacity, xref="paper", font={"color": ALARM})
    more = {"shapes": [rule("y", capacity, ALARM)], "annotations": [mark], "hovermode": "x unified"}
    drawn = chart(traces, x | FIXED, y | FIXED | {"fixedrange": True}, 280, margin=MARGIN, **more)
    caption = (
        f"On {lane.name}. With the allocator's slack and the runtime it needs {result.memory.needed_gib:,.1f} GiB."
    )
    return Panel(
        "memory-over-time", "Memory over the step", caption, drawn, legend={t["name"]: t["fillcolor"] for t in traces}
    )
