"""Atomic writes: a file is written whole, or left as it was."""

import errno
import os
import shutil
from pathlib import Path

from planner.files.errors import ScenarioError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The errors of a full disk, a spent quota and a file past the size limit."""


def check_writable(path: Path, ending: str, force: bool) -> None:
    """Check an output path before any work is done.

    It must have the extension `ending`, so that it can be read back, and only `force` lets it replace a file.
    """
    if path.suffix.lower() != ending:
        raise ScenarioError(f"{path}: the name must end in {ending}.")
    if not os.path.isdir(path.parent):  # noqa: PTH112 - Path.is_dir raises on an impossible name
        raise ScenarioError(f"{path}: cannot be written: there is no folder {path.parent}.")
    if os.path.lexists(path) and not force:
        raise ScenarioError(f"{path}: already exists. Choose another name, or add --force to replace it.")


def write_text(path: Path, text: str) -> None:
    """Write a file atomically.

    A bad path is a `ScenarioError`. A full disk or a closed pipe is not bad input, and stays an `OSError`.
    """
    content = text.encode(errors="replace")  # the text may quote a file name that is not Unicode
    try:
        if path.is_dir():
            raise ScenarioError(f"{path}: cannot be written: it is a folder.")
        if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
            path.write_bytes(content)
        else:
            _replace_atomically(Path(os.path.realpath(path)), content)
    except OSError as error:
        if error.errno in (*NO_ROOM, errno.EPIPE):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise ScenarioError(f"{path}: cannot be written: {error.strerror}.") from None


def _replace_atomically(target: Path, content: bytes) -> None:
    """Write a temporary file beside the target, with the target's permissions, and rename it over the target."""
    draft = target.with_name(f".planner-{os.urandom(6).hex()}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # a network disk may say only now that it is full
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
