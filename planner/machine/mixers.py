"""The times of the mixers' kernels that have no fitted curve: sparse attention, and the scans of linear layers.

Each constant comes from a few published timings, which docs/layers.md lists, or says that it is assumed.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from planner.machine.kernels import TILE, Kernels, blend
from planner.spec.dtypes import BF16
from planner.spec.system import SPARSE_CURVE_NAME, AttentionCurve
from planner.workload.ops import FusedAttention, Scan, ScanKind

# The ramp is from Primus's timings of DeepSeek V4. With it, FlashMLA's forward kernel reaches its published 64.5% of
# the peak of H800 and B200 at 2,048 keys. A system's own curve replaces it.
SPARSE_CURVE = AttentionCurve(efficiency=0.68, ramp_keys=107)
SPARSE_BACKWARD = {"banded": 3.45, "picked": 4.8}  # in forward passes, from Primus's timings
SPARSE_TILE_ROWS = TILE // 2


def sparse_attention_s(kernels: Kernels, attention: FusedAttention, scale: float = 1.0) -> float:
    """Each token picks keys of its own, so only its own heads can share a tile, and too few of them are padded."""
    flops = replace(attention, backward=False).flops
    if attention.kernel == "picked":
        flops *= math.ceil(attention.heads / SPARSE_TILE_ROWS) * SPARSE_TILE_ROWS / attention.heads
    if attention.backward:
        flops *= SPARSE_BACKWARD[attention.kernel]
    curve = kernels.curves.attention.get(SPARSE_CURVE_NAME, SPARSE_CURVE)
    return kernels.attention_on_curve_s(curve, flops, attention.keys, "bf16", scale)


class ScanCurve(NamedTuple):
    """A forward pass."""

    flops_per_s: float  # with enough heads to fill the GPU
    token_s: float  # for a state to pass one token, however few heads there are
    launches: int


SCAN_CURVES: dict[ScanKind, ScanCurve] = {
    "deltanet": ScanCurve(82e12, 24e-9, 6),
    "kda": ScanCurve(44.5e12, 24e-9, 6),
    # Assumed to have the delta rule's rate. Its chunks' states are made all at once, and only added up in order.
    "mamba2": ScanCurve(82e12, 0, 5),
}
SCAN_BACKWARD = 3  # in forward passes
SCAN_POWER = 2  # how sharp the corner between too few heads and enough is
SCAN_SMS = 132  # H200's. GB200 is no quicker, and a GPU with fewer is assumed to be that much slower


def scan_s(kernels: Kernels, scan: Scan, scale: float = 1.0) -> float:
    """No `scale` makes it quicker than reading its values and writing its output."""
    curve = SCAN_CURVES[scan.name]
    flops_per_s = curve.flops_per_s * min(1, kernels.system.sms / SCAN_SMS)
    math_s = blend(replace(scan, backward=False).flops / flops_per_s, scan.length * curve.token_s, SCAN_POWER)
    memory_s = 2 * scan.rows * scan.value_dim * BF16 / kernels.bytes_per_s
    passes = SCAN_BACKWARD if scan.backward else 1
    return kernels.memory_bound_s(0, scan_launches(scan)) + passes * max(math_s / scale, memory_s)


def scan_launches(scan: Scan) -> int:
    """Assumed: the backward pass has twice the kernels."""
    return SCAN_CURVES[scan.name].launches * (2 if scan.backward else 1)
