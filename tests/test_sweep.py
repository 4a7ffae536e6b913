import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from processes import started

import planner
from planner.cli.over import parse_over
from planner.studies.common import workers
from planner.studies.sweeps import executors, fingerprint, tasks

SMALL = {
    "model": {"base": "moonlight-16b-a3b", "layers": 3},
    "cluster": {"system": "b300", "gpus": 8},
    "training": {"seq_len": 2048, "global_batch": 16},
}
OVER = {"layout.ep": [1, 2, 3, 4, 8, 0], "training.micro_batch": [1, 2], "training.recompute": ["full", ["moe"]]}
PINS = {"search.tp": 1, "search.pp": 1, "search.cp": 1}


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("job.json").write_text(json.dumps(SMALL))


def alone(source, point):
    """What `planner run` says of one point."""
    try:
        return {"point": point, "error": None, "result": planner.simulate(planner.load(source, point)).to_dict()}
    except planner.ScenarioError as error:
        return {"point": point, "error": str(error), "result": None}


def stop_at(rows):
    def progress(done, total):
        if done >= rows:
            raise KeyboardInterrupt

    return progress


def resumed_from(source, over, **options):
    counts = []
    found = planner.sweep(source, over, keep_in=".", progress=lambda done, _: counts.append(done), **options)
    return counts[0], found


def test_each_row_is_what_run_says_of_its_point_in_order(monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 3)
    rows = planner.sweep(SMALL, OVER).to_dict()["rows"]
    assert rows == [alone(SMALL, dict(zip(OVER, values, strict=True))) for values in product(*OVER.values())]
    assert {row["point"]["layout.ep"] for row in rows if row["error"]} == {0, 3}


def test_values_are_read_as_set_reads_them():
    words = ['a=1, 2.5,TRUE,32k,"x,y"', 'b=none,["moe", "mlp"],[moe,mlp]', "c={pp=2,stage_layers=[1,2]},it's,bob's"]
    assert parse_over(words) == {
        "a": [1, 2.5, True, "32k", "x,y"],
        "b": ["none", ["moe", "mlp"], "[moe,mlp]"],
        "c": [{"pp": 2, "stage_layers": [1, 2]}, "it's", "bob's"],
    }


def test_points_are_plain_numbers_and_may_supply_a_required_key():
    over = {"training.seq_len": ["1k", 512], "training.global_batch": np.array([8])}
    found = planner.sweep(SMALL | {"training": {}}, over | {"cluster.nic_gbps": [400, float("nan")]})
    assert found.over == {
        "training.seq_len": [1024, 512],
        "training.global_batch": [8],
        "cluster.nic_gbps": [400, "NaN"],
    }
    assert [row.fits for row in found.rows] == [True, False, True, False]


