"""What a user should know before trusting a result."""

from collections.abc import Iterator

from planner.mesh.job import Job
from planner.sim.diagnostics import unused_keys
from planner.sim.diagnostics.finetuning import about_finetuning
from planner.sim.diagnostics.layers import about_layers
from planner.sim.result import Memory
from planner.spec.dtypes import BF16, ELEMENT_BYTES
from planner.spec.loading import catalog, profiles
from planner.spec.scenario import Scenario
from planner.spec.system import PEAK_KEY_OF_PRECISION
from planner.workload.imbalance import drops_tokens, expert_load, is_round_robin
from planner.workload.overlap import lacks_token_chunks, pairs_microbatches
from planner.workload.params import cached_weight_bytes, pads_expert_rows
from planner.workload.recompute_cost import per_op_keeps_more

TIGHT = 0.95  # of capacity: closer than this, the memory estimate's own error decides
IDENTIFYING_FIGURES = ("gpus_per_domain", "nic_gbps", "usd_per_gpu_hour")  # together, they tell systems apart


def warnings(job: Job, memory: Memory) -> Iterator[str]:
    yield from _about_memory(job.scenario, memory)
    yield from _about_the_workload(job.scenario)
    yield from about_layers(job)
    yield from about_finetuning(job)
    yield from _about_nvlink_domains(job)
    yield from _about_assumptions(job)
    yield from _beyond_the_framework(job)
    yield from _figures_of_another_system(job.scenario)
    yield from _peak_of_another_gpu(job.scenario)
    yield from unused_keys.warnings(job)
    yield from for_other_commands(job.scenario)


def _about_memory(scenario: Scenario, memory: Memory) -> Iterator[str]:
    spare_gib = memory.capacity_gib - memory.needed_gib
    if TIGHT < memory.needed_gib / memory.capacity_gib <= 1:
        yield f"Only {spare_gib:.1f} GiB is spare, which is within the error of the memory estimate."
    if memory.host_gib and TIGHT < memory.host_gib / memory.host_capacity_gib <= 1:
        host_spare_gib = memory.host_capacity_gib - memory.host_gib
        yield (
            f"Only {host_spare_gib:.1f} GiB a GPU is spare in the host, for the system, data loaders and checkpoints, "
            "which are not counted."
        )
    if per_op_keeps_more(scenario):
        yield "per-op recompute keeps more than none here, since it saves what EP's collectives deliver in BF16."
    precision = scenario.training.precision
    quantises_resident_weights = scenario.layout.sharding != "fsdp" and ELEMENT_BYTES[precision] < BF16
    if quantises_resident_weights and scenario.stack.gather_dtype != "fp8" and not cached_weight_bytes(scenario):
        copies_gib = memory.breakdown_gib["weights"] * ELEMENT_BYTES[precision]
        if 0 <= spare_gib < copies_gib:
            yield (
                f"It fits only if the {precision} weights replace the BF16 ones, as with Megatron's "
                f"--fp8-param-gather, or are not cached. Keeping both takes about {copies_gib:,.0f} GiB more."
            )


def _about_the_workload(scenario: Scenario) -> Iterator[str]:
    model, training = scenario.model, scenario.training
    yield from model.left_out_warnings(training.mtp_layers)
    if 0 < model.context_len < training.seq_len:
        yield f"training.seq_len = {training.seq_len} is longer than the model's context of {model.context_len}."
    if training.tokens and training.tokens < training.step_tokens:
        step = f"{training.step_tokens:,}"
        yield f"training.tokens is less than one step of {step}. training.global_batch counts sequences."
    if drops_tokens(scenario):
        dropped = 1 - expert_load(scenario).mean
        how_many = f": about {dropped:.0%} of all that are routed" if dropped >= 0.005 else ""
        yield (
            f"training.capacity_factor drops tokens from the busiest experts{how_many}. "
            "Tokens/s and MFU count them as trained."
        )
    if model.heads % model.key_heads:
        yield f"model.kv_heads = {model.key_heads} does not divide model.heads = {model.heads}, as GQA kernels need."


def _about_nvlink_domains(job: Job) -> Iterator[str]:
    system, tp, gpus = job.scenario.system, job.scenario.layout.tp, job.mesh.gpus
    domain, link = system.gpus_per_domain, system.scale_up_name
    if tp > domain:
        yield f"layout.tp = {tp} is wider than an {link} domain of {domain} GPUs."
    if gpus > domain:
        groups = {axis: group for axis, group in job.mesh.groups.items() if axis not in ("dp", "world")}
        if uneven := [axis for axis, group in groups.items() if not group.aligns(domain)]:
            yield f"The {', '.join(uneven)} groups lie unevenly across {link} domains; each is costed as the worst."
    whole = system.nvlink_gpus
    if domain < whole and gpus % whole == 0 and gpus % domain != 0:
        yield f"The job uses {domain} GPUs of each {link} domain. To use all, set cluster.gpus_per_domain = {whole}."


