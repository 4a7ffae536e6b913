"""Kernel times from a system's efficiency curves."""

import math

from planner.spec.system import AttentionCurve, GemmCurve, System, curve_name

US = 1e-6
TILE = 128
OPERAND_BYTES = {"bf16": 2, "fp8": 1, "fp8-block": 1, "nvfp4": 0.5}


def blend(a: float, b: float, power: float) -> float:
    """The time for two jobs that mostly overlap: the larger when they differ, and more when they are close."""
    top = max(a, b)
    return top * float((1 + (min(a, b) / top) ** power) ** (1 / power)) if top else 0.0


def gemm_math_s(curve: GemmCurve, peak_flops: float, sms: int, m: float, n: float, k: float, groups: int = 1) -> float:
    """Rows are padded to half a tile, each tile ramps up along k, and the last wave leaves SMs idle."""
    area = groups * math.ceil(m / (TILE // 2)) * (TILE // 2) * n + curve.tail_waves * sms * TILE**2
    return 2 * area * (k + curve.ramp_k) / (peak_flops * curve.efficiency)


def attention_math_s(curve: AttentionCurve, peak_flops: float, flops: float, keys: float) -> float:
    return flops * (1 + curve.ramp_keys / keys) / (peak_flops * curve.efficiency)


class Kernels:
    """Seconds for one kernel. The curves describe short bursts; a long run is held to the sustained rate."""

    def __init__(self, system: System, sustained: bool = True) -> None:
        self.system, self.curves = system, system.curves
        self.bytes_per_s = system.hbm_tb_per_s * 1e12 * self.curves.memory_efficiency
        self.clock = system.sustained_clock if sustained else 1.0
        self.low_clock = self.clock * (system.low_precision_clock if sustained else 1.0)

    def _rate(self, dtype: str, efficiency: float, scale: float = 1.0) -> float:
        """The peak as throttled and scaled, but never so that a kernel would beat the true peak."""
        clock = self.clock if curve_name(dtype) == "bf16" else self.low_clock
        return self.system.peak_flops(dtype) * min(clock * scale, 1 / efficiency)

    def sweep_s(self, size: float, launches: float = 1) -> float:
        return launches * self.curves.gemm["bf16"].latency_us * US + size / self.bytes_per_s

    def gemm_s(
        self, m: float, n: float, k: float, dtype: str, groups: int = 1, out_bytes: float = 2, scale: float = 1.0
    ) -> float:
        """One launch of `groups` equal products. `scale` multiplies the rate of the arithmetic."""
        name = curve_name(dtype)
        curve = self.curves.gemm[name]
        math_s = gemm_math_s(curve, self._rate(dtype, curve.efficiency, scale), self.system.sms, m, n, k, groups)
        memory_s = groups * ((m + n) * k * OPERAND_BYTES[name] + m * n * out_bytes) / self.bytes_per_s
        return curve.latency_us * US + blend(math_s, memory_s, 3)

    def grouped_gemm_s(
        self, m: float, n: float, k: float, dtype: str, groups: int, out_bytes: float, looped: bool, scale: float = 1.0
    ) -> float:
        """Groups whose sizes are known only at run time: a kernel for each if `looped`, else one for all."""
        if looped:
            return self.gemm_s(m, n, k, dtype, groups, out_bytes, scale) + groups * self.curves.group_latency_us * US
        return self.gemm_s(m, n, k, dtype, groups, out_bytes, scale * self.curves.gemm[curve_name(dtype)].grouped)

    def attention_s(
        self, flops: float, keys: float, dtype: str, mla: bool, backward: bool, scale: float = 1.0
    ) -> float:
        """`keys` is how many a query sees on average. MLA falls back on the GQA curve where it has none."""
        direction = "backward" if backward else "forward"
        curves = self.curves.attention
        names = [f"{d}-{kind}-{direction}" for d in (dtype, "bf16") for kind in ("mla" if mla else "gqa", "gqa")]
        name = next(name for name in names if name in curves)
        rate = self._rate(name.partition("-")[0], curves[name].efficiency, scale)
        return self.curves.attention_latency_us * US + attention_math_s(curves[name], rate, flops, keys)

    def newton_schulz_s(self, rows: int, columns: int, count: int, flops: float, symmetric: bool) -> float:
        """`count` matrices as one batch, at a fitted share of the rate of the iteration's three plain GEMMs."""
        n, m = sorted((rows, columns))
        shapes = ((n, n, m), (n, n, n), (n, m, n))
        rate = sum(2 * count * math.prod(shape) for shape in shapes) / sum(
            self.gemm_s(*s, "bf16", count) for s in shapes
        )
        return flops / rate / (self.curves.ns_symmetric if symmetric else self.curves.ns_standard)
