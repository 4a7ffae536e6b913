"""The one place that decides whether a scenario is legal, and fills in the defaults that depend on the rest of it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from planner.files.errors import ScenarioError, either, nearest, refuse
from planner.mesh.effort import check_ranks
from planner.mesh.job import Job
from planner.mesh.mesh import Axis, Mesh, check_gpus, min_gpus
from planner.mesh.stages import check_pipeline
from planner.mesh.stragglers import SPEED_KEYS
from planner.spec.loading.origins import placed
from planner.spec.model import Model
from planner.spec.scenario import MAX_GPUS, Layout, Optimizer, Scenario
from planner.spec.values import divisors
from planner.workload.finetuning_rules import check_lora, check_offload, check_offloaded_layout, resolved_training
from planner.workload.imbalance import max_imbalance
from planner.workload.layers import distinct_layers
from planner.workload.layers.base import EvenSplit
from planner.workload.stage_layers import usual_stage_layers

MAX_MICROBATCHES = 2**20
MOST_TRIED = 64  # GPU counts on each side of an illegal one, in search of a suggestion


def legal_job(scenario: Scenario) -> Job:
    """The job for a scenario, or a `ScenarioError` that names the first rule that it breaks."""
    try:
        return _job(scenario)
    except ScenarioError as error:
        raise placed(error, scenario.origins) from None


def _job(scenario: Scenario) -> Job:
    _check_layers(scenario.model, scenario.layout)
    check_hardware(scenario)
    _check_training(scenario)
    check_lora(scenario)
    check_offload(scenario)
    check_offloaded_layout(scenario)
    check_gpus(scenario.layout, scenario.cluster.gpus, _workable_gpu_counts(scenario))
    mesh = Mesh.build(scenario.layout, scenario.cluster.gpus)
    microbatches = _microbatches(scenario, mesh.size("dp"))
    resolved = replace(
        scenario,
        training=resolved_training(scenario),
        layout=_resolved_layout(scenario, mesh, microbatches),
        optimizer=_resolved_optimizer(scenario),
        simulation=scenario.simulation.model_copy(update={"unfolded": bool(scenario.simulation.unfolded)}),
    )
    _check_faults(scenario)
    job = Job(resolved, mesh, microbatches)
    check_ranks(job)
    return job


# Defaults


def usual_expert_split(scenario: Scenario, mesh: Mesh) -> str:
    """FSDP cuts between experts while there are enough of them to go round."""
    return "experts" if scenario.layout.ep * mesh.size("expert_shard") <= scenario.model.experts else "rows"


def usual_distribution(layout: Layout) -> str:
    """How Muon shares out its work, unless told."""
    return "all-to-all" if layout.sharding == "fsdp" else "owner"


def _resolved_layout(scenario: Scenario, mesh: Mesh, microbatches: int) -> Layout:
    layout = scenario.layout
    defaults = {
        "dense_shard": mesh.size("dense_shard"),
        "expert_shard": mesh.size("expert_shard"),
        "expert_split": usual_expert_split(scenario, mesh),
        "reshard_after_forward": layout.pp == 1,
    }
    unset = {key: value for key, value in defaults.items() if getattr(layout, key) is None}
    pipeline = check_pipeline(scenario, microbatches)
    if layout.pp > 1 and not layout.stage_layers:
        pipeline["stage_layers"] = usual_stage_layers(scenario, layout.pp * pipeline["vpp"])
    return layout.model_copy(update=unset | pipeline)


def _resolved_optimizer(scenario: Scenario) -> Optimizer:
    distribution = scenario.optimizer.distribution or usual_distribution(scenario.layout)
    return scenario.optimizer.model_copy(update={"distribution": distribution})


def _check_faults(scenario: Scenario) -> None:
    settings, gpus, model = scenario.simulation, scenario.cluster.gpus, scenario.model
    for key in SPEED_KEYS:
        speeds = getattr(settings, key)
        if max(speeds, default=0) >= gpus:
            raise refuse(f"simulation.{key}", speeds, f"ranks are numbered 0 to {gpus - 1}")
    hottest = model.experts / model.top_k if model.experts else 1
    if settings.hot_expert and (scenario.layout.ep == 1 or settings.hot_expert > hottest):
        rule = f"needs layout.ep above 1, and an expert can get at most {hottest:g} times the mean"
        raise refuse("simulation.hot_expert", settings.hot_expert, rule)


# What the model's layers ask of the degrees


@lru_cache(maxsize=256)
def even_splits(model: Model) -> tuple[EvenSplit, ...]:
    """The rules of all the model's layers, by their axes' names, so that the first one broken is always the same."""
    return tuple(sorted({split for layer in distinct_layers(model) for split in layer.even_splits()}))


def broken_split(model: Model, degrees: Mapping[str, Any]) -> EvenSplit | None:
    """The first rule that these degrees break, if any. An axis that is left out has the degree 1."""
    for split in even_splits(model):
        if split.total % math.prod(degrees.get(axis, 1) for axis in split.axes):
            return split
    return None


def largest_degree(model: Model, axis: Axis) -> int:
    """The number whose divisors are the legal degrees on one axis, with the others at 1. It is 0 if any is legal."""
    return math.gcd(*(split.total for split in even_splits(model) if axis in split.axes))


def _check_layers(model: Model, layout: Layout) -> None:
    degrees = vars(layout)
    for key in ("ep", "etp"):
        if not model.experts and degrees[key] > 1:
            raise refuse(f"layout.{key}", degrees[key], f"{model.name} has no experts", [1])
    split = broken_split(model, degrees)
    if split is None:
        return
    rule = f"must divide the model's {split.total} {split.what}"
    product = 1
    for axis in split.axes:  # blame the first axis at which the product goes wrong
        if split.total % (product * degrees[axis]):
            if product > 1:
                rule = f"{'·'.join(split.axes)} {rule}"
            workable = nearest(degrees[axis], divisors(split.total // product))
            raise refuse(f"layout.{axis}", degrees[axis], rule, workable)
        product *= degrees[axis]


# The other rules


def check_hardware(scenario: Scenario) -> None:
    """The GPU has to have the precisions and the kernels that are asked for."""
    training, system, stack = scenario.training, scenario.system, scenario.stack
    name = scenario.cluster.system
    if training.precision not in system.precisions:
        raise refuse("training.precision", training.precision, f"{name} does not have it", system.precisions)
    if training.expert_forward_precision not in (None, *system.precisions):
        rule = f"{name} does not have it"
        raise refuse("training.expert_forward_precision", training.expert_forward_precision, rule, ['"auto"'])
    kernels = [*system.curves.attention_kernels, "unfused"]
    if stack.attention not in kernels:
        raise refuse("stack.attention", stack.attention, f"it does not run on {name}", kernels)
    if stack.dispatcher == "hybridep" and system.vendor != "nvidia":
        raise refuse("stack.dispatcher", "hybridep", f"it is NVIDIA's, and does not run on {name}", ["deepep"])
    if stack.fp8_attention and "fp8-gqa-forward" not in system.curves.attention:
        raise refuse("stack.fp8_attention", True, f"{name} has no FP8 attention", ["false"])
    if stack.fp8_attention and stack.attention not in ("cudnn", "flash3"):
        raise refuse("stack.fp8_attention", True, "needs stack.attention = cudnn or flash3", ["false"])
    if stack.gather_dtype == "fp8" and training.precision in ("bf16", "fp16"):
        rule = f"weights gathered in FP8 cannot feed training.precision = {training.precision}"
        raise refuse("stack.gather_dtype", "fp8", rule, ["bf16"])


def _check_training(scenario: Scenario) -> None:
    training, layout, model = scenario.training, scenario.layout, scenario.model
    _check_cp(training.seq_len, layout.cp)
    if training.recompute_layers is not None and training.recompute != "full":
        rule = 'needs training.recompute = "full"'
        raise refuse("training.recompute_layers", training.recompute_layers, rule, ['"auto"'])
    if (training.recompute_layers or 0) > model.layers:
        rule = f"the model has {model.layers} layers"
        raise refuse("training.recompute_layers", training.recompute_layers, rule, [model.layers])
    most = max_imbalance(scenario)
    if isinstance(training.routing, float) and training.routing > most:
        rule = f"with ep = {layout.ep}, one rank can get at most {most:g} times the mean"
        raise refuse("training.routing", training.routing, rule, [f"{most:g}"])


def _check_cp(seq_len: int, cp: int) -> None:
    """To balance causal attention, each CP rank takes two pieces of a sequence, one from each end."""
    pieces = 2 * cp
    if cp == 1 or seq_len % pieces == 0:
        return
    lengths = _multiples_near(seq_len, pieces)
    degrees = nearest(cp, [1, *(divisor // 2 for divisor in divisors(seq_len) if divisor % 2 == 0)])
    rule = f"2·cp = {pieces} must divide training.seq_len = {seq_len}"
    raise refuse("layout.cp", cp, rule, [f"cp = {either(degrees)}, or seq_len = {either(lengths)}"])


def _microbatches(scenario: Scenario, dp: int) -> int:
    batch, micro_batch = scenario.training.global_batch, scenario.training.micro_batch
    at_once = dp * micro_batch
    microbatches, left_over = divmod(batch, at_once)
    if left_over:
        options = either(_multiples_near(batch, at_once))
        if batch % dp == 0:
            options += f", or training.micro_batch = {either(nearest(micro_batch, divisors(batch // dp)))}"
        rule = f"must be a multiple of dp·micro_batch = {dp}·{micro_batch} = {at_once}"
        raise refuse("training.global_batch", batch, rule, [options])
    if microbatches > MAX_MICROBATCHES:
        rule = f"it makes {microbatches:,} microbatches, and the limit is {MAX_MICROBATCHES:,}"
        raise refuse("training.global_batch", batch, rule, [at_once * MAX_MICROBATCHES])
    return microbatches


def _multiples_near(value: int, step: int) -> list[int]:
    below = value // step * step
    return nearest(value, (below or step, below + step))


def _workable_gpu_counts(scenario: Scenario) -> Iterator[int]:
    """The nearest GPU counts, below and above, at which the rest of the scenario is legal as it stands."""
    layout, given = scenario.layout, scenario.cluster.gpus
    least = min_gpus(layout)
    counts = [layout.tp * layout.cp * layout.pp * dp for dp in divisors(scenario.training.global_batch)]
    counts = [gpus for gpus in counts if gpus % least == 0 and gpus <= MAX_GPUS]
    below = [gpus for gpus in reversed(counts) if gpus < given]
    above = [gpus for gpus in counts if gpus > given]
    for side in (below, above):
        for gpus in side[:MOST_TRIED]:
            if _is_legal(replace(scenario, cluster=scenario.cluster.model_copy(update={"gpus": gpus}))):
                yield gpus
                break


def _is_legal(scenario: Scenario) -> bool:
    try:
        _job(scenario)
    except ScenarioError:
        return False
    return True
