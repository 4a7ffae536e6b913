"""Serving a model: what fits, how fast prefill and decode are, and what a token costs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planner.files.tree import Tree
from planner.sim.result import GIB
from planner.spec.loading.defaults import defaults_of, marked, marks
from planner.spec.loading.profiles import shipped_table
from planner.spec.loading.scenario import Source
from planner.spec.loading.serving import bears_on_serving, read_served
from planner.spec.scenario import FORMAT, Scenario
from planner.studies.serving.cost import check_list_prices, cost_usd, output_usd, serving_cost
from planner.studies.serving.deployment import Deployment, Pool
from planner.studies.serving.edge import edge_at
from planner.studies.serving.operating_point import OperatingPoint, most_sequences_per_group, operating_point
from planner.studies.serving.pricing import FITTED_FILE, shipped_constants
from planner.studies.serving.result import BatchPoint, KvCache, PoolStep, Serving
from planner.studies.serving.step import StepTime
from planner.studies.serving.warnings import accuracy_statement, assumed_keys, measured_rates, serving_warnings
from planner.workload import kv_cache

CURVE_POINTS = 8


def inference(source: Source | Scenario, overrides: Mapping[str, Any] | None = None) -> Serving:
    """Serve a scenario's model. `source` and `overrides` are as for `load`, but `[training]` may be left out."""
    if isinstance(source, Scenario):
        source = source.written
    scenario, unused_keys = read_served(source, overrides)
    return with_unused_keys(serve(scenario), unused_keys)


def with_unused_keys(serving: Serving, unused_keys: list[str]) -> Serving:
    if not unused_keys:
        return serving
    listed = ", ".join(unused_keys)
    warning = f"No effect on serving: {listed}. An instance is set in [inference], as in inference.gpus."
    return replace(serving, warnings=[warning, *serving.warnings])


def serve(scenario: Scenario) -> Serving:
    """The answer for the deployment that the scenario's `[inference]` table describes, on its system."""
    return answer_for(Deployment(scenario, shipped_constants()))


def answer_for(deployment: Deployment) -> Serving:
    scenario, settings = deployment.scenario, deployment.settings
    check_list_prices(settings)

    # The 80% interval: every step slower or faster by the cross-validated error, with the batch chosen again.
    error_ratio = 1 + shipped_table(FITTED_FILE)["error"]["p80"]
    point = operating_point(deployment)
    slow = operating_point(deployment, speed=1 / error_ratio)
    fast = operating_point(deployment, speed=error_ratio)
    edge = edge_at(point)

    # A pool that only prefills passes each sequence on, so it needs room for one.
    held_in_prefill = point.batch if deployment.colocated else 1
    prefill = _pool_step(deployment.prefill, held_in_prefill, deployment.prefill.prefill_step(settings.prefill_chunk))
    decode = _pool_step(deployment.decode, point.batch, deployment.decode.decode_step(point.batch))
    return Serving(
        scenario=_resolved_scenario(deployment),
        model=scenario.model.name,
        fits=prefill.fits and decode.fits,
        gpus=decode.gpus,
        batch=point.batch,
        largest_batch=deployment.decode.largest_batch,
        prefill_tokens_per_s_per_gpu=point.prefill_rate,
        decode_tokens_per_s_per_gpu=point.decode_rate,
        tokens_per_s_per_user=point.tokens_per_s_per_user,
        served_tokens_per_s_per_user=point.served_tokens_per_s_per_user,
        total_tokens_per_s_per_gpu=point.total_tokens_per_s_per_gpu,
        total_low_tokens_per_s_per_gpu=slow.total_tokens_per_s_per_gpu,
        total_high_tokens_per_s_per_gpu=fast.total_tokens_per_s_per_gpu,
        prefill_share=point.prefill_gpu_s / point.request_gpu_s,
        first_token_s=_first_token_s(deployment, point.prefill_rate),
        weight_bytes=deployment.decode.server.weight_bytes(whole=True),
        kv_cache=_kv_cache(deployment),
        prefill=prefill,
        decode=decode,
        cost=serving_cost(point, slow=slow, fast=fast),
        curve=batch_curve(point),
        measured=measured_rates(settings),
        assumed=assumed_keys(scenario),
        warnings=[*([edge.warning] if edge else []), *serving_warnings(point)],
        accuracy=accuracy_statement(settings),
        edge=edge,
    )


def _pool_step(pool: Pool, batch: int, step: StepTime) -> PoolStep:
    instance = pool.instance
    memory_gib = {name: size / GIB for name, size in pool.breakdown_bytes(batch).items()}
    return PoolStep(
        gpus=instance.gpus,
        tp=instance.tp,
        dp=instance.dp,
        ep=instance.ep,
        etp=instance.etp,
        fits=batch <= pool.largest_batch,
        needed_gib=sum(memory_gib.values()),
        capacity_gib=pool.capacity_bytes / GIB,
        memory_gib=memory_gib,
        step_s=step.seconds,
        breakdown_s=step.breakdown_s,
        ep_overlap=step.overlapped,
    )


