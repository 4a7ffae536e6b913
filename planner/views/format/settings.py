"""Keys, values and layouts in few characters."""

import json
from collections.abc import Collection

from planner.files.tree import Tree
from planner.sim.result import Result
from planner.spec.scenario import split_by
from planner.spec.search import VARIANTS


def key_names(keys: Collection[str]) -> list[str]:
    """Each key's last part, where that is enough to know it by."""
    last = [key.rpartition(".")[2] for key in keys]
    return [
        name if last.count(name) == 1 and name not in ("name", "base") and not name.isdigit() else key
        for key, name in zip(keys, last, strict=True)
    ]


def value_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.10g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return "+".join(value) or "[]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _degree_words(layout: Tree, dp: int) -> list[str]:
    return [f"{axis}={degree}" for axis, degree in (split_by(layout) | {"dp": dp}).items()]


def layout_text(result: Tree) -> str:
    """What a search chose for a row of a sweep, which holds its result as plain values."""
    layout, training = result["scenario"]["layout"], result["scenario"]["training"]
    degrees = _degree_words(layout, result["mesh"]["dp"]) + [layout["schedule"]] * (layout["pp"] > 1)
    widths = [layout["dense_shard"]] + [layout["expert_shard"]] * bool(result["model"]["routed_expert_params"])
    batch = f"micro_batch {training['micro_batch']}, recompute {value_text(training['recompute'])}"
    return f"{' '.join(degrees)}, {layout['sharding']} {'/'.join(map(str, widths))}, {batch}"


def degrees(result: Result) -> str:
    layout = result.scenario.layout
    return " ".join([*_degree_words(dict(layout), result.mesh.dp), *[f"{layout.schedule}"] * (layout.pp > 1)])


def described(result: Result) -> list[str]:
    """A layout in four short phrases."""
    scenario, mesh = result.scenario, result.mesh
    layout, recompute = scenario.layout, scenario.training.recompute
    widths = f" {mesh.dense_shard}" + f"/{mesh.expert_shard}" * bool(scenario.model.experts)
    given = [f"{key}={str(getattr(layout, key)).lower()}" for key in VARIANTS if getattr(scenario.search, key)]
    return [
        " ".join([degrees(result), *given]),
        layout.sharding + widths * (layout.sharding != "ddp"),
        f"micro_batch={scenario.training.micro_batch}",
        f"recompute {recompute if isinstance(recompute, str) else ', '.join(recompute)}",
    ]


def layout_words(result: Result) -> str:
    """A layout in one line of a page."""
    layout, training, mesh = result.scenario.layout, result.scenario.training, result.mesh
    widths = f"{mesh.dense_shard:,}" + (f"/{mesh.expert_shard:,}" if result.model.routed_expert_params else "")
    recompute = value_text(training.recompute)
    parts = [" ".join(_degree_words(dict(layout), mesh.dp)), *[str(layout.schedule)] * (layout.pp > 1)]
    return ", ".join(
        [*parts, f"{layout.sharding} {widths} wide", f"micro-batch {training.micro_batch}", f"recompute {recompute}"]
    )
