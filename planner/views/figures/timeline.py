"""A step's timeline: the passes of each pipeline stage, and the streams of any one of them."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from planner.engine.record import MAIN, Span
from planner.mesh.shards import ceil_div
from planner.sim.lanes import LAYER_STREAM, OPTIMIZER_ACCOUNT, OPTIMIZER_STREAM, PASS_STREAM, Lane
from planner.sim.result import Result
from planner.views.figures import colours, plots
from planner.views.figures.exposure import Exposure, waits_for_sends
from planner.views.figures.panel import Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import seconds

MAX_LANES = 64
MAX_SPANS = 100_000
WIDTH_PX = 600  # about the width of the plot, to judge what is too short to see
HALF_ROW = 0.4  # half the height of a row's spans, where rows are 1 apart
# The margin is fixed, and `automargin` is off, because Plotly paints every row twice if it has to work one out.
MARGIN_PX = {"l": 104, "r": 16, "t": 22, "b": 44}

ACCOUNT_COLOURS = colours.TIME | {"waiting": colours.TIME["bubble"], "repeat": colours.MUTED}
LEGEND_LABELS = {
    "backward": "backward pass",
    "bubble": "idle",
    "waiting": "idle",
    "dp": "dp and FSDP",
    "repeat": "a repeated pass",
}


def streams_panel(result: Result, lanes: list[Lane]) -> Panel:
    """A row of passes for each lane, and below them a row for each stream of one lane, at first the fullest.

    The figure's `lanes` has the rows and the shapes of each other lane, which `page.js` swaps in.
    """
    step_s = result.step.time_s
    spans = {lane.name: _with_final_waits(lane, step_s) for lane in lanes}
    compute = {name: _split_by_pass(of_lane) for name, of_lane in spans.items()}
    for_sends = waits_for_sends(span for lane in lanes for span in lane.record.spans)
    exposure = {name: Exposure(of_lane, for_sends) for name, of_lane in spans.items()}
    pass_lanes = _lanes_with_pass_rows(lanes)
    pass_rows = {label: compute[name].passes + compute[name].between_passes for label, name in pass_lanes.items()}
    stream_rows = {
        lane.name: _stream_rows(spans[lane.name], compute[lane.name].repeated_passes)
        for lane in lanes_to_open(result, lanes)
    }
    streams = list(dict.fromkeys(stream for rows in stream_rows.values() for stream in rows))

    def lower_part(name: str) -> Spec:
        rows = [(row, stream, stream_rows[name][stream]) for row, stream in enumerate(streams, len(pass_rows))]
        shapes = [line for row, _, of_stream in rows[1:] for line in _short_transfer_lines(row, of_stream, step_s)]
        shapes.append(plots.horizontal_line(len(pass_rows) - 0.5, colours.MUTED, dash="solid"))
        return {"data": [span_row(*row, exposure[name]) for row in rows], "shapes": shapes}

    lower_parts = {name: lower_part(name) for name in stream_rows}
    fullest = fullest_lane(result, lanes).name
    traces = [
        span_row(row, label, pass_rows[label], exposure[pass_lanes[label]]) for row, label in enumerate(pass_rows)
    ]
    labels = [*pass_rows, *streams]
    chart = plots.chart(
        traces + lower_parts[fullest]["data"],
        x_axis=plots.axis("time in the step (s)", range=[0, step_s], automargin=False),
        y_axis=plots.row_axis(labels, automargin=False),
        height_px=66 + len(labels) * (26 if len(labels) <= 16 else 17),
        margin=MARGIN_PX,
        shapes=lower_parts[fullest]["shapes"],
    )
    chart["lanes"] = {"open": fullest, "first_row": len(pass_rows), "parts": lower_parts | {fullest: None}}

    caption = "Drag to zoom, hover for an op and its layer, double-click to go back."
    if any(of_lane.repeated_passes for of_lane in compute.values()):
        caption += " A repeated pass has the ops and transfers of its first."
    if len(stream_rows) < len(lanes):
        caption += " Only some ranks can be opened here; planner run --trace has them all."
    drawn = [*pass_rows.values(), *(row for rows in stream_rows.values() for row in rows.values())]
    return Panel("streams", "Streams and stages", caption, chart, legend=_legend(drawn))


def fullest_lane(result: Result, lanes: list[Lane]) -> Lane:
    """The lane with the highest peak of memory."""
    return max((lane for lane in lanes if lane.stage == result.memory.stage), key=_peak_bytes)


def lanes_to_open(result: Result, lanes: list[Lane]) -> list[Lane]:
    """Every stage. Of many ranks of each stage, the fullest and an even sample, so that the page stays light."""
    if len(lanes) == result.scenario.layout.pp:
        return lanes
    stride = ceil_div(sum(len(lane.record.spans) for lane in lanes), MAX_SPANS)
    fullest = fullest_lane(result, lanes)
    return [lane for index, lane in enumerate(lanes) if index % stride == 0 or lane is fullest]


def _peak_bytes(lane: Lane) -> float:
    return max(sum(live_bytes.values()) for _, live_bytes in lane.record.memory)


def span_row(row: int, name: str, spans: Iterable[Span], exposure: Exposure, units_per_s: int = 1) -> Spec:
    """One row of a timeline, as a heat map with a cell for each span. A browser paints that far faster than bars.

    Each account has two shades of its colour, which alternate so that neighbouring spans can be told apart.
    """
    edges = [0.0]
    shades: list[int | None] = []
    tooltips = []
    account_numbers: dict[str, int] = {}
    drawn: Counter[int] = Counter()
    for span in sorted(spans, key=attrgetter("start_s")):
        start = span.start_s * units_per_s
        end = round(_end_s(span) * units_per_s, 7)
        if start > edges[-1] + 2e-7:  # a gap, and not just the rounding of the last edge
            edges.append(round(start, 7))
            shades.append(None)
            tooltips.append("")
        if end > edges[-1]:
            account_number = account_numbers.setdefault(_account(span), len(account_numbers))
            edges.append(end)
            shades.append(2 * account_number + drawn[account_number] % 2)
            drawn[account_number] += 1
            tooltips.append(_tooltip(span, exposure))
    return {
        **plots.indexed_heat_map(_two_shades_each(list(account_numbers) or ["bubble"])),
        "x": edges,
        "y": [row - HALF_ROW, row + HALF_ROW],
        "z": [shades],
        "text": [tooltips],
        "hoverinfo": "text",
        "name": name,
    }


def _tooltip(span: Span, exposure: Exposure) -> str:
    text = _name_and_time(span.name, span.seconds)
    if words := exposure.in_words(span):
        text += f", {words}"
    if span.where:
        is_beside = span.stream not in (MAIN, PASS_STREAM)
        text += f"<br>{'starts in ' * is_beside}{span.where.replace(' + ', '<br>+ ')}"
    return text


@lru_cache(maxsize=4096)  # every layer repeats the same ops
def _name_and_time(name: str, time_s: float) -> str:
    return f"{name}: {seconds(time_s)}"


def _two_shades_each(accounts: list[str]) -> list[str]:
    palette = []
    for account in accounts:
        colour = ACCOUNT_COLOURS[account]
        palette += [colour, colours.tint(colour, 0.86)]
    return palette


def _account(span: Span) -> str:
    """A transfer is coloured by the mesh axis that it crosses, but the optimizer's transfers count as the optimizer."""
    if span.stream == OPTIMIZER_STREAM:
        return OPTIMIZER_ACCOUNT
    return span.account


