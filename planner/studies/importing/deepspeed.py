"""DeepSpeed's JSON config, alone or beside Megatron-DeepSpeed's flags."""

from planner.files.errors import refuse, shown
from planner.files.tree import Tree, flattened
from planner.studies.importing.draft import Draft
from planner.studies.importing.log import Log
from planner.studies.importing.megatron.log import DEEPSPEED_PREFIX
from planner.studies.importing.unresolved import names_in

ZERO = "zero_optimization."
SHARDINGS = {0: "ddp", 1: "zero1", 2: "zero1", 3: "fsdp"}
_BATCH_KEYS = {"train_micro_batch_size_per_gpu": "training.micro_batch", "train_batch_size": "training.global_batch"}
_MAPPED = (*_BATCH_KEYS, "gradient_accumulation_steps", "optimizer.type", f"{ZERO}stage", f"{ZERO}overlap_comm")
# The starts of the keys that change neither the step nor its memory by much, or that are read above.
_HARMLESS_ANYWHERE = """
fp16. bf16. bfloat16. optimizer.params scheduler. gradient_clipping prescale_gradients gradient_predivide_factor
steps_per_print wall_clock_breakdown dump_state memory_breakdown tensorboard. wandb. csv_monitor. comms_logger.
flops_profiler. checkpoint. zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
"""
_HARMLESS_IN_ZERO = """
offload_optimizer offload_param allgather_ reduce_scatter reduce_bucket_size sub_group_size contiguous_gradients
round_robin_gradients stage3_prefetch stage3_param_persistence stage3_max_ stage3_gather_
"""
_HARMLESS = (*_HARMLESS_ANYWHERE.split(), *(ZERO + name for name in _HARMLESS_IN_ZERO.split()))


def read_alone(config: Tree, draft: Draft) -> None:
    """The trainer around DeepSpeed is not known, so it is taken for plain PyTorch."""
    settings = _read_config(config, draft)
    draft.assume("stack.name", "custom", "no profile is fitted to DeepSpeed")
    usual = {"compile": False, "attention": "flash2", "loss": "full", "dispatcher": "all-to-all", "fused_moe": False}
    for name, value in (usual | {"ep_overlap": False, "cuda_graphs": "none"}).items():
        draft.assume(f"stack.{name}", value, "as in a plain PyTorch model")
    draft.assume("training.recompute", "none", "the trainer sets it, and not DeepSpeed's config")
    draft.require("training.precision", "DeepSpeed's config leaves it to the trainer")
    draft.assume("stack.grad_dtype", "bf16", "DeepSpeed reduces gradients in the weights' dtype")
    draft.require("training.micro_batch", "DeepSpeed's config leaves it to the trainer")
    steps = settings.get("gradient_accumulation_steps", 1)
    if "training.global_batch" not in draft.keys and isinstance(steps, int):
        draft.state("training.global_batch", steps * draft.count("training.micro_batch") * draft.data_parallel())
    draft.require("training.global_batch", "DeepSpeed's config leaves it to the trainer")
    draft.require("training.seq_len", "DeepSpeed's config does not have it")
    draft.require("cluster.gpus", "DeepSpeed's config does not have it")
    draft.require("model", "name a preset, or give the model's config.json too")


def read_beside_megatron(config: Tree | None, log: Log, flagged_stage: object, draft: Draft) -> None:
    """What DeepSpeed printed wins over its config. `--zero-stage` is the last resort: the config decides."""
    printed = {
        name.removeprefix(DEEPSPEED_PREFIX): value
        for name, value in log.settings.items()
        if name.startswith(DEEPSPEED_PREFIX)
    }
    if config is not None:
        _read_config(config, draft)
    if "stage" in printed:
        _read_zero({ZERO + name: value for name, value in printed.items()}, draft)
    elif config is None and flagged_stage is not None:
        _read_zero({f"{ZERO}stage": flagged_stage}, draft)
        draft.assumed["layout.sharding"] = "from --zero-stage; give DeepSpeed's config to be sure"
    elif config is None:
        draft.ask("layout.sharding", "it is in DeepSpeed's config, which you may give instead")
    draft.assumed["stack.name"] = "no profile is fitted to Megatron-DeepSpeed"


def _read_config(config: Tree, draft: Draft) -> Tree:
    settings = {key: value for key, value in flattened(config).items() if not names_in(value)}
    _read_zero(settings, draft)
    for theirs, ours in _BATCH_KEYS.items():
        if settings.get(theirs, "auto") != "auto":
            draft.state(ours, settings[theirs])
    for precision, table in (("fp16", "fp16"), ("bf16", "bf16"), ("bf16", "bfloat16")):
        if settings.get(f"{table}.enabled") is True:
            draft.state("training.precision", precision)
    if "adam" not in str(settings.get("optimizer.type", "adam")).lower():
        draft.unmodelled.append(f"optimizer.type = {shown(settings['optimizer.type'])}: costed as AdamW")
    for key, value in settings.items():
        is_in_use = value and settings.get(f"{key.partition('.')[0]}.enabled", True)
        if is_in_use and key not in _MAPPED and not key.startswith(_HARMLESS):
            draft.unmodelled.append(f"{key} = {shown(value)}")
    return settings


def _read_zero(settings: Tree, draft: Draft) -> None:
    stage = settings.get(f"{ZERO}stage", 0)
    if not isinstance(stage, int | float) or stage not in SHARDINGS:
        raise refuse(f"{ZERO}stage", stage, "must be 0, 1, 2 or 3")
    draft.state("layout.sharding", SHARDINGS[int(stage)])
    overlaps = settings.get(f"{ZERO}overlap_comm")
    draft.state("stack.dp_overlap", overlaps if isinstance(overlaps, bool) else stage == 3)
    if stage == 2:
        draft.unmodelled.append(f"{ZERO}stage = 2: costed as ZeRO-1, which keeps whole gradients")
    for name in ("offload_optimizer", "offload_param"):
        device = settings.get(f"{ZERO}{name}.device", settings.get(ZERO + name))
        if device not in (None, "none"):
            draft.unmodelled.append(f"{ZERO}{name}: offload is not modelled, so that state is counted on the GPU")
