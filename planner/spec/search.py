"""The `[search]` table: pins and limits on the axes that `search` and `size` choose."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from planner.files.errors import refuse
from planner.files.tree import Tree
from planner.spec.scenario import RECOMPUTE_MODULES, Layout, Training, recompute_module
from planner.spec.values import Table, real, validate, whole

MAX_BUDGET = 100_000
MAX_CHOICES = 1_000
PROVEN_GAP = 0.03  # a winner is called proven if no layout can be quicker by more than this share of its step

# The axes that are whole numbers, and so can have a `min` and a `max`.
NUMERIC_AXES = ("tp", "pp", "vpp", "cp", "ep", "etp", "dense_shard", "expert_shard", "micro_batch")
# The axes that choose how a parallelism is carried out.
VARIANTS = ("mesh", "cp_mode", "sequence_parallel", "expert_split", "reshard_after_forward")
AXES = (*NUMERIC_AXES, "sharding", "schedule", "recompute", *VARIANTS)


def _scenario_key(axis: str) -> str:
    if axis in Layout.model_fields:
        return f"layout.{axis}"
    return f"training.{axis}"


KEYS = {axis: _scenario_key(axis) for axis in AXES}
"""For each axis, the dotted key of the scenario that it sets."""


def is_chosen_by_search(key: str) -> bool:
    """Whether a search chooses this key, or leaves it at its default, whatever the scenario says."""
    table, _, name = key.partition(".")
    if table == "layout":
        return name in Layout.model_fields
    return table == "training" and name in ("micro_batch", "recompute", "recompute_layers")


def _checked_value(axis: str, value: object) -> Any:
    """One value of an axis, validated by the rule of the scenario's key of the same name."""
    table: Table
    if axis in Layout.model_fields:
        table = validate(Layout, {axis: value}, "search")
    else:
        table = validate(Training, {"seq_len": 1, "global_batch": 1, axis: value}, "search")
    return getattr(table, axis)


def _split_text(axis: str, text: str) -> list[str]:
    """The values in "4,8" or "[4, 8]". Text like "1,024" is ambiguous, and is refused."""
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        raise refuse(f"search.{axis}", text, "could be one number or several", [text.replace(",", ""), f"[{text}]"])
    return [word.strip() for word in text.strip("[]").split(",")]


def _choices(axis: str, value: object) -> list[object]:
    """The choices in a single value, a list, or text with commas. They are not yet validated."""
    choices: list[object]
    if isinstance(value, str):
        choices = [*_split_text(axis, value)]
    elif isinstance(value, list | tuple):
        choices = list(value)
    else:
        return [value]
    if not choices:
        raise refuse(f"search.{axis}", value, "must have at least one value")
    if len(choices) > MAX_CHOICES:
        raise refuse(f"search.{axis}", value, f"must have at most {MAX_CHOICES:,} values. Give min and max instead")
    if axis == "recompute" and all(recompute_module(word) in RECOMPUTE_MODULES for word in choices):
        return [choices]  # a list of modules is one policy
    return choices


def _limits(axis: str, table: Tree) -> dict[str, int]:
    """A validated table of `min`, `max` or both."""
    key = f"search.{axis}"
    if axis not in NUMERIC_AXES:
        raise refuse(key, table, "must be a value or a list")
    if not table or table.keys() - {"min", "max"}:
        raise refuse(key, table, "must be a value or a list, or a table of min and max")
    limits = {end: _checked_value(axis, value) for end, value in table.items()}
    if limits.get("min", 1) > limits.get("max", math.inf):
        raise refuse(key, table, "min is above max")
    return limits


class Search(Table):
    """The space and the budget of a search. An axis is None (free), a tuple of choices, or a `min` and a `max`."""

    tp: Any = Field(None, description="Choices of `layout.tp`.")
    pp: Any = Field(None, description="Choices of `layout.pp`.")
    vpp: Any = Field(None, description="Choices of `layout.vpp`.")
    cp: Any = Field(None, description="Choices of `layout.cp`.")
    ep: Any = Field(None, description="Choices of `layout.ep`.")
    etp: Any = Field(None, description="Choices of `layout.etp`.")
    dense_shard: Any = Field(None, description="Choices of `layout.dense_shard`.")
    expert_shard: Any = Field(None, description="Choices of `layout.expert_shard`.")
    micro_batch: Any = Field(None, description="Choices of `training.micro_batch`.")
    sharding: Any = Field(None, description="Choices of `layout.sharding`.")
    schedule: Any = Field(None, description="Choices of `layout.schedule`.")
    recompute: Any = Field(None, description="Choices of `training.recompute`.")
    mesh: Any = Field(None, description="Choices of `layout.mesh`.")
    cp_mode: Any = Field(None, description="Choices of `layout.cp_mode`.")
    sequence_parallel: Any = Field(None, description="Choices of `layout.sequence_parallel`.")
    expert_split: Any = Field(None, description="Choices of `layout.expert_split`.")
    reshard_after_forward: Any = Field(None, description="Choices of `layout.reshard_after_forward`.")
    offload: Any = Field(
        (),
        description="Parts that the search may add to `training.offload`. It tries each legal combination, and none.",
    )
    headroom: Annotated[float, real(0, 0.9)] = Field(0.1, description="The share of GPU memory that must stay free.")
    budget: Annotated[int, whole(1, MAX_BUDGET)] | None = Field(
        None,
        description="How many simulations the search may run. A deep pipeline counts as several. "
        "By default, as many as `gap` takes.",
    )
    gap: Annotated[float, real(0, 0.5)] | None = Field(
        None,
        description="Stop once no layout can be quicker than the winner by more than this share of its step. "
        "By default 0.03, or 0 with a `budget`.",
    )

    @field_validator(*AXES)
    @classmethod
    def _parse_axis(cls, value: object, info: ValidationInfo) -> Any:
        axis = info.field_name or ""
        if isinstance(value, dict):
            return _limits(axis, value)
        choices = [_checked_value(axis, choice) for choice in _choices(axis, value)]
        return tuple(dict.fromkeys(choices))

    @field_validator("offload")
    @classmethod
    def _parse_offload(cls, value: object) -> Any:
        return _checked_value("offload", value)

    @field_validator("gap", mode="before")
    @classmethod
    def _refuse_percent(cls, value: object) -> object:
        if match := re.fullmatch(r"([1-9]\d?(?:\.\d+)?)%?|(0?\.\d+)%", str(value).strip()):
            share = float(match[1] or match[2]) / 100
            raise refuse("search.gap", value, "is a share of the step, and not a percentage", [f"{share:g}"])
        return value

    @property
    def target_gap(self) -> float:
        if self.gap is not None:
            return self.gap
        return 0.0 if self.budget else PROVEN_GAP

    def among(self, axis: str, values: Iterable[int], most: float = math.inf) -> list[int]:
        """Those of `values` that the user allows on an axis. `most` is the limit only where the axis is free."""
        given = getattr(self, axis)
        if isinstance(given, tuple):
            return [value for value in values if value in given]
        limits = given or {"max": most}
        low = limits.get("min", 1)
        high = limits.get("max", math.inf)
        return [value for value in values if low <= value <= high]
