"""A programme on one screen, and the words that its report shares."""

from collections.abc import Iterable, Mapping
from datetime import date, timedelta

from rich.console import Group, RenderableType
from rich.text import Text

from planner.studies.programme.result import Phase, Plan, Totals
from planner.studies.programme.rl.result import RlPhase
from planner.views.format.settings import key_names
from planner.views.format.text import columns, count, data, figure, labelled, plural, scaled, seconds, small_print

Rows = list[tuple[str, str]]
PHASE_HEADERS = ("Phase", ">GPUs", ">Tokens", ">Steps", ">Step", ">Days", ">p90", ">Goodput", ">GPU-hours", ">Cost")
POWER_HEADERS = ("Phase", ">Nodes", ">Racks", ">Spares", ">Peak", ">Energy", ">Stops", ">Checkpoint", ">Every")
VERSUS_HEADERS = ("What if", ">Days", ">p90", ">Goodput", ">GPU-hours", ">Cost", ">Change")
LAST_DAY = date(9999, 1, 1)


def days(value: float | None) -> str:
    return "never" if value is None else figure(value)


def dollars(value: float | None) -> str:
    return "–" if value is None else "$" + count(value)


def amount(value: float | None) -> str:
    return "–" if value is None else count(value)


def energy(mwh: float | None) -> str:
    return "–" if mwh is None else scaled(mwh * 1000, (" kWh", " MWh", " GWh", " TWh"))


def power(kw: float) -> str:
    return scaled(kw, (" kW", " MW", " GW"))


def duration(value_s: float) -> str:
    if value_s < 600:
        return seconds(value_s)
    return f"{figure(value_s / 60)} min" if value_s < 7200 else f"{figure(value_s / 3600)} h"


def end_date(start: date, value: float | None) -> str | None:
    return None if value is None or value > (LAST_DAY - start).days else (start + timedelta(value)).isoformat()


def title(plan: Plan) -> str:
    names = " and ".join(dict.fromkeys(phase.result.model.name for phase in plan.phases))
    systems = " and ".join(dict.fromkeys(p.scenario.system.like or p.scenario.cluster.system for p in plan.phases))
    varied = len({phase.gpus for phase in plan.phases}) > 1
    return f"{names} on {'up to ' * varied}{plan.gpus:,} × {systems}, in {plural(len(plan.phases), 'phase')}"


def _outcome(of: Totals) -> list[str]:
    return [days(of.days_p50), days(of.days_p90), f"{of.goodput:.1%}", amount(of.gpu_hours), dollars(of.cost_usd)]


def _sizes(phase: Phase) -> list[str]:
    sizes = {"cluster.gpus": f"{phase.gpus:,}", "rl.tasks" if phase.rl else "training.tokens": count(phase.tokens)}
    return [text + "*" * (key in phase.assumed) for key, text in sizes.items()]


def phase_rows(plan: Plan) -> list[list[str]]:
    rows = [[p.name, *_sizes(p), count(p.steps), seconds(p.step_s), *_outcome(p)] for p in plan.phases]
    return rows + [["total", "", "", "", "", *_outcome(plan)]] * (len(rows) > 1)


def _room(of: Totals) -> list[str]:
    stops = "–" if of.stops is None else f"{of.stops:.1f}" if of.stops < 100 else count(of.stops)
    return [
        *(f"{n:,}" for n in (of.nodes, of.racks, of.spare_nodes)),
        power(of.peak_power_kw),
        energy(of.energy_mwh),
        stops,
    ]


def power_rows(plan: Plan) -> list[list[str]]:
    rows = [[p.name, *_room(p), data(p.checkpoint.bytes), duration(p.checkpoint.interval_s)] for p in plan.phases]
    return rows + [["total", *_room(plan), "", ""]] * (len(rows) > 1)


def versus_rows(plan: Plan, others: Mapping[str, Plan]) -> list[list[str]]:
    """The change is in cost."""
    rows = [["as planned", *_outcome(plan), ""]]
    for name, other in others.items():
        change = f"{other.cost_usd / plan.cost_usd - 1:+,.1%}" if other.cost_usd and plan.cost_usd else ""
        rows.append([name + " (does not fit)" * (not other.fits), *_outcome(other), change])
    return rows


def _by_phase(plan: Plan, said: Iterable[Iterable[str]]) -> list[str]:
    """Each sentence once, with the phases that it is true of unless that is all of them."""
    whose: dict[str, list[str]] = {}
    for phase, sentences in zip(plan.phases, said, strict=True):
        for sentence in sentences:
            whose.setdefault(sentence, []).append(phase.name)
    return [f"{', '.join(names)}: " * (len(names) < len(plan.phases)) + sentence for sentence, names in whose.items()]


