"""The question that each point of a sweep or a comparison answers, and how the varied keys decide it."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from planner.files.errors import ScenarioError, either, refuse
from planner.files.tree import Tree, flattened
from planner.spec.loading import phases
from planner.spec.loading.serving import bears_on_serving

Of = Literal["run", "plan", "inference"]
"""Named as the command that gives the same answer for one scenario."""

QUESTIONS: tuple[Of, ...] = get_args(Of)
DECISION = "decision"  # which asks all of them, and has an answer of its own
PLAN_TABLES = ("failures", "checkpoints", "rl")
SUBJECTS: dict[Of, str] = {"run": "a training step", "plan": "a plan", "inference": "serving"}


def checked_question(of: object) -> Of:
    for question in QUESTIONS:
        if isinstance(of, str) and of.lower() == question:
            return question
    if str(of).lower() == DECISION:
        raise refuse("--of", of, "only `planner compare` takes it, and in Python it is `planner.decide`")
    raise refuse("--of", of, f"must be {either(QUESTIONS)}, or in `planner compare` {DECISION}")


def choose(of: str | None, varied: Iterable[str], written: Sequence[Tree]) -> Of:
    """The question `of`, or without it the one that reads all the `varied` keys. Raises if a key would be ignored.

    `written` has the keys of the scenarios that are asked about.
    """
    keys = list(varied)
    has_rl = any(map(_has_rl, written))
    question = infer(keys, written) if of is None else checked_question(of)
    for key in keys:
        if _reads(question, key, has_rl):
            continue
        if of is None:
            other = next(other for other in keys if not _reads("inference", other, has_rl))
            raise ScenarioError(f"{key} is for serving, and {other} for training. Vary them in separate commands.")
        own = infer([key], written)
        raise ScenarioError(f"{key}: has no effect on {SUBJECTS[question]}. Remove it, or give --of {own}.")
    return question


def infer(varied: Sequence[str], written: Sequence[Tree]) -> Of:
    """The first question that reads every varied key, or else "run". With RL, `[inference]` is the plan's rollouts."""
    has_rl = any(map(_has_rl, written))
    only_served = bool(written) and all(_is_only_served(tree) for tree in written)
    for question in ("inference", *QUESTIONS) if only_served else QUESTIONS:
        if all(_reads(question, key, has_rl) for key in varied):
            return question
    return "run"


def differing_keys(written: Sequence[Tree]) -> list[str]:
    """The keys that tell some scenarios apart, unless a step reads one of them."""
    settings = [flattened(tree) for tree in written]
    keys = dict.fromkeys(key for one in settings for key in one if not key.startswith("about."))
    differing = [key for key in keys if len({repr(one.get(key)) for one in settings}) > 1]
    differing = ["phase.*" if key == "phase" else key for key in differing]
    return [] if any(_reads("run", key, has_rl=False) for key in differing) else differing


def _reads(question: Of, key: str, has_rl: bool) -> bool:
    """`phase` alone picks one phase, which any question can be asked of."""
    table = key.partition(".")[0]
    changes_a_phase = key.startswith("phase.")
    if question == "inference":
        return bears_on_serving(key) and not changes_a_phase
    if question == "plan":
        return table != "inference" or has_rl
    return table not in (*PLAN_TABLES, "inference") and not changes_a_phase


def _has_rl(written: Tree) -> bool:
    return any(tree.get("rl") for tree in (written, *phases.named(written.get("phase")).values()))


def _is_only_served(written: Tree) -> bool:
    return bool(written.get("inference")) and not written.get("training") and "phase" not in written
