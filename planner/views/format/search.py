"""A search's answer in words, for the screen, the report and the dashboard."""

from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from planner.sim.result import Result
from planner.studies.frameworks.launchable import targets_that_run
from planner.studies.search.result import Launchable, SearchResult
from planner.studies.step.difference import SAME_SPEED
from planner.studies.step.lead import lead
from planner.views.format.gaps import gap_percent, proof, remedy
from planner.views.format.leads import chance, lead_cell, lead_phrase
from planner.views.format.phrases import interval
from planner.views.format.settings import parallelism_text
from planner.views.format.text import figure, plural, seconds
from planner.workload.legality import legal_job

MAX_SMALLER = 3
NO_TARGET = "No export target runs it as it is."
LAUNCH_TITLE = "The best that each export target runs as it is"
SMALLER_TITLE = "Less memory, for a longer step"
TRIALS_TITLE = "Worth a short real trial"


def headline(found: SearchResult) -> str:
    """The winner's step, and how far it is proven."""
    winner = "The best"
    if found.interrupted:
        winner = "Interrupted. The best so far"
    if found.to:
        winner += f" for {found.to}"
    return f"{winner} takes {seconds(found.best[0].step.time_s)} a step, {proof(found.gap, found.proven)}."


def nothing_fits(found: SearchResult) -> str:
    return f"Nothing fits that {found.to} runs" if found.to else "Nothing fits"


class Labels:
    """A short name for each layout of an answer: its place among the best, or else a letter."""

    def __init__(self, found: SearchResult) -> None:
        self._known = list(map(_identity, found.best))
        self._ranked = len(found.best)
        targets = [target.result for target in targets_by_speed(found).values() if target.result]
        for result in [*targets, *smaller(found), *(trial.result for trial in found.trials)]:
            if result not in self:
                self._known.append(_identity(result))

    def __contains__(self, result: Result) -> bool:
        return _identity(result) in self._known

    def of(self, result: Result) -> str:
        place = self._known.index(_identity(result))
        return str(place + 1) if place < self._ranked else ascii_uppercase[place - self._ranked]

    def is_ranked(self, result: Result) -> bool:
        return self.of(result).isdigit()


def _identity(result: Result) -> object:
    """What is equal in two searches' results for one layout."""
    scenario = result.scenario
    return scenario.layout, scenario.training, scenario.optimizer, scenario.stack


def smaller(found: SearchResult) -> list[Result]:
    """A few of the trade-off that are not among the best: the first, the last, and some evenly between."""
    results = [result for result in found.tradeoff if not any(result is best for best in found.best)]
    if len(results) <= MAX_SMALLER:
        return results
    return [results[round(place * (len(results) - 1) / (MAX_SMALLER - 1))] for place in range(MAX_SMALLER)]


def chances(found: SearchResult) -> list[str]:
    """Beside `best`. They are left out where they would mislead: for one row, or if better layouts may be missing."""
    if len(found.best) == 1 or not found.proven:
        return [""] * len(found.best)
    return list(map(chance, found.chance_fastest))


def against_winner(found: SearchResult, result: Result) -> str:
    """The change in the step from the winner's, with its 80% interval."""
    winner = found.best[0]
    return "" if result is winner else lead_cell(lead(winner, result))


# Export targets


def runs_on(result: Result) -> list[str]:
    """The export targets that run a layout as it is."""
    return targets_that_run(legal_job(result.scenario))


def targets_by_speed(found: SearchResult) -> dict[str, Launchable]:
    """Those without a layout come last. A search for one target says nothing of the others."""
    if found.to:
        return {}

    def step_s(to: str) -> float:
        result = found.targets[to].result
        return result.step.time_s if result else float("inf")

    return {to: found.targets[to] for to in sorted(found.targets, key=step_s)}


def target_remarks(found: SearchResult, target: Launchable) -> list[str]:
    """Why a target has no layout, or else what its layout needs and how sure that is."""
    if target.result is None:
        return [target.why_none or ""]
    remarks = []
    if target.changes:
        remarks.append(f"with {'; '.join(target.changes)}")
    if target.result.step.time_s < (1 - SAME_SPEED) * found.best[0].step.time_s:
        why = "which was searched without those changes" if target.changes != found.changes else "within that one's gap"
        remarks.append(f"quicker than the winner, {why}")
    if target.gap is None:
        remarks.append("not proven: its own search did not finish")
    elif not target.proven:
        remarks.append(proof(target.gap, proven=False))
    return remarks


