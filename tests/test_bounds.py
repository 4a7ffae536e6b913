"""The search's space against brute force, and its bounds against the simulation."""

import itertools
import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from jobs import DENSE, MLA, MOE, keys
from search_trees import every_layout, random_layouts, shares_of_simulated, solver_for

import planner
from planner.mesh.schedules import SCHEDULES, schedule_named
from planner.spec.search import KEYS
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.frameworks.support import is_supported
from planner.studies.search.bounds.schedule_graph import ScheduleGraph, Timing
from planner.studies.search.limits import MEMORY, NO_LIMITS, TIME, Limits, within
from planner.studies.search.problem import SearchProblem
from planner.workload.legality import legal_job
from planner.workload.muon import ns_flops


def search_problem(model, gpus=8, batch=16, **changes):
    job = {"model": model, "cluster": {"system": "h100", "gpus": gpus}}
    return SearchProblem(job | {"training": {"seq_len": 2048, "global_batch": batch}}, keys(**changes), None)


def random_solver(seed):
    rng = random.Random(seed)

    def pick(*options):
        return rng.choice(options)

    sparse = MLA | {"index_heads": 8, "index_dim": 64, "index_top_k": 512}
    gpus = pick(8, 12, 16)
    return search_problem(
        pick(DENSE, MOE, MLA, sparse, MOE | {"tied_embeddings": True, "layers": 7}),
        gpus,
        gpus * pick(1, 3, 4, 32),
        cluster__system=pick("h100", "gb200"),
        training__precision=pick("bf16", "fp8"),
        training__mtp_layers=pick(0, 1),
        optimizer={"name": pick("adamw", "muon"), "distribution": pick("auto", "owner", "redundant")},
        stack={"name": pick("custom", "megatron", "torchtitan"), "loss": pick("fused", "chunked", "full")},
        stack__dispatcher=pick("all-to-all", "deepep"),
        stack__ep_overlap=pick(False, True),
        stack__dp_overlap=pick(True, False),
        stack__cuda_graphs=pick("none", "partial", "full"),
        training__routing=pick("natural", "balanced", "untrained"),
        search={"cp_mode": pick("all-gather", "ring", "all-to-all"), "mesh": pick("independent", "shared")},
        search__tp=[1, 2],
        search__ep=[1, 4],
        search__reshard_after_forward=pick("auto", [True, False]),
    ).solver(gpus, NO_LIMITS)


@pytest.mark.thorough
def test_no_bound_exceeds_the_simulation():
    solvers = [random_solver(seed) for seed in range(40)]
    assert sum(len(shares_of_simulated(solver, random_layouts(solver, 8))) for solver in solvers) > 250


def random_finetuning_solver(seed):
    rng = random.Random(seed)

    def pick(*options):
        return rng.choice(options)

    lora = {"training__lora_rank": 32, "training__lora_targets": pick("attention", "attention,mlp,experts")}
    lora["training__frozen_dtype"] = pick("bf16", "fp32", "fp8")
    offload = pick("none", "activations", "optimizer", "optimizer,activations", "optimizer,weights")
    return search_problem(
        pick(DENSE, MOE, MLA, MOE | {"tied_embeddings": True, "layers": 7}),
        8,
        8 * pick(1, 4, 32),
        **pick({}, lora),
        training__offload=offload,
        training__offload_fraction=pick(1, 0.4),
        training__precision=pick("bf16", "fp8"),
        training__mtp_layers=pick(0, 1),
        cluster__host_link_gb_per_s=pick(10, 200),
        cluster__host_memory_gib=pick(2, 256),
        optimizer__name="adamw" if "optimizer" in offload else pick("adamw", "muon"),
        stack={"name": "custom", "loss": pick("fused", "chunked"), "compile": pick(True, False)},
        stack__habits=dict.fromkeys(("overlaps_activation_offload", "offload_keeps_master"), pick(True, False)),
        stack__habits__fsdp_copies=pick(True, False),
        stack__habits__tp_regathers=pick(True, False),
        stack__ep_overlap=pick(False, True),
        stack__dp_overlap=pick(True, False),
        search={"tp": [1, 2], "ep": [1, 4], "sharding": pick(["fsdp", "zero2"], ["fsdp", "zero2", "zero1", "ddp"])},
    ).solver(8, NO_LIMITS)


