"""An imported run: its screen, and its scenario file."""

from pathlib import PurePath

import tomli_w
from rich.console import Group, RenderableType

from planner.spec.scenario import FORMAT, split_by
from planner.studies.importing.result import ImportedRun
from planner.views.format.text import Rows, bold, labelled, plural, seconds, visible


def import_screen(run: ImportedRun) -> RenderableType:
    scenario = run.scenario
    model, training, layout = scenario.model, scenario.training, scenario.layout
    degrees = " ".join(f"{axis}={degree}" for axis, degree in split_by(vars(layout)).items())
    recompute = training.recompute if isinstance(training.recompute, str) else ", ".join(training.recompute)
    experts = f", top {model.top_k} of {model.experts} experts" if model.experts else ""
    lora = f"rank {training.lora_rank} on {', '.join(training.lora_targets)}; frozen weights in {training.frozen_dtype}"
    offload = f"{training.offload_fraction:.0%} of the {' and the '.join(training.offload)}"
    rows = _listed("Read", [f"{PurePath(name).name}: {kind}" for name, kind in run.files.items()])
    rows += [
        ("Model", f"{plural(model.layers, 'layer')} of width {model.hidden:,}{experts}; vocabulary {model.vocab:,}"),
        ("Layout", f"{degrees or 'data parallel'}; {layout.sharding}"),
        (
            "Batch",
            f"{training.global_batch:,} × {training.seq_len:,} tokens; microbatches of {training.micro_batch}; "
            f"{training.precision}; recompute {recompute}",
        ),
        *_listed("LoRA", [lora] if training.lora_rank else []),
        *_listed("Offload", [offload] if training.offload else []),
        *_listed("Measured", _measured(run)),
        *_listed("Differs", list(run.differences)),
        *_listed("Assumed", [f"{_with_value(run, key)}: {reason}" for key, reason in run.assumed.items()]),
        *_listed("Unmodelled", list(run.unmodelled)),
        *_listed("Notes", list(run.notes)),
    ]
    title = f"{model.name} on {scenario.cluster.gpus:,} × {scenario.cluster.system_name}, with {run.framework}"
    return Group(bold(title), labelled(rows))


def _listed(label: str, lines: list[str]) -> Rows:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _with_value(run: ImportedRun, key: str) -> str:
    section, _, name = key.partition(".")
    table = run.written.get(section)
    value = table.get(name) if isinstance(table, dict) else None
    return key if value is None else f"{key} = {value}"


def _measured(run: ImportedRun) -> list[str]:
    lines = []
    if timing := run.timing:
        spread = f"; 80% of them take {seconds(timing.low_s)} to {seconds(timing.high_s)}" if timing.reports > 1 else ""
        steps = f"{plural(timing.reports, 'report')} up to step {timing.last_step:,}"
        lines.append(f"{seconds(timing.median_s)} a step, the median of {steps}{spread}")
    peaks = [f"{gib:.1f} GiB {key.removesuffix('_gib')}" for key, gib in run.measured.items() if key.endswith("_gib")]
    if peaks:
        lines.append(f"at the peak, {' and '.join(peaks)}")
    if run.measured.get("fits") is False:
        lines.append("out of memory")
    return lines


def remarks(run: ImportedRun) -> list[str]:
    """What a command that takes launch files in place of a scenario has to say of them."""
    return [
        *(f"Measured: {line}." for line in _measured(run)),
        *(f"{difference}." for difference in run.differences),
        *(f"Not modelled: {setting}." for setting in run.unmodelled),
        *run.notes,
    ]


def scenario_file(run: ImportedRun) -> str:
    lines = [f"Imported from {', '.join(PurePath(name).name for name in run.files)}.", *remarks(run)]
    comments = "".join(f"# {' '.join(visible(line).split())}\n" for line in lines)
    return f"{comments}\n{tomli_w.dumps({'format': FORMAT} | run.written)}"
