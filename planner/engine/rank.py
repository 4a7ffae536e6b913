"""One rank's timeline: a compute stream, side streams, a host that launches kernels, and a memory ledger.

A program is a generator that plays the compute stream: `yield from rank.run(task)`. Overlap and stalls
come only from streams waiting for each other. Nothing here knows what a transformer is.
"""

from collections import defaultdict, deque
from collections.abc import Generator, Hashable
from dataclasses import dataclass, replace
from typing import Any

import simpy

from planner.engine.completion import Completion
from planner.engine.contention import Contention, Flow, Load
from planner.engine.ledger import Ledger, MemoryChange
from planner.engine.record import MAIN, Record, Span

Process = Generator[simpy.Event, Any, None]

Tally = dict[Hashable, float]
"""Running sums, under keys such as `("time", account)` for the compute stream and `("busy", name)` for a transfer."""


@dataclass(eq=False, slots=True)
class Task:
    """A run of kernels, or a transfer if it has a `load`. `seconds` is its time when nothing else runs.

    Tasks are shared, so none is ever changed. Freezing the class would make them several times slower to make.
    """

    name: str
    account: str  # where its time on the compute stream is charged
    seconds: float
    load: Load = ()
    sms: float = 0.0  # the share of the SMs that a transfer takes
    launch_s: float = 0.0  # the host's time to launch it
    launch_to_end_s: float = 0.0  # the least time from when the host begins to launch it until it ends
    host_lead_at_end_s: float | None = None  # if it makes the host wait for the GPU: the lead regained by its end
    memory_at_start: MemoryChange = ()
    memory_at_end: MemoryChange = ()
    category_rises: MemoryChange = ()  # the most by which each rises while it runs, if that is not `memory_at_start`
    delay_s: float = 0.0  # a wait before it starts
    held_s: float = 0.0  # of a transfer's `seconds`, a wait in which it keeps its SMs and uses no link
    counts: tuple[tuple[Hashable, float], ...] = ()  # added to the tally each time that it runs
    parts: tuple[tuple[str, float], ...] = ()  # the names and seconds of what it is made of
    detail: Any = None  # for whoever made it
    on_cpu: bool = False  # the GPU only waits for it, so a slow GPU does not slow it


def held_up(transfer: Task, wait_s: float) -> Task:
    """The transfer with a wait in it. Its load is spread over the whole time."""
    if not wait_s:
        return transfer
    seconds = transfer.seconds + wait_s
    load = tuple((link, share * transfer.seconds / seconds) for link, share in transfer.load)
    return replace(transfer, seconds=seconds, load=load, held_s=wait_s)


class Stream:
    """A queue of transfers that run in order, beside the compute stream."""

    def __init__(self, rank: "Rank", name: str) -> None:
        self.rank = rank
        self.name = name
        self.queue: deque[tuple[Task, simpy.Event | None, Completion]] = deque()
        self.running: simpy.Event | None = None
        self.takes_sms = False

    def push(self, task: Task, after: simpy.Event | None, done: Completion) -> simpy.Event:
        self.queue.append((task, after, done))
        if task.sms > 0:
            self.takes_sms = True
        if len(self.queue) == 1:
            self._start()
        return done

    def _start(self, _: simpy.Event | None = None) -> None:
        """A stream runs on callbacks, since a SimPy process would cost one more event for each task."""
        task, after, _ = self.queue[0]
        if after is not None and not after.triggered:
            after.callbacks.append(self._start)
        else:
            self.running = self.rank.begin(task, self.name)
            self.running.callbacks.append(self._end)

    def _end(self, finished: simpy.Event) -> None:
        task, _, done = self.queue.popleft()
        seconds: float = finished.value  # type: ignore[assignment]
        self.rank.count(task, self.name, seconds)
        self.running = None
        if self.queue:
            self._start()
        done.announce(seconds)  # last, since what it resumes may push to this stream


