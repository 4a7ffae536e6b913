"""The shipped systems' curves, fitted to the measurements in hardware/microbench."""

import statistics
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from planner.files.tree import Tree, merged, nested
from planner.machine.collectives import link_curve
from planner.machine.kernels import Kernels
from planner.mesh.job import legal_job
from planner.sim.step import Simulation
from planner.sim.summary import optimizer_step
from planner.spec.loading import catalog, profiles
from planner.spec.loading.scenario import read_scenario
from planner.spec.system import System
from planner.spec.values import validate
from planner.studies.accuracy.data import microbench
from planner.studies.accuracy.data.microbench import Bench, CsvRow, Timing, rows
from planner.studies.accuracy.fit.curves import GEMM_KEYS, Fitted, fit, rounded
from planner.workload.muon import ns_flops

LINK_KEYS = ("efficiency", "latency_us", "hop_us", "ramp_us")
TRAINING_ROWS = 1024  # GEMMs with fewer rows than this are decoding, not training
# These fused MoE kernels are slower than the same chip's BF16 ones, or than a loop of GEMMs: nobody trains with them.
SERVING_ONLY = {("h100", "fp8-block"), ("h200", "fp8-block"), ("a100-80gb", "bf16")}
ATTENTION_LIKE = {"h100": "h200", "b200": "gb200", "b300": "gb300"}  # the same chip, with cuDNN measurements


def grouped(some: Iterable[CsvRow], key: Callable[[CsvRow], Any]) -> dict[Any, list[CsvRow]]:
    groups = defaultdict(list)
    for row in some:
        groups[key(row)].append(row)
    return groups


def newton_schulz_timings(fit: Tree) -> tuple[list[Timing], list[Timing]]:
    """The published kernels, and the published optimizer steps, which are predicted by simulating them."""
    data = tomllib.loads(catalog.data_path("hardware/microbench/newton-schulz.toml").read_text())

    def kernel(row: Tree) -> Timing:
        def predict(bench: Bench, _: float) -> float:
            kernels = Kernels(bench.system)  # these ran long enough to be throttled
            work = [(n, m, count, count * ns_flops(n, m, 5, "standard")) for count, n, m in row["matrices"]]
            return sum(kernels.newton_schulz_s(*batch, symmetric=False) for batch in work)

        return Timing(row["system"], row["time_ms"] / 1000, predict)

    def step(row: Tree) -> Timing:
        def predict(bench: Bench, _: float) -> float:
            efficiency = {"cluster.curves.ns_symmetric": bench.system.curves.ns_symmetric}
            return optimizer_step(
                Simulation(legal_job(read_scenario(data["scenario"], row["set"] | efficiency, fit)))
            ).time_s

        return Timing(data["scenario"]["cluster"]["system"], row["time_ms"] / 1000, predict)

    return [kernel(row) for row in data["kernel"]], [step(row) for row in data["step"]]


