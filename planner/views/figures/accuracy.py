"""Predictions against measurements, with each point naming its source."""

from math import log10
from textwrap import wrap
from typing import NamedTuple

from planner.studies.accuracy.data.serving_runs import PHASES_BY_BASIS
from planner.studies.accuracy.result import Validation
from planner.studies.accuracy.scoring import Prediction, Scores
from planner.studies.accuracy.serving_scoring import ServingPrediction, ServingValidation
from planner.views.figures import colours, plots
from planner.views.figures.panel import MISSING, Card, DataTable, Panel
from planner.views.figures.plots import Spec
from planner.views.format.text import figure, plural
from planner.views.terminal.accuracy import (
    ANCHORED_HEADERS,
    ANCHORED_NOTE,
    SERVING_HEADERS,
    WORKLOAD_HEADERS,
    anchored_rows,
    serving_note,
    serving_rows,
    split_headers,
    split_rows,
    workload_rows,
)

MODEL_KIND_LABELS = {"dense": "dense", "moe": "MoE"}
TOOLTIP_WIDTH = 64  # characters


class PlottedQuantity(NamedTuple):
    """Something that is predicted and measured. `key` is its field in `Scores`."""

    key: str
    title: str
    unit: str


STEP_TIME = PlottedQuantity("time", "Step time", "s")
PEAK_MEMORY = PlottedQuantity("memory", "Peak memory", "GiB")


class ParityPoint(NamedTuple):
    """One point of a plot of predicted against measured."""

    series: str
    measured: float
    predicted: float
    tooltip: str


def cards(validation: Validation) -> list[Card]:
    scores = validation.cross_validated or validation.fitted
    error_cards = []
    for key, label in (("time", "Step-time error"), ("memory", "Memory error")):
        overall = getattr(scores, key).get("overall")
        if overall:
            note = f"mean over {plural(overall.runs, 'run')}, by family"
            error_cards.append(Card(key, label, _percent(overall.error), note))
    return [
        *error_cards,
        Card("fit", "Verdicts right", _percent(scores.fit.accuracy), "fits or does not"),
        Card("missed", "Missed overflows", _percent(scores.fit.missed_oom), "of out-of-memory runs were said to fit"),
        Card("coverage", "Inside the interval", _percent(scores.interval_coverage), "of step times; the aim is 80%"),
        Card("regret", "Regret", _percent(scores.mean_regret), "speed lost by choosing the predicted best"),
    ]


def _percent(share: float | None) -> str:
    if share is None:
        return MISSING
    return f"{share:.1%}"


def training_panels(validation: Validation) -> list[Panel]:
    """A plot and a table of errors for each quantity that was measured, and then the worst predictions."""
    points_by_quantity = {
        STEP_TIME: _time_points(validation.predictions),
        PEAK_MEMORY: _memory_points(validation.predictions),
    }
    plot_panels = []
    table_panels = []
    for quantity, points in points_by_quantity.items():
        if points:
            plot_panels.append(_parity_panel(quantity, points))
            table_panels.append(_errors_panel(quantity, validation))
    scores = validation.cross_validated or validation.fitted
    if validation.cross_validated:
        table = DataTable(split_headers(validation), split_rows(validation))
        caption = "On your own cluster, expect the figures without the source."
        table_panels.append(Panel("splits", "Three ways to hold runs out", caption, table=table))
    if validation.anchored:
        table = DataTable(ANCHORED_HEADERS, anchored_rows(validation))
        table_panels.append(Panel("anchored", "After calibrating", f"This is {ANCHORED_NOTE}", table=table))
    if validation.workloads:
        table = DataTable(list(WORKLOAD_HEADERS), workload_rows(validation))
        caption = "These runs are in the plots, but in no other table. The errors are cross-validated by family."
        table_panels.append(Panel("workloads", "Newer workloads", caption, table=table))
    if scores.worst:
        table_panels.append(_worst_panel(scores))
    return plot_panels + table_panels


def _time_points(predictions: list[Prediction]) -> list[ParityPoint]:
    points = []
    for prediction in predictions:
        if prediction.time_errors:
            measured_s = prediction.run.measured.step_time_s or 0
            points.append(_training_point(prediction, "step", measured_s, prediction.time_s, STEP_TIME.unit))
    return points


def _memory_points(predictions: list[Prediction]) -> list[ParityPoint]:
    """A run gives a point for each of allocated and reserved memory that its source reports."""
    points = []
    for prediction in predictions:
        if not prediction.memory_errors:
            continue
        for key, measured_gib in prediction.run.measured.memory.items():
            name = key.removesuffix("_gib")
            predicted_gib = prediction.memory_gib[key]
            points.append(_training_point(prediction, name, measured_gib, predicted_gib, PEAK_MEMORY.unit))
    return points


