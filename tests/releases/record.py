"""Records a release: `python tests/releases/record.py CHECKOUT` writes a folder here, named for CHECKOUT's commit.

Everything in the folder is made by CHECKOUT's own code.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir, suppress
from pathlib import Path


def store_files(interface):
    """Store, in the folder `stored`, one file of each kind that users keep."""
    run = interface.run_command
    interface.write_inputs()
    Path("stored").mkdir()
    run("init stored/starter.toml")
    run("search stored/starter.toml --budget 5 --set search.pp=2 -o stored/winner.toml")
    run("sweep job.json --over layout.ep=2,3 -o stored/sweep.json")
    run("calibrate runs.jsonl gemms.csv -o stored/profile.toml")
    echoes = {
        "echoed-scenario": "run composer-2.5 --set training.tokens=1T --set cluster.nic_gbps=400",
        "echoed-programme": "plan composer-2.5-programme",
        "echoed-serving": "inference kimi-k2.5-serving",
    }
    for name, line in echoes.items():
        scenario = json.loads(run(f"{line} --json"))["scenario"]
        Path(f"stored/{name}.json").write_text(json.dumps(scenario, indent=1) + "\n")
    store_interrupted_sweep(interface)
    store_address()


def store_interrupted_sweep(interface):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        interface.planner.sweep(interface.JOB, {"layout.ep": [1, 2, 4]}, keep_in=".", progress=interrupt)
    (journal,) = Path().glob("*.partial")
    journal.rename("stored/sweep.partial")


def store_address():
    """A dashboard address with every kind of parameter: a scenario, changes, an upload, a view and a baseline."""
    from planner.views.dashboard.state import State, Upload

    system = tomllib.loads(Path("stored/profile.toml").read_text())["system"]
    state = State(
        scenario="one-node",
        uploads={"system": Upload("profile.toml", system)},
        changes={"layout.ep": "4", "training.precision": "bf16"},
        view="network",
        baseline=State("one-node").query,
    )
    Path("stored/address.txt").write_text(state.query + "\n")


def store_lists(interface):
    """Store each list in the folder `lists`, as JSON with one name on a line."""
    Path("lists").mkdir()
    for name, make_list in interface.LISTS.items():
        lines = [f"{json.dumps(key)}: {json.dumps(sorted(members))}" for key, members in sorted(make_list().items())]
        Path(f"lists/{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    checkout = Path(sys.argv[1]).resolve()
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"], text=True).strip()
    folder = Path(__file__).resolve().with_name(commit)
    if folder.exists():
        sys.exit(f"{folder} exists: a release is recorded once.")

    sys.path.insert(0, str(checkout))
    os.environ["PYTHONPATH"] = str(checkout)  # for worker processes
    import interface

    if not Path(interface.planner.__file__).is_relative_to(checkout):
        sys.exit(f"{checkout} is not a checkout of the planner.")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = scratch
        store_files(interface)
        store_lists(interface)
        for file in [*Path("stored").iterdir(), *Path("lists").iterdir()]:
            if scratch in file.read_text() or str(checkout) in file.read_text():
                sys.exit(f"{file} holds a path of this machine.")
        for name in ("stored", "lists"):
            shutil.copytree(name, folder / name)
    print(f"Wrote {folder}.")


if __name__ == "__main__":
    main()
