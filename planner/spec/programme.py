"""The tables that only `plan` reads: `[failures]`, `[checkpoints]` and `[rl]`."""

from typing import Annotated, Literal

from pydantic import Field

from planner.spec.values import BINARY, DECIMAL, NAME, OR_NONE, Flag, Table, real, whole

Seconds = Annotated[float, real(0, 1e7)]
Bandwidth = Annotated[float, real(1e-3, 1e12)]
Fraction = Annotated[float, real(0, 1)]
Seed = Annotated[int, whole(0, 2**63 - 1)]


class Failures(Table):
    """`[failures]`: how often nodes fail, and how the job recovers."""

    per_thousand_node_days: Annotated[float, real(0, 1e6)] | None = Field(
        None,
        description="How often nodes fail. By default Llama 3's rate for each GPU (arXiv 2407.21783): 3.8 for a node "
        "of 8.",
    )
    recovery: Annotated[Literal["restart", "replica"], NAME] = Field(
        "restart",
        description="Whether a failure restarts the job, or drops the smallest whole replica while the rest go on.",
    )
    restart_s: Seconds = Field(
        600.0,
        description="The time from a failure until the job or the replica has restarted, not counting loading its "
        "state. Assumed.",
    )
    regroup_s: Seconds = Field(10.0, description="How long the other replicas stall when one drops out. Assumed.")
    spare_nodes: Annotated[int, whole(0, 2**24)] | None = Field(
        None,
        description="Hot spares, which are paid for. By default as many as cost less than waiting for repairs would.",
    )
    repair_hours: Annotated[float, real(0, 1e4)] = Field(
        24.0, description="The time until a failed node is back as a spare. Assumed."
    )
    trials: Annotated[int, whole(10, 10_000)] = Field(200, description="The most Monte Carlo trials of the whole run.")
    seed: Seed = Field(0, description="The random seed of the failures.")


class Checkpoints(Table):
    """`[checkpoints]`: saving and loading the training state. Activation checkpointing is `training.recompute`."""

    mode: Annotated[Literal["async", "blocking"], NAME] = Field(
        "async", description="Whether training goes on while a checkpoint is written."
    )
    interval_s: Annotated[float, real(1e-3, 1e9)] | None = Field(
        None, description="Training time between checkpoints. By default the optimal interval."
    )
    storage_gb_per_s: Bandwidth | None = Field(
        None,
        description="The whole job's storage bandwidth, for writing and reading. Assumed: 1 for each node, from 4 to "
        "2,000.",
    )
    copy_gb_per_s: Bandwidth = Field(20.0, description="The bandwidth from one GPU to its host. Assumed.")
    save_s: Seconds | None = Field(
        None, description="Your measured time for which a save stalls training. It replaces the estimate."
    )
    load_s: Seconds | None = Field(
        None, description="Your measured time to load a checkpoint. It replaces the estimate."
    )


class Rl(Table):
    """`[rl]`: a phase of reinforcement learning.

    An episode is one sequence of the trainer's batch. It has `training.seq_len` tokens, or with `output_sigma` up to
    that many.
    """

    tasks: Annotated[int, whole(1, 10**12, DECIMAL)] = Field(
        description="Tasks to train on, counted again for each epoch. Required."
    )
    rollouts_per_task: Annotated[int, whole(1, 4096)] = Field(8, description="Episodes of each task: the group size.")
    mode: Annotated[Literal["async", "sync"], NAME] = Field(
        "async", description="With `sync`, a step generates its whole batch with the latest weights, and then trains."
    )
    colocated: Flag = Field(False, description="Whether the trainer and the rollouts take turns on the same GPUs.")
    software: Annotated[Literal["tuned", "stock"], NAME] = Field(
        "tuned",
        description="`tuned` trains and generates as fast as `run` and `inference` say. `stock` is as much slower, and "
        "sends whole weights as slowly, as published NeMo-RL and verl jobs.",
    )
    max_staleness: Annotated[Annotated[int, whole(0, 1000)] | None, OR_NONE] = Field(
        None, description="The most steps by which an episode's policy may lag the trainer's. By default, any number."
    )
    turns: Annotated[int, whole(1, 1000)] = Field(33, description="Turns in an episode.")
    prompt_tokens: Annotated[int, whole(1, 2**26, BINARY)] | None = Field(
        None, description="Tokens in the first turn's prompt. By default 15% of `training.seq_len`."
    )
    output_tokens: Annotated[int, whole(1, 2**26, BINARY)] = Field(350, description="Tokens that each turn generates.")
    output_sigma: Annotated[float, real(0, 3)] = Field(
        0.0,
        description="The spread of the logarithm of a turn's output. Episodes are cut at `training.seq_len`, and "
        "`output_tokens` is the mean after that.",
    )
    turn_median_s: Seconds = Field(5.2, description="The median wait for the environment after a turn.")
    turn_p99_s: Seconds | None = Field(
        None, description="The 99th percentile of that wait. By default 15.6 times the median, so 81."
    )
    environments: Annotated[int, whole(1, 10**9, DECIMAL)] | None = Field(
        None,
        description="Episodes in flight, from 1/16 to 128 times the batch. By default enough to keep the slower side "
        "busy.",
    )
    queue_batches: Annotated[int, whole(1, 16)] = Field(
        2, description="Batches of finished episodes that can wait for the trainer."
    )
    feedback_share: Fraction = Field(
        0.0, description="The share of turns that get textual feedback, and so a teacher's forward pass."
    )
    logprob_passes: Annotated[int, whole(0, 16)] = Field(
        0, description="Forward passes over a batch before training, for the old policy and a reference."
    )
    minibatches: Annotated[int, whole(1, 4096)] = Field(1, description="Optimizer steps that a batch is divided into.")
    weight_sync: Annotated[Literal["delta", "whole"], NAME] | None = Field(
        None,
        description="A `delta` travels while both sides work, and `whole` weights while both wait. By default "
        "`delta`, or `whole` if colocated.",
    )
    delta_share: Fraction = Field(
        0.035,
        description="The size of one step's weight delta, as a share of the served weights. Fireworks gives 2 to 5%.",
    )
    sync_gb_per_s: Bandwidth = Field(
        2.0, description="The bandwidth at which a weight delta reaches the rollout GPUs. Assumed."
    )
    swap_s: Seconds | None = Field(
        None,
        description="How long the rollout GPUs pause to load a delta. By default, as long as tuned software takes "
        "for whole weights.",
    )
    whole_sync_s: Seconds | None = Field(
        None, description="Your measured time to send and load whole weights. By default that of published runs."
    )
    rollout_gpus: Annotated[int, whole(1, 2**24)] | None = Field(
        None,
        description="How many of `cluster.gpus` generate rollouts, and do not train. By default the split that "
        "finishes soonest.",
    )
    seed: Seed = Field(0, description="The random seed of the episodes' lengths and waits.")
