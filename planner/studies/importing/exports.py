"""The planner's own exports: their comments, and the two that are Python. Those are parsed, and never run."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.spec.loading import catalog
from planner.spec.loading.catalog import CatalogKind
from planner.studies.frameworks.footer import SKELETON_CONSTANTS, read_footer
from planner.studies.frameworks.targets import TARGETS
from planner.studies.frameworks.torchtitan.script import LINEAR_CONVERTERS
from planner.studies.importing.draft import Draft

_HEADER = re.compile(r"^# moe-planner: (.{1,200}?) on [\d,]+ x (\S{1,200}), for", re.MULTILINE)
_TABLES = {"ParallelismConfig": "parallelism", "TrainingConfig": "training", "CompileConfig": "compile"}
_REFERENCES: dict[str, CatalogKind] = {"model": "model", "cluster.system": "system", "stack.name": "stack"}


def model_named(text: str) -> str:
    header = _HEADER.search(text)
    return header[1] if header else ""


def read_comments(text: str, draft: Draft) -> None:
    """The keys that no setting states. They name no file: a profile of the user's own is asked for."""
    header = _HEADER.search(text)
    if not header:
        return
    try:
        keys = {"cluster.system": header[2]} | read_footer(text)
    except (ValueError, RecursionError):
        raise ScenarioError('a "# planner:" comment must give its value as JSON.') from None
    for key, value in keys.items():
        is_file = key in _REFERENCES and isinstance(value, str) and value not in catalog.shipped(_REFERENCES[key])
        if is_file or key.endswith(".base") or (isinstance(value, dict) and (key != "model" or "base" in value)):
            draft.ask(key, f"the export was made with {value}, which does not ship")
        else:
            draft.state(key, value)


def is_recipe(text: str) -> bool:
    return "from torchtitan" in text


def _tree(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ScenarioError(f"the export is not valid Python: {getattr(error, 'msg', error)}.") from None


def _literal(node: ast.expr) -> Any:
    """None for anything but a constant, or a list of them."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return None


def recipe_settings(text: str) -> Tree:
    """A torchtitan recipe's settings, under the names that a TOML config would have."""
    settings: Tree = {"activation_checkpoint.mode": "none", "optimizer.name": "Muon", "loss.chunked": False}
    quantised = {f"{converter.kind}Converter": precision for precision, converter in LINEAR_CONVERTERS.items()}
    for node in ast.walk(_tree(text)):
        match node:
            case ast.Call(ast.Name(name), _, keywords) if name in _TABLES:
                for keyword in keywords:
                    is_chunks = keyword.arg == "module_fqns_per_model_part"
                    value = _chunk_modules(keyword.value) if is_chunks else _literal(keyword.value)
                    settings[f"{_TABLES[name]}.{keyword.arg}"] = value
            case ast.Call(ast.Attribute(ast.Name(package), "model_registry"), [flavor], keywords) if keywords:
                settings |= {"model.name": package, "model.flavor": _literal(flavor)}
                settings |= {f"model.{keyword.arg}": _literal(keyword.value) for keyword in keywords}
            case ast.Call(ast.Attribute(ast.Name("LoRAConverter"), "Config"), _, keywords):
                settings |= {"lora.rank": 8} | {f"lora.{keyword.arg}": _literal(keyword.value) for keyword in keywords}
            case ast.Attribute(_, name) if name in quantised:
                settings["quantize.precision"] = quantised[name]
            case ast.Attribute(_, "FullAC" | "SelectiveAC" as name):
                settings["activation_checkpoint.mode"] = "full" if name == "FullAC" else "selective"
                settings["activation_checkpoint.selective_ac_option"] = "op"
            case ast.Attribute(_, "ChunkedLossWrapper"):
                settings["loss.chunked"] = True
            case ast.Attribute(_, "default_adamw"):
                settings["optimizer.name"] = "AdamW"
            case ast.Assign([ast.Attribute(_, "implementation")], value):
                settings["optimizer.implementation"] = _literal(value)
            case ast.Assign([ast.Subscript(_, ast.Constant("ns_steps"))], value):
                settings["optimizer.ns_steps"] = _literal(value)
    return {key: value for key, value in settings.items() if value is not None}


def _chunk_modules(chunks: ast.expr) -> list[list[str]]:
    """Each chunk's layers, which the recipe writes as a range."""
    modules = []
    for chunk in getattr(chunks, "elts", []):
        ranges = re.findall(r"range\((\d{1,4}), (\d{1,4})\)", ast.unparse(chunk))
        modules.append([f"layers.{layer}" for start, stop in ranges for layer in range(int(start), int(stop))])
    return modules


def read_skeleton(text: str, draft: Draft) -> None:
    """The constants of the PyTorch export. Its comments have the rest."""
    constants: Tree = {}
    for node in _tree(text).body:
        match node:
            case ast.Assign([ast.Name(name)], value):
                constants[name] = _literal(value)
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
                constants |= {ast.unparse(name): _literal(value) for name, value in zip(names, values, strict=False)}
    for name, key in SKELETON_CONSTANTS.items():
        if constants.get(name) is None:
            draft.ask(key, f"the export has no constant {name}")
        else:
            draft.state(key, constants[name])
    if isinstance(constants.get("MICROBATCHES"), int):
        at_once = draft.count("training.micro_batch") * draft.data_parallel()
        draft.state("training.global_batch", constants["MICROBATCHES"] * at_once)


def unread_lines(text: str, job: Job) -> Iterator[str]:
    """The lines of a Python export that the imported job would not write again, so that no edit is lost in silence."""
    target = TARGETS["torchtitan" if is_recipe(text) else "pytorch"]
    try:
        expected = {line.strip() for line in target.text(job, "").splitlines()}
    except KeyError:  # an override asks for what the target lacks
        return
    for line in map(str.strip, text.splitlines()):
        if line and line not in expected and not line.lower().startswith(("#", "steps")):
            yield f"the export's line: {line[:100]}"
