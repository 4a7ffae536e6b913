"""The page never shows a stale or wrong answer without saying so, loses no work, and has no dead end."""

import json
import re
import tomllib
from pathlib import Path
from urllib.parse import quote

import pytest
from driving import (
    CONFIG,
    LAYOUT_FAULTS,
    choose,
    control,
    double_click,
    downloaded,
    expect,
    follow,
    redrawn,
    type_keys,
    upload,
    visit,
)

import planner

pytestmark = pytest.mark.thorough

SMALL = "?scenario=one-node&model.layers=3"
PROGRAMME = """
extends = "one-node"
about.description = "Moonlight on B300"
model.layers = 3
failures.trials = 10
[[phase]]
name = "pretraining"
training.tokens = "100B"
[[phase]]
name = "sft"
training = { tokens = "1B", global_batch = 4, micro_batch = 1 }
"""
SERVED = 'model = "qwen3-0.6b"\ncluster.system = "h100"\ninference.input_len = 1024'


def warnings(page):
    notes = page.locator("header .lead p").all_text_contents()
    return [note.removeprefix("Warning ") for note in notes if note.startswith("Warning ")]


def is_dimmed(page):
    return page.locator("header.answer").evaluate("(header) => getComputedStyle(header).opacity < 1")


def open_programme(page, site):
    visit(page, site + "?scenario=one-node&view=plan")
    upload(page, "job.toml", PROGRAMME)
    return tomllib.loads(PROGRAMME)


def test_plan_has_the_terminals_warnings_its_own_cards_and_a_baseline_with_failures(page, site):
    programme = open_programme(page, site)
    before = planner.plan(programme)
    follow(page, "Pin as baseline")
    choose(page, "training.tokens", "1.00T")
    choose(page, "cluster.system", "b200")
    after = planner.plan(programme, {"training.tokens": "1T", "cluster.system": "b200"})
    assert "does not reach" in after.warnings[0] and after.warnings[0] in warnings(page)
    expect(page.locator("#card-days .change")).to_have_text(f"{after.days_p50 / before.days_p50 - 1:+.1%}, worse")
    expect(page.locator("#card-step")).to_have_count(0)
    expect(page.locator("#differences")).to_contain_text("cluster.system")
    name, report = downloaded(page, page.get_by_role("link", name="Report"))
    assert name == "plan.html" and "Against the baseline" in report
    assert "Moonlight on B300" not in report + page.content()


def test_a_saved_programme_takes_a_new_price_as_its_original_does(page, site):
    programme = open_programme(page, site)
    saved = tomllib.loads(downloaded(page, page.get_by_role("link", name="↓ Scenario"))[1])
    saved["cluster"]["usd_per_gpu_hour"] = 3
    assert planner.plan(saved).cost_usd == planner.plan(programme, {"cluster.usd_per_gpu_hour": 3}).cost_usd


def test_a_phase_has_controls_and_one_link_mends_every_phase(page, site):
    programme = open_programme(page, site)
    choose(page, "cluster.gpus", "16 △")
    expect(page.locator("#problem")).to_contain_text("phase sft: training.global_batch = 4")
    follow(page, "Set sft: cp = 4")
    choose(page, "focus", "sft")
    expect(control(page, "layout.cp")).to_have_text("4")
    choose(page, "training.tokens", "10.0B")
    changes = {"cluster.gpus": 16, "phase.sft.layout.cp": 4, "phase.sft.training.tokens": "10B"}
    calendar = page.evaluate("document.getElementById('plot-calendar').data[0].x")
    assert sum(calendar) == pytest.approx(planner.plan(programme, changes).days_p50)


def test_rl_has_controls_of_its_own(page, site):
    visit(page, site + SMALL + "&view=plan&cluster.gpus=16&rl.tasks=1000&rl.turns=2&failures.per_thousand_node_days=0")
    expect(control(page, "training.tokens")).to_be_hidden()
    before = page.inner_text("#card-cost .value")
    choose(page, "rl.rollouts_per_task", "64")
    assert "rl.rollouts_per_task=64" in page.url and page.inner_text("#card-cost .value") != before
    row = page.locator("#later:not([aria-busy]) #modes-0 tbody tr").last
    step = row.locator("td").nth(3).inner_text()
    assert page.evaluate(LAYOUT_FAULTS) == []
    with redrawn(page):
        row.get_by_role("link", name="Load").click()
    expect(control(page, "rl.mode")).to_have_text("sync")
    expect(control(page, "rl.colocated")).to_have_text("true")
    expect(page.locator("#calendar tbody")).to_contain_text(step)


