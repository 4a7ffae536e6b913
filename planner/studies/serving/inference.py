"""Serving a model: what fits, how fast prefill and decode are, and what a token costs."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from planner.files.errors import refuse
from planner.files.tree import Tree
from planner.sim.result import GIB
from planner.spec.inference import Inference
from planner.spec.loading.profiles import shipped_table
from planner.spec.loading.scenario import Source
from planner.spec.loading.serving import bears_on_serving, read_served
from planner.spec.scenario import FORMAT, Scenario
from planner.studies.serving.deployment import Deployment, Pool
from planner.studies.serving.result import BatchPoint, Cost, KvCache, PoolStep, Serving
from planner.studies.serving.step import FITTED_FILE, StepTime, shipped_constants
from planner.workload import kv_cache

MILLION, HOUR_S = 1e6, 3600
CURVE_POINTS = 8


def inference(source: Source | Scenario, overrides: Mapping[str, Any] | None = None) -> Serving:
    """Serve a scenario's model. `source` and `overrides` are as for `load`, but `[training]` may be left out."""
    scenario, idle = read_served(source.written if isinstance(source, Scenario) else source, overrides)
    serving = serve(scenario)
    if not idle:
        return serving
    warning = f"No effect on serving: {', '.join(idle)}. An instance is set in [inference], as in inference.gpus."
    return replace(serving, warnings=[warning, *serving.warnings])


def serve(scenario: Scenario) -> Serving:
    """The deployment that the scenario's `[inference]` table describes, on its system."""
    deployment, asked = Deployment(scenario, shipped_constants()), scenario.inference
    _check_prices(scenario)
    batch, prefill_rate, decode_rate = _operating(deployment, 1.0)
    error = 1 + shipped_table(FITTED_FILE)["error"]["p80"]
    slow_s, fast_s = (sum(_sides_s(asked, *_operating(deployment, speed)[1:])) for speed in (1 / error, error))
    point = _point(deployment, batch, prefill_rate, decode_rate)
    prefill_s, decode_s = _sides_s(asked, prefill_rate, decode_rate)
    first, second = deployment.prefill, deployment.decode
    chunk = first.server.prefill_batch(asked.prefill_chunk)
    prefill = _pool_step(first, batch if deployment.together else 1, first.server.step(chunk))
    decode = _pool_step(second, batch, second.server.step(second.server.decode_batch(batch)))
    measured = [
        name for name in ("prefill", "decode") if getattr(asked, f"measured_{name}_tokens_per_s_per_gpu") is not None
    ]
    return Serving(
        scenario=_resolved(deployment),
        model=scenario.model.name,
        fits=prefill.fits and decode.fits,
        gpus=second.instance.gpus,
        batch=batch,
        largest_batch=second.largest_batch,
        prefill_tokens_per_s_per_gpu=prefill_rate,
        decode_tokens_per_s_per_gpu=decode_rate,
        tokens_per_s_per_user=point.tokens_per_s_per_user,
        served_tokens_per_s_per_user=point.served_tokens_per_s_per_user,
        total_tokens_per_s_per_gpu=(asked.input_len + asked.output_len) / (prefill_s + decode_s),
        total_low_tokens_per_s_per_gpu=(asked.input_len + asked.output_len) / slow_s,
        total_high_tokens_per_s_per_gpu=(asked.input_len + asked.output_len) / fast_s,
        prefill_share=prefill_s / (prefill_s + decode_s),
        first_token_s=_first_token_s(deployment, prefill_rate),
        weight_bytes=second.server.weight_bytes(whole=True),
        kv_cache=_kv_cache(deployment),
        prefill=prefill,
        decode=decode,
        cost=_cost(scenario, prefill_s, decode_s, (slow_s, fast_s)),
        curve=[_point(deployment, n, prefill_rate, deployment.decode_rate(n)) for n in _curve_batches(second, batch)],
        measured=measured,
        assumed=_assumed(scenario),
        warnings=[*_idle_keys(deployment), *_shortfalls(deployment, point), *_unmeasured(deployment, measured)],
        accuracy=_accuracy(measured),
    )


def _check_prices(scenario: Scenario) -> None:
    prices = {
        side: getattr(scenario.inference, f"list_usd_per_million_{side}") for side in ("input", "output", "cached")
    }
    given = [side for side, price in prices.items() if price is not None]
    for side in ("input", "output") if given else ():
        if side not in given:
            rule = f"needs inference.list_usd_per_million_{side} too"
            raise refuse(f"inference.list_usd_per_million_{given[0]}", prices[given[0]], rule)


def _usd(scenario: Scenario, gpu_s: float) -> float:
    return gpu_s / scenario.inference.utilisation * scenario.system.usd_per_gpu_hour / HOUR_S


