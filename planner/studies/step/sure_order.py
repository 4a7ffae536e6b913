"""Pairs of plans whose order is known without a simulation, whatever the planner's errors."""

import math

from planner.spec.scenario import Scenario

# The keys of a system that have no effect on a step, or only through the rate of a link.
LINK_KEYS = ("nvlink_gb_per_s", "nic_gbps", "oversubscription", "usd_per_gpu_hour", "node_kw", "description", "sources")


def cannot_be_slower(fast: Scenario, slow: Scenario) -> bool:
    return _differs_only_by_faster_links(fast, slow) or _differs_only_by_fewer_recomputed_layers(fast, slow)


def _differs_only_by_fewer_recomputed_layers(fast: Scenario, slow: Scenario) -> bool:
    """Against full recomputation only: that of a few modules costs so little that it has been measured faster."""
    ours, theirs = fast.training, slow.training
    if theirs.recompute != "full":
        return False
    if ours.recompute != "none" and (ours.recompute_layers or math.inf) > (theirs.recompute_layers or math.inf):
        return False
    same_recompute = ours.model_copy(update={key: getattr(theirs, key) for key in ("recompute", "recompute_layers")})
    return same_recompute == theirs and fast.system == slow.system and _is_same_job(fast, slow)


def _is_same_job(first: Scenario, second: Scenario) -> bool:
    """Apart from the system and the `[training]` table."""
    tables = ("layout", "optimizer", "stack", "model", "simulation")
    return first.cluster.gpus == second.cluster.gpus and all(
        getattr(first, table) == getattr(second, table) for table in tables
    )


def _differs_only_by_faster_links(fast: Scenario, slow: Scenario) -> bool:
    ours, theirs = fast.system, slow.system
    gains = (
        ours.nvlink_gb_per_s - theirs.nvlink_gb_per_s,
        ours.nic_gbps - theirs.nic_gbps,
        theirs.oversubscription - ours.oversubscription,
    )
    if min(gains) < 0 or max(gains) == 0:
        return False
    same_links = ours.model_copy(update={key: getattr(theirs, key) for key in LINK_KEYS})
    return same_links == theirs and fast.training == slow.training and _is_same_job(fast, slow)