def test_serving_has_its_own_controls_and_rules_and_the_terminals_warnings(page, site):
    visit(page, site + "?scenario=one-node&view=serving&layout.ep=7")
    expect(page.locator("#problem")).to_have_count(0)
    expect(control(page, "layout.ep")).to_be_hidden()
    expect(control(page, "others")).to_have_value("layout.ep=7")
    follow(page, "Pin as baseline")
    choose(page, "inference.precision", "bf16")
    serving = planner.inference("one-node", {"layout.ep": 7, "inference.precision": "bf16"})
    assert "No effect on serving" in serving.warnings[0] and warnings(page) == serving.warnings
    expect(page.locator("#card-prefill .value")).to_have_text(f"{serving.prefill_tokens_per_s_per_gpu:,.0f}")
    expect(page.locator("#card-prefill .change")).to_contain_text("worse")
    cheapest = planner.search_inference("one-node", {"inference.precision": "bf16"}).best[0]
    expect(page.locator("#later:not([aria-busy]) #serving-ranking")).to_be_visible()
    follow(page, "Load")
    expect(page.locator("#card-decode .value")).to_have_text(f"{cheapest.decode_tokens_per_s_per_gpu:,.0f}")

    follow(page, "Overview")
    upload(page, "served.toml", SERVED)
    expect(page.locator("h1")).to_contain_text("qwen3-0.6b served on")
    _, saved = downloaded(page, page.get_by_role("link", name="↓ Scenario"))
    assert planner.inference(tomllib.loads(saved)).cost == planner.inference(tomllib.loads(SERVED)).cost
    follow(page, "Network")
    follow(page, "Open Serving")
    expect(page.locator("#problem")).to_have_count(0)


def test_a_job_that_does_not_fit_is_never_better_than_one_that_does(page, site):
    visit(page, f"{site}{SMALL}&training.micro_batch=1&cluster.memory_gib=8&baseline={quote(SMALL, safe='')}")
    expect(page.locator("#card-memory .change")).to_have_text("the baseline fits, worse")
    expect(page.locator(".change.good")).to_have_count(0)


@pytest.mark.parametrize(("view", "plot"), [("timeline", "streams"), ("optimizer", "update")])
def test_a_double_click_resets_a_zoom_to_this_scenarios_range(page, site, view, plot):
    chart = f"document.querySelector('[id^=plot-{plot}]')"
    visit(page, f"{site}{SMALL}&view={view}")
    expect(page.locator("#later[aria-busy]")).to_have_count(0)
    first = page.evaluate(f"{chart}.layout.xaxis.range[1]")
    type_keys(page, "model.layers=9")
    expect(page.locator("#later[aria-busy]")).to_have_count(0)
    end = page.evaluate(f"{chart}.layout.xaxis.range[1]")
    page.evaluate(f"Plotly.relayout({chart}, {{'xaxis.range': [0, {first / 2}]}}).then(() => null)")
    double_click(page, plot)
    page.wait_for_function(f"{chart}.layout.xaxis.range[1] != {first / 2}")
    assert page.evaluate(f"{chart}.layout.xaxis.range[1]") == end > first


def test_typed_keys_survive_a_click_and_a_typing_error(page, site):
    visit(page, site + "?scenario=one-node&view=network")
    box = control(page, "others")
    example = box.get_attribute("placeholder")
    box.fill(example)
    follow(page, "Optimizer")
    expect(page.locator("#problem")).to_have_count(0)
    assert example in page.url and "view=optimizer" in page.url
    box.fill("model.layers=3")
    follow(page, "Pin as baseline")
    expect(page.locator("#card-step .change")).to_have_text("no change")
    assert "&model.layers=3" in page.url and example not in page.url

    box.fill("model.layers=2")
    assert tomllib.loads(downloaded(page, page.get_by_role("link", name="↓ Scenario"))[1])["model"]["layers"] == 2

    type_keys(page, "model.layers=4 stack.los=full")
    follow(page, "Network")
    expect(page.locator("#problem")).to_contain_text("stack.los: unknown key")
    expect(box).to_have_value("model.layers=4 stack.los=full")
    type_keys(page, "model.layers=4 stack.loss=full")
    expect(page.locator("#problem")).to_have_count(0)
    assert "&model.layers=4&stack.loss=full" in page.url


def test_an_upload_stays_until_it_is_removed_and_reset_keeps_it_legal(page, site):
    visit(page, site + "?scenario=composer-2.5&view=network")
    upload(page, "generation_config.json", json.dumps({"bos_token_id": 1, "transformers_version": "4.50.0"}))
    expect(page.locator("#problem")).to_contain_text("generation_config.json: this is not a model's config")
    upload(page, "tiny.json", json.dumps(CONFIG))
    choose(page, "scenario", "one-node")
    follow(page, "Set ep = auto")
    choose(page, "training.recompute", "full")
    follow(page, "Reset")
    expect(page.locator("#problem")).to_have_count(0)
    expect(page.locator("h1")).to_have_text("tiny on 8 × b300")
    expect(control(page, "training.recompute")).to_have_text("none")
    follow(page, "Remove tiny.json (model)")
    expect(page.locator("h1")).to_have_text("moonlight-16b-a3b on 8 × b300")


