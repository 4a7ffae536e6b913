"""Writing files whole or not at all."""

import errno
import os
import shutil
from pathlib import Path

from planner.files.errors import ScenarioError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_writable(path: Path, ending: str, force: bool) -> None:
    """Refuse, before any work is done, a name that could not be read back or that would replace a file unasked."""
    if path.suffix.lower() != ending:
        raise ScenarioError(f"{path}: the name must end in {ending}.")
    if not os.path.isdir(path.parent):  # noqa: PTH112 - false, not an error, for an impossible name
        raise ScenarioError(f"{path}: cannot be written: there is no folder {path.parent}.")
    if os.path.lexists(path) and not force:
        raise ScenarioError(f"{path}: already exists. Choose another name, or add --force to replace it.")


def write_text(path: Path, text: str) -> None:
    """Write a file so that a failure leaves what was there before. A full disk is an OSError, and not bad input."""
    content = text.encode(errors="replace")  # a file's name need not be Unicode
    try:
        if path.is_dir():
            raise ScenarioError(f"{path}: cannot be written: it is a folder.")
        if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
            path.write_bytes(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        if error.errno in (*NO_ROOM, errno.EPIPE):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise ScenarioError(f"{path}: cannot be written: {error.strerror}.") from None


def _replace(target: Path, content: bytes) -> None:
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
