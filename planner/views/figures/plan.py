"""A training programme: its calendar, its cost, its goodput at other sizes, and each RL phase's split of GPUs."""

from collections.abc import Mapping
from datetime import date

from planner.studies.programme.result import Phase, Plan
from planner.studies.programme.rl.result import RlPhase, Split
from planner.views.figures import colours, plots
from planner.views.figures.headline import memory_card, nodes_and_racks
from planner.views.figures.panel import Card, DataTable, Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import count, figure, plural
from planner.views.terminal.plan import (
    MODE_HEADERS,
    PHASE_HEADERS,
    POWER_HEADERS,
    VERSUS_HEADERS,
    days,
    dollars,
    end_date,
    energy,
    mode_rows,
    phase_rows,
    power,
    power_rows,
    rl_rows,
    versus_rows,
)

GoodputCurves = Mapping[str, Mapping[int, float]]
"""For each way to recover from a failure, the goodput at each GPU count."""

TIME_SHARE_COLOURS = {
    "training": colours.SERIES[0],
    "checkpoints": colours.SERIES[2],
    "lost_work": colours.SERIES[3],
    "recovering": colours.SERIES[1],
    "waiting_for_nodes": colours.BASELINE,
}
RECOVERY_LABELS = {"replica": "drop a replica", "restart": "restart the job"}


def cards(plan: Plan, start: date | None) -> list[Card]:
    shown = []
    if not plan.fits:
        shown.append(memory_card(fits=False, note="see the warnings"))
    shown.append(_days_card(plan))
    ends_on = end_date(start, plan.days_p50) if start else None
    if ends_on:
        shown.append(Card("ends", "Ends", ends_on, f"from {start}"))

    cost_note = ""
    if plan.finishes:
        cost_note = f"80% interval {dollars(plan.cost_low_usd)} to {dollars(plan.cost_high_usd)}"
    goodput_note = ""
    if plan.stops is not None:
        goodput_note = f"{figure(plan.stops)} stops expected"
    return [
        *shown,
        Card("cost", "Cost", dollars(plan.cost_usd), cost_note),
        Card("goodput", "Goodput", f"{plan.goodput:.1%}", goodput_note),
        Card("power", "Peak power", power(plan.peak_power_kw), nodes_and_racks(plan.nodes, plan.racks)),
        Card("energy", "Energy", energy(plan.energy_mwh), "at the nodes' rated power"),
    ]


def _days_card(plan: Plan) -> Card:
    median = days(plan.days_p50)
    if not plan.finishes:
        return Card("days", "Days", median, "it makes no headway", tone="bad")
    note = f"80% interval {days(plan.days_low)} to {days(plan.days_high)}"
    return Card("days", "Days", median, note)


def largest_phase(plan: Plan) -> Phase:
    """The phase with the most GPU-days. It is the one whose goodput is drawn against cluster size."""
    return max(plan.phases, key=lambda phase: phase.days_ideal * phase.gpus)


def panels(plan: Plan, goodput: GoodputCurves, what_ifs: Mapping[str, Plan]) -> list[Panel]:
    """`goodput` holds the curves of the `largest_phase`."""
    shown = [_calendar_panel(plan)]
    if what_ifs:
        table = DataTable(VERSUS_HEADERS, versus_rows(plan, what_ifs))
        shown.append(Panel("versus", "What-ifs", table=table))
    shown.append(_cost_panel(plan))
    shown.append(_goodput_panel(largest_phase(plan), goodput))
    for number, phase in enumerate(plan.phases):
        if phase.rl:
            shown.append(_rl_split_panel(f"split-{number}", phase, phase.rl))
    return shown


def _chart_by_phase(traces: list[Spec], x_axis: Spec, phases: list[Phase], **layout: object) -> Spec:
    y_axis = plots.row_axis([plots.escape(phase.name) for phase in phases])
    return plots.chart(traces, x_axis, y_axis, 110 + 40 * len(phases), showlegend=True, **layout)


