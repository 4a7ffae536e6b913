"""What an answer rests on: the timed runs that are most like the job, and what none of them has."""

import json
import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from planner.files.read import read_text
from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.sim.diagnostics.interval import INTERVALS_FILE
from planner.sim.result import Evidence, NearRun, ThinSupport
from planner.spec.loading.catalog import data_path
from planner.spec.loading.profiles import profile, shipped_table
from planner.spec.system import System
from planner.workload.documents import are_uneven
from planner.workload.overlap import token_chunks
from planner.workload.totals import count_params

EVIDENCE_FILE = "scenarios/fitted/evidence.json"
NEAREST_RUNS = 3
# Any change in these makes another GPU. The size of its memory is not among them, since it has no effect on time.
GPU_FIGURES = ("bf16_tflops", "fp8_tflops", "fp4_tflops", "hbm_tb_per_s", "sms")
LINK_RATES = ("nvlink_gb_per_s", "nic_gbps")
LARGE_MOE_PARAMS = 100e9
FAR = 2  # a link's rate or a size counts as like a measured one up to this factor
# Assumed: how unlike two jobs are if they differ in a label, where twice the GPUs or twice any other size is 1.
LABEL_DISTANCES = {"kind": 12, "system": 4, "stack": 3, "sharding": 2, "network": 2, "optimizer": 2, "precision": 1}
LABEL_DISTANCES |= {"layers": 8, "lora": 8, "offload": 4}
COMMON_LAYERS = ("gqa", "mla", "mlp", "moe")


def evidence(job: Job) -> Evidence:
    return Evidence(nearest=nearest(features(job)), unmeasured=unmeasured(job), thin=thin(job))


def thin(job: Job) -> list[ThinSupport]:
    """Those with the fewest runs come first."""
    traits = set(_traits(job))
    found = [ThinSupport(**row) for row in shipped_table(INTERVALS_FILE)["thin"] if row["what"] in traits]
    return sorted(found, key=lambda each: each.runs)


def unmeasured(job: Job) -> list[str]:
    measured = shipped_table(INTERVALS_FILE)
    return outline(job).beyond(Outline(measured["traits"], measured["largest"]))


# What is unmeasured


class Outline(NamedTuple):
    """The traits and the sizes of one job, or every trait and the largest sizes of several."""

    traits: list[str]
    sizes: dict[str, int]

    def beyond(self, measured: "Outline") -> list[str]:
        """Each way in which this job is unlike all of the measured ones."""
        unlike = [trait for trait in self.traits if trait not in measured.traits]
        for name, largest in measured.sizes.items():
            if self.sizes.get(name, 0) > FAR * largest:
                unlike.append(f"more than {largest:,} {name}")
        return unlike


def outline(job: Job) -> Outline:
    return Outline(list(_traits(job)), _sizes(job))


def joint_outline(outlines: Iterable[Outline]) -> Outline:
    traits: set[str] = set()
    largest: dict[str, int] = {}
    for each in outlines:
        traits.update(each.traits)
        for name, size in each.sizes.items():
            largest[name] = max(largest.get(name, size), size)
    return Outline(sorted(traits), largest)


def _traits(job: Job) -> Iterator[str]:
    """What some timed run has to have had, for the measured errors to hold for this job.

    Most traits stand alone: if every new combination of them counted, nearly every job would be unmeasured. Muon is the
    exception, since its work and its traffic are set by the GPU and the sharding together.
    """
    scenario = job.scenario
    layout, training = scenario.layout, scenario.training
    gpu = scenario.system.like.upper() or "this system"
    sharding = layout.sharding.upper()
    if scenario.optimizer.name == "muon":
        is_hsdp = layout.sharding == "fsdp" and job.mesh.size("dense_replicas") > 1
        yield f"the combination of {gpu}, {'HSDP' if is_hsdp else sharding} and Muon"
    yield gpu
    if scenario.system.vendor == "amd":  # what its GPUs share is their software
        yield "ROCm"
    yield sharding
    yield f"the stack {scenario.stack.like or 'of this profile'}"
    yield training.precision
    if layout.pp > 1:
        yield f"the {layout.schedule} schedule"
    if scenario.model.index_heads:
        yield "sparse attention"
    for name in scenario.model.layer_kinds:
        if name not in (*COMMON_LAYERS, "sparse"):
            yield f"{name} layers"
    if training.document_len and training.document_len < training.seq_len:
        yield "packed documents"
    if are_uneven(training):
        yield "documents of uneven length"
    if training.lora_rank:
        yield "LoRA"
        if scenario.model.experts and "experts" in training.lora_targets:
            yield "LoRA on experts"
    for what in training.offload:
        yield f"offload of the {what}"
    if scenario.model.experts:
        yield from _moe_traits(job)
    if _uses_network(job):
        yield f"a network of the kind {scenario.system.network}"
    if scenario.system.oversubscription > 1 and scenario.cluster.gpus > scenario.system.unit_gpus:
        yield "an oversubscribed spine"
    if scenario.system.like:
        yield from _changed_hardware(scenario.system)


