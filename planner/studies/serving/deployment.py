"""From `[inference]` to a deployment: its precisions, its instances, and the sequences that they have room for."""

import math
from dataclasses import replace

from planner.files.errors import refuse
from planner.machine.collectives import between, transfer
from planner.machine.fabric import fabric_of
from planner.mesh.serving_instance import Instance
from planner.mesh.shards import ceil_div
from planner.sim.result import GIB
from planner.spec.cached import cached_property
from planner.spec.model import Model
from planner.spec.scenario import Scenario
from planner.studies.serving.instances import instance_of, instances
from planner.studies.serving.pricing import ServingConstants
from planner.studies.serving.step import Server, StepTime
from planner.workload import kv_cache
from planner.workload.serving_builder import WEIGHT_ONLY, Precisions

# Of the usable memory, in an instance whose size is chosen for the user. With less KV cache, batches are too small.
MAX_WEIGHTS_SHARE = 2 / 3


def precisions_of(scenario: Scenario) -> Precisions:
    """The precisions that the scenario gives, and otherwise FP8 where the GPU has it. Raises for one that it lacks."""
    settings = scenario.inference
    _check_precision(scenario, "inference.precision", settings.precision)
    _check_precision(scenario, "inference.expert_precision", settings.expert_precision)
    weights = settings.precision or _default_weight_precision(scenario)
    return Precisions(
        weights=weights,
        experts=settings.expert_precision or weights,
        cache=settings.kv_precision or ("fp8" if scenario.system.fp8_tflops else "bf16"),
    )


def _check_precision(scenario: Scenario, key: str, precision: str | None) -> None:
    offered = [name for name in (*scenario.system.precisions, *WEIGHT_ONLY) if name != "fp16"]
    if precision is not None and precision not in offered:
        raise refuse(key, precision, f"{scenario.cluster.system} does not have it", offered)


def _default_weight_precision(scenario: Scenario) -> str:
    for precision in ("fp8-block", "fp8"):
        if precision in scenario.system.precisions:
            return precision
    return "bf16"


def draft_tokens_of(scenario: Scenario) -> int:
    """The draft tokens in a step of speculative decoding.

    By default, the fewest that can give the accepted length without every draft being right.
    """
    accepted_len = scenario.inference.accepted_len
    draft_tokens = scenario.inference.draft_tokens
    if draft_tokens is None:
        return math.floor(accepted_len) if accepted_len > 1 else 0
    if accepted_len > draft_tokens + 1:
        rule = f"a step gives at most one token more than its drafts, and inference.accepted_len is {accepted_len:g}"
        raise refuse("inference.draft_tokens", draft_tokens, rule, [math.ceil(accepted_len) - 1])
    return draft_tokens


def cached_model(scenario: Scenario) -> Model:
    """The model as the cache's allocator sees it. One that trims no window keeps a whole request in every layer."""
    model, settings = scenario.model, scenario.inference
    if settings.trims_windows is False and model.window:
        return model.model_copy(update={"window": settings.input_len + settings.output_len})
    return model


class Pool:
    """Identical instances that prefill, decode, or do both. Every size in bytes is that of one GPU."""

    def __init__(self, scenario: Scenario, server: Server, *, prefills: bool, decodes: bool) -> None:
        self.model = cached_model(scenario)
        self.settings = scenario.inference
        self.server = server
        self.instance = server.instance
        self.prefills = prefills
        self.decodes = decodes
        self.capacity_bytes = scenario.system.memory_gib * GIB
        self.usable_bytes = self.settings.memory_fraction * self.capacity_bytes

    @property
    def weight_bytes(self) -> float:
        return self.server.weight_bytes()

    @cached_property
    def sequence_bytes(self) -> float:
        """The KV cache of one sequence, at the longest that it gets in this pool."""
        return self._cache_bytes(self.settings.input_len + (self.settings.output_len if self.decodes else 0))

    @cached_property
    def transfer_bytes(self) -> float:
        """The KV cache of the prompts on their way between separate pools, which both ends hold until it has arrived.

        A prefill instance sends one step's prompts while it computes the next. A decode instance takes one at a time.
        """
        if self.prefills and self.decodes:
            return 0.0
        prompts = self.prompts_in_a_step if self.prefills else 1
        return prompts * self._cache_bytes(self.settings.input_len)

    @property
    def prompts_in_a_step(self) -> int:
        """That a full chunk of one attention group works on."""
        return math.ceil(self.settings.prefill_chunk / self.settings.computed_len)

    def _cache_bytes(self, tokens: int) -> float:
        sequence = self.model, tokens, self.server.precisions.cache, self.instance.tp
        return kv_cache.sequence_bytes(*sequence) + kv_cache.drafting_bytes(*sequence, self.server.drafts)

    def breakdown_bytes(self, batch: int) -> dict[str, float]:
        """The memory of the fullest GPU, when the instance holds `batch` sequences at their full length."""
        sequences = ceil_div(batch, self.instance.dp)
        step_tokens = 0
        if self.prefills:
            step_tokens += self.settings.prefill_chunk
        if self.decodes:
            step_tokens += sequences * (1 + self.server.drafts)
        return {
            "weights": self.weight_bytes,
            "kv_cache": sequences * self.sequence_bytes,
            "kv_transfer": self.transfer_bytes,
            "activations": step_tokens * self.server.working_bytes_per_token,
            "reserve": self.capacity_bytes - self.usable_bytes,
        }

    @cached_property
    def largest_batch(self) -> int:
        """The most sequences that fit in one instance, with the same number in each attention group."""
        groups = self.instance.dp
        empty_bytes = sum(self.breakdown_bytes(0).values())
        bytes_per_sequence = sum(self.breakdown_bytes(groups).values()) - empty_bytes
        per_group = math.floor((self.capacity_bytes - empty_bytes) / bytes_per_sequence)
        return groups * max(0, per_group)

    def prefill_step(self, tokens: float) -> StepTime:
        """One step over `tokens` of prompts in each attention group."""
        return self.server.step(self.server.prefill_batch(tokens))

    def decode_step(self, batch: int) -> StepTime:
        """One step of decoding, for `batch` sequences in the instance."""
        return self.server.step(self.server.decode_batch(batch))


