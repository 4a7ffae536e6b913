"""The result's words: what holds the step back, and what the user should know before trusting it."""

from collections.abc import Iterator

from planner.mesh.rules import Job, usual_split
from planner.sim.result import Memory, Step
from planner.spec import catalog, profiles
from planner.spec.scenario import Scenario
from planner.spec.stack import Stack
from planner.workload.basics import BF16, ELEMENT_BYTES

TIGHT = 0.95  # of capacity: closer than this, the memory estimate's own error decides
TELLING = ("gpus_per_domain", "nic_gbps", "usd_per_gpu_hour")
KERNELS = {
    "gemm": "dense GEMMs",
    "experts": "expert GEMMs",
    "attention": "attention",
    "memory_bound": "memory-bound kernels",
}
LOSSES = {
    "recompute": "recomputing activations",
    "host": "waiting for the host to launch kernels",
    "bubble": "the pipeline bubble",
    "optimizer": "the optimizer step",
    "tp": "exposed tensor-parallel traffic",
    "cp": "exposed context-parallel traffic",
    "ep": "exposed expert dispatch and combine",
    "pp": "exposed sends between stages",
    "dp": "waiting for weight gathers and gradient reductions",
}
MEMORY = {"optimizer": "optimizer state", "gathered": "gathered weights", "runtime": "the CUDA runtime"}


def bottleneck(memory: Memory, step: Step) -> str:
    if memory.peak_gib > memory.capacity_gib:
        part, size = max(memory.breakdown_gib.items(), key=lambda item: item[1])
        over = memory.peak_gib - memory.capacity_gib
        largest = f"the largest part is {MEMORY.get(part, part)}, at {size:,.1f} GiB"
        return f"Memory: it does not fit, by {over:,.1f} GiB a GPU; {largest}."
    share = {name: seconds / step.time_s for name, seconds in step.breakdown_s.items()}
    loss = max(LOSSES, key=share.__getitem__)
    if share[loss] > share["compute"]:
        return (
            f"{LOSSES[loss].capitalize()} takes {share[loss]:.0%} of the step, and compute only {share['compute']:.0%}."
        )
    kernel = KERNELS[max(step.kernels_s, key=step.kernels_s.__getitem__)]
    overhead = f"the largest overhead is {LOSSES[loss]}, at {share[loss]:.0%}"
    return f"Compute takes {share['compute']:.0%} of the step, led by {kernel}; {overhead}."


def warnings(job: Job, memory: Memory) -> Iterator[str]:
    scenario = job.scenario
    model, layout, training = scenario.model, scenario.layout, scenario.training
    if TIGHT < memory.needed_gib / memory.capacity_gib <= 1:
        spare = memory.capacity_gib - memory.needed_gib
        yield f"Only {spare:.1f} GiB is spare, which is within the error of the memory estimate."
    if layout.sharding != "fsdp" and ELEMENT_BYTES[training.precision] < BF16 and scenario.stack.gather_dtype != "fp8":
        copies = memory.breakdown_gib["weights"] * ELEMENT_BYTES[training.precision]
        if memory.needed_gib <= memory.capacity_gib < memory.needed_gib + copies:
            yield (
                f"It fits only if the {training.precision} weights replace the BF16 ones, as with Megatron's "
                f"--fp8-param-gather, or are not cached. Keeping both takes about {copies:,.0f} GiB more."
            )
    if 0 < model.context_len < training.seq_len:
        yield f"training.seq_len = {training.seq_len} is longer than the model's context of {model.context_len}."
    if model.heads % model.key_heads:
        yield f"model.kv_heads = {model.key_heads} does not divide model.heads = {model.heads}, as GQA kernels need."
    if model.index_heads:
        yield "No sparse-attention kernel has been measured: it is costed at the rate of dense attention."
    if layout.tp > scenario.system.gpus_per_domain:
        yield f"layout.tp = {layout.tp} is wider than an NVLink domain of {scenario.system.gpus_per_domain} GPUs."
    domain = scenario.system.gpus_per_domain
    if uneven := [
        axis
        for axis, group in job.mesh.groups.items()
        if axis not in ("dp", "world") and job.mesh.gpus > domain and not group.aligns(domain)
    ]:
        yield f"The {', '.join(uneven)} groups lie unevenly across NVLink domains; each is costed as the worst."
    if domain < (whole := scenario.system.nvlink_gpus) and job.mesh.gpus % whole == 0 < job.mesh.gpus % domain:
        yield f"The job uses {domain} GPUs of each NVLink domain. To use all, set cluster.gpus_per_domain = {whole}."
    if layout.cp_mode == "all-to-all" and model.heads // layout.tp % layout.cp:
        yield f"All-to-all CP pads a rank's {model.heads // layout.tp} heads to a multiple of cp = {layout.cp}."
    if layout.sharding == "fsdp" and layout.expert_split == "rows" and model.experts:
        width = job.mesh.size("expert_shard")
        if model.hidden % width or model.expert_ffn % (width * layout.etp):
            yield f"expert_shard = {width} does not divide the experts' rows. They are padded here; FSDP2 refuses to."
    if scenario.stack.like in ("megatron", "torchtitan", "automodel"):
        yield from _beyond_the_framework(job)
    yield from _figures_of_another_system(scenario)
    yield from _without_effect(job)
    yield from for_other_commands(scenario)


def for_other_commands(scenario: Scenario) -> Iterator[str]:
    """The tables that one step does not read."""
    if "phase" in scenario.written:
        yield "This is the base scenario, without its phases. `planner plan` takes them all, and --phase picks one."
    elif tables := [f"[{name}]" for name in ("failures", "checkpoints", "rl") if scenario.written[name]]:
        yield f"{', '.join(tables)}: no effect on one step. `planner plan` reads them."
    elif scenario.written["inference"]:
        yield "[inference]: no effect on one step. `planner inference` reads it."


