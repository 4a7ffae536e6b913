"""The instances that `planner inference --search` chooses among."""

import math

from planner.mesh.serving_instance import Instance
from planner.spec.scenario import Scenario
from planner.spec.values import divisors
from planner.studies.serving.deployment import precisions_of
from planner.studies.serving.instances import cuts_a_block, instance_of
from planner.workload.legality import largest_degree

MOST_GPUS = 128  # of an instance, unless its size is pinned. The largest in a published run has 144
WIDEST_TP = 16


def searched_instances(scenario: Scenario, gpus: int | None, tp: int | None, ep: int | None) -> list[Instance]:
    """Those with the size and degrees that are given, and with every choice of the others, smallest first.

    TP stays inside an NVLink domain. On more GPUs than the widest TP, an expert is whole or cut over the ranks of TP.
    """
    model = scenario.model
    widest_tp = min(WIDEST_TP, scenario.system.gpus_per_domain)
    tps = [tp] if tp else [degree for degree in divisors(largest_degree(model, "tp")) if degree <= widest_tp]
    found = []
    for size in [gpus] if gpus else _sizes(scenario, tps, ep):
        for degree in (one for one in tps if size % one == 0):
            if not model.experts and degree < size and not gpus:  # more groups would only be copies
                continue
            eps = [ep] if ep else _expert_degrees(size, degree, model.experts) if model.experts else [1]
            found += [instance_of(model, size, degree, one) for one in eps if size % one == 0]
    experts_dtype = precisions_of(scenario).experts
    return [instance for instance in found if not cuts_a_block(model, instance, experts_dtype)] or found


def _sizes(scenario: Scenario, tps: list[int], ep: int | None) -> list[int]:
    """Powers of two; three times those, if the experts share out over whole nodes; and what pinned degrees need."""
    experts, node = scenario.model.experts, scenario.system.gpus_per_node
    powers = [2**power for power in range(MOST_GPUS.bit_length())]
    thirds = [3 * size for size in powers if size % node == 0 and experts % (3 * size) == 0 and 3 * size <= MOST_GPUS]
    pinned = [math.lcm(degree, ep or 1) for degree in tps if ep or len(tps) == 1]
    return sorted({*powers, *thirds, *pinned})


def _expert_degrees(gpus: int, tp: int, experts: int) -> list[int]:
    etps = divisors(gpus) if gpus <= WIDEST_TP else {1, tp}
    return sorted(gpus // etp for etp in etps if gpus // etp <= experts)
