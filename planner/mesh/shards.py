"""The size of a shard, with its padding."""

import math


def ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def shard_shape(shape: tuple[int, ...], dim: int, ranks: int) -> tuple[int, ...]:
    """What each rank stores when `dim` is padded to a multiple of `ranks` and cut."""
    return (*shape[:dim], ceil_div(shape[dim], ranks), *shape[dim + 1 :])


def shard_elements(shape: tuple[int, ...], dim: int, ranks: int) -> int:
    """`shard_elements((48, 10), 0, 32)` is 20: two rows each, and eight ranks hold only padding."""
    return math.prod(shard_shape(shape, dim, ranks))
