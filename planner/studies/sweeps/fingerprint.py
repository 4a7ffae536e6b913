"""Identifying the planner that computes a result, so that results from two different ones are never mixed."""

import hashlib
from functools import cache
from importlib import import_module, resources
from pathlib import Path

from planner.sim.diagnostics.anchors import SITES_FILE
from planner.sim.diagnostics.evidence import EVIDENCE_FILE
from planner.sim.diagnostics.interval import INTERVALS_FILE
from planner.spec.loading import catalog, profiles

PRESENTATION_PACKAGES = ("views", "cli")  # they show results, and cannot change one
FITTED_DATA_FILES = (profiles.CURVES_FILE, profiles.CONSTANTS_FILE, INTERVALS_FILE, EVIDENCE_FILE, SITES_FILE)


def version() -> str:
    return str(import_module("planner").__version__)


@cache
def build_id() -> str:
    """The version with a digest of the code and the fitted constants, since a checkout changes under one version."""
    package = Path(str(resources.files("planner")))
    data_files = [catalog.data_path(name) for name in FITTED_DATA_FILES]
    return f"{version()}+{source_digest(package, data_files)}"


def source_digest(package: Path, data_files: list[Path]) -> str:
    """A digest of `data_files`, and of every module under `package` that can affect a result."""
    modules = []
    for path in sorted(package.rglob("*.py"), key=Path.as_posix):
        top_level = path.relative_to(package).parts[0]
        if top_level not in PRESENTATION_PACKAGES:
            modules.append(path)

    digest = hashlib.sha256()
    for path in modules + data_files:
        digest.update(path.read_text(encoding="utf-8").encode())  # as text, so that line endings do not count
    return digest.hexdigest()[:8]