def _end_s(span: Span) -> float:
    return span.start_s + span.seconds


def _legend(rows: list[list[Span]]) -> dict[str, str]:
    used_accounts = {_account(span) for spans in rows for span in spans}
    legend = {}
    for account, colour in ACCOUNT_COLOURS.items():
        if account in used_accounts:
            legend[LEGEND_LABELS.get(account, account)] = colour
    return legend


def _short_transfer_lines(row: int, spans: list[Span], step_s: float) -> list[Spec]:
    """A thin line at each transfer that is narrower than a pixel.

    A heat map drops such cells, which would make a stream of short transfers look idle.
    """
    stroke = f"{row - HALF_ROW:g}V{row + HALF_ROW:g}"
    path = "".join(f"M{span.start_s:.7f},{stroke}" for span in spans if span.seconds < step_s / WIDTH_PX)
    if not path:
        return []
    return [{"type": "path", "path": path, "line": {"color": ACCOUNT_COLOURS[_account(spans[0])], "width": 0.4}}]


def _lanes_with_pass_rows(lanes: list[Lane]) -> dict[str, str]:
    """The names of the lanes that get a row of passes, by its label. Of very many, an even sample and the last."""
    if len(lanes) == 1:
        return {"passes": lanes[0].name}
    stride = ceil_div(len(lanes), MAX_LANES)
    return {lane.name: lane.name for lane in (*lanes[:-1:stride], lanes[-1])}


