"""Whether an answer sits on a cliff, and what lies beside it.

A step has a fixed cost, so the batch that keeps to a floor falls to nothing as the floor nears one user's speed. In the
same way, the batch that fits falls to nothing as the weights fill the memory. Near either, the cost is no headline.
"""

from planner.spec.inference import MAX_INSTANCE_GPUS
from planner.studies.serving.cost import output_usd, serving_cost
from planner.studies.serving.operating_point import OperatingPoint, operating_point, point_at_floor
from planner.studies.serving.result import Edge, Neighbour
from planner.workload.legality import broken_split

STEEP = 1.7  # the ratio of costs, across a small change, that makes a cliff
SMALL_FLOOR_CHANGE = 0.1  # about the median error of a step
LARGER_FLOOR_CHANGE = 0.25
SMALL_MEMORY_CHANGE = 0.04  # of a GPU's memory: engines differ by this in what they keep for themselves
FLOOR_KEY = "inference.min_tokens_per_s_per_user"


def edge_at(point: OperatingPoint) -> Edge | None:
    """None for a deployment whose batch or decode rate is given, or that has room for no sequence."""
    deployment, settings = point.deployment, point.deployment.settings
    if settings.batch or settings.measured_decode_tokens_per_s_per_gpu or not deployment.decode.largest_batch:
        return None
    floor = settings.min_tokens_per_s_per_user
    return (_floor_edge(point, floor) if floor else None) or _memory_edge(point)


def _floor_edge(point: OperatingPoint, floor: float) -> Edge | None:
    reached = min(floor, point.served_tokens_per_s_per_user)

    def at_floor(change: float) -> Neighbour:
        other = float(f"{reached * (1 + change):.3g}")
        return _neighbour({FLOOR_KEY: other}, point_at_floor(point.deployment, other))

    near = [at_floor(-SMALL_FLOOR_CHANGE)]
    if not point.misses_floor:
        near.append(at_floor(SMALL_FLOOR_CHANGE))
    if not _is_steep(point, near):
        return None
    beside = [at_floor(-LARGER_FLOOR_CHANGE), *near]
    costs = ", ".join(f"{_usd(one.usd_per_million_output)} at {one.changes[FLOOR_KEY]:g}" for one in beside)
    speed = f"the top speed of {reached:.3g}" if point.misses_floor else f"the floor of {floor:g}"
    warning = (
        f"The cost sits on a cliff: a million output tokens cost {_usd(output_usd(point))} at {speed} "
        f"tokens/s per user, but {costs}."
    )
    return Edge("floor", warning, beside)


def _memory_edge(point: OperatingPoint) -> Edge | None:
    deployment = point.deployment
    pool, instance = deployment.decode, deployment.decode.instance
    spare_bytes = pool.capacity_bytes - sum(pool.breakdown_bytes(point.batch).values())
    change_bytes = SMALL_MEMORY_CHANGE * pool.capacity_bytes
    room_bytes = pool.capacity_bytes - sum(pool.breakdown_bytes(0).values())
    if spare_bytes > change_bytes + pool.sequence_bytes or room_bytes > change_bytes * STEEP / (STEEP - 1):
        return None  # the memory does not set the batch, or a small change of it moves the batch too little

    same_instance = {"gpus": instance.gpus, "tp": instance.tp, "ep": instance.ep}

    def with_keys(**keys: float) -> Neighbour:
        changed = deployment.changed(**same_instance | keys)
        changes = {f"inference.{key}": value for key, value in keys.items()}
        return _neighbour(changes, operating_point(changed))

    fraction = deployment.settings.memory_fraction
    fractions = [round(fraction + sign * SMALL_MEMORY_CHANGE, 4) for sign in (-1, 1)]
    beside = [with_keys(memory_fraction=other) for other in fractions if 0.01 <= other <= 1]
    if not _is_steep(point, beside):
        return None
    costs = [f"{_usd(one.usd_per_million_output)} with {one.changes['inference.memory_fraction']:g}" for one in beside]
    if wider := _twice_the_gpus(point):
        beside.append(with_keys(**wider))
        costs.append(f"{_usd(beside[-1].usd_per_million_output)} on {wider['gpus']} GPUs")
    warning = (
        f"The cost sits on a cliff, since the weights leave little room for the KV cache: a million output tokens cost "
        f"{_usd(output_usd(point))} with a memory_fraction of {fraction:g}, but {', '.join(costs)}."
    )
    return Edge("memory", warning, beside)


def _twice_the_gpus(point: OperatingPoint) -> dict[str, int]:
    """The keys that spread the weights over twice the GPUs, or none if the model cannot be."""
    model, instance = point.deployment.scenario.model, point.deployment.decode.instance
    gpus = 2 * instance.gpus
    if gpus > MAX_INSTANCE_GPUS:
        return {}
    if instance.dp == 1 and instance.ep == 1:
        return {} if broken_split(model, {"tp": gpus}) else {"gpus": gpus, "tp": gpus}
    return {"gpus": gpus, "ep": 2 * instance.ep} if 2 * instance.ep <= model.experts else {}


def _is_steep(point: OperatingPoint, near: list[Neighbour]) -> bool:
    ratios = [one.usd_per_million_output / output_usd(point) for one in near if output_usd(point)]
    return any(max(ratio, 1 / ratio) >= STEEP for ratio in ratios)


def _neighbour(changes: dict[str, float], point: OperatingPoint) -> Neighbour:
    cost = serving_cost(point, slow=point, fast=point)
    return Neighbour(
        changes=changes,
        batch=point.batch,
        served_tokens_per_s_per_user=point.served_tokens_per_s_per_user,
        usd_per_million_output=cost.usd_per_million_output,
        usd_per_request=cost.usd_per_request,
        margin=cost.margin,
    )


def _usd(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.3g}"