class Deployment:
    """The pools that serve a scenario's model. `prefill` and `decode` are one pool unless they are disaggregated."""

    def __init__(
        self, scenario: Scenario, constants: ServingConstants, servers: dict[Instance, Server] | None = None
    ) -> None:
        """Deployments that differ only in their instances, pools and memory can share their `servers`."""
        self.servers = {} if servers is None else servers
        self.scenario = scenario
        self.settings = scenario.inference
        self.constants = constants
        self.precisions = precisions_of(scenario)
        self.draft_tokens = draft_tokens_of(scenario)
        self.colocated = self.settings.pools == "together"
        for key in ("prefill_gpus", "prefill_tp", "prefill_ep"):
            if self.colocated and (value := getattr(self.settings, key)):
                raise refuse(f"inference.{key}", value, 'needs inference.pools = "separate"', ['"auto"'])

        self.decode = self._choose_decode_pool()
        self.prefill = self.decode
        if not self.colocated:
            self.prefill = self._pool(self._prefill_instance(), prefills=True, decodes=False)

    def changed(self, **keys: object) -> "Deployment":
        """With other instances, pools, batch or memory. The values must be legal."""
        scenario = replace(self.scenario, inference=self.settings.model_copy(update=keys))
        return Deployment(scenario, self.constants, self.servers)

    def prefill_rate(self) -> float:
        """Computed tokens a second for each GPU, with every chunk full."""
        tokens = self.settings.prefill_chunk
        return tokens / self.prefill.instance.tp / self.prefill.prefill_step(tokens).seconds

    def decode_rate(self, batch: int) -> float:
        """Output tokens a second for each GPU."""
        tokens = batch * self.settings.accepted_len
        return tokens / self.decode.instance.gpus / self.decode.decode_step(batch).seconds

    def kv_transfer_s(self) -> float:
        """The time to send a prompt's KV cache to the decode pool. Each GPU sends its part through its own NIC."""
        if self.colocated:
            return 0.0
        system = self.scenario.system
        two_domains = fabric_of(system, 2 * system.gpus_per_domain)
        route = between(two_domains, 0, system.gpus_per_domain)
        return transfer(system.curves, two_domains, "send", self.prefill.sequence_bytes, route).seconds

    def _pool(self, instance: Instance, *, prefills: bool, decodes: bool) -> Pool:
        if instance not in self.servers:
            self.servers[instance] = Server(self.scenario, instance, self.precisions, self.draft_tokens, self.constants)
        return Pool(self.scenario, self.servers[instance], prefills=prefills, decodes=decodes)

    def _choose_decode_pool(self) -> Pool:
        """Of the given size, or else the smallest that holds the batch and leaves room for a KV cache.

        If none does both, it is the smallest that comes nearest, and holding the batch counts for more.
        """
        settings = self.settings
        model = self.scenario.model
        if settings.gpus:
            instance = instance_of(model, settings.gpus, settings.tp, settings.ep)
            return self._pool(instance, prefills=self.colocated, decodes=True)

        def criteria(pool: Pool) -> tuple[bool, bool]:
            holds_batch = pool.largest_batch >= (settings.batch or 1)
            leaves_room = pool.weight_bytes <= MAX_WEIGHTS_SHARE * pool.usable_bytes
            return holds_batch, leaves_room

        tried = []
        for instance in instances(model, settings.tp, settings.ep):
            pool = self._pool(instance, prefills=self.colocated, decodes=True)
            if all(criteria(pool)):
                return pool
            tried.append(pool)
        return max(tried, key=criteria)

    def _prefill_instance(self) -> Instance:
        """The same as a decode instance, unless it is given another size or TP. Then `ep` takes its default."""
        settings, decode = self.settings, self.decode.instance
        gpus = settings.prefill_gpus or decode.gpus
        same_degrees = settings.prefill_tp in (None, decode.tp) and settings.prefill_ep in (None, decode.ep)
        if gpus == decode.gpus and same_degrees:
            return decode
        return instance_of(
            self.scenario.model, gpus, settings.prefill_tp or settings.tp, settings.prefill_ep, "inference.prefill_"
        )
