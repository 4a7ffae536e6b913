"""What can be wrong with a run: for each fault, its prior, its sizes, the overrides that make it, and what to do.

Every prior and range here is assumed. Nobody publishes how often each fault is met.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from planner.sim.result import Result
from planner.studies.step.advice_result import Changes
from planner.workload.imbalance import max_imbalance


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


class Suspect(ABC):
    """One way in which a `cause` can come about. Its size is equally likely anywhere in `sizes`, on a log scale.

    Each of `sizes` is simulated. `prior` is its weight among all suspects.
    """

    cause: str
    prior: float
    sizes: tuple[float, ...] = (1.0,)
    spares_most_ranks = False  # so that a rank's trace may show only the wait for another
    check: str
    fix: str

    @abstractmethod
    def changes(self, healthy: Result, size: float) -> Changes:
        """The overrides that give a job this fault. There are none if it cannot have it."""

    @abstractmethod
    def words(self, healthy: Result, size: float) -> str:
        """The fault and its size, as a phrase."""

    def simulated_changes(self, healthy: Result, size: float) -> Changes:
        """`changes`, or a stand-in for them that is quicker to simulate."""
        return self.changes(healthy, size)

    def step_s(self, healthy: Result, simulated: Result) -> float:
        return simulated.step.time_s


def _uses(result: Result, link: str) -> bool:
    return result.step.link_busy_s[link] > 0


class SlowNetwork(Suspect):
    cause = "network"
    prior = 0.24
    sizes = (1.25, 2, 3.2, 5, 10, 32)
    check = (
        "Run nccl-tests' all_reduce_perf -b 32M -e 4G -f 2 on the job's nodes, in its container, and add the log "
        'here. With NCCL_DEBUG=INFO, "Using network Socket" means that there is no RDMA.'
    )
    fix = "Have NCCL use every NIC with GPUDirect RDMA, and replace any link that is down or slow."

    def changes(self, healthy: Result, size: float) -> Changes:
        return {"cluster.nic_gbps": rounded(healthy.scenario.system.nic_gbps / size)} if _uses(healthy, "nic") else {}

    def words(self, healthy: Result, size: float) -> str:
        gbps = healthy.scenario.system.nic_gbps
        return f"the network gives a GPU {rounded(gbps / size):g} Gb/s, not {gbps:g}"


class SlowNvlink(Suspect):
    cause = "network"
    prior = 0.04
    sizes = (1.5, 3, 6, 16)
    check = (
        "Run nvidia-smi topo -m (on AMD, amd-smi topology), and nccl-tests' all_reduce_perf -b 32M -e 4G -f 2 on one "
        "node. Add its log here."
    )
    fix = "Turn peer-to-peer transfers back on (NCCL_P2P_DISABLE), or replace the node whose GPU links are down."

    def changes(self, healthy: Result, size: float) -> Changes:
        rate = rounded(healthy.scenario.system.nvlink_gb_per_s / size)
        return {"cluster.nvlink_gb_per_s": rate} if _uses(healthy, "nvlink") else {}

    def words(self, healthy: Result, size: float) -> str:
        rate = healthy.scenario.system.nvlink_gb_per_s
        return f"the links inside a node give a GPU {rounded(rate / size):g} GB/s, not {rate:g}"


class _Routing(Suspect):
    cause = "routing"
    prior = 0.09
    spares_most_ranks = True
    check = (
        "Run 20 steps with forced balance (--moe-router-force-load-balancing in Megatron), or log the tokens of each "
        "expert. With forced balance, this gap would close."
    )
    fix = "Strengthen the router's balancing, or set a capacity factor. Either changes what the model learns."


class UnevenExperts(_Routing):
    """Experts' loads are spread widely, which a wider EP group feels more."""

    sizes = (0.4, 1, 2.5, 5, 10)

    def changes(self, healthy: Result, size: float) -> Changes:
        if healthy.scenario.layout.ep == 1:
            return {}
        return {"training.routing": "natural", "stack.tuning.routing_spread": rounded(size)}

    def words(self, healthy: Result, size: float) -> str:
        return f"experts' loads have a standard deviation of {size:.2g} times their mean"


class BusyRank(_Routing):
    """One EP rank has the same multiple of the mean load in every layout, as far as the layout allows."""

    sizes = (1.2, 2, 3, 4, 8)

    def changes(self, healthy: Result, size: float) -> Changes:
        if healthy.scenario.layout.ep == 1:
            return {}
        return {"training.routing": min(rounded(size), max_imbalance(healthy.scenario))}

    def words(self, healthy: Result, size: float) -> str:
        return f"the busiest EP rank gets {min(size, max_imbalance(healthy.scenario)):.2g} times the mean load"


