"""Reading PyTorch profiler traces, and what they add to a diagnosis."""

import gzip
import json
import random
import tracemalloc
from pathlib import Path

import pytest
from planted_faults import JOBS

import planner
from planner.studies.diagnosis import kineto
from planner.studies.diagnosis.kernel_classes import kernel_class
from planner.studies.diagnosis.trace import predicted_parts, read_trace

NAMES = {  # in the order in which they take time that they share
    "gemm": "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT",
    "attention": "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7",
    "memory_bound": "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>",
    "unclassed": "my_own_op",
    "communication": "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL",
}


def event(name, start_us, duration_us, category="kernel"):
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "ts": start_us, "dur": duration_us}


def step(number, start_us, duration_us):
    return event(f"ProfilerStep#{number}", start_us, duration_us, "user_annotation")


def trace_text(events, gpus=8):
    return json.dumps({"distributedInfo": {"rank": 0, "world_size": gpus}, "traceEvents": events}, indent=1)


def written(content, name="trace.json"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


SMALL = trace_text([step(1, 0, 100), event(NAMES["gemm"], 10, 30), event(NAMES["communication"], 20, 50)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_the_parts_are_those_of_counting_each_microsecond(seed):
    generator = random.Random(seed)
    kernels = [(generator.choice(list(NAMES)), generator.randrange(1000), generator.randrange(60)) for _ in range(50)]
    events = [event(NAMES[kind], start, duration) for kind, start, duration in kernels]
    trace = read_trace(written(trace_text([*events, step(1, 100, 400), step(2, 500, 400), step(3, 900, 2)])), [])

    counted = dict.fromkeys([*NAMES, "idle"], 0.0)
    for now in range(100, 900):
        running = {kind for kind, start, duration in kernels if start <= now < start + duration}
        counted[next((kind for kind in NAMES if kind in running), "idle")] += 1e-6 / 2
    assert trace.steps == 2 and trace.parts_s._asdict() == pytest.approx(counted)
    unclassed = sum(duration for kind, _, duration in kernels if kind == "unclassed")
    assert trace.unclassed_share == pytest.approx(unclassed / sum(duration for *_, duration in kernels))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("void cutlass::device_kernel<flash::FlashAttnBwd<cutlass::gemm::collective>>", "attention"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_mul_3", "memory_bound"),
        ("void fbgemm_gpu::permute_2D_data_kernel<false>", "memory_bound"),
        ("void deep_ep::intranode::combine<__nv_bfloat16, 8>", "communication"),
        ("Cijk_Alik_Bljk_BBS_BH_MT256x256x64", "gemm"),
    ],
)
def test_a_name_with_several_hints_gets_its_class(name, kind):
    assert kernel_class(name) == kind


@pytest.mark.parametrize(
    ("name", "step_s", "gpus"),
    [("deepseek-v3-ep64", 0.1122, 64), ("hta-128ranks-sampled", 0.6151, 128), ("hta-ddp-2ranks", 0.2224, 2)],
)
def test_real_traces_give_their_steps_and_are_classed(data, name, step_s, gpus):
    trace = read_trace(data / "launches" / f"kineto-{name}.json.gz", [])
    assert (trace.step_s, trace.gpus) == (pytest.approx(step_s, rel=1e-3), gpus) and trace.unclassed_share < 0.02
    if "deepseek" in name:  # published to show that DualPipe hides all communication
        assert trace.parts_s.communication < 0.05 * step_s


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_is_known_by_its_contents(encoding, pack):
    (gap,) = planner.diagnose(written(pack(SMALL.replace("\n", "\r\n").encode(encoding)), "rank0.dat")).traces
    assert gap.trace.parts_s == pytest.approx((30e-6, 0, 0, 30e-6, 40e-6, 0))


def test_the_job_is_found_after_the_events_or_before_a_long_list_of_groups():
    info = {"rank": 3, "world_size": 8, "pg_config": [{"ranks": list(range(60_000))}]}
    parts = [("distributedInfo", info), ("traceEvents", [event("gemm", 0, 1)])]
    for ordered in (parts, reversed(parts)):
        (gap,) = planner.diagnose(written(json.dumps(dict(ordered)))).traces
        assert (gap.trace.rank, gap.trace.gpus) == (3, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SMALL[:-40], "cut short, or is not JSON"),
        (gzip.compress(SMALL.encode())[:-20], "damaged or cut short"),
        (trace_text([step(1, 0, 100)]), "no GPU kernels"),
        (trace_text([event("gemm", "soon", 1)]), "must be numbers"),
        (trace_text([event("gemm", 0, -1)]), "must be numbers"),
        (trace_text([event("gemm", 0, 1), step(1, 5, 5)]), "during its marked steps"),
    ],
    ids=range(6),
)
def test_a_bad_trace_is_named(content, message):
    with pytest.raises(planner.ScenarioError, match=f"trace.json: .*{message}"):
        planner.diagnose(written(content))


def test_a_damaged_trace_never_crashes_the_reader():
    generator = random.Random(0)
    refused = 0
    for _ in range(100):
        content = bytearray(SMALL.encode())
        for _ in range(generator.randint(1, 3)):
            content[generator.randrange(len(content))] = generator.choice(b'09-e."{}[],:\x00\xff')
        try:
            assert min(read_trace(written(bytes(content)), []).parts_s) >= 0
        except planner.ScenarioError:
            refused += 1
    assert 0 < refused < 100


def test_a_trace_is_streamed_up_to_its_limit(monkeypatch):
    path = written(
        gzip.compress(trace_text([event("x" * 8000, 0, 1, "cpu_op")] * 1000 + [event("gemm", 0, 1)]).encode())
    )
    tracemalloc.start()
    read_trace(path, [])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2e6  # of 8 MB
    monkeypatch.setattr(kineto, "MAX_GIB", 0.001)
    with pytest.raises(planner.ScenarioError, match="a trace is limited"):
        read_trace(path, [])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cause", "longer"), [("host", ["idle"]), ("clock", ["gemm", "attention"]), ("straggler", ["communication"])]
)
def test_a_trace_separates_what_one_step_time_cannot(cause, longer):
    """On one node, where waiting in collectives is no sign of the network."""
    base, layouts = JOBS["dense, Megatron"]
    scenario = planner.load(base, layouts[2] | {"cluster.gpus_per_domain": 8})
    result = planner.simulate(scenario)
    parts_s = predicted_parts(result)._asdict()
    assert sum(parts_s.values()) == pytest.approx(result.step.time_s)
    stretch = 1 + 0.7 * result.step.time_s / sum(parts_s[name] for name in longer)

    events, now_us = [], 0.0
    for name, part_s in parts_s.items():
        duration_us = part_s * 1e6 * (stretch if name in longer else 1)
        if name != "idle":
            events.append(event(NAMES[name], now_us, duration_us))
        now_us += duration_us
    files = [written(json.dumps(scenario.written), "job.json"), written(trace_text([*events, step(1, 0, now_us)]))]
    found = planner.diagnose(files)
    assert found.runs[0].ratio == pytest.approx(1.7) and found.causes[0].cause == cause
