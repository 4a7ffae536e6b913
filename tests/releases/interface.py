"""Lists the public interface of whichever planner is imported.

Each function in `LISTS` returns a mapping from a name to its members, such as from a command to its flags. A release
keeps its promise if its lists have every name and member that an earlier release's lists have.
"""

import csv
import inspect
import io
import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import typer

import planner
from planner.cli import main
from planner.cli.app import app

JOB = {
    "model": {"layers": 2, "hidden": 512, "heads": 4, "vocab": 4096, "experts": 8, "top_k": 2, "expert_ffn": 256},
    "cluster": {"system": "h100", "gpus": 4},
    "training": {"seq_len": 2048, "global_batch": 8, "tokens": "1B", "recompute": "full"},
    "layout": {"ep": 2},
    "optimizer": {"name": "muon"},
    "search": {"tp": 1, "pp": 1, "cp": 1, "budget": 2},
}
RL = {"tasks": 100, "turns": 2, "output_tokens": 100, "prompt_tokens": 200}
MEASURED = {"step_time_s": 0.03, "allocated_gib": 0.5, "reserved_gib": 0.7}

# The keys of a list are recorded under these labels. Add to them freely, but change none: earlier lists rely on them.
JSON_COMMANDS = {
    "run": "run job.json --advice",
    "muon": "muon job.json",
    "mesh": "mesh --cp 2 --ep 8",
    "list": "list",
    "show scenario": "show one-node",
    "show model": "show kimi-k2.5",
    "show system": "show b300",
    "show stack": "show megatron",
    "search": "search job.json",
    "search, nothing fits": "search job.json --model qwen3-30b-a3b",
    "size": "size job.json --days 1",
    "sweep": "sweep job.json --over layout.ep=2,3",
    "compare": "compare job.json --over layout.ep=2,4",
    "sensitivity": "sensitivity job.json --versus layout.ep=4",
    "plan": "plan job.json --start 2030-01-01 --versus layout.ep=4",
    "plan, RL": "plan rl.json",
    "inference": "inference --model qwen3-0.6b --system h100",
    "export": "export job.json --to megatron",
    "diagnose": "diagnose runs.jsonl",
    "import": "import train.sh --set cluster.system=h100",
    "validate": "validate runs.jsonl",
    "calibrate": "calibrate gemms.csv --system h100 -o fitted.toml --force",
}
# What lies under these keys is named by the input or chosen by a prediction, so it is no part of the interface.
FREE_FORM = {
    "files",
    "why_assumed",
    "changes",
    "set",
    "point",
    "over",
    "settings",
    "versus",
    "scenario",
    "keys",
    "profile",
    "moved",
    "mesh_degrees",
    "not_varied",
}
# The attributes that the manual names and that are not also keys of the answer's JSON.
OTHER_ATTRIBUTES = {"load()": ["to_file"], "advise()[]": ["result"], "sweep().rows[]": ["figures"]}


def run_command(line):
    """Run a command line in this process, and return its standard output. It must succeed."""
    out, errors = io.StringIO(), io.StringIO()
    with mock.patch.object(sys, "argv", ["planner", *line.split()]), redirect_stdout(out), redirect_stderr(errors):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    assert not status, f"planner {line}: {errors.getvalue()}"
    return out.getvalue()


def write_inputs():
    """Write the files that the command lines name into the working folder."""
    Path("job.json").write_text(json.dumps(JOB))
    Path("rl.json").write_text(json.dumps(rl_job()))
    Path("runs.jsonl").write_text(json.dumps({"scenario": JOB, "measured": MEASURED}))
    Path("train.sh").write_text(
        "torchrun --nproc-per-node 2 pretrain_gpt.py --num-layers 2 --hidden-size 512 --num-attention-heads 4 "
        "--vocab-size 4096 --seq-length 512 --micro-batch-size 1 --bf16"
    )
    Path("gemms.csv").write_text("m,n,k,time_us\n4096,4096,4096,220\n8192,8192,8192,1700\n")


def rl_job():
    return JOB | {"training": {"seq_len": 2048, "global_batch": 24}, "rl": RL}


def commands():
    """Each command's arguments and flags. The root command is ""."""
    root = typer.main.get_command(app)
    listed = {}
    for name, command in {"": root, **root.commands}.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        listed[name] = {f"argument {number}" for number in range(1, len(arguments) + 1)}
        for parameter in command.params:
            if parameter.param_type_name == "option":
                listed[name] |= _spellings(parameter)
    return listed


def _spellings(option):
    flags = {*option.opts, *option.secondary_opts}
    if option.is_flag:
        return flags
    with_value = {f"{flag} VALUE" for flag in flags}
    if option.multiple:
        return with_value | {f"{flag} VALUE, repeated" for flag in flags}
    return with_value


def scenario_keys():
    """Each dotted key of `planner schema`, with the values that the schema enumerates for it."""
    schema = json.loads(run_command("schema"))
    listed = defaultdict(set)

    def visit(node, key):
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            visit(schema["definitions"][node["$ref"].rpartition("/")[2]], key)
        listed[key].update(str(value) for value in node.get("enum", []))
        if "const" in node:
            listed[key].add(str(node["const"]))
        for option in [*node.get("anyOf", []), node.get("items")]:
            visit(option, key)
        if key.startswith("phase."):  # a phase's tables are the scenario's own, which are listed once
            return
        for name, child in node.get("properties", {}).items():
            visit(child, f"{key}.{name}".lstrip("."))
        visit(node.get("additionalProperties"), f"{key}.*")

    visit(schema, "")
    return listed


