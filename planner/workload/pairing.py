"""Which blocks take turns when one microbatch's forward pass runs beside another's backward pass."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeVar

from planner.workload.blocks import DECODER_ROLES, BlockRole

Item = TypeVar("Item")


def in_pairs(
    forward: Sequence[Item], backward: Sequence[Item], role_of: Callable[[Item], BlockRole]
) -> list[tuple[Item | None, Item | None]]:
    """Each pass's blocks are given in the order in which they run.

    As in Megatron-Core, layers pair only with layers. An embedding or a head runs alone, before or after them.
    """
    if not (forward and backward):
        return list(zip_longest(forward, backward))

    def having(blocks: Sequence[Item], *roles: BlockRole) -> list[Item]:
        return [block for block in blocks if role_of(block) in roles]

    return [
        *((block, None) for block in having(forward, "embedding", "mtp table")),
        *((None, block) for block in having(backward, "head")),
        *zip_longest(having(forward, *DECODER_ROLES), having(backward, *DECODER_ROLES)),
        *((block, None) for block in having(forward, "head")),
        *((None, block) for block in having(backward, "mtp table", "embedding")),
    ]
