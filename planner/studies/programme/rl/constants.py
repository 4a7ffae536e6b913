"""The constants that are fitted to published RL runs."""

from typing import NamedTuple

from planner.spec.loading.profiles import shipped_table

FITTED_FILE = "scenarios/fitted/rl.toml"


class RlConstants(NamedTuple):
    sync_setup_s: float
    sync_gb_per_s: float

    def whole_sync_s(self, gb: float) -> float:
        """The time to gather, reshard, send and load whole weights of this size."""
        return self.sync_setup_s + gb / self.sync_gb_per_s


def shipped_rl_constants() -> RlConstants:
    return RlConstants(**shipped_table(FITTED_FILE)["constants"])


def accuracy_statement() -> str:
    return "Not yet checked against published RL runs."
