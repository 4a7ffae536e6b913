"""Offload: the share of the state that the host keeps, and the copies of activations there and back."""

from planner.spec.scenario import Scenario, Training
from planner.workload.ops import Alloc, HostCopy, Instructions, Start, Wait
from planner.workload.recompute import BlockPasses

TO_HOST_STREAM, FROM_HOST_STREAM = "to host", "from host"


def host_share(training: Training, what: str) -> float:
    """The share of `optimizer`, `weights` or `activations` that is offloaded."""
    return training.offload_fraction if what in training.offload else 0.0


def weights_host_share(training: Training, frozen: bool) -> float:
    """Trained weights, with their gradients, can leave the GPU only if the CPU updates them."""
    return host_share(training, "weights") if frozen or "optimizer" in training.offload else 0.0


def net_bytes(instructions: Instructions) -> float:
    return sum(one.bytes for one in instructions if isinstance(one, Alloc))


def with_activations_offloaded(passes: BlockPasses, scenario: Scenario) -> BlockPasses:
    """A decoder block's passes, with what it keeps between them sent to the host.

    A framework offloads some of the layers whole, and spreads their copies over all the layers' time. So here each
    block sends that share of its own. Overlapped, a block's pass hides its neighbour's copy, taken to be like its own.
    """
    size = host_share(scenario.training, "activations") * net_bytes(passes.forward)
    if not size:
        return passes
    leave = Start(TO_HOST_STREAM, HostCopy("offload activations", size, to_host=True))
    come_back = Start(FROM_HOST_STREAM, HostCopy("offload activations back", size, to_host=False))
    left, back = Wait(TO_HOST_STREAM), Wait(FROM_HOST_STREAM)
    if scenario.stack.habits.overlaps_activation_offload:
        return BlockPasses(
            forward=(Alloc(size), leave, *passes.forward, left, Alloc(-2 * size)),
            recompute=(Alloc(2 * size), *passes.recompute),
            backward=(come_back, *passes.backward, back, Alloc(-size)),
            host_bytes=size,
        )
    return BlockPasses(
        forward=(*passes.forward, leave, left, Alloc(-size)),
        recompute=(Alloc(size), come_back, back, *passes.recompute),
        backward=passes.backward,
        host_bytes=size,
    )
