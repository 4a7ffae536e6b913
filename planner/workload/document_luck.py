"""How much more attention than the mean the unluckiest rank gets, when uneven documents are packed in random order."""

import math
from collections.abc import Callable
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

from planner.mesh.job import Job
from planner.spec.model import Model
from planner.spec.scenario import Training
from planner.workload.documents import Band, bands, mean_over_tokens
from planner.workload.totals import layer_counts

QUANTILES = 64
ONE_F_ONE_B_WINDOW = 2 / 3  # of the other stages; chosen against a Monte Carlo of the schedule
LEAST_SKEW = 1e-3
_NORMAL = NormalDist()


class Load(NamedTuple):
    """A random amount of attention, over the mean amount. It is taken to be a shifted gamma, cut off at `most`."""

    mean: float
    deviation: float
    skew: float
    most: float

    def mean_of(self, count: float) -> "Load":
        """Of so many independent ones."""
        return self._replace(deviation=self.deviation / math.sqrt(count), skew=self.skew / math.sqrt(count))

    def largest_of(self, count: float) -> "Load":
        """Of so many independent ones."""
        if count <= 1 or not self.deviation:
            return self
        return _largest(self, count)

    def quantile(self, probability: float) -> float:
        """By Wilson and Hilferty's approximation."""
        skew = math.copysign(max(abs(self.skew), LEAST_SKEW), self.skew)
        root = 1 - skew**2 / 36 + skew * _NORMAL.inv_cdf(probability) / 6
        return min(self.most, self.mean + self.deviation * 2 / skew * (max(0.0, root) ** 3 - 1))


@lru_cache(maxsize=4096)
def _largest(load: Load, count: float) -> Load:
    probabilities = [(step + 0.5) / QUANTILES for step in range(QUANTILES)]
    one = sum(map(load.quantile, probabilities)) / QUANTILES
    values = [load.quantile(probability ** (1 / count)) for probability in probabilities]
    mean = sum(values) / QUANTILES
    variance, third = (sum((value - mean) ** power for value in values) / QUANTILES for power in (2, 3))
    skew = third / variance**1.5 if variance > 1e-18 else 0.0
    # The cut-off has moved the mean of one, and that much is taken back.
    return Load(min(load.most, mean + load.mean - one), math.sqrt(variance), skew, load.most)


class Lockstep(NamedTuple):
    """Who waits for whom in a step."""

    sequences: int  # in a microbatch
    microbatches: int
    cp: int  # the ranks that share a sequence, if they share its attention unevenly
    together: float  # the data-parallel ranks that meet in every layer
    dp: int  # those that meet at the end of the step
    stages: int
    window: float  # the microbatches in a row of which the longest paces a pipeline
    fill: float  # the microbatches' worth that a pipeline takes to fill and drain


class Waits(NamedTuple):
    """What a step waits, as multiples of one stage's attention in a mean step, by the part of its breakdown."""

    cp: float
    dp: float
    bubble: float


def lockstep(job: Job) -> Lockstep:
    """All-gather CP cuts a sequence without regard to its documents. The other modes give each rank a part of each."""
    layout, schedule = job.scenario.layout, job.schedule
    return Lockstep(
        sequences=job.scenario.training.micro_batch,
        microbatches=job.microbatches,
        cp=layout.cp if layout.cp_mode == "all-gather" else 1,
        together=_ranks_together(job),
        dp=job.mesh.size("dp"),
        stages=layout.pp,
        window=1 if schedule.keeps_every_microbatch else pacing_window(min(layout.pp, job.flush), schedule.vpp),
        fill=(layout.pp - 1) / schedule.vpp * job.microbatches / job.flush,
    )


def pacing_window(stages: int, vpp: int) -> float:
    """Interleaved chunks go round in groups of `stages`, each at the pace of its longest. 1F1B has some more slack."""
    return stages if vpp > 1 else 1 + ONE_F_ONE_B_WINDOW * (stages - 1)


def _ranks_together(job: Job) -> float:
    """EP's ranks meet in every layer. So do those that shard weights or gradients and move them in every microbatch."""
    layout, mesh = job.scenario.layout, job.mesh
    expert_gpus = layout.ep * (layout.tp * layout.cp if layout.mesh == "shared" else layout.etp)
    dense_gpus = layout.tp * layout.cp
    reduces_once = layout.pp > 1 and job.scenario.stack.habits.reduces_after_last_backward
    gathers_again = layout.sharding == "fsdp" and layout.reshard_after_forward
    if layout.sharding in ("fsdp", "zero2") and (gathers_again or not reduces_once):
        dense_gpus = max(dense_gpus, layout.tp * mesh.size("dense_shard"))
        if job.scenario.model.experts:
            expert_gpus = max(expert_gpus, layout.ep * layout.etp * mesh.size("expert_shard"))
    return max(dense_gpus, expert_gpus) / (layout.tp * layout.cp)


