"""Load imbalance: how many more tokens the router sends to the busiest EP rank than to the mean one."""

import math
from functools import cache, lru_cache
from statistics import NormalDist
from typing import NamedTuple

from planner.spec.document_lengths import LogNormal, solve
from planner.spec.dtypes import BF16
from planner.spec.model import Model
from planner.spec.scenario import Scenario
from planner.workload.overlap import token_chunks

ROUTERS = ("natural", "untrained")  # the values of `training.routing` that leave the loads to a router
FEW_TOKENS = 1e-4  # a share too small to count as dropped
MOST_LOG_MEAN = 16.0
ROUNDING = 1e-18


class ExpertLoad(NamedTuple):
    """The tokens that one expert computes, over its even share."""

    mean: float
    deviation: float


class HotExpertLoads(NamedTuple):
    """Loads over the mean: of the rank that holds the hot expert, and of each other rank."""

    hot: float
    cold: float


@cache
def expected_maximum(count: int) -> float:
    """The expected largest of `count` standard normal values, by Blom's approximation. It is 0 for one."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def max_imbalance(scenario: Scenario) -> float:
    """The busiest EP rank's load over the mean when every token sends it all that it can."""
    model = scenario.model
    return min(scenario.layout.ep, model.experts / model.top_k) if model.experts else 1.0


def hot_expert_loads(scenario: Scenario, capped: bool = True) -> HotExpertLoads:
    """What `simulation.hot_expert` does to the ranks of an EP group, once it is `capped` at an expert's capacity."""
    experts, hot = scenario.model.experts, scenario.simulation.hot_expert
    if not hot:
        return HotExpertLoads(1.0, 1.0)
    per_rank = experts / scenario.layout.ep
    cold = (experts - hot) / (experts - 1)
    computed = min(hot, expert_capacity(scenario)) if capped else hot
    return HotExpertLoads((computed + (per_rank - 1) * cold) / per_rank, cold)


def is_random(scenario: Scenario) -> bool:
    """Whether the router decides the loads, so that another rank is busiest in each layer and step."""
    return scenario.training.routing in ROUTERS and scenario.layout.ep > 1


def is_round_robin(scenario: Scenario) -> bool:
    """Whether balance is forced by dealing experts out in order, so that a token's experts are neighbours."""
    return scenario.training.routing == "balanced" and scenario.stack.habits.balances_round_robin


def routing_imbalance(scenario: Scenario) -> float:
    """The busiest EP rank's load over the mean, from `training.routing`, before any token is dropped.

    A router gives experts independent loads of some relative spread, and the busiest rank has the largest of ep means
    of them.
    """
    routing = scenario.training.routing
    if routing == "balanced" or scenario.layout.ep == 1:
        return 1.0
    if not is_random(scenario):
        return float(routing)
    return _busiest_rank(scenario, ExpertLoad(1.0, _spread(scenario)))


def _spread(scenario: Scenario) -> float:
    tuning = scenario.stack.tuning
    return tuning.untrained_routing_spread if scenario.training.routing == "untrained" else tuning.routing_spread


def _busiest_rank(scenario: Scenario, load: ExpertLoad) -> float:
    ep = scenario.layout.ep
    excess = load.deviation * expected_maximum(ep) * math.sqrt(ep / scenario.model.experts)
    return min(load.mean + excess, max_imbalance(scenario))


def expert_capacity(scenario: Scenario) -> float:
    """The most that one expert computes, over its even share. A graph caps a whole rank instead."""
    is_graphed = scenario.stack.cuda_graphs == "full" and scenario.layout.ep > 1
    return math.inf if is_graphed else scenario.training.capacity_factor or math.inf


def caps_each_expert(scenario: Scenario) -> bool:
    """Whether `training.capacity_factor` cuts the loads that a router gives."""
    model = scenario.model
    if not model.experts or scenario.training.routing not in ROUTERS:
        return False
    return _spread(scenario) > 0 and expert_capacity(scenario) < model.experts / model.top_k


def expert_load(scenario: Scenario) -> ExpertLoad:
    """That which a router gives, less what is over the expert's capacity."""
    if not caps_each_expert(scenario):
        return ExpertLoad(1.0, _spread(scenario))
    return _capped_load(_spread(scenario), expert_capacity(scenario), scenario.model.experts / scenario.model.top_k)


@lru_cache(maxsize=256)
def _capped_load(spread: float, capacity: float, every_token: float) -> ExpertLoad:
    """Loads are taken to be log-normal up to that of an expert which gets `every_token`, with a mean of 1."""
    sigma = math.sqrt(math.log1p(spread**2))
    log_mean = solve(lambda log: LogNormal(math.exp(log), sigma).cut_moment(1, every_token), 1, MOST_LOG_MEAN)
    loads = LogNormal(math.exp(log_mean), sigma)

    def cut_at(limit: float) -> ExpertLoad:
        mean = loads.cut_moment(1, limit)
        return ExpertLoad(mean, math.sqrt(max(ROUNDING, loads.cut_moment(2, limit) - mean**2)))

    capped, whole = cut_at(capacity), cut_at(every_token)
    # The bound takes some of the spread from the tail. That is given back as far as the capacity leaves the tail.
    restored = (spread / whole.deviation) ** ((capped.deviation / whole.deviation) ** 2)
    return ExpertLoad(capped.mean / whole.mean, capped.deviation * restored)


def busiest_rank_load(scenario: Scenario) -> float:
    """The busiest EP rank's load over the mean, with any hot expert, and after dropping what is over capacity."""
    load = _busiest_rank(scenario, expert_load(scenario)) if caps_each_expert(scenario) else routing_imbalance(scenario)
    return min(
        load * hot_expert_loads(scenario).hot, max_imbalance(scenario), scenario.training.capacity_factor or math.inf
    )


def offered_load(scenario: Scenario) -> float:
    """The same before anything is dropped."""
    return min(routing_imbalance(scenario) * hot_expert_loads(scenario, capped=False).hot, max_imbalance(scenario))


def drops_tokens(scenario: Scenario) -> bool:
    if not scenario.model.experts:
        return False
    kept = min(expert_load(scenario).mean, busiest_rank_load(scenario) / offered_load(scenario))
    return kept < 1 - FEW_TOKENS


def saved_load(scenario: Scenario) -> float:
    """The load over the mean by which the fullest rank's saved activations grow.

    Where the router decides, a rank's excesses in its layers are independent, and so partly even out.
    """
    load = busiest_rank_load(scenario)
    if not is_random(scenario):
        return load
    moe_layers = max(1, _moe_layers(scenario.model) / scenario.layout.pp)
    expert = expert_load(scenario)
    excess = _busiest_rank(scenario, expert) - expert.mean
    return min(load, (expert.mean + excess / math.sqrt(moe_layers)) * hot_expert_loads(scenario).hot)


@lru_cache(maxsize=256)
def _moe_layers(model: Model) -> int:
    return sum(map(model.is_moe, range(model.layers)))


def ragged_bytes(scenario: Scenario) -> float:
    """The largest tensor whose size the router decides afresh in every layer and step."""
    model, layout, training = scenario.model, scenario.layout, scenario.training
    if not is_random(scenario) or scenario.stack.cuda_graphs == "full":  # a graph's shapes are fixed
        return 0.0
    tokens = training.micro_batch * training.seq_len / (layout.cp * layout.tp)
    return tokens * model.top_k * layout.etp * model.expert_hidden * BF16 / token_chunks(scenario)
