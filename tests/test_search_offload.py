"""`search.offload`, against a search of each offload alone."""

import pytest
from jobs import DENSE, small

import planner
from planner.spec.loading.scenario import changed
from planner.studies.search.search import best_layout

PINS = {"tp": 1, "pp": 1, "cp": 1, "micro_batch": 1, "recompute": "none", "gap": 0}
EACH = ["none", "optimizer", "activations", "optimizer,weights", "optimizer,activations"]
ALL = "optimizer,weights,activations"


def job(memory_gib, model=DENSE):
    cluster = {"system": "h100", "gpus": 2, "memory_gib": memory_gib, "gpus_per_node": 2}
    return small(model, cluster=cluster, training__global_batch=8, search=PINS)


@pytest.mark.parametrize(("memory_gib", "offloads"), [(80, False), (9, True)])
def test_the_winner_is_the_best_of_all_the_offloads(memory_gib, offloads):
    found = planner.search(job(memory_gib), {"search.offload": ALL}, top=1)
    alone = [best_layout(changed(job(memory_gib), {"training.offload": one})).best for one in (*EACH, ALL)]
    assert found.best[0].step.time_s == min(best[0].step.time_s for best in alone if best)
    assert bool(found.best[0].scenario.training.offload) == offloads == (not alone[0])
    assert planner.simulate(planner.load(found.best[0].scenario.to_file())).step == found.best[0].step


def test_a_target_gets_only_the_offloads_that_it_has():
    found = planner.search(job(7, "qwen3-0.6b"), {"search.offload": ALL}, top=1, to="torchtitan")
    assert "Values of training.offload that were searched: none; optimizer,weights." in found.notes
    assert any(note.startswith("search.offload: activations was not tried") for note in found.notes)


def test_if_nothing_fits_the_closest_offloads_most():
    found = planner.search(job(2), {"search.offload": ALL})
    assert not found.best and ",".join(found.closest.scenario.training.offload) == ALL


def test_size_offloads_for_the_fewest_gpus_but_not_for_the_cheapest():
    scenario = job(11)
    plain, free = planner.size(scenario), planner.size(scenario, {"search.offload": "optimizer"})
    assert free.gpus < plain.gpus and free.result.scenario.training.offload == ("optimizer",)
    assert free.cheapest.step == plain.cheapest.step
