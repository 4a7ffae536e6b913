"""The sentences of a sensitivity study, for the screen and the pages."""

from collections.abc import Iterator

from planner.files.errors import shown
from planner.sim.result import Result
from planner.studies.assumptions.result import (
    MOVES_BOTH_ALIKE,
    SIDES,
    Factor,
    Problem,
    Sensitivity,
    Versus,
    usd_per_billion_tokens,
)
from planner.views.format.leads import chance, change
from planner.views.format.phrases import gpus_and_system, interval, price
from planner.views.format.text import PlainRows, figure, seconds

SMALLEST_SHOWN = 1e-3  # a smaller effect is explained, and gets no bar
LONGEST_NAME = 12
MOST_DIFFERENCES = 8
LONGEST_DIFFERENCE = 60  # characters
MOST_REVERSALS = 6


def title(found: Sensitivity) -> str:
    if found.versus is None:
        return f"What the cost of {found.result.model.name} on {gpus_and_system(found.result.scenario)} turns on"
    first, second = names(found).values()
    if len(found.versus.differences) == 1 and "cluster.system" not in found.versus.differences:
        ((key, (ours, theirs)),) = found.versus.differences.items()
        first, second = f"{key} = {setting(ours)}", setting(theirs)
    elif first == "the first":
        return "What the choice between two jobs turns on"
    return f"What the choice between {first} and {second} turns on"


def names(found: Sensitivity) -> dict[str, str]:
    """What to call each side: its system, where that tells the two apart."""
    if found.versus:
        systems = [result.scenario.cluster.system_name for result in (found.result, found.versus.result)]
        if systems[0] != systems[1] and max(map(len, systems)) <= LONGEST_NAME:
            return dict(zip(SIDES, systems, strict=True))
    return {side: f"the {side}" for side in SIDES}


def setting(value: object) -> str:
    """A value as `--set` takes it."""
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return ",".join(value)
    if value is None:
        return "auto"
    return value if isinstance(value, str) else shown(value)


def percent(share: float) -> str:
    return "0" if round(share, 3) == 0 else f"{share:+.1%}"


def label(found: Sensitivity, factor: Factor) -> str:
    """The key and, if it moves only one of two jobs, which."""
    if found.versus is None or factor.applies_to == "both":
        return factor.key
    return f"{factor.key} of {names(found)[factor.applies_to]}"


def with_effect(found: Sensitivity) -> list[Factor]:
    return [factor for factor in found.factors if factor.size >= SMALLEST_SHOWN]


def base_level(found: Sensitivity) -> float:
    """Where the bars start: at no change, or at the second's cost over the first's, less 1."""
    return found.versus.cost_ratio - 1 if found.versus else 0.0


def levels(found: Sensitivity, factor: Factor) -> list[tuple[object, float, float]]:
    """For the low end and the high: its value, and the step and the cost there, as the tables show them."""
    step = found.versus.step_ratio - 1 if found.versus else 0.0
    cost = base_level(found)
    return [
        (factor.low, step + factor.step_effect_low, cost + factor.effect_low),
        (factor.high, step + factor.step_effect_high, cost + factor.effect_high),
    ]


def legend(found: Sensitivity) -> str:
    if found.versus is None:
        return (
            "Each key is changed alone. Step is the change in one step's time, and Cost in the cost of a token. They "
            "differ where a key changes the price, the GPUs or the batch."
        )
    first, second = names(found).values()
    return (
        f"Each key is changed alone, in both jobs unless one is named. Step and Cost are how {second} then differs "
        f"from {first}, in one step's time and in the cost of a token."
    )


def job_text(result: Result) -> str:
    return (
        f"{seconds(result.step.time_s)} a step (80% interval {interval(result.step)}), "
        f"{figure(result.step.tokens_per_s_per_gpu)} tokens/s/GPU; ${figure(usd_per_billion_tokens(result))} a "
        f"billion tokens at {price(result.scenario)}"
    )


def job_rows(found: Sensitivity) -> PlainRows:
    """The job, or the two and how they differ."""
    versus = found.versus
    if versus is None:
        return [("As given", job_text(found.result))]
    rows = []
    for side, result in found.results.items():
        where = f"{result.model.name} on {gpus_and_system(result.scenario)}"
        rows.append((side.title(), f"{where}: {job_text(result)}"))
    changes = [_difference_text(key, *values) for key, values in versus.differences.items()]
    if len(changes) > MOST_DIFFERENCES:
        changes[MOST_DIFFERENCES:] = [f"and {len(changes) - MOST_DIFFERENCES} more"]
    if changes:
        rows.append(("Differ in", "; ".join(changes)))
    return rows


def _difference_text(key: str, ours: object, theirs: object) -> str:
    """Long lists, such as the layers of each stage, are left out."""
    values = f"{setting(ours)} → {setting(theirs)}"
    return f"{key} {values}" if len(values) <= LONGEST_DIFFERENCE else key


def verdict(found: Sensitivity, versus: Versus) -> str:
    name = names(found)
    first, second = name.values()
    cost = versus.cost_ratio - 1
    difference = f"a token costs {abs(cost):.1%} {'more' if cost > 0 else 'less'} with {second} than with {first}"
    if abs(cost) < SMALLEST_SHOWN:
        difference = "a token costs the same with both" + (", to within 0.1%" if cost else "")
    if found.result.fits and versus.result.fits:
        return f"{difference[0].upper()}{difference[1:]}."
    if found.result.fits == versus.result.fits:
        return f"Neither fits. If they did, {difference}."
    return f"Only {name[str(versus.winner)]} fits. If both did, {difference}."