def _target_to_use(found: SearchResult) -> tuple[str, Result] | None:
    if found.to or not found.export_to:
        return None
    result = found.launchable[found.export_to]
    return (found.export_to, result) if result else None


def launch_commands(found: SearchResult, command: Sequence[str]) -> list[list[str]]:
    """The words of the commands that save and export a target's layout. `command` gave this answer."""
    chosen = _target_to_use(found)
    if chosen is None:
        return []
    to, _ = chosen
    return [[*command, f"--for {to}", f"-o {to}.toml"], ["planner export", f"{to}.toml", f"--to {to}"]]


# The conclusion


def conclusion_rows(found: SearchResult, labels: Labels) -> Iterator[tuple[str, str]]:
    """The winner, the scenario's own layout against it, and which layout to launch."""
    yield "Winner", _winner_text(found, labels)
    yield from change_rows(found)
    if found.own:
        yield "Own layout", _own_text(found, found.own, labels)
    if found.recommended and has_a_choice(found):
        instead = "" if found.recommended is found.best[0] else ", and not the winner"
        yield "Recommended", f"Layout {labels.of(found.recommended)}{instead}. {found.why_recommended}"
    if chosen := _target_to_use(found):
        to, result = chosen
        step = seconds(result.step.time_s)
        yield "To export", f"Layout {labels.of(result)}, on {to} at {step}: the best found that it runs as it is."


def has_a_choice(found: SearchResult) -> bool:
    """Whether several layouts were found to fit, so that there is something to recommend and to try."""
    return len(found.trials) > 1


def framework_of(found: SearchResult) -> str:
    """The one for which the search made its `changes`."""
    return found.to or found.scenario.stack.supports.limits_of


def change_rows(found: SearchResult) -> list[tuple[str, str]]:
    """What the search changed beside the layout."""
    return [("Changed", f"For {framework_of(found)}: {'; '.join(found.changes)}.")] if found.changes else []


def _winner_text(found: SearchResult, labels: Labels) -> str:
    winner = found.best[0]
    step = winner.step
    text = (
        f"Layout {labels.of(winner)}{'' if found.proven else ', not proven'}: {seconds(step.time_s)} a step "
        f"(80% interval {interval(step)}), {figure(step.tokens_per_s_per_gpu)} tokens/s/GPU, MFU {step.mfu:.1%}"
    )
    if winner.run:
        text += f"; {figure(winner.run.days)} days and ${figure(winner.run.cost_usd)} with no failures"
    if targets := runs_on(winner):
        return f"{text}. It runs as it is on {' and '.join(targets)}."
    return f"{text}. {NO_TARGET}"


def _own_text(found: SearchResult, own: Result, labels: Labels) -> str:
    name = parallelism_text(own)
    if own in labels:
        name += f" (layout {labels.of(own)})"
    if not own.fits:
        return f"{name} does not fit."
    text = f"{name} takes {seconds(own.step.time_s)}"
    if own in labels and labels.of(own) == labels.of(found.best[0]):
        return f"{text}, and is the winner."
    if found.changes:
        text += ", without those changes"
    if own.memory.needed_gib > found.limit_gib:
        text += f", but lacks the headroom at {own.memory.needed_gib:,.1f} GiB"
    return f"{text}. The winner takes {lead_phrase(lead(own, found.best[0]))}."


def effort_text(found: SearchResult) -> str:
    """How much was searched, and what the bounds leave open."""
    capacity_gib = found.scenario.system.memory_gib
    headroom = found.scenario.search.headroom
    limit = f"{found.limit_gib:,.1f} of {capacity_gib:,.1f} GiB ({headroom:.0%} headroom)"
    text = f"{plural(found.screened, 'layout')} screened and {found.simulated:,} simulated, for at most {limit}."
    if not found.unexplored:
        return f"{text} Bounds rule out that any other {'is quicker' if found.best else 'fits'}."
    if not found.best:
        return f"{text} Bounds do not rule out {plural(found.unexplored, 'other')}."
    text += f" No other would simulate over {gap_percent(found.gap)} quicker."
    return text if found.proven else f"{text} {remedy(found)}"
