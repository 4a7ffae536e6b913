"""A plan as a bash script that starts Megatron-LM's `pretrain_gpt.py` or `pretrain_hybrid.py`."""

import shlex
from collections.abc import Iterator

from planner.mesh.job import Job
from planner.studies.frameworks.keys import with_values
from planner.studies.frameworks.megatron.arguments import argument_groups
from planner.studies.frameworks.megatron.flags import Flags
from planner.studies.frameworks.megatron.layers import is_hybrid
from planner.studies.frameworks.megatron.limits import overlaps_ep
from planner.studies.frameworks.script import ExportTarget, common_notes, torchrun_lines
from planner.workload.dispatch_buffers import uses_deepep_v2
from planner.workload.graph_capacity import graphs_experts, rank_capacity

SCRIPT = """\
#!/usr/bin/env bash
{comments}#
# Run this with bash on every node, in a checkout of Megatron-LM.

{variables}

{arrays}

{command}
"""
ARRAYS_PER_LINE = 4


def _text(job: Job, comments: str) -> str:
    groups = argument_groups(job)
    return SCRIPT.format(
        comments=comments,
        variables="\n".join(f"export {name}={value}" for name, value in _variables(job).items()),
        arrays="\n".join(_bash_array(name, flags) for name, flags in groups.items()),
        command=_command(job, list(groups)),
    )


def _variables(job: Job) -> dict[str, int]:
    scenario = job.scenario
    variables = {"CUDA_DEVICE_MAX_CONNECTIONS": 32 if _needs_several_queues(job) else 1}
    if scenario.stack.fused_moe and scenario.model.experts and scenario.system.vendor == "nvidia":
        variables["NVTE_CUTEDSL_FUSED_GROUPED_MLP"] = 1
    return variables


def _needs_several_queues(job: Job) -> bool:
    return job.scenario.layout.sharding == "fsdp" or overlaps_ep(job)


def _bash_array(name: str, flags: Flags) -> str:
    lines = [f"{name}=("]
    for flag, value in flags.items():
        if value is None or value is False:
            continue
        words = [f"--{flag}"]
        if isinstance(value, list):
            words += value
        elif value is not True:
            words.append(str(value))
        lines.append(f"  {shlex.join(words)}")
    lines.append(")")
    return "\n".join(lines)


def _command(job: Job, array_names: list[str]) -> str:
    """The script's own arguments come last, so that they override the arrays."""
    words = [f'"${{{name}[@]}}"' for name in array_names]
    words.append('"$@"')
    lines = [*torchrun_lines(job), "pretrain_hybrid.py" if is_hybrid(job.scenario.model) else "pretrain_gpt.py"]
    for first in range(0, len(words), ARRAYS_PER_LINE):
        lines.append(" ".join(words[first : first + ARRAYS_PER_LINE]))
    return " \\\n  ".join(lines)


def _notes(job: Job) -> Iterator[str]:
    scenario = job.scenario
    has_experts = scenario.model.experts > 0
    yield "Data, tokenizer, learning rate and checkpoints: replace the placeholders in YOURS."
    yield "Constants that no plan holds: RoPE base and scaling, norm epsilon, activation, router scoring and balancing."
    yield from common_notes(job, "add --moe-router-force-load-balancing")
    if scenario.model.index_heads and scenario.training.indexer_loss != "none":
        yield "The weight of the indexer's loss is a placeholder."
    if scenario.model.compress_pattern:
        yield "The rotary part of a head is DeepSeek V4's. Add --moe-num-hash-layers if your model routes by hash."
    if "mamba2" in scenario.model.layer_kinds:
        yield "As in Nemotron, attention has no position embedding. For its activation too, add --squared-relu."
    if "deltanet" in scenario.model.layer_kinds and scenario.layout.cp > 1 and scenario.training.document_len:
        yield f"Gated DeltaNet stops on a packed document whose length {scenario.layout.cp} does not divide: pad them."
    if scenario.layout.sharding == "fsdp" and has_experts:
        yield f"{with_values(job, 'layout.expert_split')}: Megatron-FSDP cuts its own flat buffers."
    if _needs_several_queues(job) and job.wants_one_cuda_queue:
        yield "CUDA_DEVICE_MAX_CONNECTIONS suits the overlap of FSDP or EP. On this GPU, that of TP and CP wants 1."
    if scenario.optimizer.name == "muon":
        yield f"{with_values(job, 'optimizer.in_flight', 'optimizer.layers_per_task')}: its Muon schedules itself."
    if graphs_experts(scenario) and not scenario.training.capacity_factor:
        capacity = rank_capacity(scenario)
        yield f"The rank capacity factor of {capacity:.3g} is assumed. A step that overflows it runs twice."
    if scenario.layout.ep > 1 and uses_deepep_v2(scenario):
        yield "Install DeepEP v2. The estimate counts its buffers, and takes it to be as fast as v1."
    if scenario.stack.fused_moe and has_experts and scenario.system.vendor == "amd":
        yield "stack.fused_moe: Transformer Engine's fused experts are NVIDIA's. On AMD, turn on Primus-Turbo's."
    elif scenario.stack.fused_moe and has_experts and scenario.training.precision not in ("mxfp8", "nvfp4"):
        yield "stack.fused_moe: Transformer Engine fuses experts fully only in MXFP8 and NVFP4, so expect less gain."


TARGET = ExportTarget(name="Megatron-Core", version="0.21.0", filename="launch_megatron.sh", text=_text, notes=_notes)