def test_a_swept_model_keeps_the_changes_that_are_set():
    found = planner.sweep(SMALL, {"model": ["qwen3-0.6b", "qwen3-8b"]}, {"model.layers": 2})
    shapes = [row.result["scenario"]["model"] for row in found.rows]
    assert [(shape["layers"], shape["hidden"]) for shape in shapes] == [(2, 1024), (2, 4096)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--over layout.shedule=gpipe", "Did you mean layout.schedule"),
        ("--over ep=1,2", "Did you mean layout.ep"),
        ("--over layout={ep=2},{epp=2}", "layout.epp: unknown key"),
        ("--over layout.ep=1,2 --set layout.cpp=2", "layout.cpp: unknown key"),
        ("--over layout.ep=1,2 --set training.precision=fp7", "training.precision"),
        ("--over layout.ep=1,2 --set layout.ep=4", "both --over layout.ep and --set"),
        ("--over layout.ep=1,2 --over layout.ep=4", "given twice"),
        ("--over layout.ep=1,1", "appears twice"),
        ("--over layout.ep=1,,2", "a key and its values"),
        ("--over layout.ep", "a key and its values"),
        ("--over training.recompute=[moe,mlp", "brackets"),
        ("--over cluster.gpus=512,1,024", "not 1,024"),
        ("--over layout.ep=1,2 --search", "use search.ep"),
        ("--over search.ep=1,2", "Add --search"),
        ("--over layout.ep=1,2 -o rows.xlsx", ".csv or .json"),
        ("--over layout.ep=1,2 -o job.json", "already exists"),
        ("--over layout.ep=1,2 --scheduler=", "not an address"),
        ("--over layout.ep=1,2 --scheduler 127.0.0.1:x", "not an address"),
        ("--over layout.ep=1,2 --scheduler tcp://127.0.0.1", "needs a host and a port"),
        ("--over layout.ep=1,2 --scheduler 127.0.0.1:65536", "not an address"),
        ("", "needs a key to vary"),
    ],
)
def test_bad_input_is_refused_in_one_line_and_leaves_nothing(cli, words, message):
    status, out, err = cli("sweep", "job.json", *words.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["job.json"]


def test_an_oversized_sweep_is_refused_before_anything_is_read():
    with pytest.raises(planner.ScenarioError, match=r"2,000,000,000,000 points \(1,000,000,000,000 × 2\).* 10,000"):
        planner.sweep("missing.toml", {"cluster.gpus": range(10**12), "layout.ep": [1, 2]})
    with pytest.raises(planner.ScenarioError, match="1,001 points, and the limit is 1,000 with --search"):
        planner.sweep("missing.toml", {"cluster.gpus": range(1001)}, search=True)


def test_the_table_gives_reasons_in_80_columns(cli):
    status, out, err = cli("sweep", "job.json", "--over", "layout.ep=3,4", "--over", "cluster.memory_gib=1,200")
    assert (status, err) == (0, "") and max(map(len, out.splitlines())) <= 80
    assert "must divide the model's 64 experts" in out and "4: 1 fit, 1 over memory, 2 illegal" in out
    assert "Best rate ep=4 memory_gib=200" in " ".join(out.split())


def test_csv_has_the_results_numbers_and_no_formulas(cli):
    over = ["--over", "layout.ep=3,4", "--over", 'model.name="=1+1"', "--set", "training.tokens=1B"]
    rows = json.loads(cli("sweep", "job.json", *over, "-o", "rows.csv", "--json")[1])["rows"]
    illegal, legal = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert (illegal["error"], illegal["time_s"], illegal["fits"]) == (rows[0]["error"], "", "")
    assert (legal["model.name"], legal["fits"], legal["format"]) == ("'=1+1", "true", "1")
    assert float(legal["time_s"]) == rows[1]["result"]["step"]["time_s"]
    assert float(legal["usd_per_billion_tokens"]) == pytest.approx(rows[1]["result"]["run"]["cost_usd"], rel=1e-4)


def test_csv_says_what_a_search_set_beside_the_layout(cli):
    job = {"model": "qwen3-32b", "cluster": {"system": "h100"}, "training": {"seq_len": 2048, "global_batch": 8}}
    search = {"pp": 1, "cp": 1, "offload": ["optimizer"]}
    Path("large.json").write_text(json.dumps(job | {"stack": {"name": "megatron"}, "search": search}))
    status, out, _ = cli("sweep", "large.json", "--over", "cluster.gpus=4,8", "--search", "-o", "rows.csv", "--json")
    offloads = [row["result"]["scenario"]["training"]["offload"] for row in json.loads(out)["rows"]]
    assert status == 0 and offloads[0] == ["optimizer"]
    rows = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert [json.loads(row["training.offload"]) for row in rows] == offloads


def test_a_resumed_sweep_simulates_only_the_rest_even_after_a_torn_line(monkeypatch):
    over = {"layout.ep": [1, 2, 4, 8]}
    with pytest.raises(KeyboardInterrupt):
        planner.sweep(SMALL, over, keep_in=".", progress=stop_at(2))
    (journal,) = Path().glob("*.partial")
    journal.write_bytes(journal.read_bytes()[:-100])
    with pytest.raises(KeyboardInterrupt):
        planner.sweep(SMALL, over, keep_in=".", progress=stop_at(3))
    expected, simulated = planner.sweep(SMALL, over), []
    monkeypatch.setattr(executors, "perform", lambda task: simulated.append(task) or tasks.perform(task))
    assert resumed_from(SMALL, over) == (3, expected)
    assert [task.scenario.layout.ep for task in simulated] == [8] and not journal.exists()


@pytest.mark.parametrize("change", ["profile", "override", "values", "version"])
def test_rows_of_another_sweep_are_neither_used_nor_lost(monkeypatch, change):
    over, overrides = {"layout.ep": [1, 2]}, {"cluster.system": "ours.toml"}
    Path("ours.toml").write_text('base = "b300"')
    with pytest.raises(KeyboardInterrupt):
        planner.sweep(SMALL, over, overrides, keep_in=".", progress=stop_at(1))
    if change == "profile":
        Path("ours.toml").write_text('base = "b300"\nhbm_tb_per_s = 4')
    elif change == "version":
        monkeypatch.setattr("planner.studies.sweeps.sweep.build_id", lambda: "9.0.0")
    over |= {"layout.ep": [2, 1]} if change == "values" else {}
    overrides |= {"optimizer.name": "muon"} if change == "override" else {}
    assert resumed_from(SMALL, over, overrides=overrides)[0] == 0
    assert len(list(Path().glob("*.partial"))) == 1


@pytest.mark.parametrize("kill", [False, True])
@pytest.mark.thorough
def test_the_same_command_resumes_after_ctrl_c_or_a_kill(cli, kill):
    words = ["sweep", "job.json", "--over", "cluster.nic_gbps=" + ",".join(map(str, range(100, 160))), "-o", "r.json"]
    with started(*words) as process:
        while process.poll() is None and not any(p.read_bytes().count(b"\n") > 3 for p in Path().glob("*.partial")):
            time.sleep(0.005)
        if kill:
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=30)  # the pipes close only once the workers have gone
    assert process.returncode == (-9 if kill else 130) and "Traceback" not in err and (kill or "Kept" in err)
    (journal,) = Path().glob("*.partial")
    kept = json.loads(cli("sweep", journal, "--json")[1])["rows"]
    assert 3 <= len(kept) < 60 and not Path("r.json").exists()
    assert f"Resuming: {len(kept)} of 60" in cli(*words)[2] and not journal.exists()
    rows = json.loads(Path("r.json").read_text())["rows"]
    assert [row["result"]["scenario"]["cluster"]["nic_gbps"] for row in rows] == list(range(100, 160))
    assert all(row in rows for row in kept)


