"""What a step time leans on, and from that, how much of their error two step times have in common.

The 80% interval of a lead runs from the ratio divided by exp(w) to the ratio times exp(w), where

    w² = scale² × (constants + (r₁ - r₂)² + 2 r₁ r₂ (1 - correlation) + host + traffic)

`Contrast` describes the terms, with r₁ and r₂ as its two rests. The correlation falls exponentially with a weighted
sum of the ways in which the two steps differ. `accuracy/fit/leads.py` fits the weights. Nothing here simulates.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from planner.sim.diagnostics.evidence import GPU_FIGURES
from planner.sim.diagnostics.interval import COMMUNICATION_ACCOUNTS, WIDER, reliance, shipped_half_width
from planner.sim.result import Result
from planner.spec.loading.profiles import shipped_table
from planner.studies.step.difference import PART_OF_COLLECTIVE

LEADS_FILE = "scenarios/fitted/leads.toml"


class Setting(NamedTuple):
    """What all the layouts of one job have in common."""

    gpu: object
    precision: object
    stack: object
    model: object
    size: object


class Leaning(NamedTuple):
    """`half_width` is that of the step's own 80% interval, in log.

    `kernels`, `host` and `traffic`, which is each axis's exposed communication, are shares of the step. Beside the
    kinds of kernel, `kernels` has the share that is recomputed: the same kernels run again, so it is a matter of
    degree, and not one of the `choices`.
    """

    half_width: float
    kernels: dict[str, float]
    host: float
    traffic: dict[str, float]
    choices: dict[str, object]
    setting: Setting
    unmeasured: frozenset[str]


def leaning(result: Result) -> Leaning:
    step = result.step
    kernels_s = step.kernels_s | {"recompute": step.breakdown_s["recompute"]}
    # A profile's anchors narrow a step's interval by what all its layouts share, which a lead never had.
    relies_on = reliance(step.time_s, step.breakdown_s, step.link_busy_s)
    factor = shipped_half_width().factor(relies_on, bool(result.evidence.unmeasured))
    return Leaning(
        half_width=math.log(factor),
        kernels={kind: time_s / step.time_s for kind, time_s in kernels_s.items()},
        host=step.breakdown_s["host"] / step.time_s,
        traffic={axis: step.breakdown_s[axis] / step.time_s for axis in COMMUNICATION_ACCOUNTS},
        choices=_choices(result),
        setting=_setting(result),
        # Replicas do not change how Muon runs on a shard group, so its error is the same with them and without.
        unmeasured=frozenset(trait.replace("HSDP", "FSDP") for trait in result.evidence.unmeasured),
    )


def _choices(result: Result) -> dict[str, object]:
    """Each choice that puts other code or other links to work. A key that has no effect on this job is left out."""
    scenario, mesh = result.scenario, result.mesh
    layout, training, stack = scenario.layout, scenario.training, scenario.stack
    choices: dict[str, object] = {
        "micro_batch": training.micro_batch,
        "kernels": (stack.attention, stack.loss, stack.cuda_graphs, stack.compile),
        "optimizer": scenario.optimizer.name,
        "lora": training.lora_rank and training.lora_targets,
        "offload": training.offload,
    }
    axes: dict[str, object] = {
        "tp": (layout.tp, layout.etp, layout.sequence_parallel, stack.tp_overlap),
        "cp": (layout.cp, layout.cp_mode),
        "ep": (layout.ep, stack.dispatcher, stack.ep_overlap),
        "pp": (layout.pp, layout.vpp, layout.schedule),
        "dp": (layout.sharding, mesh.dense_shard, stack.dp_overlap),
    }
    if scenario.model.experts:
        choices["experts"] = (training.routing, training.capacity_factor, stack.fused_moe)
        axes["dp"] = (axes["dp"], mesh.expert_shard)

    links: dict[str, set[str]] = {}
    for name, transfers in result.step.communication.items():
        axis = PART_OF_COLLECTIVE.get(name.partition(" ")[0])
        if axis in axes:
            links.setdefault(axis, set()).update(transfers.links)
    for axis, crossed in links.items():
        network = scenario.system.network if "nic" in crossed else None
        choices[axis] = (axes[axis], frozenset(crossed), network)
    return choices


def _setting(result: Result) -> Setting:
    scenario = result.scenario
    system, training = scenario.system, scenario.training
    return Setting(
        gpu=(system.like, *(getattr(system, key) for key in GPU_FIGURES)),
        precision=(training.precision, training.expert_forward_precision, scenario.stack.fp8_attention),
        stack=scenario.stack.like,
        model=(result.model.total_params, result.model.active_params),
        size=(scenario.cluster.gpus, training.seq_len),
    )


class ConstantSpreads(NamedTuple):
    """The half-width in log of the 80% posterior interval of each fitted constant that scales a part of the step."""

    sustained_clock: float
    attention_efficiency: float
    expert_efficiency: float
    elementwise_passes: float
    launch_us: float

    def errors(self, step: Leaning) -> dict[object, float]:
        """What each constant adds to the step's half-width. A GPU has its own clock, and a stack its own launches."""
        kernels = step.kernels
        on_tensor_cores = kernels["gemm"] + kernels["experts"] + kernels["attention"]
        return {
            ("sustained_clock", step.setting.gpu): self.sustained_clock * on_tensor_cores,
            "attention_efficiency": self.attention_efficiency * kernels["attention"],
            "expert_efficiency": self.expert_efficiency * kernels["experts"],
            "elementwise_passes": self.elementwise_passes * kernels["memory_bound"],
            ("launch_us", step.setting.stack): self.launch_us * step.host,
        }


