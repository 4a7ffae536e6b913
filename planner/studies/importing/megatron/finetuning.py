"""The offload that Megatron's flags give, and ms-swift's LoRA."""

import re

from planner.files.errors import refuse
from planner.spec.loading.profiles import load_model
from planner.studies.importing.draft import Draft
from planner.studies.importing.finetuning import note_partial_lora, state_lora
from planner.studies.importing.megatron.flags import Flags, as_written

_ATTENTION = ("linear_qkv", "linear_proj")
_MLA = ("linear_q_proj", "linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj")
_MLP = ("linear_fc1", "linear_fc2")
_MODULES = {"attention": (*_ATTENTION, *_MLA, "in_proj", "out_proj"), "mlp": _MLP, "experts": _MLP}


def offloaded_shares(flags: Flags, draft: Draft) -> dict[str, float]:
    """By the words of `training.offload`."""
    shares = {}
    if flags.on("optimizer-cpu-offload"):
        share = flags.get("optimizer-offload-fraction", 1.0)
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
            raise refuse("--optimizer-offload-fraction", share, "must be a number from 0 to 1")
        shares["optimizer"] = float(share)
    if flags.whole("cpu-offloading-num-layers") and "model" in draft.keys:
        layers = load_model(draft.keys["model"]).layers
        shares["activations"] = min(1.0, flags.whole("cpu-offloading-num-layers") / layers)
    elif flags.on("checkpoint-in-cpu") and flags.on("checkpoint-activations"):
        shares["activations"] = 1.0
    return shares


def read_lora(flags: Flags, draft: Draft) -> None:
    tuner = flags.get("tuner-type", "full")
    if tuner == "full":
        return
    if tuner not in ("lora", "lora_llm"):
        draft.unmodelled.append(f"{as_written('tuner-type', tuner)}: costed as training every weight")
        return
    modules = re.findall(r"[\w.-]+", str(flags.get("target-modules", "all-linear")))
    if "all-linear" in modules:
        modules = [*(name for name in modules if name != "all-linear"), *_MODULES["attention"], *_MLP]
    state_lora(draft, flags.whole("lora-rank", 8), modules, _MODULES)
    is_mla = "model" in draft.keys and load_model(draft.keys["model"]).is_mla
    note_partial_lora(draft, modules, [_MLP] if is_mla else [_ATTENTION, _MLP])
    if dropout := flags.get("lora-dropout", 0.05):
        draft.unmodelled.append(f"{as_written('lora-dropout', dropout)}: dropout is not costed")
