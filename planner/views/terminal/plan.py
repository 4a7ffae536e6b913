"""The screen of `planner plan`, and the phrases and table rows that its report shares."""

from collections.abc import Callable, Iterable, Mapping
from datetime import date, timedelta

from rich.console import Group, RenderableType

from planner.studies.programme.result import Phase, Plan, Totals
from planner.studies.programme.rl.result import RlPhase, Split
from planner.views.format.settings import key_names
from planner.views.format.text import (
    PlainRows,
    bold,
    columns,
    count,
    data,
    figure,
    labelled,
    plural,
    scaled,
    seconds,
    small_print,
)
from planner.views.terminal.inference import precision_words, request_words

PHASE_HEADERS = ("Phase", ">GPUs", ">Tokens", ">Steps", ">Step", ">Days", ">p90", ">Goodput", ">GPU-hours", ">Cost")
POWER_HEADERS = ("Phase", ">Nodes", ">Racks", ">Spares", ">Peak", ">Energy", ">Stops", ">Checkpoint", ">Every")
VERSUS_HEADERS = ("What if", ">Days", ">p90", ">Goodput", ">GPU-hours", ">Cost", ">Cost change")
MODE_HEADERS = ("Mode", ">Trainer", ">Rollouts", ">Step", ">Step change", ">Trainer idle", ">Staleness")
LAST_DAY = date(9999, 1, 1)  # close to the last that Python's dates can hold
NO_VALUE = "–"


def plan_screen(plan: Plan, others: Mapping[str, Plan], start: date | None) -> RenderableType:
    """`others` are the what-ifs, by name. With a `start`, durations are also given as dates."""
    parts: list[RenderableType] = [
        bold(title(plan)),
        labelled(headline_rows(plan, start)),
        "",
        _table(PHASE_HEADERS, phase_rows(plan)),
        "",
        _table(POWER_HEADERS, power_rows(plan)),
    ]
    for phase in plan.phases:
        if phase.rl:
            parts += ["", bold(_rl_title(phase)), labelled(rl_rows(phase.rl))]
        if phase.rl and phase.rl.modes:
            parts += ["", _table(MODE_HEADERS, mode_rows(phase.rl))]
    if others:
        parts += ["", _table(VERSUS_HEADERS, versus_rows(plan, others))]
    footnotes = notes(plan, others)
    if footnotes:
        parts += ["", small_print(footnotes)]
    return Group(*parts)


def _table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> RenderableType:
    table = columns(*headers)
    table.collapse_padding = True
    for row in rows:
        table.add_row(*row)
    return table


# Quantities. One that is None belongs to a run that never finishes.


def days(value: float | None) -> str:
    if value is None:
        return "never"
    return figure(value)


def dollars(value: float | None) -> str:
    if value is None:
        return NO_VALUE
    return "$" + count(value)


def amount(value: float | None) -> str:
    if value is None:
        return NO_VALUE
    return count(value)


def energy(mwh: float | None) -> str:
    if mwh is None:
        return NO_VALUE
    return scaled(mwh * 1000, (" kWh", " MWh", " GWh", " TWh"))


def power(kw: float) -> str:
    return scaled(kw, (" kW", " MW", " GW"))


def duration(value_s: float) -> str:
    """In seconds up to ten minutes, in minutes up to two hours, and then in hours."""
    if value_s < 600:
        return seconds(value_s)
    if value_s < 7200:
        return f"{figure(value_s / 60)} min"
    return f"{figure(value_s / 3600)} h"


def end_date(start: date, value: float | None) -> str | None:
    """The ISO date `value` days after `start`, or None if there is no such date."""
    if value is None or value > (LAST_DAY - start).days:
        return None
    return (start + timedelta(days=value)).isoformat()


def _days_and_date(value: float | None, start: date | None) -> str:
    text = f"{days(value)} days"
    if start and end_date(start, value):
        text += f" ({end_date(start, value)})"
    return text


# The headline


def _each_once(names: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(names))


def title(plan: Plan) -> str:
    scenarios = [phase.scenario for phase in plan.phases]
    models = _each_once(phase.result.model.name for phase in plan.phases)
    systems = _each_once(scenario.system.like or scenario.cluster.system for scenario in scenarios)
    gpus = f"{plan.gpus:,}"
    if len({phase.gpus for phase in plan.phases}) > 1:
        gpus = f"up to {gpus}"
    return f"{models} on {gpus} × {systems}, in {plural(len(plan.phases), 'phase')}"