class Contrast(NamedTuple):
    """How two steps differ, before any fitted weight. Each field is a number, or in a fit an array of them.

    `constants` is the squared half-width that the fitted constants give to the ratio. `rest_first` and `rest_second`
    are what the constants leave of each step's own half-width. `host`, `traffic` and `kernels` are squared distances
    between shares of the step. The other fields count what only one of the two has.
    """

    constants: Any
    rest_first: Any
    rest_second: Any
    host: Any
    traffic: Any
    kernels: Any
    choices: Any
    unmeasured: Any
    gpu: Any
    precision: Any
    stack: Any
    model: Any
    size: Any


def contrast(first: Leaning, second: Leaning, spreads: ConstantSpreads) -> Contrast:
    first_errors, second_errors = spreads.errors(first), spreads.errors(second)
    choices = sum(first.choices.get(name) != second.choices.get(name) for name in first.choices | second.choices)
    settings = [ours != theirs for ours, theirs in zip(first.setting, second.setting, strict=True)]
    host = (first.host - second.host) ** 2
    if choices or any(settings):  # other launches, whose cost errs in its own way
        host = first.host**2 + second.host**2
    return Contrast(
        _squared_distance(first_errors, second_errors),
        _rest(first.half_width, first_errors),
        _rest(second.half_width, second_errors),
        host,
        _squared_distance(_traffic_by_choice(first), _traffic_by_choice(second)),
        _squared_distance(first.kernels, second.kernels),
        choices,
        len(first.unmeasured ^ second.unmeasured),
        *settings,
    )


def _traffic_by_choice(step: Leaning) -> dict[object, float]:
    """Two steps share the error of an axis's traffic only if they send it in the same way, over the same links."""
    return {(axis, step.choices.get(axis)): share for axis, share in step.traffic.items()}


def _squared_distance(first: Mapping[Any, float], second: Mapping[Any, float]) -> float:
    return sum((first.get(key, 0.0) - second.get(key, 0.0)) ** 2 for key in {**first, **second})


def _rest(half_width: float, errors: Mapping[object, float]) -> float:
    return math.sqrt(max(0.0, half_width**2 - sum(error**2 for error in errors.values())))


class Weights(NamedTuple):
    """The weight of each field of a `Contrast` of the same name, and a `scale` on the whole half-width."""

    host: float
    traffic: float
    kernels: float
    choices: float
    gpu: float
    precision: float
    stack: float
    model: float
    size: float
    scale: float = 1.0

    def squared_half_width(self, pair: Contrast) -> Any:
        """That of the 80% interval of the log of the ratio. It is zero for two steps that lean on the same things."""
        distance = (
            self.kernels * pair.kernels
            + self.choices * pair.choices
            + self.gpu * pair.gpu
            + self.precision * pair.precision
            + self.stack * pair.stack
            + self.model * pair.model
            + self.size * pair.size
        )
        # What widens one step's interval alone is not an error that the two share.
        correlation = math.e**-distance / WIDER**pair.unmeasured
        unshared = 2 * pair.rest_first * pair.rest_second * (1 - correlation)
        rest = (pair.rest_first - pair.rest_second) ** 2 + unshared
        return self.scale**2 * (pair.constants + rest + self.host * pair.host + self.traffic * pair.traffic)


class ErrorModel(NamedTuple):
    """All that is fitted about the error of a ratio of two step times."""

    spreads: ConstantSpreads
    weights: Weights

    def half_width(self, first: Leaning, second: Leaning) -> float:
        """The 80% interval runs from the ratio divided by exp of this, to the ratio times that."""
        return math.sqrt(self.weights.squared_half_width(contrast(first, second, self.spreads)))


@cache
def shipped_error_model() -> ErrorModel:
    table = shipped_table(LEADS_FILE)
    return ErrorModel(ConstantSpreads(**table["constants"]), Weights(**table["weights"]))
