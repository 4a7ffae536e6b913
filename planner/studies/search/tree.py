"""The search space as a tree, whose nodes get tighter bounds as they get narrower. It grows only where it is asked to.

level     what it fixes                     its bounds come from
branch    tp, etp, ep, pp and sharding      the job's totals, and the stored state
outline   cp and micro_batch                closed forms, as if no weights moved, at a huge microbatch's prices
shape     nothing more                      the same, at its own prices
family    schedule, vpp and recompute       closed forms, at the best of its shard widths
widths    dense_shard and expert_shard      its family's longest path
layout    nothing more                      its own longest path. All that is left is to simulate it
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from itertools import compress
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from planner.studies.search.bounds.cache import LoadCache
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.nodes import NodeBounds
from planner.studies.search.bounds.op_cache import Priced
from planner.studies.search.limits import TIME, Limits
from planner.studies.search.space import Branch, Family, PipelineChoice, Shape, Space, Widths

Mask = NDArray[np.bool_]
BRANCHES_WITH_LOADS_KEPT = 64


class Level(IntEnum):
    BRANCH = 0
    OUTLINE = 1
    SHAPE = 2
    FAMILY = 3
    WIDTHS = 4
    LAYOUT = 5


class ShapeNode(NamedTuple):
    """A shape in a branch, with those of the pipelines that give it the same ops. An outline is one too."""

    branch: Branch
    shape: Shape
    pipelines: tuple[PipelineChoice, ...]
    is_legal: list[bool]
    """For each of the pipelines."""


class FamilyNode(NamedTuple):
    family: Family
    priced: Priced


class WidthsNode(NamedTuple):
    family: Family
    priced: Priced
    widths: Widths


class LayoutNode(NamedTuple):
    family: Family
    widths: Widths


Node = Branch | ShapeNode | FamilyNode | WidthsNode | LayoutNode


@dataclass(eq=False)
class Siblings:
    """Nodes that have one parent. A node is open until it is replaced by its children, or simulated."""

    level: Level
    nodes: Sequence[Node]
    bounds: Array
    """A row for each metric, and a column for each node."""
    layouts: NDArray[np.int64]
    """How many lie under each node. A branch counts as one."""
    is_open: Mask = field(init=False)
    least: list[float] = field(init=False)
    """For each metric, the lowest of the bounds."""
    pp: int = field(init=False)
    """Of all the nodes, below the level of branches."""

    def __post_init__(self) -> None:
        self.is_open = np.ones(len(self.nodes), bool)
        self.least = self.bounds.min(axis=1).tolist()
        node = self.nodes[0]
        if isinstance(node, Branch):
            self.pp = 1
        else:
            self.pp = (node if isinstance(node, ShapeNode) else node.family).branch.pp


def are_within(bounds: Array, limits: Limits) -> Mask:
    """Whether all the metrics, which lie along the first axis, are within the limits."""
    memory_gib, time_s, update_s = bounds
    return np.asarray((memory_gib <= limits.memory_gib) & (time_s <= limits.time_s) & (update_s <= limits.update_s))


class SearchTree:
    """Nodes whose bounds are beyond `limits` are left out."""

    def __init__(self, space: Space, loads: LoadCache, limits: Limits) -> None:
        self.space = space
        self.loads = loads
        self.limits = limits
        self.bounds = NodeBounds(space, loads)
        self.screened = 0
        """The layouts of the branches that have been expanded."""
        self._sharding = lru_cache(BRANCHES_WITH_LOADS_KEPT)(self._sharding_afresh)

    def root(self) -> list[Siblings]:
        branches = list(self.space.branches())
        if not branches:
            return []
        bounds = np.array([self.bounds.of_branch(branch) for branch in branches]).T
        return self._kept(Level.BRANCH, branches, bounds, 1)

    def children(self, siblings: Siblings, index: int) -> list[Siblings]:
        node, inherited = siblings.nodes[index], siblings.bounds[:, index, None]
        match node:
            case Branch():
                return self._outlines(node, inherited)
            case ShapeNode() if siblings.level == Level.OUTLINE:
                return self.shapes(siblings, [index])
            case ShapeNode():
                return self._families(node, inherited)
            case FamilyNode():
                return self._widths(node, inherited)
            case WidthsNode():
                return self._layout(node, inherited)
        raise TypeError("a layout has no children")

    def shapes(self, outlines: Siblings, indices: list[int]) -> list[Siblings]:
        """The children of several outlines, which take little longer to bound than one."""
        nodes = [cast(ShapeNode, outlines.nodes[index]) for index in indices]
        ops = np.concatenate([self.loads.ops.by_policy(self._priced(node)) for node in nodes], axis=-1)
        return self._bounded_shapes(Level.SHAPE, nodes, ops, outlines.bounds[:, indices])

    def _kept(
        self, level: Level, nodes: Sequence[Node], bounds: Array, layouts: NDArray[np.int64] | int
    ) -> list[Siblings]:
        keep = are_within(bounds, self.limits) & (layouts > 0)
        if not keep.any():
            return []
        counts = np.broadcast_to(layouts, keep.shape)[keep]
        return [Siblings(level, list(compress(nodes, keep.tolist())), bounds[:, keep], counts)]

    def _outlines(self, branch: Branch, inherited: Array) -> list[Siblings]:
        """Pricing a microbatch's ops is dear, and very few shapes come near enough to the winner to need it."""
        space = self.space
        layouts_each = len(space.policies) * len(space.shard_widths(branch))  # for a shape with one pipeline
        if not layouts_each:
            return []
        supported = [shape for shape in branch.shapes if space.framework_runs(branch, shape)]
        children = []
        for paired in (False, True):
            pipelines = tuple(
                pipeline
                for pipeline in space.pipelines(branch.pp)
                if self.loads.pairs(branch.ep, pipeline.schedule) == paired
            )
            nodes = [
                ShapeNode(branch, shape, pipelines, is_legal)
                for shape in supported
                if any(is_legal := space.pipelines_that_run(branch.pp, pipelines, shape.microbatches))
            ]
            self.screened += layouts_each * sum(sum(node.is_legal) for node in nodes)
            if nodes:
                one_for_each_cp = {node.shape.cp: node for node in nodes}
                huge = {cp: self._priced(node, huge=True) for cp, node in one_for_each_cp.items()}
                ops = self.loads.ops.least_by_policy([node.shape for node in nodes], huge)
                children += self._bounded_shapes(Level.OUTLINE, nodes, ops, inherited)
        return children

    def _bounded_shapes(self, level: Level, nodes: list[ShapeNode], ops: Array, inherited: Array) -> list[Siblings]:
        branch, _, pipelines, _ = nodes[0]
        bounds = self.bounds.of_shapes(branch, pipelines, [node.shape for node in nodes], ops, self.limits.memory_gib)
        possible = are_within(bounds, self.limits) & np.array([node.is_legal for node in nodes]).T[..., None]
        least = np.where(possible, bounds, np.inf).min(axis=(1, 3))
        layouts = len(self.space.shard_widths(branch)) * possible.sum(axis=(0, 2))
        return self._kept(level, nodes, np.maximum(least, inherited), layouts)

    def _priced(self, node: ShapeNode, huge: bool = False) -> Priced:
        branch, shape, pipelines, _ = node
        pipeline = pipelines[node.is_legal.index(True)]
        paired = self.loads.pairs(branch.ep, pipeline.schedule)
        return self.loads.ops.priced(self.space, branch, shape, pipeline, paired, huge)

    def _families(self, node: ShapeNode, inherited: Array) -> list[Siblings]:
        branch, shape, pipelines, _ = node
        priced = self._priced(node)
        bounds = self.bounds.of_families(branch, shape, pipelines, priced, self._sharding(branch))
        possible = are_within(bounds, self.limits) & np.array(node.is_legal)[:, None, None]
        layouts = possible.sum(axis=-1)
        rows, policies = np.nonzero(layouts)
        least = np.where(possible[rows, policies], bounds[:, rows, policies], np.inf).min(axis=-1)
        nodes = [
            FamilyNode(Family(branch, shape, pipelines[row], self.space.policies[policy]), priced)
            for row, policy in zip(rows.tolist(), policies.tolist(), strict=True)
        ]
        return self._kept(Level.FAMILY, nodes, np.maximum(least, inherited), layouts[rows, policies])

    def _widths(self, node: FamilyNode, inherited: Array) -> list[Siblings]:
        family, priced = node
        job = self.space.job_of(family)
        if not self.space.runs_family(job):
            return []
        sharding = self._sharding(family.branch)
        bounds = np.maximum(self.bounds.of_widths(family, job, priced, sharding), inherited)
        possible = are_within(bounds, self.limits)
        if not possible.any():
            return []
        bounds = bounds[:, possible]
        bounds[TIME] = np.maximum(
            bounds[TIME], self.bounds.longest_path_s(family, job, priced, sharding[..., possible])
        )
        widths = compress(self.space.shard_widths(family.branch), possible.tolist())
        return self._kept(Level.WIDTHS, [WidthsNode(family, priced, pair) for pair in widths], bounds, 1)

    def _layout(self, node: WidthsNode, inherited: Array) -> list[Siblings]:
        family, priced, widths = node
        job = self.space.job_of(family, widths)
        if not self.space.runs_layout(job):
            return []
        sharding = self.loads.sharding(self.space, family.branch, [widths])
        bounds = inherited.copy()
        bounds[TIME] = np.maximum(bounds[TIME], self.bounds.longest_path_s(family, job, priced, sharding))
        bounds[TIME] += self.bounds.document_wait_s(job)
        return self._kept(Level.LAYOUT, [LayoutNode(family, widths)], bounds, 1)

    def _sharding_afresh(self, branch: Branch) -> Array:
        return self.loads.sharding(self.space, branch, self.space.shard_widths(branch))
