"""A step as a Chrome trace, which Perfetto opens: a process for each simulated rank, a thread for each stream."""

from collections.abc import Iterator
from typing import Any

from planner.engine.record import Record
from planner.sim.lanes import Lane
from planner.sim.result import GIB

TraceEvent = dict[str, Any]
"""Its "ph" is "M" for a name, "X" for a slice of time, or "C" for a counter. Times are in microseconds."""

THREAD_IDS_PER_PROCESS = 100
# Perfetto drops a slice that overlaps its neighbour, even by a rounding error.
SLICE_GAP_NS = 2


def chrome_trace(lanes: list[Lane]) -> dict[str, Any]:
    """The trace, ready to be written as JSON."""
    events: list[TraceEvent] = []
    for pid, lane in enumerate(lanes, start=1):
        thread_ids = _thread_ids(pid, lane.record)
        events += _names(pid, lane.name, thread_ids)
        events += _slices(pid, lane.record, thread_ids)
        events += _memory_counters(pid, lane.record)
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _thread_ids(pid: int, record: Record) -> dict[str, int]:
    streams = dict.fromkeys(span.stream for span in record.spans)
    first_id = pid * THREAD_IDS_PER_PROCESS + 1
    return {stream: tid for tid, stream in enumerate(streams, first_id)}


def _names(pid: int, process_name: str, thread_ids: dict[str, int]) -> Iterator[TraceEvent]:
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": process_name}}
    for stream, tid in thread_ids.items():
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": stream}}


def _slices(pid: int, record: Record, thread_ids: dict[str, int]) -> Iterator[TraceEvent]:
    last_end_ns = dict.fromkeys(thread_ids, 0)
    for span in sorted(record.spans, key=lambda span: span.start_s):
        start_ns = max(_nanoseconds(span.start_s), last_end_ns[span.stream] + SLICE_GAP_NS)
        end_ns = _nanoseconds(span.start_s + span.seconds)
        if end_ns <= start_ns:
            continue
        last_end_ns[span.stream] = end_ns
        yield {
            "ph": "X",
            "name": span.name,
            "cat": span.account,
            "pid": pid,
            "tid": thread_ids[span.stream],
            "ts": start_ns / 1000,
            "dur": (end_ns - start_ns) / 1000,
        } | ({"args": {"in": span.where}} if span.where else {})


def _memory_counters(pid: int, record: Record) -> Iterator[TraceEvent]:
    for time_s, bytes_by_category in record.memory:
        yield {
            "ph": "C",
            "pid": pid,
            "name": "memory (GiB)",
            "ts": _nanoseconds(time_s) / 1000,
            "args": {category: round(size / GIB, 3) for category, size in bytes_by_category.items()},
        }