def _calendar_panel(plan: Plan) -> Panel:
    """A Gantt chart of the phases, up to the first that never ends."""
    table = DataTable(PHASE_HEADERS, phase_rows(plan))
    phases = plan.phases[: len(plan.ends_days)]
    if not phases:
        return Panel("calendar", "The calendar", "The first phase never ends.", table=table)

    p10_ends = [p10 for p10, _, _ in plan.ends_days]
    median_ends = [median for _, median, _ in plan.ends_days]
    p90_ends = [p90 for _, _, p90 in plan.ends_days]
    low_ends = _running_totals([phase.days_low or 0 for phase in phases])
    high_ends = _running_totals([phase.days_high or 0 for phase in phases])
    traces = [
        _phase_bars(phases, median_ends),
        _whiskers("failures, 10th to 90th percentile", p10_ends, median_ends, p90_ends, colours.INK),
        _whiskers("the step time's 80% interval", low_ends, median_ends, high_ends, colours.SERIES[1], offset=0.33),
    ]
    chart = _chart_by_phase(traces, plots.axis("days from the start", rangemode="tozero"), phases)
    return Panel("calendar", "The calendar", "Whiskers show when each phase ends.", chart, table)


def _running_totals(values: list[float]) -> list[float]:
    return [sum(values[: index + 1]) for index in range(len(values))]


def _phase_bars(phases: list[Phase], end_days: list[float]) -> Spec:
    start_days = [0.0, *end_days[:-1]]
    lengths = []
    tooltips = []
    for phase, start, end in zip(phases, start_days, end_days, strict=True):
        lengths.append(end - start)
        tooltips.append(f"{plots.escape(phase.name)}: day {figure(start)} to {figure(end)}")
    return plots.horizontal_bars(
        name="median",
        base=start_days,
        x=lengths,
        y=plots.row_numbers(phases),
        width=0.42,
        marker={"color": colours.SERIES[4]},
        **plots.hover(tooltips),
    )


def _whiskers(
    name: str, lows: list[float], medians: list[float], highs: list[float], colour: str, offset: float = 0
) -> Spec:
    """A range of end days for each phase, `offset` rows below the middle of the phase's own row."""
    tooltips = [f"{name}: day {figure(low)} to {figure(high)}" for low, high in zip(lows, highs, strict=True)]
    return plots.scatter(
        "markers",
        name=name,
        x=medians,
        y=[row + offset for row in plots.row_numbers(medians)],
        marker={"color": colour, "size": 5},
        error_x={
            "type": "data",
            "symmetric": False,
            "color": colour,
            "thickness": 1.5,
            "width": 4,
            "array": [high - median for median, high in zip(medians, highs, strict=True)],
            "arrayminus": [median - low for median, low in zip(medians, lows, strict=True)],
        },
        **plots.hover(tooltips),
    )


def _cost_panel(plan: Plan) -> Panel:
    """Each phase's median cost, divided in the proportions of the mean run's time."""
    totals = []
    for row, phase in enumerate(plan.phases):
        text = dollars(phase.cost_usd) if phase.finishes else "never ends"
        totals.append(plots.annotation(text, x=phase.cost_usd or 0, y=row, yanchor="middle", xshift=4))
    highest_usd = max(phase.cost_usd or 0 for phase in plan.phases) or 1
    traces = [_cost_bars(plan.phases, share) for share in TIME_SHARE_COLOURS]
    x_axis = plots.axis("US dollars", range=[0, 1.02 * highest_usd])
    chart = _chart_by_phase(traces, x_axis, plan.phases, barmode="stack", annotations=totals)
    chart["layout"]["margin"]["r"] = 56  # for the longest bar's total, at any width
    caption = "Spare nodes are paid for. Power is the nodes' rating, without cooling or the network."
    table = DataTable(POWER_HEADERS, power_rows(plan))
    return Panel("cost", "Cost by phase", caption, chart, table)


def _cost_bars(phases: list[Phase], share: str) -> Spec:
    name = share.replace("_", " ")
    costs_usd = [(phase.cost_usd or 0) * phase.time_shares[share] for phase in phases]
    return plots.horizontal_bars(
        x=costs_usd,
        y=plots.row_numbers(phases),
        width=0.6,
        name=name,
        marker={"color": TIME_SHARE_COLOURS[share]},
        **plots.hover([f"{name}: {dollars(cost_usd)}" for cost_usd in costs_usd]),
    )