class ShippedFit:
    """Every shipped curve, fitted in order, each stage building on those before it."""

    def __init__(self) -> None:
        self.tree: Tree = {}
        self.constants: Tree = {}
        self.errors: dict[str, list[Fitted]] = defaultdict(list)
        for stage in (self._gemms, self._experts, self._attention, self._nvlink, self._network, self.newton_schulz):
            stage()

    @property
    def systems(self) -> dict[str, System]:
        fit = merged(self.tree, self.constants)
        tables = {name: profiles.profile("system", name, "system", fit) for name in catalog.names("system")}
        return {name: validate(System, table, name) for name, table in tables.items()}

    def summary(self) -> dict[str, tuple[int, float]]:
        """For each kind of measurement, its rows and the fitted curves' mean error on them."""
        sizes = {what: [fit.rows for fit in fits] for what, fits in self.errors.items()}
        return {
            what: (sum(sizes[what]), statistics.fmean([fit.after for fit in fits], sizes[what]))
            for what, fits in self.errors.items()
        }

    def _keep(self, name: str, values: dict[str, float]) -> None:
        for key, value in values.items():
            self.tree = merged(self.tree, {"system": {name: {"curves": nested(key, value)}}})

    def _fit(self, what: str, name: str, keys: Sequence[str], timings: Sequence[Timing]) -> dict[str, float]:
        fitted = fit(self.systems, keys, timings)
        self.errors[what].append(fitted)
        self._keep(name, fitted.values)
        return fitted.values

    def _gemms(self) -> None:
        usable = (row for row in rows("gemm") if row["source"].startswith("aic") and int(row["m"]) >= TRAINING_ROWS)
        for (name, dtype), some in grouped(usable, lambda row: (row["system"], microbench.dtype_of(row))).items():
            self._fit("GEMM", name, [f"gemm.{dtype}.{key}" for key in GEMM_KEYS], [*map(microbench.gemm_row, some)])

    def _experts(self) -> None:
        self._fit("looped GEMMs", "_common", ["group_latency_us"], [*map(microbench.looped_row, rows("grouped-gemm"))])
        balanced = (row for row in rows("moe") if row["distribution"] == "balanced")
        for (name, dtype), some in grouped(balanced, lambda row: (row["system"], microbench.dtype_of(row))).items():
            if (name, dtype) in SERVING_ONLY:
                continue
            self._fit("grouped GEMM", name, [f"gemm.{dtype}.grouped"], [*map(microbench.moe_row, some)])

    def _attention(self) -> None:
        """cuDNN's training kernels where they were measured; else those of the same chip, scaled by shared rows."""
        usable = [row for row in rows("attention") if row["dtype"] != "mxfp8" and row["qk_dim"] != "256"]
        direct = [row for row in usable if row["source"] in ("cudnn", "aic-sglang")]
        for (name, curve), some in grouped(
            direct, lambda row: (row["system"], microbench.attention_curve(row))
        ).items():
            keys = [f"attention.{curve}.{key}" for key in ("efficiency", "ramp_keys")]
            self._keep(name, dict(zip(keys, (0.6, 400.0), strict=True)))
            self._fit("attention", name, keys, [*map(microbench.attention_row, some)])
        systems = self.systems
        shared = (row for row in usable if row["source"] == "aic-trtllm" and int(row["seq"]) >= 4096)
        shapes = grouped(
            shared, lambda row: tuple(value for key, value in row.items() if key not in ("system", "time_us"))
        )
        times = [{row["system"]: float(row["time_us"]) for row in same} for same in shapes.values()]
        for name, like in ATTENTION_LIKE.items():
            speed = statistics.geometric_mean(t[like] / t[name] for t in times if name in t and like in t)
            scale = speed * systems[like].bf16_tflops / systems[name].bf16_tflops
            for curve, shape in systems[like].curves.attention.items():
                self._keep(name, {f"attention.{curve}.efficiency": rounded(shape.efficiency * scale)})
                self._keep(name, {f"attention.{curve}.ramp_keys": shape.ramp_keys})
        # A100 has forward rows only, so its backward kernel keeps H200's ratio to the forward one.
        hopper, forward = systems["h200"].curves.attention, systems["a100-80gb"].curves.attention["bf16-gqa-forward"]
        ratio = hopper["bf16-gqa-backward"].efficiency / hopper["bf16-gqa-forward"].efficiency
        self._keep("a100-80gb", {"attention.bf16-gqa-backward.efficiency": rounded(forward.efficiency * ratio)})

    def _nvlink(self) -> None:
        inside = (row for row in rows("collectives") if row["fabric"] == "nvlink")
        for (name, op), some in grouped(
            inside, lambda row: (row["system"], link_curve(microbench.COLLECTIVES[row["op"]]))
        ).items():
            free = ("efficiency", "ramp_us") if op == "send" else (*LINK_KEYS, "few_peers")
            keys = [f"nvlink.{op}.{key}" for key in free]
            self._fit(
                "NVLink collectives", "_common" if op == "send" else name, keys, [*map(microbench.collective_row, some)]
            )

    def _network(self) -> None:
        """Few clusters were measured across nodes, so every system shares these, as shares of its own line rate."""
        outside = (row for row in rows("collectives") if row["fabric"] != "nvlink")
        kinds = grouped(outside, lambda row: link_curve(microbench.COLLECTIVES[row["op"]]))
        for op in ("ring", "all_reduce", "all_to_all", "send"):
            keys = [f"network.{op}.{key}" for key in (("efficiency",) if op == "send" else LINK_KEYS)]
            keys += ["link_blend"] * (op == "ring")
            self._fit("network collectives", "_common", keys, [*map(microbench.collective_row, kinds[op])])
        training = [row for row in rows("deepep") if row["mode"] != "v1_low_latency"]
        usable = [row for row in training if row["source"] == "deepep" or row["sms"] == "20"]
        keys = ["nvlink.dispatch.efficiency", "network.dispatch.efficiency"]
        self._fit("DeepEP", "_common", keys, [*map(microbench.deepep_row, usable)])

    def newton_schulz(self, constants: Tree | None = None) -> None:
        """These timings are of long runs, so `constants`, those fitted to whole runs, bear on them."""
        self.constants, self.errors["Newton-Schulz"] = constants or {}, []
        kernels, steps = newton_schulz_timings(merged(self.tree, self.constants))
        self._fit("Newton-Schulz", "_common", ["ns_standard"], kernels)
        self._fit("Newton-Schulz", "_common", ["ns_symmetric"], steps)