def _training_point(prediction: Prediction, name: str, measured: float, predicted: float, unit: str) -> ParityPoint:
    run = prediction.run
    lines = [
        f"{run.id} ({run.family})",
        f"{name}: measured {figure(measured)} {unit}, predicted {figure(predicted)} {unit}",
        *wrap(f"source: {run.source or 'not given'}", TOOLTIP_WIDTH),
    ]
    return ParityPoint(run.kind, measured, predicted, plots.escaped_lines(lines))


def _parity_panel(quantity: PlottedQuantity, points: list[ParityPoint]) -> Panel:
    chart = _parity_chart(points, MODEL_KIND_LABELS, f"{quantity.title.lower()} ({quantity.unit})")
    caption = "Hover over a point for its run and its source."
    return Panel(f"measured-{quantity.key}", quantity.title, caption, chart, wide=False)


def _parity_chart(points: list[ParityPoint], series_labels: dict[str, str], axis_title: str) -> Spec:
    """Predicted against measured on equal logarithmic axes, so that an exact prediction lies on the diagonal."""
    values = [point.measured for point in points] + [point.predicted for point in points]
    ends = [min(values) / 1.3, max(values) * 1.3]
    diagonal = plots.scatter(
        "lines",
        name="exact",
        x=ends,
        y=ends,
        line={"color": colours.MUTED, "width": 1, "dash": "dash"},
        hoverinfo="skip",
    )
    traces = [diagonal]
    for index, (series, label) in enumerate(series_labels.items()):
        members = [point for point in points if point.series == series]
        if members:
            traces.append(_series_trace(index, label, members))

    log_range = [log10(end) for end in ends]
    x_axis = plots.axis(f"measured {axis_title}", type="log", range=log_range, **plots.LOG_TICKS)
    y_axis = plots.axis(f"predicted {axis_title}", type="log", range=log_range, **plots.LOG_TICKS)
    return plots.chart(traces, x_axis, y_axis, height_px=440, showlegend=True)


def _series_trace(index: int, label: str, points: list[ParityPoint]) -> Spec:
    return plots.scatter(
        "markers",
        name=label,
        marker={"color": colours.SERIES[index], "symbol": colours.SERIES_SYMBOLS[index], "size": 7, "opacity": 0.75},
        x=[point.measured for point in points],
        y=[point.predicted for point in points],
        **plots.hover([point.tooltip for point in points]),
    )


def _errors_panel(quantity: PlottedQuantity, validation: Validation) -> Panel:
    """The mean error in each group of runs."""
    if validation.cross_validated:
        headers = [">Cross-validated", ">Fitted"]
        all_scores = [validation.cross_validated, validation.fitted]
    else:
        headers = [">Error"]
        all_scores = [validation.fitted]
    columns = [getattr(scores, quantity.key) for scores in all_scores]
    rows = []
    for group, group_error in columns[0].items():
        cells = [_percent(column[group].error) for column in columns]
        rows.append([group, str(group_error.runs), *cells])
    table = DataTable(["Group", ">Runs", *headers], rows)
    return Panel(f"{quantity.key}-errors", f"{quantity.title}: mean error", table=table, wide=False)


def _worst_panel(scores: Scores) -> Panel:
    rows = [
        [miss.id, figure(miss.measured_s), figure(miss.predicted_s), f"{miss.error:+.0%}", miss.source]
        for miss in scores.worst
    ]
    table = DataTable(["Run", ">Measured (s)", ">Predicted (s)", ">Error", "Source"], rows)
    return Panel("worst", "The worst step times", table=table)


def serving_panels(validation: ServingValidation) -> list[Panel]:
    points = [_serving_point(prediction) for prediction in validation.cross_validated]
    chart = _parity_chart(points, PHASES_BY_BASIS, "rate (tokens/s/GPU)")
    caption = "Cross-validated. Hover for a run's source."
    table = DataTable(SERVING_HEADERS, serving_rows(validation))
    return [
        Panel("measured-serving", "Serving throughput", caption, chart, wide=False),
        Panel("serving-errors", "Serving throughput: error", serving_note(validation), table=table, wide=False),
    ]


def _serving_point(prediction: ServingPrediction) -> ParityPoint:
    run = prediction.run
    measured = run.tokens_per_s_per_gpu
    predicted = prediction.tokens_per_s_per_gpu
    lines = [
        run.id,
        f"measured {figure(measured)}, predicted {figure(predicted)} ({prediction.error:+.0%})",
        *wrap(f"source: {run.source}", TOOLTIP_WIDTH),
    ]
    return ParityPoint(run.basis, measured, predicted, plots.escaped_lines(lines))
