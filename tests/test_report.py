"""Reports through the command line, and what the dashboard does with an address or an upload. No browser."""

import base64
import contextlib
import json
import socket
import subprocess
import sys
import tomllib
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urlencode

import pytest

import planner
from planner.files.tree import flattened, nested
from planner.spec.loading.keys import HOMES
from planner.spec.loading.scenario import read_scenario
from planner.views.dashboard import controls
from planner.views.dashboard.deferred import PARTS, download
from planner.views.dashboard.pages import VIEWS, Pages
from planner.views.dashboard.state import State
from planner.views.dashboard.uploads import with_uploads

SMALL = ["--set", "model.layers=3"]
NARROW = ["--set", "search.budget=3", "--set", "search.pp=1", "--set", "search.tp=1"]
MARKUP = "</script><script>alert(1)</script><a href='x'>"
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 32000,
}


class Page(HTMLParser):
    """A report's tags, its figures by id, and its resolved scenarios."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.figures, self.scenarios, self.text = [], {}, [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        tag, attributes = self.tags[-1] if self.tags and data.strip() else ("", {})
        if "data-for" in attributes:
            self.figures[attributes["data-for"].removeprefix("plot-")] = json.loads(data)
        elif tag == "pre" and not data.startswith("planner "):
            self.scenarios.append(tomllib.loads(data))
        elif tag not in ("script", "style"):
            self.text += data


@pytest.mark.parametrize(
    ("words", "figure"),
    [
        (["run"], "streams"),
        (["search", *NARROW], "search"),
        (["size", *NARROW], "memory"),
        (["sweep", "--over", "layout.ep=4,7,8", "--over", "layout.cp=1,2"], "map-time_s"),
        (["compare", "--over", "layout.ep=4,7,8"], "case-0-time"),
    ],
)
def test_a_report_holds_the_version_and_a_scenario_that_gives_its_numbers(cli, words, figure):
    with_markup = ["--set", f"model.name={MARKUP}", "--set", f"about.description={MARKUP}"]
    status, out, _ = cli(words[0], "one-node", *words[1:], *SMALL, *with_markup, "--report", "out.html", "--json")
    page = Page("out.html")
    assert status == 0 and figure in page.figures and f"moe-planner {planner.__version__}" in page.text
    again = planner.simulate(planner.load(page.scenarios[0]))
    assert again.model.name == MARKUP and repr(again.step.time_s) in out
    assert f"{again.step.tokens_per_s_per_gpu:,.0f}" in page.text
    assert [(tag, a) for tag, a in page.tags if "src" in a or a.get("href", "data:,") != "data:,"] == []
    assert "<script" not in json.dumps(page.figures)
    assert sum(tag == "script" for tag, _ in page.tags) == len(page.figures) + 3


@pytest.mark.parametrize("command", ["sweep", "compare"])
def test_a_value_is_text_in_a_figures_labels(cli, command):
    over = ["--over", 'model.name="<i>a</i>","<i>b</i>"', "--over", "layout.ep=4,8"]
    assert cli(command, "one-node", *SMALL, *over, "--report", "out.html")[0] == 0
    page = Page("out.html")
    labels = json.dumps(page.figures)
    assert "&lt;i&gt;a" in labels and "<i>" not in labels and "<i>a</i>" in page.text


def test_a_sweeps_report_names_the_job_and_has_the_terminals_cheapest_line(cli):
    over = ["--over", "cluster.usd_per_gpu_hour=4,2", "--set", "training.tokens=100B"]
    screen = cli("sweep", "one-node", *SMALL, *over, "--report", "out.html")[1]
    (cheapest,) = [line.removeprefix("Cheapest").strip() for line in screen.splitlines() if line.startswith("Cheapest")]
    facts = [
        "moonlight-16b-a3b (changed) on b300",
        "for 100B tokens",
        "$2.00 to $4.00 a GPU-hour",
        "Assumed model",
        cheapest,
    ]
    assert [fact for fact in facts if fact not in Page("out.html").text] == []


def test_a_size_report_sets_the_counts_side_by_side(cli):
    target = ["--tokens", "100B", "--days", "0.5", "--report", "out.html", "--json"]
    sizing, page = json.loads(cli("size", "one-node", *SMALL, *NARROW, *target)[1]), Page("out.html")
    assert sizing["gpus"] > sizing["smallest_fit"]["scenario"]["cluster"]["gpus"]
    assert f"{sizing['gpus']} GPUs are the fewest that fit" in page.text and "tokens in 0.5 days" in page.text
    steps = [sizing[key]["step"]["time_s"] for key in ("smallest_fit", "result", "cheapest")]
    assert page.figures["counts-time"]["data"][-1]["x"] == steps


def test_a_report_says_when_nothing_fits(cli):
    small = ["one-node", *SMALL, *NARROW, "--set", "cluster.memory_gib=1"]
    fixes = json.loads(cli("search", *small, "--report", "search.html", "--json")[1])["fixes"]
    assert fixes and all(words in Page("search.html").text for words in ("Nothing fits", *fixes))
    assert cli("size", *small, "--report", "size.html")[0] == 0
    page = Page("size.html")
    assert "No GPU count will fit" in page.text and page.scenarios[0]["cluster"]["memory_gib"] == 1


def test_each_validated_point_names_its_source(cli):
    scenario = {"extends": "one-node", "model": {"layers": 3}}
    runs = [
        {"scenario": scenario, "measured": {"step_time_s": s, "allocated_gib": 9}, "source": f"<b>log {s}"}
        for s in (1, 2)
    ]
    Path("runs.jsonl").write_text("\n".join(map(json.dumps, runs)))
    assert cli("validate", "runs.jsonl", "--report", "out.html")[0] == 0
    _, points = Page("out.html").figures["measured-time"]["data"]
    assert (points["x"], points["y"]) == ([1, 2], [planner.simulate(planner.load(scenario)).step.time_s] * 2)
    assert [words.rpartition("<br>")[2] for words in points["hovertext"]] == [
        f"source: &lt;b&gt;log {s}" for s in (1, 2)
    ]


def test_a_report_replaces_no_file_unasked(cli):
    Path("out.html").write_text("mine")
    status, _, error = cli("run", "one-node", "--report", "out.html")
    assert (status, Path("out.html").read_text()) == (2, "mine") and "--force" in error
    assert cli("run", "one-node", *SMALL, "--report", "out.html", "--force")[0] == 0
    assert "time" in Page("out.html").figures


def test_the_commands_start_without_the_libraries_of_the_pages():
    code = "import sys, planner.cli.app; print(*{'dash', 'flask', 'plotly', 'jinja2'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_a_busy_port_gets_a_message(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, error = cli("dashboard", "--port", port)
    assert status == 2 and f"--port = {port}: another program is using it" in error and "--port 0" in error


def test_an_unknown_tab_gets_a_message():
    text, _ = Pages({}).html(State("one-node", view="Search"), [], "")
    assert "no such tab" in text and "Where the time goes" in text


def test_no_page_waits_for_the_simulations_of_other_shard_widths(monkeypatch):
    simulated = []

    def spy(scenario):
        simulated.append(scenario)
        return planner.simulate(scenario)

    monkeypatch.setattr("planner.studies.step.optimizer_study.simulate", spy)
    pages, state = Pages({}), State("one-node", changes={"model.layers": "3"})
    html = {view: pages.html(state.in_view(view), [], "")[0] for view in VIEWS}
    assert not simulated and 'data-part="optimizer"' in html["optimizer"]
    assert "plot-update" in PARTS["optimizer"](pages, state).html and simulated


def uploaded(state=None, **files):
    """`job_toml="..."` is a file named job.toml."""
    encoded = []
    for name, text in files.items():
        data_url = "data:;base64," + base64.b64encode(text.encode()).decode()
        encoded.append((name.replace("_", "."), data_url))
    return State.parse(with_uploads(state or State("one-node"), encoded, {}).query)


def numbers(scenario):
    result = planner.simulate(planner.load(scenario.written))
    return result.step.time_s, result.memory.needed_gib


def test_uploads_give_the_numbers_that_the_same_files_give_as_paths(tmp_path):
    job = 'extends = "one-node"\nmodel = "config.json"\nlayout.ep = 1\n'
    job += 'cluster.system = "ours.toml"\nstack.name = "ours.toml"'
    profile = (
        '[system]\nbase = "h200"\nbf16_tflops = 500\n[stack]\nbase = "megatron"\nloss = "full"\ntuning.launch_us = 40'
    )
    files = {"job_toml": job, "config_json": json.dumps(CONFIG), "ours_toml": profile}
    for name, text in files.items():
        (tmp_path / name.replace("_", ".")).write_text(text)
    state = uploaded(**files)
    assert numbers(state.read({})) == numbers(read_scenario(tmp_path / "job.toml"))
    shipped = controls.apply_edits(state, {"cluster.system": "b200"})
    assert numbers(shipped.read({})) == numbers(read_scenario(tmp_path / "job.toml", {"cluster.system": "b200"}))
    assert controls.apply_edits(shipped, {"cluster.system": controls.OWN}) == state


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"job_toml": "model = "}, "job.toml: Invalid value"),
        ({"job_toml": ""}, "job.toml: the file is empty."),
        ({"job_txt": "x"}, "job.txt: the name must end in .toml"),
        (
            {"job_yaml": "extends: one-node\nlayout: {shardng: 2}"},
            "job.yaml: layout.shardng: unknown key. Did you mean layout.sharding?",
        ),
        ({"config_json": '{"model_type": "mamba"}'}, 'config.json: model_type = "mamba": not supported'),
        ({"tokenizer_json": '{"model": {"type": "BPE"}}'}, "tokenizer.json: this is not a model's config"),
        ({"index_json": '{"weight_map": {}}'}, "index.json: this is not a model's config"),
        ({"job_json": json.dumps({"about": {"description": "x" * 30_000}})}, "job.json: too large"),
    ],
)
def test_a_bad_upload_is_named_with_its_fault(files, message):
    with pytest.raises(planner.ScenarioError) as error:
        uploaded(**files)
    assert str(error.value).startswith(message)


@pytest.fixture
def private(tmp_path, monkeypatch):
    """The names of files that the dashboard must not read, and a list that records each time one is opened."""
    for name in ("private.toml", "private/config.json", "AUTO/config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    opened, real = [], Path.open

    def spy(path, *more, **named):
        if path.absolute().is_relative_to(tmp_path):
            opened.append(path)
        return real(path, *more, **named)

    monkeypatch.setattr(Path, "open", spy)
    monkeypatch.chdir(tmp_path)
    return [str(tmp_path / "private.toml"), "private", "AUTO"], opened


def test_no_key_of_an_address_or_an_upload_opens_a_file(private):
    names, opened = private
    naming = ["extends", "model", "model.base", "model.base.base", "cluster.system", "stack.name"]
    for key in naming:  # the spy does see the command line open it
        with pytest.raises(planner.ScenarioError):
            read_scenario({"extends": "one-node"} | nested(key, names[0]))
        assert opened.pop()
    odd = ["scenario", "base", "system.base", "stack.base", "cluster.base", "cluster.like", "stack.like"]
    every = {*HOMES.values(), *flattened(planner.load("one-node").to_dict())} - {"about.description"}
    for key, name in [(key, name) for key in naming + odd for name in names] + [(key, names[0]) for key in every]:
        tree = nested(key, name)
        ((section, value),) = tree.items()
        queries = [{key: name}, {section: inline(value)}]
        queries += [{f"upload.{kind}": json.dumps(["x", tree])} for kind in ("model", "system", "stack")]
        queries += [{"upload.scenario": json.dumps(["x", {"extends": "one-node"} | tree])}]
        for query in queries if key in naming + odd else queries[:1]:
            with contextlib.suppress(planner.ScenarioError):
                State.parse(urlencode(query)).read({})
        with contextlib.suppress(planner.ScenarioError):
            uploaded(job_json=json.dumps(tree))
        assert opened == [], key


def test_an_address_takes_names_as_people_write_them_even_beside_files_of_those_names(private):
    names = {"model": "moonshotai/Kimi-K2.5", "cluster.system": "H100-SXM", "stack.name": "Megatron-LM"}
    plain = {"model": "kimi-k2.5", "cluster.system": "h100", "stack.name": "megatron"}
    for name in names.values():
        Path(name).mkdir(parents=True)
        Path(name, "config.json").write_text("{}")
    private[1].clear()
    tree = {"extends": "One Node"} | {
        section: keys for item in names.items() for section, keys in nested(*item).items()
    }
    for query in ({"scenario": "One Node", **names}, {"upload.scenario": json.dumps(["x", tree])}):
        assert State.parse(urlencode(query)).read({}) == read_scenario("one-node", plain)
    programme = State("one-node", changes={"phase": f"[{inline(nested('model', names['model']))}]"}).read({})
    assert programme.written["phase"][0]["model"] == "kimi-k2.5"
    assert private[1] == []


def test_a_table_of_changes_survives_the_address():
    state = State("one-node").changed({"layout": {"ep": 4, "mesh": "shared"}})
    layout = State.parse(state.query).read({}).layout
    assert (layout.ep, layout.mesh) == (4, "shared")


def inline(value):
    """A value as TOML on one line."""
    if isinstance(value, str):
        return json.dumps(value)
    return "{" + ", ".join(f"{key} = {inline(item)}" for key, item in value.items()) + "}"


def test_the_page_does_not_say_whether_a_file_exists(private):
    def message(name):
        with pytest.raises(planner.ScenarioError) as error:
            State(changes={"cluster.system": name}).read({})
        return str(error.value).replace(name, "")

    assert message("private.toml") == message("privat3.toml")


def test_only_this_machines_names_are_served_and_downloads_keep_the_rules(private):
    from planner.views.dashboard.app import make_app

    client = make_app({}, State(), planner.__version__).server.test_client()
    saved = client.get("/download/scenario?scenario=one-node&layout.ep=4")
    assert tomllib.loads(saved.text) == planner.load("one-node", {"layout.ep": 4}).as_given()
    assert client.get("/download/scenario", headers={"Host": "elsewhere.invalid"}).status_code == 400
    for query in ({"model": private[0][0]}, {"baseline": State(changes={"model": private[0][0]}).query}):
        refused = client.get("/download/report", query_string=query)
        assert refused.status_code == 400 and "reads no paths" in refused.text
        with pytest.raises(planner.ScenarioError):  # here too, since the spy cannot see a worker process
            download(Pages({}), State.parse(urlencode(query)), "report", "0")
    assert private[1] == []
