"""A diagnosis: measured beside predicted, each trace's parts beside ours, and the causes."""

from planner.studies.diagnosis.result import Diagnosis, Parts, TraceGap
from planner.views.figures import colours, plots
from planner.views.figures.panel import Card, DataTable, Panel
from planner.views.format import diagnosis as words
from planner.views.format.leads import chance, change
from planner.views.format.text import seconds

MEASURED, PREDICTED, EXPLAINED = colours.ALARM, colours.ACCENT, colours.INK
ROW_PX = 44
LABEL_ROOM = 1.15  # an axis runs this far past the longest bar
MAX_LABEL_LENGTH = 32


def cards(found: Diagnosis) -> list[Card]:
    if found.chance_own_error is None:
        return []
    worst = max(found.runs, key=lambda run: run.ratio)
    tone = "bad" if found.verdict in ("slower", "mixed") else ""
    times = f"{seconds(worst.measured_s)} measured, {seconds(worst.predicted_s)} predicted"
    shown = [
        Card("gap", "Gap" if len(found.runs) == 1 else "Largest gap", change(worst.ratio), times, tone),
        Card("own-error", "Only our error", chance(found.chance_own_error), "the chance that nothing is wrong"),
    ]
    if found.causes:
        first = found.causes[0]
        shown.append(Card("cause", "Likeliest cause", first.cause, f"{words.cause_chance(first)}: {first.size}"))
        shown.append(Card("gain", "If it is mended", change(1 + first.gain), "throughput"))
    return shown


def panels(found: Diagnosis) -> list[Panel]:
    shown = [_runs_panel(found)] if found.runs else []
    shown += [_trace_panel(gap, number) for number, gap in enumerate(found.traces)]
    if found.links:
        shown.append(Panel("links", "The links", notes=[words.link_row(link) for link in found.links]))
    for number, cause in enumerate(found.causes, 1):
        title = words.cause_title(number, cause)
        shown.append(Panel(f"cause-{number}", title, notes=words.cause_rows(found, cause)))
    if found.advice:
        table = DataTable(["Throughput"], [[words.advice_text(advice)] for advice in found.advice])
        shown.append(Panel("what-to-change", words.advice_heading(found), table=table))
    return shown


def _runs_panel(found: Diagnosis) -> Panel:
    """Times are drawn over the prediction, so that runs of any length share an axis."""
    runs = found.runs
    rows = plots.row_numbers(runs)
    highs = [run.result.step.time_high_s / run.predicted_s for run in runs]
    hovers = plots.hover([plots.escape(", ".join(words.run_cells(run))) for run in runs])
    band = colours.tint(PREDICTED, 0.3)
    widths = [high - 1 / high for high in highs]
    ratios = [run.ratio for run in runs]
    traces = [
        plots.horizontal_bars(x=widths, base=[1 / high for high in highs], y=rows, width=0.5, marker={"color": band}),
        plots.scatter("markers", x=ratios, y=rows, marker={"color": MEASURED, "size": 11}),
    ]
    legend = {"our 80% interval": band, "measured": MEASURED}
    if first := next((cause for cause in found.causes if not cause.is_stated), None):
        explained = [effect.predicted_s / run.predicted_s for effect, run in zip(first.runs, runs, strict=True)]
        marker = {"color": EXPLAINED, "size": 17, "symbol": "diamond-open"}
        traces.append(plots.scatter("markers", x=explained, y=rows, marker=marker))
        legend[f"predicted with the cause {first.cause}"] = EXPLAINED
        ratios = ratios + explained
    chart = plots.chart(
        [trace | hovers for trace in traces],
        plots.axis("step time over the prediction", range=[0, LABEL_ROOM * max(*ratios, *highs)], ticksuffix="×"),
        plots.row_axis([plots.escape(run.id[-MAX_LABEL_LENGTH:]) for run in runs]),
        80 + ROW_PX * len(runs),
        shapes=[plots.vertical_line(1, PREDICTED, "solid")],
    )
    table = DataTable(words.RUN_HEADERS, [words.run_cells(run) for run in runs])
    return Panel("gaps", "Measured beside predicted", figure=chart, table=table, legend=legend)


def _trace_panel(gap: TraceGap, number: int) -> Panel:
    series = {"traced": (gap.trace.parts_s, MEASURED)}
    if gap.predicted_s:
        series["predicted"] = (gap.predicted_s, PREDICTED)
    bars = []
    for index, (parts_s, colour) in enumerate(series.values()):
        rows = [row + 0.38 * (index - (len(series) - 1) / 2) for row in plots.row_numbers(parts_s)]
        labels = [seconds(part_s) if part_s else "" for part_s in parts_s]
        bars.append(plots.labelled_bars(list(parts_s), colour, labels, y=rows, width=0.36, textfont={"size": 11}))
    longest_s = max(max(parts_s) for parts_s, _ in series.values())
    chart = plots.chart(
        bars,
        plots.axis("seconds of a step", range=[0, LABEL_ROOM * longest_s]),
        plots.row_axis([words.PART_NAMES[name] for name in Parts._fields]),
        80 + ROW_PX * len(Parts._fields),
        barmode="overlay",
    )
    legend = {name: colour for name, (_, colour) in series.items()}
    return Panel(f"trace-{number}", words.trace_title(gap), words.unclassed_text(gap), figure=chart, legend=legend)
