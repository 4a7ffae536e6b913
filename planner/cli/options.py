"""The arguments that commands share, and the two forms of an answer."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType
from rich.text import Text

import planner
from planner.cli import completion
from planner.spec.loading.scenario import parse_settings
from planner.spec.scenario import FORMAT
from planner.views.format.text import console, visible


def scenario_argument(help_: str = "A shipped name, or a TOML, JSON or YAML file.") -> Any:
    return typer.Argument(metavar="SCENARIO", help=help_, autocompletion=completion.of("scenario"))


ScenarioName = Annotated[str, scenario_argument()]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. Repeatable.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]


def load(name: str, settings: list[str] | None) -> planner.Scenario:
    return planner.load(name, parse_settings(settings or ()))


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
