"""The kinds of link. The fabric, the collectives, the replays, the search's bounds and the results all read this."""

from typing import Literal, NamedTuple

from planner.spec.system import System

Tier = Literal["nvlink", "network"]


class LinkKind(NamedTuple):
    """One kind of edge in the fabric's graph."""

    name: str  # in loads, tallies and results
    label: str  # for people
    tier: Tier  # which of a system's curves gives its efficiency. A transfer is as slow as a tier's slowest link
    per_gpu: bool  # whether each GPU has its own. Otherwise the GPUs under one leaf switch share it
    contended_by_sends: bool  # whether sends between pipeline stages slow a replayed pass that uses it
    slowed_by: str | None  # the key of `[simulation]` that slows it for single ranks

    def label_on(self, system: System) -> str:
        """Its name for people on one system. AMD's GPUs have xGMI in NVLink's place."""
        return system.scale_up_name if self.tier == "nvlink" else self.label


NVLINK = LinkKind("nvlink", "NVLink", "nvlink", per_gpu=True, contended_by_sends=False, slowed_by="slow_nvlinks")
NIC = LinkKind("nic", "NIC", "network", per_gpu=True, contended_by_sends=True, slowed_by="slow_nics")
SPINE = LinkKind("spine", "spine", "network", per_gpu=False, contended_by_sends=True, slowed_by=None)

LINKS = (NVLINK, NIC, SPINE)
_BY_NAME: dict[object, LinkKind] = {link.name: link for link in LINKS}


class HostLink(NamedTuple):
    """One way of a GPU's own link to its host's memory: PCIe, or Grace's C2C. It is no part of the fabric."""

    name: str
    label: str


TO_HOST, FROM_HOST = HOST_LINKS = HostLink("to_host", "to host"), HostLink("from_host", "from host")
EVERY_LINK: tuple[LinkKind | HostLink, ...] = (*LINKS, *HOST_LINKS)


def link_labels(system: System) -> dict[str, str]:
    """Every link's name for people on one system, by its name in results."""
    return {link.name: link.label_on(system) for link in LINKS} | {link.name: link.label for link in HOST_LINKS}


def link_named(name: object) -> LinkKind:
    """A link that is not listed is a mistake in the code, and must not be dropped from a cost in silence."""
    if name not in _BY_NAME:
        raise LookupError(f"{name!r} is not a kind of link: LINKS has {', '.join(link.name for link in LINKS)}")
    return _BY_NAME[name]