def headline_rows(plan: Plan, start: date | None) -> PlainRows:
    """When the programme ends, what it costs, how sure that is, and what a failure does."""
    failures_row = ("Failures", "\n".join(_by_phase(plan, _recovery)))
    if plan.days_p50 is None:
        stuck = ", ".join(phase.name for phase in plan.phases if not phase.finishes)
        return [("Ends", f"never: {stuck} makes no headway"), failures_row]

    ends = f"in {_days_and_date(plan.days_p50, start)}"
    if not plan.fits:
        ends += ", if it had the memory"
    prices = _each_once(f"${phase.scenario.system.usd_per_gpu_hour:.2f}" for phase in plan.phases)
    days_interval = f"{days(plan.days_low)} to {_days_and_date(plan.days_high, start)}"
    cost_interval = f"{dollars(plan.cost_low_usd)} to {dollars(plan.cost_high_usd)}"
    return [
        ("Ends", ends),
        ("Cost", f"{dollars(plan.cost_usd)} for {amount(plan.gpu_hours)} GPU-hours at {prices}, with the spares"),
        ("Our error", f"{days_interval} and {cost_interval}, over the step time's 80% interval"),
        ("Bad luck", f"{_days_and_date(plan.days_p90, start)} at the 90th percentile, from failures alone"),
        failures_row,
    ]


def _recovery(phase: Phase) -> list[str]:
    """What a failure does in a phase."""
    recovery = phase.recovery
    if not recovery.stops_per_day:
        return ["none"]
    downtime = duration(recovery.restart_s)
    if recovery.mode == "replica":
        return [f"each drops {plural(recovery.replica_gpus, 'GPU')} for {downtime}"]
    return [f"each restarts the job in {downtime}"]


def _by_phase(plan: Plan, sentences_of: Callable[[Phase], Iterable[str]]) -> list[str]:
    """Each sentence once, with the phases that it is true of unless that is all of them."""
    phases_of: dict[str, list[str]] = {}
    for phase in plan.phases:
        for sentence in sentences_of(phase):
            phases_of.setdefault(sentence, []).append(phase.name)
    lines = []
    for sentence, names in phases_of.items():
        if len(names) < len(plan.phases):
            lines.append(f"{', '.join(names)}: {sentence}")
        else:
            lines.append(sentence)
    return lines


# The tables


def _outcome_cells(totals: Totals) -> list[str]:
    return [
        days(totals.days_p50),
        days(totals.days_p90),
        f"{totals.goodput:.1%}",
        amount(totals.gpu_hours),
        dollars(totals.cost_usd),
    ]


def phase_rows(plan: Plan) -> list[list[str]]:
    """The cells under `PHASE_HEADERS`. A star marks a size that is assumed."""
    rows = []
    for phase in plan.phases:
        gpus = f"{phase.gpus:,}"
        if "cluster.gpus" in phase.assumed:
            gpus += "*"
        tokens = count(phase.tokens)
        tokens_key = "rl.tasks" if phase.rl else "training.tokens"
        if tokens_key in phase.assumed:
            tokens += "*"
        rows.append([phase.name, gpus, tokens, count(phase.steps), seconds(phase.step_s), *_outcome_cells(phase)])
    if len(plan.phases) > 1:
        rows.append(["total", "", "", "", "", *_outcome_cells(plan)])
    return rows


def _facility_cells(totals: Totals) -> list[str]:
    stops = amount(totals.stops)
    if totals.stops is not None and totals.stops < 100:
        stops = f"{totals.stops:.1f}"
    return [
        f"{totals.nodes:,}",
        f"{totals.racks:,}",
        f"{totals.spare_nodes:,}",
        power(totals.peak_power_kw),
        energy(totals.energy_mwh),
        stops,
    ]


def power_rows(plan: Plan) -> list[list[str]]:
    """The cells under `POWER_HEADERS`."""
    rows = []
    for phase in plan.phases:
        checkpoint = phase.checkpoint
        rows.append([phase.name, *_facility_cells(phase), data(checkpoint.bytes), duration(checkpoint.interval_s)])
    if len(plan.phases) > 1:
        rows.append(["total", *_facility_cells(plan), "", ""])
    return rows


