"""A sweep as a table for the terminal, and as CSV."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from planner.files.tree import Tree, flattened
from planner.spec.scenario import FORMAT
from planner.studies.common import metrics
from planner.studies.sweeps.sweep_result import Sweep, SweepRow
from planner.views.format.settings import key_names, layout_text, value_text
from planner.views.format.text import CONTROLS, figure, labelled, plural

# The last ones give way when the keys need the room.
COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "needed_gib": ("GiB", "{:,.1f}".format),
    "time_s": ("Step s", figure),
    "tokens_per_s_per_gpu": ("Tok/s/GPU", figure),
    "days": ("Days", figure),
    "usd_per_billion_tokens": ("$/B tok", figure),
    "optimizer_time_s": ("Optim s", figure),
    "mfu": ("MFU", "{:.1%}".format),
}
LEAST_ANSWERS, MOST_WARNINGS = 4, 4


def sweep_screen(found: Sweep, width: int) -> RenderableType:
    return Group(*_table(found, width), "", sweep_summary(found))


def _table(found: Sweep, width: int) -> Iterator[RenderableType]:
    """Laid out here, since a reason or a layout runs across the columns. Keys that have no room go above their rows."""
    numbers, labels = [row.figures for row in found.rows], dict(zip(found.over, key_names(found.over), strict=True))
    keys = {key: [label, *(value_text(row.point[key]) for row in found.rows)] for key, label in labels.items()}
    answers = [["Fits", *("yes" if row.fits else "no" if row.result else "illegal" for row in found.rows)]]
    for name, (label, show) in COLUMNS.items():
        if any(name in row for row in numbers):
            answers.append([label, *(show(row[name]) if name in row else "" for row in numbers)])
    while keys and _width([*keys.values(), *answers[:LEAST_ANSWERS]]) > width:
        del keys[max(keys, key=lambda key: (len(found.over[key]) == 1, _width([keys[key]])))]
    while len(answers) > LEAST_ANSWERS and _width([*keys.values(), *answers]) > width:
        answers.pop()
    table = [*keys.values(), *answers]
    widths = [_width([column]) for column in table]
    texts = ["  ".join(map(str.rjust, line, widths)).rstrip() for line in zip(*table, strict=True)]
    yield Text(texts[0], style="bold")
    above = ""
    for row, text in zip(found.rows, texts[1:], strict=True):
        if above != (words := " ".join(f"{labels[k]}={value_text(row.point[k])}" for k in labels if k not in keys)):
            yield Text(above := words, style="cyan")
        yield Text(text, style="" if row.fits else "red" if row.result else "yellow")
        if remark := row.error or (found.search and row.result and layout_text(row.result)):
            yield Padding(Text(remark, style="dim"), (0, 0, 0, 4), expand=False)


def _width(table: list[list[str]]) -> int:
    return sum(max(map(len, column)) + 2 for column in table) - 2


def sweep_summary(found: Sweep) -> RenderableType:
    legal, fitting = [row for row in found.rows if row.result], [row for row in found.rows if row.fits]
    counts = {"fit": len(fitting), "over memory": len(legal) - len(fitting), "illegal": len(found.rows) - len(legal)}
    total = math.prod(map(len, found.over.values()))
    size = f"{total:,}" if len(found.rows) == total else f"{len(found.rows):,} finished of {total:,}"
    rows: list[tuple[str, str | Text]] = [
        ("Points", f"{size}: " + ", ".join(f"{number:,} {kind}" for kind, number in counts.items() if number))
    ]
    if fitting:
        fastest = max(fitting, key=lambda row: row.figures["tokens_per_s_per_gpu"])
        cheapest = min(fitting, key=lambda row: row.figures["usd_per_billion_tokens"])
        rows.append(("Best rate", f"{_point(fastest)}: {figure(fastest.figures['tokens_per_s_per_gpu'])} tokens/s/GPU"))
        if cheapest.figures["usd_per_billion_tokens"] < fastest.figures["usd_per_billion_tokens"]:
            cost = figure(cheapest.figures["usd_per_billion_tokens"])
            rows.append(("Cheapest", f"{_point(cheapest)}: ${cost} for a billion tokens"))
    return labelled([*rows, *(_caveats(legal) if legal else ())])


def _point(row: SweepRow) -> str:
    return " ".join(f"{k}={value_text(v)}" for k, v in zip(key_names(row.point), row.point.values(), strict=True))


def _caveats(legal: list[SweepRow]) -> Iterator[tuple[str, str | Text]]:
    results = [row.result for row in legal if row.result]
    spread = max(result["step"]["time_high_s"] / result["step"]["time_s"] for result in results)
    yield "Interval", f"80%: a step may take {1 / spread - 1:+.0%} to {spread - 1:+.0%} of its estimate, at the widest"
    prices = sorted({result["scenario"]["cluster"]["usd_per_gpu_hour"] for result in results})
    span = " to ".join(dict.fromkeys(f"${price:.2f}" for price in (prices[0], prices[-1])))
    yield "Price", f"{span} a GPU-hour, assumed unless you set cluster.usd_per_gpu_hour"
    warnings = Counter(warning for result in results for warning in result["warnings"])
    for warning, rows in warnings.most_common(MOST_WARNINGS):
        yield "Warning", Text(warning + f" ({plural(rows, 'row')})" * (rows < len(results)), style="yellow")
    if len(warnings) > MOST_WARNINGS:
        yield "", f"and {len(warnings) - MOST_WARNINGS:,} more; CSV and JSON have each row's warnings"


def sweep_csv(found: Sweep) -> str:
    """Every sweep has the same columns after its own keys; a search adds the keys that it chose."""
    chosen = metrics.REPORTED if found.search else ()
    text = io.StringIO()
    names = [*found.over, "fits", "error", *metrics.NAMES, *chosen, "bottleneck", "warnings", "version", "format"]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, names))
    for row in found.rows:
        cells: Tree = {"error": row.error, "version": found.version, "format": FORMAT}
        if row.result:
            words = {"bottleneck": row.result["bottleneck"], "warnings": " ".join(row.result["warnings"])}
            cells |= flattened(row.result["scenario"]) | row.figures | words | {"fits": row.fits, "format": FORMAT}
        cells |= row.point
        writer.writerow(_cell(cells.get(name)) for name in names)
    return text.getvalue()


def _cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, so an apostrophe goes before it."""
    if isinstance(value, str):
        text = CONTROLS.sub(" ", value)
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return "" if value is None else json.dumps(value, ensure_ascii=False)
