"""The four factors in which sites differ, the constants that each scales, and how a step time answers them.

A factor is a multiple of a cost, so above 1 is slower. Arrays of their logs have the order of `FACTORS`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from planner.files.tree import flattened, merged, nested
from planner.spec.loading.profiles import SECTION_OF_KIND
from planner.spec.scenario import Scenario
from planner.studies.accuracy.fit.curves import FloatArray, rounded
from planner.studies.accuracy.fit.parameters import Constant
from planner.studies.accuracy.fit.sensitivity import StepTimeProbe

MIN_RATIO = 0.2  # keeps a step time positive where several factors are small at once


class Scaled(NamedTuple):
    """A constant that goes as a factor to this `power`, up to `high`. A rate has the power -1."""

    kind: Literal["system", "stack"]
    key: str
    power: int
    high: float = 100.0
    low: float = 0.01


class Factor(NamedTuple):
    """A run is simulated with the factor's log at each of `probes`. `needs` is the kind of run that depends on it."""

    scales: tuple[Scaled, ...]
    probes: tuple[float, ...]
    needs: str


FACTORS = {
    "kernels": Factor(
        (Scaled("system", "sustained_clock", -1, high=1.2), Scaled("system", "curves.memory_efficiency", -1, high=1.0)),
        probes=(-0.25, 0.3),
        needs="a run that keeps its GPUs busy",
    ),
    "host": Factor(
        (Scaled("system", "host_speed", -1, high=1e9), Scaled("stack", "tuning.arrival_skew_us", 1, high=1e6, low=0.0)),
        probes=(-0.7, 0.5, 1.2),
        needs="a run with short microbatches and no CUDA graphs",
    ),
    "network": Factor(
        (
            Scaled("system", "networks.{network}.ring_rate", -1),
            Scaled("system", "networks.{network}.peer_rate", -1),
            Scaled("system", "networks.{network}.latency", 1),
            Scaled("system", "networks.{network}.dispatch_latency", 1),
        ),
        probes=(-0.5, 0.5, 1.2),
        needs="a run that waits for traffic over the network",
    ),
    "routing": Factor(
        (
            Scaled("stack", "tuning.routing_spread", 1, high=10.0, low=0.0),
            Scaled("stack", "tuning.untrained_routing_spread", 1, high=10.0, low=0.0),
        ),
        probes=(-0.7, 0.7),
        needs="a run with EP and natural routing, beside the same with balanced routing",
    ),
}


def scaled_values(scenario: Scenario, log_factors: Mapping[str, float]) -> dict[Constant, float]:
    """The new value of each constant that the factors scale. One that the scenario sets is a fact about that run."""
    values = {}
    for name, log_factor in log_factors.items():
        for constant, power in _constants(scenario, name):
            value = rounded(constant.value(scenario) * math.exp(power * log_factor))
            values[constant] = min(max(value, constant.low), constant.high)
    return values


def _constants(scenario: Scenario, name: str) -> Iterator[tuple[Constant, int]]:
    for kind, pattern, power, high, low in FACTORS[name].scales:
        key = pattern.format(network=scenario.system.network)
        if key not in flattened(scenario.written[SECTION_OF_KIND[kind]]):
            yield Constant(kind, "", key, low, high), power


def at_site(scenario: Scenario, log_factors: Mapping[str, float]) -> Scenario:
    """A copy of the scenario at a site with these factors."""
    for constant, value in scaled_values(scenario, log_factors).items():
        profile = getattr(scenario, constant.kind)
        keys = merged(profile.model_dump(), nested(constant.key, value))
        scenario = replace(scenario, **{constant.kind: type(profile).model_validate(keys)})
    return scenario


Response = dict[str, list[float]]
"""For each factor that moves a step time, that time at each of its probes, over the time as it is."""


def response(scenario: Scenario) -> Response:
    probe = StepTimeProbe(scenario)
    ratios: Response = {}
    for name, factor in FACTORS.items():
        # The probe builds the ops again for the key of routing's last constant, and for any other only prices them.
        kind, key, _, high, low = factor.scales[-1]
        changed = Constant(kind, "", key, low, high)
        ratios[name] = [round(probe.ratio(changed, at_site(scenario, {name: at})), 4) for at in factor.probes]
    return {name: each for name, each in ratios.items() if set(each) != {1}}


def log_time_ratios(answers: Response, log_factors: FloatArray) -> FloatArray:
    """The log of a step time at each row of factors, over the time as it is, without a simulation.

    The factors' effects add. Each is linear in the factor between its probes, and beyond the outer two.
    """
    ratios = np.ones(len(log_factors))
    for column, (name, factor) in enumerate(FACTORS.items()):
        if name in answers:
            log_at, at_ratio = np.array(sorted([(0.0, 1.0), *zip(factor.probes, answers[name], strict=True)])).T
            at, wanted = np.exp(log_at), np.exp(log_factors[:, column])
            slopes = np.diff(at_ratio) / np.diff(at)
            below, above = np.minimum(0, wanted - at[0]), np.maximum(0, wanted - at[-1])
            ratios += np.interp(wanted, at, at_ratio) - 1 + slopes[0] * below + slopes[-1] * above
    return np.log(np.maximum(ratios, MIN_RATIO))
