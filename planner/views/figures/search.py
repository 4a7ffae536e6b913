"""A search as speed against memory, and its best layouts."""

from collections.abc import Callable, Sequence

from planner.sim.result import Result
from planner.studies.search.result import SearchResult
from planner.views.figures.style import (
    ACCENT,
    ALARM,
    INK,
    MUTED,
    DataTable,
    Panel,
    Spec,
    axis,
    chart,
    hover,
    note,
    rule,
    tint,
)
from planner.views.format.phrases import interval
from planner.views.format.settings import layout_words
from planner.views.format.text import figure, plural, seconds

Link = Callable[[Result], str]


def _points(name: str, results: Sequence[Result], link: Link | None, **marker: object) -> Spec:
    words = [
        f"{layout_words(r)}<br>{figure(r.step.tokens_per_s_per_gpu)} tokens/s/GPU, {seconds(r.step.time_s)} a step"
        f"<br>needs {r.memory.needed_gib:,.1f} GiB"
        for r in results
    ]
    places = {"x": [r.memory.needed_gib for r in results], "y": [r.step.tokens_per_s_per_gpu for r in results]}
    links = {"customdata": [link(result) for result in results]} if link else {}
    return {"type": "scatter", "mode": "markers", "name": name, "marker": marker, **places, **hover(words), **links}


def speed_against_memory(found: SearchResult, link: Link | None = None, current: Result | None = None) -> Panel:
    frontier = sorted(found.tradeoff, key=lambda result: result.memory.needed_gib)
    line = {"mode": "lines+markers", "line": {"color": ACCENT, "width": 1.5, "shape": "hv"}}
    traces = [
        _points(
            "does not fit", [r for r in found.results if not r.fits], link, color=MUTED, symbol="x-thin-open", size=8
        ),
        _points("fits", [r for r in found.results if r.fits], link, color=tint(ACCENT, 0.4), size=8),
        _points("fastest for its memory", frontier, link, color=ACCENT, size=8, symbol="diamond") | line,
        _points("best", found.best[:1], link, color=ACCENT, symbol="star", size=17),
    ]
    if current:
        ring = _points(
            "the scenario's layout", [current], None, color=INK, symbol="circle-open", size=20, line={"width": 2}
        )
        traces.append(ring | {"hoverinfo": "skip"})
    capacity = found.results[0].memory.capacity_gib
    mark = note(f"capacity {capacity:,.1f}", capacity, 0, yref="paper", xanchor="right", font={"color": ALARM})
    x, y = axis("memory needed on the fullest GPU (GiB)"), axis("tokens/s/GPU", tickformat=",")
    more = {"showlegend": True, "shapes": [rule("x", capacity, ALARM)], "annotations": [mark]}
    caption = f"{plural(found.screened, 'layout')} screened, and {found.simulated:,} simulated."
    caption += " Click a point to load its layout." if link else " Hover over a point for its layout."
    return Panel("search", "Speed against memory", caption, chart([t for t in traces if t["x"]], x, y, 380, **more))


def _row(result: Result) -> list[str]:
    step = result.step
    times = seconds(step.time_s), interval(step)
    speed = figure(step.tokens_per_s_per_gpu), f"{step.mfu:.1%}"
    return [layout_words(result), *times, *speed, f"{result.memory.needed_gib:,.1f} GiB"]


def _verdict(found: SearchResult) -> str:
    """How far the order can be trusted."""
    words = [
        f"A layout may need {found.limit_gib:,.1f} GiB, which leaves {found.scenario.search.headroom:.0%} headroom."
    ]
    if found.too_close:
        words.append(f"The first {found.too_close + 1} are too close to call: time them on the cluster.")
    if found.best and (own := found.own):
        words.append(
            f"The scenario's own layout {f'takes {seconds(own.step.time_s)}' if own.fits else 'does not fit'}."
        )
    if found.unexplored:
        words.append(
            f"Bounds do not rule out {plural(found.unexplored, 'other')}; a larger search.budget simulates more."
        )
    return " ".join(words)


def panels(found: SearchResult, link: Link | None = None, current: Result | None = None) -> list[Panel]:
    listed = found.best or ([found.closest] if found.closest else [])
    headers = ["Layout", ">Step", ">80% interval", ">Tokens/s/GPU", ">MFU", ">Needs"]
    table = DataTable(headers, [_row(result) for result in listed], [link(result) for result in listed] if link else ())
    title = "The best layouts" if found.best else "Nothing fits" + "; the closest layout" * bool(listed)
    picture = [speed_against_memory(found, link, current)] if found.results else []
    fixes = [Panel("fixes", "What would make it fit", notes=[("Fix", fix) for fix in found.fixes])] * bool(found.fixes)
    return [
        *fixes,
        *picture,
        Panel("best", title, _verdict(found), table=table, notes=[("Note", n) for n in found.notes]),
    ]
