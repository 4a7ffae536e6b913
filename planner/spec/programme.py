"""The tables that only `plan` reads: `[failures]`, `[checkpoints]` and `[rl]`."""

from typing import Annotated, Literal

from planner.spec.values import BINARY, DECIMAL, NAME, Table, real, whole

Seconds = Annotated[float, real(0, 1e7)]
Bandwidth = Annotated[float, real(1e-3, 1e12)]
Fraction = Annotated[float, real(0, 1)]
Seed = Annotated[int, whole(0, 2**63 - 1)]


class Failures(Table):
    per_thousand_node_days: Annotated[float, real(0, 1e6)] | None = None
    """How often nodes fail. By default Llama 3's rate for each GPU (arXiv 2407.21783): 3.8 for a node of 8."""
    recovery: Annotated[Literal["restart", "replica"], NAME] = "restart"
    """Whether a failure restarts the job, or drops the smallest whole replica while the rest go on."""
    restart_s: Seconds = 600.0
    """From a failure until the job or the replica has started again, without loading its state. Assumed."""
    regroup_s: Seconds = 10.0
    """For how long the other replicas stop when one drops out. Assumed."""
    spare_nodes: Annotated[int, whole(0, 2**24)] | None = None
    """Nodes that stand by, and are paid for. By default as many as cost less than waiting would."""
    repair_hours: Annotated[float, real(0, 1e4)] = 24.0
    """Until a failed node is a spare. Assumed."""
    trials: Annotated[int, whole(10, 10_000)] = 200
    """The most runs of the calendar that are simulated."""
    seed: Seed = 0
    """Of the failures."""


class Checkpoints(Table):
    mode: Annotated[Literal["async", "blocking"], NAME] = "async"
    """Whether training goes on while a checkpoint is written."""
    interval_s: Annotated[float, real(1e-3, 1e9)] | None = None
    """Of training between checkpoints. By default the best."""
    storage_gb_per_s: Bandwidth | None = None
    """The whole job's rate of writing and reading. Assumed: 1 for each node, from 4 to 2,000."""
    copy_gb_per_s: Bandwidth = 20.0
    """From one GPU to its host. Assumed."""
    save_s: Seconds | None = None
    """How long you have measured a save to stop training, in place of the estimate."""
    load_s: Seconds | None = None
    """How long you have measured a load to take, in place of the estimate."""


class Rl(Table):
    """An episode is one sequence of the trainer's batch, and ends at `training.seq_len` tokens."""

    tasks: Annotated[int, whole(1, 10**12, DECIMAL)]
    """Tasks to train on, counted again for each epoch. Required."""
    rollouts_per_task: Annotated[int, whole(1, 4096)] = 8
    """Episodes of each task."""
    turns: Annotated[int, whole(1, 1000)] = 33
    """Of an episode."""
    prompt_tokens: Annotated[int, whole(1, 2**26, BINARY)] | None = None
    """What the first turn reads. By default 15% of `training.seq_len`."""
    output_tokens: Annotated[int, whole(1, 2**26, BINARY)] = 350
    """What each turn writes."""
    turn_median_s: Seconds = 5.2
    """The median wait for the environment after a turn."""
    turn_p99_s: Seconds | None = None
    """The 99th percentile of that wait. By default 15.6 times the median, so 81."""
    environments: Annotated[int, whole(1, 10**9, DECIMAL)] | None = None
    """Episodes in flight, from 1/16 to 128 times the batch. By default enough to keep the slower side busy."""
    queue_batches: Annotated[int, whole(1, 16)] = 2
    """Batches of finished episodes that can wait for the trainer."""
    feedback_share: Fraction = 0.0
    """The share of turns that get textual feedback, and so a teacher's forward pass."""
    delta_share: Fraction = 0.035
    """One step's delta, as a share of the served weights. Fireworks gives 2 to 5%."""
    sync_gb_per_s: Bandwidth = 2.0
    """The rate at which a delta reaches the fleet. Assumed."""
    swap_s: Seconds = 15.0
    """For how long the fleet stops for new weights. Moonshot's checkpoint-engine takes 14 to 17 for Kimi K2."""
    rollout_gpus: Annotated[int, whole(1, 2**24)] | None = None
    """The GPUs of `cluster.gpus` that do not train. By default the split that finishes soonest."""
    seed: Seed = 0
    """Of the waits."""
