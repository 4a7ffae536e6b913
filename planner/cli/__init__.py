"""The `planner` command line: it parses arguments, calls a study and prints a view of the answer.

`--version` and `--help` must be quick, so the modules of this package import only the standard library, Typer and
`planner.files` at the top. Everything else is imported inside the function that uses it.
"""

import atexit
import gc
import sys

from planner.cli import streams

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


def main() -> None:
    """Run the command in `sys.argv`. Exit with 0 for an answer, 2 for bad input, 130 after Ctrl-C, and 1 otherwise."""
    gc.set_threshold(250_000)  # imports and simulations make many small objects, and few become garbage in cycles
    atexit.register(gc.freeze)  # or Python would search every object for cycles on its way out
    try:
        streams.prepare()
        _run_command()
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    finally:
        streams.flush_or_discard()


def _run_command() -> None:
    """Run the command, and turn an expected error into one line on standard error."""
    # Imported here, so that `main` also handles a Ctrl-C that comes during the imports.
    from planner.cli.output import say
    from planner.files.errors import ScenarioError

    try:
        try:
            _dispatch()
        finally:
            sys.stdout.flush()
    except ScenarioError as error:
        say(f"error: {error}")
        sys.exit(EXIT_BAD_INPUT)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wanted
        sys.exit(EXIT_FAILURE)
    except OSError as error:
        say(f"error: {_describe(error)}")
        sys.exit(EXIT_FAILURE)


def _dispatch() -> None:
    from planner.cli.output import print_version

    if sys.argv[1:] == ["--version"]:  # importing Typer would take most of the time of this answer
        print_version()
        sys.exit(0)

    from planner.cli.app import app

    app(prog_name="planner")


def _describe(error: OSError) -> str:
    from planner.files.write import NO_ROOM

    if error.errno in NO_ROOM:
        return f"{error.filename or 'the output'}: cannot be written: {error.strerror}."
    return str(error)
