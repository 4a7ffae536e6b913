"""Blocks' replays and allocations, worked out once for all the families that share them, at any GPU count."""

from collections.abc import Hashable

from planner.mesh.job import Job
from planner.sim.pass_runner import BackwardPart, PairInstructions, pair_instructions
from planner.studies.search.bounds.activations import BlockMemory, block_memory
from planner.studies.search.bounds.block_replays import BlockReplay, replay
from planner.studies.search.bounds.op_cache import OpCache, Priced
from planner.workload.blocks import block_passes, checked_ops
from planner.workload.builder import OpBuilder
from planner.workload.graph_capacity import allocated_load
from planner.workload.ops import Op
from planner.workload.recompute import BlockPasses


class BlockCache:
    def __init__(self, ops: OpCache) -> None:
        self.ops = ops
        self.block_ops: dict[Hashable, list[Op]] = {}
        self.passes: dict[Hashable, BlockPasses] = {}
        self.replays: dict[Hashable, BlockReplay] = {}
        self.memory: dict[Hashable, BlockMemory] = {}


class FamilyBlocks:
    """The blocks of one family. Each method is for a kind's forward pass, another's backward pass, or both in turns."""

    def __init__(self, cache: BlockCache, job: Job, priced: Priced) -> None:
        self._cache = cache
        self._build = OpBuilder(job.scenario)
        self.costs = cache.ops.costs_of(job)
        self._offloads = "activations" in job.scenario.training.offload
        kinds = cache.ops.kinds
        self._blocks = [(kind, cache.ops.block(priced, kind)) for kind in range(len(kinds))]
        self._policies = [kind.policy(job.scenario.training.recompute) for kind in kinds]
        load = allocated_load(job.scenario)  # which depends on pp, and moves nothing but what the experts save
        self._loads = [load if any("ep" in layer.axes for layer in kind.layers) else None for kind in kinds]

    def replay(self, forward: int | None, backward: int | None, part: BackwardPart) -> BlockReplay:
        """Unless what is saved travels to the host, recomputation moves only the time of the inputs' gradients."""
        policy = None if backward is None or part == "weights" else self._policies[backward]
        key_of = self._key if self._offloads else self._blocks.__getitem__
        key = *(None if kind is None else key_of(kind) for kind in (forward, backward)), part, policy
        if key not in self._cache.replays:
            self._cache.replays[key] = replay(self._instructions(forward, backward, part).lowered(self.costs))
        return self._cache.replays[key]

    def memory(self, forward: int | None, backward: int | None, part: BackwardPart) -> BlockMemory:
        key = *(None if kind is None else self._key(kind) for kind in (forward, backward)), part
        if key not in self._cache.memory:
            self._cache.memory[key] = block_memory(self._instructions(forward, backward, part))
        return self._cache.memory[key]

    def _key(self, kind: int) -> Hashable:
        return self._blocks[kind], self._loads[kind], self._policies[kind]

    def _instructions(self, forward: int | None, backward: int | None, part: BackwardPart) -> PairInstructions:
        one, other = (None if kind is None else self._passes(kind) for kind in (forward, backward))
        return pair_instructions(one, other, part)

    def _passes(self, kind: int) -> BlockPasses:
        cache, key, ops_key = self._cache, self._key(kind), (self._blocks[kind], self._loads[kind])
        block = cache.ops.kinds[kind]
        if ops_key not in cache.block_ops:
            cache.block_ops[ops_key] = [op for layer in block.layers for op in checked_ops(layer, self._build)]
        if key not in cache.passes:
            cache.passes[key] = block_passes(block, cache.block_ops[ops_key], self._policies[kind], self._build)
        return cache.passes[key]
