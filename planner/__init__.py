"""A discrete-event planner for training large mixture-of-experts models.

    >>> import planner
    >>> planner.simulate(planner.load("composer-2.5", {"layout.expert_shard": 64})).fits
    True

The names in `__all__` are the public interface; the subpackages are not.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planner.files.errors import ScenarioError
    from planner.sim.result import Result
    from planner.sim.simulate import simulate
    from planner.spec.loading.scenario import Source
    from planner.spec.scenario import Scenario
    from planner.studies.assumptions.sensitivity import sensitivity
    from planner.studies.decision.decide import decide
    from planner.studies.diagnosis.diagnose import diagnose
    from planner.studies.importing.import_run import import_run
    from planner.studies.programme.plan import plan
    from planner.studies.search.search import search
    from planner.studies.search.size import size
    from planner.studies.serving.inference import inference
    from planner.studies.serving.search import search_inference
    from planner.studies.step.advice import advise
    from planner.studies.sweeps.compare import compare
    from planner.studies.sweeps.sweep import sweep

__version__ = "0.1.0"
__all__ = [
    "Result",
    "Scenario",
    "ScenarioError",
    "__version__",
    "advise",
    "compare",
    "decide",
    "diagnose",
    "import_run",
    "inference",
    "load",
    "plan",
    "search",
    "search_inference",
    "sensitivity",
    "simulate",
    "size",
    "sweep",
]

# The module that defines each public name. It is imported on first use, so that `import planner` is quick, one
# simulation does not wait for NumPy, and the command line handles Ctrl-C from the start.
_LAZY = {
    "Result": "sim.result",
    "Scenario": "spec.scenario",
    "ScenarioError": "files.errors",
    "advise": "studies.step.advice",
    "plan": "studies.programme.plan",
    "simulate": "sim.simulate",
    "compare": "studies.sweeps.compare",
    "decide": "studies.decision.decide",
    "diagnose": "studies.diagnosis.diagnose",
    "import_run": "studies.importing.import_run",
    "inference": "studies.serving.inference",
    "search": "studies.search.search",
    "search_inference": "studies.serving.search",
    "sensitivity": "studies.assumptions.sensitivity",
    "size": "studies.search.size",
    "sweep": "studies.sweeps.sweep",
}


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'planner' has no attribute {name!r}")
    return getattr(import_module(f"planner.{_LAZY[name]}"), name)


def load(source: "Source", overrides: Mapping[str, Any] | None = None) -> "Scenario":
    """Read a scenario from a shipped name, a path or a mapping, and check that it describes a legal job.

    `overrides` maps dotted keys to values, as `--set` does. Bad input raises `ScenarioError`.
    """
    from planner.spec.loading.scenario import read_scenario
    from planner.workload.legality import legal_job

    return legal_job(read_scenario(source, overrides)).scenario
