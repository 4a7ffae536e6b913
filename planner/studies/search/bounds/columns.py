"""The columns of a row of loads: what one block asks of each resource, in seconds and bytes.

A pass takes at least as long as its load on any one of these resources:

    serial   its kernels, and its waits for the host and its own collectives, if no two transfers ever shared a link
    work     its kernels, and the SM time that transfers take from them
    each kind of link, and each of data parallelism's streams

The last resource is the host. It may launch a pass while the one before runs, so it bounds only their sum.

A block has a row of ops, which is the sum of its layers' rows, and a row of weights: the sum of the two meshes'.
"""

import numpy as np
from numpy.typing import NDArray

from planner.machine.links import EVERY_LINK

Array = NDArray[np.float64]

RESOURCES = ("serial", "work", *(link.name for link in EVERY_LINK), "gather", "reduce-scatter", "all-reduce", "host")
SERIAL, WORK, HOST = (RESOURCES.index(name) for name in ("serial", "work", "host"))
RESOURCE_INDEX: dict[object, int] = {name: index for index, name in enumerate(RESOURCES)}

_PASS = len(RESOURCES)

# What both ops and weights add to. A pass has a column for every resource.
FORWARD, BACKWARD = slice(0, _PASS), slice(_PASS, 2 * _PASS)
(
    WEIGHT_PASS,  # the seconds that a split backward pass leaves for later
    # Of ops alone
    KERNELS,  # the seconds of all its kernels, for one microbatch
    UNPAIRED_FORWARD,  # what a pass adds to its serial load if it has no partner to hide its EP collectives
    UNPAIRED_BACKWARD,
    TURNS_FORWARD,  # what a pass adds to its host's load if it has a partner, with which it takes turns
    TURNS_BACKWARD,
    SAVED,  # activations, from the forward pass to the backward pass
    TRANSIENT,  # the most that the block adds to them for a moment
    OFFLOADED,  # activations that the host keeps in their place
    OP_COUNT,  # of the columns so far. A row of ops ends here
) = range(BACKWARD.stop, BACKWARD.stop + 10)

# Of weights alone
(
    FIRST_FORWARD,  # of a step, which also gathers weights that then stay
    LAST_BACKWARD,  # of a step, which also reduces the gradients
    FLAT_REDUCTION,  # the block's share of reducing many blocks' gradients as one buffer
) = (slice(OP_COUNT + i * _PASS, OP_COUNT + (i + 1) * _PASS) for i in range(3))
(
    FLAT_GATHER,  # the seconds of the block's share of gathering many blocks' weights as one buffer
    BEFORE_BACKWARD,  # of its backward pass's serial load, the seconds that come before its kernels
    HELD,  # weights, and gradients that stay
    OWNED,  # optimizer state
    HOST_STATE,  # optimizer state and weights that the host keeps
    GATHERED,  # weights that stay gathered after the forward pass
    GATHER_PEAK,  # the most that is gathered while the block runs
    FRESH_GRADIENTS,  # held while its backward pass computes them
    SCATTER_BUFFER,  # held during the next block's backward pass
    GRADIENTS,  # after the first backward pass
    GRADIENT_SHARDS,  # after the last
    UPDATE_COMPUTE,  # seconds of the optimizer step
    UPDATE_LINKS,
    COMMUNICATORS,  # the process groups of data parallelism. Every block has the same number
    COUNT,  # of the columns
) = range(FLAT_REDUCTION.stop, FLAT_REDUCTION.stop + 15)


def summed(counts: Array, loads: Array) -> Array:
    """The loads of so many blocks of each kind. The kinds are the last axis of `counts`, and the first of `loads`."""
    return (counts @ loads.reshape(len(loads), -1)).reshape(counts.shape[:-1] + loads.shape[1:])
