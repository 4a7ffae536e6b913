"""A Megatron run's flags from all its files, and from them the draft of its scenario."""

from planner.files.tree import Tree
from planner.studies.frameworks.megatron.flags import DIRECT_FLAGS
from planner.studies.importing import deepspeed, launcher
from planner.studies.importing.draft import Draft
from planner.studies.importing.finetuning import state_offload
from planner.studies.importing.log import Log
from planner.studies.importing.megatron import finetuning, kernels, layers, layout
from planner.studies.importing.megatron.flags import (
    STRAY,
    Flags,
    as_written,
    from_words,
    is_known,
    names_of,
    parsed,
    unmodelled_defaults,
)
from planner.studies.importing.megatron.log import DEEPSPEED_PREFIX
from planner.studies.importing.megatron.model import read_model
from planner.studies.importing.unresolved import NAMELESS, names_in, option_for

SWIFT_DEFAULTS: Tree = {
    "micro-batch-size": 1,
    "global-batch-size": 16,
    "use-distributed-optimizer": True,
    "recompute-granularity": "selective",
    "attention-backend": "flash",
    "cross-entropy-loss-fusion": True,
    "expert-tensor-parallel-size": 1,
    "hidden-dropout": 0,
    "attention-dropout": 0,
}
# Megatron works these out for itself, so a dump's value says nothing of the user's wish.
_DERIVED = (
    *("overlap-p2p-comm", "bias-gelu-fusion", "bias-swiglu-fusion", "apply-rope-fusion"),
    *("tensor-parallel-num-weight-shards", "tensor-parallel-num-sequence-shards"),
    "expert-tensor-parallel-num-weight-shards",
)
# A dump has these worked out, or under another path.
_EXPRESSIONS = ("moe-layer-freq", "window-attn-skip-freq", "linear-attention-freq", "load", "tokenizer-model")
_OFF = (None, False, "", "[]", "none", "{}")


def read_megatron(
    asked: Tree, launch: launcher.Launch, log: Log, config: Tree | None, zero: Tree | None, draft: Draft, hint: str
) -> str:
    """`asked` holds the flags of YAML files, and `zero` a DeepSpeed config. Returns the framework's name."""
    asked = asked | from_words(launch.arguments)
    dumped = {name: value for name, value in log.settings.items() if not name.startswith(DEEPSPEED_PREFIX)}
    if log.is_complete:
        values = dumped
    else:
        echoed = [launcher.cut(line.split()) for line in log.echoed.splitlines()]
        values = asked | from_words([word for line in echoed for word in line.arguments]) | dumped
        draft.questions |= launch.questions
        draft.notes += launch.notes
        if log.reports and not asked:
            draft.notes.append("The log has no whole argument dump. Any flag that it lacks has Megatron's default.")
    _note_differences(asked, dumped, draft)
    is_swift = not log.is_complete and (launch.is_swift or ("model" in values and "dataset" in values))
    if is_swift:
        values = _with_swift_defaults(values, draft)
    if zero is not None and not values.setdefault("deepspeed", True):
        draft.notes.append("DeepSpeed's config is not used: the run has no --deepspeed.")
    _fill_and_ask(values, draft)

    values |= layers.implied_flags(Flags(values))
    flags = Flags(values)
    if flags.whole("world-size"):
        draft.state("cluster.gpus", flags.whole("world-size"))
    launcher.read_cluster(launch, draft)
    draft.state("stack.name", "megatron")
    read_model(flags, config, draft, hint)
    layout.read_degrees(flags, draft)
    layout.read_sharding(flags, draft)
    finetuning.read_lora(flags, draft)
    offloaded = finetuning.offloaded_shares(flags, draft)
    if flags.on("deepspeed"):
        offloaded |= deepspeed.read_beside_megatron(zero, log, flags.get("zero-stage"), draft)
    state_offload(draft, offloaded)
    layout.read_batch(flags, draft)
    kernels.read_precision(flags, draft)
    kernels.read_recompute(flags, draft)
    kernels.read_optimizer(flags, draft)
    kernels.read_kernels(flags, draft)
    _list_the_rest(values, dumped, draft)
    return "ms-swift" if is_swift else "megatron-deepspeed" if flags.on("deepspeed") else "megatron"


def _with_swift_defaults(values: Tree, draft: Draft) -> Tree:
    defaults = dict(SWIFT_DEFAULTS)
    if not values.keys() & {"bf16", "fp16"}:
        defaults["fp16" if values.get("torch-dtype") == "float16" else "bf16"] = True
    changeable = ("cross-entropy-loss-fusion", "expert-tensor-parallel-size")
    if absent := [f"--{name.replace('-', '_')}" for name in changeable if name not in values]:
        draft.notes.append(f"The default of ms-swift 4.6 is taken for {' and '.join(absent)}. Yours may differ.")
    return defaults | values


def _note_differences(asked: Tree, dumped: Tree, draft: Draft) -> None:
    for name, value in asked.items():
        if name not in dumped or name not in names_of("mapped") or names_in(value):
            continue
        is_comparable = isinstance(value, int | float) or " " not in str(dumped[name])
        is_same = Flags({name: value}).words(name) == Flags({name: dumped[name]}).words(name) or value == dumped[name]
        is_expression = name in _EXPRESSIONS
        if is_comparable and not is_same and not is_expression and (value or dumped[name]):
            draft.differences.append(f"--{name} is {value} in the script, but {dumped[name]} in the log")


def _fill_and_ask(values: Tree, draft: Draft) -> None:
    """`--set` stands in for a flag that is missing or has a hole. Any other hole that matters is asked for."""
    for name, (key, spellings, _) in DIRECT_FLAGS.items():
        is_wanted = names_in(values.get(name)) or (key.startswith("model.") and values.get(name) is None)
        if is_wanted and key in draft.overrides and spellings is None:
            is_count = key.startswith(("layout.", "training.")) and isinstance(draft.overrides[key], str)
            values[name] = draft.count(key) if is_count else parsed(str(draft.overrides[key]))
    for name, value in values.items():
        if name in names_of("harmless") or name in ("load", "tokenizer-model"):
            continue
        if name != STRAY and name not in names_of("mapped"):
            continue  # it is listed, whatever its value
        for variable in names_in(value):
            key = DIRECT_FLAGS[name].key if name in DIRECT_FLAGS else ""
            if key in draft.overrides:
                continue
            if variable != NAMELESS:
                reason = "it may hold flags; leave it empty for none" if name == STRAY else f"for --{name}"
                draft.questions.setdefault(option_for(variable), reason)
            elif key:
                draft.ask(key, f"--{name} is the output of a command")
            else:
                draft.questions["the run's log"] = f"{name} would come from running a command"


def _list_the_rest(values: Tree, dumped: Tree, draft: Draft) -> None:
    defaults = unmodelled_defaults()
    for name, value in values.items():
        if name == STRAY or (name in dumped and name in _DERIVED):
            continue
        if name in defaults and name.startswith("moe-") and "layout.ep" not in draft.keys:
            continue  # the model is dense
        if name == "apply-rope-fusion" and values.get("experimental-attention-variant") == "dsa":
            continue  # it has no such kernel
        if name in defaults:
            is_off = value in _OFF and defaults[name] is not True
            if value != defaults[name] and not is_off:
                draft.unmodelled.append(as_written(name, value))
        elif not is_known(name) and not (name in dumped and value in _OFF):
            draft.unmodelled.append(f"{as_written(name, value)}: unknown flag")
