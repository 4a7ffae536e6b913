"""A programme: its calendar, its cost, what failures take at each size, and the split of an RL phase."""

from collections.abc import Mapping
from datetime import date

from planner.studies.programme.failures import goodput_by_size
from planner.studies.programme.result import Phase, Plan
from planner.studies.programme.rl.result import RlPhase
from planner.views.figures.style import (
    ALARM,
    BASELINE,
    INK,
    MUTED,
    SERIES,
    SYMBOLS,
    Card,
    DataTable,
    Panel,
    Spec,
    axis,
    chart,
    hover,
    literal,
    note,
    rows_axis,
    rule,
)
from planner.views.format.text import count, figure, plural
from planner.views.terminal import plan as words

SHARES = {
    "training": SERIES[0],
    "checkpoints": SERIES[2],
    "lost_work": SERIES[3],
    "recovering": SERIES[1],
    "waiting_for_nodes": BASELINE,
}
RECOVERIES = {"replica": "drop a replica", "restart": "restart the job"}


def cards(plan: Plan, start: date | None) -> list[Card]:
    late = (
        f"80% interval {words.days(plan.days_low)} to {words.days(plan.days_high)}"
        if plan.finishes
        else "it makes no headway"
    )
    ends = words.end_date(start, plan.days_p50) if start else None
    stops = "" if plan.stops is None else f"{figure(plan.stops)} stops expected"
    costs = f"{words.dollars(plan.cost_low_usd)} to {words.dollars(plan.cost_high_usd)}"
    room = f"{plural(plan.nodes, 'node')} in {plural(plan.racks, 'rack')}"
    return [
        *([] if plan.fits else [Card("memory", "Memory", "Does not fit", "see the warnings", "bad")]),
        Card("days", "Days", words.days(plan.days_p50), late, "" if plan.finishes else "bad"),
        *([Card("ends", "Ends", ends, f"from {start}")] if ends else []),
        Card("cost", "Cost", words.dollars(plan.cost_usd), f"80% interval {costs}" * plan.finishes),
        Card("goodput", "Goodput", f"{plan.goodput:.1%}", stops),
        Card("power", "Peak power", words.power(plan.peak_power_kw), room),
        Card("energy", "Energy", words.energy(plan.energy_mwh), "at the nodes' rated power"),
    ]


def _height(rows: int) -> int:
    return 110 + 40 * rows


def _whiskers(name: str, low: list[float], middle: list[float], high: list[float], offset: float, colour: str) -> Spec:
    error = {
        "array": [end - at for at, end in zip(middle, high, strict=True)],
        "arrayminus": [at - end for at, end in zip(middle, low, strict=True)],
    }
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": middle,
        "y": [row + offset for row in range(len(middle))],
        "marker": {"color": colour, "size": 5},
        "error_x": {"type": "data", "symmetric": False, "color": colour, "thickness": 1.5, "width": 4, **error},
        **hover([f"{name}: day {figure(a)} to {figure(b)}" for a, b in zip(low, high, strict=True)]),
    }


def calendar(plan: Plan) -> Panel:
    table, ended = DataTable(words.PHASE_HEADERS, words.phase_rows(plan)), plan.phases[: len(plan.ends_days)]
    if not ended:
        return Panel("calendar", "The calendar", "The first phase never ends.", table=table)
    early, middle, late = (list(column) for column in zip(*plan.ends_days, strict=True))
    starts = [0.0, *middle[:-1]]
    bars = {
        "type": "bar",
        "orientation": "h",
        "name": "median",
        "base": starts,
        "x": [end - start for start, end in zip(starts, middle, strict=True)],
        "y": list(range(len(ended))),
        "width": 0.42,
        "marker": {"color": SERIES[4]},
        **hover(
            [
                f"{literal(p.name)}: day {figure(a)} to {figure(b)}"
                for p, a, b in zip(ended, starts, middle, strict=True)
            ]
        ),
    }
    low, high = (
        [sum(getattr(phase, key) for phase in ended[: n + 1]) for n in range(len(ended))]
        for key in ("days_low", "days_high")
    )
    traces = [
        bars,
        _whiskers("failures, 10th to 90th percentile", early, middle, late, 0, INK),
        _whiskers("the step time's 80% interval", low, middle, high, 0.33, SERIES[1]),
    ]
    rows = rows_axis([literal(phase.name) for phase in ended])
    spec = chart(traces, axis("days from the start", rangemode="tozero"), rows, _height(len(ended)), showlegend=True)
    return Panel("calendar", "The calendar", "Whiskers show when each phase ends.", spec, table)