@pytest.mark.thorough
def test_no_bound_exceeds_the_simulation_with_lora_offload_or_zero2():
    solvers = [random_finetuning_solver(seed) for seed in range(16)]
    shares = np.concatenate([shares_of_simulated(solver, random_layouts(solver, 5)) for solver in solvers])
    assert len(shares) > 70 and np.median(shares, axis=0).min() > 0.9


def _large_jobs():
    """One measured job of 64 GPUs or more for each model and stack."""
    runs = [run.scenario for run in read_runs() if run.scenario.cluster.gpus >= 64]
    return list({(job.model, job.stack.like): job for job in runs}.values())


@pytest.mark.thorough
def test_the_bounds_hold_at_real_sizes_and_are_tight():
    shares = []
    for seed, job in enumerate(["composer-2.5", *_large_jobs()]):
        solver = solver_for(job)
        shares += list(shares_of_simulated(solver, random_layouts(solver, 3, seed, most_stages=8)))
    median = np.median(shares, axis=0)
    assert len(shares) > 100 and median[TIME] > 0.97 and median[MEMORY] > 0.99


def test_a_bound_does_not_depend_on_what_was_bounded_before():
    """Routing's imbalance evens out over a stage's layers, so what an MoE layer saves depends on pp."""
    pins = {"tp": 1, "cp": 1, "ep": 4, "micro_batch": 1, "recompute": "none", "schedule": "1f1b", "sharding": "zero1"}
    solver = search_problem(MOE, 16, 32, search=pins | {"dense_shard": 4}).solver(16, NO_LIMITS)
    solver.frontier.groups[0].nodes.reverse()
    solver.frontier.groups[0].bounds = solver.frontier.groups[0].bounds[:, ::-1]
    shares = shares_of_simulated(solver, every_layout(solver))
    assert shares[:, MEMORY] == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_bounds_hold_for_every_recompute_policy_where_activations_go_to_the_host(overlaps):
    """A policy decides how much a forward pass sends. An overlapped copy starts without waiting for the launches."""
    pins = {"tp": 1, "cp": 1, "pp": 2, "vpp": 1, "schedule": "1f1b", "micro_batch": 2, "sharding": "ddp"}
    stack = {"habits": {"overlaps_activation_offload": overlaps}, "tuning": {"pass_overhead_us": 2000}}
    slow_link = {"cluster__host_link_gb_per_s": 10, "training__offload": "activations"}
    solver = search_problem(DENSE, 8, 8, search=pins, stack=stack, **slow_link).solver(8, NO_LIMITS)
    assert len(shares_of_simulated(solver, every_layout(solver))) > 2


@pytest.mark.parametrize("dp_overlap", [False, True])
def test_the_longest_path_has_fsdps_waits_for_its_reduce_scatters(dp_overlap):
    """On a slow network they pace each chunk's last backward pass, and the last microbatch meets them all in turn."""
    pins = {"tp": 1, "cp": 1, "pp": 4, "vpp": 2, "schedule": "interleaved", "micro_batch": 1, "recompute": "none"}
    pins |= {"sharding": "fsdp", "dense_shard": [1, 16]}
    problem = search_problem(
        DENSE | {"layers": 32}, 64, 64, search=pins, cluster__nic_gbps=50, stack__dp_overlap=dp_overlap
    )
    solver = problem.solver(64, NO_LIMITS)
    assert shares_of_simulated(solver, every_layout(solver))[:, TIME].min() > 0.8


