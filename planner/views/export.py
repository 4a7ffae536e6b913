"""A finished `Launch` as a file for its framework, under a header that says what it launches and what it leaves out."""

import json
import re
import shlex
import textwrap
from dataclasses import dataclass, field
from typing import Any

from planner.files.errors import shown
from planner.files.read import plain
from planner.sim.diagnostics import unused_keys, warnings
from planner.sim.result import Result
from planner.spec.scenario import FORMAT
from planner.studies.frameworks.launch import NUMERICS_KEYS, Launch
from planner.studies.frameworks.targets import TARGETS
from planner.views.format.phrases import interval
from planner.views.format.text import seconds

COMMENT_WIDTH = 78


@dataclass(frozen=True)
class Export:
    """A launch script, and the parts of its header that are also shown by themselves."""

    filename: str
    text: str
    """The whole file."""
    summary: str
    """What the framework cannot express, and how the file compares with the user's plan."""
    notes: tuple[str, ...]
    """What the file leaves to the user."""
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
            "result": launch.original.to_dict(),
            "nearest": nearest,
        }


def render_export(launch: Launch) -> Export:
    """Write a launch as its framework's script. Nothing is simulated."""
    target = TARGETS[launch.to]
    scenario = launch.original.scenario
    cluster = f"{scenario.cluster.gpus:,} x {scenario.cluster.system_name}"
    summary = _unsupported_lines(launch, target.title) + _comparison_lines(launch)
    notes = (*target.notes(launch.job), *_unused_key_notes(launch))

    header = _wrapped(f"moe-planner: {scenario.model.name} on {cluster}, for {target.title}.")
    header += ["", *summary, "", "Not set here:"]
    for note in notes:
        header += _wrapped(note, bullet="- ")
    comments = "".join(f"# {line}".rstrip() + "\n" for line in header)
    return Export(
        filename=target.filename,
        text=target.text(launch.job, comments),
        summary="\n".join(summary),
        notes=notes,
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

    slowdown = launch.nearest.step.time_s / launch.original.step.time_s - 1
    lines += [
        "",
        heading,
        _result_row("your plan", launch.original),
        _result_row("this file", launch.nearest, change=f"{slowdown:+.0%}"),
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
    if key in NUMERICS_KEYS:
        line += "  (changes the numerics)"
    return line


def _result_row(label: str, result: Result, change: str = "") -> str:
    verdict = "fits" if result.fits else "DOES NOT FIT"
    return _table_row(
        label=label,
        step=seconds(result.step.time_s),
        bounds=interval(result.step),
        change=change,
        memory=f"{result.memory.needed_gib:,.0f} of {result.memory.capacity_gib:,.0f} GiB, {verdict}",
    )


def _table_row(label: str, step: str, bounds: str, change: str, memory: str) -> str:
    return f"{label:9}  {step:>8}  {bounds:17}  {change:>5}  {memory}"


def _unused_key_notes(launch: Launch) -> list[str]:
    """Keys that do nothing in this plan, or that no launch could set."""
    notes = [*unused_keys.warnings(launch.job), *warnings.for_other_commands(launch.original.scenario)]
    if launch.job.scenario.simulation.unfolded:
        notes.append("The [simulation] table describes your cluster's faults.")
    return notes
