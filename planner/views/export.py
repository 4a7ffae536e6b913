"""Launch settings: a file for the target, headed by what it launches and what it leaves out."""

import json
import re
import shlex
import textwrap
from dataclasses import dataclass, field
from typing import Any

from planner.files.errors import shown
from planner.files.read import plain
from planner.sim.diagnostics import unused_keys
from planner.sim.diagnostics import warnings as remarks
from planner.sim.result import Result
from planner.spec.scenario import FORMAT, Scenario
from planner.studies.frameworks.launch import NUMERICS, Launch
from planner.studies.frameworks.megatron import script as export_megatron
from planner.studies.frameworks.nearest_plan import launch
from planner.studies.frameworks.pytorch import script as export_pytorch
from planner.studies.frameworks.script import ExportTarget
from planner.studies.frameworks.torchtitan import script as export_torchtitan
from planner.views.format.phrases import interval
from planner.views.format.text import seconds

TARGETS: dict[str, ExportTarget] = {
    "torchtitan": export_torchtitan.TARGET,
    "megatron": export_megatron.TARGET,
    "pytorch": export_pytorch.TARGET,
}
WIDTH = 78


@dataclass(frozen=True)
class Export:
    """`text` is the file. `summary` is the part of its header that compares it with the plan."""

    to: str
    filename: str
    text: str
    summary: str
    notes: tuple[str, ...]
    _launch: Launch = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner export --json` prints them. `nearest` is null if nothing had to change."""
        made = self._launch
        return {
            "format": FORMAT,
            "to": self.to,
            "version": TARGETS[self.to].version,
            "filename": self.filename,
            "text": self.text,
            "gaps": [{"key": gap.key, "value": plain(gap.value), "reason": gap.reason} for gap in made.gaps],
            "notes": list(self.notes),
            "result": made.original.to_dict(),
            "nearest": {"set": plain(made.settings), "result": made.nearest.to_dict()} if made.settings else None,
        }


def export(scenario: Scenario, to: str) -> Export:
    """The launch settings of a scenario from `planner.load`, for torchtitan, megatron or pytorch."""
    if not isinstance(scenario, Scenario):
        raise TypeError(f"export takes what planner.load returns, not {type(scenario).__name__}")
    made = launch(scenario, to)
    target = TARGETS[to]
    summary, notes = _summary(made, target), (*target.notes(made.job), *_notes(made))
    where = f"{scenario.cluster.gpus:,} x {scenario.cluster.system_name}"
    header = [
        *_wrapped(f"moe-planner: {scenario.model.name} on {where}, for {target.title}."),
        "",
        *summary,
        "",
        "Not set here:",
        *(line for note in notes for line in _wrapped(note, "- ")),
    ]
    comments = "".join(f"# {line}".rstrip() + "\n" for line in header)
    return Export(to, target.filename, target.text(made.job, comments), "\n".join(summary), notes, made)


def _wrapped(text: str, lead: str = "") -> list[str]:
    """Lines that are safe in a comment, whatever a user's names hold."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    text = re.sub(r"coding(?=[:=])", "coding ", text)  # or Python would take what follows for the file's encoding
    indents = {"initial_indent": lead, "subsequent_indent": " " * len(lead)}
    return textwrap.wrap(text, WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _summary(made: Launch, target: ExportTarget) -> list[str]:
    lines = [f"{target.title} cannot express:"] if made.gaps else []
    for gap in made.gaps:
        lines += _wrapped(f"{gap.key} = {shown(gap.value)}: {gap.reason}.", "- ")
    lines += [""] * bool(lines)
    if not made.settings:
        return [*lines, *_table({"this file": made.original})]
    closed = any(gap.ways_out for gap in made.gaps)
    lines.append(f"This file launches {'the nearest plan that it can' if closed else 'the plan on that stack'}:")
    for key, value in made.settings.items():
        word = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        lines.append(f"  --set {shlex.quote(f'{key}={word}')}" + "  (changes the numerics)" * (key in NUMERICS))
    lines += ["", *_table({"your plan": made.original, "this file": made.nearest})]
    if kept := made.same_attention:
        kernel = kept.scenario.stack.attention
        lines.append(f"With attention at {kernel}'s rate, this file's step would take {seconds(kept.step.time_s)}.")
    return lines


def _table(results: dict[str, Result]) -> list[str]:
    lines = [f"{'':9}  {'step':>8}  {'80% interval':17}  {'':5}  memory a GPU"]
    first, *_ = results.values()
    for label, result in results.items():
        step, memory = result.step, result.memory
        change = "" if result is first else f"{step.time_s / first.step.time_s - 1:+.0%}"
        verdict = "fits" if result.fits else "DOES NOT FIT"
        needs = f"{memory.needed_gib:,.0f} of {memory.capacity_gib:,.0f} GiB, {verdict}"
        lines.append(f"{label}  {seconds(step.time_s):>8}  {interval(step):17}  {change:>5}  {needs}")
    return lines


def _notes(made: Launch) -> list[str]:
    """Keys that do nothing in this plan, or that no launch could set."""
    notes = [*unused_keys.warnings(made.job), *remarks.for_other_commands(made.original.scenario)]
    if made.job.scenario.simulation.unfolded:
        notes.append("The [simulation] table describes your cluster's faults.")
    return notes
