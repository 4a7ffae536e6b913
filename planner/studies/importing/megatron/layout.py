"""The parallelism, the sharding and the batch that Megatron's flags give."""

from planner.files.errors import refuse
from planner.spec.loading.profiles import load_model
from planner.studies.frameworks.megatron.flags import DIRECT_FLAGS, NEGATED
from planner.studies.importing.draft import Draft
from planner.studies.importing.megatron.flags import Flags, as_written
from planner.studies.importing.megatron.layers import hybrid_chunks
from planner.studies.importing.megatron.patterns import chunk_layers

MAX_CHUNKS = 4096


def state_direct(flags: Flags, draft: Draft, name: str, default: object) -> None:
    """Read a flag by the exporter's table, the other way round."""
    key, values, _ = DIRECT_FLAGS[name]
    if values not in (None, NEGATED):
        draft.state(key, flags.choice(name, {theirs: ours for ours, theirs in (values or {}).items()}, default))
    elif isinstance(default, bool):
        draft.state(key, flags.on(name, default))
    elif isinstance(default, int):
        draft.state(key, flags.whole(name, default))
    else:
        draft.state(key, flags.get(name, default))


def has_experts(flags: Flags, draft: Draft) -> bool:
    model = draft.keys.get("model")
    if model is None:
        return flags.whole("num-experts") > 1 or flags.whole("expert-model-parallel-size") > 1
    return load_model(model).experts > 0


def read_degrees(flags: Flags, draft: Draft) -> None:
    for name in ("tensor-model-parallel-size", "pipeline-model-parallel-size", "context-parallel-size"):
        state_direct(flags, draft, name, 1)
    tp = draft.count("layout.tp")
    if tp > 1:
        state_direct(flags, draft, "sequence-parallel", False)
    if flags.whole("ds-sequence-parallel-size") > 1:
        draft.state("layout.cp", flags.whole("ds-sequence-parallel-size"))
        draft.state("layout.cp_mode", "all-to-all")
    elif draft.count("layout.cp") > 1:
        _read_cp_mode(flags, draft)
    if has_experts(flags, draft):
        state_direct(flags, draft, "expert-model-parallel-size", flags.whole("moe-expert-parallel-size", 1))
        follows_tp = not flags.on("deepspeed") or flags.on("enable-expert-tensor-parallelism")
        state_direct(flags, draft, "expert-tensor-parallel-size", tp if follows_tp else 1)
    _read_pipeline(flags, draft)


def _read_cp_mode(flags: Flags, draft: Draft) -> None:
    first, *others = flags.words("cp-comm-type") or ["p2p"]
    if first == "a2a+p2p" or set(others) - {first}:
        draft.unmodelled.append(f"{as_written('cp-comm-type', flags.get('cp-comm-type'))}: costed as one kind")
    kind = first.replace("a2a+", "").replace("allgather", "all_gather")
    state_direct(Flags({"cp-comm-type": kind}), draft, "cp-comm-type", "p2p")