def versus_rows(plan: Plan, others: Mapping[str, Plan]) -> list[list[str]]:
    """The cells under `VERSUS_HEADERS`."""
    rows = [["as planned", *_outcome_cells(plan), ""]]
    for name, other in others.items():
        label = name
        if not other.fits:
            label += " (does not fit)"
        change = ""
        if other.cost_usd and plan.cost_usd:
            change = f"{other.cost_usd / plan.cost_usd - 1:+,.1%}"
        rows.append([label, *_outcome_cells(other), change])
    return rows


# Reinforcement learning


def _rl_title(phase: Phase) -> str:
    settings = phase.scenario.rl
    if settings and settings.colocated:
        return f"{phase.name}: the trainer and the rollouts take turns on the same GPUs"
    if settings and settings.rollout_gpus:
        return f"{phase.name}: the split as given"
    return f"{phase.name}: the split that finishes soonest"


def rl_rows(rl: RlPhase) -> PlainRows:
    """The chosen split of the GPUs between the trainer and the rollouts."""
    split = rl.chosen
    serving = rl.rollouts
    trainer = f"{split.trainer_gpus:,} GPUs, {seconds(split.trainer_s)} a step"
    passes_s = {"log-probabilities": split.logprob_s, "the teacher": split.teacher_s}
    if any(passes_s.values()):
        trainer += f" ({', '.join(f'{seconds(pass_s)} for {name}' for name, pass_s in passes_s.items() if pass_s)})"
    rollouts = f"{split.rollout_gpus:,} GPUs, {seconds(split.rollouts_s)} a step"
    instance = f"{plural(serving.gpus, 'GPU')} an instance, decoding {split.decode_batch:,.0f} sequences at once"
    episodes = f"{count(rl.episodes)} in all, {split.environments:,} at once, {duration(split.episode_s)} each"
    staleness = f"{split.staleness_mean:.1f} steps on average, {split.staleness_p99:.0f} at the 99th percentile"
    if split.mode == "sync":
        staleness = "none, since each step waits for its last episode"
    return [
        ("Trainer", f"{trainer}, idle {split.trainer_idle:.0%}"),
        ("Rollouts", f"{rollouts}, idle {split.rollouts_idle:.0%}"),
        ("Serving", f"{instance}; {precision_words(serving)}"),
        ("Mean turn", request_words(serving)),
        ("Episodes", f"{episodes}; {figure(split.episodes_per_hour)} an hour"),
        ("Staleness", f"{staleness}; weights take {seconds(split.sync_s)} to send"),
        ("Accuracy", rl.accuracy),
    ]


def _mode_name(split: Split) -> str:
    return f"{split.mode}, {'colocated' if split.colocated else 'separate'}"


def mode_rows(rl: RlPhase) -> list[list[str]]:
    """The cells under `MODE_HEADERS`."""
    return [
        [
            _mode_name(split) + ("" if split.fits else " (does not fit)"),
            f"{split.trainer_gpus:,}",
            "the same" if split.colocated and split.rollout_gpus == split.trainer_gpus else f"{split.rollout_gpus:,}",
            seconds(split.step_s),
            "as planned" if split == rl.chosen else f"{split.step_s / rl.chosen.step_s - 1:+z,.0%}",
            f"{split.trainer_idle:.0%}",
            f"{split.staleness_mean:.1f}",
        ]
        for split in rl.modes
    ]


# The notes


def _warnings(plan: Plan) -> list[str]:
    return [*plan.warnings, *_by_phase(plan, lambda phase: phase.warnings)]


def notes(plan: Plan, others: Mapping[str, Plan]) -> PlainRows:
    """The assumed keys and the warnings. Of a what-if's warnings, only those that the plan does not have too."""
    rows = []
    assumed = dict.fromkeys(key for phase in plan.phases for key in phase.assumed)
    if assumed:
        rows.append(("* Assumed", ", ".join(key_names(assumed))))
    plan_warnings = _warnings(plan)
    rows += [("Warning", warning) for warning in plan_warnings]
    for name, other in others.items():
        for warning in _warnings(other):
            if warning not in plan_warnings:
                rows.append(("Warning", f"With {name}: {warning}"))
    return rows