def test_a_gather_before_a_backward_pass_may_hide_behind_the_hosts_launches():
    pins = {"tp": 1, "cp": 1, "ep": 1, "pp": 3, "vpp": 1, "schedule": "1f1b", "micro_batch": 3, "recompute": "none"}
    pins |= {"sharding": "fsdp", "dense_shard": 4, "expert_shard": [2, 4], "reshard_after_forward": True}
    stack = {"dp_overlap": False, "cuda_graphs": "partial", "loss": "fused"}
    solver = search_problem(MOE, 12, 48, search=pins, stack=stack, cluster__system="gb200").solver(12, NO_LIMITS)
    assert shares_of_simulated(solver, every_layout(solver))[:, TIME].min() > 0.95


@pytest.mark.thorough
def test_an_outline_is_never_above_its_shape():
    """Its prices are a share of a huge microbatch's. The property tests above hold the shape to the simulation."""
    solvers = [
        *map(random_solver, range(12)),
        *map(random_finetuning_solver, range(8)),
        *map(solver_for, _large_jobs()[::3]),
    ]
    rng, shares = random.Random(0), []
    for solver in solvers:
        tree, (branches,) = solver.tree, solver.frontier.groups
        for index in rng.choices(range(len(branches.nodes)), k=3):
            for outlines in tree.children(branches, index):
                outlined = outlines.bounds.copy()
                outlines.bounds = np.broadcast_to(branches.bounds[:, index, None], outlined.shape)
                (shapes,) = tree.shapes(outlines, list(range(len(outlines.nodes))))
                shares += list((outlined / shapes.bounds).T)
    assert len(shares) > 500 and np.max(shares) <= 1


def test_the_padding_of_muons_owners_is_in_the_bound_on_memory():
    pins = {"tp": 1, "cp": 1, "ep": 4, "pp": 2, "vpp": 4, "micro_batch": 1, "recompute": "none", "sharding": "zero1"}
    problem = search_problem(MOE, 64, 64, search=pins, stack__name="megatron", optimizer__name="muon")
    solver = problem.solver(64, NO_LIMITS)
    assert shares_of_simulated(solver, every_layout(solver))[:, MEMORY].min() > 0.97


@pytest.mark.parametrize(("pp", "vpp", "microbatches"), [(4, 1, 8), (4, 3, 8), (8, 2, 16)])
def test_the_longest_path_of_even_stages_is_the_closed_form(pp, vpp, microbatches):
    """Narayanan et al. 2021: the bubble of interleaved 1F1B is (pp - 1) / (vpp · microbatches) of the work."""
    graph = ScheduleGraph(schedule_named("interleaved", pp, vpp), microbatches, paired=False)
    timings = [Timing(1.0 if kind.forward is not None else 2.0, 0, 0, None) for kind in graph.kinds]
    assert graph.ends_s(timings, [0.0] * len(graph.channels)).max() == 3 * (vpp * microbatches + pp - 1)


