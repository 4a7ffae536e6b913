"""Why a change leaves a job as fast as it was, read from the links and the transfers of the two results."""

from collections.abc import Sequence

from planner.machine.links import NIC, NVLINK, SPINE, LinkKind
from planner.sim.diagnostics.interval import COMMUNICATION_ACCOUNTS
from planner.sim.result import Result
from planner.studies.step.difference import PART_NAMES
from planner.studies.step.settings import differing_keys

NO_EFFECT = 1e-3  # a smaller change of tokens/s/GPU counts as none
SAME = 1e-6  # times that differ by a smaller share are the same
PRICE = "cluster.usd_per_gpu_hour"
MOST_NAMED = 2  # collectives in one sentence
# The link whose speed a key sets, by how the key starts.
LINK_OF_KEY = {
    "cluster.oversubscription": SPINE,
    "cluster.spine_hop_us": SPINE,
    "cluster.nic_gbps": NIC,
    "cluster.network": NIC,
    "cluster.ring_chunk_kib": NIC,
    "cluster.curves.network.": NIC,
    "cluster.nvlink_gb_per_s": NVLINK,
    "cluster.scale_up": NVLINK,
    "cluster.curves.nvlink.": NVLINK,
}


def why_no_effect(before: Result, after: Result) -> str | None:
    """A sentence on why two jobs get the same tokens/s from a GPU, to within `NO_EFFECT`. None if they do not."""
    if abs(after.step.tokens_per_s_per_gpu / before.step.tokens_per_s_per_gpu - 1) >= NO_EFFECT:
        return None
    keys = differing_keys(before.scenario, after.scenario)
    if not keys:
        return "The two are the same job."
    if keys == [PRICE]:
        return "A price does not change the step."
    keys = [key for key in keys if key != PRICE]
    if link := _only_link(keys):
        return _link_reason(link, before, after)
    return _warned_reason(keys, before, after) or _timeline_reason(before, after)


def _only_link(keys: Sequence[str]) -> LinkKind | None:
    """The link that all of these keys are about, if there is one. What changes the NICs changes the spine too."""
    links = {next((link for start, link in LINK_OF_KEY.items() if key.startswith(start)), None) for key in keys}
    if links == {NIC, SPINE}:
        return NIC
    return links.pop() if len(links) == 1 else None


def _link_reason(link: LinkKind, before: Result, after: Result) -> str:
    crossing = [name for name, transfers in before.step.communication.items() if link.name in transfers.links]
    if not crossing:
        return _no_traffic(link, before)
    if _changed_transfers(before, after, crossing):
        return _slower_transfers(before, after, crossing, link)

    busy_s = max(result.step.link_busy_s[link.name] for result in (before, after))
    label = link.label_on(before.scenario.system)
    reason = f"The {label} is not the narrowest link of what crosses it ({_longest(before, crossing)})."
    if link == SPINE:
        nic_s = before.step.link_busy_s[NIC.name]
        return (
            f"{reason} It carries only the part of a NIC's bytes that leaves a set of leaf switches: in a step it is "
            f"busy for at most {_time(busy_s)}, and a NIC for {_time(nic_s)}."
        )
    return f"{reason} It is busy for at most {_time(busy_s)} of a step of {_time(before.step.time_s)}."


def _no_traffic(link: LinkKind, result: Result) -> str:
    scenario = result.scenario
    gpus, system = scenario.cluster.gpus, scenario.system
    if link == SPINE and gpus <= system.unit_gpus:
        return (
            f"No traffic crosses the spine: the job's {gpus:,} GPUs are under one set of leaf switches, which holds "
            f"{system.unit_gpus:,} (cluster.domains_per_unit)."
        )
    if link == NIC and gpus <= system.gpus_per_domain:
        domain = f"one {system.scale_up_name} domain of {system.gpus_per_domain:,} GPUs"
        return f"No traffic crosses a NIC: the job is inside {domain}."
    return f"No transfer of the GPU that computes longest crosses the {link.label_on(system)}."


def _changed_transfers(before: Result, after: Result, names: Sequence[str]) -> list[str]:
    """Those of the collectives whose time differs, the largest difference first."""
    change_s = {name: abs(_transfer_s(after, [name]) - _transfer_s(before, [name])) for name in names}
    changed = [name for name in names if change_s[name] > NO_EFFECT * _transfer_s(before, [name])]
    return sorted(changed, key=lambda name: -change_s[name])


