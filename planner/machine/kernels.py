"""Kernel times from a system's efficiency curves: a roofline, with ramps for small shapes."""

import math

from planner.spec.dtypes import BF16
from planner.spec.system import AttentionCurve, GemmCurve, System, curve_name

US = 1e-6
TILE = 128
ROOFLINE_POWER = 3  # how sharp the corner between compute-bound and memory-bound is
OPERAND_BYTES = {"bf16": 2, "fp8": 1, "fp8-block": 1, "mxfp8": 1, "nvfp4": 0.5}


def blend(a: float, b: float, power: float) -> float:
    """A smooth maximum, (aᵖ + bᵖ)^(1/p): the time of two things that mostly overlap."""
    larger = max(a, b)
    if not larger:
        return 0.0
    return larger * float((1 + (min(a, b) / larger) ** power) ** (1 / power))


def gemm_math_s(curve: GemmCurve, peak_flops: float, sms: int, m: float, n: float, k: float, groups: int = 1) -> float:
    """Rows are padded to half a tile, each tile ramps up along k, and the last wave leaves SMs idle."""
    padded_rows = math.ceil(m / (TILE // 2)) * (TILE // 2)
    outputs = groups * padded_rows * n + curve.tail_waves * sms * TILE**2
    return 2 * outputs * (k + curve.ramp_k) / (peak_flops * curve.efficiency)


def attention_math_s(curve: AttentionCurve, peak_flops: float, flops: float, keys: float) -> float:
    return flops * (1 + curve.ramp_keys / keys) / (peak_flops * curve.efficiency)


class Kernels:
    """Seconds for one kernel. The curves describe short bursts, and a `sustained` run is held to a lower clock.

    A method's `scale` multiplies the rate of the arithmetic.
    """

    def __init__(self, system: System, sustained: bool = True) -> None:
        self.system = system
        self.curves = system.curves
        self.bytes_per_s = system.hbm_tb_per_s * 1e12 * self.curves.memory_efficiency
        self.clock = self.low_precision_clock = 1.0
        if sustained:
            self.clock = system.sustained_clock
            self.low_precision_clock = system.sustained_clock * system.low_precision_clock

    def _peak_flops(self, dtype: str, efficiency: float, scale: float) -> float:
        """The peak as throttled and scaled, but never so that a kernel of this `efficiency` beats the true peak."""
        clock = self.clock if curve_name(dtype) == "bf16" else self.low_precision_clock
        return self.system.peak_flops(dtype) * min(clock * scale, 1 / efficiency)

    def memory_bound_s(self, size_bytes: float, launches: float = 1) -> float:
        """Memory-bound kernels that read and write `size_bytes` in all."""
        return launches * self.curves.gemm["bf16"].latency_us * US + size_bytes / self.bytes_per_s

    def gemm_s(
        self, m: float, n: float, k: float, dtype: str, groups: int = 1, out_bytes: float = 2, scale: float = 1.0
    ) -> float:
        """One launch of `groups` equal products."""
        return self._partial_gemm_s(m, n, k, dtype, groups, out_bytes, scale, computed=1.0)

    def _partial_gemm_s(
        self, m: float, n: float, k: float, dtype: str, groups: int, out_bytes: float, scale: float, computed: float
    ) -> float:
        """A GEMM that computes only this share of its result, but reads and writes everything."""
        name = self.curves.gemm_name(dtype)
        curve = self.curves.gemm[name]
        peak_flops = self._peak_flops(dtype, curve.efficiency, scale)
        math_s = computed * gemm_math_s(curve, peak_flops, self.system.sms, m, n, k, groups)
        memory_s = groups * ((m + n) * k * OPERAND_BYTES[name] + m * n * out_bytes) / self.bytes_per_s
        return curve.latency_us * US + blend(math_s, memory_s, ROOFLINE_POWER)

    def grouped_gemm_s(
        self, m: float, n: float, k: float, dtype: str, groups: int, out_bytes: float, looped: bool, scale: float = 1.0
    ) -> float:
        """Groups whose sizes are known only at run time: a kernel for each if `looped`, else one for all."""
        if looped:
            return self.gemm_s(m, n, k, dtype, groups, out_bytes, scale) + groups * self.curves.group_latency_us * US
        curve = self.curves.gemm[self.curves.gemm_name(dtype)]
        return self.gemm_s(m, n, k, dtype, groups, out_bytes, scale * curve.grouped)

    def attention_s(
        self, flops: float, keys: float, dtype: str, mla: bool, backward: bool, scale: float = 1.0
    ) -> float:
        """`keys` is how many a query sees on average."""
        curve_dtype, curve = self._attention_curve(dtype, mla, "backward" if backward else "forward")
        return self.attention_on_curve_s(curve, flops, keys, curve_dtype, scale)

    def attention_on_curve_s(self, curve: AttentionCurve, flops: float, keys: float, dtype: str, scale: float) -> float:
        peak_flops = self._peak_flops(dtype, curve.efficiency, scale)
        return self.curves.attention_latency_us * US + attention_math_s(curve, peak_flops, flops, keys)

    def _attention_curve(self, dtype: str, mla: bool, direction: str) -> tuple[str, AttentionCurve]:
        """Where a system lacks a curve, GQA's stands in for MLA's, and then BF16's for FP8's."""
        kinds = ("mla", "gqa") if mla else ("gqa",)
        for curve_dtype in (dtype, "bf16"):
            for kind in kinds:
                if curve := self.curves.attention.get(f"{curve_dtype}-{kind}-{direction}"):
                    return curve_dtype, curve
        raise LookupError(f"the system has no attention curve named bf16-gqa-{direction}")

    def gram_matrix_s(self, n: int, k: int, count: int, symmetric: bool) -> float:
        """X·Xᵀ for `count` matrices of n×k. A symmetric kernel computes only the tiles on and below the diagonal."""
        if not symmetric:
            return self.gemm_s(n, n, k, "bf16", count, scale=self.curves.ns_standard)
        tiles_a_side = math.ceil(n / TILE)
        computed = (tiles_a_side + 1) / (2 * tiles_a_side)
        return self._partial_gemm_s(n, n, k, "bf16", count, BF16, self.curves.ns_symmetric, computed)

    def newton_schulz_s(self, rows: int, columns: int, count: int, flops: float, symmetric: bool) -> float:
        """`count` matrices as one batch, for as many iterations as make `flops`.

        An iteration is A = X·Xᵀ, B = b·A + c·A·A and X = a·X + B·X. Only the first two products are symmetric. Each of
        the two sums is a memory-bound pass that reads two matrices and writes one.
        """
        n, m = sorted((rows, columns))
        gram_s = self.gram_matrix_s(n, m, count, symmetric) + self.gram_matrix_s(n, n, count, symmetric)
        update_s = self.gemm_s(n, m, n, "bf16", count, scale=self.curves.ns_standard)
        sums_s = self.memory_bound_s(3 * count * (n * n + n * m) * BF16, launches=2)

        gram_flops = 2 * n * n * (m + n) * (0.5 if symmetric else 1)
        iterations = flops / (count * (gram_flops + 2 * n * n * m))
        return iterations * (gram_s + update_s + sums_s)
