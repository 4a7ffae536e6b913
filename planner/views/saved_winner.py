"""A search's winner as a scenario file, under a comment that says what to bear in mind."""

import textwrap
from collections.abc import Collection, Iterator, Sequence

import tomli_w

from planner.files.errors import either
from planner.files.tree import flattened, without
from planner.sim.result import Result
from planner.studies.frameworks.limits import FRAMEWORKS
from planner.studies.search.result import SearchResult, Sizing
from planner.views.format.gaps import proof, remedy, sizing_caveat
from planner.views.format.search import Labels, framework_of, runs_on
from planner.views.format.settings import set_option
from planner.views.format.text import visible

COMMENT_WIDTH = 118


def search_cautions(found: SearchResult) -> Iterator[str]:
    """What to tell the user who has saved the winner."""
    yield from _winner_cautions(found)
    if found.recommended and found.recommended is not found.best[0]:
        label = Labels(found).of(found.recommended)
        yield f"This is the winner. The --set options for layout {label}, which is recommended, are at its head."


def _winner_cautions(found: SearchResult) -> Iterator[str]:
    winner = found.best[0]
    if found.interrupted:
        yield "The search was interrupted, and this is the best so far."
    if not found.proven:
        yield f"This layout is {proof(found.gap, proven=False)}. {remedy(found)}"
    if found.changes:
        yield f"For {framework_of(found)}, it has {'; '.join(found.changes)}."
    if not runs_on(winner):
        launchable = [to for to in FRAMEWORKS if found.launchable.get(to) or found.interrupted]
        way_out = f" For one that does, search with --for {either(launchable)}." if launchable else ""
        yield f"No export target runs this layout as it is.{way_out}"


def size_cautions(sizing: Sizing) -> Iterator[str]:
    if caveat := sizing_caveat(sizing):
        yield caveat
    if sizing.result and not runs_on(sizing.result):
        yield "No export target runs this layout as it is. For one that does, search this file with --for."


def search_file(found: SearchResult, effort: Collection[str] = ()) -> str:
    """`effort` is the keys of `[search]` that were set for this search alone, and are left out."""
    winner = found.best[0]
    labels = Labels(found)
    lines = [f"The winner of `planner search`{_if_proven(found)}.", *_winner_cautions(found)]
    comment = _wrapped(lines)
    for trial in found.trials:
        if trial.result is not winner:
            role = "is recommended" if trial.result is found.recommended else "is also worth a short trial"
            comment.append(f"Layout {labels.of(trial.result)} {role}. To run or export it, add:")
            comment.append(f"  {' '.join(_options_for(trial.result, winner))}")
    return _file(comment, winner, effort)


def size_file(sizing: Sizing, effort: Collection[str] = ()) -> str:
    assert sizing.result
    lines = [f"The answer of `planner size`{_if_proven(sizing)}.", *size_cautions(sizing)]
    return _file(_wrapped(lines), sizing.result, effort)


def _if_proven(found: SearchResult | Sizing) -> str:
    return f", {proof(found.gap, proven=True)}" if found.proven else ""


def _options_for(other: Result, saved: Result) -> Iterator[str]:
    """The overrides that turn the saved scenario into another of the same search."""
    before = flattened(saved.scenario.as_given())
    after = flattened(other.scenario.as_given())
    for key in before | after:
        if before.get(key) != after.get(key) and not key.startswith("about."):
            yield set_option(key, after.get(key, "auto"))


def _wrapped(sentences: Sequence[str]) -> list[str]:
    return [line for text in sentences for line in textwrap.wrap(text, COMMENT_WIDTH, break_on_hyphens=False)]


def _file(comment: Sequence[str], winner: Result, effort: Collection[str]) -> str:
    tree = winner.scenario.as_given()
    if search := without(tree.pop("search", {}), *effort):
        tree["search"] = search
    head = "".join(f"# {visible(line)}\n" for line in comment)
    return f"{head}\n{tomli_w.dumps(tree)}"
