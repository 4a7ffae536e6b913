"""An RL phase's warnings: what limits its pace, and settings that have no effect on it."""

from collections.abc import Iterator

from planner.spec.programme import Rl
from planner.spec.scenario import Scenario
from planner.studies.programme.rl.episodes import prompt_tokens
from planner.studies.programme.rl.loop import MAX_BATCHES_IN_FLIGHT
from planner.studies.programme.rl.result import Split
from planner.studies.programme.rl.weight_sync import sends_whole_weights
from planner.studies.programme.rl.workload import Workload
from planner.studies.serving.result import Serving

ROLLOUTS = "Rollouts: "  # how a warning about the rollouts starts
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
REQUEST_KEYS = ("input_len", "output_len", "prefix_cache_hits")


def rl_warnings(
    scenario: Scenario, rl: Rl, rollouts: Serving, episodes: int, chosen: Split, faster: Split | None
) -> Iterator[str]:
    """The phase's other warnings. `faster` is a split that clearly beats the chosen one, if there is any."""
    batch = scenario.training.global_batch
    yield from _inference_settings(scenario)
    if rl.mode == "async" and episodes < 2 * (chosen.environments + rl.queue_batches * batch):
        yield "The phase is too short to reach the steady state that its pace, idle times and staleness are from."
    for warning in rollouts.warnings:
        yield ROLLOUTS + warning

    yield from _wasteful_split(scenario.cluster.gpus, chosen, faster)
    yield from _bottleneck(rl, batch, chosen)
    if chosen.staleness_mean > STALE_STEPS:
        yield (
            f"Episodes are {chosen.staleness_mean:.0f} steps stale. A larger global_batch, rl.max_staleness, or "
            "a floor in inference.min_tokens_per_s_per_user makes them fresher."
        )

    if scenario.training.tokens:
        yield "training.tokens: no effect in an RL phase, whose length comes from rl.tasks."
    yield from _unused_rl_settings(rl, scenario.training.seq_len)


def _unused_rl_settings(rl: Rl, seq_len: int) -> Iterator[str]:
    def no_effect(reason: str, *keys: str) -> Iterator[str]:
        given = [f"rl.{key}" for key in keys if key in rl.model_fields_set]
        if given:
            yield f"{', '.join(given)}: no effect with {reason}."

    if rl.turns == 1 and not rl.output_sigma and rl.prompt_tokens and rl.prompt_tokens + rl.output_tokens < seq_len:
        reason = (
            f"one turn and no rl.output_sigma, where an episode fills the sequence, and so has a prompt of "
            f"{seq_len - rl.output_tokens:,} tokens. Set rl.output_sigma, or training.seq_len = "
            f"{rl.prompt_tokens + rl.output_tokens}"
        )
        yield from no_effect(reason, "prompt_tokens")
    if rl.output_sigma and prompt_tokens(rl, seq_len) + rl.turns * rl.output_tokens == seq_len:
        yield from no_effect("a prompt and mean outputs that fill training.seq_len", "output_sigma")
    if rl.mode == "sync":
        yield from no_effect('rl.mode = "sync"', "max_staleness", "queue_batches")
    elif rl.max_staleness == 0:
        yield from no_effect("rl.max_staleness = 0", "queue_batches")
    if rl.colocated:
        yield from no_effect("rl.colocated, where both sides have all the GPUs", "rollout_gpus")
    if sends_whole_weights(rl):
        yield from no_effect("whole weights", "delta_share", "sync_gb_per_s", "swap_s")
        return
    yield from no_effect("a delta", "whole_sync_s")
    if rl.delta_share == 1 and "sync_gb_per_s" not in rl.model_fields_set:
        yield 'rl.delta_share = 1 goes at the assumed rate of a delta. rl.weight_sync = "whole" takes measured times.'