def batch_curve(chosen: OperatingPoint) -> list[BatchPoint]:
    return [_curve_point(chosen, batch) for batch in _curve_batches(chosen)]


def _curve_batches(chosen: OperatingPoint) -> list[int]:
    """The chosen batch, and batches on a log scale from one sequence in each attention group to the most that fit."""
    groups = chosen.deployment.decode.instance.dp
    most_per_group = most_sequences_per_group(chosen.deployment)
    batches = {chosen.batch}
    for index in range(CURVE_POINTS):
        per_group = round(most_per_group ** (index / (CURVE_POINTS - 1)))
        batches.add(groups * per_group)
    return sorted(batches)


def _curve_point(chosen: OperatingPoint, batch: int) -> BatchPoint:
    """The decode rate here is always the estimate, since a measured one holds for one batch only."""
    deployment = chosen.deployment
    point = replace(chosen, batch=batch, estimated=True)
    return BatchPoint(
        batch=batch,
        decode_tokens_per_s_per_gpu=point.decode_rate,
        tokens_per_s_per_user=point.tokens_per_s_per_user,
        served_tokens_per_s_per_user=point.served_tokens_per_s_per_user,
        usd_per_million_output=output_usd(point),
        usd_per_request=cost_usd(deployment.scenario, point.request_gpu_s),
    )


def _first_token_s(deployment: Deployment, prefill_rate: float) -> float:
    """The time to the first token, with one prompt in each attention group and no queue.

    A measured `prefill_rate` scales the estimate.
    """
    prompt_tokens = deployment.settings.computed_len
    step_tokens = min(prompt_tokens, deployment.settings.prefill_chunk)
    steps = prompt_tokens / step_tokens
    estimate_s = steps * deployment.prefill.prefill_step(step_tokens).seconds
    prefill_s = estimate_s * deployment.prefill_rate() / prefill_rate
    return prefill_s + deployment.kv_transfer_s()


def _kv_cache(deployment: Deployment) -> KvCache:
    model = deployment.decode.model
    precision = deployment.precisions.cache
    request_tokens = deployment.settings.input_len + deployment.settings.output_len
    tp = deployment.decode.instance.tp

    token_bytes = kv_cache.bytes_per_token(model, precision, request_tokens)
    gqa_bytes = gqa_bytes_per_gpu = None
    if model.is_mla:
        gqa_model = kv_cache.with_gqa(model)
        gqa_bytes = kv_cache.bytes_per_token(gqa_model, precision, request_tokens)
        gqa_bytes_per_gpu = kv_cache.bytes_per_token(gqa_model, precision, request_tokens, tp)
    return KvCache(
        bytes_per_token=token_bytes,
        gqa_bytes_per_token=gqa_bytes,
        bytes_per_token_per_gpu=kv_cache.bytes_per_token(model, precision, request_tokens, tp),
        gqa_bytes_per_token_per_gpu=gqa_bytes_per_gpu,
        state_bytes_per_sequence=kv_cache.state_bytes(model, precision),
    )


def _resolved_scenario(deployment: Deployment) -> Tree:
    """A scenario for serving only, with its defaults filled in, that gives the same figures when it is loaded."""
    scenario = deployment.scenario
    tables = scenario.to_dict()
    settings = _resolved_settings(deployment)
    defaults = {key: value for key, value in marks(tables).items() if bears_on_serving(key)}
    defaults |= defaults_of("inference", scenario.inference, settings, scenario.written)
    tree = {
        "format": FORMAT,
        "about": {
            "published": [key for key in scenario.about.published if bears_on_serving(key)],
            "assumed": [key for key in scenario.about.assumed if bears_on_serving(key)],
        },
        "model": tables["model"],
        "cluster": {key: value for key, value in tables["cluster"].items() if key != "gpus"},
        "inference": settings,
    }
    return marked(tree, defaults)


def _resolved_settings(deployment: Deployment) -> Tree:
    instance = deployment.decode.instance
    precisions = deployment.precisions
    resolved: Tree = {
        "gpus": instance.gpus,
        "tp": instance.tp,
        "ep": instance.ep,
        "precision": precisions.weights,
        "kv_precision": precisions.cache,
        "draft_tokens": deployment.draft_tokens,
    }
    prefill = deployment.prefill.instance
    if prefill != instance:
        resolved |= {"prefill_gpus": prefill.gpus, "prefill_tp": prefill.tp, "prefill_ep": prefill.ep}
    if deployment.scenario.model.experts:
        resolved["expert_precision"] = precisions.experts
    return deployment.settings.model_copy(update=resolved).model_dump(exclude_none=True)
