"""Layers' prices, worked out once for all the layouts that share them, at any GPU count."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from planner.mesh.job import Job
from planner.sim.pricing import Costs, KernelCost
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.op_loads import PricedLayer, loads_by_policy, priced_layer
from planner.studies.search.space import Branch, PipelineChoice, Shape, Space
from planner.workload.blocks import BlockKind
from planner.workload.ops import Kernel
from planner.workload.recompute import RecomputePolicy

MICROBATCHES_KEPT = 4096
LARGE_BATCH = 2**12  # sequences: so many that every kernel is as efficient as it can be
SPLIT_MARGIN = 0.01  # the curves of kernels and collectives do not quite rise with size everywhere

Priced = tuple[int, ...]
"""A microbatch on one rank, in some layouts: for each of the model's layers, the number of its price in the cache."""


def _with_micro_batch(job: Job, micro_batch: int) -> Job:
    """Only for pricing ops: it need not divide the batch."""
    training = job.scenario.training.model_copy(update={"micro_batch": micro_batch})
    return replace(job, scenario=replace(job.scenario, training=training))


class OpCache:
    """A layer is priced once for all the layouts that agree on the axes that it declares."""

    def __init__(self, kinds: list[BlockKind], policies: list[RecomputePolicy]) -> None:
        self.kinds = kinds
        self.policies = policies
        self._layers = list(dict.fromkeys(layer for kind in kinds for layer in kind.layers))
        self._layers_of = [[self._layers.index(layer) for layer in kind.layers] for kind in kinds]
        hosts = [one_pass.start + columns.HOST for one_pass in (columns.FORWARD, columns.BACKWARD)]
        hosts += [columns.TURNS_FORWARD, columns.TURNS_BACKWARD]
        self._launches = np.ix_([index for index, kind in enumerate(kinds) if kind.is_decoder], hosts)

        self._kernel_costs: dict[Kernel, KernelCost] = {}
        self._groups: dict[Hashable, list[int]] = {}
        self._group_numbers: dict[Hashable, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._priced: list[PricedLayer] = []
        self._microbatches: dict[Hashable, Priced] = {}
        self._jobs: dict[Hashable, Job] = {}
        self._by_layer: dict[Hashable, Array] = {}
        self.by_policy = lru_cache(MICROBATCHES_KEPT)(self._by_policy)

    def priced(
        self, space: Space, branch: Branch, shape: Shape, pipeline: PipelineChoice, paired: bool, huge: bool = False
    ) -> Priced:
        """Price the layers of a microbatch. Of the pipeline, it matters only whether its passes are `paired`.

        A `huge` one has `LARGE_BATCH` sequences for each CP rank, whatever the shape's `micro_batch`.
        """
        cp = shape.cp
        micro_batch = cp * LARGE_BATCH if huge else shape.micro_batch
        degrees = branch.variant, branch.tp, branch.etp, branch.ep, cp, space.gpus
        fsdp = branch.sharding == "fsdp"
        whole_key = degrees, micro_batch, fsdp, paired
        if whole_key in self._microbatches:
            return self._microbatches[whole_key]
        if degrees not in self._groups:
            self._groups[degrees] = self._groups_of(space.job(branch, shape), branch.variant)

        costs = None
        numbers = []
        for layer, groups in zip(self._layers, self._groups[degrees], strict=True):
            key = groups, micro_batch / cp, fsdp, paired and "ep" in layer.axes
            if key not in self._numbers:
                if (degrees, fsdp, paired) not in self._jobs:
                    self._jobs[degrees, fsdp, paired] = space.job(branch, shape, **pipeline._asdict())
                costs = costs or self.costs_of(_with_micro_batch(self._jobs[degrees, fsdp, paired], micro_batch))
                self._priced.append(priced_layer(costs, layer))
                self._numbers[key] = len(self._priced) - 1
            numbers.append(self._numbers[key])
        priced = self._microbatches[whole_key] = tuple(numbers)
        return priced

    def least_by_policy(self, shapes: Sequence[Shape], huge: Mapping[int, Priced]) -> Array:
        """As `by_policy` for each shape in turn, but as its share of the `huge` microbatch that has its cp.

        A microbatch takes no more time or memory than its equal parts would together. The host launches as much for
        a decoder block of any size.
        """
        loads = np.concatenate([self.by_policy(huge[shape.cp]) for shape in shapes], axis=-1)
        launches_s = loads[self._launches]
        shares = np.array([min(1, shape.micro_batch / shape.cp / LARGE_BATCH) for shape in shapes])
        loads *= (1 - SPLIT_MARGIN) * shares.repeat(len(self.policies))
        loads[self._launches] = (1 - SPLIT_MARGIN) * launches_s
        return loads

    def _groups_of(self, job: Job, variant: Hashable) -> list[int]:
        """For each layer, a number that stands for it and for the placement of the groups that it uses."""
        costs = Costs(job)
        uses = [
            (index, variant, *(costs.placement((axis,)) for axis in ("tp", *layer.axes)))
            for index, layer in enumerate(self._layers)
        ]
        return [self._group_numbers.setdefault(use, len(self._group_numbers)) for use in uses]

    def _by_policy(self, priced: Priced) -> Array:
        """By kind of block, column and recompute policy."""
        loads = np.zeros((len(self.kinds), columns.OP_COUNT, len(self.policies)))
        for kind, layers in enumerate(self._layers_of):
            for index in range(len(layers)):
                loads[kind] += self._layer_by_policy(priced, kind, index)
        return loads

    def _layer_by_policy(self, priced: Priced, kind: int, index: int) -> Array:
        key = kind, index, priced[self._layers_of[kind][index]]
        if key not in self._by_layer:
            block = [self._priced[number] for number in self.block(priced, kind)]
            self._by_layer[key] = loads_by_policy(self.kinds[kind], block, index, self.policies)
        return self._by_layer[key]

    def block(self, priced: Priced, kind: int) -> Priced:
        """The part of a microbatch that one kind of block depends on."""
        return tuple(priced[layer] for layer in self._layers_of[kind])

    def costs_of(self, job: Job) -> Costs:
        return Costs(job, self._kernel_costs)
