"""From `[inference]` to a deployment: its precisions, its instances, and the sequences that they have room for."""

import math
from functools import cached_property

from planner.files.errors import refuse
from planner.machine.collectives import between, transfer
from planner.machine.fabric import fabric_of
from planner.mesh.serving_instance import Instance, instance_of, instances
from planner.mesh.shards import ceil_div
from planner.sim.result import GIB
from planner.spec.scenario import Scenario
from planner.studies.serving.step import Constants, Server
from planner.workload import kv_cache
from planner.workload.serving import WEIGHT_ONLY, Precisions

MOST_FOR_WEIGHTS = 2 / 3  # of the usable memory, in an instance that is chosen: with less cache, batches are too small


def precisions_of(scenario: Scenario) -> Precisions:
    """FP8 throughout, where the GPU has it."""
    asked, has = scenario.inference, scenario.system.precisions
    offered = [name for name in (*has, WEIGHT_ONLY) if name != "fp16"]
    for key in ("precision", "expert_precision"):
        if getattr(asked, key) not in (None, *offered):
            raise refuse(
                f"inference.{key}", getattr(asked, key), f"{scenario.cluster.system} does not have it", offered
            )
    weights = asked.precision or next((name for name in ("fp8-block", "fp8") if name in has), "bf16")
    cache = asked.kv_precision or ("fp8" if scenario.system.fp8_tflops else "bf16")
    return Precisions(weights, asked.expert_precision or weights, cache)


def drafts_of(scenario: Scenario) -> int:
    """Unless told, the fewest drafts that give the accepted length without every one being right."""
    accepted, drafts = scenario.inference.accepted_len, scenario.inference.draft_tokens
    if drafts is None:
        return math.floor(accepted) if accepted > 1 else 0
    if accepted > drafts + 1:
        rule = f"a step gives at most one token more than its drafts, and inference.accepted_len is {accepted:g}"
        raise refuse("inference.draft_tokens", drafts, rule, [math.ceil(accepted) - 1])
    return drafts


class Pool:
    """The memory of one GPU of an instance that prefills, decodes, or does both."""

    def __init__(self, server: Server, prefills: bool, decodes: bool) -> None:
        self.server, self.instance, self.prefills, self.decodes = server, server.instance, prefills, decodes
        asked, scenario = server.asked, server.job.scenario
        model = scenario.model
        self.capacity_bytes = scenario.system.memory_gib * GIB
        self.usable_bytes = asked.memory_fraction * self.capacity_bytes
        self.weight_bytes = server.weight_bytes()
        whole = kv_cache.sequence_bytes(model, asked.input_len + asked.output_len * decodes, server.precisions.cache)
        with_drafter = 1 + bool(server.drafts) / model.layers
        self.sequence_bytes = whole * with_drafter * kv_cache.rank_share(model, self.instance.tp)

    @cached_property
    def _token_bytes(self) -> float:
        chunk = self.server.asked.prefill_chunk
        return self.server.working_bytes(self.server.prefill_batch(chunk)) / chunk

    def breakdown_bytes(self, batch: int) -> dict[str, float]:
        """On the fullest GPU, with every sequence at its full length."""
        sequences = ceil_div(batch, self.instance.dp)
        tokens = self.server.asked.prefill_chunk * self.prefills + sequences * (1 + self.server.drafts) * self.decodes
        return {
            "weights": self.weight_bytes,
            "kv_cache": sequences * self.sequence_bytes,
            "activations": tokens * self._token_bytes,
            "reserve": self.capacity_bytes - self.usable_bytes,
        }

    @cached_property
    def largest_batch(self) -> int:
        empty, one_each = (sum(self.breakdown_bytes(batch).values()) for batch in (0, self.instance.dp))
        return self.instance.dp * max(0, math.floor((self.capacity_bytes - empty) / (one_each - empty)))


class Deployment:
    """`decode` and `prefill` are one pool unless the scenario parts them."""

    def __init__(self, scenario: Scenario, constants: Constants) -> None:
        self.scenario, self.asked, self.constants = scenario, scenario.inference, constants
        self.precisions, self.drafts = precisions_of(scenario), drafts_of(scenario)
        asked, self.together = self.asked, self.asked.pools == "together"
        if self.together and asked.prefill_gpus:
            raise refuse("inference.prefill_gpus", asked.prefill_gpus, 'needs inference.pools = "separate"', ['"auto"'])
        self.decode = self.prefill = self._decode_pool()
        if not self.together:
            self.prefill = self._pool(self._prefill_instance(), prefills=True, decodes=False)

    def _pool(self, instance: Instance, prefills: bool, decodes: bool) -> Pool:
        return Pool(Server(self.scenario, instance, self.precisions, self.drafts, self.constants), prefills, decodes)

    def _decode_pool(self) -> Pool:
        """The smallest that leaves room for a cache and holds the batch; failing that, the smallest to come nearest."""
        asked, model = self.asked, self.scenario.model
        if asked.gpus:
            return self._pool(instance_of(model, asked.gpus, asked.tp, asked.ep), self.together, True)
        tried = []
        for instance in instances(model, asked.tp, asked.ep):
            pool = self._pool(instance, self.together, True)
            roomy = pool.weight_bytes <= MOST_FOR_WEIGHTS * pool.usable_bytes
            holds = pool.largest_batch >= (asked.batch or 1)
            if roomy and holds:
                return pool
            tried.append(((holds, roomy), pool))
        return max(tried, key=lambda one: one[0])[1]

    def _prefill_instance(self) -> Instance:
        gpus, like = self.asked.prefill_gpus, self.decode.instance
        if gpus in (None, like.gpus):
            return like
        return instance_of(self.scenario.model, gpus or 1, self.asked.tp, None, "inference.prefill_gpus")

    def prefill_rate(self) -> float:
        """Computed tokens a second for each GPU, with every chunk full."""
        server, chunk = self.prefill.server, self.asked.prefill_chunk
        return chunk / server.instance.tp / server.step(server.prefill_batch(chunk)).seconds

    def decode_rate(self, batch: int) -> float:
        """Output tokens a second for each GPU."""
        server = self.decode.server
        return batch * self.asked.accepted_len / server.instance.gpus / server.step(server.decode_batch(batch)).seconds

    def handover_s(self) -> float:
        """Sending a prompt's cache to the other pool, each GPU its part through its own NIC."""
        if self.together:
            return 0.0
        system = self.scenario.system
        fabric = fabric_of(system, 2 * system.gpus_per_domain)
        size = self.prefill.sequence_bytes
        return transfer(system.curves, fabric, "send", size, between(fabric, 0, system.gpus_per_domain)).seconds