def _recovery(phase: Phase) -> list[str]:
    recovery, wait = phase.recovery, duration(phase.recovery.restart_s)
    if not recovery.stops_per_day:
        return ["none"]
    if recovery.mode == "replica":
        return [f"each drops {plural(recovery.replica_gpus, 'GPU')} for {wait}"]
    return [f"each restarts the job in {wait}"]


def _when(value: float | None, start: date | None) -> str:
    day = end_date(start, value) if start else None
    return f"{days(value)} days" + (f" ({day})" if day else "")


def answers(plan: Plan, start: date | None) -> Rows:
    if plan.days_p50 is None:
        rows = [("Ends", "never: " + ", ".join(p.name for p in plan.phases if not p.finishes) + " makes no headway")]
    else:
        prices = " and ".join(dict.fromkeys(f"${p.scenario.system.usd_per_gpu_hour:.2f}" for p in plan.phases))
        usual, late, slow = (_when(value, start) for value in (plan.days_p50, plan.days_p90, plan.days_high))
        costs = f"{dollars(plan.cost_low_usd)} to {dollars(plan.cost_high_usd)}"
        rows = [
            ("Ends", f"in {usual}" + ("" if plan.fits else ", if it had the memory")),
            ("Cost", f"{dollars(plan.cost_usd)} for {amount(plan.gpu_hours)} GPU-hours at {prices}, with the spares"),
            ("Our error", f"{days(plan.days_low)} to {slow} and {costs}, over the step time's 80% interval"),
            ("Bad luck", f"{late} at the 90th percentile, from failures alone"),
        ]
    rows.append(("Failures", "\n".join(_by_phase(plan, map(_recovery, plan.phases)))))
    return rows


def rl_rows(rl: RlPhase) -> Rows:
    split, served = rl.chosen, rl.rollouts
    teaching = f" ({seconds(split.teacher_s)} for the teacher)" if split.teacher_s else ""
    rates = f"{figure(served.prefill_tokens_per_s_per_gpu)} tokens/s/GPU in prefill, "
    rates += f"{figure(served.decode_tokens_per_s_per_gpu)} in decode"
    flight = f"{count(rl.episodes)} in all, {split.environments:,} at once, {duration(split.episode_s)} each"
    stale = f"{split.staleness_mean:.1f} steps on average, {split.staleness_p99:.0f} at the 99th percentile"
    return [
        (
            "Trainer",
            f"{split.trainer_gpus:,} GPUs, {seconds(split.trainer_s)} a step{teaching}, idle {split.trainer_idle:.0%}",
        ),
        (
            "Rollouts",
            f"{split.rollout_gpus:,} GPUs, {seconds(split.rollouts_s)} a step, idle {split.rollouts_idle:.0%}",
        ),
        ("Serving", f"{plural(served.gpus, 'GPU')} an instance; {rates}. {served.accuracy}"),
        ("Episodes", f"{flight}; {figure(split.episodes_per_hour)} an hour"),
        ("Staleness", f"{stale}; weights take {seconds(split.sync_s)} to send"),
    ]


def _warnings(plan: Plan) -> list[str]:
    return [*plan.warnings, *_by_phase(plan, (phase.warnings for phase in plan.phases))]


def notes(plan: Plan, others: Mapping[str, Plan]) -> Rows:
    """Of a what-if's warnings, only those that the plan does not have too."""
    keys = list(dict.fromkeys(key for phase in plan.phases for key in phase.assumed))
    own = _warnings(plan)
    warnings = own + [f"With {name}: {w}" for name, other in others.items() for w in _warnings(other) if w not in own]
    return [("* Assumed", ", ".join(key_names(keys)))] * bool(keys) + [("Warning", warning) for warning in warnings]


def _table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> RenderableType:
    table = columns(*headers)
    table.collapse_padding = True
    for row in rows:
        table.add_row(*row)
    return table


def plan_screen(plan: Plan, others: Mapping[str, Plan], start: date | None) -> RenderableType:
    parts: list[RenderableType] = [Text(title(plan), style="bold"), labelled(answers(plan, start)), ""]
    parts += [_table(PHASE_HEADERS, phase_rows(plan)), "", _table(POWER_HEADERS, power_rows(plan))]
    for phase in plan.phases:
        if phase.rl:
            best = "as given" if phase.scenario.rl and phase.scenario.rl.rollout_gpus else "that finishes soonest"
            parts += ["", Text(f"{phase.name}: the split {best}", style="bold"), labelled(rl_rows(phase.rl))]
    parts += ["", _table(VERSUS_HEADERS, versus_rows(plan, others))] if others else []
    parts += ["", small_print(small)] if (small := notes(plan, others)) else []
    return Group(*parts)
