"""A sensitivity study: its headline numbers, the tornado charts, and every factor in a table."""

from collections.abc import Callable, Sequence

from planner.studies.assumptions.result import Factor, Sensitivity, usd_per_billion_tokens
from planner.views.figures import colours, plots
from planner.views.figures.panel import Card, DataTable, Panel
from planner.views.format import assumptions as words
from planner.views.format.phrases import interval, price
from planner.views.format.text import figure, seconds

MOST_BARS = 14
ROW_PX = 30
END_COLOURS = {"low value": colours.SERIES[0], "high value": colours.SERIES[1]}
LABEL_ROOM = 0.16  # of the axis, on each side, for the values at the bars' ends
Effects = Callable[[Factor], tuple[float, float]]


def cards(found: Sensitivity) -> list[Card]:
    versus = found.versus
    if versus is None:
        step = found.result.step
        cost = f"a billion tokens, at {price(found.result.scenario)}"
        return [
            Card("step", "Step", seconds(step.time_s), f"80% interval {interval(step)}"),
            Card("token-cost", "Cost", f"${figure(found.usd_per_billion_tokens)}", cost),
        ]
    shown = []
    for side, result in found.results.items():
        note = f"a billion tokens, at {price(result.scenario)}"
        if not result.fits:
            note = f"does not fit; otherwise this for {note}"
        tone = "" if result.fits else "bad"
        shown.append(Card(side, words.names(found)[side], f"${figure(usd_per_billion_tokens(result))}", note, tone))
    value, _, note = words.break_even_text(found, versus).partition(" ")
    return [*shown, Card("break-even", "Break-even price", value, note)]


def panels(found: Sensitivity) -> list[Panel]:
    versus = found.versus
    if versus:
        first, second = words.names(found).values()
        cost_axis = f"cost of a token with {second}, against {first} (%)"
        step_axis = f"step time with {second}, against {first} (%)"
    else:
        cost_axis, step_axis = "change in the cost of a token (%)", "change in the step time (%)"
    cost = _tornado(found, lambda one: (one.effect_low, one.effect_high), words.base_level(found), cost_axis)
    step_level = versus.step_ratio - 1 if versus else 0.0
    step = _tornado(found, lambda one: (one.step_effect_low, one.step_effect_high), step_level, step_axis)

    caption = "Each key is changed alone, to the value at each end of its bar."
    if versus:
        caption += " It changes in both jobs unless one is named. A bar that crosses the dashed line changes the order."
    step_caption = "A price does not move a step, and more GPUs or a smaller batch shorten it without making a token "
    step_caption += "cheaper."
    notes = [*words.problem_rows(found), *words.no_effect_rows(found, in_full=False)]
    return [
        _chart_panel("tornado", "The cost of a token", caption, cost),
        _chart_panel("tornado-step", "The step time", step_caption, step),
        Panel("factors", "Every factor that has an effect", words.legend(found), table=_table(found)),
        *([Panel("no-bars", "Values and keys that have no bar", notes=notes)] if notes else []),
    ]


def _chart_panel(panel_id: str, title: str, caption: str, chart: plots.Spec | None) -> Panel:
    if chart is None:
        return Panel(panel_id, title, "No factor moves it by 0.1%.")
    return Panel(panel_id, title, caption, figure=chart, legend=END_COLOURS)


def _tornado(found: Sensitivity, effects: Effects, level: float, axis_title: str) -> plots.Spec | None:
    """Bars from `level`, the longest at the top."""

    def size(factor: Factor) -> float:
        return max(map(abs, effects(factor)))

    ranked = sorted(found.factors, key=size, reverse=True)
    factors = [factor for factor in ranked if size(factor) >= words.SMALLEST_SHOWN][:MOST_BARS]
    if not factors:
        return None
    traces = [_bars(found, factors, effects, level, end) for end in (0, 1)]
    reached = [100 * (level + effect) for factor in factors for effect in (0, *effects(factor))]
    lines = [plots.vertical_line(100 * level, colours.INK, "solid")]
    if found.versus:
        reached.append(0)
        lines.append(plots.vertical_line(0, colours.ALARM))
    room = LABEL_ROOM * (max(reached) - min(reached))
    x_axis = plots.axis(plots.escape(axis_title), range=[min(reached) - room, max(reached) + room], tickformat="+~f")
    y_axis = plots.row_axis([plots.escape(words.label(found, factor)) for factor in factors])
    return plots.chart(traces, x_axis, y_axis, 80 + ROW_PX * len(factors), barmode="overlay", shapes=lines)


def _bars(found: Sensitivity, factors: Sequence[Factor], effects: Effects, level: float, end: int) -> plots.Spec:
    """The bars of the low ends (0) or the high ones (1). Where both point one way, they share the row."""
    lengths, rows, widths, labels, hovers = [], [], [], [], []
    for row, factor in enumerate(factors):
        low, high = effects(factor)
        effect = (low, high)[end]
        value, step, cost = words.levels(found, factor)[end]
        shares_row = low * high > 0
        lengths.append(100 * effect)
        rows.append(row + (0.44 * end - 0.22 if shares_row else 0))
        widths.append(0.4 if shares_row else 0.6)
        has_bar = abs(effect) >= words.SMALLEST_SHOWN  # Plotly cannot tell on which side a bar of no width ends
        labels.append(plots.escape(words.setting(value)) if has_bar else "")
        lines = [
            f"{words.label(found, factor)} = {words.setting(value)} (now {words.setting(factor.value)})",
            f"step {words.percent(step)}, cost of a token {words.percent(cost)}",
            factor.origin,
        ]
        hovers.append(plots.escaped_lines(lines))
    colour = list(END_COLOURS.values())[end]
    bars = plots.labelled_bars(lengths, colour, labels, y=rows, width=widths, base=100 * level, textfont={"size": 11})
    return bars | plots.hover(hovers)


def _table(found: Sensitivity) -> DataTable:
    rows = []
    for factor in words.with_effect(found):
        values, steps, costs = zip(*words.levels(found, factor), strict=True)
        rows.append(
            [
                words.label(found, factor),
                words.setting(factor.value),
                " to ".join(map(words.setting, values)),
                " to ".join(map(words.percent, steps)),
                " to ".join(map(words.percent, costs)),
                factor.origin,
            ]
        )
    return DataTable(["Key", ">Now", ">Low to high", ">Step", ">Cost", "Origin of the range"], rows)
