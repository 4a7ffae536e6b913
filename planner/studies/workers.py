"""Running one function over many inputs on every core."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")
FEW = 16  # inputs that are quicker done here than handed out


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each(function: Callable[[A], B], inputs: Sequence[A], heavy: bool = False) -> Iterator[B]:
    """The results in order. Only this process answers Ctrl-C, and it drops the work that has not begun.

    `heavy` inputs are worth handing out however few they are.
    """
    if len(inputs) <= (1 if heavy else FEW) or cores() == 1:
        yield from map(function, inputs)
        return
    pool = ProcessPoolExecutor(
        min(cores(), len(inputs) // (1 if heavy else 4)),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
    )
    try:
        yield from pool.map(function, inputs, chunksize=1 if heavy else 2)
    finally:
        pool.shutdown(cancel_futures=True)
