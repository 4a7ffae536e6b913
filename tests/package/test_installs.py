"""The two ways to install, each into an empty environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import planner

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
SMALL_SEARCH = "search one-node --set model.layers=3 --set search.pp=1 --set search.cp=1 --budget 3"


def call(*words, folder=ROOT):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(words, cwd=folder, env=clean, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def files():
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return [name for name in listed if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def wheel(files, tmp_path_factory):
    """Built from a copy, so that nothing that an earlier build left can hide a missing file."""
    folder = tmp_path_factory.mktemp("source")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    call(*PIP, "wheel", "--no-deps", "--wheel-dir", "dist", ".", folder=folder)
    (made,) = folder.glob("dist/*.whl")
    return made


def test_the_wheel_is_one_package_with_all_of_its_files_and_its_licence(wheel, files):
    info = f"moe_planner-{planner.__version__}.dist-info"
    wanted = {name for name in files if name.startswith("planner/")} | {"planner/py.typed"}
    wanted |= {f"planner/{name}" for name in files if name.startswith(("hardware/", "scenarios/"))}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if not name.startswith(info)} == wanted
        assert b"License-Expression: Apache-2.0" in archive.read(f"{info}/METADATA")
        for name in ("LICENSE", "NOTICE"):
            assert archive.read(f"{info}/licenses/{name}") == (ROOT / name).read_bytes()


def test_the_notice_credits_the_source_of_every_measured_run():
    lines = (ROOT / "scenarios/measured/runs.jsonl").read_text(encoding="utf-8").splitlines()
    sources = {re.search(r"arxiv\S+|(?<=github.com/)[^/]+/[^/]+", json.loads(line)["source"])[0] for line in lines}
    assert sources - set((ROOT / "NOTICE").read_text(encoding="utf-8").split()) == set()


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_composer_a_search_and_a_report(way, request, tmp_path):
    source = request.getfixturevalue("wheel") if way == "wheel" else f"git+{ROOT.as_uri()}"
    venv.create(tmp_path / "env", symlinks=True)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/planner"
    call(*PIP, "--python", python, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
    imported = call(python, "-c", "import planner; print(planner.__file__)", folder=tmp_path)
    assert Path(imported.strip()).is_relative_to(tmp_path)

    result = json.loads(call(command, "run", "composer-2.5", "--json", folder=tmp_path))
    assert result["fits"] and result["model"]["total_params"] == 1_026_408_209_408
    found = json.loads(call(command, *SMALL_SEARCH.split(), "--report", "out.html", "--json", folder=tmp_path))
    assert found["best"][0]["fits"]
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "Speed against memory" in page and "Plotly.react" in page
