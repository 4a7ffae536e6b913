"""Shell completion of the names of shipped scenarios, models, systems, stacks and studies."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from planner.spec.loading.catalog import CatalogKind


def of(*kinds: "CatalogKind", studies: bool = False) -> Callable[[str], list[str]]:
    """A Typer completion callback for an argument that takes a path, or a shipped name of one of these kinds."""

    def complete(incomplete: str) -> list[str]:
        names = _shipped_names(incomplete, kinds, studies)
        if not names:
            return []
        # A shell lists files itself only when it is offered nothing, so they have to be offered beside the names.
        return names + _local_files(incomplete)

    return complete


def any_shipped_name(incomplete: str) -> list[str]:
    """A Typer completion callback for an argument that takes a shipped name of any kind, but no path."""
    from planner.spec.loading import catalog

    return _shipped_names(incomplete, catalog.FOLDERS, studies=True)


def _shipped_names(prefix: str, kinds: Iterable["CatalogKind"], studies: bool) -> list[str]:
    from planner.spec.loading import catalog

    names: list[str] = []
    for kind in kinds:
        names.extend(catalog.names(kind))
    if studies:
        names.extend(catalog.shipped_studies())
    return [name for name in names if name.startswith(prefix)]


def _local_files(prefix: str) -> list[str]:
    names = sorted(os.listdir())  # noqa: PTH208
    return [name for name in names if name.startswith(prefix) and not name.startswith(".")]
