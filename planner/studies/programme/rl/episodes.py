"""The shape of an RL episode, and the work that it gives the rollout fleet and the teacher."""

from dataclasses import replace

from planner.files.errors import refuse
from planner.mesh.job import Job
from planner.sim.step import Simulation
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario

# From the coding-agent traces of the vLLM blog (2026-05-06).
PROMPT_SHARE = 12 / 80  # the first turn's context over the last turn's
WAIT_P99_OVER_MEDIAN = 81 / 5.2  # of the wait for the environment


def context_lengths(rl: Rl, seq_len: int) -> list[float]:
    """The tokens that each turn reads. They grow evenly from the prompt, until the last answer fills the sequence."""
    first = _prompt_tokens(rl, seq_len)
    last = seq_len - rl.output_tokens
    later_turns = max(1, rl.turns - 1)
    return [last - (last - first) * turns_left / later_turns for turns_left in reversed(range(rl.turns))]


def wait_p99_s(rl: Rl) -> float:
    """The 99th percentile of the wait for the environment after a turn."""
    if rl.turn_p99_s is None:
        return rl.turn_median_s * WAIT_P99_OVER_MEDIAN
    return rl.turn_p99_s


def _input_tokens(rl: Rl, seq_len: int) -> int:
    """The tokens of an episode that the model does not write: the prompt, and the environment's replies."""
    return seq_len - rl.turns * rl.output_tokens


def _prompt_tokens(rl: Rl, seq_len: int) -> int:
    """What the first turn reads. Raises if the prompt and the answers do not fit in one sequence."""
    room = _input_tokens(rl, seq_len)
    if room < 1:
        rule = f"{rl.turns} turns of it leave no room for a prompt in training.seq_len = {seq_len}"
        longest_answer = (seq_len - 1) // rl.turns
        suggestions = [longest_answer] if longest_answer else []
        raise refuse("rl.output_tokens", rl.output_tokens, rule, suggestions)
    if rl.prompt_tokens is None:
        return min(room, max(1, round(PROMPT_SHARE * seq_len)))
    if rl.prompt_tokens > room:
        rule = f"with {rl.turns} turns of rl.output_tokens, it is longer than training.seq_len = {seq_len}"
        raise refuse("rl.prompt_tokens", rl.prompt_tokens, rule, [room])
    return rl.prompt_tokens


def rollout_scenario(scenario: Scenario, rl: Rl) -> Scenario:
    """The scenario with an episode's mean turn as its request, except where `[inference]` says otherwise.

    Each token of an episode is computed once, so all else that a turn reads is a hit in the prefix cache.
    """
    seq_len = scenario.training.seq_len
    tokens_read = sum(context_lengths(rl, seq_len))
    mean_turn = {
        "input_len": round(tokens_read / rl.turns),
        "output_len": rl.output_tokens,
        "prefix_cache_hits": max(0.0, 1 - _input_tokens(rl, seq_len) / tokens_read),
    }
    defaults = {key: value for key, value in mean_turn.items() if key not in scenario.written["inference"]}
    return replace(scenario, inference=scenario.inference.model_copy(update=defaults))


def teacher_s(job: Job, rl: Rl) -> float:
    """The time in a step for the teacher's forward pass over the context of each turn that gets feedback.

    The contexts are packed as documents into sequences of the trainer's length, and run on the trainer's GPUs.
    """
    if not rl.feedback_share:
        return 0.0
    training = job.scenario.training
    contexts = context_lengths(rl, training.seq_len)
    tokens_read = sum(contexts)

    # Attention's cost for a token goes with the length of its document, so the mean is weighted by tokens.
    document_len = round(sum(length * length for length in contexts) / tokens_read)
    if training.document_len:
        document_len = min(training.document_len, document_len)
    packed = replace(job.scenario, training=training.model_copy(update={"document_len": document_len}))

    batch_forward_s = _slowest_stage_forward_s(replace(job, scenario=packed)) * job.microbatches
    return batch_forward_s * rl.feedback_share * tokens_read / training.seq_len


def _slowest_stage_forward_s(job: Job) -> float:
    """One micro-batch's forward pass through the pipeline stage that takes longest."""
    pipeline = Simulation(job).pipeline
    return max(pipeline.forward_s(stage) for stage in range(job.scenario.layout.pp))
