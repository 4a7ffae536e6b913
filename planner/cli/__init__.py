"""Arguments in, a view out."""

import gc
import sys

from planner.cli import streams


def main() -> None:
    """Exit with 0 for an answer, 2 for bad input, 130 after Ctrl-C and 1 for anything else."""
    gc.set_threshold(50_000)  # a simulation makes many small objects, and few are in cycles
    try:
        streams.prepare()
        _run()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        streams.settle()


def _run() -> None:
    """The imports are here so that Ctrl-C is answered during them too."""
    from planner.cli.app import app
    from planner.cli.output import say
    from planner.files.errors import ScenarioError
    from planner.files.write import NO_ROOM

    try:
        try:
            app(prog_name="planner")
        finally:
            sys.stdout.flush()
    except ScenarioError as error:
        say(f"error: {error}")
        sys.exit(2)
    except BrokenPipeError:  # the reader has all that it wanted
        sys.exit(1)
    except OSError as error:
        full = f"{error.filename or 'the output'}: cannot be written: {error.strerror}."
        say(f"error: {full if error.errno in NO_ROOM else error}")
        sys.exit(1)
