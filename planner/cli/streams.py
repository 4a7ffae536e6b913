"""Standard output and standard error, which may be closed, full, or unable to take every character."""

import io
import os
import sys


def prepare() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if (out := sys.__stdout__) and out is sys.stdout and isinstance(out.buffer, io.RawIOBase):
        # With PYTHONUNBUFFERED, Python drops the rest of a write that a full disk cuts short, and says nothing.
        sys.stdout = open(1, "w", encoding=out.encoding, errors="replace", closefd=False)  # noqa: SIM115


def settle() -> None:
    """Drop what cannot be written, or Python would try again as it ends, complain, and change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
