"""A sweep as a table for the terminal, and as CSV."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from planner.files.tree import Tree, flattened
from planner.spec.scenario import FORMAT
from planner.studies.common import metrics
from planner.studies.sweeps import headlines
from planner.studies.sweeps.questions import Of
from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.views.format import costs
from planner.views.format.gaps import row_gap, sweep_caveat
from planner.views.format.settings import key_names, layout_text, value_text
from planner.views.format.text import (
    CONTROLS,
    LabelledRow,
    Rows,
    bold,
    figure,
    labelled,
    plural,
    small_print,
    warning_row,
)

# For each figure, its header and the function that formats it.
COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "needed_gib": ("GiB", "{:,.1f}".format),
    "time_s": ("Step s", figure),
    "tokens_per_s_per_gpu": ("Tok/s/GPU", figure),
    "days": ("Days", figure),
    "usd_per_billion_tokens": ("$/B tok", figure),
    "optimizer_time_s": ("Optim s", figure),
    "mfu": ("MFU", "{:.1%}".format),
    "days_p50": ("Days", figure),
    "cost_usd": ("Cost", costs.usd),
    "cost_low_usd": ("80% from", costs.usd),
    "cost_high_usd": ("to", costs.usd),
    "goodput": ("Goodput", "{:.1%}".format),
    "rl_step_s": ("RL step s", figure),
    "days_p90": ("Days p90", figure),
    "batch": ("Batch", value_text),
    "served_tokens_per_s_per_user": ("Tok/s/user", figure),
    "usd_per_million_tokens": ("$/M tok", figure),
    "usd_per_million_input": ("$/M in", figure),
    "usd_per_million_output": ("$/M out", figure),
    "margin": ("Margin", costs.share),
    "gpus": ("GPUs", value_text),
}
# The figures of each question's table. The last ones give way when the keys need the room.
SHOWN: dict[Of, tuple[str, ...]] = {
    "run": (
        "needed_gib",
        "time_s",
        "tokens_per_s_per_gpu",
        "days",
        "usd_per_billion_tokens",
        "optimizer_time_s",
        "mfu",
    ),
    "plan": ("days_p50", "cost_usd", "cost_low_usd", "cost_high_usd", "goodput", "rl_step_s", "days_p90"),
    "inference": (
        "batch",
        "served_tokens_per_s_per_user",
        "usd_per_million_tokens",
        "usd_per_million_input",
        "usd_per_million_output",
        "margin",
        "gpus",
    ),
}
MIN_RESULT_COLUMNS = 4
COLUMN_GAP = "  "
MAX_WARNINGS = 4

TextColumn = list[str]
"""A header, and then a cell for each row."""


def sweep_screen(sweep: Sweep, width: int) -> RenderableType:
    return Group(*_caveat(sweep), *_table(sweep, width), "", _summary(sweep))


def sweep_summary(sweep: Sweep) -> RenderableType:
    """The screen without its table."""
    return Group(*_caveat(sweep), _summary(sweep))


def _caveat(sweep: Sweep) -> list[RenderableType]:
    caveat = sweep_caveat(sweep)
    return [Text(caveat, style="bold yellow"), ""] if caveat else []


# The table


def _table(sweep: Sweep, width: int) -> Iterator[RenderableType]:
    """The table, line by line. It is not a Rich table, since an error or a layout runs across the columns.

    A swept key that has no room for a column is shown above its rows, whenever its value changes.
    """
    labels = dict(zip(sweep.over, key_names(sweep.over), strict=True))
    key_columns, result_columns = _columns_that_fit(sweep, labels, width)
    hidden_labels = {key: label for key, label in labels.items() if key not in key_columns}
    header, *lines = _aligned_lines([*key_columns.values(), *result_columns])

    yield bold(header)
    previous_subheading = ""
    for row, line in zip(sweep.rows, lines, strict=True):
        subheading = _point_text(row, hidden_labels)
        if subheading != previous_subheading:
            yield Text(subheading, style="cyan")
            previous_subheading = subheading
        yield Text(line, style=_verdict(row).style)
        if remark := row_remark(sweep, row):
            yield Padding(Text(remark, style="dim"), (0, 0, 0, 4), expand=False)


def row_remark(sweep: Sweep, row: SweepRow) -> str:
    """Why the point is illegal, or what a search found for it and whether its host is too small."""
    if sweep.of != "run":
        return costs.row_remark(sweep, row)
    if not row.result:
        return row.error or ""
    found = layout_text(row.result) + row_gap(row) if sweep.search else ""
    return "; ".join(filter(None, (found, _overfull_host(row.result["memory"]))))


def _overfull_host(memory: Tree) -> str:
    """The table shows only the GPU's memory. A sweep from before there was offload has no figures of the host."""
    host_gib, capacity_gib = memory.get("host_gib", 0), memory.get("host_capacity_gib", 0)
    return f"needs {host_gib:,.1f} of {capacity_gib:,.1f} GiB in the host" if host_gib > capacity_gib else ""