def cost(plan: Plan) -> Panel:
    """The median cost is divided as the mean run's time is."""
    rows, traces = list(range(len(plan.phases))), []
    for share, colour in SHARES.items():
        values, name = [(p.cost_usd or 0) * p.time_shares[share] for p in plan.phases], share.replace("_", " ")
        texts = [f"{name}: {words.dollars(value)}" for value in values]
        bars = {"type": "bar", "orientation": "h", "x": values, "y": rows, "width": 0.6}
        traces.append({**bars, "name": name, "marker": {"color": colour}, **hover(texts)})
    totals = [
        note(
            words.dollars(p.cost_usd) if p.finishes else "never ends", p.cost_usd or 0, row, yanchor="middle", xshift=4
        )
        for row, p in enumerate(plan.phases)
    ]
    most = max(phase.cost_usd or 0 for phase in plan.phases) or 1
    x, y = axis("US dollars", range=[0, 1.12 * most]), rows_axis([literal(phase.name) for phase in plan.phases])
    spec = chart(traces, x, y, _height(len(rows)), barmode="stack", showlegend=True, annotations=totals)
    caption = "Spare nodes are paid for. Power is the nodes' rating, without cooling or the network."
    return Panel("cost", "Cost by phase", caption, spec, DataTable(words.POWER_HEADERS, words.power_rows(plan)))


def goodput(plan: Plan) -> Panel:
    phase = max(plan.phases, key=lambda phase: phase.days_ideal * phase.gpus)
    curves, traces = goodput_by_size(phase.exposure), []
    for (recovery, name), colour, symbol in zip(RECOVERIES.items(), SERIES, SYMBOLS, strict=False):
        curve = curves[recovery]
        line = {"type": "scatter", "mode": "lines+markers", "x": list(curve), "y": list(curve.values())}
        texts = [f"{name}: {value:.1%} on {gpus:,} GPUs" for gpus, value in curve.items()]
        traces.append({**line, "name": name, "marker": {"color": colour, "symbol": symbol, "size": 8}, **hover(texts)})
    sizes = list(curves["restart"])
    x = axis("GPUs", type="log", tickvals=sizes, ticktext=[count(n) if n > 9999 else f"{n:,}" for n in sizes])
    y = axis("goodput", range=[0, 1.05], tickformat=".0%")
    spec = chart(traces, x, y, showlegend=True, shapes=[rule("x", phase.exposure.gpus, MUTED)])
    caption = (
        f"{phase.name}, with more or fewer replicas of {plural(phase.recovery.replica_gpus, 'GPU')} "
        "at the same step time. The dashed line is this job."
    )
    return Panel("goodput", "Goodput against cluster size", caption, spec)


def split(phase: Phase, rl: RlPhase, number: int) -> Panel:
    splits, hourly = rl.splits[::-1], 3600 * phase.scenario.training.global_batch
    gpus = [one.rollout_gpus for one in splits]
    sides = {"the trainer alone": [s.trainer_s for s in splits], "the rollouts alone": [s.rollouts_s for s in splits]}
    traces: list[Spec] = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": name,
            "x": gpus,
            "y": [hourly / step_s for step_s in steps],
            "line": {"color": colour, "dash": "dash", "width": 1.5},
            "hoverinfo": "skip",
        }
        for (name, steps), colour in zip(sides.items(), SERIES[1:], strict=False)
    ]
    texts = [
        f"{s.trainer_gpus:,} train, {s.rollout_gpus:,} roll out: {figure(s.episodes_per_hour)} an hour<br>"
        f"idle {s.trainer_idle:.0%} and {s.rollouts_idle:.0%}; {s.staleness_mean:.1f} steps stale"
        + "<br>the trainer does not fit"
        * (not s.fits)
        for s in splits
    ]
    marker = {
        "color": [SERIES[0] if s.fits else ALARM for s in splits],
        "symbol": ["circle" if s.fits else "x" for s in splits],
        "size": [14 if s == rl.chosen else 8 for s in splits],
    }
    rates = [one.episodes_per_hour for one in splits]
    loop = {"type": "scatter", "mode": "lines+markers", "name": "the loop", "x": gpus, "y": rates, "marker": marker}
    traces.append({**loop, "line": {"color": SERIES[0]}, **hover(texts)})
    x = axis(f"GPUs for rollouts, of {phase.gpus:,}", tickvals=gpus)
    spec = chart(traces, x, axis("episodes an hour", range=[0, 1.6 * max(rates)]), showlegend=True)
    caption = "Each point is a legal split, and the large one is taken. A cross is a trainer that does not fit."
    title = f"Throughput against the split: {phase.name}"
    return Panel(f"split-{number}", title, caption, spec, notes=words.rl_rows(rl))


def panels(plan: Plan, others: Mapping[str, Plan]) -> list[Panel]:
    versus = [Panel("versus", "What-ifs", table=DataTable(words.VERSUS_HEADERS, words.versus_rows(plan, others)))]
    splits = [split(phase, phase.rl, number) for number, phase in enumerate(plan.phases) if phase.rl]
    return [calendar(plan), *versus * bool(others), cost(plan), goodput(plan), *splits]
