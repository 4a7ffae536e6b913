"""A discrete-event planner for training large mixture-of-experts models.

    >>> import planner
    >>> planner.simulate(planner.load("composer-2.5", {"layout.expert_shard": 64})).fits
    True

The names in `__all__` are the public interface; the subpackages are not.
"""

from collections.abc import Mapping
from typing import Any

from planner.mesh.rules import legal_job
from planner.sim.result import Result
from planner.sim.summary import simulate
from planner.spec.errors import ScenarioError
from planner.spec.loading import Source, read_scenario
from planner.spec.scenario import Scenario

__version__ = "0.1.0"
__all__ = ["Result", "Scenario", "ScenarioError", "__version__", "load", "simulate"]


def load(source: Source, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """A checked scenario from a shipped name, a path or a mapping.

    `overrides` maps dotted keys to values, as `--set` does. Bad input raises `ScenarioError`.
    """
    return legal_job(read_scenario(source, overrides)).scenario
