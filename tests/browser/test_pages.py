import gzip
import json
import tomllib
from pathlib import Path

import pytest
from driving import (
    CONFIG,
    LAYOUT_FAULTS,
    TABS,
    bars,
    choose,
    control,
    expect,
    follow,
    redrawn,
    run,
    times,
    type_keys,
    upload,
    visit,
)

import planner

thorough = pytest.mark.thorough


def test_a_changed_control_changes_the_figures_to_the_numbers_of_the_command(page, site, cli):
    visit(page, site)
    assert bars(page, "time") == times(run(cli, "composer-2.5"))
    choose(page, "layout.expert_shard", "64")
    choose(page, "training.seq_len", "65,536")
    result = run(cli, "composer-2.5", "layout.expert_shard=64", "training.seq_len=65536")
    assert bars(page, "time") == times(result)
    assert sorted(bars(page, "memory")) == sorted(result["memory"]["breakdown_gib"].values())
    expect(page.locator("#card-step .value")).to_have_text(f"{result['step']['time_s']:.1f} s")
    expect(page.locator("#card-memory")).to_contain_text(f"needs {result['memory']['needed_gib']:.1f} of")
    expect(page.locator("#plot-time")).to_contain_text(f"{result['step']['breakdown_s']['compute']:.1f} s")


@thorough
def test_an_illegal_combination_gives_the_commands_message_and_keeps_the_view(page, site, cli):
    visit(page, site)
    choose(page, "training.micro_batch", "2")
    good = bars(page, "time")
    choose(page, "cluster.system", "h100 △")
    assert f"error: {page.inner_text('#problem')}\n" == cli("run", "composer-2.5", "--set", "cluster.system=h100")[2]
    follow(page, "Network")
    follow(page, "Overview")
    assert bars(page, "time") == good
    choose(page, "training.precision", "fp8")
    expect(page.locator("#problem")).to_have_count(0)
    expect(page.locator("#card-memory .value")).to_have_text("Does not fit")


@thorough
def test_an_error_can_be_undone_or_repaired_with_one_click(page, site, cli):
    visit(page, site)
    choose(page, "cluster.gpus", "128 △")
    follow(page, "Back to it")
    expect(control(page, "cluster.gpus")).to_have_text("512")
    choose(page, "cluster.gpus", "1,024 △")
    follow(page, "Set micro_batch = 2")
    type_keys(page, "training.seq_len=-1")
    expect(page.locator("#problem")).to_contain_text("training.seq_len = -1")
    type_keys(page, "")
    expect(page.locator("#problem")).to_have_count(0)
    assert bars(page, "time") == times(run(cli, "composer-2.5", "cluster.gpus=1024", "training.micro_batch=2"))


@thorough
def test_an_address_restores_the_state_on_another_server(page, site, serve):
    visit(page, site + "?scenario=one-node")
    choose(page, "layout.ep", "1")
    upload(page, "tiny.json", json.dumps(CONFIG))
    follow(page, "Pin as baseline")
    type_keys(page, "stack.loss=full")
    expect(page.locator("#differences")).to_contain_text("stack.loss")
    expect(page.locator("#card-memory .change")).to_contain_text("worse")
    follow(page, "Mesh")
    expect(page.locator("#mesh-grid")).to_contain_text("This model is dense")
    seen = page.inner_text("#app")
    with serve() as other:
        visit(page, page.url.replace(site, other))
        expect(page.locator("#app")).to_have_text(seen, use_inner_text=True)
        expect(control(page, "others")).to_have_value("stack.loss=full")
        page.goto("about:blank")
    assert "tiny on 8 × b300" in seen and "Groups in the racks" in seen


@thorough
def test_the_back_button_undoes_a_change(page, site):
    visit(page, site + "?scenario=one-node")
    before = bars(page, "time")
    choose(page, "training.recompute", "full")
    assert bars(page, "time") != before
    with redrawn(page):
        page.go_back()
    assert bars(page, "time") == before
    expect(control(page, "training.recompute")).to_have_text("none")