def test_a_sweep_stored_in_format_1_opens(cli):
    stored = Path(__file__).with_name("sweep-format-1.json")  # never to be written again
    status, out, _ = cli("sweep", stored, "-o", "rows.csv")
    assert status == 0 and "2: 1 fit, 1 illegal" in out
    rows = json.loads(stored.read_text())["rows"]
    assert str(rows[1]["result"]["step"]["time_s"]) in Path("rows.csv").read_text()
    for change, message in (({"format": 2}, "newer moe-planner"), ({"rows": [{"point": {}}]}, "a key is missing")):
        Path("other.json").write_text(json.dumps(json.loads(stored.read_text()) | change))
        status, _, err = cli("sweep", "other.json")
        assert status == 2 and message in err


def test_a_journal_in_format_1_opens(cli):
    stored = json.loads(Path(__file__).with_name("sweep-format-1.json").read_text())
    first, second = stored["rows"]
    lines = [stored | {"rows": []}, {"number": 1} | second, {"number": 0} | first]
    Path("old.partial").write_text("\n".join(map(json.dumps, lines)) + '\n{"number":2,"poi')
    assert json.loads(cli("sweep", "old.partial", "--json")[1]) == stored


@pytest.mark.parametrize(
    ("changed", "counts"),
    [
        ("views/trace.py", False),
        ("views/figures/deep/style.py", False),
        ("cli/app.py", False),
        ("cli/commands/sweep.py", False),
        ("__init__.py", True),
        ("sim/step.py", True),
        ("studies/search/bounds/cache.py", True),
        ("studies/views/table.py", True),
        ("constants.toml", True),
    ],
)
def test_the_build_digest_covers_all_but_the_views_and_the_cli(tmp_path, changed, counts):
    package = tmp_path / "cli" / "planner"  # the folders above the package must not matter
    path = package / changed
    constants = package / "constants.toml"
    path.parent.mkdir(parents=True)
    constants.touch()
    path.write_text("a = 1")
    before = fingerprint.source_digest(package, [constants])
    path.write_text("a = 2")
    assert (fingerprint.source_digest(package, [constants]) != before) == counts


def test_the_modules_that_views_import_do_not_load_the_simulator():
    script = """
import sys
from planner.studies.common import metrics
from planner.studies.sweeps import compare_result, study_file, sweep_result
print(sorted({"simpy", "planner.sim.step", "planner.sim.simulate"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.thorough
def test_search_gives_each_point_its_best_layout():
    from planner.studies.search.search import search

    found = planner.sweep(SMALL | {"layout": {"ep": 3}}, {"cluster.memory_gib": [1, 200]}, PINS, search=True)
    tight, roomy = found.rows
    assert tight.result and not tight.fits
    assert roomy.result["step"] == search(SMALL, PINS | {"cluster.memory_gib": 200}).best[0].to_dict()["step"]


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(
        **options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False}
    ) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.thorough
def test_dask_gives_the_same_rows_without_the_users_files(scheduler, search):
    files = {"m.toml": 'base = "qwen3-0.6b"\nlayers = 2', "gpu.toml": 'base = "h100"\nhbm_tb_per_s = 2'}
    files |= {"stack.toml": 'base = "megatron"', "ours.json": json.dumps(SMALL)}
    for name, text in files.items():
        Path(name).write_text(text)
    overrides = {"model": "m.toml", "cluster.system": "gpu.toml", "stack.name": "stack.toml"} | (PINS if search else {})
    over = {"training.precision": ["bf16", "mxfp8", "fp8"]}
    here = planner.sweep("ours.json", over, overrides, search=search)

    def remove_files(done, total):  # first called before any point is sent
        for name in files:
            Path(name).unlink(missing_ok=True)

    assert (
        planner.sweep("ours.json", over, overrides, search=search, scheduler=scheduler, progress=remove_files) == here
    )
    assert [row.fits for row in here.rows] == [True, False, True]


def test_workers_with_another_planner_are_refused(scheduler, monkeypatch):
    monkeypatch.setattr(executors, "build_id", lambda: "9.0.0")
    with pytest.raises(planner.ScenarioError, match=rf"a worker has moe-planner {planner.__version__}.* 9\.0\.0"):
        planner.sweep(SMALL, {"layout.ep": [1]}, scheduler=scheduler)


def test_dask_that_is_unreachable_or_absent_gets_a_message(cli, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        words = ["sweep", "job.json", "--over", "layout.ep=1", "--scheduler", address]
        for _ in ("refusing", "silent"):
            status, _, err = cli(*words)
            assert status == 2 and "no Dask scheduler answered" in err
            ours.listen()
        monkeypatch.setitem(sys.modules, "distributed", None)
        status, _, err = cli(*words)
        assert status == 2 and "moe-planner[dask]" in err
