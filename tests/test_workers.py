import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
from processes import interrupted, started

from planner.studies.common import workers

# Each worker prints its process id, and then never finishes.
ENDLESS_QUERIES = """
import os, time
from planner.studies.common import workers
from planner.studies.sweeps import executors
def endless(query):
    os.write(1, f"{os.getpid()}\\n".encode())
    time.sleep(600)
workers.cores = lambda: 2
executors.perform = endless
"""
SWEEP = ("sweep", "one-node", "--search", "--over", "cluster.gpus=8,16,32")


@pytest.fixture(autouse=True)
def two_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(workers, "cores", lambda: 2)


def busy_workers(process):
    return [int(process.stdout.readline()) for _ in range(2)]


def slow_if_first(number):
    if number == 0:
        time.sleep(0.2)
    return number, os.getpid()


@pytest.mark.parametrize(("count", "heavy"), [(3, True), (41, False)])
def test_results_come_in_order_from_other_processes(count, heavy):
    numbers, pids = zip(*workers.parallel_map(slow_if_first, range(count), heavy), strict=True)
    assert numbers == tuple(range(count))
    assert os.getpid() not in pids


def test_a_few_light_inputs_start_no_worker():
    assert {pid for _, pid in workers.parallel_map(slow_if_first, range(1, 17))} == {os.getpid()}


def test_an_error_in_a_worker_is_raised_as_it_is():
    with pytest.raises(ValueError, match="invalid literal"):
        list(workers.parallel_map(int, ["1", "x"], heavy=True))


def test_closing_the_results_kills_busy_workers():
    others = set(multiprocessing.active_children())
    results = workers.parallel_map(time.sleep, [0, 600, 600, 600], heavy=True)
    next(results)
    results.close()
    assert set(multiprocessing.active_children()) <= others


def test_ctrl_c_ends_the_command_and_its_workers_without_a_word():
    with started(*SWEEP, before=ENDLESS_QUERIES) as process:
        busy_workers(process)
        assert interrupted(process) == (130, "")


def test_a_killed_worker_ends_the_command_with_one_line():
    with started(*SWEEP, before=ENDLESS_QUERIES) as process:
        os.kill(busy_workers(process)[0], signal.SIGKILL)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (1, "error: a worker process was killed, perhaps for lack of memory.\n")


def test_workers_do_not_outlive_a_killed_command():
    with started(*SWEEP, before=ENDLESS_QUERIES) as process:
        busy_workers(process)
        process.kill()
        _, errors = process.communicate(timeout=60)  # the pipes close only once the workers have gone
    assert errors == ""


def run_script(path, text, **environment):
    path.write_text(f"from planner.studies.common import workers\nworkers.cores = lambda: 2\n{text}")
    command = [sys.executable, path]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=60)
    return done.stdout, done.stderr


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="other start methods need the guard")
def test_a_script_without_a_main_guard_runs_once(tmp_path):
    script = "print('started')\nprint(list(workers.parallel_map(abs, [-1, -2], heavy=True)))"
    assert run_script(tmp_path / "unguarded.py", script) == ("started\n[1, 2]\n", "")


def test_workers_start_when_standard_error_is_not_a_file(tmp_path):
    script = """
import contextlib, io
if __name__ == "__main__":
    with contextlib.redirect_stderr(io.StringIO()):
        print(list(workers.parallel_map(abs, [-1, -2], heavy=True)))
"""
    assert run_script(tmp_path / "redirected.py", script) == ("[1, 2]\n", "")


GROWING_CACHE = """
import sys, time
def grow(number):
    sys.modules["planner"].__dict__.setdefault("cache", []).append(b"x" * 2**23)
    time.sleep(0.4)
    return number
if __name__ == "__main__":
    print(sum(workers.parallel_map(grow, range(12), heavy=True)))
"""


@pytest.mark.thorough
def test_a_worker_whose_memory_grows_is_replaced_in_silence(tmp_path):
    assert run_script(tmp_path / "growing.py", GROWING_CACHE, LOKY_MAX_MEMORY_LEAK_SIZE="1e6") == ("66\n", "")
