"""The shipped systems' curves, fitted to the measurements in hardware/microbench."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from planner.files.tree import Tree, merged, nested
from planner.machine.collectives import link_curve
from planner.spec.loading import catalog, profiles
from planner.spec.system import System
from planner.spec.values import validate
from planner.studies.accuracy.data import microbench, muon_timings
from planner.studies.accuracy.data.microbench import CsvRow, Timing, read_rows
from planner.studies.accuracy.fit import curves
from planner.studies.accuracy.fit.curves import GEMM_PARAMETERS, CurveFit, rounded

GroupKey = TypeVar("GroupKey", bound=Hashable)

ALL_SYSTEMS = "_common"  # the profile that every system inherits from
LINK_PARAMETERS = ("efficiency", "latency_us", "hop_us", "ramp_us")
MIN_TRAINING_GEMM_ROWS = 1024  # GEMMs with fewer rows than this are decoding, not training
# These fused MoE kernels are slower than the same chip's BF16 ones, or than a loop of GEMMs: nobody trains with them.
SERVING_ONLY_MOE_KERNELS = {("h100", "fp8-block"), ("h200", "fp8-block"), ("a100-80gb", "bf16")}
ATTENTION_START = {"efficiency": 0.6, "ramp_keys": 400.0}
# For a system whose training attention was not measured, one with the same chip that has cuDNN measurements.
ATTENTION_REFERENCES = {"h100": "h200", "b200": "gb200", "b300": "gb300"}


class ShippedFit:
    """Fits every shipped curve when it is built, each stage on top of those before it.

    `tree` is the contents of hardware/fitted/curves.toml, and `fits` has the fits to each kind of measurement.
    """

    def __init__(self) -> None:
        self.tree: Tree = {}
        self.fits: dict[str, list[CurveFit]] = defaultdict(list)
        self._run_constants: Tree = {}

        self._fit_gemms()
        self._fit_expert_gemms()
        self._derive_mxfp8()
        self._fit_attention()
        self._fit_nvlink()
        self._fit_network()
        self._fit_deepep()
        self.fit_newton_schulz(run_constants={})

    def summary(self) -> dict[str, tuple[int, float]]:
        """For each kind of measurement, its number of rows and the fitted curves' mean error on them."""
        summary = {}
        for what, fits in self.fits.items():
            rows = [fit.rows for fit in fits]
            mean_error = statistics.fmean([fit.error_after for fit in fits], weights=rows)
            summary[what] = (sum(rows), mean_error)
        return summary

    def fit_newton_schulz(self, run_constants: Tree) -> None:
        """Fit Muon's two efficiencies, replacing any earlier fit of them.

        Some timings are of long, throttled runs, so they depend on `run_constants`: those fitted to whole runs.
        """
        self._run_constants = run_constants
        self.fits["Newton-Schulz"] = []
        self._fit("Newton-Schulz", ALL_SYSTEMS, ["ns_standard"], muon_timings.kernel_timings("dao", "standard"))
        self._fit("Newton-Schulz", ALL_SYSTEMS, ["ns_symmetric"], muon_timings.ratio_timings("flash-muon"))

    def _systems(self) -> dict[str, System]:
        """Every shipped system, with what has been fitted so far."""
        fitted = merged(self.tree, self._run_constants)
        systems = {}
        for name in catalog.names("system"):
            table = profiles.profile("system", name, "system", fitted)
            systems[name] = validate(System, table, name)
        return systems

    def _set(self, system: str, key: str, value: float) -> None:
        self.tree = merged(self.tree, {"system": {system: {"curves": nested(key, value)}}})

    def _fit(self, what: str, system: str, keys: Sequence[str], timings: Iterable[Timing]) -> None:
        """Fit `keys` and store them in the profile of `system`. `what` is the kind of measurement, for the summary."""
        fit = curves.fit(self._systems(), keys, list(timings))
        self.fits[what].append(fit)
        for key, value in fit.values.items():
            self._set(system, key, value)

    def _fit_gemms(self) -> None:
        """AITER's shapes are few, so its short GEMMs are needed to tell a curve's latency from its last wave."""
        usable = [
            row
            for row in read_rows("gemm")
            if row["source"] == "aiter" or (row["source"].startswith("aic") and int(row["m"]) >= MIN_TRAINING_GEMM_ROWS)
        ]
        for (system, dtype), rows in _group_by(usable, _system_and_dtype).items():
            keys = _keys(f"gemm.{dtype}", GEMM_PARAMETERS)
            self._fit("GEMM", system, keys, map(microbench.from_gemm_row, rows))
        # MI325X is MI300X's chip with more power, which a kernel so far below the peak does not need.
        for parameter, value in self.tree["system"]["mi300x"]["curves"]["gemm"]["fp8-block"].items():
            self._set("mi325x", f"gemm.fp8-block.{parameter}", value)

    def _fit_expert_gemms(self) -> None:
        looped = map(microbench.from_looped_gemm_row, read_rows("grouped-gemm"))
        self._fit("looped GEMMs", ALL_SYSTEMS, ["group_latency_us"], looped)

        balanced = [row for row in read_rows("moe") if row["distribution"] == "balanced"]
        for (system, dtype), rows in _group_by(balanced, _system_and_dtype).items():
            if (system, dtype) not in SERVING_ONLY_MOE_KERNELS:
                self._fit("grouped GEMM", system, [f"gemm.{dtype}.grouped"], map(microbench.from_moe_row, rows))

    def _derive_mxfp8(self) -> None:
        """No MXFP8 GEMM was timed. The tensor cores apply its scales themselves, so it has per-tensor FP8's rate.

        Per-tensor FP8's latency includes finding the tensor's maximum, which block scales do not need, and its grouped
        kernel was not timed. So those two figures are block-scaled FP8's.
        """
        for name, system in self._systems().items():
            if "mxfp8" in system.precisions:
                block_scaled = system.curves.gemm["fp8-block"]
                curve = system.curves.gemm["fp8"].model_dump()
                curve |= {"latency_us": block_scaled.latency_us, "grouped": block_scaled.grouped}
                for parameter, value in curve.items():
                    self._set(name, f"gemm.mxfp8.{parameter}", value)

    def _fit_attention(self) -> None:
        """Fit the systems whose training kernels were measured, and derive the curves of the others from those."""
        usable = [row for row in read_rows("attention") if row["dtype"] != "mxfp8" and row["qk_dim"] != "256"]
        measured = [row for row in usable if row["source"] in ("cudnn", "aic-sglang")]
        by_curve = _group_by(measured, lambda row: (row["system"], microbench.attention_curve(row)))
        for (system, curve), rows in by_curve.items():
            for parameter, value in ATTENTION_START.items():
                self._set(system, f"attention.{curve}.{parameter}", value)
            keys = _keys(f"attention.{curve}", ATTENTION_START)
            self._fit("attention", system, keys, map(microbench.from_attention_row, rows))

        systems = self._systems()
        self._derive_attention_from_references(systems, usable)
        self._derive_a100_attention_backward(systems)

    def _derive_attention_from_references(self, systems: dict[str, System], rows: Sequence[CsvRow]) -> None:
        """Copy each reference's curves, scaled by the two systems' speeds on a benchmark that both of them ran."""
        common_rows = [row for row in rows if row["source"] == "aic-trtllm" and int(row["seq"]) >= 4096]
        for name, reference_name in ATTENTION_REFERENCES.items():
            reference = systems[reference_name]
            speedup = _mean_speedup(common_rows, name, reference_name)
            scale = speedup * reference.bf16_tflops / systems[name].bf16_tflops
            for curve_name, curve in reference.curves.attention.items():
                self._set(name, f"attention.{curve_name}.efficiency", rounded(curve.efficiency * scale))
                self._set(name, f"attention.{curve_name}.ramp_keys", curve.ramp_keys)

    def _derive_a100_attention_backward(self, systems: dict[str, System]) -> None:
        """A100 has forward rows only, so its backward kernel keeps H200's ratio to the forward one."""
        h200 = systems["h200"].curves.attention
        ratio = h200["bf16-gqa-backward"].efficiency / h200["bf16-gqa-forward"].efficiency
        forward = systems["a100-80gb"].curves.attention["bf16-gqa-forward"]
        self._set("a100-80gb", "attention.bf16-gqa-backward.efficiency", rounded(forward.efficiency * ratio))

    def _fit_nvlink(self) -> None:
        """Each system has its own curves, but for `send`, which all of them share."""
        on_nvlink = [row for row in read_rows("collectives") if row["fabric"] == "nvlink"]
        by_curve = _group_by(on_nvlink, lambda row: (row["system"], _link_curve_of(row)))
        for (system, curve), rows in by_curve.items():
            if curve == "send":
                owner = ALL_SYSTEMS
                parameters = ["efficiency", "ramp_us"]
            else:
                owner = system
                parameters = [*LINK_PARAMETERS, "few_peers"]
            keys = _keys(f"nvlink.{curve}", parameters)
            self._fit("NVLink collectives", owner, keys, map(microbench.from_collective_row, rows))

    def _fit_network(self) -> None:
        """Few clusters were measured across nodes, so every system has these curves, as shares of its own line rate."""
        on_network = [row for row in read_rows("collectives") if row["fabric"] != "nvlink"]
        rows_by_curve = _group_by(on_network, _link_curve_of)
        keys_by_curve = {
            "ring": [*_keys("network.ring", LINK_PARAMETERS), "link_blend"],
            "all_reduce": _keys("network.all_reduce", LINK_PARAMETERS),
            "all_to_all": _keys("network.all_to_all", LINK_PARAMETERS),
            "send": ["network.send.efficiency"],
        }
        for curve, keys in keys_by_curve.items():
            timings = map(microbench.from_collective_row, rows_by_curve[curve])
            self._fit("network collectives", ALL_SYSTEMS, keys, timings)

    def _fit_deepep(self) -> None:
        """The low-latency kernels are for decoding. Of the rows that others measured, those on 20 SMs are used."""
        training = [row for row in read_rows("deepep") if row["mode"] != "v1_low_latency"]
        usable = [row for row in training if row["source"] == "deepep" or row["sms"] == "20"]
        keys = ["nvlink.dispatch.efficiency", "network.dispatch.efficiency"]
        self._fit("DeepEP", ALL_SYSTEMS, keys, map(microbench.from_deepep_row, usable))


def _mean_speedup(rows: Sequence[CsvRow], system: str, reference: str) -> float:
    """The geometric mean of the reference's time over the system's, on the benchmark cases that both ran."""
    speedups = []
    for case_rows in _group_by(rows, _benchmark_case).values():
        time_us = {row["system"]: float(row["time_us"]) for row in case_rows}
        if system in time_us and reference in time_us:
            speedups.append(time_us[reference] / time_us[system])
    return statistics.geometric_mean(speedups)


def _benchmark_case(row: CsvRow) -> tuple[str, ...]:
    """What was run, whatever it ran on."""
    return tuple(value for column, value in row.items() if column not in ("system", "time_us"))


def _system_and_dtype(row: CsvRow) -> tuple[str, str]:
    return row["system"], microbench.dtype_of(row)


def _link_curve_of(row: CsvRow) -> str:
    return link_curve(microbench.COLLECTIVES[row["op"]])


def _keys(curve: str, parameters: Iterable[str]) -> list[str]:
    return [f"{curve}.{parameter}" for parameter in parameters]


def _group_by(rows: Iterable[CsvRow], key: Callable[[CsvRow], GroupKey]) -> dict[GroupKey, list[CsvRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)