def _point(deployment: Deployment, batch: int, prefill_rate: float, decode_rate: float) -> BatchPoint:
    """Where one pool does both, decoding stops for as long as the prompts take."""
    prefill_s, decode_s = _sides_s(deployment.asked, prefill_rate, decode_rate)
    alone = decode_rate * deployment.decode.instance.gpus / batch
    stopped = deployment.together * prefill_s / decode_s
    return BatchPoint(
        batch, decode_rate, alone, alone / (1 + stopped), _usd(deployment.scenario, MILLION / decode_rate)
    )


def _sides_s(asked: Inference, prefill_rate: float, decode_rate: float) -> tuple[float, float]:
    """The GPU-seconds of one request, in prefill and in decode."""
    return asked.computed_len / prefill_rate, asked.output_len / decode_rate


def _operating(deployment: Deployment, speed: float) -> tuple[int, float, float]:
    """The batch and the two rates, if steps were `speed` times as fast as estimated.

    The batch is the largest that fits and keeps to the floor, with as many in each attention group; at least one.
    """
    asked, groups = deployment.asked, deployment.decode.instance.dp
    most, floor = max(1, deployment.decode.largest_batch // groups), asked.min_tokens_per_s_per_user
    prefill_rate = asked.measured_prefill_tokens_per_s_per_gpu or speed * deployment.prefill_rate()

    def decode_rate(batch: int) -> float:
        return asked.measured_decode_tokens_per_s_per_gpu or speed * deployment.decode_rate(batch)

    def too_slow(each: int) -> bool:
        point = _point(deployment, each * groups, prefill_rate, decode_rate(each * groups))
        return point.served_tokens_per_s_per_user < (floor or 0)

    if floor and not asked.batch and too_slow(most):
        most = max(1, bisect_left(range(1, most), True, key=too_slow))
    batch = asked.batch or most * groups
    return batch, prefill_rate, decode_rate(batch)


def _curve_batches(pool: Pool, batch: int) -> list[int]:
    groups = pool.instance.dp
    most = max(1, pool.largest_batch // groups)
    return sorted({batch, *(groups * round(most ** (i / (CURVE_POINTS - 1))) for i in range(CURVE_POINTS))})


def _pool_step(pool: Pool, batch: int, step: StepTime) -> PoolStep:
    memory, where = {name: size / GIB for name, size in pool.breakdown_bytes(batch).items()}, pool.instance
    degrees = (where.gpus, where.tp, where.dp, where.ep, where.etp)
    return PoolStep(
        *degrees, batch <= pool.largest_batch, sum(memory.values()), pool.capacity_bytes / GIB, memory, *step
    )


def _first_token_s(deployment: Deployment, prefill_rate: float) -> float:
    """One prompt in each attention group, with no queue. A measured rate scales the estimate."""
    server, new = deployment.prefill.server, deployment.asked.computed_len
    tokens = min(new, deployment.asked.prefill_chunk)
    estimate = new / tokens * server.step(server.prefill_batch(tokens)).seconds
    return estimate * deployment.prefill_rate() / prefill_rate + deployment.handover_s()


def _kv_cache(deployment: Deployment) -> KvCache:
    model, asked, tp = deployment.scenario.model, deployment.asked, deployment.decode.instance.tp
    own, other = (
        kv_cache.bytes_per_token(one, deployment.precisions.cache, asked.input_len + asked.output_len)
        for one in (model, kv_cache.with_gqa(model))
    )
    on_a_gpu = own * kv_cache.rank_share(model, tp)
    if not model.latent:
        return KvCache(own, None, on_a_gpu, None)
    return KvCache(own, other, on_a_gpu, other * kv_cache.rank_share(kv_cache.with_gqa(model), tp))


def _cost(scenario: Scenario, prefill_s: float, decode_s: float, ends_s: tuple[float, float]) -> Cost:
    """From the GPU-seconds that one request takes on each side, and in all at the slow and the fast end."""
    asked, request = scenario.inference, _usd(scenario, prefill_s + decode_s)
    sides = (
        _usd(scenario, prefill_s) / asked.input_len * MILLION,
        _usd(scenario, decode_s) / asked.output_len * MILLION,
    )
    own = (scenario.system.usd_per_gpu_hour, *sides, request)
    fresh, cached, output = (getattr(asked, f"list_usd_per_million_{side}") for side in ("input", "cached", "output"))
    if fresh is None:
        return Cost(*own)
    blended = fresh if cached is None else fresh + (cached - fresh) * asked.prefix_cache_hits
    listed = (blended * asked.input_len + output * asked.output_len) / MILLION
    if not listed:
        return Cost(*own, blended, output, listed)
    low, high = (1 - _usd(scenario, gpu_s) / listed for gpu_s in ends_s)
    return Cost(*own, blended, output, listed, 1 - request / listed, low, high, asked.utilisation * request / listed)


def _resolved(deployment: Deployment) -> Tree:
    """A serving-only scenario that gives the same figures."""
    scenario, where, precisions = deployment.scenario, deployment.decode.instance, deployment.precisions
    filled: Tree = {"gpus": where.gpus, "precision": precisions.weights, "kv_precision": precisions.cache}
    filled |= {"tp": where.tp, "ep": where.ep} if where == deployment.prefill.instance else {}
    filled |= {"expert_precision": precisions.experts} if scenario.model.experts else {}
    filled |= {"draft_tokens": deployment.drafts}
    whole = scenario.to_dict()
    marks = {mark: list(filter(bears_on_serving, getattr(scenario.about, mark))) for mark in ("published", "assumed")}
    return {
        "format": FORMAT,
        "about": marks,
        "model": whole["model"],
        "cluster": {key: value for key, value in whole["cluster"].items() if key != "gpus"},
        "inference": scenario.inference.model_copy(update=filled).model_dump(exclude_none=True),
    }


def _assumed(scenario: Scenario) -> list[str]:
    """What the scenario marks, and the profile's price unless the scenario gives one."""
    price = ["cluster.usd_per_gpu_hour"] * scenario.price_is_assumed
    return list(dict.fromkeys([*filter(bears_on_serving, scenario.about.assumed), *price]))


def _idle_keys(deployment: Deployment) -> Iterator[str]:
    asked, pools = deployment.asked, (deployment.prefill.instance, deployment.decode.instance)
    if asked.expert_precision and not deployment.scenario.model.experts:
        yield "inference.expert_precision has no effect: the model has no experts."
    if asked.ep_overlap is not None and not any(where.ep > 1 and where.dp > 1 for where in pools):
        yield "inference.ep_overlap has no effect: no token travels to its experts unless ep > 1 and gpus > tp."
    if asked.batch and asked.min_tokens_per_s_per_user:
        yield "inference.min_tokens_per_s_per_user does not choose the batch, since inference.batch is given."
    if asked.list_usd_per_million_cached is not None and not asked.prefix_cache_hits:
        yield "inference.list_usd_per_million_cached has no effect without inference.prefix_cache_hits."


def _shortfalls(deployment: Deployment, point: BatchPoint) -> Iterator[str]:
    asked, model, where = deployment.asked, deployment.scenario.model, deployment.decode.instance
    floor, length = asked.min_tokens_per_s_per_user, asked.input_len + asked.output_len
    if floor and point.served_tokens_per_s_per_user < floor:
        got = f"a batch of {point.batch:,} gives {point.served_tokens_per_s_per_user:.3g}"
        yield f"The floor of {floor:g} tokens/s per user is missed: {got}. Try more TP, or speculative decoding."
    if asked.measured_decode_tokens_per_s_per_gpu and not asked.batch:
        yield "Tokens/s per user needs the batch at which the decode rate was measured: set inference.batch."
    if 0 < model.context_len < length:
        yield f"A request has {length:,} tokens, and {model.name} was made for {model.context_len:,}."
    if asked.prefix_cache_hits and asked.list_usd_per_million_input and asked.list_usd_per_million_cached is None:
        yield "Cache hits are billed at the full input price. inference.list_usd_per_million_cached sets a discount."
    if where.tp > deployment.scenario.system.gpus_per_domain:
        yield f"TP = {where.tp} reaches beyond an NVLink domain. Pipeline stages would do better, and are not modelled."
    if not model.experts and where.dp > 1:
        yield f"With tp = {where.tp}, the {where.gpus} GPUs are {where.dp} copies of the model that share nothing."


def _unmeasured(deployment: Deployment, measured: list[str]) -> Iterator[str]:
    model, system, seen = deployment.scenario.model, deployment.scenario.system, shipped_table(FITTED_FILE)["seen"]
    gaps = {
        system.like.upper() or "this system": system.like not in seen["systems"],
        "a dense model": not model.experts,
        "attention other than MLA": not model.latent,
        "windowed attention": model.window,
        "sparse attention": model.index_heads,
        f"decoding beyond {seen['longest_decoded']:,} tokens": deployment.asked.input_len > 2 * seen["longest_decoded"],
    }
    if len(measured) < 2 and (names := [name for name, present in gaps.items() if present]):
        yield f"No published serving run has {', or '.join(names)}, so expect a larger error."


def _accuracy(measured: list[str]) -> str:
    if len(measured) == 2:
        return "Both rates are your own measurements."
    error = shipped_table(FITTED_FILE)["error"]
    return (
        (f"The {measured[0]} rate is your own; estimated rates" if measured else "Estimated rates")
        + f" miss {error['runs']} published serving runs by a median of {error['median']:.0%} and at worst"
        + f" {error['worst']:.0%}, each run predicted with constants fitted without its publisher."
    )
