"""The screens of `planner run` and `planner muon`: one training step, and its optimizer step."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.sim.result import OptimizerStep, Result, Step
from planner.studies.step.advice_result import Advice
from planner.views.format.leads import chance, measured_gains, speed_interval
from planner.views.format.phrases import gpus_and_system, interval, model_size, needed_memory, only_host_is_full, price
from planner.views.format.settings import parallelism_text, value_text
from planner.views.format.text import (
    BLANK_ROW,
    LabelledRow,
    Rows,
    bar,
    bold,
    columns,
    count,
    data,
    figure,
    fit_verdict,
    flops,
    labelled,
    plural,
    seconds,
    side_by_side,
    warning_row,
)

TIME_LABELS = {axis: f"exposed {axis}" for axis in ("tp", "cp", "ep", "pp", "dp", "offload")}
TIME_LABELS["slowest_gpu"] = "slowest GPU"
KERNEL_LABELS = {
    "gemm": "dense GEMMs",
    "experts": "experts",
    "attention": "attention",
    "memory_bound": "memory-bound",
}
OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW"}
MIN_CACHE_GIB = 0.1  # the allocator's cache is mentioned from this size on
MATRICES_LEGEND = (
    "Matrices are those of one shard group; the other columns are for its busiest GPU. Time is Newton-Schulz "
    "alone, before transfers take their SMs. Momentum, updates and clipping are the rest of the computing."
)


def run_screen(result: Result, advice: list[Advice] | None = None) -> RenderableType:
    """One step. `advice` is None if none was asked for, and empty if none was found."""
    rows = [
        _layout_row(result),
        _batch_row(result),
        *_finetuning_rows(result),
        BLANK_ROW,
        _memory_row(result),
        _step_row(result),
        _speed_row(result.step),
        _optimizer_row(result.optimizer),
        *_whole_run_rows(result),
        ("Bottleneck", result.bottleneck),
    ]
    if advice is not None:
        rows.append(_advice_row(result, advice))
        rows += [("Measured", text) for text in measured_gains(advice)]
    # Padded to the longest label above, so that the two tables line up.
    kernels_row = ("Kernels".ljust(len("Bottleneck")), kernel_shares(result.step))
    return Group(
        _heading(result),
        labelled(rows),
        "",
        _breakdowns(result),
        "",
        labelled([kernels_row, ("Evidence", nearest_runs_text(result)), *_note_rows(result)]),
    )


def optimizer_screen(result: Result) -> RenderableType:
    """The optimizer step, with Muon's work for each shape of matrix."""
    rows = [_layout_row(result), _optimizer_row(result.optimizer)]
    if result.optimizer.name != "muon":
        hint = "This scenario uses AdamW. Add --set optimizer.name=muon to plan Muon."
        return Group(_heading(result), labelled(rows), "", hint)

    rows += _muon_rows(result)
    if not result.fits:
        rows.append(_memory_row(result))
    parts: list[RenderableType] = [
        _heading(result),
        labelled(rows),
        "",
        _matrices_table(result.optimizer),
        "",
        Text(MATRICES_LEGEND, style="dim"),
    ]
    notes = _note_rows(result)
    if notes:
        parts.append(labelled(notes))
    return Group(*parts)


def kernel_shares(step: Step) -> str:
    """Each kind of kernel's share of the kernel time, largest first."""
    total_s = sum(step.kernels_s.values())
    shares = []
    for kind, time_s in sorted(step.kernels_s.items(), key=lambda item: -item[1]):
        if time_s:
            shares.append(f"{KERNEL_LABELS[kind]} {time_s / total_s:.0%}")
    return ", ".join(shares)


def nearest_runs_text(result: Result) -> str:
    """The evidence, but for what is unmeasured, which is among the warnings."""
    errors = ", ".join(f"{run.error:+.0%} on {run.id}" for run in result.evidence.nearest)
    text = f"error on the nearest published runs: {errors}"
    if result.evidence.thin:
        text += f". Thinly measured: {thin_support_text(result)}"
    return text