def _stream_rows(spans: list[Span], repeated_passes: list[Span]) -> dict[str, list[Span]]:
    """A row for each stream of one lane, with the compute stream first.

    Ops are recorded only the first time that a pass runs. Each repeat is drawn as one block, or else the compute
    stream would look idle.
    """
    rows: dict[str, list[Span]] = defaultdict(list)
    rows[MAIN] = [span._replace(account="repeat") for span in repeated_passes]
    for span in spans:
        if span.stream not in (PASS_STREAM, LAYER_STREAM):
            rows[span.stream].append(span)
    return rows


class ComputeByPass(NamedTuple):
    """A lane's compute stream, divided by its passes."""

    passes: list[Span]  # in order of time
    repeated_passes: list[Span]  # those with no ops recorded inside them
    between_passes: list[Span]  # the compute stream's spans outside every pass


def _split_by_pass(spans: list[Span]) -> ComputeByPass:
    passes = [_coloured_by_direction(span) for span in spans if span.stream == PASS_STREAM]
    passes.sort(key=attrgetter("start_s"))
    edges_s = []
    for span in passes:
        edges_s += [span.start_s, _end_s(span)]

    passes_with_ops = set()
    between_passes = []
    for span in spans:
        if span.stream != MAIN or not span.seconds:
            continue
        edges_before = bisect_right(edges_s, span.start_s + span.seconds / 2)
        pass_index, is_inside = divmod(edges_before, 2)  # an odd count: that pass has started and not ended
        if is_inside:
            passes_with_ops.add(pass_index)
        else:
            between_passes.append(span)
    repeated_passes = [span for index, span in enumerate(passes) if index not in passes_with_ops]
    return ComputeByPass(passes, repeated_passes, between_passes)


def _coloured_by_direction(span: Span) -> Span:
    if span.name.startswith("backward"):
        return span._replace(account="backward")
    return span


def _with_final_waits(lane: Lane, step_s: float) -> list[Span]:
    """A lane's spans, and its waits for other ranks before and after the optimizer step, which no event records."""
    spans = lane.record.spans
    compute = [span for span in spans if span.stream in (MAIN, PASS_STREAM)]
    update_start_s = min(span.start_s for span in compute if span.account == OPTIMIZER_ACCOUNT)
    passes_end_s = max((_end_s(span) for span in compute if span.start_s < update_start_s), default=0)
    update_end_s = max(_end_s(span) for span in compute)
    waits = []
    for start_s, end_s in [(passes_end_s, update_start_s), (update_end_s, step_s)]:
        if end_s - start_s > 1e-6:
            waits.append(Span(MAIN, "wait: other ranks", "bubble", start_s, end_s - start_s))
    return spans + waits
