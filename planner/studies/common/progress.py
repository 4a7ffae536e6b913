"""How a long study tells its caller how far it is."""

from collections.abc import Callable

StatusCallback = Callable[[str], None]
"""Called with a line of text."""

CountCallback = Callable[[int, int], None]
"""Called with the number finished and the total."""
