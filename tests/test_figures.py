import json
from itertools import combinations, pairwise

import numpy as np
import pytest

import planner
from planner.spec.loading.scenario import read_scenario
from planner.studies.common.legal_values import choices
from planner.studies.step.details import step_details, step_timeline
from planner.studies.sweeps.sweep import sweep
from planner.views.dashboard.menus import KEYS
from planner.views.figures import colours, headline
from planner.views.figures import sweep as sweep_figures
from planner.views.figures.tabs import all_tabs, timeline_tab

AUTO = {"layout.dense_shard": "auto", "layout.expert_shard": "auto"}
SMALL = {"model.layers": 4, "model.base": "moonlight-16b-a3b"}
JOBS = {
    "composer": ("composer-2.5", {}),
    "million": ("one-node", SMALL | {"cluster.gpus": 2**20, "training.global_batch": 2**21, "layout.dense_shard": 8}),
    "pipeline": (
        "one-node",
        SMALL | {"cluster.gpus": 128, "cluster.system": "gb200", "layout.pp": 4, "training.global_batch": 512},
    ),
    "one gpu": (
        "one-node",
        {"model": "qwen3-0.6b", "cluster.gpus": 1, "layout.cp": 1, "layout.ep": 1, "optimizer.name": "adamw"},
    ),
    "every rank": (
        "one-node",
        SMALL | {"training.global_batch": 16, "simulation": {"slow_gpus": {3: 0.5}, "unfolded": True}},
    ),
}


@pytest.fixture(scope="module")
def drawn():
    """For each job, its result and its panels by id."""
    by_job = {}
    for name, job in JOBS.items():
        result = planner.simulate(planner.load(*job))
        tabs = all_tabs(result, step_details(result.scenario))
        by_job[name] = result, {panel.id: panel for panels in tabs.values() for panel in panels}
    return by_job


def intervals(panel, row):
    """The start, end and words of each span in a row of a timeline."""
    (trace,) = [trace for trace in panel.figure["data"] if trace.get("name") == row]
    return [(*ends, words) for ends, words in zip(pairwise(trace["x"]), trace["text"][0], strict=True) if words]


@pytest.mark.parametrize("job", JOBS)
def test_plotly_accepts_every_figure_and_every_axis_says_what_it_is(drawn, job):
    import plotly.graph_objects as go

    figures = [panel.figure for panel in drawn[job][1].values() if panel.figure]
    assert len(figures) >= 7
    for figure in figures:
        json.dumps(figure, allow_nan=False)
        short = [
            {k: v[:2] if isinstance(v, list) and k != "colorscale" else v for k, v in t.items()} for t in figure["data"]
        ]
        go.Figure(short, figure["layout"] | {"template": {}})
        for name, axis in figure["layout"].items():
            if name[1:5] == "axis":
                assert axis["title"]["text"] or "ticktext" in axis or not axis["showticklabels"]


def test_the_bars_are_the_numbers_of_the_result(drawn):
    result, panels = drawn["composer"]
    tree, (time,), (memory,) = result.to_dict(), panels["time"].figure["data"], panels["memory"].figure["data"]
    labels = panels["time"].figure["layout"]["yaxis"]["ticktext"]
    names = [label.removeprefix("exposed ").replace("slowest GPU", "slowest_gpu") for label in labels]
    assert dict(zip(names, time["x"], strict=True)) == {k: s for k, s in tree["step"]["breakdown_s"].items() if s}
    assert memory["base"][-1] + memory["x"][-1] == pytest.approx(tree["memory"]["peak_gib"])
    lines = [shape["x0"] for shape in panels["memory"].figure["layout"]["shapes"]]
    assert lines == [tree["memory"]["needed_gib"], tree["memory"]["capacity_gib"]]


def test_the_timeline_accounts_for_the_whole_step(drawn):
    result, panels = drawn["composer"]
    spans = intervals(panels["streams"], "compute")
    assert sum(end - start for start, end, _ in spans) == pytest.approx(result.step.time_s, rel=5e-3)
    waits = sum(end - start for start, end, words in spans if words.startswith("wait: ep"))
    assert waits == pytest.approx(result.step.breakdown_s["ep"], rel=0.05)


