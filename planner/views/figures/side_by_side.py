"""The step time and the memory of several results, as one stacked bar each."""

from collections.abc import Mapping
from textwrap import wrap

from planner.sim.result import Memory, Result, Step
from planner.views.figures import colours, plots
from planner.views.figures.panel import Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import figure
from planner.views.terminal.run import TIME_LABELS


def panels(results: Mapping[str, Result], id_prefix: str) -> list[Panel]:
    """`results` are by their labels. `id_prefix` keeps these panels' ids apart from others on the page."""
    row_labels = [_row_label(name, result) for name, result in results.items()]
    steps = [result.step for result in results.values()]
    memories = [result.memory for result in results.values()]
    return [
        _time_panel(f"{id_prefix}-time", steps, row_labels),
        _memory_panel(f"{id_prefix}-memory", memories, row_labels),
    ]


def _row_label(name: str, result: Result) -> str:
    if not result.fits:
        name += " (does not fit)"
    return plots.escaped_lines(wrap(name, width=22, max_lines=3))


def _time_panel(panel_id: str, steps: list[Step], row_labels: list[str]) -> Panel:
    bars = _stacked_bars([step.breakdown_s for step in steps], colours.TIME, unit="s")
    return Panel(
        panel_id,
        title="Where the time goes",
        caption="The whisker is the step's 80% interval.",
        figure=_chart([*bars.values(), _interval_whiskers(steps)], "time in one step (s)", row_labels),
        legend={TIME_LABELS.get(part, part): colours.TIME[part] for part in bars},
        wide=False,
    )


def _memory_panel(panel_id: str, memories: list[Memory], row_labels: list[str]) -> Panel:
    bars = _stacked_bars([memory.breakdown_gib for memory in memories], colours.MEMORY, unit="GiB")
    needs = _memory_marks("needs", [memory.needed_gib for memory in memories], colours.INK, height_px=26)
    capacities = _memory_marks("capacity", [memory.capacity_gib for memory in memories], colours.ALARM, height_px=34)
    return Panel(
        panel_id,
        title="Where the memory goes",
        caption="The short black mark is what it needs, and the tall red one its capacity.",
        figure=_chart([*bars.values(), needs, capacities], plots.MEMORY_AXIS_TITLE, row_labels),
        legend=colours.MEMORY,
        wide=False,
    )


def _chart(traces: list[Spec], x_title: str, row_labels: list[str]) -> Spec:
    return plots.chart(
        traces,
        x_axis=plots.axis(x_title, rangemode="tozero", fixedrange=True),
        y_axis=plots.row_axis(row_labels),
        height_px=70 + 50 * len(row_labels),
        barmode="stack",
    )


def _stacked_bars(breakdowns: list[dict[str, float]], palette: Mapping[str, str], unit: str) -> dict[str, Spec]:
    """A trace for each part of `palette` that any of the breakdowns has."""
    traces = {}
    for part, colour in palette.items():
        if not any(breakdown.get(part) for breakdown in breakdowns):
            continue
        values = [breakdown[part] for breakdown in breakdowns]
        traces[part] = plots.horizontal_bars(
            width=0.55,
            name=part,
            marker={"color": colour},
            x=values,
            y=plots.row_numbers(values),
            **plots.hover([f"{part}: {figure(value)} {unit}" for value in values]),
        )
    return traces


def _interval_whiskers(steps: list[Step]) -> Spec:
    tooltips = [f"{figure(step.time_s)} s ({figure(step.time_low_s)} to {figure(step.time_high_s)})" for step in steps]
    return plots.scatter(
        "markers",
        marker={"color": colours.INK},
        error_x={
            "array": [step.time_high_s - step.time_s for step in steps],
            "arrayminus": [step.time_s - step.time_low_s for step in steps],
            "color": colours.INK,
            "thickness": 1,
        },
        x=[step.time_s for step in steps],
        y=plots.row_numbers(steps),
        **plots.hover(tooltips),
    )


def _memory_marks(name: str, sizes_gib: list[float], colour: str, height_px: int) -> Spec:
    """An upright mark across each row's bar."""
    return plots.scatter(
        "markers",
        name=name,
        marker={"symbol": "line-ns", "size": height_px, "line": {"color": colour, "width": 2}},
        x=sizes_gib,
        y=plots.row_numbers(sizes_gib),
        **plots.hover([f"{name}: {size_gib:,.1f} GiB" for size_gib in sizes_gib]),
    )
