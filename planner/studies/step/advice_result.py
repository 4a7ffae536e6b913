"""One piece of advice, as `planner.advise` returns it."""

from dataclasses import asdict, dataclass
from typing import Any

from planner.files.errors import shown
from planner.sim.result import Result
from planner.studies.step.lead import Lead
from planner.studies.step.measured_changes import MeasuredChange

Changes = dict[str, Any]
"""New values for keys of a scenario, as overrides."""

# A change to one of these alters the rounding of a real run.
ROUNDING_KEYS = (
    "stack.grad_dtype",
    "optimizer.state_dtype",
    "optimizer.master_dtype",
    "optimizer.ns_variant",
    "training.frozen_dtype",
)
NO_LEAD = Lead.around(ratio=1, half_width=0)


@dataclass(frozen=True)
class Advice:
    """`result` is the job with the `changes`, and `gain` the share of throughput that they add, or cost if negative.

    `gain_low` to `gain_high` is its 80% interval, from the `lead` in GPU time for a token. `measured` is what the same
    change gained in a similar published job, if there is one.
    """

    changes: Changes
    gain: float
    result: Result
    lead: Lead = NO_LEAD
    measured: MeasuredChange | None = None

    @property
    def gain_low(self) -> float:
        return 1 / self.lead.high - 1

    @property
    def gain_high(self) -> float:
        return 1 / self.lead.low - 1

    @property
    def chance_faster(self) -> float:
        return self.lead.chance_faster

    @property
    def affects_numerics(self) -> bool:
        return any(key in ROUNDING_KEYS for key in self.changes)

    @property
    def text(self) -> str:
        settings = []
        for key, value in self.changes.items():
            mark = " (affects numerics)" if key in ROUNDING_KEYS else ""
            if (key, value) == ("stack.attention", "cudnn") and self.result.scenario.system.vendor == "amd":
                mark = " (on AMD, AITER)"
            settings.append(f"{key}={_override_text(value)}{mark}")
        return ", ".join(settings)

    def to_dict(self) -> dict[str, Any]:
        return {
            "changes": self.changes,
            "text": self.text,
            "gain": self.gain,
            "gain_low": self.gain_low,
            "gain_high": self.gain_high,
            "chance_faster": self.chance_faster,
            "measured": asdict(self.measured) if self.measured else None,
            "affects_numerics": self.affects_numerics,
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
