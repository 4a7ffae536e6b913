"""The constants and habits that a scenario sets where they cannot matter.

A profile's own values are never named: a profile serves many jobs, and each uses only some of it.
"""

from collections.abc import Iterator

from planner.files.tree import flattened
from planner.mesh.job import Job
from planner.spec.loading import profiles
from planner.spec.scenario import Scenario
from planner.spec.system import NetworkTraits
from planner.workload.graph_capacity import graphs_experts
from planner.workload.imbalance import caps_each_expert, is_random
from planner.workload.overlap import pairs_microbatches, token_chunks

CONSTANTS = ("tuning.", "habits.", "networks.", "ring_chunk_kib", "spine_hop_us", "low_precision_clock", "speed_spread")
"""How their keys start, in `[stack]` and `[cluster]`."""

Idle = tuple[str, list[str]]
"""A circumstance, and the keys that have no effect in it."""


def unused_constants(job: Job) -> Iterator[Idle]:
    """Each key is named once, under the first circumstance that holds."""
    changed = _changed_constants(job.scenario)
    if not changed:
        return
    for check in (_experts, _expert_parallelism, _kernels, _loss, _parallelism, _state, _cluster):
        for circumstance, idle in check(job):
            yield circumstance, [key for key in changed if key in idle]
            changed = [key for key in changed if key not in idle]


def _changed_constants(scenario: Scenario) -> list[str]:
    """Those that the scenario sets itself, to another value than the shipped one."""
    changed = []
    for kind in profiles.FITTED_KINDS:
        section, table = profiles.SECTION_OF_KIND[kind], getattr(scenario, kind)
        keys = [key for key in flattened(scenario.written[section]) if key.startswith(CONSTANTS)]
        if keys:
            shipped = flattened(profiles.profile(kind, table.like, kind, profiles.shipped_fit())) if table.like else {}
            values = flattened(table.model_dump())
            changed += [f"{section}.{key}" for key in keys if values.get(key) != shipped.get(key)]
    return changed


def _tuning(*names: str) -> list[str]:
    return [f"stack.tuning.{name}" for name in names]


def _habits(*names: str) -> list[str]:
    return [f"stack.habits.{name}" for name in names]


def _experts(job: Job) -> Iterator[Idle]:
    model, stack = job.scenario.model, job.scenario.stack
    of_loops = _tuning("expert_launch_us", "looped_efficiency")
    if not model.experts:
        constants = _tuning("router_launches", "routing_passes", "expert_efficiency", "broadcast_gb_per_s")
        habits = _habits(
            "keeps_expert_output",
            "unpermute_applies_weights",
            "looped_experts",
            "combines_in_fp32",
            "quantises_dispatch",
        )
        yield "a dense model", [*constants, *of_loops, *habits]
    if not (model.experts and model.expert_bias):
        yield "no experts that have biases", _tuning("bias_passes")
    if stack.compile:
        yield "stack.compile", [*_tuning("broadcast_gb_per_s"), *_habits("combines_in_fp32")]
    if stack.dispatcher != "all-to-all":
        yield f"the {stack.dispatcher} dispatcher", _habits("unpermute_applies_weights")
    if stack.fused_moe:
        yield "stack.fused_moe", [*of_loops, *_habits("looped_experts")]
    loops = model.experts and stack.habits.looped_experts and not stack.fused_moe
    if not loops:
        yield "experts that are not looped", of_loops
        if not (stack.tp_overlap and job.scenario.layout.tp > 1):
            yield "no looped experts and no overlap of TP", _tuning("looped_idle_waves")


def _expert_parallelism(job: Job) -> Iterator[Idle]:
    scenario = job.scenario
    stack, routing = scenario.stack, scenario.training.routing
    spreads = scenario.layout.ep > 1

    def unless_ep_is_1(circumstance: str) -> str:
        return circumstance if spreads else "ep = 1"

    for kind, keys in (
        ("natural", _tuning("routing_spread")),
        ("untrained", _tuning("untrained_routing_spread")),
        ("balanced", _habits("balances_round_robin")),
    ):
        if routing != kind or not (spreads or caps_each_expert(scenario)):
            yield unless_ep_is_1(f"routing that is not {kind}"), keys
    if not is_random(scenario) or stack.cuda_graphs == "full":
        yield "routed tensors of fixed sizes", _tuning("ragged_cache")

    if not spreads or stack.dispatcher == "all-to-all":
        yield unless_ep_is_1("the all-to-all dispatcher"), [*_tuning("dispatch_drag"), *_habits("dispatch_sms")]
        if not stack.fused_moe:
            yield unless_ep_is_1("the all-to-all dispatcher"), _habits("quantises_dispatch")
    if not spreads or stack.dispatcher != "hybridep":
        yield unless_ep_is_1("a dispatcher other than HybridEP"), _tuning("in_flight_sort_share")
    if not spreads or stack.dispatcher != "deepep":
        queues = _habits("deepep_queue_tokens", "falls_back_on_deepep_v2")
        yield unless_ep_is_1("a dispatcher other than DeepEP"), queues

    if not spreads or not stack.ep_overlap:
        yield unless_ep_is_1("no stack.ep_overlap"), _habits("ep_overlap_by")
    if not pairs_microbatches(scenario):
        yield "microbatches that ep_overlap does not pair", _tuning("paired_turn_us")
    if token_chunks(scenario) == 1:
        yield "tokens that ep_overlap does not cut in chunks", _habits("ep_chunks")
    if not graphs_experts(scenario):
        capacity = _habits("graph_capacity_factor", "graphs_hold_worst_case", "paged_stash_factor")
        yield "no experts spread by EP inside a full CUDA graph", capacity
    if not stack.paged_stash:
        yield "no stack.paged_stash", _habits("paged_stash_factor")


