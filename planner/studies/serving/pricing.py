"""How a serving engine's kernels and collectives differ from a training stack's."""

import copy
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from planner.machine.kernels import ROOFLINE_POWER, US, blend
from planner.mesh.job import Job
from planner.sim.pricing import Costs, KernelCost
from planner.spec.cached import cached_property
from planner.spec.dtypes import BF16
from planner.spec.loading import profiles
from planner.spec.stack import Stack
from planner.spec.system import System
from planner.spec.values import validate
from planner.workload.ops import FusedAttention, Gemm, Kernel, MemoryBoundKernel
from planner.workload.serving_builder import WEIGHT_BYTES, WEIGHT_ONLY

FITTED_FILE = "scenarios/fitted/serving.toml"


class ServingConstants(NamedTuple):
    """The constants that are fitted to serving runs. scenarios/measured/serving-constants.toml explains each."""

    kernel_gap_us: float
    sequence_us: float
    gemm_efficiency: float
    weight_only_efficiency: float
    paged_attention_efficiency: float
    routing_spread: float


def shipped_constants() -> ServingConstants:
    return ServingConstants(**profiles.shipped_table(FITTED_FILE)["constants"])


@cache
def _shipped_engine() -> Stack:
    return validate(Stack, profiles.profile("stack", "_serving", "stack", profiles.shipped_fit()), "stack")


def engine_stack(constants: ServingConstants, decoding: bool) -> Stack:
    """The serving engine as a stack. While decoding, the NIC moves tokens without holding any SMs."""
    stack = _shipped_engine()
    tuning = {
        "gemm_efficiency": constants.gemm_efficiency,
        "expert_efficiency": constants.gemm_efficiency,
        "routing_spread": constants.routing_spread,
    }
    habits = stack.habits.model_copy(update={"dispatch_sms": 0}) if decoding else stack.habits
    return stack.model_copy(update={"tuning": stack.tuning.model_copy(update=tuning), "habits": habits})


def with_one_shot_all_reduce(system: System) -> System:
    """Inside an NVLink domain an engine's all-reduce reads every peer at once, where NCCL's hops round a ring."""
    all_reduce = system.curves.nvlink.all_reduce.model_copy(update={"hop_us": 0.0})
    nvlink = system.curves.nvlink.model_copy(update={"all_reduce": all_reduce})
    return system.model_copy(update={"curves": system.curves.model_copy(update={"nvlink": nvlink})})


class ServingCosts(Costs):
    """Adds weight-only GEMMs, the reading of the KV cache, and a gap after each kernel."""

    def __init__(self, job: Job, constants: ServingConstants) -> None:
        super().__init__(job)
        self.constants = constants

    def price_kernel(self, kernel: Kernel) -> KernelCost:
        if isinstance(kernel, Gemm) and kernel.dtype == WEIGHT_ONLY:
            cost = self._weight_only.kernel(replace(kernel, dtype="bf16"))
        else:
            cost = super().price_kernel(kernel)
        seconds = cost.seconds
        if isinstance(kernel, FusedAttention):
            seconds = blend(seconds, self.kernels.memory_bound_s(kernel.cache_bytes), ROOFLINE_POWER)
            if kernel.decoding:
                seconds /= self.constants.paged_attention_efficiency
        launches = kernel.launches if isinstance(kernel, MemoryBoundKernel) else 1
        return cost._replace(seconds=seconds + self.constants.kernel_gap_us * US * launches)

    @cached_property
    def _weight_only(self) -> Costs:
        """BF16 GEMMs, on a GPU that reads their weights as much sooner as they are smaller."""
        costs = Costs(self.job)
        costs.kernels = copy.copy(self.kernels)
        costs.kernels.bytes_per_s *= BF16 / WEIGHT_BYTES[WEIGHT_ONLY]
        costs.kernels.clock *= self.constants.weight_only_efficiency
        return costs
