"""A torchtitan run's settings from all its files, and from them the draft of its scenario."""

from pathlib import PurePosixPath

from planner.files.tree import Tree
from planner.spec.loading.profiles import load_model
from planner.studies.frameworks.torchtitan.finetuning import CPU_OFFLOAD, LORA_MODULES
from planner.studies.frameworks.torchtitan.flavors import known_flavors
from planner.studies.frameworks.torchtitan.script import DISPATCHERS, TORCH_DTYPES
from planner.studies.importing import launcher
from planner.studies.importing.draft import Draft
from planner.studies.importing.finetuning import note_partial_lora, state_lora, state_offload
from planner.studies.importing.log import Log
from planner.studies.importing.presets import state_model
from planner.studies.importing.torchtitan import layout
from planner.studies.importing.torchtitan.log import GPUS, PARAMETERS, SHAPE_PREFIX, SILENT_DEFAULTS
from planner.studies.importing.torchtitan.settings import Settings, from_words, renamed
from planner.studies.importing.unresolved import NAMELESS, names_in, option_for, readable
from planner.workload.totals import count_params

MAX_PARAMETER_ERROR = 0.01
_SHAPE = {"n_layers": "layers", "dim": "hidden", "vocab_size": "vocab", "num_experts": "experts", "top_k": "top_k"}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_QUANTISED_TABLES = ("float8.", "mx.", "quantize.")


def read_torchtitan(config: Tree | None, launch: launcher.Launch, log: Log, model: Tree | None, draft: Draft) -> str:
    """`config` has dotted keys. The command line wins over it, and the log over both."""
    echoed = [launcher.cut(line.split()) for line in log.echoed.splitlines() if "torchtitan" in line]
    words = launch.arguments + [word for line in echoed for word in line.arguments]
    asked = renamed(config or {}) | from_words(words)
    logged = (SILENT_DEFAULTS if log.is_complete else {}) | log.settings
    for name, value in logged.items():
        if asked.get(name, value) not in (value, -1) and value is not None and not names_in(asked[name]):
            draft.differences.append(f"{name} is {asked[name]} in the config, but {value} in the log")
    settings = Settings(logged | asked | {name: value for name, value in logged.items() if value is not None})
    settings.skip("module", "config")
    if not log.is_complete:
        draft.questions |= launch.questions
        draft.notes += launch.notes
    if config is None and not log.is_complete:
        named = readable(PurePosixPath(launch.titan_config or "").name)
        wanted = named if named.endswith(".toml") else "its TOML config"
        draft.questions[f"{wanted}, or its whole log"] = "the command line has only the changes to a config"

    draft.state("stack.name", "torchtitan")
    _read_model(settings, model, draft)
    layout.read_degrees(settings, draft)
    if settings.get(GPUS):
        draft.state("cluster.gpus", settings.get(GPUS))
    launcher.read_cluster(launch, draft)
    layout.read_shards(settings, draft)
    layout.read_batch(settings, draft)
    layout.read_pipeline(settings, draft)
    _read_precision(settings, draft)
    _read_recompute(settings, draft, has_config=config is not None)
    _read_optimizer(settings, draft)
    _read_finetuning(settings, draft)
    _read_kernels(settings, draft)
    if config is None and "optimizer.name" not in asked:
        draft.assumed["optimizer.name"] = "torchtitan's default, since the log does not name it"
    for name in (*settings.read, "further settings"):
        for variable in names_in(settings.values.get(name)):
            option = "the run's log" if variable == NAMELESS else option_for(variable)
            if not log.is_complete and name not in ("module", "config"):
                draft.questions[option] = f"for {name}"
    draft.unmodelled += settings.unread()
    if config is None:
        draft.notes.append("What the log does not print has torchtitan's default. Give its config too, if it has one.")
    return "torchtitan"


def _read_model(settings: Settings, config: Tree | None, draft: Draft) -> None:
    package, flavor = settings.get("model.name", "llama3"), settings.get("model.flavor", "debugmodel")
    presets = [name for name, known in known_flavors().items() if (known.package, known.name) == (package, flavor)]
    if "model" in draft.overrides:
        return
    if config:
        state_model(draft, config)
    elif presets:
        usual = load_model(presets[0])
        logged = {key: settings.get(SHAPE_PREFIX + name) for name, key in _SHAPE.items()}
        changes = {key: size for key, size in logged.items() if size not in (None, getattr(usual, key))}
        draft.state("model", {"base": presets[0]} | changes if changes else presets[0])
    else:
        draft.ask("model", f"the files do not give the shape of {package} {flavor}; or give its config.json")
        return
    if presets and not known_flavors()[presets[0]].config:  # the log's count has that encoder too
        draft.unmodelled.append(f"the vision encoder of {package}")
        return
    theirs, ours = settings.get(PARAMETERS), count_params(load_model(draft.keys["model"])).total
    if theirs and abs(ours / theirs - 1) > MAX_PARAMETER_ERROR:
        draft.ask("model", f"the log's model has {theirs:,} parameters, and the one that the files name has {ours:,}")


