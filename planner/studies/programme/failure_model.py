"""A job's failure rate and its checkpoint and recovery times, with the best checkpoint interval and count of spares."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import lambertw, pdtrc  # pdtrc(k, mean) is the chance that a Poisson count is above k

from planner.sim.summary import DAY_S
from planner.spec.scenario import Scenario
from planner.studies.programme.exposure import Exposure

FAILURES_PER_THOUSAND_GPU_DAYS = 3.8 / 8  # Llama 3's rate (arXiv 2407.21783)
NEGLIGIBLE_PER_S = 1e-13  # a lower rate of failures or rollbacks is taken as none
MAX_INTERVAL_S = DAY_S  # replicas can also be lost together, which is not simulated
RUN_FRACTIONS = (np.arange(25, 1001, 50) + 0.5) / 1001  # 20 evenly spaced moments of a run, to average over


@dataclass(frozen=True)
class FailureModel:
    """The inputs of the failure simulation.

    The job is a set of identical replicas, and rolls back to a checkpoint only when none is left running.
    A job that restarts whole has one replica.
    """

    replicas: int
    replica_mtbf_s: float  # the mean time between one replica's failures; infinite if nothing fails
    step_s: float
    interval_s: float  # of training, from one checkpoint to the next
    stall_s: float  # for which a checkpoint stops training
    write_s: float  # from the end of the stall until the checkpoint is in storage
    restart_s: float  # to start up and load the state from storage
    rejoin_s: float  # to start up and copy the state from a running replica
    regroup_s: float  # for which the other replicas stop when one drops out
    spare_nodes: int
    repair_s: float  # until a failed node is a spare
    headroom: float = 1.0  # the speed of all replicas together, over the job's pace

    @property
    def never_fails(self) -> bool:
        return math.isinf(self.replica_mtbf_s)


def failure_model(exposure: Exposure) -> FailureModel:
    """The model that `[failures]` and `[checkpoints]` describe, with the best spares and interval unless given."""
    scenario = exposure.scenario
    failures = scenario.failures
    checkpoints = scenario.checkpoints

    failures_per_s = _node_failures_per_s(scenario) * exposure.nodes
    replica_mtbf_s = math.inf
    if failures_per_s > NEGLIGIBLE_PER_S:
        replica_mtbf_s = exposure.replicas / failures_per_s

    repair_s = failures.repair_hours * 3600
    spare_nodes = failures.spare_nodes
    if spare_nodes is None:
        replica_nodes = exposure.nodes / exposure.replicas
        spare_nodes = best_spare_nodes(failures_per_s, repair_s, exposure.work_s, replica_nodes)

    storage_s = exposure.checkpoint_bytes / exposure.storage_gb_per_s / 1e9
    shard_bytes = exposure.checkpoint_bytes / exposure.replica_gpus
    stall_s, write_s = _save_times_s(scenario, shard_bytes, storage_s)
    reading_s = storage_s + exposure.frozen_bytes / exposure.storage_gb_per_s / 1e9
    load_s = reading_s if checkpoints.load_s is None else checkpoints.load_s
    nic_bytes_per_s = scenario.system.nic_gbps / 8e-9

    model = FailureModel(
        replicas=exposure.replicas,
        replica_mtbf_s=replica_mtbf_s,
        step_s=exposure.step_s,
        interval_s=math.inf,  # chosen below, from the other fields
        stall_s=stall_s,
        write_s=write_s,
        restart_s=failures.restart_s + load_s,
        rejoin_s=failures.restart_s + shard_bytes / nic_bytes_per_s,
        regroup_s=failures.regroup_s,
        spare_nodes=spare_nodes,
        repair_s=repair_s,
        headroom=exposure.headroom,
    )
    wanted_s = checkpoints.interval_s or best_interval_s(model)
    return replace(model, interval_s=_feasible_interval_s(model, wanted_s))


def _node_failures_per_s(scenario: Scenario) -> float:
    per_thousand_node_days = scenario.failures.per_thousand_node_days
    if per_thousand_node_days is None:
        per_thousand_node_days = FAILURES_PER_THOUSAND_GPU_DAYS * scenario.system.node_gpus
    return per_thousand_node_days / 1000 / DAY_S


def _save_times_s(scenario: Scenario, shard_bytes: float, storage_s: float) -> tuple[float, float]:
    """How long a save stops training, and how long its write goes on in the background after that."""
    checkpoints = scenario.checkpoints
    copy_to_host_s = shard_bytes / checkpoints.copy_gb_per_s / 1e9
    if checkpoints.mode == "blocking":
        stall_s = copy_to_host_s + storage_s
        write_s = 0.0
    else:
        stall_s = copy_to_host_s
        write_s = storage_s
    if checkpoints.save_s is not None:
        stall_s = checkpoints.save_s
    return stall_s, write_s


def _feasible_interval_s(model: FailureModel, wanted_s: float) -> float:
    """The nearest interval that is whole steps, and long enough for one write to end before the next starts."""
    wanted_steps = round(wanted_s / model.step_s)
    write_steps = math.ceil(model.write_s / model.step_s)
    return max(1, wanted_steps, write_steps) * model.step_s


def best_spare_nodes(failures_per_s: float, repair_s: float, work_s: float, replica_nodes: float) -> int:
    """The count of spares past which one more costs more than the waiting that it saves.

    A spare costs one node. It saves the `replica_nodes` that would stand idle, times the chance that more nodes are
    in repair than there are spares. That chance is the mean over the run, which starts with no node in repair.
    """
    mean_in_repair = failures_per_s * np.minimum(repair_s, work_s * RUN_FRACTIONS)

    def is_enough(spares: int) -> bool:
        shortage_chance = float(pdtrc(spares, mean_in_repair).mean())
        return shortage_chance * replica_nodes <= 1

    peak = mean_in_repair[-1]
    upper_bound = int(peak + 10 * math.sqrt(peak)) + 20
    return bisect_left(range(upper_bound), True, key=is_enough)


def best_interval_s(model: FailureModel) -> float:
    """The optimum of Daly's model: the T that minimises (e^((T+C)/M) − 1) / T.

    C is a checkpoint's stall, and M the mean time between rollbacks. Then T = M · (1 + W(−e^(−1 − C/M))), with
    Lambert's W.
    """
    rollbacks_per_s = _rollbacks_per_s(model)
    if rollbacks_per_s < NEGLIGIBLE_PER_S:
        return MAX_INTERVAL_S
    c_over_m = model.stall_s * rollbacks_per_s
    if c_over_m < 1e-9:
        # W is singular at C = 0. Young's √(2·C·M) is the limit there.
        t_over_m = math.sqrt(2 * c_over_m)
    else:
        lambert_w = lambertw(-math.exp(-1 - c_over_m))
        t_over_m = 1 + float(lambert_w.real)
    return min(t_over_m / rollbacks_per_s, MAX_INTERVAL_S)


def _rollbacks_per_s(model: FailureModel) -> float:
    """The rate of failures that find every other replica already down."""
    failures_per_s = model.replicas / model.replica_mtbf_s
    mean_rejoining = failures_per_s * model.rejoin_s
    mean_waiting = _mean_shortage(failures_per_s * model.repair_s, model.spare_nodes)
    down_share = min(1.0, (mean_rejoining + mean_waiting) / model.replicas)
    return failures_per_s * down_share ** (model.replicas - 1)


def _mean_shortage(mean_in_repair: float, spares: int) -> float:
    """E[max(N − spares, 0)], for a Poisson count N of nodes in repair."""
    chance_none_left = pdtrc(spares - 1, mean_in_repair) if spares else 1
    chance_short = pdtrc(spares, mean_in_repair)
    return float(mean_in_repair * chance_none_left - spares * chance_short)
