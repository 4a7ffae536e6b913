"""Why one step is faster than another: the part of the step, and the collective in it, that differ most."""

from dataclasses import dataclass

from planner.machine.links import link_labels
from planner.sim.diagnostics.bottleneck import MEMORY_PARTS
from planner.sim.result import Result

PART_NAMES = {
    "compute": "compute",
    "recompute": "recompute",
    "host": "waiting for the host",
    "bubble": "the pipeline bubble",
    "optimizer": "the optimizer step",
    "tp": "exposed TP traffic",
    "cp": "exposed CP traffic",
    "ep": "exposed dispatch and combine",
    "pp": "exposed pipeline sends",
    "dp": "exposed gathers and reductions",
    "offload": "exposed copies to and from the host",
    "slowest_gpu": "waiting for the slowest GPU",
}
# The part of the step that waits for a collective, by the first word of the collective's name.
PART_OF_COLLECTIVE = {
    "tp": "tp",
    "etp": "tp",
    "cp": "cp",
    "ep": "ep",
    "pp": "pp",
    "dense": "dp",
    "expert": "dp",
    "muon": "optimizer",
    "offload": "offload",
}
MIN_SHARE_OF_PART = 0.25  # a collective is named only if it differs by this share of its part's difference
SAME_SPEED = 1e-6


@dataclass(frozen=True)
class Difference:
    """A winner against a loser.

    `speedup` is the ratio of their tokens/s/GPU. `saved_s` is what the winner saves in each part of its step, against
    the loser's time for as many tokens a GPU. `part` is the key of `saved_s` that explains most, or "memory" if only
    the winner fits, or None if they are as fast. `reason` says it in words, with the winner's figure first.
    """

    speedup: float
    saved_s: dict[str, float]
    part: str | None
    reason: str


def merit(result: Result) -> tuple[bool, float]:
    """The key by which the greatest result wins: one that fits, and then the fastest for its GPUs."""
    return result.fits, result.step.tokens_per_s_per_gpu


def difference(winner: Result, loser: Result) -> Difference:
    speedup = winner.step.tokens_per_s_per_gpu / loser.step.tokens_per_s_per_gpu
    scale = _tokens_per_gpu(winner) / _tokens_per_gpu(loser)
    winner_s = winner.step.breakdown_s
    loser_s = {part: time_s * scale for part, time_s in loser.step.breakdown_s.items()}
    saved_s = {part: loser_s[part] - winner_s[part] for part in winner_s}
    if winner.fits and not loser.fits:
        return Difference(speedup, saved_s, "memory", _memory_reason(winner, loser))
    if abs(speedup - 1) < SAME_SPEED:
        return Difference(speedup, saved_s, None, "the same speed")

    part = max(saved_s, key=lambda name: saved_s[name])
    reason = f"{PART_NAMES[part]}, {_against(winner_s[part], loser_s[part])}"
    if scale != 1:
        reason += " for as many tokens a GPU"
    if collective := _collective_reason(winner, loser, part, scale, saved_s[part]):
        reason += f"; {collective}"
    return Difference(speedup, saved_s, part, reason)


def _memory_reason(winner: Result, loser: Result) -> str:
    """What each needs, and then what each GPU holds or, if that is the same, the part of memory that differs most."""
    ours, theirs = winner.memory, loser.memory
    if theirs.fits_gpu:
        needs = f"{ours.host_gib:,.1f} of {ours.host_capacity_gib:,.1f} GiB"
        return f"the host's memory, {needs} against {theirs.host_gib:,.1f} of {theirs.host_capacity_gib:,.1f}"
    reason = f"memory, {ours.needed_gib:,.1f} GiB against {theirs.needed_gib:,.1f}"
    if ours.capacity_gib != theirs.capacity_gib:
        return f"{reason}, on GPUs of {ours.capacity_gib:,.1f} GiB against {theirs.capacity_gib:,.1f}"
    part = max(ours.breakdown_gib, key=lambda name: theirs.breakdown_gib[name] - ours.breakdown_gib[name])
    sizes = f"{ours.breakdown_gib[part]:,.1f} GiB against {theirs.breakdown_gib[part]:,.1f}"
    return f"{reason}; {MEMORY_PARTS.get(part, part)} {sizes}"


def _tokens_per_gpu(result: Result) -> float:
    return result.step.tokens / result.scenario.cluster.gpus


def _against(winner_s: float, loser_s: float) -> str:
    """Two times, with as many decimals as tell them apart."""
    decimals = next((count for count in range(1, 6) if abs(loser_s - winner_s) >= 10 ** (1 - count)), 6)
    return f"{winner_s:,.{decimals}f} s against {loser_s:,.{decimals}f}"


def _collective_reason(winner: Result, loser: Result, part: str, scale: float, part_saved_s: float) -> str:
    """The collective of that part on which the loser spends most beyond the winner, and how its group differs."""
    ours, theirs = winner.step.communication, loser.step.communication
    names = [name for name in theirs if PART_OF_COLLECTIVE.get(name.split()[0]) == part]
    ours_s = {name: ours[name].time_s if name in ours else 0.0 for name in names}
    saved_s = {name: theirs[name].time_s * scale - ours_s[name] for name in names}
    name = max(names, key=lambda name: saved_s[name], default=None)
    if name is None or saved_s[name] < MIN_SHARE_OF_PART * part_saved_s:
        return ""
    if name not in ours:
        return f"it has no {name}"
    reason = f"{name} runs {_against(ours_s[name], theirs[name].time_s * scale)}"
    if ours[name].ranks != theirs[name].ranks:
        reason += f", among {ours[name].ranks:,} GPUs against {theirs[name].ranks:,}"
    if ours[name].links != theirs[name].links:
        reason += f", over {_links(winner, name)} against {_links(loser, name)}"
    return reason


def _links(result: Result, collective: str) -> str:
    links = result.step.communication[collective].links
    return "+".join(link_labels(result.scenario.system)[name] for name in links)