@thorough
def test_a_bad_upload_gives_a_message_and_no_upload_names_a_file(page, site, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    visit(page, site + "?scenario=one-node")
    before = bars(page, "time")
    upload(page, "job.toml", "model = ")
    expect(page.locator("#problem")).to_contain_text("job.toml: Invalid value")
    upload(page, "job.toml", f'extends = "one-node"\nlayout.ep = 1\nmodel = "{tmp_path}/config.json"')
    expect(page.locator("#problem")).to_contain_text("this page reads no paths")
    assert bars(page, "time") == before
    visit(page, f"{site}?scenario=one-node&layout.ep=1&model={tmp_path}/config.json")
    expect(page.locator("#problem")).to_contain_text("this page reads no paths")


@thorough
def test_uploaded_measurements_are_diagnosed_as_on_the_command_line(page, site, cli):
    slow = planner.simulate(planner.load("one-node", {"cluster.host_speed": 0.1})).step
    Path("runs.jsonl").write_text(json.dumps({"scenario": "one-node", "measured": {"step_time_s": slow.time_s}}))
    spans = [("kernel", kind, slow.kernels_s[kind]) for kind in ("gemm", "attention")]
    spans += [("kernel", "grouped_gemm", slow.kernels_s["experts"]), ("kernel", "norm", slow.kernels_s["memory_bound"])]
    events, now_us = [{"ph": "X", "name": "ProfilerStep#1", "ts": 0, "dur": slow.time_s * 1e6}], 0
    for category, name, time_s in spans:
        events.append({"ph": "X", "cat": category, "name": name, "ts": now_us, "dur": time_s * 1e6})
        now_us += time_s * 1e6
    Path("rank0.json.gz").write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))

    visit(page, site + "?view=diagnosis")
    expect(page.locator("#refused")).to_contain_text("Upload a run's script and log")
    with redrawn(page):
        page.set_input_files("#upload input", ["runs.jsonl", "rank0.json.gz"])
    expect(page.locator("#plot-trace-0 .barlayer")).to_be_visible()
    expect(page.locator("#card-diagnosis-cause .value")).to_have_text("host")
    answer = json.loads(cli("diagnose", "runs.jsonl", "rank0.json.gz", "--json")[1])
    assert bars(page, "trace-0") == pytest.approx(list(answer["traces"][0]["measured_s"].values()))
    assert page.evaluate(LAYOUT_FAULTS) == []

    upload(page, "runs.jsonl", json.dumps({"scenario": str(Path("job.toml").absolute()), "measured": {}}))
    expect(page.locator("#problem")).to_contain_text("this page reads no paths")
    visit(page, site + "?view=diagnosis&measured=0123")
    expect(page.locator("#refused")).to_contain_text("Upload the files again")


@thorough
def test_a_file_from_the_command_line_may_name_files(page, serve, cli, tmp_path):
    Path("tiny.json").write_text(json.dumps(CONFIG))
    Path("job.toml").write_text('extends = "one-node"\nlayout.ep = 1\nmodel = "tiny.json"')
    with serve("job.toml", folder=tmp_path) as address:
        visit(page, address)
        choose(page, "model", "qwen3-0.6b")
        choose(page, "model", "tiny")
        assert bars(page, "time") == times(run(cli, "job.toml"))
        page.goto("about:blank")


