"""What a rollout instance's steps cost at any load. All that RL takes from the serving model passes through here."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from planner.spec.scenario import Scenario
from planner.studies.serving.deployment import Deployment
from planner.studies.serving.operating_point import operating_point
from planner.studies.serving.pricing import shipped_constants

# Decode steps are simulated at these contexts and sequences in an attention group, and interpolated between them.
CONTEXTS = [2**power for power in range(0, 31)]
SEQUENCES = sorted({round(1.5**power) for power in range(56)})


@dataclass(frozen=True)
class StepCosts:
    """One instance. Its cache is counted in bytes, summed over its attention groups."""

    decode_s: Callable[[float, float], float]
    """For a batch and its mean context, the time in which each sequence gains a token."""
    prefill_s: Callable[[float], float]
    """For a batch, the time for which one prompt token holds it up."""
    refill_s: float  # the same for a token of a context that was dropped from the cache
    most_sequences: float
    cache_bytes: float
    sequence_bytes: float  # that a sequence takes whatever its length
    token_bytes: float

    def full_batch(self, context: float) -> float:
        """The most sequences of this mean context that can decode at once."""
        fitting = self.cache_bytes / (self.sequence_bytes + self.token_bytes * context)
        return max(1.0, min(self.most_sequences, fitting))

    def slowed(self, factor: float) -> Self:
        decode_s, prefill_s = self.decode_s, self.prefill_s
        return replace(
            self,
            decode_s=lambda batch, context: factor * decode_s(batch, context),
            prefill_s=lambda batch: factor * prefill_s(batch),
            refill_s=factor * self.refill_s,
        )


def step_costs(served: Scenario, longest: int) -> StepCosts:
    """The costs of the deployment that serves an episode's mean turn, for contexts of up to `longest`.

    The batch that `inference` gives it is a limit only if the scenario sets it, or a floor on speed.
    """
    settings = served.inference
    constants = shipped_constants()
    deployment = Deployment(served, constants)
    point = operating_point(deployment)
    batch = point.batch
    pool = deployment.decode
    instance = pool.instance

    @cache
    def at_context(context: int) -> Deployment:
        """The same instance, for a request that reads this many tokens and has none of them cached."""
        request = {"gpus": instance.gpus, "input_len": context, "output_len": 1, "prefix_cache_hits": 0.0}
        return Deployment(replace(served, inference=settings.model_copy(update=request)), constants)

    # Measured rates hold at the scenario's own load, and scale the estimates at every other.
    refill_rate = at_context(settings.input_len).prefill_rate() * point.prefill_rate / deployment.prefill_rate()
    decode_speed = point.decode_rate / deployment.decode_rate(batch)

    def simulated_s(sequences: int, context: int) -> float:
        return sequences / (decode_speed * at_context(context).decode_rate(sequences) * instance.gpus)

    @cache
    def token_prefill_s(sequences: int) -> float:
        return replace(point, batch=sequences).prefill_gpu_s / (settings.computed_len * instance.gpus)

    # A line through a short and the longest sequence: the windows and the states of some layers do not grow.
    short, long = settings.input_len, max(longest, 2 * settings.input_len)
    short_bytes, long_bytes = (at_context(tokens).decode.sequence_bytes for tokens in (short, long))
    token_bytes = (long_bytes - short_bytes) / (long - short)
    free_bytes = pool.capacity_bytes - sum(pool.breakdown_bytes(0).values())

    is_limit = settings.batch or (settings.min_tokens_per_s_per_user and batch < pool.largest_batch)
    batches = sorted({1, batch, *(instance.dp * sequences for sequences in SEQUENCES)})
    return StepCosts(
        decode_s=_interpolated(cache(simulated_s), batches),
        prefill_s=lambda sequences: token_prefill_s(batches[bisect_left(batches, round(sequences))]),
        refill_s=1 / (refill_rate * instance.gpus),
        most_sequences=batch if is_limit else batches[-2],
        # An instance that does not fit still gets figures: as if it had room for its batch.
        cache_bytes=max(instance.dp * free_bytes, batch * pool.sequence_bytes),
        sequence_bytes=max(0.0, short_bytes - token_bytes * (short + 1)),
        token_bytes=token_bytes,
    )


def _interpolated(simulated_s: Callable[[int, int], float], batches: list[int]) -> Callable[[float, float], float]:
    """Bilinear, between the four points of the grid that lie around a batch and a context."""

    @cache
    def cell(row: int, column: int) -> tuple[float, ...]:
        few, many = batches[row - 1], batches[row]
        short, long = CONTEXTS[column - 1], CONTEXTS[column]
        corners_s = (simulated_s(batch, context) for batch in (few, many) for context in (short, long))
        return few, many - few, short, long - short, *corners_s

    def decode_s(batch: float, context: float) -> float:
        batch, context = max(batch, 1), max(context, 1)
        few, more, short, longer, few_short, few_long, many_short, many_long = cell(
            bisect_right(batches, batch), bisect_right(CONTEXTS, context)
        )
        along = (context - short) / longer
        few_s = few_short + along * (few_long - few_short)
        many_s = many_short + along * (many_long - many_short)
        return few_s + (many_s - few_s) * (batch - few) / more

    return decode_s
