"""Running one function over many inputs, in a worker process for each core."""

import gc
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

Input = TypeVar("Input")
Output = TypeVar("Output")

MAX_SERIAL_INPUTS = 16  # this many light inputs take less time than starting the workers
LIGHT_INPUTS_PER_CHUNK = 2
MIN_LIGHT_INPUTS_PER_WORKER = 4


def cores() -> int:
    """The number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parallel_map(function: Callable[[Input], Output], inputs: Sequence[Input], heavy: bool = False) -> Iterator[Output]:
    """A parallel `map`: the results come in the order of the inputs.

    A few light inputs are computed in this process. `heavy` says that each input is slow enough to be worth a worker.
    """
    if heavy:
        chunk_size = 1
        useful_workers = len(inputs)
    elif len(inputs) > MAX_SERIAL_INPUTS:
        chunk_size = LIGHT_INPUTS_PER_CHUNK
        useful_workers = len(inputs) // MIN_LIGHT_INPUTS_PER_WORKER
    else:
        chunk_size = len(inputs)
        useful_workers = 1

    worker_count = min(cores(), useful_workers)
    if worker_count <= 1:
        yield from map(function, inputs)
        return

    starts = range(0, len(inputs), chunk_size)
    chunks = (inputs[start : start + chunk_size] for start in starts)
    with submit_all(partial(_map_chunk, function), chunks, worker_count) as futures:
        while futures:
            yield from futures.pop(0).result()  # popped, so that a result is freed once the caller is done with it


def _map_chunk(function: Callable[[Input], Output], chunk: Sequence[Input]) -> list[Output]:
    return list(map(function, chunk))


@contextmanager
def submit_all(
    function: Callable[[Input], Output], inputs: Iterable[Input], worker_count: int
) -> Iterator[list[Future[Output]]]:
    """Start a `worker_pool`, and give a future for each input."""
    with worker_pool(function, worker_count) as submit:
        yield [submit(item) for item in inputs]


@contextmanager
def worker_pool(function: Callable[..., Output], worker_count: int) -> Iterator[Callable[..., Future[Output]]]:
    """Give a function that hands its arguments to `function` in a worker. The workers start at its first call.

    Leaving the block kills the workers at once, and drops any unfinished work. Only this process answers Ctrl-C.
    A worker that dies raises `ChildProcessError`. `function` must not start a pool of its own.
    """
    import loky

    # loky replaces a worker whose memory has grown. Here that is caches filling, and no work is lost.
    warnings.filterwarnings("ignore", message="A worker was restarted", module="loky")
    # Python's own start method: where that is fork, workers need not import the planner again, as loky's would.
    context = multiprocessing.get_context()
    pool = loky.ProcessPoolExecutor(worker_count, context=context, initializer=_set_up_worker)

    def submit(*arguments: object) -> Future[Output]:
        with ctrl_c_deferred():
            future: Future[Output] = pool.submit(function, *arguments)
        return future

    try:
        yield submit
    except BrokenProcessPool:
        raise ChildProcessError("a worker process was killed, perhaps for lack of memory.") from None
    finally:
        pool.shutdown(kill_workers=True)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Block SIGINT. Workers that start meanwhile inherit the block, which protects them until they ignore it."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _set_up_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # or loky's garbage collections would scan, and so copy, all the memory shared with the parent
    gc.set_threshold(100_000)  # a simulation makes many objects, and few that need collecting
    # Unless this is set, loky turns faulthandler on, which fails if `sys.stderr` has been redirected to a non-file.
    os.environ.setdefault("PYTHONFAULTHANDLER", "")
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A parent that is killed cannot stop its workers, and loky would leave them running."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