def json_keys():
    """The keys of every object that the commands print with `--json`, by its path, and the columns of a sweep's CSV."""
    write_inputs()
    listed = defaultdict(set)

    def visit(value, path):
        if isinstance(value, list):
            for item in value:
                visit(item, f"{path}[]")
        elif isinstance(value, dict):
            listed[path].update(value)
            if _is_result(value) and path != "run: ":  # a result's inner keys are listed once, under `run`
                return
            for key in value.keys() - FREE_FORM:
                visit(value[key], f"{path}.{key}")

    for label, line in JSON_COMMANDS.items():
        visit(json.loads(run_command(f"{line} --json")), f"{label}: ")
    echoed = json.loads(run_command("run job.json --json"))["scenario"]
    listed["run: .scenario"] = {key for key, _ in leaves(echoed)}
    run_command("sweep job.json --over layout.ep=2 -o rows.csv --force")
    listed["sweep: CSV columns"] = next(csv.reader(Path("rows.csv").read_text().splitlines()))
    return listed


def _is_result(tree):
    return {"step", "memory", "mesh"} <= tree.keys()


def shipped_validation_keys():
    """The keys that `validate` prints for the shipped runs, which alone have `serving`. It simulates all of them."""
    printed = json.loads(run_command("validate --json"))
    listed = {f"validate: .{key}": value for key, value in printed.items() if isinstance(value, dict)}
    return {"validate: ": printed} | listed


def missing_names(released, current):
    missing = [key for key in released if key not in current]
    for key in released.keys() & current.keys():
        missing += [f"{key} -> {member}" for member in released[key] if member not in current[key]]
    return missing


def leaves(tree, prefix=""):
    """Each value of nested tables, with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def python_names():
    """The names in `planner.__all__`, the functions' parameters, and the documented attributes of their answers."""
    listed = defaultdict(set)
    for name in planner.__all__:
        value = getattr(planner, name)
        listed["planner"].add(name)
        if inspect.isfunction(value):
            listed[f"planner.{name}"] = _parameters(value)
    listed["planner.ScenarioError is a"] = {base.__name__ for base in planner.ScenarioError.__mro__}

    scenario = planner.load(JOB)
    answers = {
        "load()": scenario,
        "simulate()": planner.simulate(scenario),
        "advise()[]": planner.advise(scenario)[0],
        "search()": planner.search(JOB),
        "size()": planner.size(JOB, days=1),
        "sweep()": planner.sweep(JOB, {"layout.ep": [2]}),
        "compare()": planner.compare([JOB], {"layout.ep": [2, 4]}),
        "plan()": planner.plan(rl_job()),
        "inference()": planner.inference({"model": "qwen3-0.6b", "cluster": {"system": "h100"}}),
    }
    for path, answer in answers.items():
        listed[path].add("to_dict")
        _add_attributes(listed, path, answer, answer.to_dict())
    return listed


def _parameters(function):
    """The ways in which a caller can pass each parameter, or leave it out."""
    ways = set()
    for position, parameter in enumerate(inspect.signature(function).parameters.values(), 1):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            ways.add(f"{parameter.name} at position {position}")
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            ways.add(f"{parameter.name} by keyword")
        if parameter.default is not parameter.empty:
            ways.add(f"{parameter.name} left out")
    return ways


def _add_attributes(listed, path, value, tree):
    """The manual says that attributes are named as the JSON's keys, so walk an answer beside its JSON, `tree`."""
    if isinstance(tree, list):
        for item, subtree in zip(value, tree, strict=True):
            _add_attributes(listed, f"{path}[]", item, subtree)
        return
    if not isinstance(tree, dict):
        return
    if isinstance(value, Mapping):
        listed[path].add("is a mapping")
        return

    listed[path].update(name for name in OTHER_ATTRIBUTES.get(path, []) if hasattr(value, name))
    if isinstance(value, planner.Scenario):  # only its methods are public
        listed[path].add("is a Scenario")
        return
    if isinstance(value, planner.Result) and path != "simulate()":
        listed[path].add("is a Result")
        return
    for key, subtree in tree.items():
        if hasattr(value, key):
            listed[path].add(key)
            _add_attributes(listed, f"{path}.{key}", getattr(value, key), subtree)


def shipped_names():
    """The names of `planner list`, by kind."""
    listing = json.loads(run_command("list --json"))
    del listing["format"]
    return listing


def dashboard_app():
    """The dashboard's Flask app, which needs no port to answer requests."""
    from planner.views.dashboard.app import make_app
    from planner.views.dashboard.state import State

    return make_app({}, State(), planner.__version__).server


def dashboard_routes():
    """The addresses that the dashboard answers, and the values of its `view` parameter."""
    from planner.views.dashboard.pages import TABS

    downloads = ["scenario", "report", "torchtitan", "megatron", "pytorch"]
    client = dashboard_app().test_client()
    query = "?format=1&scenario=one-node&model=qwen3-0.6b&layout.ep=1"
    routes = set()
    if client.get("/" + query).status_code == 200:
        routes.add("/")
    for name in downloads:
        response = client.get(f"/download/{name}{query}")
        if "attachment" in response.headers.get("Content-Disposition", ""):  # Dash answers any other path with its page
            routes.add(f"/download/{name}")
    return {"routes": routes, "view": {tab.lower() for tab in TABS}}


LISTS = {
    "commands": commands,
    "scenario-keys": scenario_keys,
    "json-keys": json_keys,
    "shipped-validation-keys": shipped_validation_keys,
    "python-names": python_names,
    "shipped-names": shipped_names,
    "dashboard-routes": dashboard_routes,
}
