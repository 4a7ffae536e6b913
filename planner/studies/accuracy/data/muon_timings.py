"""Published timings of Newton-Schulz, each paired with a function that predicts it.

docs/hardware.md says which of them are fitted, and which are checks.
"""

from functools import partial

from planner.machine.kernels import US, Kernels
from planner.studies.accuracy.data.microbench import Bench, CsvRow, Timing, read_rows
from planner.workload.muon import ns_flops

LONGEST_BURST_S = 0.1  # assumed: a timing longer than this ran at the sustained clock
UNNAMED_SYSTEM = "b200"  # assumed where a source names no GPU; Paddle's rates are above any Hopper's peak
UNSTATED_BATCH = 8  # assumed where a source gives no count of matrices


def kernel_timings(source: str, variant: str) -> list[Timing]:
    """One source's times for the `standard` or the `symmetric` kernels."""

    def predict(row: CsvRow, bench: Bench, _: float) -> float:
        return _predicted_s(row, variant, bench)

    rows = _rows_of(source, variant)
    return [Timing(_system(row), _measured_s(row, variant), partial(predict, row)) for row in rows]


def ratio_timings(source: str) -> list[Timing]:
    """One source's symmetric times, predicted as its measured standard time times our ratio between the two."""

    def predict(row: CsvRow, bench: Bench, _: float) -> float:
        ratio = _predicted_s(row, "symmetric", bench) / _predicted_s(row, "standard", bench)
        return ratio * _measured_s(row, "standard")

    rows = _rows_of(source, "symmetric")
    return [Timing(_system(row), _measured_s(row, "symmetric"), partial(predict, row)) for row in rows]


def _rows_of(source: str, variant: str) -> list[CsvRow]:
    return [row for row in read_rows("newton-schulz") if row["source"] == source and row[f"{variant}_us"]]


def _system(row: CsvRow) -> str:
    return row["system"] or UNNAMED_SYSTEM


def _measured_s(row: CsvRow, variant: str) -> float:
    return float(row[f"{variant}_us"]) * US


def _predicted_s(row: CsvRow, variant: str, bench: Bench) -> float:
    kernels = Kernels(bench.system, sustained=_measured_s(row, "standard") > LONGEST_BURST_S)
    iterations = int(row["iterations"])
    symmetric = variant == "symmetric"
    seconds = 0.0
    for batch in row["matrices"].split():
        *stated_count, rows, columns = map(int, batch.split("x"))
        count = stated_count[0] if stated_count else UNSTATED_BATCH
        if iterations:
            flops = count * ns_flops(rows, columns, iterations, variant)
            seconds += kernels.newton_schulz_s(rows, columns, count, flops, symmetric)
        else:
            seconds += kernels.gram_matrix_s(rows, columns, count, symmetric)
    return seconds
