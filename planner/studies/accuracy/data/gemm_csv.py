"""A user's GEMM timings, read from a CSV file as a script or a spreadsheet saves it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator

from planner.files.errors import ScenarioError
from planner.spec.loading import catalog
from planner.spec.system import Precision
from planner.spec.values import NAME, Table, real, validate, whole
from planner.studies.accuracy.data.csv_numbers import NumberFormat

Dimension = Annotated[int, whole(1, 2**26)]

DELIMITERS = ",;\t|"
SHAPE_COLUMNS = {"m", "n", "k"}
REQUIRED_COLUMNS = {*SHAPE_COLUMNS, "time_us"}
# Columns that cannot change what a row means. Any other might, as `batch` or `precision` would, and is refused.
IGNORED_COLUMNS = {"id", "name", "date", "host", "note", "notes", "comment", "comments", "remarks", "tflops", "gflops"}
MAX_LINES = 100_000
MAX_TITLE_LINES = 100
MAX_COLUMNS = 100


class GemmRow(Table):
    """One timed GEMM.

    `direction` holds the column `pass`, which is a keyword in Python. It and `source` are only labels: a GEMM's time
    depends on its shape and dtype alone.
    """

    m: Dimension
    n: Dimension
    k: Dimension
    time_us: Annotated[float, real(1e-3, 1e9)]
    dtype: Precision = "bf16"
    system: Annotated[str, NAME, AfterValidator(lambda name: catalog.shipped_name("system", name) or name)] = ""
    source: str = ""
    direction: Annotated[Literal["fwd", "dgrad", "wgrad"], NAME] = "fwd"


class _CsvLine(NamedTuple):
    number: int
    cells: list[str]


def read_gemms(path: Path, text: str) -> list[GemmRow]:
    """The timings in `text`, which was read from `path`.

    The header is the first line that has the required columns under some delimiter. Anything above it is a title.
    """
    if text.count("\n") > MAX_LINES:
        raise ScenarioError(f"{path}: a table of GEMM timings is limited to {MAX_LINES:,} lines.")

    fewest_missing = REQUIRED_COLUMNS
    for delimiter in DELIMITERS:
        lines = _csv_lines(path, text, delimiter)
        for line in islice(lines, MAX_TITLE_LINES + 1):
            header = _column_names(line.cells[:MAX_COLUMNS])
            missing = REQUIRED_COLUMNS - set(header)
            if not missing:
                return _read_rows(path, header, list(lines), delimiter)
            fewest_missing = min(fewest_missing, missing, key=len)

    if len(fewest_missing) == 1:
        (column,) = fewest_missing
        raise ScenarioError(f"{path}: the header of these GEMM timings has no column {column}.")
    raise ScenarioError(
        f"{path}: not measured runs (JSON lines), an nccl-tests log, "
        "or GEMM timings (CSV with the columns m, n, k and time_us)."
    )


def _csv_lines(path: Path, text: str, delimiter: str) -> Iterator[_CsvLine]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield _CsvLine(reader.line_num, cells)
    except csv.Error as error:
        raise ScenarioError(f"{path}, line {reader.line_num}: {error}.") from None


def _column_names(cells: list[str]) -> list[str]:
    """A header's cells, spelt as the fields of `GemmRow` are: `Time (µs)` is `time_us`."""
    names = []
    for cell in cells:
        name = re.sub("[µμ]", "u", cell.lower())
        name = re.sub(r"[\W_]+", "_", name).strip("_")
        if name == "pass":
            name = "direction"
        names.append(name)
    return names


def _read_rows(path: Path, header: list[str], lines: list[_CsvLine], delimiter: str) -> list[GemmRow]:
    """The timings under the header. Empty lines and repeats of the header are skipped."""
    for name, count in Counter(header).items():
        if name and count > 1:
            raise ScenarioError(f"{path}: the column {name} appears twice.")

    time_column = header.index("time_us")
    times = {line.cells[time_column].strip() for line in lines if time_column < len(line.cells)}
    numbers = NumberFormat(times, delimiter)

    rows = []
    for line in lines:
        try:
            cells = _cells_by_column(header, line.cells)
            if cells and _column_names(line.cells) != header:
                rows.append(_gemm_row(cells, numbers))
        except ScenarioError as error:
            message = str(error).replace("direction", "pass")
            raise ScenarioError(f"{path}, line {line.number}: {message}") from None
    if not rows:
        raise ScenarioError(f"{path}: there are no timings under the header.")
    return rows


def _cells_by_column(header: list[str], cells: list[str]) -> dict[str, str]:
    """The cells that are not blank, under the names of their columns."""
    filled = {}
    for column, cell in zip_longest(header, cells, fillvalue=""):
        if not cell.strip():
            continue
        if not column:
            raise ScenarioError("a value has no column above it.")
        filled[column] = cell.strip()
    return filled


def _gemm_row(cells: dict[str, str], numbers: NumberFormat) -> GemmRow:
    values = {}
    for column, cell in cells.items():
        if column in SHAPE_COLUMNS:
            values[column] = numbers.integer(cell)
        elif column == "time_us":
            values[column] = numbers.decimal(column, cell)
        elif column not in IGNORED_COLUMNS:
            values[column] = cell
    return validate(GemmRow, values, "gemm")
