"""Warnings for choices that were moved off their defaults where they cannot matter."""

from collections.abc import Iterator

from planner.mesh.job import Job, usual_split
from planner.mesh.stages import most_layers
from planner.spec.loading import profiles
from planner.spec.scenario import Scenario
from planner.spec.stack import Stack
from planner.workload.recompute import pairs_microbatches

MUON_KEYS = "ns_steps ns_variant in_flight fuse_gate_up share_across_replicas per_head layers_per_task"

Rules = Iterator[tuple[object, str, list[str]]]
"""Whether a rule holds, the circumstance in words, and the keys that it leaves without effect."""


def warnings(job: Job) -> Iterator[str]:
    """They rest on values alone, never on what was written, so a resolved scenario gets the same ones."""
    for rules in (_optimizer, _experts, _splits, _kernels, _sharding, _pipeline, _network, _curves):
        for holds, circumstance, keys in rules(job):
            if holds and keys:
                yield f"{', '.join(keys)}: no effect with {circumstance}."


def _optimizer(job: Job) -> Rules:
    scenario = job.scenario
    optimizer, sharding = scenario.optimizer, scenario.layout.sharding
    adamw, usual = optimizer.name != "muon", "all-to-all" if sharding == "fsdp" else "owner"
    shared = _moved(scenario, "optimizer", "share_across_replicas")
    one_replica = job.mesh.size("dense_replicas") == job.mesh.size("expert_replicas") == 1
    yield adamw, "AdamW", _moved(scenario, "optimizer", MUON_KEYS)
    yield adamw and optimizer.distribution != usual, "AdamW", ["optimizer.distribution"]
    yield not scenario.model.gated, "an MLP that has no gate", _moved(scenario, "optimizer", "fuse_gate_up")
    yield one_replica, "one replica", shared
    if not (adamw or one_replica):
        yield sharding == "ddp" and optimizer.distribution == "owner", "ddp, whose owners are the replicas", shared


def _experts(job: Job) -> Rules:
    scenario = job.scenario
    layout, stack, dense = scenario.layout, scenario.stack, not scenario.model.experts
    replicated = job.mesh.size("expert_replicas") > 1 and layout.sharding != "ddp"
    mesh = [] if replicated and not dense else _moved(scenario, "layout", "mesh")  # a shared one ties the replicas
    yield dense, "a dense model", _moved(scenario, "training", "expert_forward_precision")
    yield dense and stack.fused_moe, "a dense model", ["stack.fused_moe"]
    yield dense and replicated and layout.mesh != "shared", "a dense model", ["layout.expert_shard"]
    yield layout.ep == 1, "ep = 1", _moved(scenario, "training", "routing") + mesh
    yield layout.ep == 1 and stack.ep_overlap, "ep = 1", ["stack.ep_overlap"]
    yield layout.ep == 1 and stack.dispatcher != "all-to-all", "ep = 1", ["stack.dispatcher"]
    yield layout.ep > 1 and layout.tp * layout.cp == layout.etp, f"tp·cp = {layout.etp}", mesh


def _splits(job: Job) -> Rules:
    scenario = job.scenario
    layout, stack = scenario.layout, scenario.stack
    overlap = ["stack.tp_overlap"] * stack.tp_overlap
    yield layout.cp == 1, "cp = 1", _moved(scenario, "layout", "cp_mode")
    yield layout.tp == 1, "tp = 1", _moved(scenario, "layout", "sequence_parallel")
    yield layout.tp > 1 and not layout.sequence_parallel, "sequence_parallel = false", overlap
    yield layout.tp == 1 and overlap and not _on_as_shipped(stack, "tp_overlap"), "tp = 1", overlap


