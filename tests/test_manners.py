"""What holds for every registered command: its help, its screen, its files, and how it ends."""

import csv
import json
import os
import re
import resource
import shlex
import stat
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import typer
from launch_files import SMALL_GPT
from processes import interrupted, started

import planner
from planner.cli import output
from planner.cli.app import app
from planner.files.write import write_text
from planner.studies.common import workers

GROUP = typer.main.get_command(app)
COMMANDS = GROUP.commands
ANSWERING = [name for name in COMMANDS if name != "dashboard"]
JOB = {
    "model": {"layers": 2, "hidden": 512, "heads": 4, "ffn": 1024, "vocab": 4096},
    "cluster": {"system": "h100", "gpus": 2},
    "training": {"seq_len": 512, "global_batch": 4},
}
NARROW = "--budget 2 --set search.pp=1 --set search.tp=1 --set search.cp=1"
# Quick arguments for each command. A command that is not listed is run with the example in its help.
QUICK = {
    "run": "job.json --no-advice",
    "muon": "job.json --set optimizer.name=muon",
    "search": f"job.json {NARROW}",
    "size": f"job.json {NARROW} --global-batch 8",
    "sweep": "job.json --over layout.tp=1,2,3",
    "compare": "job.json --over layout.tp=1,2,3",
    "mesh": "job.json",
    "sensitivity": "job.json --versus layout.tp=2",
    "export": "job.json --to pytorch",
    "import": "train.sh --set cluster.system=h100",
    "plan": "job.json --tokens 1B",
    "init": "",
    "diagnose": "runs.jsonl",
    "validate": "runs.jsonl",
    "calibrate": "gemm.csv --system h100 -o ours.toml --force",
}
FILES = {
    "run": "--trace out.json",
    "init": "out.toml",
    "search": "-o out.toml",
    "size": "-o out.toml",
    "sweep": "-o out.csv",
    "export": "-o out.py",
    "import": "-o out.toml",
    "calibrate": "-o out.toml",
}
PRINT_FILES = {"show", "export", "schema"}  # their output is a file's text, and not a screen
# Rich markup, an emoji code, terminal escape sequences, a carriage return and a right-to-left override.
HOSTILE_NAME = "[/b]:x:\x1b]0;title\x07\x9b2J\r\u202e"
STYLE = re.compile(r"\x1b\[([\d;]*)m")


def flags(command):
    return [flag for parameter in COMMANDS[command].params for flag in parameter.opts]


def example(text):
    """The words that a shell would get if the example were pasted."""
    (line,) = re.findall(r"^  Example: (.*)\n(?=\n|  \S)", text.replace("\\\n", ""), re.MULTILINE)
    return shlex.split(line)


