"""The events of a PyTorch profiler trace: Kineto's JSON, plain or gzipped, read as a stream."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import ijson

from planner.files.errors import ScenarioError

GZIP_MAGIC = b"\x1f\x8b"
HEAD_BYTES = 2**18
# In a large job, the descriptions of the process groups can fill the head before the events start.
TRACE_KEYS = ('"traceEvents"', '"distributedInfo"', '"deviceProperties"')
MAX_GIB = 4  # of JSON
TOO_LARGE = f"a trace is limited to {MAX_GIB} GiB of JSON. Profile two or three steps, without stacks."


class _Utf8Stream:
    """A file's text as UTF-8, up to the limit."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        self.file = file
        self.decoder = codecs.getincrementaldecoder(encoding)(errors="replace")

    def read(self, size: int) -> bytes:
        content = self.file.read(size)
        if self.file.tell() > MAX_GIB * 2**30:
            raise ScenarioError(TOO_LARGE)
        return self.decoder.decode(content).encode()


@contextmanager
def _opened(path: Path) -> Iterator[_Utf8Stream]:
    """Whatever goes wrong in reading becomes a message that names the file."""
    try:
        with path.open("rb") as file:
            is_gzip = file.read(2) == GZIP_MAGIC
            file.seek(0)
            yield _Utf8Stream(gzip.GzipFile(fileobj=file) if is_gzip else file)
    except ScenarioError as error:
        raise error.at(path) from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise ScenarioError("the gzip file is damaged or cut short.").at(path) from None
    except (ijson.JSONError, UnicodeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")[:80]
        raise ScenarioError(f"the trace is cut short, or is not JSON: {reason}.").at(path) from None
    except (OSError, ValueError) as error:
        raise ScenarioError(f"cannot be read: {getattr(error, 'strerror', None) or error}.").at(path) from None


def head(path: Path) -> str:
    """The start of any file's text, by which its kind is told."""
    with _opened(path) as stream:
        return stream.read(HEAD_BYTES).decode()


def is_trace(start: str) -> bool:
    return start.lstrip().startswith("{") and any(key in start for key in TRACE_KEYS)


def rank_and_gpus(path: Path) -> tuple[int | None, int | None]:
    """The traced rank and the size of its job, where the trace gives them."""
    with _opened(path) as stream:
        info = next(ijson.items(stream, "distributedInfo", use_float=True), None)
    if not isinstance(info, dict):
        return None, None
    return _whole(info.get("rank")), _whole(info.get("world_size"))


def _whole(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) else None


def events(path: Path) -> Iterator[dict[str, Any]]:
    """The events that have a duration, one at a time."""
    with _opened(path) as stream:
        if path.stat().st_size > MAX_GIB * 2**30:
            raise ScenarioError(TOO_LARGE)
        for event in ijson.items(stream, "traceEvents.item", use_float=True):
            if isinstance(event, dict) and event.get("ph") == "X":
                yield event
