"""A file from the browser, put on disk for the readers that take a path."""

import base64
from pathlib import Path, PurePosixPath

from planner.files.errors import ScenarioError


def saved(folder: Path, name: str, data_url: str) -> Path:
    """A file keeps the last part of its name, by which a script sources it or a log names its collective."""
    path = folder / PurePosixPath(name).name
    try:
        with path.open("xb") as file:
            file.write(base64.b64decode(data_url.partition(",")[2]))
    except (OSError, ValueError) as error:
        raise ScenarioError(f"{name}: cannot be taken: {getattr(error, 'strerror', error)}.") from None
    return path
