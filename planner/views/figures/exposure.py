"""Whether each transfer on a timeline is hidden behind other work, or holds up a compute stream."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from planner.engine.record import MAIN, Span
from planner.sim.lanes import LAYER_STREAM, OPTIMIZER_STREAM, PASS_STREAM
from planner.views.format.text import seconds

KERNEL_ACCOUNTS = ("compute", "recompute", "optimizer", "repeat")
WAIT = "wait: "
WHOLLY = 0.995  # of a transfer


def _moment(time_s: float) -> int:
    return round(time_s * 1e8)


def waits_for_sends(spans: Iterable[Span]) -> dict[int, float]:
    """A send between stages holds up its receiver, whose wait ends with it. These are their seconds, by their end."""
    return {_moment(span.start_s + span.seconds): span.seconds for span in spans if span.name == f"{WAIT}pp"}


class Exposure:
    """A transfer is exposed while its rank's compute stream waits for transfers of its kind."""

    def __init__(self, spans: Iterable[Span], for_sends: dict[int, float] | None = None) -> None:
        self.for_sends = for_sends or {}
        self.waits: dict[str, list[tuple[float, float]]] = defaultdict(list)  # ends and starts in order, by account
        for span in spans:
            if span.name.startswith(WAIT):
                self.waits[span.account].append((span.start_s + span.seconds, span.start_s))
        for waits in self.waits.values():
            waits.sort()

    def exposed_s(self, span: Span) -> float | None:
        """None if the span is not a transfer."""
        if span.stream in (PASS_STREAM, LAYER_STREAM) or span.name.startswith(WAIT):
            return None
        if span.stream == MAIN:
            return None if span.account in KERNEL_ACCOUNTS else span.seconds
        end_s = span.start_s + span.seconds
        if span.stream in ("pp forward", "pp backward"):
            return self.for_sends.get(_moment(end_s), 0.0)
        waits = self.waits["waiting" if span.stream == OPTIMIZER_STREAM else span.account]
        exposed_s = 0.0
        index = bisect_right(waits, (span.start_s, end_s))
        while index < len(waits) and waits[index][1] < end_s:
            wait_end_s, wait_start_s = waits[index]
            exposed_s += min(end_s, wait_end_s) - max(span.start_s, wait_start_s)
            index += 1
        return exposed_s

    def in_words(self, span: Span) -> str:
        """Empty if the span is not a transfer."""
        exposed_s = self.exposed_s(span)
        if exposed_s is None:
            return ""
        if exposed_s >= WHOLLY * span.seconds:
            return "exposed"
        if exposed_s <= (1 - WHOLLY) * span.seconds:
            return "hidden"
        return f"{seconds(exposed_s)} exposed, the rest hidden"
