"""What commands print: answers on standard output; remarks and progress on standard error."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from planner.spec.scenario import FORMAT
from planner.views.format.text import console, visible


def answer(as_json: bool, tree: dict[str, Any], screen: Callable[[], RenderableType]) -> None:
    if as_json:
        print(json.dumps({"format": FORMAT} | tree, indent=2, allow_nan=False), flush=True)
    else:
        console().print(screen())


def say(words: str) -> None:
    """A remark on standard error. If that is closed or full, the work goes on without it."""
    with suppress(OSError):
        print(visible(words), file=sys.stderr, flush=True)


def next_step(scenario: Path) -> str:
    return visible(f"Wrote {scenario}. Next: planner run {shlex.quote(str(scenario))}")


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A line that says how far the work is, on standard error and only if that is a terminal."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        yield lambda _: None
        return
    with errors.status("reading") as status:
        yield lambda words: status.update(Text(words))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A progress bar, on standard error and only if that is a terminal."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        yield lambda done, total: None
        return
    from rich import progress as bars

    times = (bars.TimeElapsedColumn(), "left", bars.TimeRemainingColumn())
    parts = (bars.SpinnerColumn(), label, bars.BarColumn(30), bars.MofNCompleteColumn(), *times)
    with bars.Progress(*parts, console=errors, transient=True, speed_estimate_period=600) as bar:
        task = bar.add_task(label, total=None)

        def report(done: int, total: int) -> None:
            if bar.tasks[0].total is None:  # rows from an earlier run say nothing of the speed
                bar.reset(task, total=total, completed=done)
            bar.update(task, completed=done)

        yield report