class Rank:
    """A rank that stands for all those like it: its links carry what its siblings' links carry."""

    def __init__(self, env: simpy.Environment, stage: int = 0, record: bool = False) -> None:
        self.env = env
        self.stage = stage
        self.pipeline = 0  # ranks with the same number send to each other from stage to stage
        self.contention = Contention(env)
        self.ledger = Ledger()
        self.tally: Tally = defaultdict(float)
        self.streams: dict[str, Stream] = {}
        self.host_s = 0.0  # when the host is done launching all that has been run
        self.stall_before_sync_s: float | None = None  # the wait for the host until its first sync, once there is one
        self.record = Record() if record else None

    def begin(self, task: Task, stream: str) -> simpy.Event:
        """Start a task now. The event's value is the time that it took."""
        if stream == MAIN and not self._is_contended(task):  # only this stream launches, so that cannot change
            return simpy.Timeout(self.env, task.seconds, task.seconds)
        if task.load:
            return self.contention.transfer(task.seconds, task.load, task.sms, (0,))
        return self.contention.kernel(task.seconds, 0)

    def _is_contended(self, task: Task) -> bool:
        """Whether a side stream has work that could slow a task."""
        for stream in self.streams.values():  # noqa: SIM110  (the hottest test of a simulation)
            if stream.queue and (task.load or stream.takes_sms):
                return True
        return False

    def run(self, task: Task) -> Process:
        """Run a task on the compute stream, once the host has launched enough of it."""
        env = self.env
        start_s = env.now
        if task.launch_s:
            host_lag_s = self.host_s + task.launch_to_end_s - start_s - task.seconds
            self.host_s += task.launch_s
            if host_lag_s > 0:
                yield simpy.Timeout(env, host_lag_s)
                self.count_stall("host", start_s, env.now - start_s)
                start_s = env.now
        if task.category_rises:
            self.ledger.note_rises(task.category_rises)
        if task.memory_at_start:
            self.allocate(task.memory_at_start)
        if task.delay_s:
            yield env.timeout(task.delay_s)
        seconds = yield self.begin(task, MAIN)
        end_s = env.now
        self.tally["time", task.account] += end_s - start_s
        self.count(task, MAIN, seconds)
        if task.host_lead_at_end_s is not None:
            self.host_s = end_s - task.host_lead_at_end_s
        if task.memory_at_end:
            self.allocate(task.memory_at_end)

    def launch(
        self, stream: str, task: Task, after: simpy.Event | None = None, done: Completion | None = None
    ) -> simpy.Event:
        """Queue a transfer on a side stream, to start once `after` has happened. Its end triggers `done`."""
        self.host_s += task.launch_s
        if stream not in self.streams:
            self.streams[stream] = Stream(self, stream)
        return self.streams[stream].push(task, after, done or Completion(self.env))

    def wait(self, event: simpy.Event | None, account: str) -> Process:
        """Stall the compute stream until an event has happened."""
        if event is not None and not event.processed:
            start_s = self.env.now
            yield event
            self.count_stall(account, start_s, self.env.now - start_s)

    def sync(self) -> None:
        """The host waits for the GPU to catch up with it."""
        if self.stall_before_sync_s is None:
            self.stall_before_sync_s = self.tally["time", "host"]
        self.host_s = max(self.host_s, self.env.now)

    def allocate(self, change: MemoryChange) -> None:
        self.ledger.apply(change)
        if self.record:
            self.record.memory.append((self.env.now, dict(self.ledger.now)))

    def count_stall(self, account: str, start_s: float, seconds: float) -> None:
        self.tally["time", account] += seconds
        if self.record and seconds > 0:
            self.record.spans.append(Span(MAIN, f"wait: {account}", account, start_s, seconds))

    def count(self, task: Task, stream: str, seconds: float) -> None:
        """Count a task that has just ended. In a trace, its parts are stretched to the time that it took."""
        self.tally[task] += 1
        if task.load:
            self.tally["busy", task.name] += seconds
        if self.record:
            start_s = self.env.now - seconds
            for name, alone_s in task.parts or ((task.name, task.seconds),):
                part_s = seconds * alone_s / task.seconds if task.seconds else 0.0
                self.record.spans.append(Span(stream, name, task.account, start_s, part_s))
                start_s += part_s

    def pending(self) -> Hashable:
        """All that the side streams have left to do. When this repeats, so does what follows."""
        pending = []
        for name, stream in self.streams.items():
            if stream.queue:
                tasks = tuple(task for task, _, _ in stream.queue)
                left = isinstance(stream.running, Flow) and round(self.contention.share_left(stream.running), 7)
                pending.append((name, tasks, left))
        return tuple(pending)

    def totals(self) -> Tally:
        """The tally, with each task's runs turned into its counts."""
        totals: Tally = defaultdict(float)
        for key, value in self.tally.items():
            if isinstance(key, Task):
                for name, amount in key.counts:
                    totals[name] += value * amount
            else:
                totals[key] += value
        return totals
