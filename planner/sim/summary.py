"""From a simulation's tallies to the result."""

from collections import defaultdict

from planner.engine.rank import Tally
from planner.machine.fabric import fabric_of
from planner.sim.diagnostics import interval
from planner.sim.diagnostics import warnings as remarks
from planner.sim.memory import peak_memory
from planner.sim.result import (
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
from planner.workload import muon
from planner.workload.flops import model_flops_per_token
from planner.workload.totals import count_params

DAY_S = 86_400
TIME_ACCOUNTS = ("compute", "recompute", "host", "bubble", "optimizer", "tp", "cp", "ep", "pp", "dp")
KERNEL_KINDS = ("gemm", "experts", "attention", "memory_bound")
LINKS = ("nvlink", "nic", "spine")


def summarise(simulation: Simulation) -> Result:
    job = simulation.job
    scenario, size = job.scenario, job.mesh.size
    counts = count_params(scenario.model)
    optimizer, memory = optimizer_step(simulation), peak_memory(simulation)
    step = _step(simulation, optimizer)
    shards = (size("dense_shard"), size("dense_replicas"), size("expert_shard"), size("expert_replicas"))
    return Result(
        scenario=scenario,
        model=ModelSize(scenario.model.name, counts.total, counts.routed_experts, counts.active),
        mesh=MeshSize(job.mesh.min_gpus, size("dp"), *shards, job.microbatches),
        cluster=footprint(scenario),
        fits=memory.peak_gib <= memory.capacity_gib,
        memory=memory,
        step=step,
        optimizer=optimizer,
        run=_whole_run(scenario, step),
        bottleneck=remarks.bottleneck(memory, step),
        warnings=[*remarks.warnings(job, memory), *interval.warnings(scenario)],
    )


def footprint(scenario: Scenario) -> Footprint:
    system, gpus = scenario.system, scenario.cluster.gpus
    last = fabric_of(system, gpus).place(gpus - 1)
    return Footprint(last.node + 1, last.rack + 1, (last.node + 1) * system.node_kw)


def step_time_s(simulation: Simulation) -> float:
    return simulation.microbatches.seconds + max(end for _, end in simulation.optimizer)


def optimizer_step(simulation: Simulation) -> OptimizerStep:
    settings, costs = simulation.job.scenario.optimizer, simulation.costs
    rank, end = simulation.slowest_update
    totals = rank.totals()
    by_shape: dict[muon.Matrix, list[muon.MuonTask]] = defaultdict(list)
    for task in simulation.updates[rank.stage].tasks:
        by_shape[task.matrix].append(task)
    matrices = [
        Matrices(
            weights="experts" if matrix.routed else "dense",
            rows=matrix.rows // matrix.blocks,
            columns=matrix.columns,
            count=sum(task.count for task in tasks) * matrix.blocks,
            owned=sum(task.owned for task in tasks) * matrix.blocks,
            tasks=len(tasks),
            ns_flops_per_gpu=sum(task.owned for task in tasks) * matrix.flops(settings),
            ns_s=totals["newton-schulz", matrix],
            sent_bytes_per_gpu=sum(costs.sent_bytes(e) for task in tasks for e in (*task.out, *task.back)),
        )
        for matrix, tasks in by_shape.items()
    ]
    experts, compute_s = totals["sent", "muon experts all-to-all"], totals["time", "optimizer"]
    busy_s = sum(value for key, value in totals.items() if isinstance(key, tuple) and key[0] == "busy")
    return OptimizerStep(
        name=settings.name,
        time_s=end,
        compute_s=compute_s,
        communication_s=busy_s,
        expert_ns_flops=muon.expert_ns_flops((b for chunk in simulation.blocks.chunks for b in chunk), settings),
        all_to_all_bytes_per_gpu=experts + totals["sent", "muon dense all-to-all"],
        expert_all_to_all_bytes_per_gpu=experts,
        matrices=sorted(matrices, key=lambda shape: -shape.ns_flops_per_gpu),
    )


def _step(simulation: Simulation, optimizer: OptimizerStep) -> Step:
    scenario, tallies = simulation.job.scenario, simulation.microbatches.tallies
    busiest = max(range(len(tallies)), key=lambda i: tallies[i]["time", "compute"] + tallies[i]["time", "recompute"])
    tally, update = tallies[busiest], simulation.optimizer[busiest][0].totals()
    time_s = step_time_s(simulation)
    breakdown = {name: seconds if (seconds := tally["time", name]) > 1e-10 * time_s else 0.0 for name in TIME_ACCOUNTS}
    tokens = scenario.training.step_tokens
    rate = tokens / time_s / scenario.cluster.gpus
    flops = rate * model_flops_per_token(scenario)
    both: Tally = defaultdict(float, {key: tally[key] + update[key] for key in tally | update})
    spread = interval.factor(scenario)
    return Step(
        time_s=time_s,
        time_low_s=time_s / spread,
        time_high_s=time_s * spread,
        tokens=tokens,
        tokens_per_s_per_gpu=rate,
        model_tflops_per_gpu=flops / 1e12,
        mfu=flops / scenario.system.peak_flops("bf16"),
        breakdown_s=breakdown | {"optimizer": optimizer.time_s},
        kernels_s={kind: tally["kernel", kind] for kind in KERNEL_KINDS},
        executed_flops_per_gpu=tally["flops", "compute"] + tally["flops", "recompute"],
        link_busy_s={link: both["link", link] for link in LINKS},
        communication=_communication(simulation, both),
    )


def _communication(simulation: Simulation, tally: Tally) -> dict[str, Transfers]:
    kinds = {}
    for exchange, task in simulation.costs.exchanges.items():
        if task and tally["calls", (name := exchange.name)]:
            links = [link for link in LINKS if link in simulation.costs.links(exchange)]
            figures = tally["sent", name], tally["busy", name], tally["alone", name]
            kinds[name] = Transfers(
                simulation.costs.placement(exchange.axes).size, links, round(tally["calls", name]), *figures
            )
    return dict(sorted(kinds.items()))


def _whole_run(scenario: Scenario, step: Step) -> WholeRun | None:
    if (steps := scenario.training.steps) is None:
        return None
    gpu_hours = steps * step.time_s / 3600 * scenario.cluster.gpus
    return WholeRun(steps, steps * step.time_s / DAY_S, gpu_hours, gpu_hours * scenario.system.usd_per_gpu_hour)
