from planner.spec.scenario import Scenario


def bounds(scenario: Scenario) -> tuple[float, float]:
    return 1, 1


def warnings(scenario: Scenario) -> list[str]:
    return []
