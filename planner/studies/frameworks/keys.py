"""A job's values by their dotted scenario keys, such as "layout.tp"."""

from operator import attrgetter
from typing import Any

from planner.files.errors import shown
from planner.mesh.job import Job
from planner.spec.model import Model
from planner.spec.scenario import Scenario


def value_of(plan: Job | Scenario, key: str) -> Any:
    """The key "model" gives the model's name."""
    scenario = plan.scenario if isinstance(plan, Job) else plan
    if key == "model":
        return scenario.model.name
    return attrgetter(key)(scenario)


def with_values(job: Job, *keys: str) -> str:
    """The keys as a message shows them: "layout.tp = 2, layout.cp = 1"."""
    return ", ".join(f"{key} = {shown(value_of(job, key))}" for key in keys)


def resolved_model(model: Model) -> dict[str, Any]:
    """The keys of `[model]`, with the attention sizes that may be left out filled in."""
    attention_sizes = {"kv_heads": model.key_heads, "head_dim": model.nope_dim, "v_head_dim": model.v_dim}
    return dict(model) | attention_sizes | {"linear_key_heads": model.linear_groups}
