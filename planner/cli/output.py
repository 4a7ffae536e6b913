"""What commands print: answers on standard output; remarks and progress on standard error."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import planner

if TYPE_CHECKING:
    from rich.console import RenderableType


def answer(as_json: bool, tree: dict[str, Any], screen: Callable[[], "RenderableType"]) -> None:
    """Print a command's answer: `tree` as one JSON object with a `format` key, or else what `screen` builds."""
    from planner.views.format.text import console

    if as_json:
        print_json(tree)
    else:
        console().print(screen())


def print_json(tree: dict[str, Any]) -> None:
    """Print what `--json` promises: one object, with a `format` key."""
    from planner.spec.scenario import FORMAT

    print(json.dumps({"format": FORMAT} | tree, indent=2, allow_nan=False), flush=True)


def print_version() -> None:
    print(f"planner {planner.__version__}")


def say(words: str) -> None:
    """Print a remark on standard error. If that stream is closed or full, the work goes on without the remark."""
    from planner.views.format.text import visible

    with suppress(OSError):
        print(visible(words), file=sys.stderr, flush=True)


def next_step(scenario: Path, export_to: str | None = None) -> str:
    """The message for a scenario file that has just been written, with the command that runs or exports it."""
    from planner.views.format.text import visible

    name = shlex.quote(str(scenario))
    command = f"export {name} --to {export_to}" if export_to else f"run {name}"
    return visible(f"Wrote {scenario}. Next: planner {command}")


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Show a status line on standard error, if that is a terminal. Yields a function that sets the line's text."""
    from rich.text import Text

    from planner.views.format.text import console

    stderr = console(stderr=True)
    if not stderr.is_terminal:
        yield lambda _: None
        return
    with stderr.status("reading") as status:
        yield lambda words: status.update(Text(words))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar on standard error, if that is a terminal. Yields a function of (done, total)."""
    from planner.views.format.text import console

    stderr = console(stderr=True)
    if not stderr.is_terminal:
        yield lambda done, total: None
        return

    import rich.progress

    bar = rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        label,
        rich.progress.BarColumn(bar_width=30),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        "left",
        rich.progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        speed_estimate_period=600,
    )
    with bar:
        task = bar.add_task(label, total=None)

        def update(done: int, total: int) -> None:
            if bar.tasks[0].total is None:  # rows resumed from an earlier run must not count toward the speed
                bar.reset(task, total=total, completed=done)
            bar.update(task, completed=done)

        yield update
