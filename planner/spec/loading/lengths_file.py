"""`training.document_lengths`: a file of documents' lengths, which supplies `document_len` and `document_sigma`."""

import csv
import io
import os
import re
from functools import lru_cache
from pathlib import Path

from planner.files.errors import ScenarioError, either, refuse, shown
from planner.files.read import MIB, parse_json, read_text
from planner.files.tree import Tree, without
from planner.spec.document_lengths import matching_figures
from planner.spec.loading.defaults import marked, marks, pinned
from planner.spec.scenario import DOCUMENT_FIGURES, Training

KEY = "document_lengths"
MAX_BYTES = 4 * MIB  # some 700,000 lengths
HEADERS = ("length", "len", "tokens", "num_tokens", "n_tokens", "token_count", "document_len")
HISTOGRAM_HEADERS = ("count", "counts", "frequency", "freq", "proportion", "documents", "num_documents", "num_docs")
FORMS = "Give one length in tokens on each line, a JSON list, or a CSV file with a column named length"
# Thousands may be marked as spreadsheets do, and a whole number may end in ".0". 1.234 is never a count of tokens.
_WHOLE = re.compile(r"\+?(\d{1,13}|[1-9]\d{0,2}(?:[,.'’\s]\d{3}){1,2})(?:[.,]0{1,2})?")
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?0?\d")  # as numpy.savetxt writes them
FEW = 3  # of so few lengths, one may be the sum of the others by chance

Cell = tuple[str, str]
"""Where in the file a length is, and how it is written."""


def anchored(layer: Tree, folder: Path) -> Tree:
    """One layer of a scenario, with the file's path made absolute."""
    table = layer.get("training")
    path = table.get(KEY) if isinstance(table, dict) else None
    if not isinstance(table, dict) or not isinstance(path, str) or path.lower() in ("", "auto") or "\0" in path:
        return layer
    absolute = os.path.abspath(folder / os.path.expanduser(path))  # noqa: PTH100, PTH111  (these never raise)
    return layer | {"training": table | {KEY: absolute}}


def without_lost_file(echo: Tree) -> Tree:
    """An echoed scenario has the file's figures too, and does with those where the file is not to be found."""
    table, defaults = echo.get("training"), marks(echo)
    path = table.get(KEY) if isinstance(table, dict) else None
    figures = [f"training.{name}" for name in DOCUMENT_FIGURES]
    if not isinstance(path, str) or defaults.keys().isdisjoint(figures) or "phase" in echo or _version(path):
        return echo
    return marked(pinned(echo), without(defaults, *figures)) | {"training": without(echo["training"], KEY)}


def without_replaced_figures(base: Tree, over: Tree) -> Tree:
    """A layer that names a file replaces the figures of the layers under it."""
    ours, theirs = over.get("training"), base.get("training")
    if isinstance(ours, dict) and isinstance(theirs, dict) and str(ours.get(KEY, "auto")).lower() != "auto":
        return base | {"training": without(theirs, *DOCUMENT_FIGURES)}
    return base


def with_figures(training: Training) -> Training:
    """The table with the file's figures in place of its name. A figure that the table gives itself is kept."""
    path = training.document_lengths
    if path is None:
        return training
    wanted = [key for key in DOCUMENT_FIGURES if key not in training.model_fields_set]
    if not wanted:
        raise refuse(f"training.{KEY}", path, "document_len and document_sigma are both given, so it has no effect")
    try:
        sigma = None if "document_sigma" in wanted else training.document_sigma
        figures = _figures(path, _version(path), training.seq_len, sigma)
    except ScenarioError as error:
        reason = str(error).removeprefix(f"{Path(path)}: ").removesuffix(".")
        raise refuse(f"training.{KEY}", path, reason) from None
    return training.model_copy(update={KEY: None} | {key: figures[key] for key in wanted})


def _version(path: str) -> tuple[int, int] | None:
    """What changes when the file does."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


@lru_cache(maxsize=64)
def _figures(path: str, version: object, seq_len: int, sigma: float | None) -> dict[str, float]:
    """A search or a sweep loads its scenario many times."""
    return dict(zip(DOCUMENT_FIGURES, matching_figures(read_lengths(Path(path)), seq_len, sigma), strict=True))


def read_lengths(path: Path) -> list[int]:
    """The lengths above 0. An empty document has no token to cost."""
    text = read_text(path, MAX_BYTES)
    lengths = [length for place, cell in _cells(text) if (length := _length(place, cell))]
    if len(lengths) < 2:
        raise ScenarioError(f"it needs at least 2 lengths above 0, and has {len(lengths)}. {FORMS}.")
    if len(lengths) > FEW and 2 * lengths[-1] == sum(lengths):
        raise ScenarioError(f"the last length, {lengths[-1]}, is the total of the others. Remove it.")
    return lengths


def _cells(text: str) -> list[Cell]:
    if text.lstrip().startswith("["):
        return _json_items(text)
    for delimiter in "\t;,":
        if column := _named_column(text, delimiter):
            return column
    lines = [(f"line {number}", line.strip(',;"\t ')) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(place, line) for place, line in lines if line and not line.startswith("#")]
    if lines and not re.search(r"\d", lines[0][1]):  # a header
        lines = lines[1:]
    if lines and all(re.search(r"[,;\s]", line) for _, line in lines):
        raise ScenarioError(f"{lines[0][0]}: {shown(lines[0][1][:40])} could be two columns. {FORMS}.")
    return lines


def _json_items(text: str) -> list[Cell]:
    try:
        items = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise ScenarioError(f"it is not a JSON list: {error}.") from None
    return [(f"item {number}", str(item)) for number, item in enumerate(items, 1)]


def _named_column(text: str, delimiter: str) -> list[Cell]:
    """The cells under one of `HEADERS`, if this delimiter gives such a column."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    cells: list[Cell] = []
    header: list[str] = []
    column = 0
    try:
        for row in reader:
            if not header:
                names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in row]
                found = [index for index, name in enumerate(names) if name in HEADERS]
                if len(found) > 1:
                    raise ScenarioError(f"the lengths could be in {either(row[index] for index in found)}. Keep one.")
                if found:
                    _refuse_histogram(names)
                    header, column = row, found[0]
            elif "".join(row).strip() and not row[0].startswith("#"):
                if len(header) == 1:  # a comma in the only column marks thousands
                    row = [delimiter.join(row).rstrip(delimiter)]
                if "".join(row[len(header) :]).strip() or len(row) <= column:
                    raise ScenarioError(f"line {reader.line_num} has {len(row)} cells, and the header {len(header)}.")
                cells.append((f"line {reader.line_num}", row[column]))
    except csv.Error as error:
        raise ScenarioError(f"line {reader.line_num}: {error}.") from None
    return cells


def _refuse_histogram(names: list[str]) -> None:
    """Its rows would pass for one document each, which makes the long ones far too common."""
    for name in names:
        if name in HISTOGRAM_HEADERS:
            raise ScenarioError(f"with a column named {name}, it looks like a histogram. Give a row for each document.")


def _length(place: str, cell: str) -> int:
    if _SCIENTIFIC.fullmatch(cell.strip()):
        return round(float(cell))
    whole = _WHOLE.fullmatch(cell.strip())
    if not whole:
        raise ScenarioError(f"{place}: {shown(cell.strip()[:40])} is not a whole number of tokens. {FORMS}.")
    return int(re.sub(r"\D", "", whole[1]))
