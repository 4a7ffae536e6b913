"""The end of some work, as an event that does not have to pass through SimPy's queue."""

import simpy


class Completion(simpy.Event):
    """An event whose value is the seconds that the work took."""

    def announce(self, seconds: float) -> None:
        """Succeed, and resume at once whatever waits. Only a callback may do this: a process has to use `succeed`.

        A transfer's end passes from its timer to its stream and on to a rank, and `succeed` would queue each step.
        """
        callbacks = self.callbacks
        self._ok = True
        self._value = seconds
        self.callbacks = None  # type: ignore[assignment]  # SimPy's mark of a processed event
        for callback in callbacks:
            callback(self)

    def follow(self, other: simpy.Event) -> None:
        """As a callback of another event: end with it."""
        self.announce(other.value)  # type: ignore[arg-type]
