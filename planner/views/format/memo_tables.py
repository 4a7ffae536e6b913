"""A decision's tables, for the screen and the report. A header that starts with ">" marks a column of numbers."""

from typing import NamedTuple

from planner.studies.decision.result import GRAVE, SERVING, Candidate, CaveatKind, Decision, Framework
from planner.studies.programme.result import Phase
from planner.studies.sweeps.headlines import deployment_text
from planner.views.format import memo
from planner.views.format.costs import share, usd
from planner.views.format.leads import chance
from planner.views.format.settings import layout_words
from planner.views.format.text import PlainRows, count, figure, seconds

MISSING = "–"


class Grid(NamedTuple):
    headers: list[str]
    rows: list[list[str]]

    def only(self, *headers: str) -> "Grid":
        """Those of these columns that it has."""
        kept = [index for index, header in enumerate(self.headers) if header.removeprefix(">") in headers]
        return Grid([self.headers[index] for index in kept], [[row[index] for index in kept] for row in self.rows])


def flags(candidate: Candidate, where: str | None = None) -> str:
    """The kinds of grave caveats in one place. Over all places, one that holds in only one names it."""
    places: dict[str, dict[str, None]] = {}
    for one in candidate.caveats:
        if one.kind in GRAVE and (where is None or where in one.where):
            places.setdefault(one.kind, {}).update(dict.fromkeys(one.where))
    return ", ".join(
        kind if where or len(found) > 1 else f"{kind} ({next(iter(found))})" for kind, found in places.items()
    )


def _usd(amount: float | None) -> str:
    return MISSING if amount is None else usd(amount)


def summary(decision: Decision) -> Grid:
    """A figure that is not feasible is left out here. The tables of the parts have it."""
    training = [">To train", ">80% interval", ">Days", ">Times the cheapest", ">Chance it is cheaper"]
    headers = ["Candidate", ">Parameters, active", *training, ">To serve 1M tokens", ">Margin", "Caveats"]
    return Grid(headers, [_summary_row(one) for one in decision.candidates])


def by_phase(decision: Decision) -> Grid:
    """The cost and the days of each phase, for those that can be trained. It is empty if there is only one phase."""
    cells = {
        one.name: {
            f"{phase.name} at {memo.length(phase.scenario.training.seq_len)}": (
                f"{_usd(phase.cost_usd)}, {memo.duration(phase.days_p50 or 0)}"
            )
            for phase in one.training.plan.phases
        }
        for one in decision.trainable
        if one.training
    }
    names = list(dict.fromkeys(name for row in cells.values() for name in row))
    rows = [[candidate, *(row.get(name, MISSING) for name in names)] for candidate, row in cells.items()]
    return Grid(["Candidate", *(f">{name}" for name in names)], rows if len(names) > 1 else [])


def _summary_row(one: Candidate) -> list[str]:
    size, trained, against = "", [MISSING, "", MISSING], ["", ""]
    if one.training:
        plan = one.training.plan
        size = f"{count(plan.phases[0].result.model.total_params)}, {count(memo.active_params(one))}"
        if one.cost_usd is not None:
            interval = memo.span(plan.cost_low_usd, plan.cost_high_usd, money=True)
            trained = [usd(one.cost_usd), interval, figure(plan.days_p50 or 0)]
    if lead := one.lead:
        against = [f"{lead.ratio:.2f} ({lead.low:.2f} to {lead.high:.2f})", chance(lead.chance_faster)]
    margin = one.service.serving.cost.margin if one.service and not one.service.obstacle else None
    served = [_usd(one.usd_per_million_tokens), MISSING if margin is None else share(margin)]
    return [one.name, size, *trained, *against, *served, flags(one)]


def phases(decision: Decision) -> dict[str, Grid]:
    """A table for each phase, under its name and size."""
    found: dict[str, Grid] = {}
    for one in decision.candidates:
        for phase in one.training.plan.phases if one.training else ():
            headers = [
                "Candidate",
                ">Days",
                ">Days interval",
                ">Cost",
                ">Cost interval",
                "Runs on",
                "Caveats",
                "Layout",
            ]
            grid = found.setdefault(f"{phase.name}: {memo.phase_size(phase)}", Grid(headers, []))
            grid.rows.append(_phase_row(one, phase))
    return found


