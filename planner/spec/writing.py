"""Writing files whole or not at all."""

import os
from pathlib import Path

from planner.spec.errors import ScenarioError


def check_writable(path: Path, ending: str, force: bool) -> None:
    """Refuse, before any work is done, a name that could not be read back or that would replace a file unasked."""
    if path.suffix.lower() != ending:
        raise ScenarioError(f"{path}: the name must end in {ending}.")
    if not os.path.isdir(path.parent):  # noqa: PTH112 - false, not an error, for an impossible name
        raise ScenarioError(f"{path}: cannot be written: there is no folder {path.parent}.")
    if os.path.lexists(path) and not force:
        raise ScenarioError(f"{path}: already exists. Choose another name, or add --force to replace it.")


def write_text(path: Path, text: str) -> None:
    """Write a file so that a failure leaves what was there before."""
    if path.is_dir():
        raise ScenarioError(f"{path}: cannot be written: it is a folder.")
    stream = path.exists() and not path.is_file()  # a pipe or a device is written to, never replaced
    target = path if stream else path.resolve()
    draft = target if stream else target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        draft.write_text(text, encoding="utf-8")
        if not stream:
            draft.replace(target)
    except OSError as error:
        raise ScenarioError(f"{path}: cannot be written: {error.strerror}.") from None
    finally:
        if not stream and draft.exists():
            draft.unlink()
