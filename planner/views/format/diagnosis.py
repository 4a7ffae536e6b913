"""A diagnosis in words, for its screen and its page."""

import json
import shlex

from planner.studies.diagnosis.result import Cause, Diagnosis, LinkGap, Parts, RunGap, TraceGap
from planner.studies.step.advice_result import Advice, Changes
from planner.views.format.leads import chance, change, speed_interval
from planner.views.format.text import PlainRows, plural, seconds

PART_NAMES = {
    "gemm": "GEMM",
    "attention": "attention",
    "memory_bound": "memory-bound",
    "communication": "exposed communication",
    "idle": "idle",
    "unclassed": "unclassed",
}
RUN_HEADERS = ("Run", ">Measured", ">Predicted", ">80% interval", ">Gap")
CLEAR_ODDS = 3  # the first cause stands out if it is this much likelier than the second
KERNEL_NAME_LENGTH = 60


def verdict(found: Diagnosis) -> str:
    """Whether the gap is more than our own error."""
    if found.chance_own_error is None:
        return "There is no step time to explain. Add the run's script and log, or its scenario."
    own_error = f"The chance that our error is all there is to it is {chance(found.chance_own_error)}."
    match found.verdict:
        case "slower":
            return f"Slower than predicted, by more than our own error. {own_error}"
        case "mixed":
            return f"Some runs are slower than predicted and some faster, by more than our own error. {own_error}"
        case "faster":
            return (
                "Faster than predicted, beyond our 80% interval. No fault does that: check the GPUs, the batch and "
                "the length, and then run `planner calibrate`."
            )
    if all(run.inside_interval for run in found.runs):
        return "As predicted: the gap is within our own error."
    return f"As predicted: the gap leaves our 80% interval, as that of one healthy run in five does. {own_error}"


def run_cells(run: RunGap) -> list[str]:
    step = run.result.step
    interval = f"{seconds(step.time_low_s)} to {seconds(step.time_high_s)}"
    return [run.id, seconds(run.measured_s), seconds(run.predicted_s), interval, change(run.ratio)]


def separation(found: Diagnosis) -> str:
    """How far the evidence tells the causes apart. It is empty if there is nothing to warn of."""
    rivals = [cause for cause in found.causes if not cause.is_stated]
    if not rivals:
        return ""
    if (found.chance_other or 0) > rivals[0].chance:
        return (
            f"No one cause fits all the runs (a chance of {chance(found.chance_other or 0)}): there may be several, "
            "or one that we do not model. These come nearest."
        )
    if len(found.runs) == 1 and not found.links and not any(trace.run for trace in found.traces):
        return (
            "One step time cannot separate the causes, so their order is mostly our prior. Time two more layouts, "
            "such as another micro-batch and another EP, TP or sharding, or make a check below."
        )
    if len(rivals) > 1 and rivals[0].chance < CLEAR_ODDS * rivals[1].chance:
        return f"These measurements cannot tell {rivals[0].cause} from {rivals[1].cause}. Their checks can."
    return ""


def cause_chance(cause: Cause) -> str:
    return "stated" if cause.is_stated else chance(cause.chance)


def cause_title(number: int, cause: Cause) -> str:
    return f"{number}. {cause.cause} ({cause_chance(cause)}): {cause.size}"


def set_options(changes: Changes) -> str:
    """As they would be typed. With these separators, JSON is TOML."""
    words = []
    for key, value in changes.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", "="))
        words.append("--set " + shlex.quote(f"{key}={text}"))
    return " ".join(words)


def cause_rows(found: Diagnosis, cause: Cause) -> PlainRows:
    gives = ", ".join(seconds(effect.predicted_s) for effect in cause.runs)
    on_run = f" for {cause.run}" if len(found.runs) > 1 else ""
    is_for_all = all(effect.changes == cause.changes for effect in cause.runs)
    return [
        *(("Or", other) for other in cause.alternatives),
        ("Reproduce", set_options(cause.changes) + ("" if is_for_all else f" ({on_run.strip()})")),
        ("Gives", gives),
        ("Check", cause.check),
        ("Fix", f"{cause.fix} Throughput{on_run}: {change(1 + cause.gain)}."),
    ]


def advice_heading(found: Diagnosis) -> str:
    heading = f"Changes to {found.focus}"
    rivals = [cause for cause in found.causes if not cause.is_stated]
    if rivals:
        return f"{heading}, if the cause is {rivals[0].cause} and stays"
    return heading


def advice_text(advice: Advice) -> str:
    return f"{change(1 + advice.gain)} with {advice.text} (80% interval {speed_interval(advice.lead)})"


def link_row(link: LinkGap) -> tuple[str, str]:
    where = "Inside a node" if link.link == "nvlink" else "Between nodes"
    return where, f"nccl-tests reach {link.speed:.0%} of the rate that we expect, in {plural(link.timings, 'timing')}."


def trace_title(gap: TraceGap) -> str:
    trace = gap.trace
    facts = [] if trace.rank is None else [f"rank {trace.rank}"]
    facts.append(f"the mean of {plural(trace.steps, 'step')}" if trace.steps > 1 else "one step")
    if not trace.steps:
        facts[-1] = "scaled to the run's step" if gap.run else "the whole trace"
    if gap.run and gap.run != trace.file:
        facts.append(f"against {gap.run}")
    return f"{trace.file}: {', '.join(facts)}"


def trace_headers(gap: TraceGap) -> list[str]:
    return ["Part", ">Traced", ">Share", *([">Predicted", ">Gap"] if gap.predicted_s else [])]


def trace_cells(gap: TraceGap) -> list[list[str]]:
    trace = gap.trace
    names = [*(PART_NAMES[name] for name in Parts._fields), "step"]
    measured = [*trace.parts_s, trace.step_s]
    rows = [
        [name, seconds(time_s), f"{time_s / trace.step_s:.0%}"] for name, time_s in zip(names, measured, strict=True)
    ]
    if gap.predicted_s:
        for row, time_s, ours_s in zip(rows, measured, [*gap.predicted_s, sum(gap.predicted_s)], strict=True):
            row += [seconds(ours_s), ("+" if time_s >= ours_s else "-") + seconds(abs(time_s - ours_s))]
    return rows


def unclassed_text(gap: TraceGap) -> str:
    trace = gap.trace
    if not trace.unclassed_kernels:
        return "Every kernel has a class."
    longest = trace.unclassed_kernels[0].removeprefix("void ").partition("(")[0][:KERNEL_NAME_LENGTH]
    return f"{trace.unclassed_share:.1%} of the kernels' time has no class. The longest is {longest}"
