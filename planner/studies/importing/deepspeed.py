"""DeepSpeed's JSON config, alone or beside Megatron-DeepSpeed's flags."""

from planner.files.errors import refuse, shown
from planner.files.tree import Tree, flattened
from planner.studies.importing.draft import Draft
from planner.studies.importing.finetuning import state_offload
from planner.studies.importing.log import Log
from planner.studies.importing.megatron.log import DEEPSPEED_PREFIX
from planner.studies.importing.unresolved import names_in

ZERO = "zero_optimization."
SHARDINGS = {0: "ddp", 1: "zero1", 2: "zero2", 3: "fsdp"}
_BATCH_KEYS = {"train_micro_batch_size_per_gpu": "training.micro_batch", "train_batch_size": "training.global_batch"}
_MAPPED = (*_BATCH_KEYS, "gradient_accumulation_steps", "optimizer.type", f"{ZERO}stage", f"{ZERO}overlap_comm")
# The starts of the keys that change neither the step nor its memory by much, or that are read above.
_HARMLESS_ANYWHERE = """
fp16. bf16. bfloat16. optimizer.params scheduler. gradient_clipping prescale_gradients gradient_predivide_factor
steps_per_print wall_clock_breakdown dump_state memory_breakdown tensorboard. wandb. csv_monitor. comms_logger.
flops_profiler. checkpoint. zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
"""
_HARMLESS_IN_ZERO = """
offload_optimizer offload_param cpu_offload allgather_ reduce_scatter reduce_bucket_size sub_group_size
contiguous_gradients round_robin_gradients stage3_prefetch stage3_param_persistence stage3_max_ stage3_gather_
"""
_HARMLESS = (*_HARMLESS_ANYWHERE.split(), *(ZERO + name for name in _HARMLESS_IN_ZERO.split()))


def read_alone(config: Tree, draft: Draft) -> None:
    """The trainer around DeepSpeed is not known, so it is taken for plain PyTorch."""
    settings = _read_config(config, draft)
    state_offload(draft, _offloaded_shares(settings, draft))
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


def read_beside_megatron(config: Tree | None, log: Log, flagged_stage: object, draft: Draft) -> dict[str, float]:
    """What DeepSpeed printed wins over its config. `--zero-stage` is the last resort: the config decides.

    Returns the share that it offloads of each part of the state.
    """
    printed = {
        name.removeprefix(DEEPSPEED_PREFIX): value
        for name, value in log.settings.items()
        if name.startswith(DEEPSPEED_PREFIX)
    }
    settings = _read_config(config, draft) if config is not None else {}
    if "stage" in printed:
        settings |= {ZERO + name: value for name, value in printed.items()}
        _read_zero(settings, draft)
    elif config is None and flagged_stage is not None:
        _read_zero({f"{ZERO}stage": flagged_stage}, draft)
        draft.assumed["layout.sharding"] = "from --zero-stage; give DeepSpeed's config to be sure"
    elif config is None:
        draft.ask("layout.sharding", "it is in DeepSpeed's config, which you may give instead")
    draft.assumed["stack.name"] = "no profile is fitted to Megatron-DeepSpeed"
    shares = _offloaded_shares(settings, draft)
    if shares:
        draft.state("stack.habits.offload_keeps_master", False)
    return shares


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


def _offloaded_shares(settings: Tree, draft: Draft) -> dict[str, float]:
    """By the words of `training.offload`. The optimizer needs some stage of ZeRO, and the weights the third."""
    stage, shares = settings.get(f"{ZERO}stage", 0), {}
    for part, name, old_name, least_stage in (
        ("optimizer", "offload_optimizer", "cpu_offload", 1),
        ("weights", "offload_param", "cpu_offload_params", 3),
    ):
        device = settings.get(f"{ZERO}{name}.device") or ("cpu" if settings.get(ZERO + old_name) is True else "none")
        if device == "none" or stage < least_stage:
            continue
        if device != "cpu":
            draft.unmodelled.append(f"{ZERO}{name}.device = {shown(device)}: costed as the host's memory")
        share = settings.get(f"{ZERO}{name}.ratio", 1.0)
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
            raise refuse(f"{ZERO}{name}.ratio", share, "must be a number from 0 to 1")
        shares[part] = float(share)
    if shares.get("weights") and not shares.get("optimizer") and not draft.value("training.lora_rank"):
        draft.unmodelled.append(f"{ZERO}offload_param without offload_optimizer: the weights are counted on the GPU")
        return {}
    return shares
