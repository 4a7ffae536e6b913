"""What one simulation costs, in the units of a search's budget or the advice's."""

from planner.sim.result import Result

# Simulating this many passes of a pipeline's chunks takes as long as simulating a whole step without a pipeline.
PASSES_PER_UNIT = 1500
# A pipeline reaches its steady state in about this many microbatches for each stage. The rest are extrapolated.
SETTLING_MICROBATCHES_PER_STAGE = 5


def simulation_cost(result: Result) -> int:
    """The cost of the simulation that gave `result`, where a step without a pipeline costs 1."""
    layout = result.scenario.layout
    chunks = layout.pp * layout.vpp
    simulated_microbatches = min(result.mesh.microbatches, SETTLING_MICROBATCHES_PER_STAGE * layout.pp)
    passes = 2 * chunks * simulated_microbatches  # forward and backward
    return 1 + passes // PASSES_PER_UNIT
