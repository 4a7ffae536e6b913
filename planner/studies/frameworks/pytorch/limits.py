"""What plain PyTorch cannot run."""

from planner.mesh.job import Job
from planner.studies.frameworks import unsupported as shared
from planner.studies.frameworks.unsupported import UnsupportedParts
from planner.workload.params import pads_expert_rows


def gaps(job: Job) -> UnsupportedParts:
    yield from shared.fully_shard_only(job)
    yield from shared.only(job, "stack.gather_dtype", "fully_shard has no FP8 gather", "bf16", "fp16", "fp32")
    if pads_expert_rows(job):
        yield shared.gap(job, "layout.expert_split", "FSDP2 cannot pad the experts' rows", "experts")
    yield from shared.torch_pipelining(job)
