"""A user's GEMM timings, in a CSV file as a script or a spreadsheet saves it."""

import csv
import io
import re
from pathlib import Path
from typing import Annotated, Literal

from planner.spec.errors import ScenarioError
from planner.spec.system import Precision
from planner.spec.values import NAME, Table, real, validate, whole

Size = Annotated[int, whole(1, 2**26)]
REQUIRED = {"m", "n", "k", "time_us"}


class GemmRow(Table):
    """`pass` and `source` are labels: a GEMM's time depends only on its shape and dtype."""

    m: Size
    n: Size
    k: Size
    time_us: Annotated[float, real(1e-3, 1e9)]
    dtype: Precision = "bf16"
    system: Annotated[str, NAME] = ""
    source: str = ""
    direction: Annotated[Literal["fwd", "dgrad", "wgrad"], NAME] = "fwd"


def _columns(cells: list[str]) -> list[str]:
    names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
    return ["direction" if name == "pass" else name for name in names]


def _number(cell: str, delimiter: str, whole_number: bool) -> str:
    """A comma may mark decimals or thousands. Where it could be either, the cell is refused."""
    if whole_number:
        return re.sub(r"(?<=\d)[.,'\s](?=\d{3}(?!\d))", "", cell)
    if delimiter == "\t" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ScenarioError(f'time_us = "{cell}": the comma could mark decimals or thousands. Use a decimal point.')
    if "," in cell and (cell.rfind(",") > cell.rfind(".")) and (delimiter != "," or not re.search(r",\d{3}$", cell)):
        return re.sub(r"[.'\s]", "", cell).replace(",", ".")
    return re.sub(r"['\s]", "", cell)


def read_gemms(path: Path, text: str) -> list[GemmRow]:
    """The header is the first line that has the required columns; anything above it is a title."""
    for delimiter in ",;\t|":
        try:
            lines = list(enumerate(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1))
        except csv.Error as error:
            raise ScenarioError(f"{path}: {error}.") from None
        for index, (_, cells) in enumerate(lines):
            if set(header := _columns(cells)) >= REQUIRED:
                return _rows(path, header, lines[index + 1 :], delimiter)
    raise ScenarioError(
        f"{path}: not measured runs (JSON lines), an nccl-tests log, "
        "or GEMM timings (CSV with the columns m, n, k and time_us)."
    )


def _rows(path: Path, header: list[str], lines: list[tuple[int, list[str]]], delimiter: str) -> list[GemmRow]:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ScenarioError(f"{path}: the column {twice[0]} appears twice.")
    rows = []
    for number, cells in lines:
        filled = [(header[i] if i < len(header) else "", cell.strip()) for i, cell in enumerate(cells) if cell.strip()]
        try:
            if any(not name for name, _ in filled):
                raise ScenarioError("a value has no column above it.")
            if filled and _columns(cells) != header:
                row = {
                    name: _number(cell, delimiter, name != "time_us") if name in REQUIRED else cell
                    for name, cell in filled
                }
                rows.append(validate(GemmRow, row, "gemm"))
        except ScenarioError as error:
            raise ScenarioError(f"{path}, line {number}: {str(error).replace('direction', 'pass')}") from None
    if not rows:
        raise ScenarioError(f"{path}: there are no timings under the header.")
    return rows
