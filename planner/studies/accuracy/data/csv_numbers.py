"""Numbers as spreadsheets write them: with a decimal point or a decimal comma, and with separators of thousands."""

import re
from collections.abc import Iterable

from planner.files.errors import refuse


def _number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    """Besides `thousands_mark`, an apostrophe or a space may separate thousands."""
    grouped = rf"[1-9]\d{{0,2}}(?P<separator>[{thousands_mark}'’\s])\d{{3}}(?:(?P=separator)\d{{3}})*"
    whole = rf"(?P<whole>{grouped}|\d*)"
    fraction = rf"(?:[{decimal_mark}](?P<fraction>\d*))?"
    exponent = r"(?P<exponent>[eE][-+]?\d+)?"
    return re.compile(whole + fraction + exponent)


_PATTERN_BY_DECIMAL_MARK = {
    ".": _number_pattern(decimal_mark=".", thousands_mark=","),
    ",": _number_pattern(decimal_mark=",", thousands_mark="."),
}
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")  # such as 1.234 or 1,234


class NumberFormat:
    """How one CSV file writes its numbers. Its methods rewrite a cell in the form that Python reads.

    The decimal mark is the one that the file's `decimal_cells` show. If they show none, or both, it is taken to be a
    comma between semicolons and a point otherwise. A cell that is no number is returned as it is, for validation to
    refuse.
    """

    def __init__(self, decimal_cells: Iterable[str], delimiter: str) -> None:
        shown_marks: set[str] = set()
        for cell in decimal_cells:
            readings = _readings(cell)
            if len(readings) == 1:
                shown_marks.update(readings)

        self.mark_is_shown = len(shown_marks) == 1
        if self.mark_is_shown:
            self.decimal_mark = shown_marks.pop()
        elif delimiter == ";":
            self.decimal_mark = ","
        else:
            self.decimal_mark = "."

    def integer(self, cell: str) -> str:
        """Only a reading that is a whole number counts, so `4.096` is 4096."""
        readings = {mark: number for mark, number in _readings(cell).items() if float(number) % 1 == 0}
        return self._choose(cell, readings)

    def decimal(self, column: str, cell: str) -> str:
        """A cell such as `1,234` is refused if its mark is not the usual one and no other cell shows what it means."""
        ambiguous = _AMBIGUOUS.fullmatch(cell)
        if ambiguous and not self.mark_is_shown and ambiguous["mark"] != self.decimal_mark:
            as_thousands = cell.replace(ambiguous["mark"], "")
            as_decimal = cell.replace(",", ".") + "0"
            raise refuse(column, cell, "the mark could be for decimals or for thousands", [as_thousands, as_decimal])
        return self._choose(cell, _readings(cell))

    def _choose(self, cell: str, readings: dict[str, str]) -> str:
        """The file's decimal mark settles an ambiguous cell. In any other, as in `4.096e3`, a point comes first."""
        if not readings or cell.isdecimal():
            return cell
        if len(readings) == 2 and _AMBIGUOUS.fullmatch(cell):
            return readings[self.decimal_mark]
        return readings.get(".") or readings[","]


def _readings(cell: str) -> dict[str, str]:
    """For each decimal mark under which the cell is a number, that number as Python writes it."""
    readings = {}
    for mark, pattern in _PATTERN_BY_DECIMAL_MARK.items():
        match = pattern.fullmatch(cell)
        if match and (match["whole"] or match["fraction"]):
            whole = re.sub(r"\D", "", match["whole"]) or "0"
            fraction = match["fraction"] or "0"
            exponent = match["exponent"] or ""
            readings[mark] = f"{whole}.{fraction}{exponent}"
    return readings
