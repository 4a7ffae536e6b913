"""The command that reads a real run's launch files and log."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import planner
from planner.cli.options import AsJson, EnvOption, Force, SetOption, parse_env
from planner.cli.output import answer, next_step, say
from planner.files.errors import ScenarioError
from planner.files.write import check_writable, write_text

if TYPE_CHECKING:
    from planner.studies.importing.result import ImportedRun


def import_files(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="One run's scripts, configs, logs and config.json.")
    ],
    env: EnvOption = None,
    settings: SetOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the scenario as a .toml file.")
    ] = None,
    runs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the measured run to a .jsonl file of runs.")
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Make a scenario from a launch script or a log.

    It reads Megatron, ms-swift, torchtitan and DeepSpeed files, and never runs them.

    Example: planner import train.sh train.log --set cluster.system=h100
    """
    from planner.spec.loading.scenario import parse_settings
    from planner.views.terminal.imported import import_screen, scenario_file

    if output:
        check_writable(output, ".toml", force)
        if any(output.resolve() == file.resolve() for file in files):
            raise ScenarioError(f"{output}: it is one of the files to import. Choose another name.")
    if runs:
        check_writable(runs, ".jsonl", force=True)
    run = planner.import_run(files, parse_settings(settings or ()), env=parse_env(env))
    if runs:
        _add_run(runs, run)
    if output:
        write_text(output, scenario_file(run))
    answer(as_json, run.to_dict(), lambda: import_screen(run))
    if output:
        say(next_step(output))


def _add_run(path: Path, run: "ImportedRun") -> None:
    from planner.files.read import read_text

    if not run.measured:
        reasons = " ".join(note for note in run.notes if note.startswith("No")) or "Give its log too."
        raise ScenarioError(f"--runs {path}: the files show no measurement of this run. {reasons}")
    lines = read_text(path).splitlines() if path.exists() else []
    line = json.dumps(run.run_line())
    if line in lines:
        say(f"{path} has this run already.")
        return
    write_text(path, "\n".join([*lines, line, ""]))
    say(f"Added the run to {path}.")
