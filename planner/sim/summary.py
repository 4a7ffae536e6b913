"""From a simulation's tallies to the result."""

from collections import defaultdict

from planner.engine.rank import Tally
from planner.machine.fabric import fabric_of
from planner.machine.links import EVERY_LINK, LINKS
from planner.mesh.job import Job
from planner.sim import document_waits
from planner.sim.diagnostics import anchors, interval, overlap, surprises
from planner.sim.diagnostics.bottleneck import bottleneck
from planner.sim.diagnostics.evidence import evidence
from planner.sim.diagnostics.warnings import warnings
from planner.sim.memory import peak_memory
from planner.sim.result import (
    Evidence,
    Footprint,
    Matrices,
    MeshSize,
    ModelSize,
    OptimizerStep,
    Result,
    Step,
    Transfers,
    WholeRun,
)
from planner.sim.step import Simulation
from planner.spec.scenario import Scenario
from planner.workload.muon import Matrix, MuonTask, expert_ns_flops
from planner.workload.totals import count_params, count_trained_params, model_flops_per_token

HOUR_S = 3600
DAY_S = 86_400
TIME_ACCOUNTS = (
    *("compute", "recompute", "host", "bubble", "optimizer"),
    *("tp", "cp", "ep", "pp", "dp", "offload", "slowest_gpu"),
)
KERNEL_KINDS = ("gemm", "experts", "attention", "memory_bound")
ROUNDING = 1e-10  # of the step: a smaller part of the breakdown is shown as 0


def summarise(simulation: Simulation) -> Result:
    job = simulation.job
    scenario = job.scenario
    params = count_params(scenario.model)
    optimizer = optimizer_step(simulation)
    memory = peak_memory(simulation)
    measured = evidence(job)
    step = _step(simulation, optimizer, measured)
    return Result(
        scenario=scenario,
        model=ModelSize(scenario.model.name, *params, count_trained_params(scenario)),
        mesh=_mesh_size(job),
        cluster=footprint(scenario),
        fits=memory.fits_gpu and memory.fits_host,
        memory=memory,
        step=step,
        optimizer=optimizer,
        run=whole_run(scenario, step),
        bottleneck=bottleneck(memory, step),
        warnings=[
            *warnings(job, memory),
            *overlap.warnings(simulation, step),
            *surprises.warnings(simulation, step),
            *document_waits.warnings(simulation.document_waits_s, step.time_s, scenario),
            *interval.warnings(measured.unmeasured),
            *anchors.warnings(job),
        ],
        evidence=measured,
    )


def _mesh_size(job: Job) -> MeshSize:
    mesh = job.mesh
    return MeshSize(
        min_gpus=mesh.min_gpus,
        dp=mesh.size("dp"),
        dense_shard=mesh.size("dense_shard"),
        dense_replicas=mesh.size("dense_replicas"),
        expert_shard=mesh.size("expert_shard"),
        expert_replicas=mesh.size("expert_replicas"),
        microbatches=job.microbatches,
    )


def footprint(scenario: Scenario) -> Footprint:
    gpus = scenario.cluster.gpus
    last = fabric_of(scenario.system, gpus).place(gpus - 1)
    nodes = last.node + 1
    return Footprint(nodes, racks=last.rack + 1, power_kw=nodes * scenario.system.node_kw)


def step_time_s(simulation: Simulation) -> float:
    return simulation.microbatches.seconds + max(done.end_s for done in simulation.optimizer)


def optimizer_step(simulation: Simulation) -> OptimizerStep:
    """The update on the rank that finishes it last."""
    settings = simulation.job.scenario.optimizer
    rank, end_s = simulation.slowest_update
    totals = rank.totals()
    by_shape: dict[Matrix, list[MuonTask]] = defaultdict(list)
    for task in simulation.updates[rank.stage].tasks:
        by_shape[task.matrix].append(task)
    matrices = [_matrices(simulation, tasks, totals) for tasks in by_shape.values()]
    expert_bytes = totals["sent", "muon experts all-to-all"]
    blocks = [block for chunk in simulation.blocks.chunks for block in chunk]
    return OptimizerStep(
        name=settings.name,
        time_s=end_s,
        compute_s=totals["time", "optimizer"],
        communication_s=sum(value for key, value in totals.items() if isinstance(key, tuple) and key[0] == "busy"),
        expert_ns_flops=expert_ns_flops(blocks, settings),
        all_to_all_bytes_per_gpu=expert_bytes + totals["sent", "muon dense all-to-all"],
        expert_all_to_all_bytes_per_gpu=expert_bytes,
        matrices=sorted(matrices, key=lambda shape: -shape.ns_flops_per_gpu),
    )


