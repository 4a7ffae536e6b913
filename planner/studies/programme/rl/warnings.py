"""An RL phase's warnings: what limits its pace, and settings that have no effect on it."""

from collections.abc import Iterator

from planner.spec.programme import Rl
from planner.spec.scenario import Scenario
from planner.studies.programme.rl.loop import MAX_BATCHES_IN_FLIGHT
from planner.studies.programme.rl.result import Split
from planner.studies.serving.result import Serving

# Above each of these there is a warning.
BOTH_SIDES_IDLE = 0.05
ONE_SIDE_IDLE = 0.25
STALE_STEPS = 16

KEYS_NOT_FOR_ROLLOUTS = (
    "utilisation",
    "list_usd_per_million_input",
    "list_usd_per_million_cached",
    "list_usd_per_million_output",
)


def rl_warnings(
    scenario: Scenario, rl: Rl, rollouts: Serving, episodes: int, chosen: Split, faster: Split | None
) -> Iterator[str]:
    """All of the phase's warnings. `faster` is a split that clearly beats the chosen one, if there is any."""
    batch = scenario.training.global_batch
    yield from _rollouts_out_of_memory(rollouts)
    yield from _unused_inference_settings(scenario)
    if episodes < 2 * (chosen.environments + rl.queue_batches * batch):
        yield "The phase is too short to reach the steady state that its pace, idle times and staleness are from."
    for warning in rollouts.warnings:
        yield f"Rollouts: {warning}"

    yield from _wasteful_split(scenario.cluster.gpus, chosen, faster)
    yield from _bottleneck(rl, batch, chosen)
    if chosen.staleness_mean > STALE_STEPS:
        yield (
            f"Episodes are {chosen.staleness_mean:.0f} steps stale. A larger global_batch, fewer rl.environments, or "
            "a floor in inference.min_tokens_per_s_per_user makes them fresher."
        )

    if scenario.training.tokens:
        yield "training.tokens: no effect in an RL phase, whose length comes from rl.tasks."
    if rl.prompt_tokens and rl.turns == 1:
        yield "rl.prompt_tokens: no effect with one turn, whose prompt is all of the sequence but the answer."


def _rollouts_out_of_memory(rollouts: Serving) -> Iterator[str]:
    for pool in (rollouts.decode, rollouts.prefill):
        if not pool.fits:
            needs = f"{pool.needed_gib:,.1f} of {pool.capacity_gib:,.1f} GiB a GPU"
            yield f"A rollout instance does not fit: it needs {needs}. Raise inference.gpus, or lower inference.batch."
            return


def _unused_inference_settings(scenario: Scenario) -> Iterator[str]:
    given = [f"inference.{key}" for key in KEYS_NOT_FOR_ROLLOUTS if key in scenario.written["inference"]]
    if given:
        yield f"{', '.join(given)}: no effect on rollouts, whose idle time the loop finds."


def _wasteful_split(total_gpus: int, chosen: Split, faster: Split | None) -> Iterator[str]:
    unused_gpus = total_gpus - chosen.trainer_gpus - chosen.rollout_gpus
    if unused_gpus:
        yield f"{unused_gpus} GPUs are left over from whole rollout instances. They are paid for, and idle."
    if faster:
        gain = chosen.step_s / faster.step_s - 1
        yield f"rl.rollout_gpus = {total_gpus - faster.trainer_gpus} would be {gain:.0%} faster."


def _bottleneck(rl: Rl, batch: int, chosen: Split) -> Iterator[str]:
    """What leaves GPUs idle: the weight sync, too few episodes in flight, or a split that is out of balance."""
    least_idle, most_idle = sorted((chosen.trainer_idle, chosen.rollouts_idle))
    if chosen.sync_s >= max(chosen.trainer_s, chosen.rollouts_s):
        yield "Sending the weights takes longer than either side's step, and sets the pace."
    elif least_idle > BOTH_SIDES_IDLE:
        key = "rl.environments"
        if chosen.environments >= MAX_BATCHES_IN_FLIGHT * batch:
            key = "training.global_batch"
        yield f"Both sides wait for the {chosen.environments:,} episodes in flight. Raise {key}."
    elif most_idle > ONE_SIDE_IDLE and not rl.rollout_gpus:
        yield f"The best legal split leaves one side {most_idle:.0%} idle. Another batch or shard width allows others."