@thorough
@thorough
@pytest.mark.parametrize("name", ["<script>alert(1)</script>", "</script><img src=x onerror=alert(1)>"])
def test_a_name_stays_text(page, site, tmp_path, name):
    visit(page, site)
    scenario = {"extends": "one-node", "model": {"name": name, "layers": 3}, "about": {"description": name}}
    upload(page, "<script>.json", json.dumps(scenario))
    expect(control(page, "scenario")).to_have_text("<script>.json")
    expect(page.locator("h1")).to_have_text(f"{name} on 8 × b300")
    with page.expect_download() as download:
        page.get_by_role("link", name="Report").click()
    download.value.save_as(tmp_path / "report.html")
    visit(page, (tmp_path / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text(f"{name} on 8 × b300")
    assert page.title().startswith(name) and page.locator("img").count() == 0


@thorough
def test_a_search_shows_progress_and_a_click_loads_that_layout(page, site):
    visit(page, site + "?scenario=one-node&view=search&search.budget=12")
    page.get_by_role("button", name="Run a search").click()
    expect(page.locator("progress")).to_be_visible()
    points = page.locator("#plot-search .scatterlayer .trace:first-child .point")
    points.first.scroll_into_view_if_needed()
    assert page.evaluate(LAYOUT_FAULTS) == []
    page.evaluate("document.getElementById('plot-search').on('plotly_hover', (e) => { window.at = e.points[0]; })")
    points.last.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text("tokens/s/GPU")
    memory, speed = page.evaluate("[at.x, at.y]")
    with redrawn(page):
        points.last.click(force=True)
    expect(page.locator("#later:not([aria-busy]) #plot-search")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="↓ Scenario").click()
    loaded = planner.simulate(planner.load(tomllib.loads(download.value.path().read_text())))
    assert (loaded.memory.needed_gib, loaded.step.tokens_per_s_per_gpu) == (memory, speed)


@thorough
def test_advice_loads_and_launch_settings_are_the_commands(page, site, cli):
    visit(page, site + "?scenario=one-node&training.recompute=full")
    promised = page.locator("#advice tbody tr").first.locator("td").nth(1).inner_text()
    assert promised != page.inner_text("#card-step .value")
    follow(page, "Load")
    expect(page.locator("#card-step .value")).to_have_text(promised)
    visit(page, site + "?scenario=one-node&view=launch")
    with page.expect_download() as download:
        page.locator("#launch-pytorch a").click()
    assert download.value.path().read_text() == cli("export", "one-node", "--to", "pytorch")[1]


@thorough
def test_the_timeline_follows_a_change(page, site, cli):
    visit(page, site + "?scenario=one-node&view=timeline")
    expect(page.locator("#plot-streams")).to_be_visible()
    choose(page, "training.recompute", "full")
    expect(page.locator("#later[aria-busy]")).to_have_count(0)
    end = page.evaluate("document.getElementById('plot-streams').layout.xaxis.range[1]")
    assert end == run(cli, "one-node", "training.recompute=full")["step"]["time_s"]


@thorough
def test_the_timeline_zooms_and_names_an_op(page, site):
    visit(page, site + "?scenario=composer-2.5-256k&view=timeline")
    expect(page.locator("#later[aria-busy]")).to_have_count(0)
    area = page.locator("#plot-streams .nsewdrag")
    area.scroll_into_view_if_needed()
    box, (_, end) = area.bounding_box(), page.evaluate("document.getElementById('plot-streams').layout.xaxis.range")
    rows = page.locator("#plot-streams .ytick").count()
    compute = box["y"] + 1.5 * box["height"] / rows
    page.mouse.move(box["x"] + 20, compute)
    page.mouse.down()
    page.mouse.move(box["x"] + 50, compute, steps=3)
    page.mouse.up()
    page.wait_for_function(f"document.getElementById('plot-streams').layout.xaxis.range[1] < {end / 10}")
    page.mouse.move(box["x"] + 300, compute, steps=3)
    expect(page.locator("#plot-streams .hovertext")).to_contain_text("attention: ")


@thorough
def test_the_plan_tab_draws_the_commands_programme(page, site, cli):
    visit(page, site + "?view=plan")
    expect(page.locator("#refused")).to_contain_text("A plan needs a length")
    choose(page, "scenario", "composer-2.5-programme")
    expect(page.locator("#plot-split-3 .scatterlayer")).to_be_visible()
    planned = json.loads(cli("plan", "composer-2.5-programme", "--json")[1])
    assert sum(bars(page, "calendar")) == pytest.approx(planned["days_p50"])
    assert page.evaluate(LAYOUT_FAULTS) == []
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, page.url)
    assert [fault for fault in page.evaluate(LAYOUT_FAULTS) if fault.startswith("plot-")] == []


@pytest.mark.parametrize("width", [1280, 1920])
@thorough
def test_nothing_is_clipped_or_overlaps(page, site, width):
    page.set_viewport_size({"width": width, "height": 900})
    visit(page, site + "?training.tokens=15T")
    for tab in TABS:
        follow(page, tab)
        expect(page.locator("#later[aria-busy]")).to_have_count(0)
        expect(page.locator(".panel").first).to_be_visible()
        assert page.evaluate(LAYOUT_FAULTS) == [], tab


@thorough
@pytest.mark.parametrize(
    "words",
    [
        "run composer-2.5 --set layout.pp=4 --set layout.expert_shard=16",
        "search one-node --budget 4",
        "size one-node --budget 3 --set model.layers=3 --set search.pp=1 --set search.tp=1",
        "sweep one-node --over cluster.gpus=8,16,32 --over training.micro_batch=1,8",
        "compare one-node --over cluster.system=b300,a100-80gb",
        "sensitivity one-node --versus cluster.system=gb300",
        "validate runs.jsonl",
        "plan composer-2.5-programme",
        "inference kimi-k2.5-serving",
    ],
)
def test_a_report_draws_with_the_network_blocked(page, cli, words):
    measured = {"scenario": {"extends": "one-node"}, "measured": {"step_time_s": 2, "allocated_gib": 90}}
    Path("runs.jsonl").write_text(json.dumps(measured))
    assert cli(*words.split(), "--report", "out.html")[0] == 0
    page.route(lambda address: not address.startswith("file:"), lambda route: route.abort())
    visit(page, Path("out.html").absolute().as_uri())
    plots = page.locator(".plot")
    assert plots.count() >= 2 and plots.filter(has=page.locator(".trace, .hm image")).count() == plots.count()
    assert page.evaluate(LAYOUT_FAULTS) == []


def tornado(page):
    """The cost chart's rows, each with its label and the lengths of its low and its high bar."""
    expect(page.locator("#later[aria-busy]")).to_have_count(0)
    script = "({data, layout}) => layout.yaxis.ticktext.map((label, row) => [label, data[0].x[row], data[1].x[row]])"
    return page.locator("#plot-tornado").evaluate(script)


def largest_factors(cli, *words):
    factors = json.loads(cli("sensitivity", "one-node", "--json", *words)[1])["factors"]
    return [[one["key"], 100 * one["effect_low"], 100 * one["effect_high"]] for one in factors[:5]]


@thorough
def test_the_tornado_follows_a_change_and_then_a_pinned_baseline(page, site, cli):
    visit(page, site + "?scenario=one-node&view=sensitivity")
    before = tornado(page)
    choose(page, "training.seq_len", "4,096")
    assert before[:5] != tornado(page)[:5] == largest_factors(cli, "--seq-len", 4096)
    follow(page, "Pin as baseline")
    choose(page, "cluster.system", "b200")
    expected = largest_factors(cli, "--seq-len", 4096, "--versus", "cluster.system=b200")
    assert [[label.split()[0], *ends] for label, *ends in tornado(page)[:5]] == expected
    expect(page.locator("#card-sensitivity-break-even")).to_contain_text("a GPU-hour for b200")
    assert page.evaluate(LAYOUT_FAULTS) == []


@thorough
def test_stop_shows_the_best_so_far_and_a_finished_search_loads_a_targets_layout(page, site):
    visit(page, site + "?scenario=composer-2.5&view=search")
    page.get_by_role("button", name="Run a search").click()
    expect(page.locator("#progress")).to_contain_text("best so far")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#verdict h3")).to_contain_text("Interrupted. The best so far")
    expect(page.get_by_role("button", name="Run a search")).to_be_visible()

    visit(page, site + "?scenario=one-node&view=search&search.pp=1&search.tp=1&search.cp=1")
    page.get_by_role("button", name="Run a search").click()
    row = page.locator("#launchable tr", has_text="megatron")
    step = row.locator("td").nth(2).inner_text()
    assert page.evaluate(LAYOUT_FAULTS) == []
    with redrawn(page):
        row.get_by_role("link", name="Load").click()
    expect(page.locator("#card-step .value")).to_have_text(step)
