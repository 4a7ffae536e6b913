"""How long new weights take to reach the rollout GPUs."""

from typing import NamedTuple

from planner.spec.programme import Rl
from planner.studies.programme.rl.constants import RlConstants


class WeightSync(NamedTuple):
    send_s: float
    blocks: bool  # whether both sides wait while the weights are sent
    swap_s: float  # for which the fleet stops afterwards


def sends_whole_weights(rl: Rl) -> bool:
    return rl.colocated or rl.weight_sync == "whole"


def weight_sync(rl: Rl, weight_bytes: float, constants: RlConstants) -> WeightSync:
    """For one copy of the served weights. Published times hardly depend on how many instances take it."""
    gb = weight_bytes / 1e9
    if not sends_whole_weights(rl):
        swap_s = constants.swap_s(gb) if rl.swap_s is None else rl.swap_s
        return WeightSync(rl.delta_share * gb / rl.sync_gb_per_s, blocks=False, swap_s=swap_s)
    send_s = constants.whole_sync_s(rl, gb) if rl.whole_sync_s is None else rl.whole_sync_s
    return WeightSync(send_s, blocks=True, swap_s=0.0)
