"""The GPUs of one serving instance, seen twice: gpus = tp · dp for attention, and etp · ep for routed experts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from planner.files.errors import nearest, refuse
from planner.mesh.shards import ceil_div
from planner.spec.inference import MAX_INSTANCE_GPUS
from planner.spec.model import Model
from planner.spec.scenario import Layout
from planner.spec.values import divisors


@dataclass(frozen=True)
class Instance:
    gpus: int
    tp: int
    ep: int
    etp: int

    @property
    def dp(self) -> int:
        """Attention groups, each with its own sequences and its own copy of the non-expert weights."""
        return self.gpus // self.tp

    @property
    def layout(self) -> Layout:
        return Layout(tp=self.tp, ep=self.ep, etp=self.etp, sharding="ddp", sequence_parallel=False)

    def expert_slots(self, model: Model) -> int:
        """The experts on one rank. Where they do not share out evenly, copies fill the spare slots."""
        return ceil_div(model.experts, self.ep)


def _check_degrees(model: Model, tp: int | None, ep: int | None) -> None:
    if tp and model.heads % tp:
        rule = f"must divide the model's {model.heads} heads"
        raise refuse("inference.tp", tp, rule, nearest(tp, divisors(model.heads)))
    if ep and ep > max(1, model.experts):
        raise refuse("inference.ep", ep, f"{model.name} has {model.experts or 'no'} experts", [model.experts or 1])


def instance_of(model: Model, gpus: int, tp: int | None, ep: int | None, key: str = "inference.gpus") -> Instance:
    """Unless told otherwise, a dense model is cut by TP, and an MoE by EP with data-parallel attention."""
    _check_degrees(model, tp, ep)
    if gpus % (step := math.lcm(tp or 1, ep or 1)):
        degrees = " and ".join(f"{name} = {degree}" for name, degree in (("tp", tp), ("ep", ep)) if degree)
        below = gpus // step * step
        raise refuse(key, gpus, f"must be a multiple of {degrees}", [n for n in (below, below + step) if n])
    if not model.experts:
        return Instance(gpus, tp or math.gcd(gpus, model.heads), 1, 1)
    ep = ep or (1 if tp == gpus else max(n for n in divisors(gpus) if n <= model.experts))
    return Instance(gpus, tp or math.gcd(gpus // ep, model.heads), ep, gpus // ep)


def instances(model: Model, tp: int | None, ep: int | None) -> Iterator[Instance]:
    """The smallest instance with these degrees, and then each doubling of it."""
    _check_degrees(model, tp, ep)
    gpus = math.lcm(tp or 1, ep or 1)
    if gpus > MAX_INSTANCE_GPUS:
        raise refuse(
            "inference.ep", ep, f"with tp = {tp} it needs {gpus:,} GPUs, and the limit is {MAX_INSTANCE_GPUS:,}"
        )
    while gpus <= MAX_INSTANCE_GPUS:
        yield instance_of(model, gpus, tp, ep)
        gpus *= 2