def _about_assumptions(job: Job) -> Iterator[str]:
    """What the simulation does where a framework might refuse."""
    layout, stack = job.scenario.layout, job.scenario.stack
    if stack.cuda_graphs == "full" and layout.ep > 1 and stack.dispatcher != "hybridep":
        yield "A full CUDA graph is taken to hold the dispatch. The frameworks can capture only HybridEP's."
    if is_round_robin(job.scenario) and layout.ep > 1 and stack.dispatcher != "all-to-all":
        yield (
            f"This stack's forced balance gives a token neighbouring experts, so {stack.dispatcher} sends less than "
            "in real training. For an even load on scattered experts, set training.routing = 1."
        )
    if job.dispatches_without_rdma:
        link = job.scenario.system.scale_up_name
        yield f"{stack.dispatcher} needs RDMA between {link} domains, and would not start over tcp."
    heads = job.scenario.model.heads // layout.tp
    if layout.cp_mode == "all-to-all" and heads % layout.cp:
        yield f"All-to-all CP pads a rank's {heads} heads to a multiple of cp = {layout.cp}."
    if pads_expert_rows(job):
        width = job.mesh.size("expert_shard")
        yield f"expert_shard = {width} does not divide the experts' rows. They are padded here; FSDP2 refuses to."


def _beyond_the_framework(job: Job) -> Iterator[str]:
    scenario = job.scenario
    layout, supports = scenario.layout, scenario.stack.supports
    name = scenario.stack.like or "this stack"
    fsdp = layout.sharding == "fsdp"
    but = ", except in its experimental FSDP 2" if supports.limits_of == "megatron" else ""
    if fsdp and scenario.model.experts and job.mesh.replicas_differ and not supports.two_replica_counts:
        yield f"{name} cannot give dense and expert weights different replica counts{but}; plain PyTorch can."
    if layout.pp > 1 and layout.schedule not in supports.schedule:
        yield f"{name} has no {layout.schedule} schedule."
    if fsdp and scenario.optimizer.name == "muon" and not supports.muon_with_fsdp:
        yield f"{name.capitalize()} rejects Muon with FSDP{but}."
    if lacks_token_chunks(scenario):
        yield f"{name} cannot overlap EP's traffic with chunks of tokens, as stack.ep_overlap is taken to do here."
    if supports.limits_of == "megatron" and pairs_microbatches(scenario) and layout.pp > 1 and layout.vpp == 1:
        yield "Under a pipeline, Megatron runs stack.ep_overlap only with a layout.vpp above 1."
    if fsdp and supports.limits_of == "megatron" and job.wants_one_cuda_queue:
        yield (
            "Before Blackwell, Megatron advises against FSDP with TP or CP: they overlap their traffic best with "
            "different values of CUDA_DEVICE_MAX_CONNECTIONS. The estimate charges nothing for that."
        )


def _figures_of_another_system(scenario: Scenario) -> Iterator[str]:
    """A file may hold its system's figures, which go on overriding when the system is changed."""
    like = scenario.system.like
    figures = {key: getattr(scenario.system, key) for key in IDENTIFYING_FIGURES}

    def has_them(system: str) -> bool:
        return figures.items() <= profiles.profile("system", system, "cluster.system", {}).items()

    all_written = figures.keys() <= scenario.written["cluster"].keys()
    if like and all_written and not has_them(like):
        other = next(filter(has_them, catalog.names("system")), None)
        if other:
            link = scenario.system.scale_up_name
            yield f"[cluster] overrides {like} with the {link} domain, NIC and price of {other}."


def _peak_of_another_gpu(scenario: Scenario) -> Iterator[str]:
    """A new GPU that sets only its BF16 peak keeps the other peaks of its base."""
    system, key = scenario.system, PEAK_KEY_OF_PRECISION[scenario.training.precision]
    if key == "bf16_tflops" or not system.like:
        return
    base = profiles.profile("system", system.like, "cluster.system", {})
    if system.bf16_tflops != base["bf16_tflops"] and getattr(system, key) == base.get(key):
        in_proportion = base[key] * system.bf16_tflops / base["bf16_tflops"]
        yield (
            f"cluster.bf16_tflops is changed, but cluster.{key} is still {system.like}'s {base[key]:,g}. "
            f"In proportion it would be {in_proportion:,.0f}."
        )


def for_other_commands(scenario: Scenario) -> Iterator[str]:
    """The tables that one step does not read."""
    written = scenario.written
    for_plan = [f"[{name}]" for name in ("failures", "checkpoints", "rl") if written[name]]
    if "phase" in written:
        yield "This is the base scenario, without its phases. `planner plan` takes all; --set phase=NAME picks one."
    elif for_plan:
        yield f"{', '.join(for_plan)}: no effect on one step. `planner plan` reads them."
    elif written["inference"]:
        yield "[inference]: no effect on one step. `planner inference` reads it."
