"""A user's GEMM timings, in a CSV file as a script or a spreadsheet saves it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from planner.files.errors import ScenarioError, refuse
from planner.spec.loading import catalog
from planner.spec.system import Precision
from planner.spec.values import NAME, Table, real, validate, whole

Size = Annotated[int, whole(1, 2**26)]
REQUIRED = {"m", "n", "k", "time_us"}
# Columns that cannot change what a row means. Any other might, as `batch` or `precision` would, and is refused.
LABELS = {"id", "name", "date", "host", "note", "notes", "comment", "comments", "remarks", "tflops", "gflops"}
MAX_LINES = 100_000
MAX_TITLE_LINES = 100
MAX_COLUMNS = 100

CsvLine = tuple[int, list[str]]
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = r"([1-9]\d{{0,2}}([{groups}'’\s])\d{{3}}(?:\2\d{{3}})*|\d*)(?:[{point}](\d*))?([eE][-+]?\d+)?"
_OTHER = {".": ",", ",": "."}


class GemmRow(Table):
    """`pass` and `source` are labels: a GEMM's time depends only on its shape and dtype."""

    m: Size
    n: Size
    k: Size
    time_us: Annotated[float, real(1e-3, 1e9)]
    dtype: Precision = "bf16"
    system: Annotated[str, NAME, AfterValidator(lambda name: catalog.shipped_name("system", name) or name)] = ""
    source: str = ""
    direction: Annotated[Literal["fwd", "dgrad", "wgrad"], NAME] = "fwd"


def _columns(cells: list[str]) -> list[str]:
    """`Time (µs)` is `time_us`."""
    names = [re.sub(r"[\W_]+", "_", re.sub("[µμ]", "u", cell.lower())).strip("_") for cell in cells]
    return ["direction" if name == "pass" else name for name in names]


def _read_as(cell: str, point: str) -> str | None:
    """The number in plain form, if the cell is one where `point` marks decimals and the other mark thousands."""
    match = re.fullmatch(_GROUPED.format(point=point, groups=_OTHER[point]), cell)
    units, _, fraction, exponent = match.groups("") if match else ("",) * 4
    return (re.sub(r"\D", "", units) or "0") + f".{fraction or 0}{exponent}" if units or fraction else None


def _points(cell: str, is_count: bool) -> list[str]:
    """The decimal marks under which a cell makes sense."""
    read = {point: _read_as(cell, point) for point in _OTHER}
    return [point for point, text in read.items() if text and not (is_count and float(text) % 1)]


def _number(name: str, cell: str, known: str | None, delimiter: str) -> str:
    """`known` is the decimal mark, if other cells show it. A time that could be read two ways is refused."""
    if re.fullmatch(r"\d+", cell):
        return cell
    points, usual = _points(cell, name != "time_us"), "," if delimiter == ";" else "."
    if len(points) == 2 and (mark := _TWO_WAYS.fullmatch(cell)):
        if not known and name == "time_us" and mark[1] != usual:
            rule = "the mark could be for decimals or for thousands"
            raise refuse(name, cell, rule, [re.sub("[.,]", "", cell), f"{cell.replace(',', '.')}0"])
        points = [known or usual]
    return (points and _read_as(cell, points[0])) or cell


def _lines(path: Path, text: str, delimiter: str) -> Iterator[CsvLine]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise ScenarioError(f"{path}, line {reader.line_num}: {error}.") from None


def read_gemms(path: Path, text: str) -> list[GemmRow]:
    """The header is the first line that has the required columns; anything above it is a title."""
    if text.count("\n") > MAX_LINES:
        raise ScenarioError(f"{path}: a table of GEMM timings is limited to {MAX_LINES:,} lines.")
    closest: set[str] = set()
    for delimiter in ",;\t|":
        lines = _lines(path, text, delimiter)
        for _, cells in islice(lines, MAX_TITLE_LINES + 1):
            if set(header := _columns(cells[:MAX_COLUMNS])) >= REQUIRED:
                return _rows(path, header, list(lines), delimiter)
            closest = max(closest, REQUIRED & set(header), key=len)
    if len(closest) == len(REQUIRED) - 1:
        raise ScenarioError(f"{path}: the header of these GEMM timings has no column {min(REQUIRED - closest)}.")
    raise ScenarioError(
        f"{path}: not measured runs (JSON lines), an nccl-tests log, "
        "or GEMM timings (CSV with the columns m, n, k and time_us)."
    )


def _rows(path: Path, header: list[str], lines: list[CsvLine], delimiter: str) -> list[GemmRow]:
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ScenarioError(f"{path}: the column {twice[0]} appears twice.")
    column = header.index("time_us")
    times = {cell.strip() for _, cells in lines for cell in cells[column : column + 1]}
    marks = {points[0] for cell in times if len(points := _points(cell, False)) == 1}
    known, rows = marks.pop() if len(marks) == 1 else None, []
    for number, cells in lines:
        filled = [(header[i] if i < len(header) else "", cell.strip()) for i, cell in enumerate(cells) if cell.strip()]
        try:
            if any(not name for name, _ in filled):
                raise ScenarioError("a value has no column above it.")
            if filled and _columns(cells) != header:
                row = {key: _number(key, cell, known, delimiter) if key in REQUIRED else cell for key, cell in filled}
                rows.append(validate(GemmRow, {key: row[key] for key in row if key not in LABELS}, "gemm"))
        except ScenarioError as error:
            raise ScenarioError(f"{path}, line {number}: {str(error).replace('direction', 'pass')}") from None
    if not rows:
        raise ScenarioError(f"{path}: there are no timings under the header.")
    return rows
