"""Telling the user's files apart by their content, and streaming the lines of a log."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from planner.files import strict_yaml
from planner.files.errors import ScenarioError
from planner.files.read import KIB, MAX_YAML_VALUES, MIB, parse_json, parse_toml, plain, read_text
from planner.files.tree import MAX_DEPTH, Tree
from planner.spec.loading import huggingface
from planner.spec.loading.keys import SECTIONS

Kind = Literal[
    "Megatron log",
    "torchtitan log",
    "script",
    "Megatron flags",
    "torchtitan config",
    "DeepSpeed config",
    "model config",
    "Python export",
]

MAX_LOG_BYTES = 1024 * MIB
MAX_SETTINGS_BYTES = 256 * KIB  # any file but a log
SNIFFED_CHARACTERS = 8 * MIB
MAX_LINE_CHARACTERS = 64 * KIB  # a longer line of a log is read in pieces
READS = "a Megatron, ms-swift or torchtitan script, config or log, a DeepSpeed config, a config.json, or an export"

_LOG_SIGNS: dict[Kind, tuple[str, ...]] = {
    "Megatron log": (r"-- arguments --", r"elapsed time per iteration \(ms\): *\d", r"num_layers \.{5}"),
    "torchtitan log": (r"\[titan\] \d", r"device mesh with [\[p]", r"step: +\d+ .{0,40}loss: .{0,120}(?:tps|wps): "),
}
_SHELL_SIGN = re.compile(
    r"\A#!.*sh\b|^\s*+(?:export +)?[A-Za-z_]\w*+\+?=|^#SBATCH|(?:^|\s)--[a-z]|\.sh\b", re.MULTILINE
)
_DEEPSPEED_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_TITAN_TABLES = {"job", "activation_checkpoint", "lr_scheduler", "metrics", "profiling", "float8", "compile"}
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class LaunchFile(NamedTuple):
    """A log is streamed later, and has neither `text` nor `table`."""

    path: Path
    kind: Kind
    text: str = ""
    table: Tree = {}  # noqa: RUF012 - never changed


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        if path.exists() and not path.is_file():
            raise ScenarioError("must be a plain file, and not a folder or a pipe.").at(path)
        if path.stat().st_size > MAX_LOG_BYTES:
            raise ScenarioError("larger than the limit of 1 GiB. Keep the log's start and its last steps.").at(path)
        with path.open("rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
    except ScenarioError:
        raise
    except (OSError, ValueError) as error:
        raise ScenarioError(f"cannot be read: {getattr(error, 'strerror', error)}.").at(path) from None


def log_lines(path: Path) -> Iterator[str]:
    """The lines without colours or their line ends."""
    with _opened(path) as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            yield (_COLOUR.sub("", line) if "\x1b" in line else line).rstrip("\n").replace("\xa0", " ")


def identify(path: Path) -> LaunchFile:
    """Raises a `ScenarioError` for a file of any other kind."""
    with _opened(path) as file:
        head = file.read(SNIFFED_CHARACTERS)
    if not head.strip():
        raise ScenarioError("the file is empty.").at(path)
    # A script's header may quote a log, and a banner that it prints may look like one.
    uncommented = re.sub(r"(?m)^(?:#|[ \t]*+(?:echo|printf) ).*", "", _COLOUR.sub("", head))
    for kind, signs in _LOG_SIGNS.items():
        if any(re.search(sign, uncommented) for sign in signs):
            return LaunchFile(path, kind)
    if "\0" in head[:KIB]:
        raise ScenarioError("not a text file. If it is compressed, unpack it first.").at(path)
    if len(head) > MAX_SETTINGS_BYTES:
        reason = "its first 8 MiB hold no Megatron or torchtitan log, and any other file is limited to 256 KiB."
        raise ScenarioError(reason).at(path)
    try:
        return _settings_file(path, read_text(path))
    except ScenarioError as error:
        raise (error if error.place else error.at(path)) from None


def is_launch_file(path: Path) -> bool:
    """Whether the file has a run's settings or its log. A scenario, a config.json or a trace has not."""
    try:
        return identify(path).kind != "model config"
    except ScenarioError:
        return False


def is_training_log(path: Path) -> bool:
    try:
        return identify(path).kind in _LOG_SIGNS
    except ScenarioError:
        return False


def _settings_file(path: Path, text: str) -> LaunchFile:
    if re.match(r"\s*# moe-planner: ", text) and re.search(r"(?m)^from torch", text):
        return LaunchFile(path, "Python export", text)
    table = _table(text, path.suffix.lower())
    if table is not None and (kind := _kind_of_table(table)):
        return LaunchFile(path, kind, text, table)
    if table and not table.keys().isdisjoint({*SECTIONS, "extends", "phase"}):
        raise ScenarioError("it looks like a scenario already, which `planner run` takes as it is.")
    is_data = path.suffix.lower() in (".toml", ".json", ".jsonl", ".yaml", ".yml", ".py", ".csv")
    if not is_data and _SHELL_SIGN.search(text):
        return LaunchFile(path, "script", text)
    raise ScenarioError(f"not {READS}.")


def _table(text: str, suffix: str) -> Tree | None:
    """The table in JSON, TOML or YAML. A syntax error is raised only where the file's name says which was meant."""
    parsers: dict[str, Callable[[str], object]] = {
        ".json": parse_json,
        ".toml": parse_toml,
        ".yaml": lambda text: strict_yaml.parse(text, MAX_YAML_VALUES, MAX_DEPTH),
    }
    meant = suffix.replace(".yml", ".yaml")
    problem = None
    for ending, parse in parsers.items():
        try:
            table = plain(parse(text))
        except (ValueError, RecursionError) as error:
            problem = " ".join(str(error).split()).rstrip(".") if ending == meant else problem
            continue
        if isinstance(table, dict) and not problem:
            return table
    if problem:
        raise ScenarioError(f"{problem}.")
    return None


def _kind_of_table(table: Tree) -> Kind | None:
    if not _DEEPSPEED_KEYS.isdisjoint(table):
        return "DeepSpeed config"
    if huggingface.is_config(table) and not table.keys() & SECTIONS:
        return "model config"
    if "cluster" in table or "extends" in table:
        return None
    model = table.get("model")
    if (isinstance(model, dict) and "flavor" in model) or (_TITAN_TABLES & table.keys() and "training" in table):
        return "torchtitan config"
    tables = [table, *(value for value in table.values() if isinstance(value, dict))]
    if any(key.startswith("--") for keys in tables for key in keys):
        return "Megatron flags"
    names = {key.replace("-", "_") for key in table}
    if names & {"num_layers", "tensor_model_parallel_size"} and "training" not in names:
        return "Megatron flags" if "model" not in names or "dataset" in names else None
    return None
