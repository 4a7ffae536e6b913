"""The Muon plan, run by four processes over loopback, against its own figures and against Muon on one process."""

import pytest
import torch
from oracle_model import Transformer
from oracle_muon import RANKS, hidden_matrices, muon_scenario, muon_update, run_rank
from torch.utils.flop_counter import FlopCounterMode

import planner

FEW = {"model.experts": 6}
CASES = {
    "rows": ("gqa", {"expert_split": "rows"}, FEW | {"model.experts": 5}),
    "rows under ep": ("mla", {"ep": 2, "expert_split": "rows"}, FEW | {"optimizer.layers_per_task": 1}),
    "whole experts": ("mla", {"expert_split": "experts"}, FEW | {"model.heads": 3}),
    "replicas": ("gqa", {"dense_shard": 2, "expert_shard": 2, "expert_split": "rows"}, FEW | {"optimizer.ns_steps": 3}),
    "whole matrices": (
        "gqa",
        {"cp": 2, "ep": 2, "expert_split": "experts"},
        FEW | {"model.layers": 6, "optimizer.per_head": False, "optimizer.layers_per_task": 1},
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each case, what each rank did."""
    folder = tmp_path_factory.mktemp("muon")
    torch.multiprocessing.spawn(run_rank, (CASES, folder), RANKS)
    saved = [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
    return {case: [rank[case] for rank in saved] for case in CASES}


def planned(case):
    return planner.simulate(muon_scenario(*CASES[case])).to_dict()["optimizer"]


def on_one_process(scenario):
    settings, updates = scenario.optimizer, {}
    for name, weight, heads in hidden_matrices(Transformer(scenario), settings.per_head):
        blocks = len(weight) if weight.ndim == 3 else heads
        updates[name] = muon_update(weight.detach().flatten(0, -2), blocks, settings.ns_steps).view_as(weight)
    return updates


@pytest.mark.parametrize("case", CASES)
def test_the_update_is_that_of_one_process(outcomes, case):
    scenario = muon_scenario(*CASES[case])
    whole, ep = on_one_process(scenario), scenario.layout.ep
    for rank in outcomes[case]:
        own = {name: u.chunk(ep)[rank["ep_rank"]] if u.ndim == 3 else u for name, u in whole.items()}
        torch.testing.assert_close(rank["updates"], own)


@pytest.mark.parametrize("case", CASES)
def test_bytes_sent_by_the_busiest_rank(outcomes, case):
    sent, figures = [rank["sent"] for rank in outcomes[case]], planned(case)
    assert figures["all_to_all_bytes_per_gpu"] == max(sum(rank.values()) for rank in sent) > 0
    assert figures["expert_all_to_all_bytes_per_gpu"] == max(rank["experts"] for rank in sent)


@pytest.mark.parametrize("case", CASES)
def test_experts_travel_only_when_cut_by_rows(outcomes, case):
    by_rows = CASES[case][1]["expert_split"] == "rows"
    assert [rank["sent"]["experts"] > 0 for rank in outcomes[case]] == [by_rows] * RANKS


@pytest.mark.parametrize("case", CASES)
def test_flops_of_the_busiest_rank_when_ownership_is_uneven(outcomes, case):
    assert outcomes[case][0]["owned"] != outcomes[case][-1]["owned"], "the case deals matrices evenly"
    flops = sum(shape["ns_flops_per_gpu"] for shape in planned(case)["matrices"])
    assert flops == max(rank["flops"] for rank in outcomes[case])


@pytest.mark.parametrize("case", ["rows under ep", "replicas"])
def test_flops_for_one_copy_of_the_experts(case):
    scenario = muon_scenario(*CASES[case])
    stacks = [weight.detach() for weight in Transformer(scenario).parameters() if weight.ndim == 3]
    with FlopCounterMode(display=False) as flops:
        for stack in stacks:
            muon_update(stack.flatten(0, 1), len(stack), scenario.optimizer.ns_steps)
    assert planned(case)["expert_ns_flops"] == flops.get_total_flops()
