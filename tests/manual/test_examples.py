"""Every command and example of the manual runs, and prints what is shown. PLANNER_REWRITE=1 rewrites what is shown."""

import http.client
import inspect
import io
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from manual_pages import PAGES, ROOT, excerpt, shown_in
from processes import interrupted, started

import planner
from planner.cli import main
from planner.cli.app import app
from planner.studies.accuracy import validation
from planner.studies.accuracy.data import rl_runs, serving_runs

COMMANDS = typer.main.get_command(app).commands
ANSWERS = {}  # of commands that name no file of their folder: the status, the output and the files written


@contextmanager
def local_workers(**_):
    """Stands in for Slurm."""
    from distributed import LocalCluster

    private = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **private) as cluster:
        yield SimpleNamespace(scale=lambda jobs: None, scheduler_address=cluster.scheduler_address)


@pytest.fixture
def reader(monkeypatch, tmp_path):
    """An empty folder and home, in bash at 80 columns. Of the shipped runs, which other tests score, a few are left."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("bash", "bash"))
    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=local_workers))
    few = tmp_path / "few.jsonl"
    few.write_bytes(b"\n".join((ROOT / "scenarios/measured/runs.jsonl").read_bytes().splitlines()[3::32]))
    read_runs, read_serving_runs = validation.read_runs, serving_runs.read_serving_runs
    monkeypatch.setattr(validation, "read_runs", lambda path, profile: read_runs(path or few, profile=profile))
    monkeypatch.setattr(serving_runs, "read_serving_runs", lambda: read_serving_runs()[::4])
    read_rl_runs = rl_runs.read_rl_runs
    monkeypatch.setattr(rl_runs, "read_rl_runs", lambda: read_rl_runs()[::12])


def serve(words):
    with started(*words, "--port", "0") as process:
        said = process.stdout.readline()
        port, path = re.search(r"http://127\.0\.0\.1:(\d+)(\S+)", said).groups()
        connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)
        connection.request("GET", path)
        assert connection.getresponse().status == 200
        connection.close()
        return interrupted(process)[0], said


def call(words):
    """The status, and what a terminal would show if the folder were /jobs."""
    if words[0] == "dashboard":
        return serve(words)
    screen, file = io.StringIO(), io.StringIO()
    redirected = words[-2:-1] == [">"]
    sys.argv = ["planner", *(words[:-2] if redirected else words)]
    with redirect_stdout(file if redirected else screen), redirect_stderr(screen), pytest.raises(SystemExit) as stop:
        main()
    if redirected:
        Path(words[-1]).write_text(file.getvalue(), encoding="utf-8")
    return stop.value.code or 0, screen.getvalue().replace(str(Path.cwd()), "/jobs")


def call_once(words):
    line, before = shlex.join(words), set(Path().iterdir())
    if any(path.name in line for path in before):
        return call(words)
    if line not in ANSWERS:
        ANSWERS[line] = *call(words), {path: path.read_bytes() for path in set(Path().iterdir()) - before}
    status, output, files = ANSWERS[line]
    for path, content in files.items():
        path.write_bytes(content)
    return status, output


def check_make(words):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.M)
    assert set(words) <= set(targets)


def check_pip(words):
    """tests/package installs in these ways."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wheel = f"dist/{project['name'].replace('-', '_')}-*.whl"
    sources = [wheel, "git+file://$PWD", *(f".[{extra}]" for extra in project["optional-dependencies"])]
    assert words in [["wheel", "--no-deps", "--wheel-dir", "dist", "."], *(["install", one] for one in sources)]


def run_module(words):
    assert words[0] == "-m"
    shutil.copytree(ROOT / "docs", "docs", dirs_exist_ok=True)
    sys.argv = words[1:]
    runpy.run_module(words[1], run_name="__main__")


def check_synopsis(line):
    command = COMMANDS[line.split()[1]]
    flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", line)) <= flags | {"--help"}


def follow(shown, names, refused):
    """Do as the page says. Returns the output of what was run, and None for anything else."""
    assert shown.kind != "unknown", "a block must be a command, a formula, an example, a file or an excerpt"
    if shown.kind == "file":
        Path(shown.label).write_text(shown.text, encoding="utf-8")
    elif shown.kind == "toml":
        tomllib.loads(shown.text)
    elif shown.kind == "synopsis":
        check_synopsis(shown.text)
    elif shown.kind == "python":
        with redirect_stdout(io.StringIO()) as screen:
            exec(shown.text, names)
        return screen.getvalue()
    elif shown.kind == "command":
        program, *words = shlex.split(shown.text, comments=True)
        if program == "planner":
            status, output = call_once(words)
            assert status == (2 if refused else 0), output
            return output
        {"make": check_make, "pip": check_pip, "python": run_module}[program](words)
    return None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_reader_can_follow_the_page(page, reader):
    text = page.read_text(encoding="utf-8")
    steps, names, output, stale = list(shown_in(text)), {"__name__": "__main__"}, None, {}
    for shown, after in zip(steps, [*steps[1:], None], strict=False):
        try:
            if shown.kind == "excerpt":
                assert output is not None, "an excerpt needs a command before it"
                if (today := excerpt(output, shown.label)) != shown.text:
                    stale[shown] = today
            else:
                refused = after and after.kind == "excerpt" and after.text.startswith("error:")
                printed = follow(shown, names, refused)
                output = output if printed is None else printed
        except Exception as error:
            error.add_note(f"{page.name}, line {shown.lines.start + 1}: {shown.text}")
            raise
    if stale and os.environ.get("PLANNER_REWRITE"):
        lines = text.split("\n")
        for shown, today in reversed(stale.items()):
            lines[shown.lines.start + 1 : shown.lines.stop - 1] = today.splitlines()
        page.write_text("\n".join(lines), encoding="utf-8")
    else:
        assert "".join(shown.text for shown in stale) == "".join(stale.values()), "PLANNER_REWRITE=1 rewrites these"


def everything(kind, pages=PAGES):
    return [one.text for page in pages for one in shown_in(page.read_text(encoding="utf-8")) if one.kind == kind]


def test_every_command_is_run_by_some_page():
    assert {line.split()[1] for line in everything("command") if line.startswith("planner ")} >= set(COMMANDS)


def test_every_public_name_has_an_example():
    examples = "".join(everything("python", [ROOT / "docs" / "python.md"]))
    assert set(re.findall(r"\bplanner\.(\w+)", examples)) == set(planner.__all__)


def test_every_public_function_is_shown_with_its_parameters():
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    shown = {
        name: re.findall(r"(?:^|, )(\w+)", words) for name, words in re.findall(r"^\| `(\w+)\((.*)\)` ", page, re.M)
    }
    functions = {name: one for name in planner.__all__ if inspect.isfunction(one := getattr(planner, name))}
    assert shown == {name: list(inspect.signature(one).parameters) for name, one in functions.items()}


def test_an_excerpt_marks_what_it_leaves_out():
    output = "Title\nFits  yes  \n      just\nStep  1 s\n\nTime  s\nhost  1\n\nNote  none\n"
    assert (
        excerpt(output, ".. Fits, Time .., Note")
        == "Title\nFits  yes\n      just\n...\nTime  s\nhost  1\n\nNote  none\n"
    )
    with pytest.raises(AssertionError, match="no further line"):
        excerpt(output, "Step, Fits")
