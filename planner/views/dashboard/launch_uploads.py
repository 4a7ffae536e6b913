"""Launch scripts, configs and logs from the browser, as the scenario that they describe."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from planner.files.errors import ScenarioError
from planner.files.tree import Tree
from planner.studies.importing.draft import OpenQuestions
from planner.studies.importing.files import is_launch_file
from planner.studies.importing.import_run import import_run
from planner.studies.importing.result import IMPORTED
from planner.views.dashboard.uploaded_file import saved
from planner.views.terminal.imported import remarks

MAX_DESCRIPTION_CHARACTERS = 2000  # it is kept in the page's address
SYSTEM_KEY = "cluster.system"


def imported_scenario(files: list[tuple[str, str]], shown_system: Callable[[], str]) -> Tree | None:
    """None if no file is a launch file. Each is a name and a data URL."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            paths = [saved(Path(folder), name, data_url) for name, data_url in files]
        except ScenarioError:
            return None
        if not any(map(is_launch_file, paths)):
            return None
        try:
            return _scenario(paths, shown_system)
        except OpenQuestions as error:
            raise ScenarioError(f"{error}\nGive those to `planner import -o`, and upload the scenario.") from None
        except ScenarioError as error:
            raise ScenarioError(str(error).replace(f"{folder}/", "")) from None


def _scenario(paths: list[Path], shown_system: Callable[[], str]) -> Tree:
    """Most files do not name the GPU. It is then the one on the page, where a menu can change it."""
    try:
        run = import_run(paths)
        assumed, lines = list(run.assumed), []
    except OpenQuestions as error:
        if error.options != (f"--set {SYSTEM_KEY}=...",):
            raise
        run = import_run(paths, {SYSTEM_KEY: shown_system()})
        assumed, lines = [SYSTEM_KEY, *run.assumed], ["The files do not say which system ran this: choose it."]
    description = IMPORTED + " ".join([f"From {run.framework}.", *lines, *remarks(run)])
    if len(description) > MAX_DESCRIPTION_CHARACTERS:
        description = f"{description[:MAX_DESCRIPTION_CHARACTERS]}... `planner import` shows the rest."
    return run.written | {"about": {"description": description, "assumed": assumed}}