def _slower_transfers(before: Result, after: Result, names: Sequence[str], link: LinkKind | None = None) -> str:
    """Transfers take another time, and the step does not: either they are hidden, or they are too short to count."""
    changed = _changed_transfers(before, after, names)
    quick, slow = sorted((before, after), key=lambda result: _transfer_s(result, changed))
    quick_s, slow_s = _transfer_s(quick, changed), _transfer_s(slow, changed)
    step_s = slow.step.time_s
    subject = f"The transfers that change ({_listed(changed)})"
    if slow_s - quick_s < NO_EFFECT * step_s:
        return f"{subject} are too short to count: they differ by {_time(slow_s - quick_s)} in {_time(step_s)}."

    reason = (
        f"{subject} are hidden: they take {_time(slow_s)} against {_time(quick_s)}, and the time that the GPU waits "
        f"for transfers differs by {_time(abs(_exposed_s(slow) - _exposed_s(quick)))}."
    )
    if link:
        idle_s = step_s - slow.step.link_busy_s[link.name]
        label = link.label_on(slow.scenario.system)
        reason += f" The {label} is still idle for {_time(idle_s)} of the step's {_time(step_s)}."
    return reason


def _warned_reason(keys: Sequence[str], before: Result, after: Result) -> str | None:
    """The circumstance that the results' own warnings give, if they give one for each key."""
    circumstances: dict[str, str] = {}
    for warning in (*before.warnings, *after.warnings):
        named, found, circumstance = warning.partition(": no effect with ")
        if found:
            circumstances |= dict.fromkeys(named.split(", "), circumstance.removesuffix("."))
    if not all(key in circumstances for key in keys):
        return None
    return f"It has no effect with {', or with '.join(dict.fromkeys(circumstances[key] for key in keys))}."


def _timeline_reason(before: Result, after: Result) -> str:
    step_s = before.step.time_s
    work = (after.step.tokens / after.scenario.cluster.gpus) / (before.step.tokens / before.scenario.cluster.gpus)
    if abs(work - 1) > SAME:
        return f"A GPU has {work:.3g} times the tokens in a step, and takes that much longer or shorter over them."

    change_s = {part: after.step.breakdown_s[part] - time_s for part, time_s in before.step.breakdown_s.items()}
    grows, shrinks = max(change_s, key=change_s.__getitem__), min(change_s, key=change_s.__getitem__)
    if min(change_s[grows], -change_s[shrinks]) >= NO_EFFECT * step_s:
        return (
            f"Two changes cancel: {_time(change_s[grows])} more in {PART_NAMES[grows]}, and "
            f"{_time(-change_s[shrinks])} less in {PART_NAMES[shrinks]}."
        )

    names = list(before.step.communication | after.step.communication)
    changed = _changed_transfers(before, after, names)
    if abs(_transfer_s(after, changed) - _transfer_s(before, changed)) >= NO_EFFECT * step_s:
        return _slower_transfers(before, after, names)

    most = max(change_s, key=lambda part: abs(change_s[part]))
    if abs(change_s[most]) < SAME * step_s:
        return "Nothing that the step waits for depends on it."
    return f"It is too small to count: {PART_NAMES[most]} changes most, by {_time(abs(change_s[most]))}."


def _transfer_s(result: Result, names: Sequence[str]) -> float:
    transfers = result.step.communication
    return sum(transfers[name].time_s for name in names if name in transfers)


def _exposed_s(result: Result) -> float:
    """The waits for transfers, with the part of the optimizer's step in which it does not compute."""
    in_passes_s = sum(result.step.breakdown_s[account] for account in COMMUNICATION_ACCOUNTS)
    return in_passes_s + result.optimizer.time_s - result.optimizer.compute_s


def _longest(result: Result, names: Sequence[str]) -> str:
    return _listed(sorted(names, key=lambda name: -_transfer_s(result, [name])))


def _listed(names: Sequence[str]) -> str:
    text = ", ".join(names[:MOST_NAMED])
    if len(names) > MOST_NAMED:
        text += f" and {len(names) - MOST_NAMED} more"
    return text


def _time(time_s: float) -> str:
    if time_s < 0.1:
        return f"{round(time_s * 1000, 2):.3g} ms"
    return f"{time_s:.3g} s" if time_s < 100 else f"{time_s:,.0f} s"
