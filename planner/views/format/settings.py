"""A scenario's keys, values and layout, in few characters."""

import json
import shlex
from collections import Counter
from collections.abc import Collection

from planner.files.tree import Tree
from planner.sim.result import Result
from planner.spec.scenario import Layout, split_by
from planner.spec.search import VARIANTS


def key_names(keys: Collection[str]) -> list[str]:
    """Each key's last part, where that is enough to know it by, and otherwise the whole key."""
    last_parts = [key.rpartition(".")[2] for key in keys]
    uses = Counter(last_parts)
    names = []
    for key, last_part in zip(keys, last_parts, strict=True):
        is_vague = last_part in ("name", "base") or last_part.isdigit()
        if is_vague or uses[last_part] > 1:
            names.append(key)
        else:
            names.append(last_part)
    return names


def value_text(value: object) -> str:
    """A key's value: numbers with thousands separators, a list of names joined by "+", and anything else as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:,.10g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return "+".join(value) or "[]"
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def set_option(key: str, value: object) -> str:
    """An override as a command takes it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return f"--set {shlex.quote(f'{key}={text}')}"


def _parallelism(layout: Tree, dp: int) -> list[str]:
    """The degrees that are over 1, with dp, as one phrase. Then the schedule, if there is a pipeline."""
    degrees = split_by(layout) | {"dp": dp}
    phrases = [" ".join(f"{axis}={degree}" for axis, degree in degrees.items())]
    if layout["pp"] > 1:
        phrases.append(str(layout["schedule"]))
    return phrases


def _variants(layout: Tree, search: Tree) -> list[str]:
    """Such as "mesh=shared": those that were searched, and a kind of CP that a framework may have forced."""
    has_other_cp = layout["cp"] > 1 and layout["cp_mode"] != Layout.model_fields["cp_mode"].default
    shown = [key for key in VARIANTS if search.get(key) or (key == "cp_mode" and has_other_cp)]
    return [f"{key}={str(layout[key]).lower()}" for key in shown]


def parallelism_text(result: Result) -> str:
    """Such as "pp=4 ep=8 dp=16 1f1b"."""
    return " ".join(_parallelism(dict(result.scenario.layout), result.mesh.dp))


def degrees_text(result: Result) -> str:
    """The same without the schedule."""
    return _parallelism(dict(result.scenario.layout), result.mesh.dp)[0]


def layout_text(result: Tree) -> str:
    """What a search chose for a row of a sweep, which holds its result as plain values."""
    layout = result["scenario"]["layout"]
    training = result["scenario"]["training"]
    search = result["scenario"].get("search", {})
    sharding = f"{layout['sharding']} {layout['dense_shard']}"
    if result["model"]["routed_expert_params"]:
        sharding += f"/{layout['expert_shard']}"
    phrases = [
        " ".join(_parallelism(layout, result["mesh"]["dp"]) + _variants(layout, search)),
        sharding,
        f"micro_batch {training['micro_batch']}",
        f"recompute {value_text(training['recompute'])}",
    ]
    if search.get("offload"):
        phrases.append(f"offload {'+'.join(training.get('offload', ())) or 'none'}")
    return ", ".join(phrases)


def layout_phrases(result: Result) -> list[str]:
    """A layout for a table's cell, in four phrases: parallelism, sharding, microbatch size and recompute policy."""
    scenario = result.scenario
    layout = scenario.layout

    parallelism = " ".join([parallelism_text(result), *_variants(dict(layout), dict(scenario.search))])
    if scenario.search.offload:
        parallelism += f" offload={','.join(scenario.training.offload) or 'none'}"

    sharding: str = layout.sharding
    if layout.sharding != "ddp":
        sharding += f" {result.mesh.dense_shard}"
        if scenario.model.experts:
            sharding += f"/{result.mesh.expert_shard}"

    policy = scenario.training.recompute
    recompute = policy if isinstance(policy, str) else ", ".join(policy)
    return [parallelism, sharding, f"micro_batch={scenario.training.micro_batch}", f"recompute {recompute}"]


def layout_words(result: Result) -> str:
    """A layout in one line of a page."""
    layout = result.scenario.layout
    training = result.scenario.training
    widths = f"{result.mesh.dense_shard:,}"
    if result.model.routed_expert_params:
        widths += f"/{result.mesh.expert_shard:,}"
    phrases = [
        *_parallelism(dict(layout), result.mesh.dp),
        *_variants(dict(layout), dict(result.scenario.search)),
        f"{layout.sharding} {widths} wide",
        f"micro-batch {training.micro_batch}",
        f"recompute {value_text(training.recompute)}",
    ]
    if result.scenario.search.offload:
        phrases.append(f"offload {'+'.join(training.offload) or 'none'}")
    return ", ".join(phrases)
