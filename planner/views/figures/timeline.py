"""A step's timeline: the passes of each pipeline stage, and the streams of the GPU that needs the most memory."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from planner.engine.record import MAIN, Span
from planner.mesh.shards import ceil_div
from planner.sim.lanes import OPTIMIZER_ACCOUNT, OPTIMIZER_STREAM, Lane
from planner.sim.result import Result
from planner.views.figures import colours, plots
from planner.views.figures.panel import Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import seconds

PASS_STREAM = "schedule"  # it has one span for each forward or backward pass
MAX_LANES = 64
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
    """A row of passes for each lane, and below them a row for each stream of the fullest lane."""
    step_s = result.step.time_s
    fullest = fullest_lane(result, lanes)
    fullest_spans = _with_final_waits(fullest, step_s)
    fullest_compute = _split_by_pass(fullest_spans)
    pass_rows = {}
    for label, lane in _lanes_with_pass_rows(lanes).items():
        compute = fullest_compute
        if lane is not fullest:
            compute = _split_by_pass(_with_final_waits(lane, step_s))
        pass_rows[label] = compute.passes + compute.between_passes
    rows = pass_rows | _stream_rows(fullest_spans, fullest_compute.repeated_passes)

    shapes = _short_transfer_lines(rows, step_s)
    caption = "Drag to zoom, hover for an op and its time, double-click to go back."
    if pass_rows:
        shapes.append(plots.horizontal_line(len(pass_rows) - 0.5, colours.MUTED, dash="solid"))
        caption += f" Below the line are the streams of {fullest.name}"
        if not result.scenario.simulation.unfolded:
            caption += "; a repeated pass has the ops and transfers of its first"
        caption += "."

    row_height_px = 26 if len(rows) <= 16 else 17
    chart = plots.chart(
        [span_row(row, name, rows[name]) for row, name in enumerate(rows)],
        x_axis=plots.axis("time in the step (s)", range=[0, step_s], automargin=False),
        y_axis=plots.row_axis(list(rows), automargin=False),
        height_px=66 + len(rows) * row_height_px,
        margin=MARGIN_PX,
        shapes=shapes,
    )
    return Panel("streams", "Streams and stages", caption, chart, legend=_legend(rows))


def fullest_lane(result: Result, lanes: list[Lane]) -> Lane:
    """The lane with the highest peak of memory. Lanes are stages, or ranks if the simulation is unfolded."""
    if result.scenario.simulation.unfolded:
        return max(lanes, key=_peak_bytes)
    return lanes[result.memory.stage]


def _peak_bytes(lane: Lane) -> float:
    return max(sum(live_bytes.values()) for _, live_bytes in lane.record.memory)


def span_row(row: int, name: str, spans: Iterable[Span], units_per_s: int = 1) -> Spec:
    """One row of a timeline, as a heat map with a cell for each span. A browser paints that far faster than bars.

    Each account has two shades of its colour, which alternate so that neighbouring spans can be told apart.
    """
    edges = [0.0]
    shades: list[int | None] = []
    tooltips = []
    account_numbers: dict[str, int] = {}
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
            shades.append(2 * account_number + len(shades) % 2)
            tooltips.append(_tooltip(span.name, span.seconds))
    return {
        **plots.indexed_heat_map(_two_shades_each(list(account_numbers) or ["bubble"])),
        "x": edges,
        "y": [row - HALF_ROW, row + HALF_ROW],
        "z": [shades],
        "text": [tooltips],
        "hoverinfo": "text",
        "name": name,
    }


@lru_cache(maxsize=4096)  # every layer repeats the same ops
def _tooltip(name: str, time_s: float) -> str:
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


def _legend(rows: dict[str, list[Span]]) -> dict[str, str]:
    used_accounts = {_account(span) for spans in rows.values() for span in spans}
    legend = {}
    for account, colour in ACCOUNT_COLOURS.items():
        if account in used_accounts:
            legend[LEGEND_LABELS.get(account, account)] = colour
    return legend


def _short_transfer_lines(rows: dict[str, list[Span]], step_s: float) -> list[Spec]:
    """A thin line at each transfer that is narrower than a pixel.

    A heat map drops such cells, which would make a stream of short transfers look idle.
    """
    pixel_s = step_s / WIDTH_PX
    shapes = []
    for row, (name, spans) in enumerate(rows.items()):
        is_transfer_stream = name != MAIN and name == spans[0].stream
        if not is_transfer_stream:
            continue
        stroke = f"{row - HALF_ROW:g}V{row + HALF_ROW:g}"
        path = "".join(f"M{span.start_s:.7f},{stroke}" for span in spans if span.seconds < pixel_s)
        if path:
            colour = ACCOUNT_COLOURS[_account(spans[0])]
            shapes.append({"type": "path", "path": path, "line": {"color": colour, "width": 0.4}})
    return shapes


def _lanes_with_pass_rows(lanes: list[Lane]) -> dict[str, Lane]:
    """The lanes that get a row of passes, by its label. Of very many, an even sample and the last are drawn."""
    if len(lanes) == 1:
        passes = sum(span.stream == PASS_STREAM for span in lanes[0].record.spans)
        if passes <= 1:
            return {}
        return {"passes": lanes[0]}
    stride = ceil_div(len(lanes), MAX_LANES)
    sample = [*lanes[:-1:stride], lanes[-1]]
    return {lane.name: lane for lane in sample}


def _stream_rows(spans: list[Span], repeated_passes: list[Span]) -> dict[str, list[Span]]:
    """A row for each stream of one lane, with the compute stream first.

    Ops are recorded only the first time that a pass runs. Each repeat is drawn as one block, or else the compute
    stream would look idle.
    """
    rows: dict[str, list[Span]] = defaultdict(list)
    rows[MAIN] = [span._replace(account="repeat") for span in repeated_passes]
    for span in spans:
        if span.stream != PASS_STREAM:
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
