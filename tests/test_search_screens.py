"""What `search`, `size` and the studies that search show: the gap, what can be launched, and the best so far."""

import csv
import html
import json
import re
import shlex
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from jobs import MOE

import planner
from planner.studies.search import search as search_module
from planner.studies.search import size as size_module
from planner.studies.search.result import Launchable
from planner.views.figures import search as search_figures
from planner.views.format.gaps import gap_percent
from planner.views.format.text import console, shell_lines
from planner.views.terminal.search import search_screen

JOB = {
    "model": MOE | {"layers": 3},
    "cluster": {"system": "h100", "gpus": 8},
    "training": {"seq_len": 4096, "global_batch": 16},
    "layout": {"ep": 8},
    "search": {"tp": 1, "pp": 1, "cp": 1, "ep": [2, 8], "micro_batch": [1, 2], "recompute": ["none", "full"]},
}
TARGETS = ("megatron", "torchtitan", "pytorch")


@pytest.fixture(autouse=True)
def job_file(cli, monkeypatch):
    Path("job.json").write_text(json.dumps(JOB))
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.cwd()))
    monkeypatch.setattr("planner.studies.common.workers.cores", lambda: 1)
    monkeypatch.setattr(search_module, "cores", lambda: 1)


@pytest.fixture(scope="module")
def found():
    return planner.search(JOB)


def flat(text):
    return " ".join(text.split())


def page(name):
    return html.unescape(Path(name).read_text(encoding="utf-8"))


def screen_of(found):
    terminal = console()
    with terminal.capture() as capture:
        terminal.print(search_screen(found, ["planner search", "job.json"], 80))
    return capture.get()


def answer_with(monkeypatch, found):
    monkeypatch.setattr(planner, "search", lambda *_, **__: found, raising=False)


def json_of(cli, *words):
    status, out, errors = cli(*words, "--json")
    assert status == 0, errors
    return json.loads(out)


# The screen


def test_the_screen_gives_the_gap_each_lead_and_ends_with_the_trials(found):
    screen = screen_of(found)
    assert max(map(len, screen.splitlines())) <= 80
    assert f"proven to a gap of {gap_percent(found.gap)}" in screen.splitlines()[1] and "not proven" not in screen

    rows = re.findall(r"^(\d)(\*?) .* (\d+)% +[\d.]+ *$", screen.partition("\n\nThe best that")[0], re.MULTILINE)
    assert [bool(mark) for _, mark, _ in rows] == [not targets for targets in found.runs_on]
    assert [int(share) for *_, share in rows] == [round(100 * share) for share in found.chance_fastest]

    trials = flat(screen.rpartition("Worth a short real trial")[2])
    assert len(found.trials) > 1 and trials.endswith(found.trials[-1].settles)
    assert all(trial.settles in trials for trial in found.trials)


def test_a_rows_lead_is_the_one_that_compare_gives(found):
    winner, second = (result.scenario.as_given() for result in found.best[:2])
    _, other = planner.compare([winner, second]).cases[0].alternatives
    row = next(line for line in screen_of(found).splitlines() if line.startswith("2"))
    shown = [1 + float(number) / 100 for number in re.findall(r"([+-][\d.]+|(?<=\()0)%", row)]
    assert shown == pytest.approx([other.ratios["time_s"], other.time_ratio_low, other.time_ratio_high], abs=0.005)


def test_a_recommendation_that_is_not_the_winner_is_shown_beside_it(found):
    text = flat(screen_of(replace(found, recommended=found.best[1], why_recommended="It is better measured.")))
    assert "Winner Layout 1:" in text and "Recommended Layout 2, and not the winner. It is better measured." in text


def test_a_target_says_what_it_changed_how_sure_it_is_or_why_it_has_no_layout(found):
    targets = {
        "megatron": replace(found.targets["megatron"], gap=0.2),
        "torchtitan": Launchable(None, why_none="It has no such layer."),
        "pytorch": Launchable(found.best[1]),
    }
    doubtful = replace(found, targets=targets)
    (panel,) = [panel for panel in search_figures.panels(doubtful) if panel.id == "launchable"]
    for text in (flat(screen_of(doubtful)), str(panel.notes)):
        assert 'stack.name = "megatron"' in text and "not proven: another could be 20.0% quicker" in text
        assert "It has no such layer." in text and "its own search did not finish" in text


@pytest.mark.parametrize(("gap", "text"), [(0, "0.0%"), (0.03, "3.0%"), (0.0301, "3.1%"), (0.2, "20.0%")])
def test_a_gap_is_never_rounded_down(gap, text):
    assert gap_percent(gap) == text


def test_a_long_command_can_be_pasted():
    words = ["planner search", "'my job.toml'", *(f"--set key{number}=1" for number in range(12))]
    text = shell_lines(words, 40)
    assert max(map(len, text.splitlines())) <= 40
    assert shlex.split(text.replace("\\\n", "")) == shlex.split(" ".join(words))


