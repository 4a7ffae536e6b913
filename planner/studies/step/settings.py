"""A job's values under the dotted keys that `--set` takes, and the keys in which two jobs differ."""

from planner.files.read import plain
from planner.files.tree import Tree, flattened, without
from planner.spec.scenario import Scenario

DESCRIPTIONS = ("description", "source", "sources", "like", "anchors")


def step_settings(scenario: Scenario) -> Tree:
    """Every value that a training step depends on, with those that come from the system's and the stack's profiles."""
    tables = {
        "model": scenario.model.model_dump(),
        "cluster": scenario.cluster.model_dump() | scenario.system.model_dump(),
        "training": scenario.training.model_dump(exclude={"tokens"}),
        "layout": scenario.layout.model_dump(),
        "optimizer": scenario.optimizer.model_dump(),
        "stack": scenario.stack.model_dump() | {"name": scenario.written["stack"]["name"]},
        "simulation": scenario.simulation.model_dump(),
    }
    return flattened(plain({name: without(table, *DESCRIPTIONS) for name, table in tables.items()}))


def differing_keys(first: Scenario, second: Scenario) -> list[str]:
    return differing_settings(step_settings(first), step_settings(second))


def differing_settings(ours: Tree, theirs: Tree) -> list[str]:
    """The same for two jobs whose `step_settings` are at hand."""
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
