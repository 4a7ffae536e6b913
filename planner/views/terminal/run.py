"""One step, and its optimizer update, on one screen each."""

from itertools import zip_longest

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.sim.result import OptimizerStep, Result, Step
from planner.studies.step.advice_result import Advice
from planner.views.format.phrases import gpus_and_system, interval, model_size, price
from planner.views.format.settings import degrees, value_text
from planner.views.format.text import bar, columns, count, data, figure, flops, labelled, plural, seconds

TIME_LABELS = {axis: f"exposed {axis}" for axis in ("tp", "cp", "ep", "pp", "dp")}
KERNEL_LABELS = {"gemm": "dense GEMMs", "experts": "experts", "attention": "attention", "memory_bound": "memory-bound"}
OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW"}


def _heading(result: Result) -> Text:
    return Text(f"{result.model.name} ({model_size(result)}) on {gpus_and_system(result.scenario)}", style="bold")


def _job(result: Result) -> list[tuple[str, str | Text]]:
    layout, training, mesh = result.scenario.layout, result.scenario.training, result.mesh
    shards = f"{layout.sharding}: dense {mesh.dense_shard:,} wide × {plural(mesh.dense_replicas, 'replica')}"
    if result.model.routed_expert_params:
        shards += f", experts {mesh.expert_shard:,} wide × {plural(mesh.expert_replicas, 'replica')}"
    batch = f"{training.global_batch:,} × {training.seq_len:,} tokens"
    batch += f"; {plural(mesh.microbatches, 'microbatch')} of {training.micro_batch}"
    batch += f"; {training.precision}; recompute {value_text(training.recompute)}"
    return [
        ("Layout", f"{degrees(result)} (smallest mesh: {plural(mesh.min_gpus, 'GPU')})\n{shards}"),
        ("Batch", batch),
    ]


def _verdict(result: Result) -> Text:
    memory = result.memory
    gap, cache = abs(memory.capacity_gib - memory.needed_gib), memory.peak_gib - memory.needed_gib
    needed = f"{memory.needed_gib:,.1f} of {memory.capacity_gib:,.1f} GiB"
    if result.fits:
        cached = f"\nthe allocator's cache may take it to {memory.peak_gib:,.1f} GiB" if cache >= 0.1 else ""
        return Text.assemble(("fits", "bold green"), f": needs {needed} a GPU, {gap:,.1f} GiB spare{cached}")
    return Text.assemble(("does not fit", "bold red"), f": needs {needed} a GPU, {gap:,.1f} GiB over")


def _update(optimizer: OptimizerStep) -> tuple[str, str]:
    busy = f"{seconds(optimizer.compute_s)} computing, {seconds(optimizer.communication_s)} communicating"
    return OPTIMIZERS[optimizer.name], f"{seconds(optimizer.time_s)} of each step ({busy})"


def _answers(result: Result) -> list[tuple[str, str | Text]]:
    step, scenario = result.step, result.scenario
    time = Text.assemble(
        (seconds(step.time_s), "bold"),
        f" (80% interval {interval(step)})",
        "" if result.fits else ", if it had the memory",
    )
    rate = f"{figure(step.tokens_per_s_per_gpu)} tokens/s/GPU, {figure(step.model_tflops_per_gpu)} TFLOP/s/GPU"
    rows: list[tuple[str, str | Text]] = [
        ("Memory", _verdict(result)),
        ("Step", time),
        ("Speed", f"{rate}, MFU {step.mfu:.1%} of BF16 peak"),
    ]
    rows.append(_update(result.optimizer))
    if result.run and scenario.training.tokens:
        days = f"{count(scenario.training.tokens)} tokens in {figure(result.run.days)} days with no failures"
        cost = f"{figure(result.run.gpu_hours)} GPU-hours, ${figure(result.run.cost_usd)} at {price(scenario)}"
        rows.append(("Run", f"{days}\n{cost}"))
    return [*rows, ("Bottleneck", result.bottleneck)]


