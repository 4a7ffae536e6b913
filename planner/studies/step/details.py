"""The further simulations behind the figures of one step."""

from planner.files.errors import ScenarioError
from planner.sim.timeline import timeline
from planner.spec.scenario import Scenario
from planner.studies.step.details_result import StepDetails, StepTimeline
from planner.studies.step.optimizer_study import study_optimizer


def step_timeline(scenario: Scenario) -> StepTimeline:
    """Record the step. One that is too long to record is not an error, since the other figures still hold."""
    try:
        return StepTimeline(lanes=timeline(scenario))
    except ScenarioError as error:
        return StepTimeline(lanes=[], refusal=str(error))


def step_details(scenario: Scenario) -> StepDetails:
    return StepDetails(step_timeline(scenario), study_optimizer(scenario))
