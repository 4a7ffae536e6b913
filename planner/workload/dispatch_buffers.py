"""The communication buffers that DeepEP and HybridEP allocate once, outside PyTorch's allocator."""

from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16
from planner.spec.scenario import Scenario

SMS_PER_CHANNEL = 2  # in DeepEP, one sends and one receives
DEEPEP_V1_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)  # the groups that it has a configuration for
DEEPEP_V1_PEERS = 8  # it takes each run of this many ranks to share a node


def deepep_v1_takes(scenario: Scenario) -> bool:
    """Whether DeepEP v1 has kernels for the EP group. Its NVLink peers share memory, which they can only in a node."""
    ranks = scenario.layout.ep * scenario.layout.etp
    return ranks in DEEPEP_V1_RANKS and scenario.system.gpus_per_node % min(ranks, DEEPEP_V1_PEERS) == 0


def uses_deepep_v2(scenario: Scenario) -> bool:
    habits = scenario.stack.habits
    if scenario.stack.dispatcher != "deepep":
        return False
    return not habits.deepep_queue_tokens or (habits.falls_back_on_deepep_v2 and not deepep_v1_takes(scenario))


def dispatch_buffer_bytes(scenario: Scenario) -> float:
    """What one GPU holds for its dispatcher. Rows are BF16 even with an FP8 dispatch, since the combine shares them.

    HybridEP and DeepEP v2 have room for every token of the group, in case all choose this rank. DeepEP v1 streams
    tokens through queues of a fixed length: in each channel, one for each NVLink peer and one for each domain.
    """
    layout, stack, training = scenario.layout, scenario.stack, scenario.training
    if layout.ep == 1 or stack.dispatcher == "all-to-all":
        return 0.0
    ranks = layout.ep * layout.etp
    row_bytes = scenario.model.expert_hidden * BF16
    if stack.dispatcher == "hybridep" or uses_deepep_v2(scenario):
        tokens = training.micro_batch * training.seq_len / (layout.cp * layout.tp)
        return ranks * tokens * row_bytes
    domain = scenario.system.gpus_per_domain
    queues = ranks if ranks <= domain else domain + ceil_div(ranks, domain)
    channels = max(1, stack.habits.dispatch_sms // SMS_PER_CHANNEL)
    return channels * queues * stack.habits.deepep_queue_tokens * row_bytes
