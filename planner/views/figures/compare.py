"""Alternatives side by side."""

from collections.abc import Mapping
from textwrap import wrap

from planner.sim.result import Result
from planner.studies.sweeps.compare_result import Alternative, Case, Comparison
from planner.views.figures.headline import percent_change
from planner.views.figures.style import (
    ALARM,
    INK,
    MEMORY,
    TIME,
    Card,
    DataTable,
    Panel,
    Spec,
    axis,
    chart,
    hover,
    literal,
    rows_axis,
)
from planner.views.format.settings import value_text
from planner.views.format.text import figure
from planner.views.terminal.compare import FIGURES
from planner.views.terminal.run import TIME_LABELS

COLUMNS, MOST_CARDS = 4, 12
FROM_ZERO: Spec = {"rangemode": "tozero", "fixedrange": True}


def _stack(parts: list[dict[str, float]], colours: Mapping[str, str], unit: str) -> list[Spec]:
    return [
        {"type": "bar", "orientation": "h", "width": 0.55, "name": name, "marker": {"color": colour}}
        | {"x": [part[name] for part in parts], "y": list(range(len(parts)))}
        | hover([f"{name}: {figure(part[name])} {unit}" for part in parts])
        for name, colour in colours.items()
        if any(part.get(name) for part in parts)
    ]


def _marks(sizes: list[float], name: str, colour: str, size: int) -> Spec:
    marker = {"symbol": "line-ns", "size": size, "line": {"color": colour, "width": 2}}
    places = {"x": sizes, "y": list(range(len(sizes))), **hover([f"{name}: {size:,.1f} GiB" for size in sizes])}
    return {"type": "scatter", "mode": "markers", "name": name, "marker": marker, **places}


def side_by_side(results: Mapping[str, Result], prefix: str) -> list[Panel]:
    """Each one's step and memory as a bar, with the parts in the colours that they have everywhere."""
    steps, memories = [r.step for r in results.values()], [r.memory for r in results.values()]
    names = [name + " (does not fit)" * (not result.fits) for name, result in results.items()]
    rows = rows_axis(["<br>".join(map(literal, wrap(name, 22, max_lines=3))) for name in names])
    times, sizes = (
        _stack([s.breakdown_s for s in steps], TIME, "s"),
        _stack([m.breakdown_gib for m in memories], MEMORY, "GiB"),
    )
    bars = {"array": [s.time_high_s - s.time_s for s in steps], "arrayminus": [s.time_s - s.time_low_s for s in steps]}
    interval: Spec = {
        "type": "scatter",
        "mode": "markers",
        "marker": {"color": INK},
        "error_x": bars | {"color": INK, "thickness": 1},
    }
    interval |= {"x": [s.time_s for s in steps], "y": list(range(len(steps)))}
    interval |= hover([f"{figure(s.time_s)} s ({figure(s.time_low_s)} to {figure(s.time_high_s)})" for s in steps])
    marks = [
        _marks([m.needed_gib for m in memories], "needs", INK, 26),
        _marks([m.capacity_gib for m in memories], "capacity", ALARM, 34),
    ]
    height = 70 + 50 * len(results)
    time = chart([*times, interval], axis("time in one step (s)", **FROM_ZERO), rows, height, barmode="stack")
    memory = chart(
        [*sizes, *marks], axis("memory on the fullest GPU (GiB)", **FROM_ZERO), rows, height, barmode="stack"
    )
    return [
        Panel(
            f"{prefix}-time",
            "Where the time goes",
            "The whisker is the step's 80% interval.",
            time,
            wide=False,
            legend={TIME_LABELS.get(name, name): TIME[name] for name in (str(bar["name"]) for bar in times)},
        ),
        Panel(
            f"{prefix}-memory",
            "Where the memory goes",
            "The short black mark is what it needs, and the tall red one its capacity.",
            memory,
            wide=False,
            legend=MEMORY,
        ),
    ]


def label_of(one: Alternative, case: Case) -> str:
    return " · ".join(filter(None, (one.name, case.name)))


def cards(found: Comparison) -> list[Card]:
    """Each alternative's speed, against the first of its case."""
    made: list[Card] = []
    for case, one in [(each, one) for each in found.cases for one in each.alternatives]:
        label, rate = label_of(one, case), one.figures.get("tokens_per_s_per_gpu", 0)
        if one.result and one.result.fits:
            change = "baseline" if one.name == case.baseline else percent_change(one.ratios["tokens_per_s_per_gpu"], 1)
            price = f"tokens/s/GPU, at ${figure(one.figures['usd_per_billion_tokens'])} a billion tokens"
            made.append(Card(str(len(made)), label, figure(rate), price, change=change))
        else:
            made.append(Card(str(len(made)), label, "Does not fit" if one.result else "Illegal", "", "bad"))
    return made if len(made) <= MOST_CARDS else []


def _figure(one: Alternative, key: str, baseline: str | None) -> str:
    if key not in one.figures:
        return "–"
    moved = one.name != baseline and one.ratios.get(key, 1) != 1
    return FIGURES[key][1](one.figures[key]) + (f" ({percent_change(one.ratios[key], 1)})" if moved else "")


def _table(case: Case, some: list[Alternative]) -> DataTable:
    rows = [
        [key, *("–" if one.settings[key] is None else value_text(one.settings[key]) for one in some)]
        for key in some[0].settings
    ]
    verdicts = ["Fits", *("illegal" if not one.result else "yes" if one.result.fits else "no" for one in some)]
    figures = [
        [label, *(_figure(one, key, case.baseline) for one in some)]
        for key, (label, _) in FIGURES.items()
        if any(key in one.figures for one in case.alternatives)
    ]
    return DataTable(["", *(f">{one.name}" for one in some)], [verdicts, *figures, *rows])


def panels(case: Case, prefix: str) -> list[Panel]:
    """A table has as many columns as there is room for, with the baseline repeated."""
    first, *others = sorted(case.alternatives, key=lambda one: one.name != case.baseline)
    results = {one.name: one.result for one in case.alternatives if one.result}
    tables = [_table(case, [first, *others[start : start + COLUMNS]]) for start in range(0, len(others) or 1, COLUMNS)]
    errors = " ".join(f"{one.name}: {one.error}" for one in case.alternatives if one.error)
    caption = f"Changes are from {case.baseline}. {errors}" if case.baseline else errors
    return [
        *(side_by_side(results, prefix) if results else ()),
        *(Panel(f"{prefix}-table-{n}", "Side by side", caption, table=table) for n, table in enumerate(tables)),
    ]