def break_even_text(found: Sensitivity, versus: Versus) -> str:
    assert found.break_even_usd_per_gpu_hour is not None
    first, second = names(found).values()
    text = (
        f"${found.break_even_usd_per_gpu_hour:.2f} a GPU-hour for {second}, with {first} at "
        f"${found.result.scenario.system.usd_per_gpu_hour:.2f}"
    )
    low, high = (
        f"${end:.2f}" for end in (versus.break_even_low_usd_per_gpu_hour, versus.break_even_high_usd_per_gpu_hour)
    )
    if low != high:
        text += f" (80% interval {low} to {high})"
    if not (found.result.fits and versus.result.fits):
        text += ", if both fitted"
    return text


def doubt_text(found: Sensitivity, versus: Versus) -> str:
    """What the planner's own error leaves of the difference."""
    low, high = (
        "0" if percent(end - 1) == "0" else change(end) for end in (versus.cost_ratio_low, versus.cost_ratio_high)
    )
    both_fit = found.result.fits and versus.result.fits
    text = f"80% interval {low} to {high}, at these prices{'' if both_fit else ' and if both fitted'}."
    if not both_fit or versus.chance_cheaper in (0, 1):  # a certainty: one of the two cannot be the slower
        return text
    text += f" The chance that {names(found)['second']} is cheaper is {chance(versus.chance_cheaper)}"
    return text + (": too close to call." if versus.cost_ratio_low < 1 < versus.cost_ratio_high else ".")


def reversals(found: Sensitivity, in_full: bool) -> list[str]:
    """For each factor that can reverse the verdict, the value at which it does. In short, only for the largest."""
    lines = []
    for factor in found.factors:
        if factor.reverses_at is not None:
            about = "about " if isinstance(factor.reverses_at, float) else ""
            at = f"{about}{setting(factor.reverses_at)} (now {setting(factor.value)})"
            lines.append(f"{label(found, factor)} at {at}")
    if not in_full and len(lines) > MOST_REVERSALS + 1:
        lines[MOST_REVERSALS:] = [f"and {len(lines) - MOST_REVERSALS} more, which --all lists"]
    return lines


def verdict_rows(found: Sensitivity, versus: Versus, in_full: bool) -> PlainRows:
    """What follows the verdict."""
    rows = []
    if versus.why_no_effect:
        rows.append(("Same speed", versus.why_no_effect))
    if versus.cost_ratio_high - versus.cost_ratio_low >= SMALLEST_SHOWN:
        rows.append(("How sure", doubt_text(found, versus)))
    rows.append(("Break-even", break_even_text(found, versus)))
    if abs(versus.cost_ratio - 1) >= SMALLEST_SHOWN or found.result.fits != versus.result.fits:
        rows.append(("Reversed by", ";\n".join(reversals(found, in_full)) or "no single key, within its range"))
    return rows


def problem_rows(found: Sensitivity) -> PlainRows:
    """The values that have no bar, with those that stop a job fitting first."""
    rows = [
        (problem.kind.capitalize(), _problem_text(found, factor, problem))
        for factor in found.factors
        for problem in factor.problems
    ]
    return sorted(rows, key=lambda row: row[0])


def _problem_text(found: Sensitivity, factor: Factor, problem: Problem) -> str:
    value = setting(problem.value)
    if problem.text.startswith(f"{factor.key} = ") and label(found, factor) == factor.key:
        return problem.text
    return f"{label(found, factor)} = {value}: {problem.text}"


def no_effect_rows(found: Sensitivity, in_full: bool) -> PlainRows:
    """Why each factor without a bar has none. In short, the model's constants and what cancels are only named."""
    texts = []
    cancelling = []
    constants = []
    for factor in found.factors:
        if factor.why_no_effect is None:
            continue
        if not in_full and factor.why_no_effect.startswith(MOVES_BOTH_ALIKE):
            cancelling.append(factor.key)
        elif not in_full and factor.kind == "constant":
            constants.append(factor.key)
        else:
            ends = f"{setting(factor.low)} to {setting(factor.high)}"
            texts.append(f"{label(found, factor)}, {ends}. {factor.why_no_effect}")
    if cancelling:
        texts.append(f"These move both jobs alike: {_short_keys(cancelling)}.")
    if constants:
        texts.append(f"These constants move a step by under 0.1%: {_short_keys(constants)}.")
    return [("No effect", text) for text in texts]


def _short_keys(keys: list[str]) -> str:
    return ", ".join(dict.fromkeys(key.partition(".")[2].removeprefix("tuning.") for key in keys))


def caveat_rows(found: Sensitivity) -> Iterator[tuple[str, str]]:
    keys_by_reason: dict[str, list[str]] = {}
    for key, reason in found.not_varied.items():
        keys_by_reason.setdefault(reason, []).append(key)
    for reason, keys in keys_by_reason.items():
        yield "Not varied", f"{', '.join(keys)}: {reason}."
    if found.versus:
        yield "Layouts", "Each job keeps its layout. For each at its best, save it with `planner search -o` first."
    for warning in found.warnings:
        yield "Warning", warning
