"""Running the command in a process group of its own, as a shell does, for tests that press Ctrl-C."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

# A test run that was started in the background ignores SIGINT, and its children would inherit that.
START = """
import signal
import planner.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
planner.cli.main()
"""


@contextmanager
def started(*words, before=""):
    """The running command, whose process group is killed if it has not ended. `before` is Python to run first."""
    command = [sys.executable, "-c", before + START, *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def interrupted(process):
    """Press Ctrl-C, and return the exit status and standard error. The pipes close only once the workers have gone."""
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    return process.returncode, errors
