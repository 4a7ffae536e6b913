"""What an event in the browser does to the state: a choice in a menu, typed keys, an upload, or a link."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import NamedTuple, TypedDict

from planner.files.errors import ScenarioError, shown
from planner.spec.loading.scenario import parse_settings
from planner.views.dashboard import controls
from planner.views.dashboard.answers import Answers
from planner.views.dashboard.state import LocalScenarios, State


class Event(TypedDict, total=False):
    typed: tuple[str, str]  # what the box of other keys was last filled with, and what it holds now
    chosen: dict[str, str]  # by the key that a menu sets
    files: list[tuple[str, str]]  # each a name and a data URL
    link: tuple[str, str]  # the address of the page that has the link, and the link's


class Outcome(NamedTuple):
    state: State
    problem: str  # why a part of the event was refused
    took_text: bool


def apply(state: State, event: Event, answers: Answers) -> Outcome:
    """Text that is refused stays in its box, and the rest of the event still happens."""
    problem = ""
    took_text = False
    if "typed" in event:
        try:
            state = with_text(state, *event["typed"], answers.offered)
            took_text = True
        except ScenarioError as error:
            problem = str(error)
    try:
        if "chosen" in event:
            state = controls.apply_edits(state, event["chosen"])
            if controls.SCENARIO in event["chosen"]:
                state = state.opened(answers.offered)
        if "files" in event:
            state = answers.diagnoses.with_uploads(state, event["files"])
        if "link" in event:
            state = following(state, *map(State.parse, event["link"]))
    except ScenarioError as error:
        problem = str(error)
    return Outcome(state, problem, took_text)


def with_text(state: State, before: str, text: str, offered: LocalScenarios) -> State:
    """The state with the settings of `text` in place of those of `before`. They may not make it unreadable."""
    earlier_keys = [word.partition("=")[0] for word in _words(before)]
    edited = state.changed(parse_settings(_words(text)), without=earlier_keys)
    try:
        edited.read_for_view(offered)
    except ScenarioError:
        if _is_readable(state, offered):
            raise
    return edited


def _is_readable(state: State, offered: LocalScenarios) -> bool:
    with suppress(ScenarioError):
        return bool(state.read_for_view(offered))
    return False


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ScenarioError(f"{shown(text)}: a quotation mark is not closed.") from None


def following(state: State, drawn: State, link: State) -> State:
    """The state after a click on a link of the page `drawn`. What was changed since that was drawn is kept."""
    if state == drawn:
        return link
    names = [field.name for field in fields(State)]
    differences = {name: getattr(link, name) for name in names if getattr(link, name) != getattr(drawn, name)}
    if "changes" in differences:
        added = {key: text for key, text in link.changes.items() if drawn.changes.get(key) != text}
        dropped = {*added, *(drawn.changes.keys() - link.changes.keys())}
        differences["changes"] = {key: text for key, text in state.changes.items() if key not in dropped} | added
    if differences.get("baseline") == drawn.job.query:  # Pin means the job that the controls show
        differences["baseline"] = state.job.query
    return replace(state, **differences)


def upload_removals(state: State) -> Mapping[str, str]:
    """For each upload, the address without it."""
    removals = {}
    for kind, upload in state.uploads.items():
        others = {other: kept for other, kept in state.uploads.items() if other != kind}
        changes = {} if kind == "scenario" else state.changes
        removals[f"{upload.name} ({kind})"] = replace(state, uploads=others, changes=changes).query
    if state.measured:
        removals["measurements"] = replace(state, measured="").query
    return removals
