"""The batch that a deployment runs at, and the throughput and the speed for each user that follow from it."""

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

    Unless the scenario gives the batch, it is the largest that fits and keeps to the floor for each user.
    """
    settings = deployment.settings
    if settings.batch:
        return OperatingPoint(deployment, settings.batch, speed)
    return point_at_floor(deployment, settings.min_tokens_per_s_per_user, speed)


def point_at_floor(deployment: Deployment, floor: float | None, speed: float = 1.0) -> OperatingPoint:
    """The largest batch that fits and keeps to a floor, with as many in each attention group, and at least one.

    A token's time is nearly linear in the batch, so it is found by false position, with a halving when that stalls.
    """

    def point(per_group: int) -> OperatingPoint:
        return OperatingPoint(deployment, per_group * deployment.decode.instance.dp, speed)

    low, high = 1, most_sequences_per_group(deployment)
    if floor is None:
        return point(high)

    def late_s(per_group: int) -> float:
        return 1 / point(per_group).served_tokens_per_s_per_user - 1 / floor

    if late_s(high) <= 0:
        return point(high)
    if late_s(low) > 0:
        return point(low)
    guesses = 0
    while high - low > 1:
        guesses += 1
        share = late_s(low) / (late_s(low) - late_s(high)) if guesses % 4 else 1 / 2
        guess = min(max(low + int(share * (high - low)), low + 1), high - 1)
        low, high = (guess, high) if late_s(guess) <= 0 else (low, guess)
    return point(low)


def most_sequences_per_group(deployment: Deployment) -> int:
    """The sequences that fit in one attention group of the decode pool; 1 if none does."""
    pool = deployment.decode
    return max(1, pool.largest_batch // pool.instance.dp)
