"""Pipeline schedules: for one stage, the order of its passes."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple


class Pass(NamedTuple):
    chunk: int  # in model order
    microbatch: int


class Action(NamedTuple):
    """One or two passes that run as one. A `split` backward pass leaves its weights' gradients for later."""

    forward: Pass | None = None
    backward: Pass | None = None
    weights: Pass | None = None
    split: bool = False


def chunks_of(schedule: str, stage: int, pp: int, vpp: int) -> list[int]:
    """The chunks whose weights a stage holds."""
    return [stage, pp - 1 - stage] if schedule == "dualpipe" else list(range(stage, pp * vpp, pp))


def stage_of(schedule: str, chunk: int, microbatch: int, pp: int) -> int:
    """Where a pass runs. DualPipe's odd microbatches enter at the far end."""
    return pp - 1 - chunk if schedule == "dualpipe" and microbatch % 2 else chunk % pp


def receives(schedule: str, stage: int, pp: int, vpp: int) -> float:
    """The activations and gradients that a stage receives for each microbatch of the step."""
    count = sum((chunk > 0) + (chunk < pp * vpp - 1) for chunk in chunks_of(schedule, stage, pp, vpp))
    return count / 2 if schedule == "dualpipe" else count


def steady_state(schedule: str, pp: int, vpp: int, paired: bool) -> tuple[int, int]:
    """The microbatches that it takes to reach the steady state, and that state's period."""
    if vpp == 1 and not paired and schedule != "dualpipe":
        return pp + 1, pp
    return 2 * pp + paired * (pp if vpp == 1 else 0), pp


def actions(schedule: str, stage: int, pp: int, vpp: int, microbatches: int, paired: bool) -> list[Action]:
    """With `paired`, a forward pass and another microbatch's backward pass run as one where they can."""
    if schedule == "dualpipe":
        both = list(_dualpipe(stage, pp, microbatches))
        return both if paired else [one for action in both for one in _apart(action)]
    forwards, backwards = _orders(stage, pp, vpp, microbatches)
    warmup = _warmup(schedule, stage, pp, vpp, microbatches, paired)
    if schedule == "zero-bubble":
        return list(_zero_bubble(forwards, backwards, warmup, stage))
    steady = [Action(f, b) for f, b in zip(forwards[warmup:], backwards, strict=False)]
    return [
        *(Action(forward=f) for f in forwards[:warmup]),
        *(steady if paired else (one for action in steady for one in _apart(action))),
        *(Action(backward=b) for b in backwards[len(steady) :]),
    ]


def _warmup(schedule: str, stage: int, pp: int, vpp: int, microbatches: int, paired: bool) -> int:
    """The forward passes before a stage begins to alternate."""
    warmup = vpp * microbatches if schedule == "gpipe" else pp - 1 - stage
    if schedule != "gpipe" and (vpp > 1 or paired):  # Megatron's: two passes ahead for each later stage
        warmup = 2 * warmup + (vpp - 1) * _round(pp, microbatches) + paired
    return min(warmup, vpp * microbatches)


def in_flight(schedule: str, stage: int, pp: int, vpp: int, microbatches: int, paired: bool) -> list[int]:
    """The forward passes that each of a stage's chunks has run when its last chunk starts the first backward pass."""
    if schedule == "dualpipe":  # for the first half of the stages; the second mirrors it
        return [pp - 1 - stage, stage + 1]
    if schedule == "gpipe":
        return [microbatches] * vpp
    done = min(_warmup(schedule, stage, pp, vpp, microbatches, paired) + (not paired), vpp * microbatches)
    first = _round(pp, microbatches)
    rounds, rest = divmod(max(0, done - first * vpp), pp * vpp)
    return [min(max(done - i * first, 0), first) + rounds * pp + min(max(rest - i * pp, 0), pp) for i in range(vpp)]


def _apart(action: Action) -> list[Action]:
    return (
        [Action(forward=action.forward), Action(backward=action.backward)]
        if action.forward and action.backward
        else [action]
    )


def _round(pp: int, microbatches: int) -> int:
    """The most microbatches that go through one chunk before the stage turns to its next."""
    return min(microbatches, pp + microbatches % pp)


def _orders(stage: int, pp: int, vpp: int, microbatches: int) -> tuple[list[Pass], list[Pass]]:
    """Rounds of pp microbatches take each chunk in turn. The first round takes the remainder too."""
    first = _round(pp, microbatches)
    rounds = [range(first), *(range(start, start + pp) for start in range(first, microbatches, pp))]
    chunks = range(stage, pp * vpp, pp)
    forwards = [Pass(chunk, microbatch) for group in rounds for chunk in chunks for microbatch in group]
    return forwards, [Pass(chunk, microbatch) for group in rounds for chunk in chunks[::-1] for microbatch in group]


def _zero_bubble(forwards: list[Pass], backwards: list[Pass], warmup: int, lag: int) -> Iterator[Action]:
    """ZB-H1: 1F1B, in which stage i keeps i weight passes back to fill the time when it would drain."""
    yield from (Action(forward=f) for f in forwards[:warmup])
    for i, backward in enumerate(backwards):
        yield from (Action(forward=f) for f in forwards[warmup + i : warmup + i + 1])
        yield Action(backward=backward, split=True)
        if i >= lag:
            yield Action(weights=backwards[i - lag])
    yield from (Action(weights=b) for b in backwards[max(0, len(backwards) - lag) :])


def _dualpipe(stage: int, pp: int, microbatches: int) -> Iterator[Action]:
    """DeepSeek's eight phases. `near` microbatches enter at the closer end of the pipeline, `far` at the other."""
    edge = min(stage, pp - 1 - stage)
    inward = pp // 2 - 1 - edge
    near, far = 0, 1

    def passes(side: int) -> Iterator[Pass]:
        parity = side ^ (stage >= pp // 2)
        return (Pass(pp - 1 - stage if parity else stage, m) for m in range(parity, microbatches, 2))

    forwards, backwards = [passes(near), passes(far)], [passes(near), passes(far)]
    owed: deque[Pass] = deque()

    def f(side: int) -> Action:
        return Action(forward=next(forwards[side]))

    def b(side: int, split: bool = False) -> Action:
        step = next(backwards[side])
        owed.extend([step] * split)
        return Action(backward=step, split=split)

    def fb(ahead: int, back: int) -> Action:
        return Action(next(forwards[ahead]), next(backwards[back]))

    def w() -> Action:
        return Action(weights=owed.popleft())

    for _ in range(2 * inward):
        yield f(near)
    for _ in range(edge + 1):
        yield from (f(near), f(far))
    for _ in range(inward):
        yield from (b(far, split=True), w(), f(far))
    for i in range(microbatches // 2 - pp + edge + 1):
        yield from (f(near), b(far)) if i == inward == 0 else (fb(near, far),)
        yield fb(far, near)
    for _ in range(inward):
        yield from (b(far), fb(far, near))
    for i in range(2 * (edge + 1)):
        yield b(near if i % 2 else far, split=i > edge)
    for _ in range(inward):
        yield from (w(), b(near, split=True))
    for _ in range(edge + 1):
        yield w()