def _columns_that_fit(
    sweep: Sweep, labels: dict[str, str], width: int
) -> tuple[dict[str, TextColumn], list[TextColumn]]:
    """The columns of the swept keys and of the results, less those for which there is no room."""
    key_columns = {}
    for key, label in labels.items():
        key_columns[key] = [label, *(value_text(row.point[key]) for row in sweep.rows)]
    result_columns = _result_columns(sweep)

    def is_too_wide(results: list[TextColumn]) -> bool:
        return _table_width([*key_columns.values(), *results]) > width

    def dispensability(key: str) -> tuple[bool, int]:
        """Keys with a single value go first, and then the widest."""
        return len(sweep.over[key]) == 1, _column_width(key_columns[key])

    while key_columns and is_too_wide(result_columns[:MIN_RESULT_COLUMNS]):
        del key_columns[max(key_columns, key=dispensability)]
    while len(result_columns) > MIN_RESULT_COLUMNS and is_too_wide(result_columns):
        result_columns.pop()
    return key_columns, result_columns


def _result_columns(sweep: Sweep) -> list[TextColumn]:
    """Whether each row fits, and then each figure that some row has."""
    result_columns = [["Fits", *(_verdict(row).word for row in sweep.rows)]]
    figures_by_row = [row.figures for row in sweep.rows]
    for name in SHOWN[sweep.of]:
        header, format_value = COLUMNS[name]
        cells = [format_value(figures[name]) if name in figures else "" for figures in figures_by_row]
        if any(cells):
            result_columns.append([header, *cells])
    return result_columns


class _RowVerdict(NamedTuple):
    word: str
    style: str


def _verdict(row: SweepRow) -> _RowVerdict:
    if row.fits:
        return _RowVerdict("yes", style="red" if row.obstacle else "")
    if row.result:
        return _RowVerdict("no", style="red")
    return _RowVerdict("illegal", style="yellow")


def _column_width(column: TextColumn) -> int:
    return max(map(len, column))


def _table_width(table: list[TextColumn]) -> int:
    return sum(map(_column_width, table)) + len(COLUMN_GAP) * (len(table) - 1)


def _aligned_lines(table: list[TextColumn]) -> Iterator[str]:
    widths = [_column_width(column) for column in table]
    for cells in zip(*table, strict=True):
        yield COLUMN_GAP.join(map(str.rjust, cells, widths)).rstrip()


def _point_text(row: SweepRow, labels: dict[str, str]) -> str:
    """The row's values of the keys in `labels`, such as "ep=8 micro_batch=2"."""
    return " ".join(f"{label}={value_text(row.point[key])}" for key, label in labels.items())


def _whole_point_text(row: SweepRow) -> str:
    return _point_text(row, dict(zip(row.point, key_names(row.point), strict=True)))


# The summary


def _summary(sweep: Sweep) -> RenderableType:
    """How many points fit, which are the fastest and cheapest, and what to bear in mind."""
    results = [row.result for row in sweep.rows if row.result]
    fitting = [row for row in sweep.rows if row.fits]
    rows: Rows = [_points_row(sweep, legal=len(results), fitting=len(fitting))]
    if sweep.of != "run":
        return small_print([(label, str(text)) for label, text in rows] + costs.sweep_rows(sweep, _whole_point_text))
    if fitting:
        rows += best_rows(fitting)
    if results:
        rows += [_interval_row(results), price_row(results), *_warning_rows(results)]
    return labelled(rows)


