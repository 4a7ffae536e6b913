"""The callbacks through which a long study reports its progress."""

from collections.abc import Callable

StatusCallback = Callable[[str], None]
"""Called with a line of text."""

CountCallback = Callable[[int, int], None]
"""Called with the number finished and the total."""


def ignore_count(finished: int, total: int) -> None:
    """The `CountCallback` for a caller that gave none."""
