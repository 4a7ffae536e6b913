"""The server's tasks. Each runs in a worker process, which is ended once nobody waits for its answer."""

import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import forkserver, resource_tracker
from typing import Any

import psutil  # type: ignore[import-untyped]

from planner.studies.common.workers import ctrl_c_deferred
from planner.views.dashboard.shelf import LatestUsed
from planner.views.dashboard.worker import work

# Each action waits in the lane of its kind, so that slow parts and searches cannot hold up a page.
LANE_OF_ACTION = {
    "edit": "page",
    "page": "page",
    "part": "slow",
    "remedy": "slow",
    "download": "slow",
    "search": "search",
}
WORKERS_OF_LANE = {"page": 6, "slow": 4, "search": 2}
MAX_WAITING = 8  # in one lane
MAX_IDLE_WORKERS = 2
MAX_IDLE_BYTES = 400 * 2**20  # a worker that has grown beyond this is ended after its task
ABANDONED_AFTER_S = 15.0  # without a request for the task
STOP_GRACE_S = 20.0  # for a stopped search to hand in its best so far
TICK_S = 0.05

BUSY = "The server has too much work waiting. Stop a search or close a tab, and try again."
ENDED = "The server ended this work, since the page had stopped asking for it."
KILLED = "The process that did this work was killed, perhaps for lack of memory."
CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()

Reply = dict[str, Any]
"""Has one key: "progress" until the task is done, and then "answer", "refused" or "failed"."""

_fork_server_lock = threading.Lock()


def start_fork_server() -> None:
    """Start the process that workers are forked from, unless it runs. This does not wait for its imports."""
    if not CAN_FORK:
        return
    with _fork_server_lock:
        if not {"", os.getcwd()} & set(sys.path):  # noqa: PTH109
            os.environ["PYTHONSAFEPATH"] = "1"  # or it would import from the user's folder, where we do not
        forkserver.set_forkserver_preload(["planner.views.dashboard.warm"])
        resource_tracker.ensure_running()  # first, since it lets Ctrl-C through again
        with ctrl_c_deferred():
            forkserver.ensure_running()


class Worker:
    """The server's end of a worker process."""

    def __init__(self, settings: dict[str, Any]) -> None:
        start_fork_server()
        context = multiprocessing.get_context("forkserver") if CAN_FORK else multiprocessing.get_context("spawn")
        self.pipe, far_pipe = context.Pipe()
        far_stop_pipe, self.stop_pipe = context.Pipe(duplex=False)
        self.process = context.Process(target=work, args=(far_pipe, far_stop_pipe, settings), daemon=True)
        with far_pipe, far_stop_pipe:
            self.process.start()

    def is_worth_keeping(self) -> bool:
        with suppress(psutil.Error):
            return bool(psutil.Process(self.process.pid).memory_info().rss < MAX_IDLE_BYTES)
        return False

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
        self.stop_pipe.close()


@dataclass
class Task:
    action: str
    reply: Reply = field(default_factory=lambda: {"progress": "Waiting for other work to finish"})
    done: threading.Event = field(default_factory=threading.Event)
    wanted_until_s: float = field(default_factory=lambda: time.monotonic() + ABANDONED_AFTER_S)
    stopped_at_s: float | None = None

    @property
    def is_wanted(self) -> bool:
        now_s = time.monotonic()
        is_overdue = self.stopped_at_s is not None and now_s > self.stopped_at_s + STOP_GRACE_S
        return now_s < self.wanted_until_s and not is_overdue


class Tasks:
    """Tasks by their tickets, which the browser chooses. So no tab can end another's work."""

    def __init__(self, **settings: Any) -> None:
        """`settings` are the arguments of each worker's `Actions`."""
        self._settings = settings
        self._store = LatestUsed()
        self._lanes = {lane: threading.Semaphore(workers) for lane, workers in WORKERS_OF_LANE.items()}
        self._tasks: dict[str, Task] = {}
        self._idle: list[Worker] = []
        self._lock = threading.Lock()

    def submit(self, ticket: str, action: str, arguments: dict[str, Any]) -> None:
        """A ticket that is known starts nothing, so a request can be sent again."""
        lane = LANE_OF_ACTION[action]
        with self._lock:
            self._tasks = {name: task for name, task in self._tasks.items() if task.is_wanted}
            if ticket in self._tasks:
                return
            ahead = sum(LANE_OF_ACTION[task.action] == lane and not task.done.is_set() for task in self._tasks.values())
            task = self._tasks[ticket] = Task(action)
            if ahead >= WORKERS_OF_LANE[lane] + MAX_WAITING:
                task.reply = {"failed": BUSY}
                task.done.set()
                return
        threading.Thread(target=self._see_through, args=(task, arguments), daemon=True).start()

    def reply(self, ticket: str, wait_s: float) -> Reply:
        """How far the task is, after waiting a while for its end. Asking keeps it alive."""
        task = self._tasks.get(ticket)
        if task is None:
            return {"failed": ENDED}
        task.wanted_until_s = time.monotonic() + ABANDONED_AFTER_S
        task.done.wait(wait_s)
        return task.reply

    def stop(self, ticket: str) -> None:
        """Ask a task to end with the answer that it has so far."""
        task = self._tasks.get(ticket)
        if task and task.stopped_at_s is None:
            task.stopped_at_s = time.monotonic()

    def cancel(self, ticket: str) -> None:
        with self._lock:
            if task := self._tasks.pop(ticket, None):
                task.wanted_until_s = 0

    def _see_through(self, task: Task, arguments: dict[str, Any]) -> None:
        lane = self._lanes[LANE_OF_ACTION[task.action]]
        reply: Reply = {"failed": ENDED}
        try:
            while task.is_wanted and task.stopped_at_s is None:
                if lane.acquire(timeout=TICK_S):
                    try:
                        reply = self._run(task, arguments)
                    finally:
                        lane.release()
                    return
            if task.stopped_at_s is not None:
                reply = {"answer": None}
        except (EOFError, OSError):
            reply = {"failed": KILLED}
        finally:
            task.reply = reply
            task.done.set()

    def _run(self, task: Task, arguments: dict[str, Any]) -> Reply:
        task.reply = {"progress": "Starting"}
        worker = self._idle_worker() or Worker(self._settings)
        reply = None
        try:
            worker.pipe.send((task.action, arguments))
            reply = self._serve(worker, task)
        finally:
            # A task that was interrupted may have left a cache half filled.
            if not (reply and task.stopped_at_s is None and self._keep(worker)):
                worker.end()
        return reply or {"failed": ENDED}

    def _serve(self, worker: Worker, task: Task) -> Reply | None:
        """Answer a worker's messages until its reply comes, or the task is no longer wanted."""
        was_told_to_stop = False
        while task.is_wanted:
            if task.stopped_at_s is not None and not was_told_to_stop:
                worker.stop_pipe.send("stop")
                was_told_to_stop = True
            if not worker.pipe.poll(TICK_S):
                continue
            match worker.pipe.recv():
                case "get", key:
                    worker.pipe.send(self._store.get(key))
                case "put", (key, data):
                    self._store.put(key, data)
                case "progress", words:
                    task.reply = {"progress": words}
                case "reply", reply:
                    return dict(reply)
        return None

    def _idle_worker(self) -> Worker | None:
        """The one that worked last, whose caches suit the next task best."""
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.process.is_alive()]
            return self._idle.pop() if self._idle else None

    def _keep(self, worker: Worker) -> bool:
        with self._lock:
            if len(self._idle) >= MAX_IDLE_WORKERS or not worker.is_worth_keeping():
                return False
            self._idle.append(worker)
            return True
