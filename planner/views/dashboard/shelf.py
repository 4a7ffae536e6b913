"""Where answers and uploaded measurements are kept, so that they outlive the worker process that made them."""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Value = TypeVar("Value")

MAX_BYTES = 128 * 2**20


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...


class LatestUsed:
    """A store of bounded size, which drops what has been unused for longest."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: str, data: bytes) -> None:
        with self._lock:
            self._bytes += len(data) - len(self._entries.pop(key, b""))
            self._entries[key] = data
            while self._bytes > self._max_bytes and len(self._entries) > 1:
                self._bytes -= len(self._entries.popitem(last=False)[1])


class Shelf:
    """Objects by name, in a store. All that it unpickles, it has pickled itself."""

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or LatestUsed()

    def get(self, key: str) -> Any:
        """None if there is no such object."""
        data = self._store.get(key)
        return None if data is None else pickle.loads(data)

    def put(self, key: str, value: object) -> None:
        self._store.put(key, pickle.dumps(value))

    def kept(self, key: str, compute: Callable[[], Value]) -> Value:
        """The object of this name, which is computed if it is not there."""
        value: Value | None = self.get(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value
