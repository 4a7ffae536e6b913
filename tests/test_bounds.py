"""The search's space against brute force, and its bounds against the simulation."""

import itertools
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jobs import DENSE, MLA, MOE, keys
from planner.studies.search.candidates import Limits, needs

import planner
from planner.mesh.schedules import SCHEDULES
from planner.studies.frameworks.support import is_supported, unsupported_layout_parts
from planner.studies.search.problem import SearchProblem
from planner.workload.legality import legal_job

EVERYTHING = Limits(1e9)


def search_problem(model, gpus=8, batch=16, **changes):
    job = {"model": model, "cluster": {"system": "h100", "gpus": gpus}}
    return SearchProblem(job | {"training": {"seq_len": 2048, "global_batch": batch}}, keys(**changes), None)


@settings(max_examples=12)
@given(st.data())
@pytest.mark.thorough
def test_no_bound_exceeds_the_simulation(data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    sparse = MLA | {"index_heads": 8, "index_dim": 64, "index_top_k": 512}
    gpus = pick(8, 12, 16)
    solver = search_problem(
        pick(DENSE, MOE, MLA, sparse, MOE | {"tied_embeddings": True, "layers": 7}),
        gpus,
        gpus * pick(1, 3, 4),
        cluster__system=pick("h100", "gb200"),
        training__precision=pick("bf16", "fp8"),
        training__mtp_layers=pick(0, 1),
        optimizer={"name": pick("adamw", "muon"), "distribution": pick("auto", "owner", "redundant")},
        stack={"name": pick("custom", "megatron", "torchtitan"), "loss": pick("fused", "chunked", "full")},
        stack__dispatcher=pick("all-to-all", "deepep"),
        stack__ep_overlap=pick(False, True),
        stack__dp_overlap=pick(True, False),
        search={"cp_mode": pick("all-gather", "ring", "all-to-all"), "mesh": pick("independent", "shared")},
        search__tp=[1, 2],
        search__ep=[1, 4],
    ).solver(gpus, EVERYTHING)
    assume(solver.candidates.screened)
    for index in np.random.default_rng(0).integers(solver.candidates.bounds.shape[1], size=20):
        simulated = np.array(needs(solver.simulate(int(index))))
        assert (solver.candidates.bounds[:, index] <= simulated * (1 + 1e-9)).all(), solver.candidates.settings(index)


@pytest.mark.parametrize("stack", ["custom", "megatron", "torchtitan"])
def test_the_space_is_every_layout_that_is_legal_and_that_the_stack_runs(stack):
    model = MOE | {"layers": 3, "heads": 2, "kv_heads": 2, "experts": 6, "top_k": 2}
    problem = search_problem(model, 4, 4, stack__name=stack, search__recompute="full")
    solver = problem.solver(4, EVERYTHING)
    candidates = solver.candidates
    axes = dict.fromkeys(("tp", "pp", "cp", "ep", "dense_shard", "expert_shard", "micro_batch"), (1, 2, 4))
    axes |= {"vpp": (1, 2), "sharding": ("fsdp", "zero1", "ddp")}
    axes |= {"schedule": tuple(SCHEDULES)}
    legal = set()
    for values in itertools.product(*axes.values()):
        layout = dict(zip(axes, values, strict=True))
        training = {"micro_batch": layout.pop("micro_batch"), "recompute": "full"}
        one_name = layout["schedule"] == "1f1b" or layout["pp"] > 1
        several_chunks = layout["schedule"] == "interleaved" or (SCHEDULES[layout["schedule"]].fixed_vpp or 1) > 1
        if not one_name or several_chunks != (layout["vpp"] > 1) or layout["cp"] > 2:
            continue
        scenario, tables = problem.scenario, {"layout": layout, "training": training}
        with suppress(planner.ScenarioError):
            parts = {name: getattr(scenario, name).model_copy(update=new) for name, new in tables.items()}
            legal |= {values} if is_supported(legal_job(replace(scenario, **parts))) else set()
    offered = [i for i in range(candidates.screened) if not unsupported_layout_parts(legal_job(solver.scenario_of(i)))]
    listed = [tuple(candidates.settings(i)[axis] for axis in axes) for i in offered]
    assert len(listed) == len(set(listed)) > 20
    assert set(listed) == legal


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("ep_overlap", [False, True])
def test_the_bounds_hold_for_every_schedule(schedule, ep_overlap):
    pins = {"schedule": schedule, "pp": [2, 4], "tp": 1, "cp": 1, "ep": [1, 2]}
    stack = {"ep_overlap": ep_overlap, "supports": {"schedule": [schedule]}}
    problem = search_problem(MOE | {"layers": 11}, 8, 32, search=pins, stack=stack, training__mtp_layers=1)
    solver = problem.solver(8, EVERYTHING)
    for index in np.random.default_rng(0).integers(solver.candidates.screened, size=10):
        simulated = np.array(needs(solver.simulate(int(index))))
        assert (solver.candidates.bounds[:, index] <= simulated * (1 + 1e-9)).all(), solver.candidates.settings(index)
