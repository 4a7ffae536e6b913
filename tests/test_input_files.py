"""Files as people leave them, outputs that cannot be written, and sweeps that run at once."""

import json
import re
from pathlib import Path

import pytest
from jobs import DENSE

import planner
from planner.studies.accuracy.data.training_runs import read_runs

NBSP = "\u00a0"
JOB = {"model": DENSE, "cluster": {"system": "h100", "gpus": 2}, "training": {"seq_len": 512, "global_batch": 2}}
FILES = {
    "job.toml": 'extends = "one-node"\n[layout]\nep = 4\nsharding = "zero1"\n[training]\nseq_len = "4 k"\n',
    "job.yaml": "extends: one-node\nlayout:\n  ep: 4\n  sharding: zero1\ntraining:\n  seq_len: 4 k\n",
    "job.json": '{\n "extends": "one-node",\n "layout": {"ep": 4}\n}',
}
# Each command that writes, without the file's name; that name's ending; and the function that does its work.
WRITERS = [
    ("run one-node --trace", ".json", "planner.simulate"),
    ("run one-node --report", ".html", "planner.simulate"),
    ("search one-node -o", ".toml", "planner.search"),
    ("size one-node -o", ".toml", "planner.size"),
    ("plan one-node --report", ".html", "planner.plan"),
    ("sweep one-node --over layout.ep=2,4 -o", ".csv", "planner.studies.sweeps.sweep.SweepPlan.read"),
    ("export one-node --to pytorch -o", ".py", "planner.load"),
    ("import job.sh -o", ".toml", "planner.import_run"),
    ("import job.sh --runs", ".jsonl", "planner.import_run"),
    ("calibrate runs.jsonl -o", ".toml", "planner.studies.accuracy.calibration.calibrate"),
    ("validate --report", ".html", "planner.studies.accuracy.validation.validate"),
]


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("command", "ending", "work"), WRITERS, ids=[command for command, _, _ in WRITERS])
def test_an_output_that_cannot_be_written_is_refused_before_the_work(cli, monkeypatch, command, ending, work):
    """Root may write anywhere, so a link into a folder that has gone stands for a folder without permission."""
    monkeypatch.setattr(work, lambda *_, **__: pytest.fail("the work began"))
    Path(f"link{ending}").symlink_to("gone/file")
    Path(f"folder{ending}").mkdir()
    for name in ("link", "folder", "n" * 300):
        status, _, err = cli(*command.split(), name + ending, "--force")
        assert status == 2 and "cannot be written" in " ".join(err.split())
    assert len(list(Path().iterdir())) == 2


def test_blank_remarks_and_sections_are_as_if_left_out():
    Path("ours.yaml").write_text("base: b300\ndescription:\nsources:\n")
    Path("model.json").write_text(json.dumps(DENSE | {"description": None, "source": None}))
    Path("job.yaml").write_text(
        "model: model.json\nabout:\n  description:\n  sources:\ncluster: {system: ours.yaml, gpus: 2}\nlayout:\n"
        "training: {seq_len: 512, global_batch: 2}\nphase:\n- name: one\n  about:\n"
    )
    clean = planner.load(JOB, {"cluster.system": "b300"})
    assert planner.simulate(planner.load("job.yaml")).step.time_s == planner.simulate(clean).step.time_s
    with pytest.raises(planner.ScenarioError, match=r"layout\.tp = null"):
        planner.load(JOB | {"layout": {"tp": None}})


def test_a_measured_run_may_have_null_for_any_optional_key():
    line = {"scenario": JOB, "measured": {"step_time_s": 1, "reserved_gib": None}}
    blanks = dict.fromkeys(("id", "family", "sweep", "score", "assumed", "date", "software", "source", "notes"))
    runs = []
    for keys in (line, line | blanks):
        Path("runs.jsonl").write_text(json.dumps(keys))
        runs.append(read_runs(Path("runs.jsonl")))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("name", FILES)
def test_a_no_break_space_anywhere_gives_the_clean_result_or_is_named(name):
    text = FILES[name]
    Path(name).write_text(text)
    clean = planner.load(name).to_dict()
    for space in re.finditer(" ", text):
        Path(name).write_text(text[: space.start()] + NBSP + text[space.end() :])
        try:
            assert planner.load(name).to_dict() == clean
        except planner.ScenarioError as error:
            assert "no-break space (U+00A0)" in str(error)


def test_unseen_characters_are_named_in_settings_and_in_measured_runs(cli):
    assert "no-break space" in cli("run", "one-node", "--set", f"layout.ep=4{NBSP}--json")[2]
    assert "zero width space" in cli("run", "one-node", "--set", "layout.e\u200bp=4")[2]
    Path("runs.jsonl").write_text(f'{{"id":{NBSP}"a"}}')
    assert "no-break space" in cli("validate", "runs.jsonl")[2]


def test_the_same_sweep_twice_at_once_keeps_a_journal_for_each():
    over = {"cluster.nic_gbps": [100, 200, 400]}
    seen = []

    def start_another(done, _):
        if done == 2:
            planner.sweep(JOB, over, keep_in=".", progress=lambda done, _: seen.append(done))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        planner.sweep(JOB, over, keep_in=".", progress=start_another)
    assert seen == [0, 1, 2, 3]
    planner.sweep(JOB, over, keep_in=".", progress=lambda done, _: seen.append(done))
    assert seen[4:] == [2, 3] and not list(Path().glob("*.partial"))
