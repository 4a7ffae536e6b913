"""torchtitan's settings by one dotted name each, whichever release wrote them, and what is known of each."""

import re
from typing import Any

from planner.files.errors import refuse, shown
from planner.files.tree import Tree
from planner.spec.loading.scenario import parse_value
from planner.studies.importing.unresolved import holes, names_in, no_value, readable, without_holes

_DEGREES = "data_parallel_replicate data_parallel_shard tensor_parallel pipeline_parallel context_parallel"
_RENAMED = {
    **{
        f"{table}.{axis}_degree": f"parallelism.{axis}_degree"
        for axis in _DEGREES.split()
        for table in ("training", "experimental")
    },
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
    "training.data_parallel_degree": "parallelism.data_parallel_shard_degree",
    "training.fsdp_reshard_after_forward": "parallelism.fsdp_reshard_after_forward",
    "experimental.pipeline_parallel_schedule": "parallelism.pipeline_parallel_schedule",
    "experimental.enable_async_tensor_parallel": "parallelism.enable_async_tensor_parallel",
    "compile.enable_async_tensor_parallel": "parallelism.enable_async_tensor_parallel",
    "parallelism.expert_parallel_comm_backend": "model.moe_comm_backend",
    "training.debug_moe_force_load_balance": "debug.moe_force_load_balance",
}
# The starts of the names that change neither a training step nor its memory by much.
_HARMLESS = """
log. job. profiling. profiler. metrics. lr_scheduler. checkpoint. validation. validator. comm. dataloader.
memory_estimation. model.hf_assets_path model.tokenizer_path model.print_after_conversion model.norm_type
optimizer.lr optimizer.eps optimizer.beta optimizer.weight_decay optimizer.fused training.steps training.max_norm
training.dataset training.warmup_steps training.gc_ training.seed debug.seed hf_assets_path dump_folder
lora.alpha
"""


class Settings:
    """It remembers which names were read, so that all the others can be listed."""

    def __init__(self, values: Tree) -> None:
        self.values = values
        self.read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        value = self.values.get(name)
        return default if value is None or names_in(value) else value

    def whole(self, name: str, default: int) -> int:
        """-1 asks for the default."""
        value = self.get(name, default)
        if value is True or value == "":
            raise no_value(name)
        if isinstance(value, bool) or not isinstance(value, int) or value < -1:
            raise refuse(name, value, "must be a whole number")
        return default if value == -1 else value

    def on(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise refuse(name, value, "must be true or false")
        return value

    def words(self, name: str, default: str = "") -> list[str]:
        return re.findall(r"[\w.]+", str(self.get(name, default)))

    def choice(self, name: str, choices: dict[str, Any], default: str) -> Any:
        value = self.get(name, default)
        if value == "" or (value is True and "True" not in choices):
            raise no_value(name)
        for spelling, meaning in choices.items():
            if spelling.lower() == str(value).lower():
                return meaning
        raise refuse(name, value, "not a value that the planner knows", choices)

    def skip(self, *starts: str) -> None:
        self.read.update(name for name in self.values if name.startswith(starts))

    def unread(self) -> list[str]:
        return [
            f"{name} = {readable(shown(value))}"
            for name, value in self.values.items()
            if value and name not in self.read and not name.startswith(tuple(_HARMLESS.split()))
        ]


def renamed(settings: Tree) -> Tree:
    return {_RENAMED.get(name, name): value for name, value in settings.items()}


def from_words(words: list[str]) -> Tree:
    """Overrides such as `--training.seq-len 4096`, `--compile.enable` and `--compile.no-enable`."""
    groups: list[list[str]] = [["--further settings"]]
    for word in words:
        if word.startswith("--"):
            groups.append(word.split("=", 1))
        elif len(groups[-1]) > 1 and not without_holes(word):
            groups[0].append(word)
        else:
            groups[-1].append(word)
    settings: Tree = {}
    for flag, *values in groups if len(groups[0]) > 1 else groups[1:]:
        name = without_holes(flag)[2:].replace("-", "_")
        if names_in([flag, *values]):
            settings[name] = holes(names_in([flag, *values]))
        elif values:
            settings[name] = parse_value(" ".join(values))
        else:
            settings[name.replace(".no_", ".")] = ".no_" not in name
    return renamed(settings)
