"""Running one function over many inputs on every core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")
FEW = 16  # inputs that are quicker done here than handed out

# A worker holds this except while it computes. If it ended with half a reply sent, the pool would wait for the rest.
_talking = threading.Lock()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each(function: Callable[[A], B], inputs: Sequence[A], heavy: bool = False) -> Iterator[B]:
    """The results in order. `heavy` inputs are worth handing out however few they are."""
    if len(inputs) <= (1 if heavy else FEW) or cores() == 1:
        yield from map(function, inputs)
        return
    size, count = 1 if heavy else 2, min(cores(), len(inputs) // (1 if heavy else 4))
    chunks = (inputs[start : start + size] for start in range(0, len(inputs), size))
    with handed_out(partial(_all, function), chunks, count) as futures:
        while futures:
            yield from futures.pop(0).result()


def _all(function: Callable[[A], B], chunk: Sequence[A]) -> list[B]:
    return list(map(function, chunk))


@contextmanager
def handed_out(function: Callable[[A], B], inputs: Iterable[A], count: int) -> Iterator[list[Future[B]]]:
    """A future for each input. Only this process answers Ctrl-C, and leaving the block drops all unfinished work."""
    stopped, stop = multiprocessing.Pipe(duplex=False)
    with stopped, stop, ProcessPoolExecutor(count, initializer=_follow, initargs=(stopped,)) as pool:
        try:
            with _ctrl_c_held():
                futures = [pool.submit(_compute, function, one) for one in inputs]
            yield futures
        except BrokenProcessPool:
            raise ChildProcessError("a worker process was killed, perhaps for lack of memory.") from None
        finally:
            stop.send(None)


@contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """Workers that start meanwhile inherit the hold, which covers the moment before they ignore Ctrl-C."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _follow(stopped: Any) -> None:
    """Leave Ctrl-C to the parent, and end as soon as it says so or is killed."""
    parent = getattr(multiprocessing.parent_process(), "sentinel", stopped)

    def watch() -> None:
        wait([stopped, parent])
        while not (_talking.acquire(timeout=0.1) or wait([parent], 0)):
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _talking.acquire(blocking=False)
    threading.Thread(target=watch, daemon=True).start()


def _compute(function: Callable[[A], B], one: A) -> B:
    _talking.release()
    try:
        return function(one)
    finally:
        _talking.acquire()
