"""A worker process: it does one task after another for the server, and can be ended at any moment."""

import _thread
import gc
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from planner.files.errors import ScenarioError

FAILED = "The planner failed on this request. The terminal that runs the dashboard says why."


class Line:
    """A worker's line to the server, for the server's store, for progress, and for a request to stop."""

    def __init__(self, pipe: Connection, stop_pipe: Connection) -> None:
        self._pipe = pipe
        self._stop_requested = False
        self._is_stoppable = False
        signal.signal(signal.SIGINT, self._interrupt_if_asked)  # so that only the server answers a real Ctrl-C
        threading.Thread(target=self._listen, args=(stop_pipe,), daemon=True).start()

    def get(self, key: str) -> bytes | None:
        self._pipe.send(("get", key))
        data: bytes | None = self._pipe.recv()
        return data

    def put(self, key: str, data: bytes) -> None:
        self._pipe.send(("put", (key, data)))

    def progress(self, words: str) -> None:
        self._interrupt_if_asked()
        self._pipe.send(("progress", words))

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """In this block, a request to stop raises `KeyboardInterrupt`, once."""
        self._is_stoppable = True
        try:
            self._interrupt_if_asked()
            yield
        finally:
            self._is_stoppable = False

    def _interrupt_if_asked(self, *_: object) -> None:
        if self._stop_requested and self._is_stoppable:
            self._is_stoppable = False
            raise KeyboardInterrupt

    def _listen(self, stop_pipe: Connection) -> None:
        """The pipe closes when the server has gone, even if it was killed."""
        with suppress(EOFError, OSError):
            while True:
                stop_pipe.recv()
                self._stop_requested = True
                _thread.interrupt_main()
        os._exit(0)


def work(pipe: Connection, stop_pipe: Connection, settings: dict[str, Any]) -> None:
    """The worker's main function. `settings` are the arguments of `Actions`."""
    from planner.views.dashboard.actions import Actions

    gc.set_threshold(100_000)  # a timeline makes hundreds of thousands of objects, and few are in cycles
    actions = Actions(Line(pipe, stop_pipe), **settings)
    with suppress(EOFError, OSError):
        while True:
            action, arguments = pipe.recv()
            try:
                reply = {"answer": getattr(actions, action)(**arguments)}
            except ScenarioError as error:
                reply = {"refused": str(error)}
            except ConnectionError:
                return
            except Exception:
                traceback.print_exc()
                reply = {"failed": FAILED}
            pipe.send(("reply", reply))
