"""The legal ways to lay a model out on a serving instance, and the default one."""

import math
from collections.abc import Iterator

from planner.files.errors import nearest, refuse
from planner.mesh.serving_instance import Instance
from planner.spec.inference import MAX_INSTANCE_GPUS
from planner.spec.model import Model
from planner.spec.values import divisors
from planner.workload.legality import broken_split, largest_degree
from planner.workload.serving_builder import FP8_BLOCK


def instance_of(model: Model, gpus: int, tp: int | None, ep: int | None, prefix: str = "inference.") -> Instance:
    """Unless told otherwise, a dense model is cut by TP, and an MoE by EP with data-parallel attention.

    In an error, `prefix` stands before the names of the three keys.
    """
    _check_degrees(model, tp, ep, prefix)
    least = math.lcm(tp or 1, ep or 1)
    if gpus % least:
        degrees = " and ".join(f"{name} = {degree}" for name, degree in (("tp", tp), ("ep", ep)) if degree)
        below = gpus // least * least
        raise refuse(
            f"{prefix}gpus",
            gpus,
            f"must be a multiple of {degrees}",
            [count for count in (below, below + least) if count],
        )
    widest_tp = largest_degree(model, "tp")
    if not model.experts:
        return Instance(gpus, tp or math.gcd(gpus, widest_tp), ep=1, etp=1)
    if ep is None:
        ep = 1 if tp == gpus else max(count for count in divisors(gpus) if count <= model.experts)
    etp = gpus // ep
    return Instance(gpus, tp or math.gcd(etp, widest_tp), ep, etp)


def instances(model: Model, tp: int | None, ep: int | None) -> Iterator[Instance]:
    """The smallest instance with these degrees, and then each doubling of it."""
    _check_degrees(model, tp, ep)
    gpus = math.lcm(tp or 1, ep or 1)
    if gpus > MAX_INSTANCE_GPUS:
        rule = f"with tp = {tp} it needs {gpus:,} GPUs, and the limit is {MAX_INSTANCE_GPUS:,}"
        raise refuse("inference.ep", ep, rule)
    while gpus <= MAX_INSTANCE_GPUS:
        yield instance_of(model, gpus, tp, ep)
        gpus *= 2


def cuts_a_block(model: Model, instance: Instance, expert_precision: str) -> bool:
    """Whether an expert's shards would be unequal, or cut through weights that share a scale. Engines refuse both."""
    block = FP8_BLOCK if expert_precision == "fp8-block" else 1
    return instance.etp > 1 and model.expert_ffn % (block * instance.etp) > 0


def _check_degrees(model: Model, tp: int | None, ep: int | None, prefix: str = "inference.") -> None:
    """Unlike in training, EP need not divide the experts."""
    if tp and (split := broken_split(model, {"tp": tp})):
        rule = f"must divide the model's {split.total} {split.what}"
        raise refuse(f"{prefix}tp", tp, rule, nearest(tp, divisors(largest_degree(model, "tp"))))
    if ep and ep > max(1, model.experts):
        raise refuse(f"{prefix}ep", ep, f"{model.name} has {model.experts or 'no'} experts", [model.experts or 1])
