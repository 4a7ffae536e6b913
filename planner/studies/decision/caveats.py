"""Everything that limits a candidate's figures, gathered from its searches, its plan and its serving."""

import math
from collections.abc import Iterator
from typing import get_args

from planner.studies.decision.result import OWN_CODE, SERVING, Caveat, CaveatKind, Layout, Service, Training
from planner.studies.programme.result import Phase
from planner.studies.programme.rl.result import Split
from planner.studies.programme.rl.warnings import ROLLOUTS
from planner.studies.serving.result import Serving

Found = tuple[CaveatKind, str]
MOST_IMBALANCE = 0.1  # of an RL phase's GPU time
UNMEASURED_STEP = "No published run has "
UNMEASURED_SERVING = "No published serving run has "


def caveats(training: Training | str, service: Service | str) -> list[Caveat]:
    """A part that is illegal is given as its error. What holds in several places is listed once, the gravest first."""
    places: dict[Found, dict[str, None]] = {}

    def add(where: str, found: Iterator[Found]) -> None:
        for one in found:
            places.setdefault(one, {})[where] = None

    if isinstance(training, str):
        places["illegal", training] = {"training": None}
    else:
        for phase in training.plan.phases:
            add(phase.name, _of_layout(training.layouts[phase.name], training, phase))
            add(phase.name, _of_phase(phase))
        add("training", (("warning", warning) for warning in training.plan.warnings))
    if isinstance(service, str):
        places["illegal", service] = {SERVING: None}
    else:
        add(SERVING, _of_serving(service))

    found = [Caveat(kind, tuple(where), text) for (kind, text), where in places.items()]
    return sorted(_with_features_joined(found), key=lambda caveat: get_args(CaveatKind).index(caveat.kind))


def _with_features_joined(found: list[Caveat]) -> Iterator[Caveat]:
    """One sentence for all that no training run has, where it holds for the same phases."""
    features: dict[tuple[str, ...], list[str]] = {}
    for caveat in found:
        if caveat.text.startswith(UNMEASURED_STEP):
            features.setdefault(caveat.where, []).append(caveat.text.removeprefix(UNMEASURED_STEP).removesuffix("."))
        else:
            yield caveat
    for where, names in features.items():
        yield Caveat("unmeasured", where, f"{UNMEASURED_STEP}{', or '.join(names)}.")


def _of_layout(layout: Layout, training: Training, phase: Phase) -> Iterator[Found]:
    if layout.target is None and phase.result.fits:
        yield (
            "no framework runs it",
            "No export target runs this layout as it is. `planner export` says what is missing.",
        )
    if layout.target == OWN_CODE and not training.stock_frameworks:
        stock = [to for to in training.frameworks if to != OWN_CODE]
        text = f"The planner has no launch of it for {' or '.join(stock)}."
        yield "needs your own code", f"{text} The figures assume that your team writes its layers and kernels."
    if layout.gap is not None and not layout.proven:
        yield "not proven", f"The search ended early: another layout could be {math.ceil(100 * layout.gap)}% quicker."
    searched_gpus = layout.result.scenario.cluster.gpus
    if phase.rl and (trainer_gpus := phase.rl.chosen.trainer_gpus) != searched_gpus:
        yield "not proven", f"The layout was searched for on {searched_gpus:,} GPUs, and runs on {trainer_gpus:,}."
    if phase.rl and not phase.rl.chosen.takes_turns:
        yield from _of_split(phase.rl.chosen, phase.gpus)
    if layout.changes:
        yield "settings changed", f"To run on {layout.target or 'its stack'}: {'; '.join(layout.changes)}."


def _of_split(split: Split, gpus: int) -> Iterator[Found]:
    """A layout is legal on few counts of GPUs, so even the best split may leave one side waiting for the other."""
    sides = {
        "trainer": (split.trainer_idle - split.rollouts_idle) * split.trainer_gpus / gpus,
        "rollouts": (split.rollouts_idle - split.trainer_idle) * split.rollout_gpus / gpus,
    }
    for side, wasted in sides.items():
        if wasted > MOST_IMBALANCE:
            text = f"The split is out of balance, and {wasted:.0%} of the GPU time is spent idle in the {side}."
            yield "not proven", f"{text} Another rl.rollout_gpus, with a layout of its own, could save up to that."


def _of_phase(phase: Phase) -> Iterator[Found]:
    if not phase.result.fits:
        memory = phase.result.memory
        over = f"{memory.over_gib:,.1f} GiB a GPU over{' in the host' if memory.fits_gpu else ''}"
        yield "does not fit", f"It is {over}. Its figures are as if it had the memory."
    if not phase.finishes:
        yield "never finishes", "Failures undo its work faster than it is done."
    for feature in phase.result.evidence.unmeasured:
        yield "unmeasured", f"{UNMEASURED_STEP}{feature}."
    for thin in phase.result.evidence.thin:
        yield (
            "thinly measured",
            f"Published runs with {thin.what}: {thin.runs}, which the planner misses by {thin.error:.0%}.",
        )
    if phase.rl:
        if not phase.rl.rollouts.fits:
            yield "does not fit", "No rollout instance fits. Its figures are as if one did."
        for kind, text in _warnings_of(phase.rl.rollouts):
            yield kind, text if kind == "unmeasured" or text in phase.warnings else ROLLOUTS + text
    for warning in phase.warnings:
        if not warning.startswith((UNMEASURED_STEP, ROLLOUTS)):
            yield "warning", warning


def _of_serving(service: Service) -> Iterator[Found]:
    serving = service.serving
    if not serving.fits:
        yield "does not fit", "No deployment fits. Its figures are as if one did."
    elif service.obstacle:
        speed = serving.served_tokens_per_s_per_user
        yield (
            "misses the speed floor",
            f"The fastest deployment gives a user {speed:.3g} tokens/s, and the cost is that one's.",
        )
    yield from _warnings_of(serving)


def _warnings_of(serving: Serving) -> Iterator[Found]:
    for warning in serving.warnings:
        if serving.edge and warning == serving.edge.warning:
            yield "on a cliff", warning
        else:
            yield "unmeasured" if warning.startswith(UNMEASURED_SERVING) else "warning", warning