@lru_cache(maxsize=1024)
def waits(model: Model, training: Training, meeting: Lockstep) -> Waits:
    """For documents that `are_uneven`. Each axis is charged what it adds to those before it."""
    sequence = _sequence_load(model, training)
    microbatch = sequence.mean_of(meeting.sequences)
    cp_deviation = _cp_deviation(model, training, meeting.cp) / math.sqrt(meeting.sequences)
    among_cp = Load(0, cp_deviation, 0, math.inf)
    with_cp = among_cp.largest_of(meeting.cp)
    busiest = microbatch._replace(
        mean=1 + with_cp.mean,
        deviation=math.hypot(microbatch.deviation, with_cp.deviation),
        most=microbatch.most + with_cp.mean,
    )

    def step_load(window: float) -> float:
        paced = busiest.largest_of(meeting.together * window)
        return paced.mean_of(meeting.microbatches / window).largest_of(meeting.dp / meeting.together).mean

    with_dp = step_load(window=1)
    paced = step_load(meeting.window)
    in_fill = paced if meeting.window > 1 else busiest.largest_of(meeting.together * meeting.microbatches).mean
    with_pipeline = paced + (in_fill - 1) * meeting.fill / meeting.microbatches
    return Waits(cp=with_cp.mean, dp=max(0.0, with_dp - busiest.mean), bubble=max(0.0, with_pipeline - with_dp))


@lru_cache(maxsize=256)
def worst_excess(model: Model, training: Training) -> float:
    """How much more attention than the mean sequence a sequence of one document has, as a multiple of the mean."""
    flops = _attention_by_length(model, training)
    mean = mean_over_tokens(training, flops)
    return flops(training.seq_len) / mean - 1 if mean > 0 else 0.0


def _attention_by_length(model: Model, training: Training) -> Callable[[float], float]:
    """The FLOPs of a token that come from its document's length."""
    layers = layer_counts(model, training.mtp_layers)

    def flops(length: float) -> float:
        even = training.model_copy(update={"document_len": length, "document_sigma": 0.0})
        return sum(count * layer.flops_per_token(even) for layer, count in layers.items())

    fixed = flops(1e-9)
    return lambda length: flops(length) - fixed


class _CostedBand(NamedTuple):
    band: Band
    cost: float  # of its mean token, over that of the mean token of all
    rise: float  # from its mean token's cost to its last one's


@lru_cache(maxsize=256)
def _costed_bands(model: Model, training: Training) -> list[_CostedBand]:
    """It is empty for a model in which no cost depends on the length."""
    flops = _attention_by_length(model, training)
    costs = {band: flops(band.length) for band in bands(training)}
    mean = sum(band.token_share * cost for band, cost in costs.items())
    if mean <= 0:
        return []
    return [_CostedBand(band, cost / mean, 2 * (cost - flops(band.length / 2)) / mean) for band, cost in costs.items()]


def _sequence_load(model: Model, training: Training) -> Load:
    """A sequence is a sum over its documents, so its cumulants are those of a renewal process with rewards.

    That understates the spread where one document fills much of a sequence. The correction by `room` was chosen
    against a Monte Carlo of packing.
    """
    costed = _costed_bands(model, training)
    room, variance, third = 1.0, 0.0, 0.0
    for band, cost, _ in costed:
        filled = band.length / training.seq_len
        room -= band.token_share * filled
        variance += band.token_share * filled * (cost - 1) ** 2
        third += band.token_share * filled**2 * (cost - 1) ** 3
    if room < 1e-6 or variance < 1e-12:
        return Load(1, 0, 0, 1)
    variance, third = variance / math.sqrt(room), third / math.sqrt(room)
    return Load(1, math.sqrt(variance), third / variance**1.5, most=max(one.cost for one in costed))


def _cp_deviation(model: Model, training: Training, cp: int) -> float:
    """Of one rank's load from its sequence's. A rank's two pieces even out only if one document holds both."""
    if cp == 1:
        return 0.0
    piece = training.seq_len / (2 * cp)
    variance = 0.0
    for band, cost, rise in _costed_bands(model, training):
        pieces = band.length / piece
        between = (cost - 1) ** 2 * pieces / (1 + pieces)
        within = rise**2 / 3 * pieces**2 / (1 + pieces) ** 2
        variance += band.token_share * (between + within) / 2 * (1 - band.length / training.seq_len)
    return math.sqrt(variance)
