"""The trainer's work on one batch of episodes: forward passes for log-probabilities and a teacher, and the updates."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.files.errors import ScenarioError
from planner.mesh.job import Job
from planner.sim.result import GIB, Result
from planner.sim.step import Simulation
from planner.sim.summary import summarise
from planner.spec.programme import Rl
from planner.studies.programme.rl.episodes import Array, Episodes
from planner.workload.documents import document_span
from planner.workload.legality import legal_job


class TrainerStep(NamedTuple):
    """`result` is one optimizer step, on episodes that are packed into sequences of the trainer's length."""

    result: Result
    updates_s: float
    logprob_s: float
    teacher_s: float

    @property
    def total_s(self) -> float:
        return self.updates_s + self.logprob_s + self.teacher_s

    @property
    def offload_s(self) -> float:
        """The time to move the weights and the optimizer's state to the host and back, to make room for rollouts."""
        held_gib = sum(self.result.memory.breakdown_gib[part] for part in ("weights", "optimizer"))
        return 2 * held_gib * GIB / (self.result.scenario.system.host_link_gb_per_s * 1e9)


def trainer_step(job: Job, rl: Rl, episodes: Episodes) -> TrainerStep:
    training = job.scenario.training
    fill = float(episodes.lengths.mean()) / training.seq_len if rl.output_sigma else 1.0
    microbatches = job.microbatches * fill  # of packed episodes, in the whole batch

    packed = _with_documents(job, episodes.lengths) if rl.output_sigma else job
    update = _with_microbatches(packed, microbatches / rl.minibatches)
    simulation = Simulation(update)
    result = summarise(simulation)
    # Tokens are spread evenly over a whole number of microbatches, so those are not quite full. The optimizer and the
    # traffic of weights and gradients take as long however few tokens there are.
    fullness = microbatches / rl.minibatches / update.microbatches
    passes_s = max(0.0, result.step.time_s - result.optimizer.time_s - result.step.breakdown_s["dp"])
    updates_s = rl.minibatches * (result.step.time_s - (1 - fullness) * passes_s)

    logprob_s = 0.0
    if rl.logprob_passes:
        filling_the_pipeline = (job.scenario.layout.pp - 1) / job.scenario.layout.vpp
        logprob_s = rl.logprob_passes * (microbatches + filling_the_pipeline) * _slowest_forward_s(simulation)
    return TrainerStep(result, updates_s, logprob_s, _teacher_s(job, rl, episodes))


def _teacher_s(job: Job, rl: Rl, episodes: Episodes) -> float:
    """The teacher's forward pass over the context of each turn that gets feedback, on the trainer's GPUs."""
    if not rl.feedback_share:
        return 0.0
    sequences_read = float(episodes.context.sum()) / len(episodes) / job.scenario.training.seq_len
    forward_s = _slowest_forward_s(Simulation(_with_documents(job, episodes.context)))
    return forward_s * job.microbatches * rl.feedback_share * sequences_read


def _with_documents(job: Job, lengths: Array) -> Job:
    """The job on documents of these lengths. Attention's cost goes with their mean, weighted by tokens."""
    training = job.scenario.training
    document_len = min(training.seq_len, max(1, round(float(np.average(lengths, weights=lengths)))))
    if document_span(training) <= document_len:
        return job
    packed = training.model_copy(update={"document_len": document_len, "document_sigma": 0.0})
    return replace(job, scenario=replace(job.scenario, training=packed))


def _with_microbatches(job: Job, wanted: float) -> Job:
    """The job with the fewest microbatches that hold the `wanted` ones, and that its pipeline schedule allows."""
    scenario = job.scenario
    sequences = scenario.training.global_batch // job.microbatches
    for microbatches in range(math.ceil(wanted - 1e-9), job.microbatches):
        training = scenario.training.model_copy(update={"global_batch": microbatches * sequences})
        try:
            return legal_job(replace(scenario, training=training))
        except ScenarioError:
            continue
    return job


def _slowest_forward_s(simulation: Simulation) -> float:
    """One micro-batch's forward pass through the pipeline stage that takes longest."""
    return max(simulation.pipeline.forward_s(stage) for stage in range(simulation.job.scenario.layout.pp))