def _phase_row(candidate: Candidate, phase: Phase) -> list[str]:
    assert candidate.training
    layout = layout_words(phase.result)
    if phase.rl:
        split, instance = phase.rl.chosen, deployment_text(phase.rl.rollouts.to_dict())
        layout = (
            f"{split.trainer_gpus:,} GPUs train: {layout}. {split.rollout_gpus:,} generate, in instances of {instance}"
        )
        if split.staleness_mean:
            layout += f". Episodes are {split.staleness_mean:.1f} steps stale"
    return [
        candidate.name,
        MISSING if phase.days_p50 is None else figure(phase.days_p50),
        memo.span(phase.days_low, phase.days_high),
        _usd(phase.cost_usd),
        memo.span(phase.cost_low_usd, phase.cost_high_usd, money=True),
        candidate.training.layouts[phase.name].target or "none",
        flags(candidate, phase.name),
        layout,
    ]


def frameworks(decision: Decision) -> Grid:
    """Each export target's best step in the phase with the most tokens."""
    trained = {one.name: one.training.frameworks for one in decision.candidates if one.training}
    rows = [[name, *map(_framework_cell, found.values())] for name, found in trained.items()]
    return Grid(["Candidate", *next(iter(trained.values()))], rows)


def _framework_cell(framework: Framework) -> str:
    if framework.step_s is not None:
        return seconds(framework.step_s) + ("" if framework.proven else ", not proven")
    reason = (framework.why_none or "").rpartition("this model: ")[2].removesuffix(".")
    return f"none: {reason[:1].lower()}{reason[1:]}"


def serving(decision: Decision) -> Grid:
    """Costs are of a million tokens."""
    served = [(one, one.service) for one in decision.candidates if one.service]
    floors = list(dict.fromkeys(floor for _, service in served for floor in service.at_floors))
    headers = ["Candidate", ">Input", ">Output", ">Both", ">80% interval", ">Margin", ">Margin interval"]
    rows = []
    for one, service in served:
        figures = service.figures
        margins = (
            [share(figures["margin"]), f"{share(figures['margin_low'])} to {share(figures['margin_high'])}"]
            if "margin" in figures
            else [MISSING, ""]
        )
        rows.append(
            [
                one.name,
                *(usd(figures[f"usd_per_million_{part}"]) for part in ("input", "output", "tokens")),
                memo.span(figures["usd_per_million_tokens_low"], figures["usd_per_million_tokens_high"], money=True),
                *margins,
                *(_usd(service.at_floors.get(floor)) for floor in floors),
                flags(one, SERVING),
                deployment_text(service.serving.to_dict()),
            ]
        )
    return Grid([*headers, *(f">Both, at {floor:g} tokens/s" for floor in floors), "Caveats", "Deployment"], rows)


def turning_points(decision: Decision) -> Grid:
    """Every candidate's cost of training at each point, with the cheapest marked."""
    points = [point for point in decision.turning_points if point.part == "training"]
    names = [one.name for one in decision.trainable]
    rows = [["the study as it stands", *(_usd(one.cost_usd) for one in decision.trainable), ""]] if points else []
    for point in points:
        cells = [_usd(point.costs_usd[name]) + " ★" * (point.reverses and name == point.winner) for name in names]
        rows.append([memo.condition(point), *cells, point.origin])
    return Grid(["With", *(f">{name}" for name in names), "Range tried"], rows)


def paybacks(decision: Decision) -> PlainRows:
    """Those that cost more to train than the cheapest, and less to serve."""
    return [
        (one.name, f"repays its dearer training after {count(one.tokens)} served tokens.") for one in decision.paybacks
    ]


def grave_caveats(decision: Decision) -> Grid:
    """A row for each candidate and kind."""
    rows: list[list[str]] = []
    for one in decision.candidates:
        for kind, text in memo.grave_caveats(one):
            rows.append(["" if any(row[0] == one.name for row in rows) else one.name, kind, text])
    return Grid(["Candidate", "Kind", "Caveat"], rows)


def lesser_caveats(decision: Decision) -> Grid:
    """Each text once, with the candidates for which it holds."""
    holders: dict[tuple[CaveatKind, str], dict[tuple[str, ...], list[str]]] = {}
    for one in decision.candidates:
        for caveat in one.caveats:
            if caveat.kind not in GRAVE:
                holders.setdefault((caveat.kind, caveat.text), {}).setdefault(caveat.where, []).append(one.name)

    def named(names: list[str]) -> str:
        return "all" if len(names) == len(decision.candidates) else ", ".join(names)

    rows = [
        [text, "; ".join(f"{named(names)} ({', '.join(where)})" for where, names in places.items())]
        for (_, text), places in holders.items()
    ]
    return Grid(["Caveat", "For"], rows)
