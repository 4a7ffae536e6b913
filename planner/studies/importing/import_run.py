"""`import_run`: the scenario of a real run, from its launch files and its log."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.files.read import plain
from planner.files.tree import Tree, flattened, merged, nested
from planner.mesh.job import Job
from planner.spec.loading.aliases import resolve_override_aliases
from planner.spec.loading.profiles import load_model
from planner.spec.loading.scenario import read_scenario
from planner.spec.model import Model
from planner.studies.importing import deepspeed, exports, launcher
from planner.studies.importing.draft import UNUSED_ENV, Draft
from planner.studies.importing.log import Log, read_hardware
from planner.studies.importing.measurements import measure
from planner.studies.importing.megatron.flags import from_table
from planner.studies.importing.megatron.run import read_megatron
from planner.studies.importing.other_job import other_job
from planner.studies.importing.presets import state_model
from planner.studies.importing.result import ImportedRun
from planner.studies.importing.sources import Sources
from planner.studies.importing.torchtitan.run import read_torchtitan
from planner.studies.importing.unresolved import readable
from planner.workload.legality import legal_job

FilePath = str | os.PathLike[str]


def import_run(
    files: FilePath | Iterable[FilePath],
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Mapping[str, object] | None = None,
) -> ImportedRun:
    """Read the files of one run: any of its scripts, configs and logs, and its model's config.json. None is run.

    `env` gives the variables that a script takes from outside, and `overrides` maps dotted keys to values, as `--set`
    does. Whatever the files leave open is asked for in one `ScenarioError`.
    """
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else list(map(Path, files))
    if not isinstance(overrides, Mapping | None):
        raise refuse("overrides", overrides, "must map dotted keys to values")
    sources = Sources.of(paths)
    draft = Draft(resolve_override_aliases(plain(overrides or {})))
    log = sources.log()
    variables = _checked_env(env or {})
    framework = _read(sources, log, variables, draft)
    job = _job(draft)

    if export := sources.one("Python export"):
        draft.unmodelled += () if draft.overrides else exports.unread_lines(export.text, job)
    if framework == "torchtitan":
        tokens = job.scenario.training.step_tokens / job.scenario.cluster.gpus
        log.reports = {step: report._replace(seconds=report.seconds * tokens) for step, report in log.reports.items()}
    has_log = bool(sources.all("Megatron log", "torchtitan log"))
    if has_log and (other := other_job(draft, log, _model_of_files(sources, log, variables, draft, job), job)):
        draft.notes.append(f"Nothing is measured: the log is of a run with {other}.")
        has_log = False
    measured, timing = measure(log, job.scenario, draft.notes) if has_log else ({}, None)
    return ImportedRun(
        scenario=job.scenario,
        framework=framework,
        files={str(file.path): file.kind for file in sources.files},
        measured=measured,
        timing=timing,
        assumed=draft.still_assumed(),
        unmodelled=tuple(dict.fromkeys(draft.unmodelled)),
        differences=tuple(draft.differences),
        notes=tuple(draft.notes),
    )


def _checked_env(env: Mapping[str, object]) -> dict[str, str]:
    for name in env:
        if not re.fullmatch(r"\w+", str(name), re.ASCII):
            raise refuse("--env", name, "must be a variable's name, or the number of a script's argument")
    return {str(name): str(value) for name, value in env.items()}


def _read(sources: Sources, log: Log, env: dict[str, str], draft: Draft) -> str:
    """Fill the draft, and return the name of the framework."""
    used: set[str] = set()
    launch = _launch(sources, log, env, used, draft)
    model = sources.model()
    export = sources.one("Python export")
    texts = [file.text for file in sources.all("script", "Python export")]
    for text in texts:
        exports.read_comments(text, draft)
    read_hardware(log, draft)
    if "model" in draft.overrides:  # the layout's rules need the model's layers
        draft.state("model", _overriding_model(draft))

    titan = sources.all("torchtitan config", "torchtitan log") or launch.is_torchtitan
    megatron = sources.all("Megatron flags", "Megatron log") or (launch.arguments and not launch.is_torchtitan)
    if (titan or export) and (megatron or sources.all("DeepSpeed config")):
        raise ScenarioError("The files are of two frameworks. Import one run at a time.")
    if export and not exports.is_recipe(export.text):
        exports.read_skeleton(export.text, draft)
        framework = "pytorch"
    elif titan or export:
        file = sources.one("torchtitan config", "Python export")
        config = exports.recipe_settings(export.text) if export else flattened(file.table) if file else None
        if file and not export:
            named = launch.titan_config or launcher.cut(log.echoed.split()).titan_config
            launcher.note_other_config(named, file.path, draft)
        framework = read_torchtitan(config, launch, log, model, draft)
    elif megatron:
        flags: Tree = {}
        for file in sources.all("Megatron flags"):
            flags |= from_table(file.table, launch.variables | env, used)
        hint = "".join(map(exports.model_named, texts))
        if zero := sources.one("DeepSpeed config"):
            named = launch.option("deepspeed-config") or log.settings.get("deepspeed-config")
            launcher.note_other_config(named and str(named), zero.path, draft)
        framework = read_megatron(flags, launch, log, model, _deepspeed_config(sources, launch), draft, hint)
    elif zero := sources.one("DeepSpeed config"):
        if model:
            state_model(draft, model)
        deepspeed.read_alone(zero.table, draft)
        framework = "deepspeed"
    else:
        raise ScenarioError("No file has the run's settings. Give its launch script, its config or its log.")
    if not any(map(exports.model_named, texts)):  # an export's comments say what its nodes are
        launcher.read_node_size(launch, draft)
    if unused := [name for name in env if name not in used]:
        draft.notes.append(f"{UNUSED_ENV} {', '.join(unused)}: no script takes it from outside.")
    return framework


def _overriding_model(draft: Draft) -> Any:
    job = {"cluster": {"system": "h100", "gpus": 1}, "training": {"seq_len": 1, "global_batch": 1}}
    return read_scenario(job, {"model": draft.overrides["model"]}).written["model"]


def _launch(sources: Sources, log: Log, env: dict[str, str], used: set[str], draft: Draft) -> launcher.Launch:
    scripts = {file.path: file.text for file in sources.all("script")}
    if not scripts:
        return launcher.Launch()
    try:
        return launcher.read_scripts(scripts, env, used)
    except ScenarioError as error:
        if not log.is_complete:
            raise
        draft.notes.append(f"Only the log is read. {error}")
        return launcher.Launch()


def _deepspeed_config(sources: Sources, launch: launcher.Launch) -> Tree | None:
    """The file, or the one that the script writes with a here-document."""
    if file := sources.one("DeepSpeed config"):
        return file.table
    for document in reversed(launch.documents):
        try:
            table = plain(json.loads(readable(document)))
        except (ValueError, RecursionError):
            continue
        if "zero_optimization" in table:
            return dict(table)
    return None


def _job(draft: Draft) -> Job:
    draft.require("cluster.system", "the files do not name the GPU; `planner list` shows the systems")
    if not draft.questions:
        draft.require("model", "the files give no shape")
    _check_gpus(draft)
    draft.raise_questions()
    scenario = _job_of(draft, draft.overrides).scenario
    if scenario.model.experts and scenario.layout.ep > 1:
        draft.assume("training.routing", "natural", "a trained router; early steps from scratch are `untrained`")
    if scenario.cluster.gpus > scenario.system.gpus_per_domain and "cluster.nic_gbps" not in draft.keys:
        rate = scenario.system.nic_gbps
        draft.assumed["cluster.nic_gbps"] = f"the system's usual network, of {rate:g} Gb/s for each GPU"
    elif "cluster.network" in draft.keys and scenario.cluster.gpus <= scenario.system.gpus_per_domain:
        draft.notes.append(
            f"The job is taken to fit in one {scenario.system.scale_up_name} domain. If it spanned nodes, set "
            "cluster.gpus_per_node and cluster.gpus_per_domain."
        )
    return _job_of(draft, draft.overrides)


def _check_gpus(draft: Draft) -> None:
    """A script's node count is often a default that its layout cannot run on."""
    if "cluster.gpus" not in draft.keys:
        return
    gpus, pp = draft.count("cluster.gpus"), draft.count("layout.pp")
    for first, second in (("tp", "cp"), ("ep", "etp")):
        group = draft.count(f"layout.{first}") * draft.count(f"layout.{second}") * pp
        if gpus % group:
            draft.ask("cluster.gpus", f"the files give {gpus:,}, which {first}·{second}·pp = {group:,} does not divide")