def _figures_of_another_system(scenario: Scenario) -> Iterator[str]:
    """A resolved scenario holds its system's figures, which go on overriding when the system is changed."""
    like, figures = scenario.system.like, {key: getattr(scenario.system, key) for key in TELLING}

    def has_them(name: str) -> bool:
        return figures.items() <= profiles.profile("system", name, "cluster.system", {}).items()

    if like and figures.keys() <= scenario.written["cluster"].keys() and not has_them(like):
        for name in [name for name in catalog.names("system") if has_them(name)][:1]:
            yield f"[cluster] overrides {like} with the NVLink domain, NIC and price of {name}."


def _beyond_the_framework(job: Job) -> Iterator[str]:
    scenario, name = job.scenario, job.scenario.stack.like
    fsdp = scenario.layout.sharding == "fsdp"
    if fsdp and scenario.model.experts and job.mesh.size("dense_replicas") != job.mesh.size("expert_replicas"):
        yield f"{name} cannot give dense and expert weights different replica counts; plain PyTorch can."
    if scenario.layout.pp > 1 and scenario.layout.schedule not in scenario.stack.supports.schedule:
        yield f"{name} has no {scenario.layout.schedule} schedule."
    if name == "megatron" and fsdp and scenario.optimizer.name == "muon":
        yield "Megatron rejects Muon with FSDP."


def _without_effect(job: Job) -> Iterator[str]:
    """Keys that were moved off their defaults where they cannot matter."""
    scenario = job.scenario
    model, layout, training, stack = scenario.model, scenario.layout, scenario.training, scenario.stack
    muon_keys = "ns_steps ns_variant in_flight fuse_gate_up share_across_replicas per_head layers_per_task"
    fsdp, modules = layout.sharding == "fsdp", training.recompute if isinstance(training.recompute, tuple) else ()
    one_replica = job.mesh.size("dense_replicas") == job.mesh.size("expert_replicas") == 1
    narrowed = job.mesh.size("expert_replicas") > 1 and layout.sharding != "ddp"
    split = ["layout.expert_split"] * (layout.expert_split != usual_split(scenario, job.mesh))
    all_moe = all(model.is_moe(layer) for layer in range(model.layers))
    idle: list[tuple[bool, str, list[str]]] = [
        (scenario.optimizer.name != "muon", "AdamW", _moved(scenario, "optimizer", muon_keys)),
        (
            scenario.optimizer.name != "muon"
            and scenario.optimizer.distribution != ("all-to-all" if fsdp else "owner"),
            "AdamW",
            ["optimizer.distribution"],
        ),
        (not model.gated, "an MLP that has no gate", _moved(scenario, "optimizer", "fuse_gate_up")),
        (not model.experts, "a dense model", _moved(scenario, "training", "expert_forward_precision")),
        (not model.experts and stack.fused_moe, "a dense model", ["stack.fused_moe"]),
        (layout.ep == 1, "ep = 1", _moved(scenario, "training", "routing") + _moved(scenario, "layout", "mesh")),
        (layout.ep == 1 and stack.ep_overlap, "ep = 1", ["stack.ep_overlap"]),
        (layout.ep == 1 and stack.dispatcher != "all-to-all", "ep = 1", ["stack.dispatcher"]),
        (layout.cp == 1, "cp = 1", _moved(scenario, "layout", "cp_mode")),
        (layout.tp == 1, "tp = 1", _moved(scenario, "layout", "sequence_parallel")),
        (
            layout.tp > 1 and stack.tp_overlap and not layout.sequence_parallel,
            "sequence_parallel = false",
            ["stack.tp_overlap"],
        ),
        (
            not fsdp and layout.reshard_after_forward != (layout.pp == 1),
            layout.sharding,
            ["layout.reshard_after_forward"],
        ),
        (stack.compile and stack.habits.fused_kernels, "kernels that are already fused", ["stack.compile"]),
        ((training.document_len or 0) > training.seq_len, "a shorter seq_len", ["training.document_len"]),
        ("mla_up_proj" in modules and not model.latent, "a model that has no MLA", ["recomputing mla_up_proj"]),
        (not model.experts, "a dense model", [f"recomputing {name}" for name in modules if name.startswith("moe")]),
        ("mlp" in modules and all_moe, "a model that has no dense layer", ["recomputing mlp"]),
        (
            layout.tp == 1 and stack.tp_overlap and not _on_as_shipped(stack, "tp_overlap"),
            "tp = 1",
            ["stack.tp_overlap"],
        ),
        (not model.experts and narrowed and layout.mesh != "shared", "a dense model", ["layout.expert_shard"]),
        (not model.experts, "a dense model", split),
        (bool(model.experts) and not fsdp, layout.sharding, split),
        (layout.sharding == "ddp" and stack.gather_dtype != "bf16", "ddp", ["stack.gather_dtype"]),
        (one_replica, "one replica", _moved(scenario, "optimizer", "share_across_replicas")),
        (layout.pp == 1, "pp = 1", _moved(scenario, "layout", "microbatches_per_flush")),
    ]
    for applies, reason, keys in idle:
        if applies and keys:
            yield f"{', '.join(keys)}: no effect with {reason}."


def _on_as_shipped(stack: Stack, switch: str) -> bool:
    return bool(stack.like and profiles.profile("stack", stack.like, "stack.name", {})[switch])


def _moved(scenario: Scenario, section: str, keys: str) -> list[str]:
    table = getattr(scenario, section)
    return [f"{section}.{key}" for key in keys.split() if getattr(table, key) != type(table).model_fields[key].default]