# From a search to a launch


def test_the_commands_on_the_screen_launch_the_step_that_it_promised(cli):
    screen = cli("search", "job.json", "--global-batch", 32, "--set", "search.ep=8", "--gap", 0)[1]
    promised_s = float(re.search(r"The best that each.*\n.*? dp=8 +([\d.]+)", screen)[1])
    search, export = re.findall(r"^ +planner (.*)", screen.replace("\\\n", ""), re.MULTILINE)[-2:]
    assert json_of(cli, *shlex.split(search))["best"][0]["step"]["time_s"] == pytest.approx(promised_s, rel=0.005)
    assert json_of(cli, *shlex.split(export))["nearest"] is None


@pytest.mark.parametrize("to", TARGETS)
def test_the_winner_for_a_target_is_exported_unchanged(cli, to):
    pins = [f"--set=search.{pin}" for pin in ("tp=1", "pp=1", "cp=1", "ep=8", "micro_batch=4", "recompute=full")]
    _, screen, remarks = cli("search", "one-node", *pins, "--for", to.upper(), "-o", "best.toml")
    assert f"The best for {to}" in screen and "*" not in screen
    assert f"Next: planner export best.toml --to {to}" in remarks and "No export target" not in remarks
    assert json_of(cli, "export", "best.toml", "--to", to)["nearest"] is None


def test_the_head_of_a_saved_winner_gives_each_trial(cli, found, monkeypatch):
    answer_with(monkeypatch, found)
    cli("search", "job.json", "-o", "best.toml")
    options = re.findall(r"^# +(--set .*)", page("best.toml"), re.MULTILINE)
    steps_s = [json_of(cli, "run", "best.toml", *shlex.split(line))["step"]["time_s"] for line in options]
    assert steps_s and steps_s == [one.result.step.time_s for one in found.trials if one.result is not found.best[0]]


def test_a_saved_winner_that_no_target_runs_says_so(cli):
    _, screen, remarks = cli("search", "job.json", "--set", "stack.dispatcher=hybridep", "-o", "best.toml")
    assert all(json_of(cli, "export", "best.toml", "--to", to)["nearest"] for to in TARGETS)
    assert "\n1*" in screen
    assert all("No export target runs this layout as it is" in text for text in (remarks, page("best.toml")))


def test_a_target_for_which_nothing_fits_is_named(cli):
    words = ["search", "job.json", "--for", "megatron", "--set", "cluster.memory_gib=1"]
    status, screen, remarks = cli(*words, "-o", "best.toml", "--report", "search.html")
    assert status == 0 and "no winner" in remarks and not Path("best.toml").exists()
    for text in (screen, page("search.html")):
        assert "Nothing fits that megatron runs" in text and 'stack.name = "megatron"' in text


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("search job.json --for jax", '--for = "jax": must be'),
        ("search job.json --gap 3", "search.gap"),
        ("size job.json --gap wide", "search.gap"),
    ],
)
def test_a_bad_flag_is_refused(cli, words, error):
    status, out, errors = cli(*words.split())
    assert (status, out) == (2, "") and error in errors


# Not proven


@pytest.mark.parametrize(("gap", "proven"), [(0.03, True), (0.12, False)])
def test_the_gap_reaches_the_screen_the_saved_file_and_the_report(cli, found, monkeypatch, gap, proven):
    answer_with(monkeypatch, replace(found, gap=gap))
    _, screen, remarks = cli("search", "job.json", "-o", "best.toml", "--report", "search.html")
    saved = page("best.toml")
    title = re.search("<h1>(.*)</h1>", page("search.html"))[1]
    for text in (screen.splitlines()[1], remarks, saved.partition("\n\n")[0], title):
        assert ("not proven" in text) is not proven
    assert tomllib.loads(saved)["layout"]["ep"] == found.best[0].scenario.layout.ep
    assert all(words in page("search.html") for words in ("--for ", found.why_recommended, found.trials[-1].settles))


def test_a_budget_that_is_too_small_gives_an_answer_that_is_not_proven(cli):
    words = ["search", "job.json", "--set", "search.ep=auto", "--set", "search.tp=auto", "--budget", 1]
    gap = json_of(cli, *words)["gap"]
    screen = cli(*words)[1]
    assert gap > 0.03 and f"not proven: another could be {gap_percent(gap)}" in screen.splitlines()[1]
    assert "a larger search.budget" in flat(screen)


@pytest.fixture(scope="module")
def sizing():
    return planner.size(JOB)


@pytest.mark.parametrize(
    ("doubt", "words"), [({}, ""), ({"gap": 0.12}, "12.0% quicker"), ({"unsettled": [4]}, "4 GPUs might do")]
)
def test_size_says_what_is_not_proven(cli, sizing, monkeypatch, doubt, words):
    monkeypatch.setattr(planner, "size", lambda *_, **__: replace(sizing, **doubt), raising=False)
    _, screen, remarks = cli("size", "job.json", "-o", "best.toml", "--report", "size.html")
    for text in (screen.partition("\n\n")[0], remarks, page("best.toml"), page("size.html")):
        assert ("not proven" in text) is bool(doubt) and words in flat(text)


