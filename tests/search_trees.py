"""Walks through a search's tree that pay no regard to its bounds."""

import numpy as np

import planner
from planner.studies.search.limits import NO_LIMITS, needs
from planner.studies.search.problem import SearchProblem
from planner.studies.search.tree import Level


def solver_for(source, overrides=None, limits=NO_LIMITS):
    problem = SearchProblem(source, overrides, None)
    return problem.solver(problem.scenario.cluster.gpus, limits)


def every_layout(solver, groups=None):
    """Each leaf of the tree, with its bounds. They are the largest of those of all the nodes above it."""
    for siblings in solver.frontier.groups if groups is None else groups:
        for index, node in enumerate(siblings.nodes):
            if siblings.level == Level.LAYOUT:
                yield node, siblings.bounds[:, index]
            else:
                yield from every_layout(solver, solver.tree.children(siblings, index))


def random_layouts(solver, count, seed=0, most_stages=16):
    """Up to `count` leaves, each at the end of a random way down, with their bounds."""
    rng = np.random.default_rng(seed)
    for _ in range(20 * count):
        groups = solver.frontier.groups
        while groups and groups[0].pp <= most_stages:
            siblings = groups[rng.integers(len(groups))]
            index = rng.integers(len(siblings.nodes))
            if siblings.level == Level.LAYOUT:
                yield siblings.nodes[index], siblings.bounds[:, index]
                count -= 1
                break
            groups = solver.tree.children(siblings, index)
        if not count:
            return


def every_result(source, overrides):
    solver = solver_for(source, overrides)
    return [planner.simulate(solver.job_of(node).scenario) for node, _ in every_layout(solver)]


def shares_of_simulated(solver, layouts):
    """By layout and metric: the bound over the simulated figure. Fails if any bound is too high."""
    shares = []
    for node, bounds in layouts:
        shares.append(bounds / needs(planner.simulate(solver.job_of(node).scenario)))
        assert (shares[-1] <= 1 + 1e-9).all(), (shares[-1], node.family.overrides(node.widths))
    return np.array(shares)
