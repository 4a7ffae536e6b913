"""A finished `Launch` as a file for its framework, under a header that says what it launches and what it leaves out."""

import json
import re
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from planner.files.errors import shown
from planner.files.read import plain
from planner.sim.result import Result
from planner.spec.scenario import FORMAT
from planner.studies.frameworks.footer import footer
from planner.studies.frameworks.launch import NUMERICS_KEYS, Launch
from planner.studies.frameworks.script import profile_notes
from planner.studies.frameworks.targets import TARGETS
from planner.views.format.phrases import interval, only_host_is_full
from planner.views.format.text import seconds

COMMENT_WIDTH = 78
NOTICEABLY_SLOWER = 0.005  # the least that the table shows as +1%


@dataclass(frozen=True)
class Export:
    """A launch script, and the parts of its header that are also shown by themselves."""

    filename: str
    text: str
    """The whole file."""
    summary: str
    """What the framework cannot express, how the file compares with the user's plan, and the warnings."""
    notes: tuple[str, ...]
    """What the file leaves to the user."""
    warnings: tuple[str, ...]
    """Those of the file's result, and then any that only the user's plan has."""
    launch: Launch = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner export --json` prints them. `nearest` is null if nothing had to change."""
        launch = self.launch
        unsupported = []
        for part in launch.unsupported:
            unsupported.append({"key": part.key, "value": plain(part.value), "reason": part.reason})
        nearest = None
        if launch.settings:
            nearest = {"set": plain(launch.settings), "result": launch.nearest.to_dict()}
        return {
            "format": FORMAT,
            "to": launch.to,
            "version": TARGETS[launch.to].version,
            "filename": self.filename,
            "text": self.text,
            "gaps": unsupported,
            "notes": list(self.notes),
            "warnings": list(self.warnings),
            "fits": launch.nearest.fits,
            "result": launch.original.to_dict(),
            "nearest": nearest,
        }


def render_export(launch: Launch) -> Export:
    """Write a launch as its framework's script. Nothing is simulated."""
    target = TARGETS[launch.to]
    scenario = launch.original.scenario
    cluster = f"{scenario.cluster.gpus:,} x {scenario.cluster.system_name}"
    warnings = _warnings(launch)
    summary = _unsupported_lines(launch, target.title) + _comparison_lines(launch)
    if verdicts := [line for verdict in _verdicts(launch) for line in _wrapped(verdict)]:
        summary += ["", *verdicts]
    summary += _listed("Warnings:", warnings)
    notes = (*target.notes(launch.job), *profile_notes(launch.job))

    header = _wrapped(f"moe-planner: {scenario.model.name} on {cluster}, for {target.title}.")
    header += ["", *summary, *_listed("Not set here:", notes)]
    comments = "".join(f"# {line}".rstrip() + "\n" for line in header)
    return Export(
        filename=target.filename,
        text=target.text(launch.job, comments) + footer(launch.job, launch.to),
        summary="\n".join(summary),
        notes=notes,
        warnings=warnings,
        launch=launch,
    )


def _wrapped(text: str, bullet: str = "") -> list[str]:
    """Lines that are safe in a comment, whatever characters a user's names hold."""
    text = "".join(character if character.isprintable() else " " for character in text)
    # Python would read "coding:" in a comment as a declaration of the file's encoding.
    text = re.sub(r"coding(?=[:=])", "coding ", text)
    return textwrap.wrap(
        text,
        COMMENT_WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_on_hyphens=False,
    )


def _listed(heading: str, items: tuple[str, ...]) -> list[str]:
    if not items:
        return []
    return ["", heading, *(line for item in items for line in _wrapped(item, bullet="- "))]


def _unsupported_lines(launch: Launch, framework_title: str) -> list[str]:
    if not launch.unsupported:
        return []
    lines = [f"{framework_title} cannot express:"]
    for part in launch.unsupported:
        lines += _wrapped(f"{part.key} = {shown(part.value)}: {part.reason}.", bullet="- ")
    lines.append("")
    return lines


def _comparison_lines(launch: Launch) -> list[str]:
    """The settings in which the file differs from the user's plan, and the step time and memory of both."""
    heading = _table_row(label="", step="step", bounds="80% interval", change="", memory="memory a GPU")
    if not launch.settings:
        return [heading, _result_row("this file", launch.original)]

    if any(part.ways_out for part in launch.unsupported):
        lines = ["This file launches the nearest plan that it can:"]
    else:
        lines = ["This file launches the plan on that stack:"]
    for key, value in launch.settings.items():
        lines.append(_setting_line(key, value))

    lines += [
        "",
        heading,
        _result_row("your plan", launch.original),
        _result_row("this file", launch.nearest, change=f"{launch.slowdown:+z.0%}"),
    ]
    if launch.same_attention:
        kernel = launch.same_attention.scenario.stack.attention
        step = seconds(launch.same_attention.step.time_s)
        lines.append(f"With attention at {kernel}'s rate, this file's step would take {step}.")
    return lines


def _setting_line(key: str, value: object) -> str:
    """An override as `planner run` takes it."""
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"))
    line = "  --set " + shlex.quote(f"{key}={value}")
    if key in (*NUMERICS_KEYS, "optimizer.master_dtype"):
        line += "  (changes the numerics)"
    elif key.startswith("model."):
        line += "  (changes the model)"
    return line


def _result_row(label: str, result: Result, change: str = "") -> str:
    verdict = "fits" if result.fits else "DOES NOT FIT"
    if only_host_is_full(result.memory):
        verdict = "HOST FULL"
    return _table_row(
        label=label,
        step=seconds(result.step.time_s),
        bounds=interval(result.step),
        change=change,
        memory=f"{result.memory.needed_gib:,.0f} of {result.memory.capacity_gib:,.0f} GiB, {verdict}",
    )


def _table_row(label: str, step: str, bounds: str, change: str, memory: str) -> str:
    return f"{label:9}  {step:>8}  {bounds:17}  {change:>5}  {memory}"


def _verdicts(launch: Launch) -> Iterator[str]:
    """What would go wrong if the file were launched as it is, and where to find a better one."""
    if any(not part.ways_out for part in launch.unsupported):
        yield "THIS FILE DOES NOT RUN until you name a model of your own in it. The figures assume that you do."
    elif any(key.startswith("model.") for key in launch.settings):
        yield "THIS FILE BUILDS ANOTHER MODEL than yours. Its figures are those of the model that it builds."

    search = f"planner search --for {launch.to}"
    can_search = not any(part.key.partition(".")[0] == "model" for part in launch.unsupported)
    if not launch.nearest.fits:
        memory = launch.nearest.memory
        kind = "HOST MEMORY" if only_host_is_full(memory) else "MEMORY"
        yield f"THIS FILE WOULD RUN OUT OF {kind}, by {memory.over_gib:,.1f} GiB a GPU."
        if can_search:
            yield f"`{search}` looks for a layout that fits."
    elif launch.slowdown >= NOTICEABLY_SLOWER and can_search:
        yield f"`{search}` may find a faster layout than this one."


def _warnings(launch: Launch) -> tuple[str, ...]:
    of_file = launch.nearest.warnings
    only_of_plan = [warning for warning in launch.original.warnings if warning not in of_file]
    return (*of_file, *(f"Of your plan only: {warning}" for warning in only_of_plan))
