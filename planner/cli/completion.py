"""What the shell offers for a word that may be a shipped name."""

import os
from collections.abc import Callable

from planner.spec.loading import catalog


def of(*kinds: catalog.CatalogKind, studies: bool = False, files: bool = True) -> Callable[[str], list[str]]:
    """A shell lists files itself only if nothing is offered, so those that begin like a name are offered with it."""

    def complete(incomplete: str) -> list[str]:
        from planner.studies.sweeps import study_file

        known = [name for kind in kinds for name in catalog.names(kind)] + list(study_file.shipped() if studies else ())
        names = [name for name in known if name.startswith(incomplete)]
        near = sorted(os.listdir()) if names and files else []  # noqa: PTH208
        return names + [name for name in near if name.startswith(incomplete) and not name.startswith(".")]

    return complete
