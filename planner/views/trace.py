"""A step as a Chrome trace, which Perfetto opens: a process for each simulated rank, a thread for each stream."""

from collections.abc import Iterator
from typing import Any

from planner.engine.record import Record
from planner.sim.lanes import Lane

Event = dict[str, Any]


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _events(pid: int, name: str, record: Record) -> Iterator[Event]:
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
    threads = {stream: pid * 100 + i for i, stream in enumerate(dict.fromkeys(span.stream for span in record.spans), 1)}
    for stream, tid in threads.items():
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": stream}}
    ends = dict.fromkeys(threads, 0)
    for span in sorted(record.spans, key=lambda span: span.start_s):
        # Perfetto drops a slice that overlaps its neighbour, even by a rounding error.
        start, end = max(_nanoseconds(span.start_s), ends[span.stream] + 2), _nanoseconds(span.start_s + span.seconds)
        if end > start:
            ends[span.stream] = end
            where = {"pid": pid, "tid": threads[span.stream], "ts": start / 1000, "dur": (end - start) / 1000}
            yield {"ph": "X", "name": span.name, "cat": span.account, **where}
    for time_s, held in record.memory:
        sizes = {category: round(size / 2**30, 3) for category, size in held.items()}
        yield {"ph": "C", "pid": pid, "name": "memory (GiB)", "ts": _nanoseconds(time_s) / 1000, "args": sizes}


def chrome_trace(lanes: list[Lane]) -> dict[str, Any]:
    events = [event for pid, lane in enumerate(lanes, 1) for event in _events(pid, *lane)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
