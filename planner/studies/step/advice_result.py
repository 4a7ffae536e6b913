"""One piece of advice, as `planner.advise` returns it."""

from dataclasses import dataclass
from typing import Any

from planner.files.errors import shown
from planner.sim.result import Result

Changes = dict[str, Any]
"""New values for keys of a scenario, as overrides."""

# A change to one of these alters the rounding of a real run.
ROUNDING_KEYS = ("stack.grad_dtype", "optimizer.state_dtype", "optimizer.master_dtype", "optimizer.ns_variant")


@dataclass(frozen=True)
class Advice:
    """`result` is the job with the `changes`, and `gain` the share of throughput that they add, or cost if negative."""

    changes: Changes
    gain: float
    result: Result

    @property
    def text(self) -> str:
        text = ", ".join(f"{key}={_override_text(value)}" for key, value in self.changes.items())
        if any(key in ROUNDING_KEYS for key in self.changes):
            text += " (changes rounding)"
        return text

    def to_dict(self) -> dict[str, Any]:
        return {
            "changes": self.changes,
            "text": self.text,
            "gain": self.gain,
            "time_s": self.result.step.time_s,
            "needed_gib": self.result.memory.needed_gib,
            "fits": self.result.fits,
        }


def _override_text(value: object) -> str:
    """A value as `--set` reads it."""
    if isinstance(value, list):
        return ",".join(value)
    if isinstance(value, str):
        return value
    return shown(value)