def _breakdowns(result: Result) -> Table:
    table = columns("Time", ">s", ">%", "", "Memory at peak", ">GiB", "")
    step, memory = result.step, result.memory
    times = [
        (TIME_LABELS.get(name, name), f"{value:,.3f}", f"{100 * value / step.time_s:.1f}", bar(value / step.time_s))
        for name, value in step.breakdown_s.items()
        if value > 0
    ]
    sizes = [(name, f"{size:,.1f}", bar(size / memory.peak_gib)) for name, size in memory.breakdown_gib.items()]
    for time, size in zip_longest(times, sizes):
        table.add_row(*(time or ("",) * 4), *(size or ()))
    return table


def _notes(result: Result) -> list[tuple[str, str | Text]]:
    assumed = [key.rpartition(".")[2] for key in result.scenario.about.assumed]
    warnings = [("Warning", Text(warning, style="yellow")) for warning in result.warnings]
    return [*([("Assumed", ", ".join(assumed))] if assumed else []), *warnings]


def _advice(result: Result, advice: list[Advice] | None) -> list[tuple[str, str | Text]]:
    if advice is None:
        return []
    if result.fits:
        lines = [f"{one.gain:+.1%} with {one.text}" for one in advice]
        return [("Advice", "\n".join(lines) or "No single change that was tried helps. `planner search` tries more.")]
    lines = [f"{one.text}: {one.result.memory.needed_gib:,.1f} GiB, {one.gain:+.1%} in speed" for one in advice]
    return [("To fit", "\n".join(lines) or "No few changes would do. Try `planner search` or `planner size`.")]


def kernel_shares(step: Step) -> str:
    total = sum(step.kernels_s.values())
    kernels = sorted(step.kernels_s.items(), key=lambda item: -item[1])
    return ", ".join(f"{KERNEL_LABELS[kind]} {value / total:.0%}" for kind, value in kernels if value)


def run_screen(result: Result, advice: list[Advice] | None = None) -> RenderableType:
    top = labelled([*_job(result), ("", ""), *_answers(result), *_advice(result, advice)])
    bottom = labelled([("Kernels".ljust(10), kernel_shares(result.step)), *_notes(result)])
    return Group(_heading(result), top, "", _breakdowns(result), "", bottom)


def optimizer_screen(result: Result) -> RenderableType:
    optimizer, settings = result.optimizer, result.scenario.optimizer
    rows = [*_job(result)[:1], _update(optimizer)]
    if optimizer.name != "muon":
        hint = "This scenario uses AdamW. Add --set optimizer.name=muon to plan Muon."
        return Group(_heading(result), labelled(rows), "", hint)
    method = f"{settings.distribution}, {plural(settings.in_flight, 'task')} in flight"
    rows.append(("Method", f"{method}; {settings.ns_steps} steps of {settings.ns_variant} Newton-Schulz"))
    if optimizer.expert_ns_flops:
        rows.append(("Experts", f"{flops(optimizer.expert_ns_flops)} of Newton-Schulz for one copy"))
    sent = f"{data(optimizer.all_to_all_bytes_per_gpu)} from the busiest GPU"
    rows.append(("All-to-all", f"{sent}, {data(optimizer.expert_all_to_all_bytes_per_gpu)} of it for experts"))
    rows += [] if result.fits else [("Memory", _verdict(result))]
    table = columns("Weights", "Shape", ">Matrices", ">Owned", ">Tasks", ">Work", ">Time", ">Sent")
    for m in optimizer.matrices:
        counts = (f"{number:,}" for number in (m.count, m.owned, m.tasks))
        table.add_row(
            m.weights,
            f"{m.rows}×{m.columns}",
            *counts,
            flops(m.ns_flops_per_gpu),
            seconds(m.ns_s),
            data(m.sent_bytes_per_gpu),
        )
    legend = (
        "Matrices are those of one shard group; the other columns are for its busiest GPU. Time is Newton-Schulz "
        "alone, before transfers take their SMs. Momentum, updates and clipping are the rest of the computing."
    )
    notes = [labelled(_notes(result))] if _notes(result) else []
    return Group(_heading(result), labelled(rows), "", table, "", Text(legend, style="dim"), *notes)
