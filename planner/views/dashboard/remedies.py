"""The ways out of a refusal: the fewest further changes that give the view an answer, and at best one that fits."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner.files.errors import ScenarioError
from planner.sim.diagnostics.warnings import TIGHT
from planner.spec.loading.scenario import parse_value, phases_of
from planner.spec.scenario import Scenario
from planner.studies.common.repair import Setting, best_repair, repair
from planner.studies.step.advice import to_fit
from planner.views.dashboard.answers import Answers
from planner.views.dashboard.state import LocalScenarios, State
from planner.workload.legality import legal_job

MAX_STEPS = 40  # each mends one refusal, and every phase may have its own
# As `refuse` and `phases.inside` word them. A suggestion is offered only after it has been tried.
PHASE = re.compile(r"phase (.+?): ")
KEY = re.compile(r"\b([a-z_]+(?:\.\w+)+)(?: = | is required)")
SUGGESTIONS = re.compile(r" Try (.*)\.$")
NEEDED = re.compile(r'needs ([a-z_]+\.\w+) = "?([\w-]+)')
FOR_REQUIRED_KEYS = {"training.tokens": "1T"}


def remedies(answers: Answers, state: State) -> dict[str, str]:
    """Addresses by their labels, for a state that has no answer in its view."""
    if state.is_only_served(answers.offered):
        return {"Open Serving": state.in_view("serving").query}
    if mended := _mended(answers, state):
        label = f"Set {_settings_text(state, mended)}"
        if not answers.for_view(mended).fits:
            label += " (does not fit)"
        return {label: mended.query}
    for label, undone in _retreats(state):
        if not _refusal(answers, undone):
            return {label: undone.query}
    return {}


def reset(state: State, offered: LocalScenarios) -> State:
    """The state without its changes, but for those that its uploads need to be legal."""
    unchanged = replace(state, changes={})
    if state.uploads and state.view != "serving":
        with suppress(ScenarioError):
            return unchanged.changed(repair(unchanged.read(offered), keep=""))
    return unchanged


def _retreats(state: State) -> Iterator[tuple[str, State]]:
    for key in reversed(list(state.changes)):
        yield f"Undo {key}", state.changed({}, without=[key])
    yield "Undo all changes", replace(state, changes={})
    yield "Remove the uploads", replace(state, changes={}, uploads={})
    yield f"Open {State.scenario}", State(view=state.view)


def _refusal(answers: Answers, state: State) -> str:
    try:
        answers.for_view(state)
    except ScenarioError as error:
        return str(error)
    return ""


def _mended(answers: Answers, state: State) -> State | None:
    latest_key = next(reversed(list(state.changes)), "")
    for _ in range(MAX_STEPS):
        refusal = _refusal(answers, state)
        if not refusal:
            return _with_room_to_serve(answers, state, latest_key)
        phase = _phase_of(refusal)
        prefix = f"phase.{phase}." if phase else ""
        keep = latest_key.removeprefix(prefix)
        changes = {}
        with suppress(ScenarioError):
            if state.view != "serving":
                base = state.read(answers.offered)
                changes = _training_repair(phases_of(base).get(phase, base), refusal, keep)
        changes = changes or _suggested(answers, state, refusal, prefix, keep)
        if not changes:
            break
        state = state.changed({prefix + key: value for key, value in changes.items()})
    return None


def _training_repair(scenario: Scenario, refusal: str, keep: str) -> dict[str, Any]:
    """Changes that make the step legal and then make it fit, if the refusal is the step's."""
    try:
        legal_job(scenario)
        return {}
    except ScenarioError as error:
        if str(error) not in refusal:
            return {}
    changes, result = best_repair(scenario, keep)
    if result and not result.fits:
        for advice in to_fit(result, TIGHT * result.memory.capacity_gib):
            if keep not in advice.changes:
                return changes | advice.changes
    return changes


def _suggested(answers: Answers, state: State, refusal: str, prefix: str, keep: str) -> dict[str, Any]:
    """The first of the refusal's own suggestions after which its key is no longer refused."""
    named = KEY.search(refusal)
    if named is None:
        return {}
    for key, value in sorted(_suggestions(named[1], refusal), key=lambda setting: setting[0] == keep):
        after = _refusal(answers, state.changed({prefix + key: value}))
        if _phase_of(after) != _phase_of(refusal) or KEY.findall(after)[:1] != [named[1]]:
            return {key: value}
    return {}


def _suggestions(key: str, refusal: str) -> list[Setting]:
    """Changes to other keys, then the larger of the counts, then the key's default, and then any words."""
    found = SUGGESTIONS.search(refusal)
    others = [(other, parse_value(text)) for other, text in NEEDED.findall(refusal)]
    values = []
    for text in re.split(r",? or |, ", found[1]) if found else ():
        if other := KEY.match(text):
            others.append((other[1], parse_value(text[other.end() :])))
        else:
            values.append(parse_value(text))
    counts = sorted((value for value in values if isinstance(value, int | float)), reverse=True)
    words = [value for value in values if isinstance(value, str)]
    return others + [(key, value) for value in (*counts, FOR_REQUIRED_KEYS.get(key, "auto"), *words)]


def _phase_of(refusal: str) -> str:
    phase = PHASE.match(refusal)
    return phase[1] if phase else ""


def _with_room_to_serve(answers: Answers, state: State, keep: str) -> State:
    """A deployment that does not fit gets the default instance, if that does."""
    if state.view == "serving" and keep != "inference.gpus" and not answers.serving(state).fits:
        larger = state.changed({"inference.gpus": None})
        with suppress(ScenarioError):
            if answers.serving(larger).fits:
                return larger
    return state


def _settings_text(before: State, after: State) -> str:
    """Such as "micro_batch = 2; sft: cp = 4"."""
    by_phase: dict[str, list[str]] = {}
    for key, text in after.changes.items():
        if before.changes.get(key) != text:
            phase = key.split(".")[1] if key.startswith("phase.") else ""
            name = key.removeprefix(f"phase.{phase}.").removeprefix("training.").removeprefix("layout.")
            by_phase.setdefault(phase, []).append(f"{name} = {text}")
    return "; ".join(f"{phase}: " * bool(phase) + ", ".join(settings) for phase, settings in by_phase.items())
