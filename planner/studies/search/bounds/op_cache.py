"""Layers' prices, worked out once for all the layouts that share them, at any GPU count."""

import math
from collections.abc import Hashable

import numpy as np

from planner.machine.collectives import Placement
from planner.mesh.job import Job
from planner.mesh.mesh import Axis
from planner.sim.pricing import Costs, KernelCost
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.op_loads import PricedLayer, loads_by_policy, priced_layer
from planner.studies.search.space import Branch, PipelineChoice, Shape, Space
from planner.workload.blocks import BlockKind
from planner.workload.ops import Kernel
from planner.workload.recompute import RecomputePolicy

OP_AXES: tuple[Axis, ...] = ("tp", "cp", "ep", "etp")


Priced = tuple[int, ...]
"""A microbatch on one rank, in some layouts: for each of the model's layers, the number of its price in the cache."""


class OpCache:
    """A layer is priced once for all the layouts that agree on the axes that it declares."""

    def __init__(self, kinds: list[BlockKind], policies: list[RecomputePolicy]) -> None:
        self.kinds = kinds
        self.policies = policies
        self._layers = list(dict.fromkeys(layer for kind in kinds for layer in kind.layers))
        self._layers_of = [[self._layers.index(layer) for layer in kind.layers] for kind in kinds]

        self._kernel_costs: dict[Kernel, KernelCost] = {}
        self._groups: dict[Hashable, list[int]] = {}
        self._group_numbers: dict[Hashable, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._priced: list[PricedLayer] = []
        self._by_policy: dict[Hashable, Array] = {}

    def priced(self, space: Space, branch: Branch, shape: Shape, pipeline: PipelineChoice, paired: bool) -> Priced:
        """Price the layers of a microbatch. Of the pipeline, it matters only whether its passes are `paired`."""
        costs = None
        numbers = []
        tokens = shape.micro_batch / shape.cp
        for layer, groups in zip(self._layers, self._groups_of(space, branch, shape), strict=True):
            key = groups, tokens, branch.sharding == "fsdp", paired and "ep" in layer.axes
            if key not in self._numbers:
                costs = costs or Costs(space.job(branch, shape, **pipeline._asdict()), self._kernel_costs)
                self._priced.append(priced_layer(costs, layer))
                self._numbers[key] = len(self._priced) - 1
            numbers.append(self._numbers[key])
        return tuple(numbers)

    def _groups_of(self, space: Space, branch: Branch, shape: Shape) -> list[int]:
        """For each layer, a number that stands for it and for the placement of the groups that it uses."""
        gpus = None if _tiles_domains(branch, shape.cp, space.scenario.system.gpus_per_domain) else space.gpus
        key = branch.variant, branch.tp, branch.etp, branch.ep, shape.cp, gpus
        if key not in self._groups:
            costs = Costs(space.job(branch, shape))
            where: dict[Axis, Placement] = {axis: costs.placement((axis,)) for axis in OP_AXES}
            uses = [
                (index, branch.variant, *(where[axis] for axis in ("tp", *layer.axes)))
                for index, layer in enumerate(self._layers)
            ]
            self._groups[key] = [self._group_numbers.setdefault(use, len(self._group_numbers)) for use in uses]
        return self._groups[key]

    def by_policy(self, priced: Priced) -> Array:
        """By kind of block, column and recompute policy."""
        loads = np.zeros((len(self.kinds), columns.COUNT, len(self.policies)))
        for number, (kind, layers) in enumerate(zip(self.kinds, self._layers_of, strict=True)):
            for index, layer in enumerate(layers):
                key = number, index, priced[layer]
                if key not in self._by_policy:
                    block = [self._priced[priced[one]] for one in layers]
                    self._by_policy[key] = loads_by_policy(kind, block, index, self.policies)
                loads[number] += self._by_policy[key]
        return loads

    def block(self, priced: Priced, kind: int) -> Priced:
        """The part of a microbatch that one kind of block depends on."""
        return tuple(priced[layer] for layer in self._layers_of[kind])

    def costs_of(self, job: Job) -> Costs:
        return Costs(job, self._kernel_costs)


def _tiles_domains(branch: Branch, cp: int, domain: int) -> bool:
    """Groups that cut across NVLink domains lie differently at each GPU count."""
    spans = [branch.tp, branch.tp * cp, branch.etp, branch.etp * branch.ep]
    if branch.shared:
        spans.append(branch.tp * cp * branch.ep)
    return all(math.lcm(span, domain) == max(span, domain) for span in spans)