def thin_support_text(result: Result) -> str:
    return "; ".join(
        f"{each.what} ({plural(each.runs, 'run')} of {plural(each.sources, 'source')}, error {each.error:.0%})"
        for each in result.evidence.thin
    )


def _heading(result: Result) -> Text:
    return bold(f"{result.model.name} ({model_size(result)}) on {gpus_and_system(result.scenario)}")


def _layout_row(result: Result) -> LabelledRow:
    mesh = result.mesh
    parallelism = f"{parallelism_text(result)} (smallest mesh: {plural(mesh.min_gpus, 'GPU')})"
    shards = f"dense {mesh.dense_shard:,} wide × {plural(mesh.dense_replicas, 'replica')}"
    if result.model.routed_expert_params:
        shards += f", experts {mesh.expert_shard:,} wide × {plural(mesh.expert_replicas, 'replica')}"
    return "Layout", f"{parallelism}\n{result.scenario.layout.sharding}: {shards}"


def _batch_row(result: Result) -> LabelledRow:
    training = result.scenario.training
    phrases = [
        f"{training.global_batch:,} × {training.seq_len:,} tokens",
        f"{plural(result.mesh.microbatches, 'microbatch')} of {training.micro_batch}",
        training.precision,
        f"recompute {value_text(training.recompute)}",
    ]
    return "Batch", "; ".join(phrases)


def _finetuning_rows(result: Result) -> Rows:
    training = result.scenario.training
    rows: Rows = []
    if training.lora_rank:
        adapters = f"rank {training.lora_rank} on {', '.join(training.lora_targets)}"
        trained = f"{count(result.model.trained_params)} parameters are trained"
        rows.append(("LoRA", f"{adapters}; {trained}, and the rest frozen in {training.frozen_dtype}"))
    if training.offload:
        share = f" ({training.offload_fraction:.0%})" if training.offload_fraction < 1 else ""
        rows.append(("Offload", ", ".join(training.offload) + share))
    return rows


def _memory_row(result: Result) -> LabelledRow:
    """What does not fit comes first."""
    memory = result.memory
    margin_gib = abs(memory.capacity_gib - memory.needed_gib)
    on_gpu = f"{memory.needed_gib:,.1f} of {memory.capacity_gib:,.1f} GiB a GPU"
    if memory.fits_gpu:
        on_gpu += f", {margin_gib:,.1f} GiB spare"
        if memory.peak_gib - memory.needed_gib >= MIN_CACHE_GIB:
            on_gpu += f"\nthe allocator's cache may take it to {memory.peak_gib:,.1f} GiB"
    else:
        on_gpu += f", {margin_gib:,.1f} GiB over"
    in_host = f"in the host, {memory.host_gib:,.1f} of a GPU's share of {memory.host_capacity_gib:,.1f} GiB"
    if not memory.fits_host:
        in_host += f", {memory.host_gib - memory.host_capacity_gib:,.1f} GiB over"
    if only_host_is_full(memory):
        details = f"{in_host}\nthe rest needs {on_gpu}"
    else:
        details = f"needs {on_gpu}\n{in_host}" if memory.host_gib else f"needs {on_gpu}"
    return "Memory", Text.assemble(fit_verdict(result.fits), f": {details}")


def _step_row(result: Result) -> LabelledRow:
    text = Text.assemble((seconds(result.step.time_s), "bold"), f" (80% interval {interval(result.step)})")
    if not result.fits:
        text.append(", if it had the memory")
    return "Step", text


def _speed_row(step: Step) -> LabelledRow:
    phrases = [
        f"{figure(step.tokens_per_s_per_gpu)} tokens/s/GPU",
        f"{figure(step.model_tflops_per_gpu)} TFLOP/s/GPU",
        f"MFU {step.mfu:.1%} of BF16 peak",
    ]
    return "Speed", ", ".join(phrases)


