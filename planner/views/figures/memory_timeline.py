"""The live tensors of one GPU over one step."""

from collections import defaultdict

from planner.sim.lanes import Lane
from planner.sim.result import GIB, LIVE_MEMORY, Result
from planner.views.figures import colours, plots
from planner.views.figures.panel import Panel
from planner.views.figures.plots import Spec
from planner.views.figures.timeline import MARGIN_PX, WIDTH_PX, fullest_lane, lanes_to_open

MemorySample = tuple[float, dict[str, float]]
"""A time in seconds, and the live bytes of each part of memory from then on."""

CONSTANT_PARTS = ("weights", "optimizer")  # stacked at the bottom, where they stay flat
DETAIL_BUCKETS = 50_000


def memory_panel(result: Result, lanes: list[Lane]) -> Panel:
    """It opens on the fullest lane. The figure's `samples` has each lane in detail, for `page.js` to zoom into."""
    memory = result.memory
    step_s = result.step.time_s
    lane = fullest_lane(result, lanes)
    samples = _downsample(lane.record.memory, step_s, WIDTH_PX // 2)
    parts = sorted(LIVE_MEMORY, key=lambda part: part not in CONSTANT_PARTS)

    axis_end_gib = 1.12 * max(memory.capacity_gib, memory.peak_gib)
    x_axis = plots.axis("time in the step (s)", range=[0, step_s], hoverformat=".3f", automargin=False)
    y_axis = plots.axis(
        "live tensors (GiB)",
        range=[0, axis_end_gib],
        hoverformat=",.1f",
        automargin=False,
        fixedrange=True,
    )
    capacity_text = f"capacity {memory.capacity_gib:,.1f} GiB"
    chart = plots.chart(
        [_stacked_area(part, samples) for part in parts],
        x_axis,
        y_axis,
        height_px=280,
        margin=MARGIN_PX,
        shapes=[plots.horizontal_line(memory.capacity_gib, colours.ALARM)],
        annotations=[plots.horizontal_line_label(capacity_text, memory.capacity_gib, colours.ALARM)],
        hovermode="x unified",
    )
    chart["samples"] = {}
    for other in lanes_to_open(result, lanes):
        detail = _downsample(other.record.memory, step_s, DETAIL_BUCKETS)
        chart["samples"][other.name] = {"x": _times_s(detail), "y": [_sizes_gib(part, detail) for part in parts]}
    needs = f"needs {memory.needed_gib:,.1f} GiB with the allocator's slack and the runtime."
    caption = f"It follows the timeline's zoom. The GPU {needs}"
    if len(lanes) > 1:
        caption = f"It follows the timeline's zoom, and what is open there. The fullest, {lane.name}, {needs}"
    legend = {part: colours.MEMORY[part] for part in parts}
    return Panel("memory-over-time", "Memory over the step", caption, chart, legend=legend)


def _stacked_area(part: str, samples: list[MemorySample]) -> Spec:
    colour = colours.MEMORY[part]
    return plots.scatter(
        "lines",
        name=part,
        x=_times_s(samples),
        y=_sizes_gib(part, samples),
        stackgroup="live",
        fillcolor=colour,
        line={"width": 0, "shape": "hv", "color": colour},
    )


def _times_s(samples: list[MemorySample]) -> list[float]:
    return [round(time_s, 6) for time_s, _ in samples]


def _sizes_gib(part: str, samples: list[MemorySample]) -> list[float]:
    return [round(live_bytes[part] / GIB, 3) for _, live_bytes in samples]


def _downsample(samples: list[MemorySample], step_s: float, count: int) -> list[MemorySample]:
    """Keep the highest sample in each of `count` equal parts of the step, so that no peak is lost.

    Before a stretch with no samples the last one is kept too, or else the peak would be drawn across that stretch.
    """

    def total_bytes(index: int) -> float:
        _, live_bytes = samples[index]
        return sum(live_bytes.values())

    buckets: dict[int, list[int]] = defaultdict(list)
    for index, (time_s, _) in enumerate(samples):
        buckets[int(time_s / step_s * count)].append(index)

    kept = {0}
    for bucket, indices in buckets.items():
        kept.add(max(indices, key=total_bytes))
        if bucket + 1 not in buckets and bucket + 2 not in buckets:
            kept.add(indices[-1])
    _, final_bytes = samples[-1]
    return [samples[index] for index in sorted(kept)] + [(step_s, final_bytes)]
