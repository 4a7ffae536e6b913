"""The parallelism and the batch that torchtitan's settings give."""

from planner.files.errors import refuse
from planner.mesh.stages import MAX_CHUNKS
from planner.spec.loading.aliases import SPELLINGS, VALUES
from planner.spec.loading.profiles import load_model
from planner.studies.frameworks.pytorch.limits import TORCH_SCHEDULES
from planner.studies.importing.draft import Draft
from planner.studies.importing.torchtitan.log import MICROBATCHES, STAGES
from planner.studies.importing.torchtitan.settings import Settings

_SCHEDULES = {"1F1B": "1f1b"} | {
    name: ours for ours, names in TORCH_SCHEDULES.items() for name in names if ours != "1f1b" and name != "1F1B"
}
_ONE_CHUNK = ("1F1B", "GPipe")


def _degree(settings: Settings, axis: str) -> int:
    return max(1, settings.whole(f"parallelism.{axis}_degree", 1))


def read_degrees(settings: Settings, draft: Draft) -> None:
    for axis in ("tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel"):
        draft.state(SPELLINGS[f"{axis}_degree"], _degree(settings, axis))
    tp, pp, cp, ep = (draft.count(f"layout.{axis}") for axis in ("tp", "pp", "cp", "ep"))
    if settings.values.get("parallelism.expert_parallel_degree", 1) is None:
        draft.ask("layout.ep", "the log's mesh does not tell it from expert TP; or give the run's config too")
    etp = _degree(settings, "expert_tensor_parallel")
    if "model" in draft.keys and load_model(draft.keys["model"]).experts:
        draft.state("layout.etp", etp if ep > 1 else tp)  # without EP, TP cuts the experts too
    draft.state("layout.sequence_parallel", settings.on("parallelism.enable_sequence_parallel", default=True))
    reshards = VALUES["fsdp_reshard_after_forward"]
    reshard = settings.choice(
        "parallelism.fsdp_reshard_after_forward", {str(k): v for k, v in reshards.items()}, "default"
    )
    if reshard != "auto":
        draft.state("layout.reshard_after_forward", reshard)
    if settings.get("parallelism.context_parallel_rotate_method") == "alltoall":
        draft.state("layout.cp_mode", "ring")

    replicas = _degree(settings, "data_parallel_replicate")
    if shards := settings.whole("parallelism.data_parallel_shard_degree", 0):
        draft.state("cluster.gpus", replicas * shards * cp * tp * pp)
    draft.state("layout.sharding", "ddp" if settings.on("parallelism.ddp") else "fsdp")


def read_shards(settings: Settings, draft: Draft) -> None:
    replicas = _degree(settings, "data_parallel_replicate")
    if draft.value("cluster.gpus") is None or draft.value("layout.sharding") == "ddp":
        return
    ranks = draft.count("cluster.gpus") // draft.count("layout.pp") // replicas
    if replicas > 1:
        draft.state("layout.dense_shard", ranks // draft.count("layout.tp"))
        draft.state("layout.expert_shard", ranks // draft.count("layout.ep") // draft.count("layout.etp"))


def read_batch(settings: Settings, draft: Draft) -> None:
    """The local batch is one run of the pipeline's schedule, or else one microbatch."""
    draft.state("training.seq_len", settings.whole("training.seq_len", 2048))
    local = settings.whole("training.local_batch_size", 8)
    micro = settings.whole("parallelism.pipeline_parallel_microbatch_size", 1)
    if microbatches := settings.whole(MICROBATCHES, 0):
        micro = local // microbatches
    is_pipelined = draft.count("layout.pp") > 1
    draft.state("training.micro_batch", micro if is_pipelined else local)
    at_once = local * draft.data_parallel()
    draft.state("training.global_batch", settings.whole("training.global_batch_size", at_once))
    if is_pipelined and draft.keys["training.global_batch"] > at_once:
        draft.state("layout.microbatches_per_flush", local // max(1, micro))


def read_pipeline(settings: Settings, draft: Draft) -> None:
    pp = draft.keys["layout.pp"]
    if pp == 1 or "model" not in draft.keys or draft.count("layout.pp") != pp:
        settings.skip("parallelism.pipeline_parallel_", "parallelism.module_fqns")
        return
    name = str(settings.get("parallelism.pipeline_parallel_schedule", "1F1B"))
    known = {spelling.lower(): ours for spelling, ours in _SCHEDULES.items()}
    if name.lower() not in known:
        draft.unmodelled.append(f"parallelism.pipeline_parallel_schedule = {name}: costed as interleaved 1F1B")
    draft.state("layout.schedule", known.get(name.lower(), "interleaved"))
    chunks = _chunk_layers(settings, load_model(draft.keys["model"]).layers, pp, name)
    draft.state("layout.vpp", max(1, len(chunks) // pp))
    draft.state("layout.stage_layers", chunks)


def _chunk_layers(settings: Settings, layers: int, pp: int, schedule: str) -> list[int]:
    """The embedding and the head count as layers, and the first chunks take the spare ones."""
    first = settings.whole("parallelism.pipeline_parallel_first_stage_less_layers", 1)
    last = settings.whole("parallelism.pipeline_parallel_last_stage_less_layers", 1)
    each = settings.whole("parallelism.pipeline_parallel_layers_per_stage", 0)
    listed = settings.get("parallelism.module_fqns_per_model_part")
    if isinstance(listed, list) and listed:
        return [str(modules).count("layers.") for modules in listed]
    blocks = layers + first + last
    usual = pp if schedule.lower() in map(str.lower, _ONE_CHUNK) else 2 * pp
    count = settings.whole(STAGES, 0) or (-(-blocks // each) if each else usual)
    if not 0 < count <= MAX_CHUNKS:
        raise refuse("parallelism.pipeline_parallel_degree", pp, f"it must make 1 to {MAX_CHUNKS:,} chunks")
    chunks = [blocks // count + (chunk < blocks % count) for chunk in range(count)]
    chunks[0] -= first
    chunks[-1] -= last
    return chunks
