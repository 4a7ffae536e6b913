"""A user's nccl-tests rows and GEMM timings, grouped by the curve that each one measures."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from planner.files.errors import ScenarioError, either
from planner.machine.collectives import link_curve
from planner.spec.system import System
from planner.studies.accuracy.data import microbench
from planner.studies.accuracy.data.gemm_csv import GemmRow
from planner.studies.accuracy.data.microbench import Timing
from planner.studies.accuracy.data.nccl_log import CollectiveRow
from planner.studies.accuracy.data.user_measurements import UserMeasurements
from planner.studies.accuracy.fit.curves import GEMM_PARAMETERS

USER_SYSTEM = ""  # the name in each timing: a calibration has only one system
LATENCY_BOUND_BYTES = 2**20  # a larger message says nothing about a link's latency
MAX_SHARE_OF_PEAK = 1.1  # a GEMM timing that is faster than this is a mistake in the file


class CurveTimings(NamedTuple):
    """The timings of one curve, such as `nvlink.ring`, and the parameters of it that they can determine."""

    name: str
    parameters: Sequence[str]
    timings: list[Timing]

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}.{parameter}" for parameter in self.parameters]


def timings_by_curve(measurements: UserMeasurements, system: System, notes: list[str]) -> list[CurveTimings]:
    """The measured curves, in the order in which to fit them. Remarks for the user are added to `notes`."""
    gemms = [row for row in measurements.gemms if row.system in ("", system.like)]
    left_out = len(measurements.gemms) - len(gemms)
    if left_out:
        notes.append(f"Left out {left_out} GEMM timings of systems other than {system.like}.")
    if gemms:
        notes.append(
            "GEMM timings are taken as short bursts; "
            f"a training run is held to {system.sustained_clock:.0%} of their rate."
        )

    curves = _link_curves(measurements.collectives, system) + _gemm_curves(gemms, system)
    if not curves and not measurements.runs:
        raise ScenarioError(f"None of the GEMM timings is of {system.like}.")
    return curves


def _link_curves(rows: Sequence[CollectiveRow], system: System) -> list[CurveTimings]:
    """Tests on one host come first, since a ring across hosts runs on NVLink too."""
    rows_by_curve: dict[str, list[CollectiveRow]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.gpus > row.per_host):
        link = "nvlink" if _gpus_in_domain(row, system) == row.gpus else "network"
        rows_by_curve[f"{link}.{link_curve(row.collective)}"].append(row)

    curves = []
    for name, curve_rows in rows_by_curve.items():
        parameters = ["efficiency", "ramp_us"]
        if any(row.bytes <= LATENCY_BOUND_BYTES for row in curve_rows):
            parameters.append("latency_us")
            if not name.endswith("send"):
                parameters.append("hop_us")
        timings = [_collective_timing(row, system) for row in curve_rows]
        curves.append(CurveTimings(name, parameters, timings))
    return curves


def _gpus_in_domain(row: CollectiveRow, system: System) -> int:
    """How many of a test's GPUs share an NVLink domain. In a rack such as NVL72, a domain spans several hosts."""
    if system.gpus_per_domain > system.gpus_per_node:
        hosts_in_domain = max(1, system.gpus_per_domain // system.gpus_per_node // row.host_stride)
        return min(row.gpus, hosts_in_domain * row.per_host)
    return min(row.gpus, row.per_host)


def _collective_timing(row: CollectiveRow, system: System) -> Timing:
    return microbench.collective_timing(
        USER_SYSTEM,
        row.collective,
        size_bytes=row.bytes,
        gpus=row.gpus,
        gpus_in_domain=_gpus_in_domain(row, system),
        seconds=row.seconds,
    )


def _gemm_curves(rows: Sequence[GemmRow], system: System) -> list[CurveTimings]:
    timings_by_name: dict[str, list[Timing]] = defaultdict(list)
    for row in rows:
        _check_plausible(row, system)
        timing = microbench.gemm_timing(USER_SYSTEM, row.m, row.n, row.k, row.dtype, seconds=row.time_us / 1e6)
        timings_by_name[f"gemm.{system.curves.gemm_name(row.dtype)}"].append(timing)
    return [CurveTimings(name, GEMM_PARAMETERS, timings) for name, timings in timings_by_name.items()]


def _check_plausible(row: GemmRow, system: System) -> None:
    """Refuse a timing in a precision that the GPU lacks, or one that is well above the GPU's peak."""
    if row.dtype not in system.precisions:
        raise ScenarioError(f"A GEMM timing is in {row.dtype}, but {system.like} has {either(system.precisions)}.")
    flops_per_s = 2e6 * row.m * row.n * row.k / row.time_us
    share_of_peak = flops_per_s / system.peak_flops(row.dtype)
    if share_of_peak > MAX_SHARE_OF_PEAK:
        raise ScenarioError(
            f"The {row.m}×{row.n}×{row.k} GEMM in {row.time_us:g} µs is {share_of_peak:,.1f} times the {row.dtype} "
            f"peak of {system.like}. Check the unit of time_us, the dtype and the system."
        )
