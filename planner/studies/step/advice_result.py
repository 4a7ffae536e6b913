"""One piece of advice, as `planner.advise` returns it."""

from dataclasses import dataclass
from typing import Any

from planner.files.errors import shown
from planner.sim.result import Result

Changes = dict[str, Any]


NUMERICS = ("stack.grad_dtype", "optimizer.state_dtype", "optimizer.master_dtype", "optimizer.ns_variant")


@dataclass(frozen=True)
class Advice:
    """`result` is the job with the `changes`, and `gain` the share of throughput that they add, or cost if negative."""

    changes: Changes
    gain: float
    result: Result

    @property
    def text(self) -> str:
        words = ", ".join(f"{key}={_word(value)}" for key, value in self.changes.items())
        return words + " (changes rounding)" * any(key in NUMERICS for key in self.changes)

    def to_dict(self) -> dict[str, Any]:
        result = self.result
        figures = {"time_s": result.step.time_s, "needed_gib": result.memory.needed_gib, "fits": result.fits}
        return {"changes": self.changes, "text": self.text, "gain": self.gain, **figures}


def _word(value: object) -> str:
    """As `--set` reads it."""
    return ",".join(value) if isinstance(value, list) else value if isinstance(value, str) else shown(value)
