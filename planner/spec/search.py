"""The `[search]` table: pins and limits on the axes that `search` and `size` choose."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import ValidationInfo, field_validator

from planner.files.errors import refuse
from planner.files.tree import Tree
from planner.spec.scenario import RECOMPUTE_MODULES, Layout, Training, recompute_module
from planner.spec.values import Table, real, validate, whole

MAX_BUDGET = 100_000
MAX_CHOICES = 1_000
NUMBERS = ("tp", "pp", "vpp", "cp", "ep", "etp", "dense_shard", "expert_shard", "micro_batch")
VARIANTS = ("mesh", "cp_mode", "sequence_parallel", "expert_split", "reshard_after_forward")
AXES = (*NUMBERS, "sharding", "schedule", "recompute", *VARIANTS)
KEYS = {axis: f"{'layout' if axis in Layout.model_fields else 'training'}.{axis}" for axis in AXES}


def _one(axis: str, value: object) -> Any:
    """A value, checked as the scenario's own key would check it."""
    if axis in Layout.model_fields:
        return getattr(validate(Layout, {axis: value}, "search"), axis)
    return getattr(validate(Training, {"seq_len": 1, "global_batch": 1, axis: value}, "search"), axis)


def _listed(axis: str, value: object) -> list[object]:
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+", value):
        raise refuse(f"search.{axis}", value, "could be one number or several", [value.replace(",", ""), f"[{value}]"])
    values: Any = [word.strip() for word in value.strip("[]").split(",")] if isinstance(value, str) else value
    if not isinstance(values, list | tuple):
        return [values]
    if not values:
        raise refuse(f"search.{axis}", value, "must have at least one value")
    if len(values) > MAX_CHOICES:
        raise refuse(f"search.{axis}", value, f"must have at most {MAX_CHOICES:,} values. Give min and max instead")
    one_policy = axis == "recompute" and all(recompute_module(item) in RECOMPUTE_MODULES for item in values)
    return [values] if one_policy else list(values)


def _limits(axis: str, table: Tree) -> dict[str, int]:
    if axis not in NUMBERS or not table or table.keys() - {"min", "max"}:
        rule = "must be a value or a list" + (", or a table of min and max" if axis in NUMBERS else "")
        raise refuse(f"search.{axis}", table, rule)
    limits = {end: _one(axis, value) for end, value in table.items()}
    if limits.get("min", 1) > limits.get("max", limits.get("min", 1)):
        raise refuse(f"search.{axis}", table, "min is above max")
    return limits


class Search(Table):
    """An axis is None where it is free, a tuple of its choices, or a table of `min` and `max`."""

    tp: Any = None
    """Choices of `layout.tp`."""
    pp: Any = None
    """Choices of `layout.pp`."""
    vpp: Any = None
    """Choices of `layout.vpp`."""
    cp: Any = None
    """Choices of `layout.cp`."""
    ep: Any = None
    """Choices of `layout.ep`."""
    etp: Any = None
    """Choices of `layout.etp`."""
    dense_shard: Any = None
    """Choices of `layout.dense_shard`."""
    expert_shard: Any = None
    """Choices of `layout.expert_shard`."""
    micro_batch: Any = None
    """Choices of `training.micro_batch`."""
    sharding: Any = None
    """Choices of `layout.sharding`."""
    schedule: Any = None
    """Choices of `layout.schedule`."""
    recompute: Any = None
    """Choices of `training.recompute`."""
    mesh: Any = None
    """Choices of `layout.mesh`."""
    cp_mode: Any = None
    """Choices of `layout.cp_mode`."""
    sequence_parallel: Any = None
    """Choices of `layout.sequence_parallel`."""
    expert_split: Any = None
    """Choices of `layout.expert_split`."""
    reshard_after_forward: Any = None
    """Choices of `layout.reshard_after_forward`."""
    headroom: Annotated[float, real(0, 0.9)] = 0.1
    """The share of GPU memory that must stay free."""
    budget: Annotated[int, whole(1, MAX_BUDGET)] = 60
    """Simulations to spend. A deep pipeline counts as several."""

    @field_validator(*AXES)
    @classmethod
    def _axis(cls, value: object, info: ValidationInfo) -> Any:
        axis = info.field_name or ""
        if isinstance(value, dict):
            return _limits(axis, value)
        return tuple(dict.fromkeys(_one(axis, item) for item in _listed(axis, value)))

    def among(self, axis: str, values: Iterable[int], most: float = float("inf")) -> list[int]:
        """The `values` that the user allows. `most` is the default limit, which any pin or limit replaces."""
        given = getattr(self, axis)
        if isinstance(given, tuple):
            return [value for value in values if value in given]
        low, high = (given.get("min", 1), given.get("max", float("inf"))) if given else (1, most)
        return [value for value in values if low <= value <= high]
