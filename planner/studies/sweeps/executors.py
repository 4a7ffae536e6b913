"""Running numbered queries on this machine's cores or on a Dask cluster."""

import asyncio
import pickle
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

from planner.files.errors import ScenarioError, refuse
from planner.studies.common import workers
from planner.studies.sweeps.fingerprint import build_id
from planner.studies.sweeps.tasks import Query, Reply, perform

Answers = Generator[tuple[int, Reply], None, None]
"""Each query's number and its reply, in the order in which they finish."""

CONNECT_TIMEOUT_S = 10


def on_cores(queries: Mapping[int, Query]) -> Answers:
    """Answer the queries on this machine. Closing the generator drops those that are still running."""
    worker_count = min(workers.cores(), len(queries))
    # A search or a plan takes seconds, so even two of them are worth starting workers for.
    only_simulations = all(query.question in ("run", "inference") for query in queries.values())
    is_quick = only_simulations and len(queries) <= workers.MAX_SERIAL_INPUTS
    if worker_count <= 1 or is_quick:
        for number, query in queries.items():
            yield number, perform(query)
        return

    with workers.submit_all(perform, queries.values(), worker_count) as futures:
        numbers = dict(zip(futures, queries, strict=True))
        futures.clear()  # so that an answer is freed once the caller is done with it
        for future in as_completed(numbers):
            yield numbers.pop(future), future.result()


def connect(address: str) -> Any:
    """A client of the Dask scheduler at `address`, to be used in a `with`. Failure raises `ScenarioError`."""
    try:
        import distributed  # noqa: F401
    except ImportError:
        raise ScenarioError("--scheduler needs Dask. Install it with: pip install 'moe-planner[dask]'") from None

    try:
        _check_address(address)
        with ThreadPoolExecutor(1) as thread:  # this thread may have an event loop already, as in a notebook
            thread.submit(asyncio.run, _check_scheduler_answers(address)).result()
        return _client(address, asynchronous=False)
    except OSError:
        problem = f"no Dask scheduler answered within {CONNECT_TIMEOUT_S:g} s"
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        reason = str(error).rstrip(".")
        problem = f"is not an address that Dask can use ({reason})"
    example = "the address that the scheduler prints, such as tcp://127.0.0.1:8786"
    raise refuse("--scheduler", address, problem, [example])


def _check_address(address: str) -> None:
    """Require a host and a port. Given no address, Dask would start a cluster of its own."""
    host_and_port = address.rpartition("://")[2]
    parts = urlsplit(f"//{host_and_port}")
    if not parts.hostname or not parts.port:
        raise ValueError("it needs a host and a port")


async def _check_scheduler_answers(address: str) -> None:
    """Connect once with an asynchronous client, which can be cancelled.

    A blocking client waits for ever, whatever its timeout, on a port that accepts a connection and says nothing.
    """
    client = _client(address, asynchronous=True)
    try:
        await asyncio.wait_for(client, CONNECT_TIMEOUT_S)
    finally:
        await client.close()


def _client(address: str, asynchronous: bool) -> Any:
    from distributed import Client

    return Client(  # type: ignore[no-untyped-call]
        address, timeout=CONNECT_TIMEOUT_S, set_as_default=False, asynchronous=asynchronous
    )


def on_dask(client: Any, queries: Mapping[int, Query]) -> Answers:
    """Answer the queries on a Dask cluster, whose workers must have the same planner as this machine."""
    import distributed

    pickled_queries = [pickle.dumps(query) for query in queries.values()]
    futures = client.map(_worker_function(build_id()), pickled_queries, pure=False, key="planner", batch_size=100)
    numbers = {future.key: number for future, number in zip(futures, queries, strict=True)}
    for future in distributed.as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
        try:
            reply = future.result()
        except (distributed.CancelledError, distributed.KilledWorker, OSError) as error:
            raise ConnectionError(f"the Dask cluster stopped working ({type(error).__name__}).") from None
        if isinstance(reply, str):
            raise ScenarioError(
                f"--scheduler: a worker has {reply}, and this machine has moe-planner {build_id()}. "
                "Install the same one on both."
            )
        future.release()
        yield numbers[future.key], pickle.loads(reply)


def _worker_function(required_build: str) -> Callable[[bytes], bytes | str]:
    """The function that a Dask worker runs: a pickled query in, and a pickled answer out.

    A worker without the required planner returns a string that says what it has. Dask sends a closure by value, so
    this one runs even where the planner is not installed, and the scheduler needs no planner either.
    """

    def answer(pickled_query: bytes) -> bytes | str:
        try:
            import planner
        except ImportError:
            return "no moe-planner"
        try:
            from planner.studies.sweeps import fingerprint, tasks
        except ImportError:  # another release, whose modules are laid out differently
            return f"moe-planner {getattr(planner, '__version__', 'of an unknown version')}"
        if fingerprint.build_id() != required_build:
            return f"moe-planner {fingerprint.build_id()}"
        with tasks.WORKER_LOCK:
            query = pickle.loads(pickled_query)
            return pickle.dumps(tasks.perform(query))

    return answer