def _points_row(sweep: Sweep, legal: int, fitting: int) -> LabelledRow:
    finished = len(sweep.rows)
    total = math.prod(map(len, sweep.over.values()))
    size = f"{total:,}"
    if finished != total:
        size = f"{finished:,} finished of {total:,}"
    counts = {"fit": fitting, "over memory": legal - fitting, "illegal": finished - legal}
    outcomes = [f"{number:,} {outcome}" for outcome, number in counts.items() if number]
    return "Points", f"{size}: {', '.join(outcomes)}"


def best_rows(fitting: list[SweepRow]) -> Iterator[LabelledRow]:
    def rate(row: SweepRow) -> float:
        return row.figures["tokens_per_s_per_gpu"]

    def cost_usd(row: SweepRow) -> float:
        return row.figures["usd_per_billion_tokens"]

    fastest = max(fitting, key=rate)
    cheapest = min(fitting, key=cost_usd)
    yield "Best rate", f"{_whole_point_text(fastest)}: {figure(rate(fastest))} tokens/s/GPU"
    if cost_usd(cheapest) < cost_usd(fastest):
        yield "Cheapest", f"{_whole_point_text(cheapest)}: ${figure(cost_usd(cheapest))} for a billion tokens"


def _interval_row(results: list[Tree]) -> LabelledRow:
    steps = [result["step"] for result in results]
    factor = max(step["time_high_s"] / step["time_s"] for step in steps)
    span = f"{1 / factor - 1:+.0%} to {factor - 1:+.0%}"
    return "Interval", f"80%: a step may take {span} of its estimate, at the widest"


def price_row(results: list[Tree]) -> LabelledRow:
    prices = [result["scenario"]["cluster"]["usd_per_gpu_hour"] for result in results]
    lowest = f"${min(prices):.2f}"
    highest = f"${max(prices):.2f}"
    span = lowest if lowest == highest else f"{lowest} to {highest}"
    return "Price", f"{span} a GPU-hour, assumed unless you set cluster.usd_per_gpu_hour"


def _warning_rows(results: list[Tree]) -> Iterator[LabelledRow]:
    """The commonest warnings, each with the number of rows that have it unless all do."""
    warnings: Counter[str] = Counter()
    for result in results:
        warnings.update(result["warnings"])
    for warning, row_count in warnings.most_common(MAX_WARNINGS):
        if row_count < len(results):
            warning += f" ({plural(row_count, 'row')})"
        yield warning_row(warning)
    if len(warnings) > MAX_WARNINGS:
        yield "", f"and {len(warnings) - MAX_WARNINGS:,} more; CSV and JSON have each row's warnings"


# CSV


def sweep_csv(sweep: Sweep) -> str:
    names = _csv_names(sweep)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_csv_cell(name) for name in names)
    for row in sweep.rows:
        values = _csv_values(sweep, row)
        writer.writerow(_csv_cell(values.get(name)) for name in names)
    return text.getvalue()


def _csv_names(sweep: Sweep) -> list[str]:
    """Every sweep of a question has the same columns after its own keys. A search for layouts adds its choices."""
    names = [*sweep.over, "fits", "error", *headlines.NAMES[sweep.of]]
    if sweep.of != "run":
        serving = ["deployment", "cliff"] if sweep.of == "inference" else []
        return [*names, *serving, "obstacle", "warnings", "version", "format"]
    if sweep.search:
        names += metrics.REPORTED
    names += ["bottleneck", "warnings", "version", "format"]
    if sweep.search:
        names += ["gap", "proven", *(key for key in metrics.SOMETIMES_CHOSEN if key not in sweep.over)]
    return names


def _csv_values(sweep: Sweep, row: SweepRow) -> Tree:
    values: Tree = {"error": row.error, "version": sweep.version, "gap": row.gap, "proven": row.proven}
    if row.result:
        values |= flattened(row.result["scenario"])
        values |= row.figures
        values["bottleneck"] = row.result.get("bottleneck")
        values["warnings"] = " ".join(row.warnings)
        values["obstacle"] = row.obstacle
        if sweep.of == "inference":
            values["deployment"] = headlines.deployment_text(row.result)
            values["cliff"] = bool(row.result.get("edge"))
        values["fits"] = row.fits
    values["format"] = FORMAT
    return values | row.point


def _csv_cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, so an apostrophe goes before it."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    text = CONTROLS.sub(" ", value)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + text
    return text
