"""The launch script of each framework, by its value of `planner export --to`."""

from planner.studies.frameworks.megatron import script as megatron
from planner.studies.frameworks.pytorch import script as pytorch
from planner.studies.frameworks.script import ExportTarget
from planner.studies.frameworks.torchtitan import script as torchtitan

TARGETS: dict[str, ExportTarget] = {
    "torchtitan": torchtitan.TARGET,
    "megatron": megatron.TARGET,
    "pytorch": pytorch.TARGET,
}
