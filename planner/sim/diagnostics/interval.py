"""The 80% interval of a step time, and whether a scenario lies outside the runs that it was measured on."""

import math
from collections.abc import Iterator

from planner.spec.loading.profiles import profile, shipped_table
from planner.spec.scenario import Scenario
from planner.workload.totals import count_params

INTERVALS_FILE = "scenarios/fitted/intervals.toml"
WIDER = 1.5  # assumed: no run can say how wrong the planner is where there are no runs
RATES = ("bf16_tflops", "hbm_tb_per_s", "nvlink_gb_per_s", "nic_gbps")
FAR = 2  # a rate or a size counts as like a measured one up to this factor


def traits(scenario: Scenario) -> Iterator[str]:
    """What some measured run has to have had, for the measured errors to hold for this scenario."""
    system = scenario.system.like.upper() or "this system"
    sharding = scenario.layout.sharding.upper()
    if scenario.optimizer.name == "muon":
        yield f"the combination of {system}, {'HSDP' if _is_hsdp(scenario) else sharding} and Muon"
    else:
        yield f"{system} with {sharding}"
    yield f"{'an MoE' if scenario.model.experts else 'a dense'} model on {system}"
    yield f"the stack {scenario.stack.like or 'of this profile'}"
    yield scenario.training.precision
    yield from _optional_features(scenario)
    if scenario.system.like:
        shipped = profile("system", scenario.system.like, "cluster.system", {})
        for key in RATES:
            rate = getattr(scenario.system, key)
            if not 1 / FAR <= rate / shipped[key] <= FAR:
                yield f"{system} with {key} = {rate:g}"


def _is_hsdp(scenario: Scenario) -> bool:
    layout = scenario.layout
    data_parallel = scenario.cluster.gpus // (layout.pp * layout.tp)
    return layout.sharding == "fsdp" and (layout.dense_shard or data_parallel) < data_parallel


def _optional_features(scenario: Scenario) -> Iterator[str]:
    layout, training, system = scenario.layout, scenario.training, scenario.system
    if layout.pp > 1:
        yield f"the {layout.schedule} schedule"
    if scenario.model.index_heads:
        yield "sparse attention"
    for name in scenario.model.layer_kinds:
        if name not in ("gqa", "mla", "sparse", "mlp", "moe"):
            yield f"{name} layers"
    if training.document_len and training.document_len < training.seq_len:
        yield "packed documents"
    if layout.etp > 1:
        yield "ETP"
    if training.expert_forward_precision and scenario.model.experts:
        yield "NVFP4 experts in the forward pass"
    if system.oversubscription > 1 and scenario.cluster.gpus > system.unit_gpus:
        yield "an oversubscribed spine"


def sizes(scenario: Scenario) -> dict[str, int]:
    return {
        "GPUs": scenario.cluster.gpus,
        "tokens in a sequence": scenario.training.seq_len,
        "parameters": count_params(scenario.model).total,
    }


def unmeasured(scenario: Scenario) -> list[str]:
    """Each way in which the scenario is unlike every timed run."""
    measured = shipped_table(INTERVALS_FILE)
    unlike = [trait for trait in traits(scenario) if trait not in measured["traits"]]
    for name, size in sizes(scenario).items():
        largest = measured["largest"][name]
        if size > FAR * largest:
            unlike.append(f"more than {largest:,} {name}")
    return unlike


def factor(scenario: Scenario) -> float:
    """The interval runs from the estimate divided by this, to the estimate times this."""
    half_width = shipped_table(INTERVALS_FILE)["half_width"][scenario.model.kind]
    if unmeasured(scenario):
        half_width *= WIDER
    return math.exp(half_width)


def warnings(scenario: Scenario) -> Iterator[str]:
    if unlike := unmeasured(scenario):
        yield f"No published run has {', or '.join(unlike)}, so the interval is {WIDER} times as wide."