def _kernels(job: Job) -> Iterator[Idle]:
    model, training, stack = job.scenario.model, job.scenario.training, job.scenario.stack
    if not model.has_sparse_kernel:
        yield "a model that has no sparse attention", _tuning("sparse_attention_efficiency")
    if not model.linear_heads:
        yield "a model that has no linear layers", [*_tuning("scan_efficiency"), *_habits("scans_whole_sequences")]
    if not model.is_mla:
        yield "a model that has no MLA", _habits("gathers_mla_latents")
    if stack.fused:
        yield "kernels that are already fused", _tuning("eager_passes")
    if stack.attention != "unfused":
        yield "fused attention", _tuning("score_passes", "score_bytes")
    elif not (model.has_sparse_kernel or model.linear_heads):
        constants = _tuning("attention_efficiency", "softmax_width", "layout_passes")
        yield "unfused attention", [*constants, *_habits("attention_output_bits")]
    if stack.attention not in ("flash2", "flash3"):
        yield "an attention kernel other than FlashAttention", _habits("sequence_first")
    if training.recompute == "none":
        yield "no recompute", _habits("recompute_stops_early")
    if training.precision in ("bf16", "fp16"):
        of_low_precision = _habits("shares_attention_output", "caches_quantised_weights", "quantises_tp_gathers")
        yield f"precision = {training.precision}", of_low_precision
        quantises = stack.fp8_attention or training.expert_forward_precision or training.frozen_dtype != "bf16"
        if not quantises:
            yield "nothing to quantise", [*_tuning("cast_passes", "cast_launches"), "cluster.low_precision_clock"]


def _loss(job: Job) -> Iterator[Idle]:
    """A chunked loss runs a full one's kernels, on fewer tokens at a time."""
    loss = job.scenario.stack.loss
    if loss == "fused":
        yield "a fused loss", _tuning("full_loss_passes", "full_loss_bytes", "loss_cache_bytes")
    else:
        yield f"a {loss} loss", _tuning("fused_loss_passes", "fused_loss_bytes")
    if loss != "chunked":
        yield f"a {loss} loss", [*_tuning("chunked_loss_passes"), *_habits("loss_chunk_tokens", "most_loss_chunks")]


def _parallelism(job: Job) -> Iterator[Idle]:
    layout = job.scenario.layout
    if job.mesh.gpus == 1:
        yield "one GPU", [*_tuning("collective_launches", "collective_drag"), *_habits("collective_sms")]
    if layout.tp == layout.cp == layout.ep == layout.etp == 1:
        yield "no TP, CP or EP", _tuning("arrival_skew_us")
    if layout.tp == 1:
        yield "tp = 1", _habits("tp_regathers", "quantises_tp_gathers")
    if layout.cp == 1:
        yield "cp = 1", _habits("gathers_mla_latents", "scans_whole_sequences")
    if layout.pp == 1:
        yield "pp = 1", _habits("keeps_receives", "reduces_after_last_backward")
    if layout.sharding == "fsdp":
        of_zero = _habits("bucket_params", "overlaps_only_first_chunk", "gathers_mxfp8_in_bf16", "pads_muon_owners")
        yield "fsdp", of_zero
    else:
        yield layout.sharding, _habits("fsdp_copies", "all_reduces_every_microbatch")


def _state(job: Job) -> Iterator[Idle]:
    training, optimizer = job.scenario.training, job.scenario.optimizer
    if optimizer.name != "muon":
        yield "AdamW", _habits("pads_muon_owners")
    if training.precision != "mxfp8":
        yield f"precision = {training.precision}", _habits("gathers_mxfp8_in_bf16")
    if training.precision != "bf16":
        yield f"precision = {training.precision}", _habits("stores_master_remainders")
    if "activations" not in training.offload:
        yield "no offload of activations", _habits("overlaps_activation_offload")
    if "optimizer" not in training.offload:
        yield "an optimizer on the GPU", _habits("offload_keeps_master")


def _cluster(job: Job) -> Iterator[Idle]:
    system, gpus = job.scenario.system, job.mesh.gpus
    one_domain = f"one {system.scale_up_name} domain"
    for network, _ in system.networks:
        traits = [f"cluster.networks.{network}.{trait}" for trait in NetworkTraits.model_fields]
        if network != system.network:
            yield f"cluster.network = {system.network}", traits
        elif gpus <= system.gpus_per_domain:
            yield one_domain, traits
    if gpus <= system.gpus_per_domain:
        yield one_domain, ["cluster.ring_chunk_kib"]
    if gpus <= system.unit_gpus:
        yield "a job inside one fabric unit", ["cluster.spine_hop_us"]
    if gpus == 1:
        yield "one GPU", ["cluster.speed_spread"]
