"""Standard output and standard error, which may be closed, full, or unable to encode every character."""

import io
import os
import sys


def prepare() -> None:
    """Make both streams safe to print to.

    A closed stream goes to the null device, and a character that cannot be encoded is replaced.
    """
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    _buffer_stdout()


def _buffer_stdout() -> None:
    """With PYTHONUNBUFFERED, Python silently drops the rest of a write that a full disk cuts short. A buffer raises."""
    original = sys.__stdout__
    if original and original is sys.stdout and isinstance(original.buffer, io.RawIOBase):
        sys.stdout = open(1, "w", encoding=original.encoding, errors="replace", closefd=False)  # noqa: SIM115


def flush_or_discard() -> None:
    """Flush both streams, and discard what cannot be written.

    Otherwise Python would try again as it exits, print a complaint, and change the exit status.
    """
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            null_device = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_device, stream.fileno())