@pytest.mark.parametrize("unsettled", [[], [4]])
def test_compare_says_if_the_fewest_gpus_are_not_proven(cli, sizing, monkeypatch, unsettled):
    monkeypatch.setattr(size_module, "size", lambda _: replace(sizing, unsettled=unsettled))
    words = ["compare", "job.json", "--over", "cluster.system=h100,h200", "--size"]
    compared = json_of(cli, *words)
    assert compared["proven"] is (not unsettled)
    assert [one["size_proven"] for one in compared["cases"][0]["alternatives"]] == [not unsettled] * 2
    screen = cli(*words, "--report", "compare.html")[1]
    for text in (screen.splitlines()[0], page("compare.html")):
        assert ("The fewest GPUs are not proven" in text) is bool(unsettled)


@pytest.fixture
def sweep_words(found, monkeypatch):
    """A sweep whose second search is not proven."""
    gaps = {400: 0.01, 800: 0.12}
    monkeypatch.setattr(search_module, "best_layout", lambda job: replace(found, gap=gaps[job.system.nic_gbps]))
    return ["sweep", "job.json", "--search", "--over", "cluster.nic_gbps=400,800"]


def test_a_sweep_keeps_each_gap_in_every_form(cli, sweep_words):
    screen = cli(*sweep_words, "-o", "rows.json", "--report", "sweep.html")[1]
    assert "not proven at 1 point" in screen.splitlines()[0] and "not proven at 1 point" in page("sweep.html")
    assert "; gap 1.0%" in flat(screen) and "not proven, gap 12.0%" in flat(screen)
    assert [(row["gap"], row["proven"]) for row in json.loads(page("rows.json"))["rows"]] == [
        (0.01, True),
        (0.12, False),
    ]

    assert cli("sweep", "rows.json", "-o", "rows.csv")[1] == screen
    rows = csv.DictReader(page("rows.csv").splitlines())
    assert [(row["gap"], row["proven"]) for row in rows] == [("0.01", "true"), ("0.12", "false")]


def test_a_resumed_sweep_keeps_the_gaps_of_its_journal(sweep_words, monkeypatch):
    def stop_at_the_end(finished, total):
        if finished == total:
            raise KeyboardInterrupt

    arguments = ("job.json", {"cluster.nic_gbps": [400, 800]})
    with pytest.raises(KeyboardInterrupt):
        planner.sweep(*arguments, search=True, keep_in=".", progress=stop_at_the_end)
    monkeypatch.setattr(search_module, "best_layout", None)
    rows = planner.sweep(*arguments, search=True, keep_in=".").rows
    assert [(row.gap, row.proven) for row in rows] == [(0.01, True), (0.12, False)]


def test_a_stored_sweep_without_gaps_opens_and_one_with_a_damaged_gap_is_refused(cli, sweep_words):
    stored = json_of(cli, *sweep_words)
    stored["rows"][0]["gap"] = "small"
    Path("damaged.json").write_text(json.dumps(stored))
    assert cli("sweep", "damaged.json")[0] == 2

    for row in stored["rows"]:
        del row["gap"], row["proven"]
    Path("old.json").write_text(json.dumps(stored))
    assert json_of(cli, "sweep", "old.json") == stored
    assert "did not record their gaps" in flat(cli("sweep", "old.json")[1])


# Ctrl-C


def press_ctrl_c(monkeypatch, at):
    """At the first line of progress that has those words."""
    search = search_module.search

    def progress(status):
        if at in status:
            raise KeyboardInterrupt

    def interrupted(*arguments, **options):
        return search(*arguments, **options | {"progress": progress})

    monkeypatch.setattr(planner, "search", interrupted, raising=False)


def test_ctrl_c_prints_and_saves_the_best_so_far(cli, monkeypatch):
    press_ctrl_c(monkeypatch, at="best so far")
    status, screen, _ = cli("search", "job.json", "-o", "best.toml", "--report", "search.html")
    assert status == 130 and screen.splitlines()[1].startswith("Interrupted. The best so far")
    assert "interrupted" in page("best.toml") and "Interrupted" in page("search.html")

    status, out, _ = cli("search", "job.json", "--json")
    assert status == 130 and json.loads(out)["interrupted"]
    assert json.loads(out)["best"][0] == json_of(cli, "run", "best.toml")


def test_ctrl_c_before_any_layout_fits_prints_nothing(cli, monkeypatch):
    press_ctrl_c(monkeypatch, at="bounding")
    assert cli("search", "job.json", "-o", "best.toml")[:2] == (130, "")
    assert not Path("best.toml").exists()