def _kernels(job: Job) -> Rules:
    model, training, stack = job.scenario.model, job.scenario.training, job.scenario.stack
    modules = training.recompute if isinstance(training.recompute, tuple) else ()
    prunes = training.recompute == "per-op" and stack.habits.recompute_stops_early  # compiled, it saves less
    yield stack.habits.fused_kernels and not prunes, "kernels that are already fused", ["stack.compile"] * stack.compile
    yield (training.document_len or 0) > training.seq_len, "a shorter seq_len", ["training.document_len"]
    yield "mla_up_proj" in modules and not model.latent, "a model that has no MLA", ["recomputing mla_up_proj"]
    yield not model.experts, "a dense model", [f"recomputing {name}" for name in modules if name.startswith("moe")]
    yield "mlp" in modules and not model.has_dense_layers, "a model that has no dense layer", ["recomputing mlp"]


def _sharding(job: Job) -> Rules:
    scenario, size = job.scenario, job.mesh.size
    layout, moe = scenario.layout, scenario.model.experts > 0
    fsdp, whole_experts = layout.sharding == "fsdp", size("expert_shard") == 1
    split = ["layout.expert_split"] * (layout.expert_split != usual_split(scenario, job.mesh))
    gather = ["stack.gather_dtype"] * (scenario.stack.gather_dtype != "bf16")
    reshard = ["layout.reshard_after_forward"] * (layout.reshard_after_forward != (layout.pp == 1))
    unsharded = size("dense_shard") == 1 and (whole_experts or not moe)
    yield not fsdp, layout.sharding, reshard
    yield not moe, "a dense model", split
    yield moe and not fsdp, layout.sharding, split
    yield moe and fsdp and whole_experts, "expert_shard = 1", split
    yield layout.sharding == "ddp", "ddp", gather
    yield layout.sharding == "zero1" and unsharded, "zero1 over one rank", gather


def _pipeline(job: Job) -> Rules:
    scenario = job.scenario
    layout, held, paired = scenario.layout, most_layers(scenario), pairs_microbatches(scenario)
    one_at_a_time = layout.pp == 1 and job.schedule.in_flight(0, microbatches=2, paired=False) == [1]
    in_turn = one_at_a_time and not (paired or job.schedule.splits_backward)  # else a flush decides what is in flight
    single = job.flush == 1
    yield in_turn, "pp = 1", _moved(scenario, "layout", "microbatches_per_flush")
    yield layout.pp == 1, "pp = 1", _moved(scenario, "layout", "stage_layers")
    yield layout.pp == 1 and layout.schedule == "interleaved", "pp = 1", ["layout.schedule"]
    yield layout.pp == 1 and paired and single, "one microbatch, which has none to pair with", ["stack.ep_overlap"]
    beyond = (scenario.training.recompute_layers or 0) > held
    yield beyond, f"stages of at most {held} layers, since it counts in each stage", ["training.recompute_layers"]


def _network(job: Job) -> Rules:
    system, gpus = job.scenario.system, job.mesh.gpus
    unit = system.unit_gpus
    spine = ["cluster.oversubscription"] * (system.oversubscription > 1)
    yield gpus <= unit, f"a job inside one fabric unit of {unit:,} GPUs (cluster.domains_per_unit)", spine
    yield gpus <= system.gpus_per_domain, "one NVLink domain", _moved(job.scenario, "simulation", "slow_nics")


def _curves(job: Job) -> Rules:
    """All link curves have one shape, and two of its constants do not apply to every one."""
    curves = job.scenario.system.curves
    peers = [f"cluster.curves.network.{name}.few_peers" for name, curve in curves.network if curve.few_peers]
    sends = {"nvlink": curves.nvlink.send, "network": curves.network.send}
    hops = [f"cluster.curves.{link}.send.hop_us" for link, curve in sends.items() if curve.hop_us]
    yield True, "a network curve, since it slows NVLink alone", peers
    yield True, "a send, whose whole fixed time is latency_us", hops


def _on_as_shipped(stack: Stack, switch: str) -> bool:
    return bool(stack.like and profiles.profile("stack", stack.like, "stack.name", {})[switch])


def _moved(scenario: Scenario, section: str, keys: str) -> list[str]:
    table = getattr(scenario, section)
    return [f"{section}.{key}" for key in keys.split() if getattr(table, key) != type(table).model_fields[key].default]
