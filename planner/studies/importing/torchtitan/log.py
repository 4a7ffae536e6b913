"""A log of torchtitan. What it says of the job is kept under the names that a TOML config has."""

import re
from collections.abc import Iterable

from planner.files.tree import Tree
from planner.studies.importing.log import NUMBER, Log, Peak, Report

GPUS, PARAMETERS, MICROBATCHES, STAGES = "log.gpus", "log.parameters", "log.microbatches", "log.stages"
SHAPE_PREFIX = "log.shape."

_STEP = re.compile(rf"step: +(\d{{1,12}}) .{{0,120}}?memory: +{NUMBER}GiB.{{0,40}}?[tw]ps: +(\d[\d,]{{0,15}})")
_RANK = re.compile(r"\[rank(\d{1,9})\]")
_DEGREES = {
    "pp": "pipeline_parallel_degree",
    "dp_replicate": "data_parallel_replicate_degree",
    "dp_shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "ep": "expert_parallel_degree",
    "etp": "expert_tensor_parallel_degree",
}
# The settings that each line's groups give.
_STATEMENTS = {
    r"Building (?:\w+/)?(\w+) (\S+) with \w+(?:Args|Config)\(": ("model.name", "model.flavor"),
    r"Model (?:\w+/)?(\w+) (\S+) size: ([\d,]+) total": ("model.name", "model.flavor", PARAMETERS),
    r"Applied (full|selective) activation checkpointing": ("activation_checkpoint.mode",),
    r"LoRA training active with rank=(\d+)": ("lora.rank",),
    r"LoRA training active .{0,80}target_modules=\[(.{0,500}?)\]": ("lora.target_modules",),
    r"local batch size (\d+)": ("training.local_batch_size",),
    r"global batch size (\d+)": ("training.global_batch_size",),
    r"sequence length (\d+)": ("training.seq_len",),
    r"Using pipeline schedule (\w+) with (\d+) microbatches and (\d+) stages": (
        "parallelism.pipeline_parallel_schedule",
        MICROBATCHES,
        STAGES,
    ),
}
_SIGNS: dict[str, Tree] = {
    "Compiling each TransformerBlock": {"compile.model": True},
    "Compiling the loss function": {"compile.loss": True},
    "Swapped to Float8Linear": {"quantize.precision": "fp8"},
    "to use dynamic float8": {"quantize.precision": "fp8"},
    "Swapped to MXLinear": {"quantize.precision": "mxfp8"},
    "layers to MXFP8Linear": {"quantize.precision": "mxfp8"},
    "to use dynamic mxfp8": {"quantize.precision": "mxfp8"},
    "layers to NVFP4Linear": {"quantize.precision": "nvfp4"},
    "Async Tensor Parallelism": {"parallelism.enable_async_tensor_parallel": True},
    "Applied CPU Offloading": {"training.enable_cpu_offload": True},
    "Applied DDP": {"parallelism.ddp": True},
    "HybridEP buffer": {"model.moe_comm_backend": "hybridep"},
    "Applied cudagraph pass": {"training.disable_cuda_graphs": False},
    "use_flex_attn=True": {"model.attn_backend": "flex"},
    "attn_type='flex'": {"model.attn_backend": "flex"},
}
# A whole start-up would have said so, if these had other values.
SILENT_DEFAULTS: Tree = {
    "activation_checkpoint.mode": "none",
    "compile.model": False,
    "quantize.precision": "bf16",
    "training.enable_cpu_offload": False,
}


def read_log(lines: Iterable[str]) -> Log:
    """A report's `seconds` are those of one token on one GPU, until the scenario says how many a step has."""
    log = Log()
    for line in lines:
        if "step: " in line and (step := _STEP.search(line)):
            rank = _RANK.search(line)
            _add_step(log, int(rank[1]) if rank else 0, int(step[1]), float(step[2]), int(step[3].replace(",", "")))
            continue
        if "device mesh with" in line:
            if log.reports:
                log = Log(earlier_runs=log.earlier_runs + 1)
            log.settings |= _mesh(line)
        elif not log.reports:
            _read_start(line, log)
        log.read_other(line)
    log.is_complete = GPUS in log.settings and "training.seq_len" in log.settings
    return log


def _add_step(log: Log, rank: int, step: int, reserved_gib: float, tokens_per_s: int) -> None:
    """Its memory is the peak since the last line."""
    log.add_report(step, Report(1 / tokens_per_s if tokens_per_s else 0))
    log.add_peak(rank, Peak(step, max(reserved_gib, log.peaks.get(rank, Peak(0, 0)).reserved_gib)))


def _read_start(line: str, log: Log) -> None:
    for pattern, keys in _STATEMENTS.items():
        if match := re.search(pattern, line[:2000]):
            for key, text in zip(keys, match.groups(), strict=True):
                is_number = re.fullmatch(r"[0-9][0-9,]{0,20}", text)
                log.add_setting(key, int(text.replace(",", "")) if is_number else text)
    for sign, settings in _SIGNS.items():
        if sign in line:
            log.settings |= settings
    if gpu := re.search(rf"CUDA capacity: (?:NVIDIA )?(.{{1,60}}) with {NUMBER}GiB", line):
        log.gpu, log.gpu_gib = gpu[1], float(gpu[2])
    if "Building " in line and "Args(" in line:
        for name, size in re.findall(r"\b(\w{1,40})=(\d{1,9})[,)]", line):
            log.add_setting(SHAPE_PREFIX + name, int(size))


def _mesh(line: str) -> Tree:
    """Either "['pp', 'dp_shard'], [4, 2]", which leaves out degrees of 1, or "pp=4, dp_replicate=1, ..."."""
    sizes = {name: int(size) for name, size in re.findall(r"\b(\w{1,20})=(\d{1,8})\b", line)}
    if listed := re.search(r"with \[(.{0,200}?)\], \[(.{0,100}?)\]", line):
        names, numbers = re.findall(r"\w+", listed[1]), re.findall(r"\d{1,8}", listed[2])
        sizes = dict(zip(names, map(int, numbers), strict=False))
        if "dp_shard_mod_ep" in sizes or "dp_shard_in_ep" in sizes:  # EP borrows from these, and from TP or not
            borrowed = sizes.get("dp_shard_in_ep", 1)
            sizes["dp_shard"] = sizes.get("dp_shard_mod_ep", 1) * borrowed
            sizes["ep"] = borrowed * sizes.get("cp", 1) if "tp" not in sizes else 0
        sizes.setdefault("dp_shard", sizes.get("dp", 1))
    elif not sizes:
        return {}
    settings: Tree = {}
    gpus = 1
    for name, key in _DEGREES.items():
        size = sizes.get(name, 1)
        gpus *= 1 if name in ("ep", "etp") else size
        if name in sizes or name != "etp":
            settings[f"parallelism.{key}"] = size or None
    return settings | {GPUS: gpus}
