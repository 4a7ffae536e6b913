"""The 80% interval of a step time, and whether a scenario lies outside the runs that it was measured on."""

import math
from collections.abc import Iterator

from planner.spec.loading.profiles import profile, shipped_table
from planner.spec.scenario import Scenario
from planner.workload.totals import count_params

INTERVALS_FILE = "scenarios/fitted/intervals.toml"
WIDER = 1.5  # assumed: no run can say how wrong the planner is where there are no runs
RATES, FAR = ("bf16_tflops", "hbm_tb_per_s", "nvlink_gb_per_s", "nic_gbps"), 2  # further than this from the profile's


def traits(scenario: Scenario) -> Iterator[str]:
    """What a run has to have had for its time to speak for this scenario."""
    layout, training, stack = scenario.layout, scenario.training, scenario.stack
    dense = scenario.cluster.gpus // (layout.pp * layout.tp)
    sharding = (
        "HSDP" if layout.sharding == "fsdp" and (layout.dense_shard or dense) < dense else layout.sharding.upper()
    )
    system = scenario.system.like.upper() or "this system"
    if scenario.optimizer.name == "muon":
        yield f"the combination of {system}, {sharding} and Muon"
    else:
        yield f"{system} with {sharding.replace('HSDP', 'FSDP')}"
    yield f"{'an MoE' if scenario.model.experts else 'a dense'} model on {system}"
    yield f"the stack {stack.like or 'of this profile'}"
    yield training.precision
    unit = scenario.system.unit_gpus
    optional = {
        f"the {layout.schedule} schedule": layout.pp > 1,
        "sparse attention": scenario.model.index_heads,
        "packed documents": (training.document_len or math.inf) < training.seq_len,
        "ETP": layout.etp > 1,
        "NVFP4 experts in the forward pass": training.expert_forward_precision and scenario.model.experts,
        "an oversubscribed spine": scenario.system.oversubscription > 1 and scenario.cluster.gpus > unit,
    }
    yield from (name for name, present in optional.items() if present)
    shipped = profile("system", scenario.system.like, "cluster.system", {}) if scenario.system.like else {}
    for key in RATES if shipped else ():
        if not 1 / FAR <= getattr(scenario.system, key) / shipped[key] <= FAR:
            yield f"{system} with {key} = {getattr(scenario.system, key):g}"


def sizes(scenario: Scenario) -> dict[str, int]:
    return {
        "GPUs": scenario.cluster.gpus,
        "tokens in a sequence": scenario.training.seq_len,
        "parameters": count_params(scenario.model).total,
    }


def unmeasured(scenario: Scenario) -> list[str]:
    """Each way in which the scenario is unlike every timed run. Up to twice the largest size counts as alike."""
    seen = shipped_table(INTERVALS_FILE)
    beyond = [
        f"more than {seen['largest'][name]:,} {name}"
        for name, n in sizes(scenario).items()
        if n > 2 * seen["largest"][name]
    ]
    return [trait for trait in traits(scenario) if trait not in seen["traits"]] + beyond


def factor(scenario: Scenario) -> float:
    """The interval runs from the estimate divided by this, to the estimate times this."""
    half_width = shipped_table(INTERVALS_FILE)["half_width"][scenario.model.kind]
    return math.exp(half_width * (WIDER if unmeasured(scenario) else 1))


def warnings(scenario: Scenario) -> list[str]:
    gaps = unmeasured(scenario)
    return [f"No published run has {', or '.join(gaps)}, so the interval is {WIDER} times as wide."] if gaps else []
