"""Where a step's time, memory and network traffic go."""

from typing import Any

from planner.machine.links import EVERY_LINK, LINKS, link_labels
from planner.sim.result import Memory, Result, Step
from planner.views.figures import colours, plots
from planner.views.figures.panel import DataTable, Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import data, seconds
from planner.views.terminal.run import TIME_LABELS, kernel_shares

HEIGHT_PX = 290
BASELINE_CAPTION = " The thin grey bars are the baseline."
MIN_CACHE_GIB = 0.1  # less of the allocator's cache than this is not worth a remark


def time_panel(result: Result, baseline: Result | None = None) -> Panel:
    """A bar for each part of the step that takes any time, here or in the baseline."""
    step = result.step
    baseline_parts_s = baseline.step.breakdown_s if baseline else {}
    parts = [part for part, time_s in step.breakdown_s.items() if time_s or baseline_parts_s.get(part)]
    times_s = [step.breakdown_s[part] for part in parts]
    baseline_times_s = [baseline_parts_s.get(part, 0) for part in parts]

    labels = [f"{seconds(time_s)} · {time_s / step.time_s:.1%}" for time_s in times_s]
    traces = [plots.labelled_bars(times_s, [colours.TIME[part] for part in parts], labels)]
    caption = f"Kernels: {kernel_shares(step)}."
    if baseline:
        baseline_labels = [f"baseline: {seconds(time_s)}" for time_s in baseline_times_s]
        traces.append(_baseline_bars(baseline_times_s, baseline_labels))
        caption += BASELINE_CAPTION

    longest_s = max(times_s + baseline_times_s)
    x_axis = plots.axis("time in one step (s)", range=[0, 1.4 * longest_s], fixedrange=True, showgrid=False)
    y_axis = plots.row_axis([TIME_LABELS.get(part, part) for part in parts])
    chart = plots.chart(traces, x_axis, y_axis, HEIGHT_PX, barmode="overlay")
    return Panel("time", "Where the time goes", caption, chart, wide=False)


def _baseline_bars(values: list[float], labels: list[str], **properties: Any) -> Spec:
    """The baseline, as a thin bar under each row's own."""
    return plots.labelled_bars(
        values,
        colours.BASELINE,
        labels,
        name="baseline",
        width=0.14,
        offset=0.32,
        textposition="none",
        **properties,
    )


def memory_panel(result: Result, baseline: Result | None = None) -> Panel:
    """A waterfall of the parts of memory, which ends at the peak."""
    memory = result.memory
    sizes_gib = _part_sizes_gib(memory)
    traces = [memory_waterfall(sizes_gib, list(colours.MEMORY.values()))]
    largest_gib = max(memory.capacity_gib, memory.peak_gib)
    caption = f"The peak is {memory.peak_gib:,.1f} GiB."
    if memory.peak_gib - memory.needed_gib >= MIN_CACHE_GIB:
        caption += " Slack beyond the dotted line is cache, which the allocator frees when memory is short."
    if baseline:
        traces.append(_baseline_waterfall(baseline.memory))
        largest_gib = max(largest_gib, baseline.memory.peak_gib)
        caption += BASELINE_CAPTION

    axis_end_gib = 1.05 * largest_gib
    chart = plots.chart(
        traces,
        x_axis=plots.axis(plots.MEMORY_AXIS_TITLE, range=[0, axis_end_gib], fixedrange=True),
        y_axis=memory_rows(list(colours.MEMORY), sizes_gib),
        height_px=HEIGHT_PX,
        barmode="overlay",
        shapes=[
            plots.vertical_line(memory.needed_gib, colours.MUTED, dash="dot"),
            plots.vertical_line(memory.capacity_gib, colours.ALARM),
        ],
        annotations=_limit_labels(memory, axis_end_gib),
    )
    chart["layout"]["margin"]["r"] = 72  # room for the label of the line on the right
    return Panel("memory", "Where the memory goes", caption, chart, wide=False)


def memory_waterfall(sizes_gib: list[float], part_colours: list[str]) -> Spec:
    labels = [f"{size_gib:,.1f} GiB" for size_gib in sizes_gib]
    starts_gib = plots.waterfall_starts(sizes_gib)
    return plots.labelled_bars(sizes_gib, part_colours, labels, base=starts_gib, textposition="none")


def memory_rows(names: list[str], sizes_gib: list[float]) -> Spec:
    """The y axis of a `memory_waterfall`, with each part's size beside its name."""
    labels = [f"{name} <b>{size_gib:,.1f}</b>" for name, size_gib in zip(names, sizes_gib, strict=True)]
    return plots.row_axis(labels)


def _part_sizes_gib(memory: Memory) -> list[float]:
    return [memory.breakdown_gib[part] for part in colours.MEMORY]


def _baseline_waterfall(memory: Memory) -> Spec:
    sizes_gib = _part_sizes_gib(memory)
    labels = [f"baseline: {size_gib:,.1f} GiB" for size_gib in sizes_gib]
    return _baseline_bars(sizes_gib, labels, base=plots.waterfall_starts(sizes_gib))


def _limit_labels(memory: Memory, axis_end_gib: float) -> list[Spec]:
    """The labels of the lines at the need and at the capacity, turned away from each other if they are close."""
    need = _limit_label("needs", memory.needed_gib, colours.MUTED)
    capacity = _limit_label("capacity", memory.capacity_gib, colours.ALARM)
    if memory.needed_gib < memory.capacity_gib:
        lower, upper = need, capacity
    else:
        lower, upper = capacity, need
    lower["xanchor"] = "right"
    if abs(memory.capacity_gib - memory.needed_gib) > axis_end_gib / 7:
        upper["xanchor"] = "center"
    return [lower, upper]


def _limit_label(name: str, size_gib: float, colour: str) -> Spec:
    return plots.vertical_line_label(f"{name} {size_gib:,.1f}", size_gib, colour, at_top=True)


def links_panel(result: Result) -> Panel:
    """The utilisation of each kind of link, over a table of the collectives."""
    step = result.step
    links = EVERY_LINK if result.scenario.training.offload else LINKS
    names = link_labels(result.scenario.system)
    percents = []
    labels = []
    for link in links:
        busy_s = step.link_busy_s[link.name]
        percents.append(100 * busy_s / step.time_s)
        labels.append(f"{busy_s / step.time_s:.1%} · {seconds(busy_s)}")
    x_axis = plots.axis(
        "time at full rate (% of the step)",
        range=[0, 115],
        tickvals=[0, 25, 50, 75, 100],
        fixedrange=True,
    )
    y_axis = plots.row_axis([names[link.name] for link in links])
    chart = plots.chart([plots.labelled_bars(percents, colours.MUTED, labels)], x_axis, y_axis, height_px=170)
    caption = "One GPU's share of each tier, and what it sends in a step. Transfers may overlap with compute."
    return Panel("links", "Link use by tier", caption, chart, _collectives_table(step, names))


def _collectives_table(step: Step, names: dict[str, str]) -> DataTable:
    """A row for each collective, with the slowest first."""
    slowest_first = sorted(step.communication.items(), key=lambda item: -item[1].time_s)
    rows = [
        [
            name,
            " + ".join(names[link] for link in transfers.links),
            f"{transfers.ranks:,}",
            f"{transfers.calls:,}",
            data(transfers.sent_bytes_per_gpu),
            seconds(transfers.time_s),
            seconds(transfers.alone_s),
        ]
        for name, transfers in slowest_first
    ]
    return DataTable(["Collective", "Links", ">Ranks", ">Calls", ">Sent", ">Time", ">If alone"], rows)
