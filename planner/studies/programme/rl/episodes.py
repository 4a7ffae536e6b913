"""The shape of an RL episode, and the work that it gives the fleet and the teacher."""

import math
from dataclasses import replace

from planner.files.errors import refuse
from planner.mesh.job import Job
from planner.sim.pass_runner import Work
from planner.sim.replay import Replays
from planner.sim.step import Simulation
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario

PROMPT_SHARE = 12 / 80  # of the last context, and
TAIL = 81 / 5.2  # the 99th percentile of a wait over its median, in the vLLM blog's coding-agent traces (2026-05-06)


def contexts(rl: Rl, seq_len: int) -> list[float]:
    """The tokens that each turn reads. They grow evenly from the prompt, until the last answer fills the sequence."""
    last = seq_len - rl.output_tokens
    most = seq_len - rl.turns * rl.output_tokens
    if most < 1:
        rule = f"{rl.turns} turns of it leave no room for a prompt in training.seq_len = {seq_len}"
        raise refuse("rl.output_tokens", rl.output_tokens, rule, filter(None, [(seq_len - 1) // rl.turns]))
    first = rl.prompt_tokens or min(most, max(1, round(PROMPT_SHARE * seq_len)))
    if first > most:
        rule = f"with {rl.turns} turns of rl.output_tokens, it is longer than training.seq_len = {seq_len}"
        raise refuse("rl.prompt_tokens", first, rule, [most])
    return [last - (last - first) * turn / max(1, rl.turns - 1) for turn in reversed(range(rl.turns))]


def as_served(scenario: Scenario, rl: Rl) -> Scenario:
    """The fleet serves the mean turn and computes each token once, unless `[inference]` says otherwise."""
    read = contexts(rl, scenario.training.seq_len)
    fresh = scenario.training.seq_len - rl.turns * rl.output_tokens
    turn = {
        "input_len": round(sum(read) / rl.turns),
        "output_len": rl.output_tokens,
        "prefix_cache_hits": max(0.0, 1 - fresh / sum(read)),
    }
    defaults = {key: value for key, value in turn.items() if key not in scenario.written["inference"]}
    return replace(scenario, inference=scenario.inference.model_copy(update=defaults))


def teacher_s(job: Job, rl: Rl) -> float:
    """One more forward pass over the context of each turn that gets feedback, packed into the trainer's sequences."""
    if not rl.feedback_share:
        return 0.0
    training, pp = job.scenario.training, job.scenario.layout.pp
    read = contexts(rl, training.seq_len)
    document = min(training.document_len or math.inf, round(sum(n * n for n in read) / sum(read)))
    packed = replace(job.scenario, training=training.model_copy(update={"document_len": document}))
    simulation = Simulation(replace(job, scenario=packed))
    replays, chunks = Replays(simulation.pipeline.passes, record=False), simulation.blocks.chunks
    stages = [sum(replays.task(Work(forward=chunk)).seconds for chunk in chunks[stage::pp]) for stage in range(pp)]
    return max(stages) * job.microbatches * rl.feedback_share * sum(read) / training.seq_len