def _goodput_panel(phase: Phase, curves: GoodputCurves) -> Panel:
    traces = []
    for index, (recovery, label) in enumerate(RECOVERY_LABELS.items()):
        curve = curves[recovery]
        trace = plots.scatter(
            "lines+markers",
            x=list(curve),
            y=list(curve.values()),
            name=label,
            marker={"color": colours.SERIES[index], "symbol": colours.SERIES_SYMBOLS[index], "size": 8},
            **plots.hover([f"{label}: {goodput:.1%} on {gpus:,} GPUs" for gpus, goodput in curve.items()]),
        )
        traces.append(trace)
    gpu_counts = _far_apart(sorted(curves["restart"]))
    tick_labels = [count(gpus) if gpus > 9999 else f"{gpus:,}" for gpus in gpu_counts]
    chart = plots.chart(
        traces,
        x_axis=plots.axis("GPUs", type="log", tickvals=gpu_counts, ticktext=tick_labels),
        y_axis=plots.axis("goodput", range=[0, 1.05], tickformat=".0%"),
        showlegend=True,
        shapes=[plots.vertical_line(phase.exposure.gpus, colours.MUTED)],
    )
    caption = (
        f"{phase.name}, with more or fewer replicas of {plural(phase.recovery.replica_gpus, 'GPU')} "
        "at the same step time. The dashed line is this job."
    )
    return Panel("goodput", "Goodput against cluster size", caption, chart)


def _far_apart(counts: list[int]) -> list[int]:
    """Of rising counts, those whose labels stay apart on a narrow logarithmic axis."""
    kept = counts[:1]
    for number in counts:
        if number / kept[-1] >= (counts[-1] / counts[0]) ** 0.2 > 1:
            kept.append(number)
    return kept


def _rl_split_panel(panel_id: str, phase: Phase, rl: RlPhase) -> Panel:
    """The RL loop's throughput at each split of the GPUs, under what the trainer and the rollouts could do alone."""
    splits = rl.splits[::-1]
    rollout_gpus = [split.rollout_gpus for split in splits]
    episodes_per_step = phase.scenario.training.global_batch
    trainer_rates = [3600 * episodes_per_step / split.trainer_s for split in splits]
    rollout_rates = [3600 * episodes_per_step / split.rollouts_s for split in splits]
    traces = [
        _limit_curve("the trainer alone", rollout_gpus, trainer_rates, colours.SERIES[1]),
        _limit_curve("the rollouts alone", rollout_gpus, rollout_rates, colours.SERIES[2]),
        _loop_curve(splits, rl.chosen),
    ]
    best_rate = max(split.episodes_per_hour for split in splits)
    x_axis = plots.axis(f"GPUs for rollouts, of {phase.gpus:,}", rangemode="tozero", tickformat=",")
    y_axis = plots.axis("episodes an hour", range=[0, 1.6 * best_rate])
    return Panel(
        panel_id,
        title=f"Throughput against the split: {phase.name}",
        caption="Each point is a legal split, and the large one is taken. A cross is a trainer that does not fit.",
        figure=plots.chart(traces, x_axis, y_axis, showlegend=True),
        table=DataTable(MODE_HEADERS, mode_rows(rl)) if rl.modes else None,
        notes=rl_rows(rl),
    )


def _limit_curve(name: str, rollout_gpus: list[int], episodes_per_hour: list[float], colour: str) -> Spec:
    line = {"color": colour, "dash": "dash", "width": 1.5}
    return plots.scatter("lines", name=name, x=rollout_gpus, y=episodes_per_hour, line=line, hoverinfo="skip")


def _loop_curve(splits: list[Split], chosen: Split) -> Spec:
    colour = colours.SERIES[0]
    return plots.scatter(
        "lines+markers",
        name="the loop",
        x=[split.rollout_gpus for split in splits],
        y=[split.episodes_per_hour for split in splits],
        marker={
            "color": [colour if split.fits else colours.ALARM for split in splits],
            "symbol": ["circle" if split.fits else "x" for split in splits],
            "size": [14 if split == chosen else 8 for split in splits],
        },
        line={"color": colour},
        **plots.hover([_split_tooltip(split) for split in splits]),
    )


def _split_tooltip(split: Split) -> str:
    lines = [
        f"{split.trainer_gpus:,} train, {split.rollout_gpus:,} roll out: {figure(split.episodes_per_hour)} an hour",
        f"idle {split.trainer_idle:.0%} and {split.rollouts_idle:.0%}; {split.staleness_mean:.1f} steps stale",
    ]
    if not split.fits:
        lines.append("the trainer does not fit")
    return "<br>".join(lines)