def _optimizer_row(optimizer: OptimizerStep) -> LabelledRow:
    busy = f"{seconds(optimizer.compute_s)} computing, {seconds(optimizer.communication_s)} communicating"
    return OPTIMIZERS[optimizer.name], f"{seconds(optimizer.time_s)} of each step ({busy})"


def _whole_run_rows(result: Result) -> Rows:
    """The days and cost of the whole run, if the scenario gives its tokens."""
    run = result.run
    tokens = result.scenario.training.tokens
    if not run or not tokens:
        return []
    days = f"{count(tokens)} tokens in {figure(run.days)} days with no failures"
    cost = f"{figure(run.gpu_hours)} GPU-hours, ${figure(run.cost_usd)} at {price(result.scenario)}"
    return [("Run", f"{days}\n{cost}")]


def _advice_row(result: Result, advice: list[Advice]) -> LabelledRow:
    if result.fits:
        if not advice:
            return "Advice", "No single change that was tried helps. `planner search` tries more."
        lines = [
            f"{option.gain:+.1%} with {option.text} ({speed_interval(option.lead)}; {chance(option.chance_faster)})"
            for option in advice
        ]
        return "Advice", "\n".join([*lines, "in brackets: the 80% interval; the chance of being faster"])
    lines = []
    for option in advice:
        speed = f"{option.gain:+.1%} in speed (80% interval {speed_interval(option.lead)})"
        lines.append(f"{option.text}: {needed_memory(option.result.memory)}, {speed}")
    return "To fit", "\n".join(lines) or "No few changes would do. Try `planner search` or `planner size`."


def _note_rows(result: Result) -> Rows:
    rows: Rows = []
    assumed = [key.rpartition(".")[2] for key in result.scenario.about.assumed]
    if assumed:
        rows.append(("Assumed", ", ".join(assumed)))
    rows += map(warning_row, result.warnings)
    return rows


def _breakdowns(result: Result) -> Table:
    """Where the step's time goes, beside what the memory holds at its peak."""
    step_s = result.step.time_s
    time_rows = []
    for name, time_s in result.step.breakdown_s.items():
        if time_s > 0:
            label = TIME_LABELS.get(name, name)
            percent = 100 * time_s / step_s
            time_rows.append((label, f"{time_s:,.3f}", f"{percent:.1f}", bar(time_s / step_s)))
    memory_rows = []
    for name, gib in result.memory.breakdown_gib.items():
        memory_rows.append((name, f"{gib:,.1f}", bar(gib / result.memory.peak_gib)))
    return side_by_side(("Time", ">s", ">%", ""), time_rows, ("Memory at peak", ">GiB", ""), memory_rows)


def _muon_rows(result: Result) -> Rows:
    optimizer = result.optimizer
    settings = result.scenario.optimizer
    distribution = f"{settings.distribution}, {plural(settings.in_flight, 'task')} in flight"
    iteration = f"{settings.ns_steps} steps of {settings.ns_variant} Newton-Schulz"
    rows: Rows = [("Method", f"{distribution}; {iteration}")]
    if optimizer.expert_ns_flops:
        rows.append(("Experts", f"{flops(optimizer.expert_ns_flops)} of Newton-Schulz for one copy"))
    sent = data(optimizer.all_to_all_bytes_per_gpu)
    sent_for_experts = data(optimizer.expert_all_to_all_bytes_per_gpu)
    rows.append(("All-to-all", f"{sent} from the busiest GPU, {sent_for_experts} of it for experts"))
    return rows


def _matrices_table(optimizer: OptimizerStep) -> Table:
    table = columns("Weights", "Shape", ">Matrices", ">Owned", ">Tasks", ">Work", ">Time", ">Sent")
    for matrices in optimizer.matrices:
        table.add_row(
            matrices.weights,
            f"{matrices.rows}×{matrices.columns}",
            f"{matrices.count:,}",
            f"{matrices.owned:,}",
            f"{matrices.tasks:,}",
            flops(matrices.ns_flops_per_gpu),
            seconds(matrices.ns_s),
            data(matrices.sent_bytes_per_gpu),
        )
    return table
