"""Keys, values and layouts in few characters, for tables of many results."""

import json
from collections.abc import Collection

from planner.spec.files import Tree
from planner.spec.scenario import split_by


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
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "+".join(value) or "[]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def degree_words(layout: Tree, dp: int) -> list[str]:
    return [f"{axis}={degree}" for axis, degree in (split_by(layout) | {"dp": dp}).items()]


def layout_text(result: Tree) -> str:
    """What a search chose."""
    layout, training = result["scenario"]["layout"], result["scenario"]["training"]
    degrees = degree_words(layout, result["mesh"]["dp"]) + [layout["schedule"]] * (layout["pp"] > 1)
    widths = [layout["dense_shard"]] + [layout["expert_shard"]] * bool(result["model"]["routed_expert_params"])
    batch = f"micro_batch {training['micro_batch']}, recompute {value_text(training['recompute'])}"
    return f"{' '.join(degrees)}, {layout['sharding']} {'/'.join(map(str, widths))}, {batch}"
