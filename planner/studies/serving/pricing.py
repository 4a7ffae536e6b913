"""How a serving engine's kernels and collectives differ from a training stack's."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from planner.engine.rank import Task
from planner.machine.collectives import Placement
from planner.machine.kernels import ROOFLINE_POWER, US, Kernels, blend, gemm_math_s
from planner.mesh.job import Job
from planner.sim.pricing import Costs, KernelCost
from planner.spec.dtypes import ELEMENT_BYTES
from planner.spec.loading import profiles
from planner.spec.stack import Stack
from planner.spec.system import System
from planner.spec.values import validate
from planner.workload.ops import Collective, FusedAttention, Gemm, Kernel, MemoryBoundKernel
from planner.workload.serving_builder import WEIGHT_BYTES, WEIGHT_ONLY, arithmetic_dtype

TOKEN_TILE = 16  # assumed: the fewest tokens that a GEMM computes
FITTED_FILE = "scenarios/fitted/serving.toml"


class ServingConstants(NamedTuple):
    """The constants that are fitted to serving runs. scenarios/measured/serving-constants.toml explains each."""

    gemm_setup_us: float
    unfused_share: float
    step_us: float
    sequence_us: float
    gemm_efficiency: float
    nvfp4_efficiency: float
    block_scaled_read_efficiency: float
    weight_only_efficiency: float
    prefill_attention_efficiency: float
    paged_attention_efficiency: float
    routing_spread: float
    popularity_spread: float


def shipped_constants() -> ServingConstants:
    return ServingConstants(**profiles.shipped_table(FITTED_FILE)["constants"])


@cache
def _shipped_engine() -> Stack:
    return validate(Stack, profiles.profile("stack", "_serving", "stack", profiles.shipped_fit()), "stack")


def engine_stack(constants: ServingConstants, decoding: bool) -> Stack:
    """The serving engine as a stack. While decoding, the NIC moves tokens without holding any SMs."""
    stack = _shipped_engine()
    tuning = {"routing_spread": constants.routing_spread}
    habits = stack.habits.model_copy(update={"dispatch_sms": 0}) if decoding else stack.habits
    return stack.model_copy(update={"tuning": stack.tuning.model_copy(update=tuning), "habits": habits})


def with_one_shot_all_reduce(system: System) -> System:
    """Inside an NVLink domain an engine's all-reduce reads every peer at once, where NCCL's hops round a ring.

    Between domains the curve was fitted to megabytes, so a step's kilobytes start as soon as any other ring's.
    """
    nvlink, network = system.curves.nvlink, system.curves.network
    inside = nvlink.all_reduce.model_copy(update={"hop_us": 0.0})
    latency_us = min(network.all_reduce.latency_us, network.ring.latency_us)
    between = network.all_reduce.model_copy(update={"latency_us": latency_us})
    tiers = {
        "nvlink": nvlink.model_copy(update={"all_reduce": inside}),
        "network": network.model_copy(update={"all_reduce": between}),
    }
    return system.model_copy(update={"curves": system.curves.model_copy(update=tiers)})


class ServingKernels(Kernels):
    """An engine's GEMMs, which are written for few tokens and for weights narrower than their arithmetic."""

    def served_gemm_s(self, gemm: Gemm, constants: ServingConstants) -> float:
        """The weights take the rows of each tile, so that the tokens need little padding.

        Every precision has the latency of BF16: the other curves' include work on scales that an engine does once.
        """
        dtype = arithmetic_dtype(gemm.dtype, self.system)
        curve = self.curves.gemm[self.curves.gemm_name(dtype)]
        scale = constants.gemm_efficiency * (curve.grouped if gemm.routed else 1)
        if dtype == "nvfp4":
            scale *= constants.nvfp4_efficiency
        peak_flops = self._peak_flops(dtype, curve.efficiency, scale)
        tokens = math.ceil(gemm.m / TOKEN_TILE) * TOKEN_TILE
        math_s = gemm_math_s(curve, peak_flops, self.system.sms, gemm.n, tokens, gemm.k, gemm.groups)

        weight_bytes = gemm.n * gemm.k * WEIGHT_BYTES[gemm.dtype]
        token_bytes = gemm.m * (gemm.k * ELEMENT_BYTES[dtype] + gemm.n * gemm.out_bytes)
        memory_s = gemm.groups * (weight_bytes + token_bytes) / self.bytes_per_s
        if gemm.routed and dtype == "fp8-block":
            memory_s /= constants.block_scaled_read_efficiency
        seconds = blend(math_s, memory_s, ROOFLINE_POWER)
        if dtype == "bf16" and gemm.dtype in WEIGHT_ONLY:
            seconds /= constants.weight_only_efficiency
        return (self.curves.gemm["bf16"].latency_us + constants.gemm_setup_us) * US + seconds


class ServingCosts(Costs):
    """Prices kernels as an engine runs them, and adds the reading of the KV cache to attention."""

    kernels: ServingKernels

    def __init__(self, job: Job, constants: ServingConstants) -> None:
        super().__init__(job)
        self.constants = constants
        self.kernels = ServingKernels(self.system)

    def _transfer_task(self, collective: Collective, where: Placement) -> Task:
        """Inside an NVLink domain, a small batch is sooner gathered whole on every rank than sent to its experts."""
        task = super()._transfer_task(collective, where)
        routing = collective.routing
        if not routing or routing.exchanges_counts or where.in_domain < where.size:  # it is not a decoding dispatch
            return task
        all_tokens_bytes = collective.bytes / self.job.scenario.model.top_k * where.size
        gather = replace(collective, kind="all_gather", bytes=all_tokens_bytes, routing=None)
        return min(task, super()._transfer_task(gather, where), key=lambda one: one.seconds)

    def price_kernel(self, kernel: Kernel) -> KernelCost:
        constants = self.constants
        if isinstance(kernel, Gemm):
            seconds = self.kernels.served_gemm_s(kernel, constants)
            kind = "experts" if kernel.routed else "gemm"
            return KernelCost(seconds, self._launch_s(kernel.routed), kernel.flops, kind)
        if isinstance(kernel, MemoryBoundKernel):
            kernel = replace(kernel, launches=kernel.launches * constants.unfused_share)
        cost = super().price_kernel(kernel)
        if not isinstance(kernel, FusedAttention):
            return cost
        math_s = cost.seconds if kernel.decoding else cost.seconds / constants.prefill_attention_efficiency
        reading_s = self.kernels.memory_bound_s(kernel.cache_bytes) / constants.paged_attention_efficiency
        return cost._replace(seconds=blend(math_s, reading_s, ROOFLINE_POWER))
