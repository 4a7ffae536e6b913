"""Where DeepEP and HybridEP do not start. Megatron and torchtitan both call these libraries."""

from planner.mesh.job import Job
from planner.spec.scenario import Scenario
from planner.studies.frameworks.unsupported import UnsupportedParts, unsupported
from planner.workload.dispatch_buffers import deepep_v1_takes, uses_deepep_v2

V2_HIDDEN_MULTIPLE = 256  # its combine kernel has a warp move 512 bytes at a time
V2_MOST_RANKS = 1024
V2_MOST_EXPERTS = 2048
V2_MOST_LOCAL_EXPERTS = 256
V2_MOST_TOP_K = 32
NEEDS_HOPPER = "needs a Hopper or newer GPU"


def dispatcher_settings(scenario: Scenario) -> UnsupportedParts:
    """A dispatcher that starts with no EP group at all, on this GPU and for this model."""
    if scenario.layout.ep == 1:
        return
    if scenario.stack.dispatcher == "hybridep" and _is_before_hopper(scenario):
        yield unsupported(scenario, "stack.dispatcher", f"HybridEP {NEEDS_HOPPER}", "all-to-all")
    elif _has_only_deepep_v2(scenario) and (obstacle := _v2_obstacle_of_any_group(scenario)):
        yield unsupported(scenario, "stack.dispatcher", f"its DeepEP is v2, which {obstacle}", "all-to-all")


def dispatcher_limits(job: Job) -> UnsupportedParts:
    """A dispatcher that does not start with this EP group."""
    scenario = job.scenario
    if scenario.layout.ep == 1:
        return
    reason = None
    if job.dispatches_without_rdma:
        reason = f"it needs RDMA between {scenario.system.scale_up_name} domains, and tcp has none"
    elif scenario.stack.dispatcher == "deepep":
        reason = _why_not_deepep(scenario)
    if reason:
        yield unsupported(job, "stack.dispatcher", reason, "all-to-all")


def _why_not_deepep(scenario: Scenario) -> str | None:
    ranks = scenario.layout.ep * scenario.layout.etp
    if _has_only_deepep_v2(scenario):
        obstacle = _v2_obstacle_of_this_group(scenario)
        return obstacle and f"its DeepEP is v2, which {obstacle}"
    if _is_before_hopper(scenario) and ranks > scenario.system.gpus_per_node:
        return f"between nodes, DeepEP {NEEDS_HOPPER}"
    if deepep_v1_takes(scenario):
        return None
    no_v1 = f"DeepEP v1 has no kernels for {ranks} ranks on nodes of {scenario.system.gpus_per_node}"
    if not uses_deepep_v2(scenario):
        return no_v1
    obstacle = _v2_obstacle_of_any_group(scenario) or _v2_obstacle_of_this_group(scenario)
    return obstacle and f"{no_v1}, and v2 {obstacle}"


def _has_only_deepep_v2(scenario: Scenario) -> bool:
    return scenario.stack.dispatcher == "deepep" and not scenario.stack.habits.deepep_queue_tokens


def _is_before_hopper(scenario: Scenario) -> bool:
    return "fp8" not in scenario.system.precisions


def _v2_obstacle_of_any_group(scenario: Scenario) -> str | None:
    model = scenario.model
    if scenario.system.vendor != "nvidia":
        return "runs only on NVIDIA's GPUs"
    if _is_before_hopper(scenario):
        return NEEDS_HOPPER
    if model.hidden % V2_HIDDEN_MULTIPLE:
        return f"needs a model.hidden that is a multiple of {V2_HIDDEN_MULTIPLE}"
    if model.experts > V2_MOST_EXPERTS or model.top_k > V2_MOST_TOP_K:
        return f"takes at most the top {V2_MOST_TOP_K} of {V2_MOST_EXPERTS:,} experts"
    return None


def _v2_obstacle_of_this_group(scenario: Scenario) -> str | None:
    layout = scenario.layout
    if layout.ep * layout.etp > V2_MOST_RANKS:
        return f"takes at most {V2_MOST_RANKS:,} ranks"
    if scenario.model.experts // layout.ep > V2_MOST_LOCAL_EXPERTS:
        return f"takes at most {V2_MOST_LOCAL_EXPERTS} experts on a rank"
    return None
