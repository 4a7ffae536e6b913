"""The batch that a deployment runs at, and the throughput and the speed for each user that follow from it."""

from bisect import bisect_left
from dataclasses import dataclass

from planner.studies.serving.deployment import Deployment
from planner.studies.serving.shared_pool import added_prefill_s


@dataclass(frozen=True)
class OperatingPoint:
    """A deployment at one batch size, if its steps are `speed` times as fast as estimated.

    The two rates are in tokens a second for each GPU, while it does nothing else. Measured ones are not scaled.
    """

    deployment: Deployment
    batch: int
    speed: float = 1.0
    estimated: bool = False  # whether a measured decode rate is set aside, since it holds for one batch only

    @property
    def prefill_rate(self) -> float:
        measured = self.deployment.settings.measured_prefill_tokens_per_s_per_gpu
        return measured or self.speed * self.deployment.prefill_rate()

    @property
    def decode_rate(self) -> float:
        measured = None if self.estimated else self.deployment.settings.measured_decode_tokens_per_s_per_gpu
        return measured or self.speed * self.deployment.decode_rate(self.batch)

    @property
    def prefill_gpu_s(self) -> float:
        """The GPU-seconds of one request's prefill: where one pool does both, what it adds to the decoding."""
        deployment, settings = self.deployment, self.deployment.settings
        if settings.measured_prefill_tokens_per_s_per_gpu:
            return settings.computed_len / self.prefill_rate
        if not deployment.colocated:  # an attention group finishes prompts no faster than it sends them
            sending_s = deployment.kv_transfer_s() * deployment.prefill.instance.tp
            return max(settings.computed_len / self.prefill_rate, sending_s / self.speed)
        pool = deployment.decode
        return added_prefill_s(pool, self.batch) * pool.instance.gpus / self.batch / self.speed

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
        """What a user sees. Where one pool does both, the prompts hold decoding up."""
        if not self.deployment.colocated:
            return self.tokens_per_s_per_user
        return self.tokens_per_s_per_user / (1 + self.prefill_gpu_s / self.decode_gpu_s)

    @property
    def misses_floor(self) -> bool:
        """Whether users get less than `inference.min_tokens_per_s_per_user`."""
        floor = self.deployment.settings.min_tokens_per_s_per_user
        return floor is not None and self.served_tokens_per_s_per_user < floor


def operating_point(deployment: Deployment, speed: float = 1.0) -> OperatingPoint:
    """Where the deployment runs, if its steps are `speed` times as fast as estimated.

    Unless the scenario gives the batch, it is the largest that fits and keeps to the floor for each user. Every
    attention group has the same number of sequences, and at least one.
    """
    settings = deployment.settings
    if settings.batch:
        return OperatingPoint(deployment, settings.batch, speed)

    groups = deployment.decode.instance.dp

    def too_slow(per_group: int) -> bool:
        return OperatingPoint(deployment, per_group * groups, speed).misses_floor

    per_group = most_sequences_per_group(deployment)
    if too_slow(per_group):
        # The range starts at 1, so the index of the first that is too slow is the last that is not.
        last_fast_enough = bisect_left(range(1, per_group), True, key=too_slow)
        per_group = max(1, last_fast_enough)
    return OperatingPoint(deployment, per_group * groups, speed)


def most_sequences_per_group(deployment: Deployment) -> int:
    """The sequences that fit in one attention group of the decode pool; 1 if none does."""
    pool = deployment.decode
    return max(1, pool.largest_batch // pool.instance.dp)
