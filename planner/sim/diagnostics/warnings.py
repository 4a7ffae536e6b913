"""The result's words: what holds the step back, and what the user should know before trusting it."""

from collections.abc import Iterator

from planner.mesh.job import Job
from planner.sim.diagnostics import unused_keys
from planner.sim.result import Memory, Step
from planner.spec.dtypes import BF16, ELEMENT_BYTES
from planner.spec.loading import catalog, profiles
from planner.spec.scenario import Scenario
from planner.workload.params import pads_expert_rows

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
    if training.tokens and training.tokens < (step := training.step_tokens):
        yield f"training.tokens is less than one step of {step:,}. training.global_batch counts sequences."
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
    if scenario.stack.cuda_graphs == "full" and layout.ep > 1 and scenario.stack.dispatcher != "hybridep":
        yield "A full CUDA graph is taken to hold the dispatch. The frameworks can capture only HybridEP's."
    if layout.cp_mode == "all-to-all" and model.heads // layout.tp % layout.cp:
        yield f"All-to-all CP pads a rank's {model.heads // layout.tp} heads to a multiple of cp = {layout.cp}."
    if pads_expert_rows(job):
        width = job.mesh.size("expert_shard")
        yield f"expert_shard = {width} does not divide the experts' rows. They are padded here; FSDP2 refuses to."
    yield from _beyond_the_framework(job)
    yield from _figures_of_another_system(scenario)
    yield from unused_keys.warnings(job)
    yield from for_other_commands(scenario)


def for_other_commands(scenario: Scenario) -> Iterator[str]:
    """The tables that one step does not read."""
    if "phase" in scenario.written:
        yield "This is the base scenario, without its phases. `planner plan` takes all; --set phase=NAME picks one."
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
    scenario, supports = job.scenario, job.scenario.stack.supports
    name, fsdp = scenario.stack.like or "this stack", scenario.layout.sharding == "fsdp"
    if fsdp and scenario.model.experts and job.mesh.replicas_differ and not supports.two_replica_counts:
        yield f"{name} cannot give dense and expert weights different replica counts; plain PyTorch can."
    if scenario.layout.pp > 1 and scenario.layout.schedule not in supports.schedule:
        yield f"{name} has no {scenario.layout.schedule} schedule."
    if fsdp and scenario.optimizer.name == "muon" and not supports.muon_with_fsdp:
        yield f"{name.capitalize()} rejects Muon with FSDP."