class SlowHost(Suspect):
    cause = "host"
    prior = 0.15
    sizes = (1.25, 1.8, 2.6, 4, 6.5, 12)
    check = (
        "Run top on a node: each rank's main thread would be at 100%, or waiting for a core. In a profiler's trace, "
        "the GPU would be idle between kernels."
    )
    fix = "Give each rank its own cores near its GPU, and turn off debugging hooks. CUDA graphs hide a slow host."

    def changes(self, healthy: Result, size: float) -> Changes:
        return {"cluster.host_speed": rounded(healthy.scenario.system.host_speed / size)}

    def words(self, healthy: Result, size: float) -> str:
        return f"the host takes {size:.2g} times as long to launch a kernel"


class Stall(Suspect):
    """The same pause in every step. Its size is in seconds."""

    cause = "host"
    prior = 0.05
    check = "Run 20 steps on mock data with logging off. This gap would close."
    fix = "Add data-loader workers or local storage, and log and collect garbage less often."

    def __init__(self, typical_step_s: float) -> None:
        self.sizes = (typical_step_s / 10, typical_step_s * 5)

    def changes(self, healthy: Result, size: float) -> Changes:
        scenario = healthy.scenario
        if scenario.stack.cuda_graphs == "full":  # the simulation leaves such a step no host time to lengthen
            return {}
        overhead_us = scenario.stack.tuning.step_overhead_us + size * 1e6 * scenario.system.host_speed
        return {"stack.tuning.step_overhead_us": rounded(overhead_us)}

    def words(self, healthy: Result, size: float) -> str:
        return f"each step waits {rounded(size):g} s for data, logging or garbage collection"


class LowClocks(Suspect):
    cause = "clock"
    prior = 0.09
    sizes = (1.1, 1.6, 2.5)
    check = (
        "During the run, read nvidia-smi -q -d CLOCK,PERFORMANCE (on AMD, amd-smi metric) on a few nodes. Every GPU "
        "would show a low SM clock, and why."
    )
    fix = "Lift the power cap or the locked clocks, or mend the cooling."

    def changes(self, healthy: Result, size: float) -> Changes:
        return {"cluster.sustained_clock": rounded(healthy.scenario.system.sustained_clock / size)}

    def words(self, healthy: Result, size: float) -> str:
        return f"every GPU's tensor cores run at {1 / size:.0%} of their usual rate"


@dataclass
class Straggler(Suspect):
    """One slow GPU sets the pace of all, so a job whose every GPU is slow stands in for simulating each rank."""

    rank: int
    cause = "straggler"
    prior = 0.15
    sizes = (1.15, 1.6, 2.5, 5)
    spares_most_ranks = True
    check = (
        "Time one large GEMM on every GPU, or run Megatron with --log-straggler. One GPU would stand out, while the "
        "others wait in collectives."
    )
    fix = "Take that GPU's node out of the job."

    def changes(self, healthy: Result, size: float) -> Changes:
        return {"simulation.slow_gpus": {str(self.rank): rounded(1 / size)}}

    def simulated_changes(self, healthy: Result, size: float) -> Changes:
        system = healthy.scenario.system
        return {
            "cluster.sustained_clock": rounded(system.sustained_clock / size),
            "cluster.hbm_tb_per_s": rounded(system.hbm_tb_per_s / size),
        }

    def step_s(self, healthy: Result, simulated: Result) -> float:
        """The other stages fill and drain the pipeline at their usual speed."""
        longer_bubble_s = simulated.step.breakdown_s["bubble"] - healthy.step.breakdown_s["bubble"]
        return simulated.step.time_s - max(0.0, longer_bubble_s)

    def words(self, healthy: Result, size: float) -> str:
        return f"one GPU runs at {1 / size:.0%} of the others' speed"


def machine_suspects(healthy: Sequence[Result]) -> list[Suspect]:
    """The faults of a cluster and of a router, for the jobs that were measured."""
    steps_s = sorted(result.step.time_s for result in healthy)
    fewest_gpus = min(result.scenario.cluster.gpus for result in healthy)
    suspects = [SlowNetwork(), SlowNvlink(), UnevenExperts(), BusyRank(), SlowHost(), LowClocks()]
    suspects.append(Stall(steps_s[len(steps_s) // 2]))
    if fewest_gpus > 1:
        suspects.append(Straggler(rank=fewest_gpus - 1))
    return suspects
