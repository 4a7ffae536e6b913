"""What a timeline says of each span, and which shard widths fit."""

import re
from collections import Counter
from itertools import pairwise

import pytest
from jobs import DENSE, MOE, changed, small

import planner
from planner.engine.record import MAIN
from planner.sim.lanes import LAYER_STREAM, PASS_STREAM
from planner.sim.timeline import timeline
from planner.studies.step.optimizer_study import study_optimizer
from planner.views.figures.exposure import Exposure, waits_for_sends
from planner.views.figures.optimizer import shard_widths_panel
from planner.views.trace import chrome_trace


@pytest.mark.parametrize(
    "layout",
    [{"vpp": 2}, {"schedule": "dualpipe"}, {"schedule": "zero-bubble"}, {"microbatches_per_flush": 2}],
    ids=str,
)
def test_every_pass_of_every_microbatch_is_named_once(layout):
    job = small(MOE, layout={"pp": 2, "ep": 4} | layout, training__global_batch=32, stack__ep_overlap=True)
    named = Counter()
    for lane in timeline(job):
        for span in lane.record.spans:
            if span.stream == PASS_STREAM and "weights" not in span.name:
                for name, where in zip(span.name.split(" + "), span.where.split(" + "), strict=True):
                    named[name.split()[0], *where.split(", microbatch ")] += 1
    chunks = ["embedding to layer 3", "layer 4 to head"]
    if "vpp" in layout:
        chunks = ["embedding to layer 1", "layer 2 to layer 3", "layer 4 to layer 5", "layer 6 to head"]
    assert named == {(way, chunk, str(n)): 1 for way in ("forward", "backward") for chunk in chunks for n in range(4)}


def test_paired_passes_pair_layers_with_layers_and_run_the_ends_alone():
    stack = {"name": "megatron", "ep_overlap": True}
    lanes = timeline(small(MOE, layout={"pp": 2, "vpp": 2, "ep": 4}, training__global_batch=32, stack=stack))
    names = {span.name for lane in lanes for span in lane.record.spans if span.stream == LAYER_STREAM}
    pairs = [name.split(" + ") for name in names if " + " in name]
    assert ["layer 6", "layer 3"] in pairs and ["layer 0", "layer 5"] in pairs
    assert all(block.startswith("layer") for pair in pairs for block in pair)


def test_fsdps_gathers_and_reduce_scatters_take_turns_on_their_communicator():
    (lane,) = timeline(small(DENSE, layout={"sharding": "fsdp"}, cluster__network="tcp"))
    spans = [span for span in lane.record.spans if span.stream in ("gather", "reduce-scatter")]
    spans.sort(key=lambda span: span.start_s)
    assert len({span.stream for span in spans}) == 2
    assert all(one.start_s + one.seconds <= after.start_s + 1e-9 for one, after in pairwise(spans))


def test_an_op_is_named_for_its_layer_though_like_stages_share_a_recording():
    """Only layer 0 is dense, and each stage's attention kernels go through its layers and then back."""
    lanes = timeline(small(MOE, layout={"pp": 4}, training__global_batch=4))
    for stage, lane in enumerate(lanes):
        ops = sorted((span for span in lane.record.spans if span.stream == MAIN), key=lambda span: span.start_s)
        attention = list(dict.fromkeys(span.where for span in ops if span.name.startswith("attention")))
        first, second = f"layer {2 * stage}", f"layer {2 * stage + 1}"
        order = [(first, "forward"), (second, "forward"), (second, "backward"), (first, "backward")]
        assert attention == [f"{layer}, {way}, microbatch 0" for layer, way in order]
    routed = {span.where.split(",")[0] for span in lanes[0].record.spans if "router" in span.name}
    assert routed == {"layer 1"}
    events = chrome_trace(lanes)["traceEvents"]
    assert {"in": "layer 7, backward, microbatch 0"} in [event.get("args") for event in events]
    assert any(span.stream == LAYER_STREAM and span.name == "head" for span in lanes[-1].record.spans)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_exposed_parts_of_transfers_add_up_to_the_breakdown(overlap):
    job = small(MOE, layout__ep=16, training__global_batch=16, stack__ep_overlap=overlap, stack__dp_overlap=overlap)
    result = changed(job, {"stack.tuning.arrival_skew_us": 0})
    (lane,) = timeline(result.scenario)
    exposure = Exposure(lane.record.spans)
    transfers = [span for span in lane.record.spans if exposure.exposed_s(span) is not None]
    exposed_s = sum(exposure.exposed_s(span) for span in transfers if span.account == "ep")
    assert exposed_s == pytest.approx(result.step.breakdown_s["ep"])
    gathers = {exposure.in_words(span) for span in transfers if span.name.endswith("gather")}
    assert ("hidden" in gathers) if overlap else (gathers == {"exposed"})


def test_a_send_is_exposed_where_the_next_stage_waits_for_it():
    job = small(DENSE, layout={"pp": 2, "vpp": 2, "sharding": "ddp"}, training__global_batch=64)
    first, second = (lane.record.spans for lane in timeline(job))
    exposure = Exposure(first, waits_for_sends(second))
    sends = [span for span in first if span.stream.startswith("pp ")]
    assert exposure.in_words(sends[0]) == "exposed" and "hidden" in map(exposure.in_words, sends)
    waited_s = sum(span.seconds for span in second if span.name == "wait: pp")
    assert sum(map(exposure.exposed_s, sends)) == pytest.approx(waited_s)


def test_the_shard_widths_that_do_not_fit_are_marked():
    result = planner.simulate(planner.load("composer-2.5"))
    panel = shard_widths_panel(result, study_optimizer(result.scenario).by_expert_shard)
    curve, _, marked = panel.figure["data"]
    too_large = [width for width in curve["x"] if not changed(result.scenario, {"layout.expert_shard": width}).fits]
    assert marked["x"] == too_large and 0 < len(too_large) < len(curve["x"])
    assert all(re.search(r"needs [\d,.]+ GiB, and does not fit", words) for words in marked["hovertext"])