def _matrices(simulation: Simulation, tasks: list[MuonTask], totals: Tally) -> Matrices:
    """Muon's tasks for one shape of matrix, added up."""
    matrix = tasks[0].matrix
    owned = sum(task.owned for task in tasks)
    collectives = [collective for task in tasks for collective in (*task.out, *task.back)]
    return Matrices(
        weights="experts" if matrix.routed else "dense",
        rows=matrix.rows // matrix.blocks,
        columns=matrix.columns,
        count=sum(task.count for task in tasks) * matrix.blocks,
        owned=owned * matrix.blocks,
        tasks=len(tasks),
        ns_flops_per_gpu=owned * matrix.flops(simulation.job.scenario.optimizer),
        ns_s=totals["newton-schulz", matrix],
        sent_bytes_per_gpu=sum(map(simulation.costs.sent_bytes, collectives)),
    )


def _step(simulation: Simulation, optimizer: OptimizerStep, measured: Evidence) -> Step:
    scenario = simulation.job.scenario
    tallies = simulation.microbatches.tallies
    busiest = max(range(len(tallies)), key=lambda i: tallies[i]["time", "compute"] + tallies[i]["time", "recompute"])
    passes = tallies[busiest]
    update = simulation.optimizer[busiest].rank.totals()
    whole_step: Tally = defaultdict(float, {key: passes[key] + update[key] for key in passes | update})

    time_s = step_time_s(simulation)
    breakdown_s = dict.fromkeys(TIME_ACCOUNTS, 0.0)
    for account in TIME_ACCOUNTS:
        if passes["time", account] > ROUNDING * time_s:
            breakdown_s[account] = passes["time", account]
    breakdown_s["optimizer"] = optimizer.time_s

    tokens_per_s_per_gpu = scenario.training.step_tokens / time_s / scenario.cluster.gpus
    flops_per_s_per_gpu = tokens_per_s_per_gpu * model_flops_per_token(scenario)
    link_busy_s = {link.name: whole_step["link", link.name] for link in EVERY_LINK}
    reliance = interval.reliance(time_s, breakdown_s, link_busy_s)
    usual_factor = interval.shipped_half_width().factor(reliance, bool(measured.unmeasured))
    interval_factor = anchors.narrowed(max(usual_factor, interval.least_factor(measured.thin)), simulation.job)
    return Step(
        time_s=time_s,
        time_low_s=time_s / interval_factor,
        time_high_s=time_s * interval_factor,
        tokens=scenario.training.step_tokens,
        tokens_per_s_per_gpu=tokens_per_s_per_gpu,
        model_tflops_per_gpu=flops_per_s_per_gpu / 1e12,
        mfu=flops_per_s_per_gpu / scenario.system.peak_flops("bf16"),
        breakdown_s=breakdown_s,
        kernels_s={kind: passes["kernel", kind] for kind in KERNEL_KINDS},
        executed_flops_per_gpu=passes["flops", "compute"] + passes["flops", "recompute"],
        link_busy_s=link_busy_s,
        communication=_communication(simulation, whole_step),
    )


def _communication(simulation: Simulation, tally: Tally) -> dict[str, Transfers]:
    """The collectives and the copies to and from the host that one rank ran, by name."""

    def transfers(name: str, ranks: int, links: list[str]) -> Transfers:
        calls = round(tally["calls", name])
        return Transfers(ranks, links, calls, tally["sent", name], tally["busy", name], tally["alone", name])

    costs = simulation.costs
    host_copies = [key[1:] for key in tally if isinstance(key, tuple) and key[0] == "host copy"]
    by_name = {name: transfers(name, 1, [link]) for name, link in host_copies}
    for collective, task in costs.collectives.items():
        name = collective.name
        if task and tally["calls", name]:
            used = costs.links(collective)
            links = [link.name for link in LINKS if link.name in used]
            by_name[name] = transfers(name, costs.placement(collective.axes).size, links)
    return dict(sorted(by_name.items()))


def whole_run(scenario: Scenario, step: Step) -> WholeRun | None:
    steps = scenario.training.steps
    if steps is None:
        return None
    run_s = steps * step.time_s
    gpu_hours = run_s / HOUR_S * scenario.cluster.gpus
    return WholeRun(
        steps, days=run_s / DAY_S, gpu_hours=gpu_hours, cost_usd=gpu_hours * scenario.system.usd_per_gpu_hour
    )