@pytest.fixture
def quick(cli, monkeypatch, tmp_path):
    """A function from a command's name to a quick command line for it. The files that those name are written."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run = {"id": HOSTILE_NAME, "family": HOSTILE_NAME, "scenario": JOB, "measured": {"step_time_s": 0.1}}
    Path("job.json").write_text(json.dumps(JOB))
    Path("runs.jsonl").write_text(json.dumps(run))
    Path("train.sh").write_text(f"torchrun --nproc-per-node 2 pretrain_gpt.py {SMALL_GPT}")
    Path("gemm.csv").write_text("m,n,k,dtype,time_us\n4096,4096,4096,bf16,220\n8192,8192,8192,bf16,1700\n")

    def command_line(name):
        if name in QUICK:
            return [name, *QUICK[name].split()]
        return example(cli(name, "--help")[1])[1:]

    return command_line


def test_the_first_help_names_each_command_with_a_whole_sentence(cli):
    status, out, _ = cli("--help")
    assert status == 0 and max(map(len, out.splitlines())) <= 80
    assert re.findall(r"^  ([a-z]+) .*[^.]\.$", out.partition("Commands:")[2], re.MULTILINE) == list(COMMANDS)
    assert cli("--version") == (0, f"planner {planner.__version__}\n", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_and_has_an_example_that_can_be_pasted(cli, command):
    status, out, errors = cli(command, "--help")
    assert (status, errors) == (0, "") and max(map(len, out.splitlines())) <= 80
    assert all(parameter.help for parameter in COMMANDS[command].params)
    words = example(out)
    assert words[:2] == ["planner", command]
    COMMANDS[command].make_context(command, words[2:])


@pytest.mark.parametrize("command", ANSWERING)
def test_on_a_terminal_a_screen_fits_and_a_name_is_text(cli, quick, monkeypatch, command):
    words = quick(command)
    if "--set" in flags(command):
        words += ["--set", f"model.name={json.dumps(HOSTILE_NAME)}"]
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    status, out, errors = cli(*words)
    lines = STYLE.sub("", out).split("\n")
    assert status == 0 and all(line.isprintable() for line in lines) and "\x1b]" not in errors
    assert {code for codes in STYLE.findall(out + errors) for code in codes.split(";")} <= set("01234")
    assert command in PRINT_FILES or (max(map(len, lines)) <= 80 and "…" not in out)


def test_colour_and_progress_are_there_to_be_turned_off(cli, quick, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    assert cli(*quick("sweep"), "--json")[2] == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    _, out, errors = cli(*quick("sweep"), "--json")
    assert len(json.loads(out)["rows"]) == 3 and "Points" in errors
    assert "\x1b[1;32mfits" in cli(*quick("run"))[1]
    with output.progress() as tell:
        tell("reading [/b].log")
    assert "reading [/b].log" in cli("--version")[2]


def test_a_sweep_of_long_values_keeps_its_columns(cli, quick):
    over = ["stack.attention=cudnn,flash3", "optimizer.share_across_replicas=false", f"model.name={'n' * 30}"]
    out = cli("sweep", "job.json", *(word for one in over for word in ("--over", one)))[1]
    head, *rows = (line for line in out.splitlines() if " Fits " in line or " yes " in line)
    assert [row.index(" yes ") for row in rows] == [head.index("Fits")] * 2 and len(head) <= 80
    assert "Tok/s/GPU" in head and "attention" in head and "n" * 30 in out.partition("Points")[0]


def test_messages_show_control_characters_and_quote_a_command(cli):
    assert "\x1b" not in (message := cli("show", HOSTILE_NAME)[2]) and r"\x1b]0;title\x07" in message
    assert cli("init", "my $job.toml")[1].endswith("planner run 'my $job.toml'\n")


def test_a_csv_cell_is_never_a_formula(cli, quick):
    names = ["=1+1", "\t@a", "\r+b", "\x00-c"]
    assert cli("sweep", "job.json", "--over", "model.name=" + ",".join(map(json.dumps, names)), "-o", "r.csv")[0] == 0
    with Path("r.csv").open(newline="") as lines:
        assert [row[0] for row in csv.reader(lines)][1:] == ["'=1+1", "'\t@a", "' +b", "' -c"]


@pytest.fixture
def offered(cli, monkeypatch):
    """What bash is offered at the end of a line."""

    def complete(line):
        words = ["planner", *line.split(" ")]
        monkeypatch.setenv("_PLANNER_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", " ".join(words))
        monkeypatch.setenv("COMP_CWORD", str(len(words) - 1))
        return cli()[1].split()

    return complete


@pytest.mark.parametrize("command", COMMANDS)
def test_the_shell_completes_a_command_its_options_and_its_scenario(offered, command):
    assert command in offered(command[:2])
    assert set(offered(f"{command} --")) >= {flag for flag in flags(command) if flag.startswith("--")}
    if "--set" in flags(command) and COMMANDS[command].params[0].name != "files":
        Path("ours.toml").touch()
        assert {"one-node", "ours.toml"} <= set(offered(f"{command} o"))
        assert offered(f"{command} ou") == []  # the shell's own list of files takes over


def test_the_shell_completes_other_shipped_names(offered):
    assert offered("run --system b") == ["b200", "b300"] and "kimi-k2.5" in offered("size --model k")
    assert offered("compare base") == offered("show base") == ["base-models"]
    assert offered("export one-node --to m") == ["megatron"]


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


@contextmanager
def redirected_to(file, *streams):
    with pytest.MonkeyPatch.context() as patch, file:
        for stream in streams:
            patch.setattr(sys, stream, file)
        yield
        with suppress(OSError):
            file.close()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("command", ANSWERING)
def test_a_full_disk_as_standard_output_gets_a_message(cli, quick, command):
    words = quick(command)
    with redirected_to(Path("/dev/full").open("w"), "stdout"):
        status, _, errors = cli(*words)
    assert status == 1 and errors.endswith("error: the output: cannot be written: No space left on device.\n")


@pytest.mark.parametrize("command", [name for name in COMMANDS if name in FILES or "--report" in flags(name)])
@pytest.mark.thorough
def test_a_closed_pipe_costs_no_file(cli, quick, command):
    files = FILES.get(command, "").split()
    if "--report" in flags(command):
        files += ["--report", "out.html"]
    words = quick(command) + files
    with redirected_to(closed_pipe(), "stdout", "stderr"):
        status = cli(*words)[0]
    assert status in (0, 1) and all(Path(name).stat().st_size for name in files if name.startswith("out."))


@contextmanager
def file_size_limit(size):
    """Act as a disk that is full after `size` bytes of a file. Bytecode is not written, since it would be cut short."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("command", "file"), [*FILES.items(), ("run", "--report out.html")])
