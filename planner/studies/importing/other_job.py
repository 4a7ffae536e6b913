"""Whether the user's overrides make another job than the one that a log measured."""

from planner.files.errors import shown
from planner.mesh.job import Job
from planner.spec.model import Model
from planner.studies.frameworks.keys import value_of
from planner.studies.importing.draft import Draft
from planner.studies.importing.log import Log
from planner.studies.importing.torchtitan.log import PARAMETERS, SHAPE_PREFIX
from planner.workload.totals import count_params

# The starts of the keys that say what was run. The others describe the cluster, the data or the kernels, of which
# the user may know more than the files.
DEFINING_KEYS = (
    *(f"layout.{name}" for name in ("tp", "pp", "vpp", "cp", "ep", "etp", "sharding", "schedule")),
    *(f"training.{name}" for name in ("seq_len", "global_batch", "micro_batch", "precision", "recompute")),
    *(f"training.{name}" for name in ("mtp_layers", "lora_", "frozen_dtype", "offload", "indexer_loss")),
    "optimizer.",
)
# A preset may rightly differ from Megatron's flags in what they cannot say, but not in these.
_SIZES = ("layers", "hidden", "heads", "key_heads", "experts", "top_k", "expert_ffn")
_LOGGED_SIZES = {"layers": ("num-layers", f"{SHAPE_PREFIX}n_layers"), "hidden": ("hidden-size", f"{SHAPE_PREFIX}dim")}
MAX_SIZE_ERROR = 0.02  # of the count of parameters, since a vocabulary may be padded


def other_job(draft: Draft, log: Log, stated_model: Model | None, job: Job) -> str:
    """What the run had that the job has not, in words, if anything. An answer to a question contradicts nothing."""
    for key, stated in draft.keys.items():
        is_defining = key == "cluster.gpus" or key.startswith(DEFINING_KEYS)
        is_overridden = key in draft.overrides and key not in draft.assumed
        if is_defining and is_overridden and _unordered(value_of(job, key)) != _unordered(stated):
            return f"{key} = {shown(stated)}"
    for key in ("training.lora_rank", "training.offload"):  # a whole start-up would have shown these
        if log.is_complete and key not in draft.keys and value_of(job, key):
            return f"no {key}"
    chip = job.scenario.system.like.partition("-")[0]
    if log.gpu and chip and str(draft.keys.get("cluster.system", chip)).partition("-")[0] != chip:
        return f"{log.gpu} GPUs"
    if any(key.partition(".")[0] == "model" for key in draft.overrides):
        return _other_model(log, stated_model, job.scenario.model)
    return ""


def _unordered(value: object) -> object:
    return set(value) if isinstance(value, list | tuple) else value


def _other_model(log: Log, stated: Model | None, model: Model) -> str:
    sizes = {name: getattr(stated, name) for name in _SIZES if stated}
    for name, spellings in _LOGGED_SIZES.items():
        if logged := log.settings.get(spellings[0]) or log.settings.get(spellings[1]):
            sizes[name] = logged
    for name, size in sizes.items():
        if size != getattr(model, name):
            return f"model.{name} = {shown(size)}"
    parameters = log.settings.get(PARAMETERS) or (count_params(stated).total if stated else 0)
    if parameters and abs(count_params(model).total / parameters - 1) > MAX_SIZE_ERROR:
        return f"{parameters:,} parameters"
    return ""
