"""MXFP8's GEMM curve, and what stands in for it in a profile that has none."""

import pytest

import planner
from planner.machine.kernels import Kernels
from planner.spec.system import System


def system_named(name):
    return planner.load("one-node", {"cluster.system": name}).system


@pytest.mark.parametrize("name", ["b200", "b300", "gb200", "gb300"])
def test_a_large_mxfp8_gemm_runs_at_the_rate_of_per_tensor_fp8(name):
    kernels = Kernels(system_named(name))
    mxfp8_s, fp8_s, block_s = (kernels.gemm_s(65536, 8192, 2048, dtype) for dtype in ("mxfp8", "fp8", "fp8-block"))
    assert mxfp8_s == pytest.approx(fp8_s, rel=0.02)
    assert mxfp8_s < 0.97 * block_s


@pytest.mark.parametrize(("absent", "stand_in"), [(["mxfp8"], "fp8"), (["mxfp8", "fp8"], "fp8-block")])
def test_a_profile_without_the_curve_still_opens(absent, stand_in):
    table = system_named("b200").model_dump() | {"precisions": ["bf16", "mxfp8"]}
    for name in absent:
        del table["curves"]["gemm"][name]
    kernels = Kernels(System.model_validate(table))
    shape = (4096, 4096, 4096)
    assert kernels.grouped_gemm_s(*shape, "mxfp8", 8, 2, False) == kernels.grouped_gemm_s(*shape, stand_in, 8, 2, False)