def test_each_stage_starts_after_the_one_before_and_shows_every_forward_pass(drawn):
    result, panels = drawn["pipeline"]
    rows = [intervals(panels["streams"], f"stage {stage}") for stage in range(4)]
    forwards = [[span for span in row if span[2].startswith("forward")] for row in rows]
    assert [len(passes) for passes in forwards] == [result.mesh.microbatches] * 4
    assert all(early[0][1] <= late[0][0] for early, late in pairwise(forwards))


def test_a_stages_compute_stream_is_busy_through_its_repeated_passes(drawn):
    result, panels = drawn["pipeline"]
    rows = (intervals(panels["streams"], row) for row in ("compute", f"stage {result.memory.stage}"))
    stream, stage = (sum(end - start for start, end, _ in row) for row in rows)
    assert result.mesh.microbatches > 2 and stream == pytest.approx(stage, rel=0.01)


def span_colours(panel, row):
    """The colour of each span in a row of a timeline."""
    (trace,) = [trace for trace in panel.figure["data"] if trace.get("name") == row]
    return [trace["colorscale"][4 * (shade // 2)][1] for shade in trace["z"][0] if shade is not None]


def test_a_stage_that_is_done_is_drawn_idle_to_the_end_of_the_step(drawn):
    result, panels = drawn["pipeline"]
    for stage in range(4):
        spans = intervals(panels["streams"], f"stage {stage}")
        assert sum(end - start for start, end, _ in spans) == pytest.approx(result.step.time_s, rel=1e-3)
    last = zip(spans, span_colours(panels["streams"], "stage 3"), strict=True)
    assert {colour for (*_, words), colour in last if "other ranks" in words} == {colours.TIME["bubble"]}


def test_the_optimizers_transfers_have_its_colour(drawn):
    _, panels = drawn["composer"]
    found = span_colours(panels["streams"], "optimizer") + span_colours(panels["update"], "all-to-all")
    assert set(found) == {colours.TIME["optimizer"]}


@pytest.mark.parametrize("job", ["composer", "one gpu"])
def test_memory_over_the_step_keeps_its_peak(drawn, job):
    result, panels = drawn[job]
    stacked = np.sum([trace["y"] for trace in panels["memory-over-time"].figure["data"]], axis=0)
    assert stacked.max() == pytest.approx(result.memory.allocated_gib, rel=0.02) and len(stacked) < 1000


def test_a_step_that_is_too_long_to_record_gets_a_message_in_place_of_its_timeline(drawn):
    result, _ = drawn["one gpu"]
    too_long = planner.load("one-node", SMALL | {"training.global_batch": 2**21})
    (panel,) = timeline_tab(result, step_timeline(too_long))
    assert panel.figure is None and "too long to draw" in panel.caption and "a smaller batch" in panel.caption


def test_all_to_all_is_seen_to_overlap_newton_schulz(drawn):
    result, panels = drawn["composer"]
    work, wire = (intervals(panels["update"], row) for row in ("Newton-Schulz", "all-to-all"))
    sent_ms = sum(end - start for start, end, _ in wire)
    assert sent_ms == pytest.approx(1000 * result.optimizer.communication_s, rel=0.01)
    assert sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in work for b in wire) > 0.7 * sent_ms


def test_each_shard_width_has_the_time_of_a_whole_simulation(drawn):
    figure = drawn["composer"][1]["widths"].figure
    times = dict(zip(figure["data"][0]["x"], figure["data"][0]["y"], strict=True))
    assert list(times) == [1, 2, 4, 8, 16, 32, 64] and figure["layout"]["shapes"][0]["y0"] == 0.2
    for width in (8, 64):
        assert (
            times[width]
            == planner.simulate(planner.load("composer-2.5", {"layout.expert_shard": width})).optimizer.time_s
        )


def test_cp_2_and_ep_8_take_8_gpus_and_not_16(drawn):
    panel = drawn["composer"][1]["smallest"]
    assert panel.title == "CP=2 and EP=8 on 8 GPUs, not 16"
    letters = ["".join(trace["text"][0]) for trace in panel.figure["data"]]
    assert letters == ["AABBCCDD", "A" * 8, "AABBCCDDEEFFGGHH", "AB" * 8]


def test_a_dense_replica_is_a_rack_and_an_expert_replica_eight(drawn):
    panels = drawn["composer"][1]
    dense, experts = (np.array(trace["z"]) == 0 for trace in panels["replicas"].figure["data"])
    assert dense.tolist() == [[True] + [False] * 15] * 4 and experts.tolist() == [[True] * 8 + [False] * 8] * 4
    expert_shard = panels["groups"].figure["data"][-1]
    first = [words for row in expert_shard["hovertext"] for words in row if words.endswith("group 0")]
    assert sorted(int(words.split()[1].rstrip(",")) for words in first) == list(range(0, 128, 8))


def test_a_million_gpus_make_small_figures(drawn):
    panels = drawn["million"][1]
    assert all(len(json.dumps(panels[name].figure)) < 150_000 for name in ("groups", "replicas"))
    assert "to 1,048,575" in panels["replicas"].figure["data"][0]["hovertext"][-1][-1]


def test_cards_compare_with_a_baseline_in_the_right_direction():
    slow, fast = (
        planner.simulate(planner.load("one-node", SMALL | {"training.recompute": r})) for r in ("full", "none")
    )
    cards = {card.id: card for card in headline.cards(slow, fast)}
    assert cards["step"].change == f"+{100 * (slow.step.time_s - fast.step.time_s) / fast.step.time_s:.1f}%"
    assert [cards[name].trend for name in ("memory", "step", "speed", "optimizer")] == ["good", "bad", "bad", ""]
    assert headline.differences_panel(slow, fast).table.rows[0] == ["training.recompute", "none", "full", ""]


def test_a_heat_map_has_each_point_in_its_place():
    found = sweep("one-node", {"training.micro_batch": [1, 2], "layout.ep": [2, 7, 8]}, SMALL)
    fitting, others = sweep_figures.sections(found)["Heat maps"][0].figure["data"]
    alone = planner.simulate(planner.load("one-node", SMALL | {"training.micro_batch": 1, "layout.ep": 8}))
    assert fitting["z"][0][2] == alone.step.tokens_per_s_per_gpu
    assert others["text"] == [["", "illegal", ""]] * 2


def test_a_heat_map_does_not_spread_a_small_difference_over_its_whole_scale():
    found = sweep("one-node", {"cluster.usd_per_gpu_hour": [5, 5.01], "stack.loss": ["fused", "full"]}, SMALL)
    (trace,) = next(p for p in sweep_figures.sections(found)["Heat maps"] if p.title == "Optimizer step").figure["data"]
    assert trace["zmin"] < 0.96 * trace["z"][0][0] and trace["zmax"] > 1.04 * trace["z"][0][0]


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
COLOUR_VISION = {
    "usual": np.eye(3),
    "protanopia": [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    "deuteranopia": [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.01182, 0.04294, 0.968881]],
    "tritanopia": [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.3039]],
}
XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def cielab(colour, vision_matrix):
    """A colour as it is seen, in a space where distance is perceived difference."""
    rgb = np.array(list(bytes.fromhex(colour[1:]))) / 255
    seen = np.clip(vision_matrix @ np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92), 0, 1)
    x, y, z = np.cbrt(XYZ @ seen / XYZ.sum(axis=1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("vision", COLOUR_VISION)
def test_colours_in_one_figure_stay_distinct_with_colour_blindness(vision):
    for palette in (colours.TIME.values(), colours.MEMORY.values(), colours.SERIES):
        seen = {colour: cielab(colour, COLOUR_VISION[vision]) for colour in palette}
        apart = {(a, b): np.linalg.norm(seen[a] - seen[b]) for a, b in combinations(palette, 2)}
        assert {pair: round(gap) for pair, gap in apart.items() if gap < 12} == {}


@pytest.mark.parametrize("start", [("composer-2.5", {}), ("composer-2.5-h100", {"layout.mesh": "shared"} | AUTO)])
def test_a_value_is_offered_as_legal_exactly_when_it_loads(start):
    scenario = read_scenario(*start)
    for key in KEYS:
        for value, legal in choices(scenario, key):
            try:
                loads = bool(planner.load(scenario.written, {key: "auto" if value is None else value}))
            except planner.ScenarioError:
                loads = False
            assert legal == loads, (key, value)


def test_values_that_no_layout_allows_are_not_offered():
    scenario = read_scenario("composer-2.5-h100")
    assert [choice.value for choice in choices(scenario, "training.precision")] == ["bf16", "fp16", "fp8", "fp8-block"]
    assert [choice.value for choice in choices(scenario, "layout.ep")] == [2**n for n in range(8)]
