"""Atomic writes: a file is written whole, or left as it was."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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
    check_can_write(path)
    if os.path.lexists(path) and not force:
        raise ScenarioError(f"{path}: already exists. Choose another name, or add --force to replace it.")


def check_can_write(path: Path) -> None:
    """Raise what `write_text` would. Only making a file there tells: permissions do not show a read-only disk."""
    if not os.path.isdir(path.parent):  # noqa: PTH112 - Path.is_dir raises on an impossible name
        raise ScenarioError(f"{path}: cannot be written: there is no folder {path.parent}.")
    with _writing(path):
        if not _is_pipe_or_device(path):
            draft = _draft_of(Path(os.path.realpath(path)))
            draft.touch(exist_ok=False)
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    """Write a file atomically."""
    content = text.encode(errors="replace")  # the text may quote a file name that is not Unicode
    with _writing(path):
        if _is_pipe_or_device(path):  # it is written to, never replaced
            path.write_bytes(content)
        else:
            _replace_atomically(Path(os.path.realpath(path)), content)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """A bad path is a `ScenarioError`. A full disk or a closed pipe is not bad input, and stays an `OSError`."""
    try:
        if path.is_dir():
            raise ScenarioError(f"{path}: cannot be written: it is a folder.")
        yield
    except OSError as error:
        if error.errno in (*NO_ROOM, errno.EPIPE):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise ScenarioError(f"{path}: cannot be written: {error.strerror}.") from None


def _is_pipe_or_device(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _draft_of(target: Path) -> Path:
    return target.with_name(f".planner-{os.urandom(6).hex()}.part")


def _replace_atomically(target: Path, content: bytes) -> None:
    """Write a temporary file beside the target, with the target's permissions, and rename it over the target."""
    draft = _draft_of(target)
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