def _job_of(draft: Draft, overrides: Tree) -> Job:
    tree: Tree = {"about": {"assumed": list(draft.still_assumed())}} if draft.still_assumed() else {}
    for section in ("model", "cluster", "training", "layout", "optimizer", "stack"):
        for key, value in draft.keys.items():
            if key.partition(".")[0] == section:
                tree = merged(tree, nested(key, value))
    shape = tree.get("model")
    if isinstance(shape, str):  # `--set model.vocab` may only repeat what made it a preset
        known = read_scenario(tree, {key: overrides[key] for key in overrides if not key.startswith("model.")}).model
        overrides = {
            key: value
            for key, value in overrides.items()
            if not key.startswith("model.") or getattr(known, key.removeprefix("model."), None) != value
        }
    return legal_job(read_scenario(tree, overrides))


def _model_of_files(sources: Sources, log: Log, env: dict[str, str], draft: Draft, job: Job) -> Model | None:
    """The model that the files state, if overrides change it. A vocabulary that they lack is taken to be the job's."""
    others = {key: value for key, value in draft.overrides.items() if key.partition(".")[0] != "model"}
    if others == draft.overrides:
        return None
    alone = Draft(others | {"model.vocab": job.scenario.model.vocab})
    with suppress(ScenarioError):  # the overrides may be what makes them readable
        _read(sources, log, env, alone)
    is_stated = "model" in alone.keys and "model" not in alone.assumed and "--set model=..." not in alone.questions
    return load_model(alone.keys["model"]) if is_stated else None
