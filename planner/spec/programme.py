"""The tables that only `plan` reads: `[failures]`, `[checkpoints]` and `[rl]`."""

from typing import Annotated, Literal

from planner.spec.values import BINARY, DECIMAL, NAME, Table, real, whole

Seconds = Annotated[float, real(0, 1e7)]
Bandwidth = Annotated[float, real(1e-3, 1e12)]
Share = Annotated[float, real(0, 1)]
Seed = Annotated[int, whole(0, 2**63 - 1)]


class Failures(Table):
    per_thousand_node_days: Annotated[float, real(0, 1e6)] = 3.8
    recovery: Annotated[Literal["restart", "replica"], NAME] = "restart"
    restart_s: Seconds = 600.0
    regroup_s: Seconds = 10.0
    spare_nodes: Annotated[int, whole(0, 2**24)] | None = None
    repair_hours: Annotated[float, real(0, 1e4)] = 24.0
    trials: Annotated[int, whole(10, 10_000)] = 200
    seed: Seed = 0


class Checkpoints(Table):
    mode: Annotated[Literal["async", "blocking"], NAME] = "async"
    interval_s: Annotated[float, real(1e-3, 1e9)] | None = None
    storage_gb_per_s: Bandwidth | None = None
    copy_gb_per_s: Bandwidth = 20.0
    save_s: Seconds | None = None
    load_s: Seconds | None = None


class Rl(Table):
    """An episode is one sequence of the trainer's batch, and ends at `training.seq_len` tokens."""

    tasks: Annotated[int, whole(1, 10**12, DECIMAL)]
    rollouts_per_task: Annotated[int, whole(1, 4096)] = 8
    turns: Annotated[int, whole(1, 1000)] = 33
    prompt_tokens: Annotated[int, whole(1, 2**26, BINARY)] | None = None
    output_tokens: Annotated[int, whole(1, 2**26, BINARY)] = 350
    turn_median_s: Seconds = 5.2
    turn_p99_s: Seconds | None = None
    environments: Annotated[int, whole(1, 10**9, DECIMAL)] | None = None
    queue_batches: Annotated[int, whole(1, 16)] = 2
    feedback_share: Share = 0.0
    delta_share: Share = 0.035
    sync_gb_per_s: Bandwidth = 2.0
    swap_s: Seconds = 15.0
    rollout_gpus: Annotated[int, whole(1, 2**24)] | None = None
    seed: Seed = 0
