"""The constants that are fitted to published RL runs, and what those runs say of our error."""

import math
from typing import NamedTuple

from planner.spec.loading.profiles import shipped_table
from planner.spec.programme import Rl

FITTED_FILE = "scenarios/fitted/rl.toml"
REFERENCE_GB = 100


class RlConstants(NamedTuple):
    """Larger models are sent by more GPUs at once, so a sync's time grows more slowly than their size."""

    sync_exponent: float
    tuned_sync_s: float  # for `REFERENCE_GB` of whole weights
    stock_sync_s: float
    stock_slowdown: float  # of the trainer and the rollouts alike

    def whole_sync_s(self, rl: Rl, gb: float) -> float:
        """The time to gather, reshard, send and load whole weights of this size."""
        return self._scaled(self.stock_sync_s if rl.software == "stock" else self.tuned_sync_s, gb)

    def swap_s(self, gb: float) -> float:
        """The pause to load a delta into weights of this size. Assumed: a tuned engine's time to replace them all."""
        return self._scaled(self.tuned_sync_s, gb)

    def _scaled(self, reference_s: float, gb: float) -> float:
        return reference_s * math.pow(gb / REFERENCE_GB, self.sync_exponent)

    def slowdown(self, rl: Rl) -> float:
        return self.stock_slowdown if rl.software == "stock" else 1.0


def shipped_rl_constants() -> RlConstants:
    return RlConstants(**shipped_table(FITTED_FILE)["constants"])


def step_error_ratio() -> float:
    """The factor within which 80% of the published steps are predicted, each without its publisher."""
    return float(shipped_table(FITTED_FILE)["error"]["ratio_p80"])


def accuracy_statement(rl: Rl) -> str:
    error = shipped_table(FITTED_FILE)["error"]
    if rl.software == "stock":
        return f"A median error of {error['median']:.0%} on {error['runs']} published steps, each publisher left out."
    slowdown = shipped_rl_constants().stock_slowdown
    return (
        "This is for tuned software, which no published step checks. NeMo-RL and verl jobs take "
        f'{slowdown:.1f} times as long to generate and train: for those, set rl.software = "stock".'
    )