def _read_pipeline(flags: Flags, draft: Draft) -> None:
    pp = draft.keys["layout.pp"]
    if pp == 1 or "model" not in draft.keys or draft.count("layout.pp") != pp:
        return
    layers = load_model(draft.keys["model"]).layers
    if len(hybrid := hybrid_chunks(flags)) > 1:
        chunks = list(map(len, hybrid))
        if len(chunks) % pp:
            raise refuse("--hybrid-layer-pattern", "|".join(hybrid), f"has {len(chunks)} chunks, for {pp} stages")
    elif layout := flags.get("pipeline-model-parallel-layout"):
        chunks = chunk_layers(str(layout))
        if len(chunks) % pp or sum(chunks) != layers:
            rule = f"has {sum(chunks)} layers in {len(chunks)} chunks, for {layers} layers on {pp} stages"
            raise refuse("--pipeline-model-parallel-layout", layout, rule)
    else:
        chunks = _even_chunks(flags, layers, pp)
    draft.state("layout.vpp", len(chunks) // pp)
    if len(set(chunks)) > 1 or load_model(draft.keys["model"]).index_pattern != "F":  # ours would keep their runs whole
        draft.state("layout.stage_layers", chunks)


def _even_chunks(flags: Flags, layers: int, pp: int) -> list[int]:
    """The embedding and the loss may count as layers, and the first and last stages may have their own counts."""
    embedding = int(flags.on("account-for-embedding-in-pipeline-split"))
    loss = int(flags.on("account-for-loss-in-pipeline-split"))
    first, last = (flags.whole(f"decoder-{end}-pipeline-num-layers") for end in ("first", "last"))
    middle_stages = pp - bool(first) - bool(last)
    each = (layers + embedding + loss - first - last) // max(1, middle_stages)
    vpp = flags.whole("virtual-pipeline-model-parallel-size") or flags.whole("num-virtual-stages-per-pipeline-rank")
    if not vpp:
        per_chunk = flags.whole("num-layers-per-virtual-pipeline-stage", max(1, each))
        if each % per_chunk:
            rule = f"Megatron needs it to divide the {each} layers of a stage"
            raise refuse("--num-layers-per-virtual-pipeline-stage", per_chunk, rule)
        vpp = max(1, each // per_chunk)
    if pp * vpp > MAX_CHUNKS:
        raise refuse("--pipeline-model-parallel-size", pp, f"with vpp = {vpp} it makes over {MAX_CHUNKS:,} chunks")
    stages = [first or each, *[each] * (pp - 2), last or each]
    chunks = [stage // vpp for stage in stages] * vpp
    chunks[0] -= embedding
    chunks[-1] -= loss
    if sum(chunks) != layers:
        rule = f"Megatron cannot deal {layers} layers evenly to {pp * vpp} chunks"
        raise refuse("--pipeline-model-parallel-size", pp, rule)
    return chunks


def read_sharding(flags: Flags, draft: Draft) -> None:
    sharding = "ddp"
    has_own_fsdp = flags.on("use-megatron-fsdp") or flags.on("use-custom-fsdp")
    if flags.on("use-torch-fsdp2"):
        sharding = "fsdp"
        draft.state("layout.reshard_after_forward", flags.on("torch-fsdp2-reshard-after-forward", default=True))
    elif has_own_fsdp:
        kinds = {"no_shard": "ddp", "optim": "zero1", "optim_grads": "fsdp", "optim_grads_params": "fsdp"}
        sharding = flags.choice("data-parallel-sharding-strategy", kinds, "optim_grads_params")
        if sharding == "fsdp":
            state_direct(flags, draft, "data-parallel-sharding-strategy", "optim_grads_params")
    elif (
        flags.on("use-distributed-optimizer")
        or flags.get("optimizer") == "dist_muon"
        or flags.on("use-layer-wise-distributed-optimizer")
    ):
        sharding = "zero1"
    draft.state("layout.sharding", sharding)
    state_direct(flags, draft, "overlap-grad-reduce", False)
    if sharding == "fsdp":
        draft.state("stack.dp_overlap", True)
    elif sharding == "zero1" and flags.on("overlap-grad-reduce") != flags.on("overlap-param-gather"):
        draft.unmodelled.append("--overlap-grad-reduce without --overlap-param-gather: costed as if both overlapped")

    replicas = flags.whole("num-distributed-optimizer-instances", 1)
    expert_replicas = flags.whole("expert-num-distributed-optimizer-instances", replicas)
    if sharding != "ddp" and max(replicas, expert_replicas) > 1 and draft.value("cluster.gpus"):
        stage = draft.count("cluster.gpus") // draft.count("layout.pp")
        draft.state("layout.dense_shard", stage // draft.count("layout.tp") // replicas)
        if has_experts(flags, draft):
            ranks = stage // (draft.count("layout.ep") * draft.count("layout.etp"))
            draft.state("layout.expert_shard", ranks // expert_replicas)


def read_batch(flags: Flags, draft: Draft) -> None:
    for name in ("seq-length", "micro-batch-size", "global-batch-size"):
        if flags.whole(name):
            state_direct(flags, draft, name, 0)
    if flags.whole("max-length") and not flags.whole("seq-length"):
        if flags.on("packing"):
            draft.state("training.seq_len", flags.whole("max-length"))
        else:
            draft.assume("training.seq_len", flags.whole("max-length"), "a maximum: without packing, most are shorter")
    for name in ("seq-length", "micro-batch-size"):
        if not flags.is_open(name):
            draft.require(DIRECT_FLAGS[name].key, f"the files have no --{name}")
    if "training.global_batch" in draft.keys or flags.is_open("global-batch-size"):
        return
    if flags.values.keys() & {"step-batch-size-schedule", "rampup-batch-size"} or not flags.values.get(
        "micro-batch-size"
    ):
        draft.ask("training.global_batch", "the files have no --global-batch-size")
    else:
        draft.state("training.global_batch", draft.count("training.micro_batch") * draft.data_parallel())