def test_a_full_disk_leaves_the_file_that_was_there(cli, quick, command, file):
    words, path = [*quick(command), *file.split(), "--force"], Path(file.split()[-1])
    path.write_text("mine")
    before = set(Path().iterdir())
    with file_size_limit(40):
        status, _, errors = cli(*words)
    assert status and errors.endswith(": File too large.\n")
    assert (path.read_text(), set(Path().iterdir())) == ("mine", before)


def test_files_are_written_in_one_place():
    writes = re.compile(r"\.write_(text|bytes|html|image)\(|open\([^)]*\"[wax]b?\"|\"xb\"")
    package = Path(planner.__file__).parent
    writers = {path.name for path in package.rglob("*.py") if writes.search(path.read_text(encoding="utf-8"))}
    assert writers == {"write.py", "journal.py", "uploads.py", "uploaded_file.py", "streams.py"}


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    script, link = tmp_path / ("n" * 250 + ".sh"), tmp_path / "link.sh"
    script.touch(0o700)
    link.symlink_to(script)
    write_text(link, "new")
    assert (script.read_text(), stat.S_IMODE(script.stat().st_mode), link.is_symlink()) == ("new", 0o700, True)


def test_ctrl_c_during_a_write_leaves_the_file_that_was_there(cli, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    Path("job.toml").write_text("mine")
    monkeypatch.setattr(os, "fsync", interrupt)
    assert cli("init", "job.toml", "--force") == (130, "", "")
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_unbuffered_output_is_not_cut_short_in_silence(tmp_path):
    start = "import resource as r, planner.cli as c; r.setrlimit(r.RLIMIT_FSIZE, (40, 40)); c.main()"
    with (tmp_path / "out").open("w") as out:
        command = [sys.executable, "-uBc", start, "mesh"]
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "error: the output: cannot be written: File too large.\n")


# The workers never finish, so the search waits for them once it has its own winner.
ENDLESS_TARGETS = """
import os, time
from planner.studies.search import launchable, search
def endless(*_):
    time.sleep(600)
def announced(self, find=search._Search.find_alternatives):
    find(self)
    os.write(1, b"\\n")
search.cores, launchable.best_for, search._Search.find_alternatives = lambda: 2, endless, announced
"""


def test_ctrl_c_ends_a_searchs_workers():
    with started("search", "one-node", *NARROW.split(), before=ENDLESS_TARGETS) as process:
        assert process.stdout.readline() == "\n"
        assert interrupted(process) == (130, "")


def large_reply(number):
    time.sleep(0.001)
    return bytes([number]) * 2**20


def test_workers_can_be_dropped_in_the_middle_of_a_reply(monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 2)
    for _ in range(5):
        replies = workers.parallel_map(large_reply, range(100))
        assert [next(replies)[0] for _ in range(3)] == [0, 1, 2]
        replies.close()


def test_a_killed_worker_is_named(monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 2)
    with pytest.raises(ChildProcessError, match="a worker process was killed"):
        list(workers.parallel_map(os._exit, [1, 1], heavy=True))
