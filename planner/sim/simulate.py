"""From a scenario to its result."""

from planner.sim.result import Result
from planner.sim.step import Options, Simulation
from planner.sim.summary import summarise
from planner.spec.scenario import Scenario
from planner.workload.legality import legal_job


def simulate(scenario: Scenario) -> Result:
    """Simulate one training step of a scenario from `planner.load`."""
    if not isinstance(scenario, Scenario):
        raise TypeError(f"simulate takes what planner.load returns, not {type(scenario).__name__}")
    return summarise(Simulation(legal_job(scenario), Options()))
