"""Tasks on every core, or on a Dask cluster. Answers come as they finish, each with its task's number."""

import asyncio
import pickle
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.studies.common import workers
from planner.studies.sweeps.tasks import Answer, Query, build, perform

Answers = Generator[tuple[int, Answer], None, None]
CONNECT_S = 10


def on_cores(tasks: Mapping[int, Query]) -> Answers:
    """A search takes seconds, so even two are shared out, and those under way are dropped when the caller stops."""
    count = min(workers.cores(), len(tasks))
    if count <= 1 or (len(tasks) <= workers.FEW and all(task.question == "run" for task in tasks.values())):
        yield from ((number, perform(task)) for number, task in tasks.items())
        return
    with workers.handed_out(perform, tasks.values(), count) as futures:
        numbers = dict(zip(futures, tasks, strict=True))
        futures.clear()  # so that an answer is freed once the caller has done with it
        for future in as_completed(numbers):
            yield numbers.pop(future), future.result()


def connect(address: str) -> Any:
    """A Dask client, to be used in a `with`."""
    try:
        import distributed
    except ImportError:
        raise ScenarioError("--scheduler needs Dask. Install it with: pip install 'moe-planner[dask]'") from None
    example = ["the address that the scheduler prints, such as tcp://127.0.0.1:8786"]
    try:
        with ThreadPoolExecutor(1) as thread:  # this one may have an event loop already, as in a notebook
            thread.submit(asyncio.run, _knock(address)).result()
        return distributed.Client(address, timeout=CONNECT_S, set_as_default=False)  # type: ignore[no-untyped-call]
    except OSError:
        raise refuse("--scheduler", address, f"no Dask scheduler answered within {CONNECT_S:g} s", example) from None
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        rule = f"is not an address that Dask can use ({str(error).rstrip('.')})"
        raise refuse("--scheduler", address, rule, example) from None


async def _knock(address: str) -> None:
    """A client waits for ever on a port that accepts and says nothing, and starts a cluster if given no address."""
    from distributed import Security
    from distributed.comm import addressing, core

    host, port = addressing.get_address_host_port(address)
    if not (host and 0 < port < 2**16):
        raise ValueError("it needs a host and a port")
    security = Security().get_connection_args("client")  # type: ignore[no-untyped-call]
    line = await asyncio.wait_for(core.connect(address, **security), CONNECT_S)  # type: ignore[no-untyped-call]
    await line.close()


def on_dask(client: Any, tasks: Mapping[int, Query]) -> Answers:
    import distributed

    parcels = [pickle.dumps(task) for task in tasks.values()]
    futures = client.map(_remote(build()), parcels, pure=False, key="planner", batch_size=100)
    numbers = {future.key: number for future, number in zip(futures, tasks, strict=True)}
    for future in distributed.as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
        try:
            reply = future.result()
        except (distributed.CancelledError, distributed.KilledWorker, OSError) as error:
            raise ConnectionError(f"the Dask cluster stopped working ({type(error).__name__}).") from None
        if isinstance(reply, str):
            rule = f"a worker has {reply}, and this machine has moe-planner {build()}. Install the same one on both"
            raise ScenarioError(f"--scheduler: {rule}.")
        future.release()
        yield numbers[future.key], pickle.loads(reply)


def _remote(wanted: str) -> Callable[[bytes], bytes | str]:
    """A closure travels by value, so it can report a worker that lacks this planner, and the scheduler needs none."""

    def answer(parcel: bytes) -> bytes | str:
        try:
            from planner.studies.sweeps import tasks
        except ImportError:
            return "no moe-planner"
        if tasks.build() != wanted:
            return f"moe-planner {tasks.build()}"
        with tasks.ONE_AT_A_TIME:
            return pickle.dumps(tasks.perform(pickle.loads(parcel)))

    return answer
