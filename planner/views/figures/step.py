"""Where a step's time, memory and traffic go."""

from itertools import accumulate

from planner.sim.result import Result
from planner.views.figures.style import (
    ALARM,
    BASELINE,
    MEMORY,
    MUTED,
    TIME,
    DataTable,
    Panel,
    Spec,
    axis,
    chart,
    note,
    row_bars,
    rows_axis,
    rule,
)
from planner.views.format.text import data, seconds
from planner.views.terminal.run import TIME_LABELS, kernel_shares

LINKS = {"nvlink": "NVLink", "nic": "NIC", "spine": "spine"}
HEIGHT = 290


def _shadow(values: list[float], labels: list[str], **more: object) -> Spec:
    """The baseline, as a thin bar under each row."""
    return row_bars(values, BASELINE, labels, name="baseline", width=0.14, offset=0.32, textposition="none", **more)


def _grey(baseline: Result | None) -> str:
    return " The thin grey bars are the baseline." if baseline else ""


def time(result: Result, baseline: Result | None = None) -> Panel:
    step, was = result.step, baseline.step.breakdown_s if baseline else {}
    names = [name for name, value in step.breakdown_s.items() if value or was.get(name)]
    values, before = [step.breakdown_s[name] for name in names], [was.get(name, 0) for name in names]
    labels = [f"{seconds(value)} · {value / step.time_s:.1%}" for value in values]
    traces = [row_bars(values, [TIME[name] for name in names], labels)]
    traces += [_shadow(before, [f"baseline: {seconds(value)}" for value in before])] if baseline else []
    x = axis("time in one step (s)", range=[0, 1.4 * max(values + before)], fixedrange=True, showgrid=False)
    drawn = chart(traces, x, rows_axis([TIME_LABELS.get(name, name) for name in names]), HEIGHT, barmode="overlay")
    return Panel("time", "Where the time goes", f"Kernels: {kernel_shares(step)}.{_grey(baseline)}", drawn, wide=False)


def _stacked(result: Result) -> tuple[list[float], list[float]]:
    """Each part starts where the last one ended, so the last ends at the peak."""
    sizes = [result.memory.breakdown_gib[name] for name in MEMORY]
    return sizes, [0, *accumulate(sizes[:-1])]


def memory(result: Result, baseline: Result | None = None) -> Panel:
    held, (sizes, starts) = result.memory, _stacked(result)
    traces = [
        row_bars(sizes, list(MEMORY.values()), [f"{s:,.1f} GiB" for s in sizes], base=starts, textposition="none")
    ]
    rows = rows_axis([f"{name} <b>{size:,.1f}</b>" for name, size in zip(MEMORY, sizes, strict=True)])
    if baseline:
        sizes, starts = _stacked(baseline)
        traces.append(_shadow(sizes, [f"baseline: {size:,.1f} GiB" for size in sizes], base=starts))
    most = 1.05 * max(held.capacity_gib, held.peak_gib, baseline.memory.peak_gib if baseline else 0)
    lower, upper = sorted([(held.needed_gib, "needs", MUTED), (held.capacity_gib, "capacity", ALARM)])
    marks = [
        note(f"{name} {size:,.1f}", size, 1, yref="paper", xanchor=side, font={"color": colour})
        for (size, name, colour), side in (
            (lower, "right"),
            (upper, "center" if upper[0] - lower[0] > most / 7 else "left"),
        )
    ]
    shapes = [rule("x", held.needed_gib, MUTED, "dot"), rule("x", held.capacity_gib, ALARM)]
    x = axis("memory on the fullest GPU (GiB)", range=[0, most], fixedrange=True)
    drawn = chart(traces, x, rows, HEIGHT, barmode="overlay", shapes=shapes, annotations=marks)
    drawn["layout"]["margin"]["r"] = 72
    cached = held.peak_gib - held.needed_gib >= 0.1
    caption = f"The peak is {held.peak_gib:,.1f} GiB."
    caption += " Slack beyond the dotted line is cache, which the allocator frees when memory is short." * cached
    return Panel("memory", "Where the memory goes", caption + _grey(baseline), drawn, wide=False)


def links(result: Result) -> Panel:
    step = result.step
    busy = [step.link_busy_s[link] for link in LINKS]
    labels = [f"{value / step.time_s:.1%} · {seconds(value)}" for value in busy]
    bars = row_bars([100 * value / step.time_s for value in busy], MUTED, labels)
    x = axis("time at full rate (% of the step)", range=[0, 115], tickvals=[0, 25, 50, 75, 100], fixedrange=True)
    rows = [
        [
            name,
            " + ".join(LINKS[link] for link in moved.links),
            *(f"{moved.ranks:,}", f"{moved.calls:,}", data(moved.sent_bytes_per_gpu)),
            *(seconds(moved.time_s), seconds(moved.alone_s)),
        ]
        for name, moved in sorted(step.communication.items(), key=lambda item: -item[1].time_s)
    ]
    table = DataTable(["Collective", "Links", ">Ranks", ">Calls", ">Sent", ">Time", ">If alone"], rows)
    caption = "One GPU's share of each tier, and what it sends in a step. Transfers may overlap with compute."
    return Panel("links", "Link use by tier", caption, chart([bars], x, rows_axis(list(LINKS.values())), 170), table)