def cache_warnings(rollouts: Serving, workload: Workload) -> Iterator[str]:
    """An instance that has no room for the mean turn, or for the longest episode."""
    for pool in (rollouts.decode, rollouts.prefill):
        if not pool.fits:
            needs = f"{pool.needed_gib:,.1f} of {pool.capacity_gib:,.1f} GiB a GPU"
            yield f"A rollout instance does not fit: it needs {needs}. Raise inference.gpus, or lower inference.batch."
            return
    costs = workload.costs
    longest = float(workload.population.lengths.max())
    if costs.sequence_bytes + costs.token_bytes * longest > costs.cache_bytes / rollouts.decode.dp:
        yield f"The longest episodes, of {longest:,.0f} tokens, do not fit in a GPU's cache. Raise inference.gpus."


def _inference_settings(scenario: Scenario) -> Iterator[str]:
    """Keys that may have been meant for the served product, and not for the rollouts."""

    def given(keys: tuple[str, ...]) -> str:
        return ", ".join(f"inference.{key}" for key in keys if key in scenario.written["inference"])

    if unused := given(KEYS_NOT_FOR_ROLLOUTS):
        yield f"{unused}: no effect on rollouts, whose idle time the loop finds."
    if request := given(REQUEST_KEYS):
        yield f'{request}: the rollouts serve this, and not the turn that [rl] gives the trainer. "auto" undoes that.'


def _wasteful_split(total_gpus: int, chosen: Split, faster: Split | None) -> Iterator[str]:
    unused_gpus = total_gpus - chosen.rollout_gpus - (0 if chosen.colocated else chosen.trainer_gpus)
    if chosen.colocated and chosen.trainer_gpus < total_gpus:
        yield f"The trainer is legal on only {chosen.trainer_gpus:,} GPUs. Another batch or layout could use the rest."
    if unused_gpus:
        yield f"{unused_gpus} GPUs are left over from whole rollout instances. They are paid for, and idle."
    if faster:
        gain = chosen.step_s / faster.step_s - 1
        yield f"rl.rollout_gpus = {total_gpus - faster.trainer_gpus} would be {gain:.0%} faster."


def _bottleneck(rl: Rl, batch: int, chosen: Split) -> Iterator[str]:
    """What leaves GPUs idle: the weight sync, a cap, too few episodes in flight, or a split that is out of balance."""
    if chosen.mode == "sync":
        if chosen.environments < batch:
            yield f"Only {chosen.environments:,} of a batch's episodes run at once. Raise rl.environments."
        return
    least_idle, most_idle = sorted((chosen.trainer_idle, chosen.rollouts_idle))
    if chosen.colocated:  # each side idles in the other's turn, so what counts is the time beyond both turns
        least_idle = most_idle = 1 - (chosen.trainer_s + chosen.rollouts_s) / chosen.step_s
    elif sends_whole_weights(rl):  # the trainer also waits for the weights
        least_idle, most_idle = sorted((chosen.trainer_idle - chosen.sync_s / chosen.step_s, chosen.rollouts_idle))
    cap = rl.max_staleness
    if chosen.sync_s >= max(chosen.trainer_s, chosen.generation_s + chosen.swap_s):
        yield "Sending the weights takes longer than either side's step, and sets the pace."
    elif least_idle > BOTH_SIDES_IDLE and cap is not None and chosen.staleness_p99 >= cap:
        yield f"Both sides wait, to keep episodes within rl.max_staleness = {cap}."
    elif chosen.colocated:
        if least_idle > BOTH_SIDES_IDLE and rl.environments:
            yield (
                f"{least_idle:.0%} of a step goes to small batches, or to prefilling the episodes in flight "
                "again. The default of rl.environments balances the two."
            )
    elif least_idle > BOTH_SIDES_IDLE:
        key = "rl.environments"
        if chosen.environments >= MAX_BATCHES_IN_FLIGHT * batch:
            key = "training.global_batch"
        yield f"Both sides wait for the {chosen.environments:,} episodes in flight. Raise {key}."
    elif most_idle > ONE_SIDE_IDLE and not rl.rollout_gpus:
        yield f"The best legal split leaves one side {most_idle:.0%} idle. Another batch or shard width allows others."
