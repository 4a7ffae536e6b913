"""Arguments in, a view out."""

import gc
import io
import os
import sys

from planner.cli.app import app
from planner.spec.errors import ScenarioError


def main() -> None:
    """Exit with 0 for an answer, 2 for bad input and 1 for anything else."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    gc.set_threshold(50_000)  # a simulation makes many small objects, and few are in cycles
    try:
        app(prog_name="planner")
    except ScenarioError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # the output's disk is full, or its reader has gone
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
