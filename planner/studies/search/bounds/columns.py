"""The columns of a row of loads: what one block asks of each resource, in seconds and bytes.

A pass takes at least as long as its load on any one of these resources:

    serial   its kernels and the waits for its own collectives, if no two transfers ever shared a link
    work     its kernels, and the SM time that transfers take from them
    each kind of link, and each of data parallelism's streams

The last resource is the host. It may launch a pass while the one before runs, so it bounds only their sum.

A block's row is the sum of its layers' rows and of a row for each of the two meshes.
"""

import numpy as np
from numpy.typing import NDArray

from planner.machine.links import LINKS

Array = NDArray[np.float64]

RESOURCES = ("serial", "work", *(link.name for link in LINKS), "gather", "reduce-scatter", "all-reduce", "host")
SERIAL, WORK, HOST = (RESOURCES.index(name) for name in ("serial", "work", "host"))

# Four kinds of pass, each with a column for every resource
FORWARD, BACKWARD, FIRST_FORWARD, LAST_BACKWARD = (
    slice(i * len(RESOURCES), (i + 1) * len(RESOURCES)) for i in range(4)
)

(
    WEIGHT_PASS,  # the seconds that a split backward pass leaves for later
    SAVED,  # activations, from the forward pass to the backward pass
    TRANSIENT,  # the most that the block adds to them for a moment
    RECEIVE_BUFFER,  # a stage's buffer for one send, where it keeps one for every microbatch
    HELD,  # weights, and gradients that stay
    OWNED,  # optimizer state
    GATHERED,  # weights that stay gathered after the forward pass
    GATHER_PEAK,  # the most that is gathered while the block runs
    GRADIENTS,  # after the first backward pass
    GRADIENT_SHARDS,  # after the last
    UPDATE_COMPUTE,  # seconds of the optimizer step
    UPDATE_LINKS,
    COUNT,  # of the columns
) = range(LAST_BACKWARD.stop, LAST_BACKWARD.stop + 13)
