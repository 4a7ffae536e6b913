"""The command as a job of a shell, for tests that press Ctrl-C."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

# A test that was started in the background would otherwise hand down its deafness to Ctrl-C.
START = "import signal as s, planner.cli as c; s.signal(s.SIGINT, s.default_int_handler); c.main()"


@contextmanager
def started(*words, before=""):
    """`before` is Python to run first."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", before + START, *words], start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def interrupted(process):
    """Its exit status and standard error. The pipes close only when its workers have gone too."""
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    return process.returncode, errors
