"""Scenarios that several test files start from."""

from dataclasses import replace

from hypothesis import strategies as st

import planner
from planner.files.tree import flattened
from planner.mesh.schedules import SCHEDULES

DENSE = {"layers": 8, "hidden": 2048, "heads": 16, "kv_heads": 8, "ffn": 8192, "vocab": 32768}
MOE = DENSE | {"experts": 32, "top_k": 4, "expert_ffn": 1024, "shared_ffn": 1024, "dense_layers": 1}
MLA = MOE | {"kv_heads": 0, "head_dim": 128, "q_rank": 768, "kv_rank": 512, "rope_dim": 64}


def keys(**dotted):
    """`layout__ep=8` stands for `layout.ep`."""
    return {key.replace("__", "."): value for key, value in dotted.items()}


def small(model=MOE, **changes):
    base = {
        "model": model,
        "cluster": {"system": "h100", "gpus": 16},
        "training": {"seq_len": 4096, "global_batch": 64},
    }
    return planner.load(base, keys(**changes))


def run(model=MOE, **changes):
    return planner.simulate(small(model, **changes))


def composer(**changes):
    return planner.simulate(planner.load("composer-2.5", keys(**changes)))


def changed(scenario, overrides):
    return planner.simulate(planner.load(scenario.written, overrides))


def with_step_time(result, time_s):
    """The result with every part of its step stretched alike."""
    step, factor = result.step, time_s / result.step.time_s
    stretched = replace(
        step,
        time_s=time_s,
        time_low_s=factor * step.time_low_s,
        time_high_s=factor * step.time_high_s,
        tokens_per_s_per_gpu=step.tokens_per_s_per_gpu / factor,
        breakdown_s={part: factor * part_s for part, part_s in step.breakdown_s.items()},
        kernels_s={kind: factor * kind_s for kind, kind_s in step.kernels_s.items()},
    )
    return replace(result, step=stretched)


def faster(scenario, k):
    """Overrides that make each rate k times higher and each latency k times shorter."""
    figures = flattened({"cluster": scenario.system.model_dump(), "stack": scenario.stack.model_dump()})
    rates = ("_tflops", "_per_s", "_gbps")
    numbers = {key: value for key, value in figures.items() if isinstance(value, float) and value}
    return {key: v * k if key.endswith(rates) else v / k for key, v in numbers.items() if key.endswith((*rates, "_us"))}


@st.composite
def scenarios(draw, most_gpus=64):
    """Legal scenarios that vary every part of the layout and the stack."""

    def pick(*options):
        return draw(st.sampled_from(options))

    model = pick(DENSE, MOE, MLA, MOE | {"window": 512, "window_pattern": "WF", "tied_embeddings": True})
    tp, cp, pp = pick(1, 1, 2), pick(1, 1, 2), pick(1, 1, 2, 4)
    ep, etp = (pick(1, 2, 4), pick(1, 1, tp)) if "experts" in model else (1, 1)
    stage = max(tp * cp, etp * ep) * pick(1, 2, 3, 4)
    while stage * pp > most_gpus and stage > max(tp * cp, etp * ep):
        stage -= max(tp * cp, etp * ep)
    schedule = pick(*SCHEDULES) if pp > 1 else "1f1b"
    microbatches, micro = pick(2, 4) * pp if "dualpipe" in schedule else pick(1, 2, 3, 8, 21), pick(1, 2)
    sharding, system = pick("fsdp", "fsdp", "zero1", "ddp"), pick("h100", "b300", "gb200")
    return small(
        model,
        cluster__system=system,
        cluster__gpus=stage * pp,
        training__global_batch=stage // (tp * cp) * micro * microbatches,
        training__micro_batch=micro,
        training__precision=pick("bf16", "fp8"),
        training__recompute=pick("none", "full", "per-op", ["layernorm", "moe_act", "attention"]),
        training__routing=pick("natural", "balanced"),
        training__mtp_layers=pick(0, 0, 1),
        layout={"tp": tp, "cp": cp, "pp": pp, "ep": ep, "etp": etp, "sharding": sharding, "schedule": schedule},
        layout__vpp=2 if schedule == "interleaved" else 1,
        layout__dense_shard="auto" if sharding == "ddp" else pick("auto", 1, cp),
        layout__cp_mode=pick("all-gather", "ring", "all-to-all"),
        layout__sequence_parallel=pick(True, True, False),
        layout__reshard_after_forward=pick("auto", True, False),
        optimizer={"name": pick("adamw", "muon"), "distribution": pick("all-to-all", "owner", "redundant")},
        optimizer__in_flight=pick(1, 3),
        stack={"name": pick("custom", "megatron", "torchtitan"), "dispatcher": pick("all-to-all", "deepep")},
        stack__ep_overlap=draw(st.booleans()),
        stack__dp_overlap=draw(st.booleans()),
        stack__loss=pick("fused", "chunked", "full"),
    )