def test_a_file_that_is_too_large_or_not_text_is_refused_in_the_browser(page, site):
    visit(page, site + SMALL + "&view=network")
    with Path("huge.log").open("wb") as file:
        file.truncate(80 * 10**6)
    Path("model.safetensors").write_bytes(b"\0")
    for name, message in {"huge.log": "80 MB is too large", "model.safetensors": "not a kind of file"}.items():
        page.set_input_files("#upload input", name)
        expect(page.locator("#failure")).to_contain_text(f"{name}: {message}")
        assert is_dimmed(page)
    choose(page, "training.recompute", "full")
    expect(page.locator("#failure")).to_be_hidden()
    expect(page.locator(".subtitle")).to_contain_text("recompute full")


def test_a_request_that_fails_dims_the_answer_and_loses_no_change(page, site):
    page.may_lose_requests = True
    visit(page, site + SMALL + "&view=network")
    page.route("**/tasks/**", lambda route: route.abort())
    control(page, "training.recompute").click()
    page.get_by_role("option", name="full", exact=True).click()
    expect(page.locator("#failure")).to_contain_text("The server does not answer")
    assert is_dimmed(page)
    again = page.get_by_role("button", name="Try again")
    again.wait_for()
    page.unroute("**/tasks/**")
    with redrawn(page):
        again.click()
    expect(page.locator(".subtitle")).to_contain_text("recompute full")
    assert not is_dimmed(page)


def test_after_a_lost_page_neither_a_search_nor_a_download_passes_the_old_answer_off_as_new(page, site):
    visit(page, site + SMALL + "&view=search&search.budget=1&search.pp=1&search.tp=1")
    expect(page.locator("#later[aria-busy]")).to_have_count(0)
    page.route(re.compile("/tasks/.*/page"), lambda route: route.fulfill(json={"failed": "No page."}), times=1)
    control(page, "training.recompute").click()
    page.get_by_role("option", name="full", exact=True).click()
    expect(page.locator("#failure")).to_contain_text("No page.")
    page.get_by_role("button", name="Run a search").click()
    assert is_dimmed(page)
    saved = tomllib.loads(downloaded(page, page.get_by_role("link", name="↓ Scenario"))[1])
    assert saved["training"]["recompute"] == "full"
    expect(page.locator("#failure")).to_be_hidden()


def test_a_search_outlives_a_failed_poll_and_a_change_of_tokens_and_is_in_the_report(page, site):
    page.may_lose_requests = True
    visit(page, site + SMALL + "&view=search&search.budget=6&search.pp=1&search.tp=1")
    lost = []

    def lose_the_reply(route):
        lost.append(route.fetch())
        route.abort()

    page.route(re.compile("/tasks/.*/search"), lose_the_reply, times=1)
    page.get_by_role("button", name="Run a search").click()
    expect(page.locator("#later:not([aria-busy]) #plot-search")).to_be_visible()
    expect(page.locator("#failure")).to_be_hidden()
    assert lost

    choose(page, "training.tokens", "1.00T")
    expect(page.locator("#later:not([aria-busy]) #plot-search")).to_be_visible()
    name, report = downloaded(page, page.get_by_role("link", name="Report"))
    assert name == "search.html" and "Speed against memory" in report and "for 1.00T tokens" in report
    follow(page, "Load")
    expect(control(page, "training.tokens")).to_have_text("1.00T")
    expect(page.locator("#later:not([aria-busy]) #verdict")).to_contain_text("and is the winner")


def test_a_search_from_an_illegal_layout_is_in_the_report(page, site):
    """Its budget is its own, or the server would show the search that it has kept from another test."""
    visit(page, site + SMALL + "&view=search&search.budget=2&search.pp=1&search.tp=1&layout.ep=7")
    page.get_by_role("button", name="Run a search").click()
    expect(page.locator("#later:not([aria-busy]) #plot-search")).to_be_visible()
    assert downloaded(page, page.get_by_role("link", name="Report"))[0] == "search.html"


def test_an_empty_plan_has_a_report_and_one_refusal_leaves_the_other_frameworks(page, site):
    visit(page, site + SMALL + "&view=plan&cluster.gpus=16&layout.sharding=ddp&layout.mesh=shared")
    assert downloaded(page, page.get_by_role("link", name="Report"))[0] == "report.html"
    follow(page, "Launch")
    expect(page.locator("#launch-pytorch")).to_contain_text("Refused")
    assert "--expert-model-parallel-size" in downloaded(page, page.locator("#launch-megatron a"))[1]
