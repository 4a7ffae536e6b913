"""Predicted against measured, with each point naming its source."""

from math import log10
from textwrap import wrap

from planner.studies.accuracy.data.serving_runs import BASES, Predicted, ServingValidation
from planner.studies.accuracy.result import Validation
from planner.studies.accuracy.scoring import Prediction, Scores
from planner.views.figures.style import (
    DECADES,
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
)
from planner.views.format.text import figure, plural
from planner.views.terminal.accuracy import SERVING_HEADERS, serving_note, serving_rows

ScatterPoint = tuple[Prediction, float, float, str]  # measured, predicted, and what of
Dot = tuple[float, float, str]  # measured, predicted, and its words
KINDS = {"dense": "dense", "moe": "MoE"}


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def _words(point: ScatterPoint, unit: str) -> str:
    prediction, measured, predicted, what = point
    run = prediction.run
    lines = [
        f"{run.id} ({run.family})",
        f"{what}: measured {figure(measured)} {unit}, predicted {figure(predicted)} {unit}",
        *wrap(f"source: {run.source or 'not given'}", 64),
    ]
    return "<br>".join(map(literal, lines))


def _scatter(groups: dict[str, list[Dot]], quantity: str, unit: str) -> Spec:
    sizes = [size for dots in groups.values() for measured, predicted, _ in dots for size in (measured, predicted)]
    ends = [min(sizes) / 1.3, max(sizes) * 1.3]
    line = {"line": {"color": MUTED, "width": 1, "dash": "dash"}, "hoverinfo": "skip"}
    traces: list[Spec] = [{"type": "scatter", "mode": "lines", "name": "exact", "x": ends, "y": ends, **line}]
    for i, (name, dots) in enumerate(groups.items()):
        if dots:
            marker = {"color": SERIES[i], "symbol": SYMBOLS[i], "size": 7, "opacity": 0.75}
            places = {"x": [dot[0] for dot in dots], "y": [dot[1] for dot in dots]}
            words = hover([dot[2] for dot in dots])
            traces.append({"type": "scatter", "mode": "markers", "name": name, "marker": marker, **places, **words})
    scale = {"type": "log", "range": [log10(end) for end in ends], **DECADES}
    x, y = (axis(f"{side} {quantity} ({unit})", **scale) for side in ("measured", "predicted"))
    return chart(traces, x, y, 440, showlegend=True)


def _against(points: list[ScatterPoint], quantity: str, unit: str) -> Spec:
    groups = {
        name: [(point[1], point[2], _words(point, unit)) for point in points if point[0].run.kind == kind]
        for kind, name in KINDS.items()
    }
    return _scatter(groups, quantity, unit)


def cards(validation: Validation) -> list[Card]:
    scores = validation.cross_validated or validation.fitted
    made = [
        Card(part, label, _percent(error.error), f"mean over {plural(error.runs, 'run')}, by family")
        for part, label in (("time", "Step-time error"), ("memory", "Memory error"))
        if (error := getattr(scores, part).get("overall"))
    ]
    return [
        *made,
        Card("fit", "Verdicts right", _percent(scores.fit.accuracy), "fits or does not"),
        Card("missed", "Missed overflows", _percent(scores.fit.missed_oom), "of out-of-memory runs were said to fit"),
        Card("coverage", "Inside the interval", _percent(scores.interval_coverage), "of step times; the aim is 80%"),
        Card("regret", "Regret", _percent(scores.mean_regret), "speed lost by choosing the predicted best"),
    ]


def _errors(kinds: dict[str, Scores], part: str, title: str) -> Panel:
    rows = [
        [group, str(error.runs), *(_percent(getattr(scores, part)[group].error) for scores in kinds.values())]
        for group, error in getattr(next(iter(kinds.values())), part).items()
    ]
    return Panel(
        f"{part}-errors", title, table=DataTable(["Group", ">Runs", *(f">{k}" for k in kinds)], rows), wide=False
    )


def panels(validation: Validation) -> list[Panel]:
    made, held_out = validation.predictions, validation.cross_validated
    times = [(p, p.run.measured.step_time_s or 0, p.time_s, "step") for p in made if p.time_errors]
    sizes = [
        (p, size, p.memory_gib[key], key.removesuffix("_gib"))
        for p in made
        if p.memory_errors
        for key, size in p.run.measured.memory.items()
    ]
    kinds = {"Cross-validated": held_out, "Fitted": validation.fitted} if held_out else {"Error": validation.fitted}
    parts = [(times, "time", "Step time", "s"), (sizes, "memory", "Peak memory", "GiB")]
    caption = "Hover over a point for its run and its source."
    worst = [
        [miss.id, figure(miss.measured_s), figure(miss.predicted_s), f"{miss.error:+.0%}", miss.source]
        for miss in (held_out or validation.fitted).worst
    ]
    table = DataTable(["Run", ">Measured (s)", ">Predicted (s)", ">Error", "Source"], worst)
    return [
        *(
            Panel(f"measured-{part}", title, caption, _against(points, title.lower(), unit), wide=False)
            for points, part, title, unit in parts
            if points
        ),
        *(_errors(kinds, part, f"{title}: mean error") for points, part, title, _ in parts if points),
        *([Panel("worst", "The worst step times", table=table)] if worst else []),
    ]


def _serving_dot(one: Predicted) -> Dot:
    run, measured, predicted = one.run, one.run.tokens_per_s_per_gpu, one.tokens_per_s_per_gpu
    rates = f"measured {figure(measured)}, predicted {figure(predicted)} ({one.error:+.0%})"
    return measured, predicted, "<br>".join(map(literal, [run.id, rates, *wrap(f"source: {run.source}", 64)]))


def serving_panels(serving: ServingValidation) -> list[Panel]:
    groups = {
        name: [_serving_dot(one) for one in serving.cross_validated if one.run.basis == basis]
        for basis, name in BASES.items()
    }
    drawn, table = _scatter(groups, "rate", "tokens/s/GPU"), DataTable(SERVING_HEADERS, serving_rows(serving))
    return [
        Panel(
            "measured-serving", "Serving throughput", "Cross-validated. Hover for a run's source.", drawn, wide=False
        ),
        Panel("serving-errors", "Serving throughput: error", serving_note(serving), table=table, wide=False),
    ]