def test_a_tree_with_limits_loses_no_layout_that_is_within_them():
    problem = search_problem(MOE, 8, 16, search={"tp": 1, "cp": 1, "pp": [1, 2], "ep": 4, "vpp": 1, "micro_batch": 2})
    everything = dict(every_layout(problem.solver(8, NO_LIMITS)))
    limits = Limits(*np.quantile(list(everything.values()), 0.7, axis=0))
    kept = dict(every_layout(problem.solver(8, limits)))
    solver = problem.solver(8, NO_LIMITS)
    assert 0 < len(kept) < len(everything) / 2
    for node in [node for node in everything if node not in kept][:: len(everything) // 20]:
        result = planner.simulate(solver.job_of(node).scenario)
        assert not within(result, limits)


@pytest.mark.parametrize("stack", ["custom", "megatron", "torchtitan"])
def test_the_space_is_every_layout_that_is_legal_and_that_the_stack_runs(stack):
    model = MOE | {"layers": 3, "heads": 2, "kv_heads": 2, "experts": 6, "top_k": 2}
    problem = search_problem(model, 4, 4, stack__name=stack, search__recompute="full")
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
    solver = problem.solver(4, NO_LIMITS)
    offered = [node.family.overrides(node.widths) for node, _ in every_layout(solver)]
    listed = [tuple(layout[KEYS[axis]] for axis in axes) for layout in offered]
    assert len(listed) == len(set(listed)) > 20
    assert set(listed) == legal


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("ep_overlap", [False, True])
def test_the_bounds_hold_for_every_schedule(schedule, ep_overlap):
    pins = {"schedule": schedule, "pp": [2, 4], "tp": 1, "cp": 1, "ep": [1, 2]}
    stack = {"ep_overlap": ep_overlap, "supports": {"schedule": [schedule]}}
    problem = search_problem(MOE | {"layers": 11}, 8, 32, search=pins, stack=stack, training__mtp_layers=1)
    solver = problem.solver(8, NO_LIMITS)
    assert len(shares_of_simulated(solver, random_layouts(solver, 10))) == 10


def test_the_closed_forms_count_the_hosts_turns_between_paired_microbatches():
    """The turns take nearly all of this step, so no bound that leaves them out comes near it."""
    pins = {"tp": 1, "cp": 1, "ep": 4, "pp": 2, "vpp": 2, "micro_batch": 1, "recompute": "none", "sharding": "zero1"}
    stack = {"name": "megatron", "ep_overlap": True, "tuning": {"paired_turn_us": 50_000}}
    solver = search_problem(MOE | {"layers": 16}, 8, 256, search=pins, stack=stack).solver(8, NO_LIMITS)
    (outlines,) = solver.tree.children(solver.frontier.groups[0], 0)
    layout, *_ = every_layout(solver)
    shares_of_simulated(solver, [layout])
    assert outlines.least[TIME] > 0.7 * planner.simulate(solver.job_of(layout[0]).scenario).step.time_s


def test_without_overlap_zero2_reduces_one_mesh_after_the_other_as_its_bound_has_it():
    pins = {"tp": 1, "cp": 1, "pp": 1, "ep": 8, "micro_batch": 1, "recompute": "none", "sharding": "zero2"}
    pins |= {"dense_shard": 64, "expert_shard": 16}
    job = {"model": "qwen3.5-35b-a3b", "cluster": {"system": "gb200", "network": "tcp", "gpus": 256}, "search": pins}
    stack = {"dp_overlap": False, "ep_overlap": False, "cuda_graphs": "full", "dispatcher": "all-to-all"}
    solver = solver_for(job | {"training": {"seq_len": 2048, "global_batch": 512}, "stack": stack})
    assert len(shares_of_simulated(solver, every_layout(solver))) == 1


def test_a_pass_with_no_partner_hides_its_gathers_behind_its_waits_for_ep():
    """The closed form adds what the first gathers cost to a chain that already has those waits."""
    pins = {"tp": 8, "cp": 4, "ep": 64, "pp": 1, "micro_batch": 32, "recompute": "none", "sharding": "zero1"}
    stack = {"name": "megatron", "dispatcher": "deepep", "ep_overlap": True}
    job = {"model": "deepseek-v3", "cluster": {"system": "h100", "gpus": 256}, "stack": stack, "search": pins}
    solver = solver_for(job | {"training": {"seq_len": 4096, "global_batch": 256}})
    assert len(shares_of_simulated(solver, every_layout(solver))) > 1


def test_an_owner_of_two_matrices_of_one_shape_orthogonalises_both():
    """Nine large matrices on eight ranks: whoever gets two takes at least twice one's time, and at least the mean."""
    pins = {"tp": 1, "cp": 1, "pp": 1, "ep": 2, "sharding": "zero1", "dense_shard": 8, "recompute": "none"}
    job = {"model": {"base": "deepseek-v3.2", "layers": 4}, "cluster": {"system": "b300", "gpus": 8}, "search": pins}
    solver = solver_for(
        job | {"training": {"seq_len": 4096, "global_batch": 8}}, keys(stack__name="megatron", optimizer__name="muon")
    )
    (layout,) = every_layout(solver)
    shares_of_simulated(solver, [layout])
    shapes = planner.simulate(solver.job_of(layout[0]).scenario).optimizer.matrices
    large = [shape for shape in shapes if max(shape.rows, shape.columns) == 18432]
    assert sum(shape.ns_flops_per_gpu for shape in large) == 2 * ns_flops(18432, 7168, 5, "standard")
