"""The host's part in offload: copies over its link to the GPU, and the CPU's work on the state that it keeps."""

from planner.engine.rank import Task
from planner.machine.kernels import US
from planner.machine.links import FROM_HOST, TO_HOST
from planner.sim.pricing import Costs
from planner.spec.system import System
from planner.workload.ops import HostCopy

OFFLOAD_ACCOUNT = "offload"
COPY_LATENCY_S = 10 * US  # assumed
ADD_OVER_ADAM = 12 / 28  # both are bound by the host's memory: in FP32 a sum moves 12 bytes, and AdamW 28


def cpu_adam_s(system: System, elements: float) -> float:
    return elements / (system.cpu_adam_gparams_per_s * 1e9)


def copy_task(costs: Costs, copy: HostCopy) -> Task:
    """A copy engine does it, so it takes no SMs. Its stream is held until the CPU has added up what arrived."""
    link = TO_HOST if copy.to_host else FROM_HOST
    link_s = copy.bytes / (costs.system.host_link_gb_per_s * 1e9)
    seconds = COPY_LATENCY_S + link_s + ADD_OVER_ADAM * cpu_adam_s(costs.system, copy.added_elements)
    counts = (
        (("sent", copy.name), copy.bytes),
        (("calls", copy.name), 1),
        (("alone", copy.name), seconds),
        (("link", link.name), link_s),
        (("host copy", copy.name, link.name), 1),
    )
    return Task(copy.name, OFFLOAD_ACCOUNT, seconds, load=((link.name, link_s / seconds),), counts=counts, detail=copy)