def _moe_traits(job: Job) -> Iterator[str]:
    layout, training = job.scenario.layout, job.scenario.training
    moe = "a frozen MoE" if training.lora_rank else "an MoE"  # frozen experts have no gradients to reduce
    if layout.ep == 1:
        yield f"{moe} with ep = 1 under {layout.sharding.upper()}"
    if layout.ep <= 2 and layout.pp == 1 and count_params(job.scenario.model).total > LARGE_MOE_PARAMS:
        yield f"{moe} of over 100B parameters with no pipeline and an ep of 1 or 2"
    if layout.etp > 1:
        yield "ETP"
    if layout.ep > 1 and token_chunks(job.scenario) > 1:
        yield "EP overlap in chunks of tokens"
    yield f"{training.routing} routing" if isinstance(training.routing, str) else "routing with a stated imbalance"
    if training.capacity_factor:
        yield "a capacity factor"
    if training.expert_forward_precision:
        yield "NVFP4 experts in the forward pass"


def _changed_hardware(system: System) -> Iterator[str]:
    shipped = _shipped_system(system.like)
    figures = {key: getattr(system, key) for key in (*GPU_FIGURES, *LINK_RATES)}
    changed = [key for key in GPU_FIGURES if figures[key] != shipped.get(key, 0)]
    if changed:
        yield f"a GPU like {system.like.upper()} with " + ", ".join(f"{key} = {figures[key]:g}" for key in changed)
    for key in LINK_RATES:
        if not 1 / FAR <= figures[key] / shipped[key] <= FAR:
            yield f"{system.like.upper()} with {key} = {figures[key]:g}"


@cache
def _shipped_system(name: str) -> Tree:
    return profile("system", name, "cluster.system", {})


def _uses_network(job: Job) -> bool:
    return job.scenario.cluster.gpus > job.scenario.system.gpus_per_domain


def _sizes(job: Job) -> dict[str, int]:
    scenario = job.scenario
    sizes = {
        "GPUs": scenario.cluster.gpus,
        "tokens in a sequence": scenario.training.seq_len,
        "parameters": count_params(scenario.model).total,
        "GPUs in a dense shard group": job.mesh.size("dense_shard"),
    }
    if scenario.model.experts:
        sizes["GPUs in an expert shard group"] = job.mesh.size("expert_shard")
        sizes["GPUs in an EP group"] = scenario.layout.ep
    return sizes


# The nearest runs


class Features(NamedTuple):
    """What jobs are compared by: labels in the order of `LABEL_DISTANCES`, and the base-2 logarithms of sizes."""

    labels: tuple[str, ...]
    log_sizes: tuple[float, ...]


class TimedRun(NamedTuple):
    run: NearRun
    family: str
    features: Features


def features(job: Job) -> Features:
    scenario = job.scenario
    layout, training = scenario.layout, scenario.training
    params = count_params(scenario.model)
    labels = {
        "kind": scenario.model.kind,
        "system": scenario.system.like,
        "stack": scenario.stack.like,
        "sharding": layout.sharding,
        "network": scenario.system.network if _uses_network(job) else "none",
        "optimizer": scenario.optimizer.name,
        "precision": training.precision,
        "layers": "+".join(sorted(set(scenario.model.layer_kinds).difference(COMMON_LAYERS))),
        "lora": "lora" if training.lora_rank else "",
        "offload": "+".join(training.offload),
    }
    sizes = (
        params.total,
        params.active,
        scenario.cluster.gpus,
        training.seq_len,
        training.micro_batch,
        job.microbatches,
        job.mesh.size("dense_shard"),
        layout.tp,
        layout.cp,
        layout.pp,
        layout.ep,
    )
    return Features(tuple(labels[name] for name in LABEL_DISTANCES), tuple(round(math.log2(size), 1) for size in sizes))


def nearest(job: Features) -> list[NearRun]:
    """The nearest run of each of the nearest families, since the runs of one family are near copies."""
    runs = timed_runs()
    label_distances = {
        labels: sum(
            distance
            for distance, ours, theirs in zip(LABEL_DISTANCES.values(), job.labels, labels, strict=True)
            if ours != theirs
        )
        for labels in {timed.features.labels for timed in runs}
    }

    def distance(timed: TimedRun) -> float:
        return label_distances[timed.features.labels] + math.dist(job.log_sizes, timed.features.log_sizes)

    by_family: dict[str, NearRun] = {}
    for timed in sorted(runs, key=distance):
        by_family.setdefault(timed.family, timed.run)
        if len(by_family) == NEAREST_RUNS:
            break
    return list(by_family.values())


@cache
def timed_runs() -> list[TimedRun]:
    """The file is JSON, and not TOML, since every command reads it and JSON is read many times faster."""
    table = json.loads(read_text(data_path(EVIDENCE_FILE)))
    return [
        TimedRun(NearRun(run_id, table["sources"][source], error), family, Features(tuple(labels), tuple(log_sizes)))
        for run_id, source, error, family, labels, log_sizes in table["runs"]
    ]


def evidence_json(runs: Iterable[TimedRun]) -> str:
    """The contents of `EVIDENCE_FILE`: a line for each run, which gives its source by its place in `sources`."""
    sources: dict[str, int] = {}
    lines = []
    for run, family, (labels, log_sizes) in runs:
        source = sources.setdefault(run.source, len(sources))
        lines.append(json.dumps([run.id, source, run.error, family, labels, log_sizes], separators=(",", ":")))
    about = "Each timed run's cross-validated error and features. Written by `make refit`; do not edit."
    rows = ",\n".join(lines)
    return f'{{"about": "{about}",\n"sources": {json.dumps(list(sources), indent=0)},\n"runs": [\n{rows}\n]}}\n'
