"""What one simulation counts for in the budget of a search or of the advice."""

from planner.sim.result import Result

UNIT_PASSES = 1500  # of a pipeline's chunks, which take as long to simulate as a whole step without a pipeline


def effort(result: Result) -> int:
    """The simulation's cost, in steps without a pipeline. A pipeline settles in about 5·pp microbatches."""
    layout = result.scenario.layout
    return 1 + 2 * layout.pp * layout.vpp * min(result.mesh.microbatches, 5 * layout.pp) // UNIT_PASSES
