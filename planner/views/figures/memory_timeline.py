"""The live tensors of the fullest GPU over one step."""

from collections import defaultdict

from planner.sim.lanes import Lane
from planner.sim.result import GIB, LIVE_MEMORY, Result
from planner.views.figures import colours, plots
from planner.views.figures.panel import Panel
from planner.views.figures.plots import Spec
from planner.views.figures.timeline import MARGIN_PX, WIDTH_PX, fullest_lane

MemorySample = tuple[float, dict[str, float]]
"""A time in seconds, and the live bytes of each part of memory from then on."""

CONSTANT_PARTS = ("weights", "optimizer")  # stacked at the bottom, where they stay flat


def memory_panel(result: Result, lanes: list[Lane]) -> Panel:
    memory = result.memory
    step_s = result.step.time_s
    lane = fullest_lane(result, lanes)
    samples = _downsample(lane.record.memory, step_s)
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
    caption = f"On {lane.name}. With the allocator's slack and the runtime it needs {memory.needed_gib:,.1f} GiB."
    legend = {part: colours.MEMORY[part] for part in parts}
    return Panel("memory-over-time", "Memory over the step", caption, chart, legend=legend)


def _stacked_area(part: str, samples: list[MemorySample]) -> Spec:
    colour = colours.MEMORY[part]
    return plots.scatter(
        "lines",
        name=part,
        x=[round(time_s, 6) for time_s, _ in samples],
        y=[round(live_bytes[part] / GIB, 3) for _, live_bytes in samples],
        stackgroup="live",
        fillcolor=colour,
        line={"width": 0, "shape": "hv", "color": colour},
    )


def _downsample(samples: list[MemorySample], step_s: float) -> list[MemorySample]:
    """Keep the highest sample in every two pixels, so that no peak is lost.

    Before a stretch with no samples the last one is kept too, or else the peak would be drawn across that stretch.
    """

    def total_bytes(index: int) -> float:
        _, live_bytes = samples[index]
        return sum(live_bytes.values())

    buckets: dict[int, list[int]] = defaultdict(list)
    for index, (time_s, _) in enumerate(samples):
        buckets[int(time_s / step_s * WIDTH_PX / 2)].append(index)

    kept = {0}
    for bucket, indices in buckets.items():
        kept.add(max(indices, key=total_bytes))
        if bucket + 1 not in buckets and bucket + 2 not in buckets:
            kept.add(indices[-1])
    _, final_bytes = samples[-1]
    return [samples[index] for index in sorted(kept)] + [(step_s, final_bytes)]
