"""What plain PyTorch 2.13 cannot express. torchtitan is built on it, and shares its limits on FSDP2 and pipelines."""

from typing import NamedTuple

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.spec.scenario import Scenario
from planner.spec.stack import Stack
from planner.studies.frameworks.framework import Framework
from planner.studies.frameworks.mesh_limits import require_no_schedule
from planner.studies.frameworks.unsupported import Unsupported, UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import PLAIN_1F1B, without_offload
from planner.workload.overlap import pairs_microbatches
from planner.workload.params import pads_expert_rows


class TorchScheduleNames(NamedTuple):
    """A schedule's names in torch.distributed.pipelining, by the number of chunks that a stage has."""

    one_chunk: str
    several_chunks: str


# By `layout.schedule`. A schedule that is not here is reported as unsupported.
TORCH_SCHEDULES = {
    "1f1b": TorchScheduleNames("1F1B", "Interleaved1F1B"),
    "interleaved": TorchScheduleNames("1F1B", "Interleaved1F1B"),
    "gpipe": TorchScheduleNames("GPipe", "LoopedBFS"),
    # With one chunk a stage, PyTorch's interleaved zero bubble is ZB-H1.
    "zero-bubble": TorchScheduleNames("InterleavedZeroBubble", "InterleavedZeroBubble"),
    "dualpipe-v": TorchScheduleNames("DualPipeV", "DualPipeV"),
}
MORE_MICROBATCHES: Tree = {"training.micro_batch": 1, "layout.microbatches_per_flush": "auto"}


def torch_schedule(job: Job) -> str:
    """The name of the job's schedule in torch.distributed.pipelining. Raises a `KeyError` if PyTorch lacks it."""
    names = TORCH_SCHEDULES[job.schedule.name]
    if job.schedule.vpp > 1:
        return names.several_chunks
    return names.one_chunk


def layout_limits(job: Job) -> UnsupportedParts:
    yield from fsdp_limits(job)
    if pads_expert_rows(job):
        yield unsupported(job, "layout.expert_split", "FSDP2 cannot pad the experts' rows", "experts")
    yield from pipeline_limits(job)
    if job.schedule.name == "dualpipe-v" and pairs_microbatches(job.scenario):
        # Overlap needs a callback for OVERLAP_F_B that knows the model, which the export cannot write.
        reason = "DualPipeV runs the two passes of a pair one after the other, unless you register a callback"
        yield unsupported(job, "stack.ep_overlap", reason, False, {"layout.schedule": "interleaved"})


def setting_limits(scenario: Scenario) -> UnsupportedParts:
    yield from require(scenario, "stack.dp_overlap", True, reason="fully_shard always prefetches")
    yield from require(scenario, "stack.gather_dtype", "bf16", "fp16", "fp32", reason="fully_shard has no FP8 gather")
    reason = "PyTorch's optimizers do not scale FP16 weights, whose updates would underflow"
    yield from require(scenario, "optimizer.master_dtype", "fp32", "bf16", reason=reason)
    training = scenario.training
    if training.lora_rank:
        yield from require(scenario, "training.frozen_dtype", "bf16", "fp32", reason="fully_shard has no FP8 weights")
    if "weights" in training.offload:
        reason = "CPUOffloadPolicy moves all the weights, with their gradients and their optimizer"
        if "optimizer" not in training.offload:
            ways = [["optimizer", *training.offload]] if scenario.optimizer.name == "adamw" else []
            yield unsupported(scenario, "training.offload", reason, *ways, without_offload(scenario, "weights"))
        yield from require(scenario, "training.offload_fraction", 1.0, reason=reason)


def fsdp_limits(job: Job) -> UnsupportedParts:
    """Every weight goes under `fully_shard`. One rank wide it stands in for DDP, but stores and casts as FSDP does."""
    if job.scenario.layout.sharding != "fsdp":
        fsdp: Tree = {"layout.sharding": "fsdp", "optimizer.distribution": "auto"}
        staying_gathered = fsdp | {"layout.reshard_after_forward": False}
        resharding = fsdp | {"layout.reshard_after_forward": True}
        reason = "it keeps all weights under fully_shard"
        yield unsupported(job, "layout.sharding", reason, staying_gathered, resharding)


def pipeline_limits(job: Job) -> UnsupportedParts:
    """The first rule of torch.distributed.pipelining that the job's schedule breaks, if any.

    DualPipeV also needs 2·pp microbatches a flush, which every legal job has.
    """
    schedule = job.schedule
    if schedule.pp == 1:
        yield from require_no_schedule(job)
        return
    if schedule.name not in TORCH_SCHEDULES:
        yield _missing_schedule(job)
        return

    name = torch_schedule(job)
    microbatches = job.flush
    rounds = max(1, microbatches // schedule.pp)
    if name == "1F1B" and microbatches < schedule.pp:
        reason = f"1F1B needs {schedule.pp} microbatches, not {microbatches}"
        yield unsupported(job, "layout.schedule", reason, "gpipe", MORE_MICROBATCHES)
    elif name.startswith("Interleaved") and microbatches % rounds:
        reason = f"{name} cannot cut {microbatches} microbatches into {rounds} equal rounds"
        yield unsupported(job, "layout.schedule", reason, PLAIN_1F1B, MORE_MICROBATCHES)
    elif schedule.splits_backward and job.scenario.stack.compile:
        reason = "a compiled block's backward pass cannot be split in two"
        same_chunks = "interleaved" if schedule.vpp > 1 else "1f1b"
        yield unsupported(job, "layout.schedule", reason, same_chunks, {"stack.compile": False})


def _missing_schedule(job: Job) -> Unsupported:
    if job.schedule.name == "dualpipe":
        in_a_v = {"layout.schedule": "dualpipe-v", "layout.stage_layers": "auto"}
        reason = 'PyTorch has only DualPipeV, which is "dualpipe-v" here'
        return unsupported(job, "layout.schedule", reason, "1f1b", "zero-bubble", in_a_v)
    return unsupported(job, "layout.schedule", "torch.distributed.pipelining does not have it", PLAIN_1F1B)


def _is_fsdp2_stack(stack: Stack) -> bool:
    """Plain PyTorch has no profile of its own. Any stack that is built on FSDP2 stands for it."""
    return stack.like != "megatron"


FRAMEWORK = Framework(layout_limits, setting_limits, is_described_by=_is_fsdp2_stack, stack_name="custom")
