"""The batch that a deployment runs at, and the throughput and the speed for each user that follow from it."""

from bisect import bisect_left
from dataclasses import dataclass

from planner.studies.serving.deployment import Deployment


@dataclass(frozen=True)
class OperatingPoint:
    """A deployment at one batch size. The two rates are in tokens a second for each GPU."""

    deployment: Deployment
    batch: int
    prefill_rate: float
    decode_rate: float

    @property
    def prefill_gpu_s(self) -> float:
        """The GPU-seconds of one request's prefill."""
        return self.deployment.settings.computed_len / self.prefill_rate

    @property
    def decode_gpu_s(self) -> float:
        """The GPU-seconds of one request's decoding."""
        return self.deployment.settings.output_len / self.decode_rate

    @property
    def request_gpu_s(self) -> float:
        return self.prefill_gpu_s + self.decode_gpu_s

    @property
    def total_tokens_per_s_per_gpu(self) -> float:
        """Input, cache hits included, and output, over the GPUs of both pools."""
        settings = self.deployment.settings
        return (settings.input_len + settings.output_len) / self.request_gpu_s

    @property
    def tokens_per_s_per_user(self) -> float:
        """While the instance only decodes."""
        return self.decode_rate * self.deployment.decode.instance.gpus / self.batch

    @property
    def served_tokens_per_s_per_user(self) -> float:
        """What a user sees. Where one pool does both, decoding stops for as long as the prompts take."""
        if not self.deployment.colocated:
            return self.tokens_per_s_per_user
        return self.tokens_per_s_per_user / (1 + self.prefill_gpu_s / self.decode_gpu_s)

    @property
    def misses_floor(self) -> bool:
        """Whether users get less than `inference.min_tokens_per_s_per_user`."""
        floor = self.deployment.settings.min_tokens_per_s_per_user
        return floor is not None and self.served_tokens_per_s_per_user < floor


def operating_point(deployment: Deployment, speed: float = 1.0) -> OperatingPoint:
    """Where the deployment runs, if its steps are `speed` times as fast as estimated. Measured rates are not scaled.

    Unless the scenario gives the batch, it is the largest that fits and keeps to the floor for each user. Every
    attention group has the same number of sequences, and at least one.
    """
    settings = deployment.settings
    prefill_rate = settings.measured_prefill_tokens_per_s_per_gpu or speed * deployment.prefill_rate()

    def at_batch(batch: int) -> OperatingPoint:
        decode_rate = settings.measured_decode_tokens_per_s_per_gpu or speed * deployment.decode_rate(batch)
        return OperatingPoint(deployment, batch, prefill_rate, decode_rate)

    if settings.batch:
        return at_batch(settings.batch)

    groups = deployment.decode.instance.dp

    def too_slow(per_group: int) -> bool:
        return at_batch(per_group * groups).misses_floor

    per_group = most_sequences_per_group(deployment)
    if too_slow(per_group):
        # The range starts at 1, so the index of the first that is too slow is the last that is not.
        last_fast_enough = bisect_left(range(1, per_group), True, key=too_slow)
        per_group = max(1, last_fast_enough)
    return at_batch(per_group * groups)


def most_sequences_per_group(deployment: Deployment) -> int:
    """The sequences that fit in one attention group of the decode pool; 1 if none does."""
    pool = deployment.decode
    return max(1, pool.largest_batch // pool.instance.dp)