def _read_precision(settings: Settings, draft: Draft) -> None:
    """A table of FP8 settings does nothing unless a converter is named."""
    converters = settings.words("model.converters") + ["float8"] * settings.on("float8.enable_float8_linear")
    kinds = {"fp8" if "float8" in name else "mxfp8" if "mx" in name else name for name in converters}
    asked = min(kinds & {"fp8", "mxfp8"}, default="bf16")
    precision = settings.get("quantize.precision", asked)
    if asked not in ("bf16", precision):
        draft.differences.append(f"the precision is {asked} in the config, but {precision} in the log")
    draft.state("training.precision", precision)
    draft.unmodelled += [f"model.converters: {name}" for name in sorted(kinds - {"fp8", "mxfp8"})]
    gathers = [settings.on(f"{table}.enable_fsdp_float8_all_gather") for table in ("float8", "quantize.linear.float8")]
    if precision == "fp8" and any(gathers):
        draft.state("stack.gather_dtype", "fp8")
    has_experts = "model" in draft.keys and load_model(draft.keys["model"]).experts
    if converters and precision != "bf16" and has_experts and not any("grouped" in name for name in converters):
        draft.unmodelled.append("no converter for the experts' grouped GEMMs: they are costed as quantised too")
    settings.skip(*_QUANTISED_TABLES)
    draft.state("optimizer.master_dtype", settings.choice("training.dtype", _DTYPES, "float32"))
    draft.state("stack.grad_dtype", settings.choice("training.mixed_precision_reduce", _DTYPES, "float32"))
    if settings.choice("training.mixed_precision_param", _DTYPES, "bfloat16") == "fp32":
        draft.ask("training.precision", "training.mixed_precision_param is float32, which is not modelled")


def _read_recompute(settings: Settings, draft: Draft, has_config: bool) -> None:
    modes = {"none": "none", "full": "full", "selective": "per-op", "memory_budget": None}
    policy = settings.choice("activation_checkpoint.mode", modes, "selective")
    option = settings.get("activation_checkpoint.selective_ac_option", "2" if has_config else None)
    if policy is None:
        draft.ask("training.recompute", "the compiler chooses what a memory budget recomputes")
    elif policy != "per-op" or option == "op":
        draft.state("training.recompute", policy)
    elif not str(option).isdecimal() or not 0 < len(str(option).lstrip("0")) < 5:
        draft.assume("training.recompute", policy, "the files do not say whether it is by operator or by layer")
    elif "model" in draft.keys:  # every nth layer is recomputed whole
        layers = load_model(draft.keys["model"]).layers // draft.count("layout.pp")
        draft.state("training.recompute", "full")
        draft.state("training.recompute_layers", layers // int(option))


def _read_optimizer(settings: Settings, draft: Draft) -> None:
    name = settings.choice("optimizer.name", {"AdamW": "adamw", "Adam": "adamw", "Muon": "muon"}, "AdamW")
    draft.state("optimizer.name", name)
    has_bf16_states = settings.get("optimizer.implementation") == "fused_opt_states_bf16"
    draft.state("optimizer.state_dtype", "bf16" if has_bf16_states else draft.keys["optimizer.master_dtype"])
    if name == "muon":
        draft.state("optimizer.ns_steps", settings.whole("optimizer.ns_steps", 5))


def _read_finetuning(settings: Settings, draft: Draft) -> None:
    if settings.on("training.enable_cpu_offload"):
        state_offload(draft, dict.fromkeys(CPU_OFFLOAD, 1.0))
    rank, named = settings.whole("lora.rank", 0), settings.words("lora.target_modules")
    if not rank:
        return
    modules = named or [*LORA_MODULES["attention"], *LORA_MODULES["mlp"], "lm_head"]
    state_lora(draft, rank, modules, LORA_MODULES)
    note_partial_lora(draft, modules, [LORA_MODULES["mlp"]])
    if 0 < len(set(modules) & set(LORA_MODULES["attention"])) < 2 or ("wq" in modules and "wo" not in modules):
        draft.unmodelled.append("adapters on a part of attention: costed as if all its matrices had them")
    draft.state("training.frozen_dtype", draft.keys["optimizer.master_dtype"])


def _read_kernels(settings: Settings, draft: Draft) -> None:
    components = settings.words("compile.components", "model loss")
    is_enabled = settings.on("compile.enable")
    compiled = {part: settings.on(f"compile.{part}", is_enabled and part in components) for part in ("model", "loss")}
    draft.state("stack.compile", compiled["model"])
    draft.state("stack.loss", "chunked" if settings.on("loss.chunked") else "fused" if compiled["loss"] else "full")
    draft.state("stack.tp_overlap", settings.on("parallelism.enable_async_tensor_parallel"))
    dispatchers = {theirs: ours for ours, theirs in DISPATCHERS.items()}
    draft.state("stack.dispatcher", settings.choice("model.moe_comm_backend", dispatchers, "standard"))
    if not settings.on("training.disable_cuda_graphs", default=True):
        draft.state("stack.cuda_graphs", "full")
    if settings.on("debug.moe_force_load_balance"):
        draft.state("training.routing", "balanced")
    if mtp_layers := settings.whole("model.num_mtp_layers", 0):
        draft.state("training.mtp_layers", mtp_layers)

    backend, system = settings.get("model.attn_backend"), draft.system()
    if backend == "flex":
        draft.state("stack.attention", "flex")
    elif backend == "varlen":
        draft.state("stack.attention", "flash3" if system and "flash3" in system.curves.attention_kernels else "flash2")
    elif settings.get("model.name") in ("deepseek_v3", "gpt_oss", "qwen3_5"):
        draft.assume("stack.attention", "flex", "the flavor chooses, and this model's use FlexAttention")
    else:
        draft.assume("stack.attention", "flash2", "PyTorch chooses; newer ones take cudnn on Hopper and Blackwell")
