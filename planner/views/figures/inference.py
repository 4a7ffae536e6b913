"""A serving deployment: speed against batch, cost against list price, memory, and where a step's time goes."""

from itertools import accumulate

from planner.studies.serving.result import PoolStep, Serving
from planner.views.figures.style import (
    ACCENT,
    ALARM,
    BASELINE,
    INK,
    MEMORY,
    MUTED,
    SERIES,
    TIME,
    Card,
    DataTable,
    Panel,
    Spec,
    axis,
    chart,
    hover,
    note,
    row_bars,
    rows_axis,
    rule,
)
from planner.views.format.text import figure, plural, seconds
from planner.views.terminal import inference as words

HEIGHT = 250
HELD = {
    "weights": MEMORY["weights"],
    "kv_cache": SERIES[2],
    "activations": MEMORY["activations"],
    "reserve": MEMORY["slack"],
}


def subtitle(serving: Serving) -> str:
    return " · ".join(part(serving) for part in (words.instance_words, words.request_words, words.precision_words))


def cards(serving: Serving) -> list[Card]:
    cost, verdict = serving.cost, ("Fits", "good") if serving.fits else ("Does not fit", "bad")
    prefill, decode = (f"tokens/s/GPU{words.own(serving, side)}" for side in ("prefill", "decode"))
    first = f"tokens/s; the first after {seconds(serving.first_token_s)}"
    made = [
        Card("memory", "Memory", verdict[0], words.memory_words(serving), verdict[1]),
        Card("prefill", "Prefill", figure(serving.prefill_tokens_per_s_per_gpu), prefill),
        Card("decode", "Decode", figure(serving.decode_tokens_per_s_per_gpu), decode),
        Card("user", "Each user", figure(serving.served_tokens_per_s_per_user), first),
        Card(
            "cost",
            "Per million out",
            words.usd(cost.usd_per_million_output),
            f"and {words.usd(cost.usd_per_million_input)} per million in",
        ),
    ]
    if cost.margin is not None:
        tone = "good" if (cost.margin_low or 0) > 0 else "" if cost.margin > 0 else "bad"
        made.append(Card("margin", "Margin", f"{cost.margin:.0%}", words.margin_words(serving), tone))
    return made


def batches(serving: Serving) -> Panel:
    curve, floor = serving.curve, serving.settings.get("min_tokens_per_s_per_user")
    tips = [
        f"batch {p.batch:,}<br>{figure(p.decode_tokens_per_s_per_gpu)} tokens/s/GPU<br>"
        f"{figure(p.served_tokens_per_s_per_user)} tokens/s per user<br>"
        f"{words.usd(p.usd_per_million_output)} per million"
        for p in curve
    ]
    line = {
        "type": "scatter",
        "mode": "lines+markers+text",
        "name": "estimate, by batch",
        "x": [p.served_tokens_per_s_per_user for p in curve],
        "y": [p.decode_tokens_per_s_per_gpu for p in curve],
        "text": [
            f" {p.batch:,}" * (p.batch == serving.batch or not 0.6 < p.batch / serving.batch < 1.7) for p in curve
        ],
        "textposition": "top right",
        "textfont": {"color": MUTED},
        "cliponaxis": False,
        "line": {"color": ACCENT},
        **hover(tips),
    }
    here = {
        "type": "scatter",
        "mode": "markers",
        "name": f"this deployment{words.own(serving, 'decode')}",
        "x": [serving.served_tokens_per_s_per_user],
        "y": [serving.decode_tokens_per_s_per_gpu],
        "marker": {"color": INK, "symbol": "circle-open", "size": 15, "line": {"width": 2}},
        "hoverinfo": "skip",
    }
    marks: Spec = {}
    if floor:
        label = note(" floor", floor, 0, yref="paper", font={"color": ALARM})
        marks = {"shapes": [rule("x", floor, ALARM)], "annotations": [label]}
    x, y = axis("tokens/s per user", rangemode="tozero"), axis("decode tokens/s/GPU", rangemode="tozero")
    drawn = chart([line, here], x, y, 320, showlegend=True, **marks)
    caption = "A larger batch is cheaper, and slower for each user."
    caption += " A user's rate includes the stops for prefill." * (serving.settings["pools"] == "together")
    return Panel("serving-batches", "Speed for a GPU against speed for a user", caption, drawn, wide=False)


def prices(serving: Serving) -> Panel:
    cost = serving.cost
    sides = [("cost", ACCENT, [cost.usd_per_million_input, cost.usd_per_million_output])]
    if cost.list_usd_per_million_input is not None and cost.list_usd_per_million_output is not None:
        sides.append(("list price", BASELINE, [cost.list_usd_per_million_input, cost.list_usd_per_million_output]))
    traces = [
        row_bars(values, colour, [words.usd(v) for v in values], name=name, width=0.3) for name, colour, values in sides
    ]
    x = axis("US dollars per million tokens", range=[0, 1.2 * max(max(v) for *_, v in sides) or 1], fixedrange=True)
    drawn = chart(traces, x, rows_axis(["input", "output"]), 320, showlegend=True, barmode="group", bargap=0.4)
    caption = f"At {words.usd(cost.usd_per_gpu_hour)} a GPU-hour and {serving.settings['utilisation']:.0%} utilisation."
    caption += " Input is the mean over cached and fresh tokens." * bool(serving.settings["prefix_cache_hits"])
    return Panel("serving-prices", "Cost" + " against list price" * (len(sides) > 1), caption, drawn, wide=False)


def memory(serving: Serving) -> Panel:
    name, pool = (
        ("prefill", serving.prefill) if serving.decode.fits and not serving.fits else ("decode", serving.decode)
    )
    sizes = [pool.memory_gib[part] for part in HELD]
    starts, labels = [0, *accumulate(sizes[:-1])], [f"{size:,.1f} GiB" for size in sizes]
    bars = row_bars(sizes, list(HELD.values()), labels, base=starts, textposition="none")
    rows = rows_axis([f"{words.MEMORY_LABELS[part]} <b>{pool.memory_gib[part]:,.1f}</b>" for part in HELD])
    x = axis(
        "memory on the fullest GPU (GiB)", range=[0, 1.05 * max(pool.capacity_gib, pool.needed_gib)], fixedrange=True
    )
    mark = note(f"capacity {pool.capacity_gib:,.1f}", pool.capacity_gib, 1, yref="paper", font={"color": ALARM})
    mark["xanchor"] = "right" if pool.needed_gib < 2 * pool.capacity_gib else "left"
    drawn = chart([bars], x, rows, HEIGHT, shapes=[rule("x", pool.capacity_gib, ALARM)], annotations=[mark])
    caption = f"A GPU that does {name}, with every sequence at its full length."
    return Panel("serving-memory", "Where the memory goes", caption, drawn, wide=False)


def cache(serving: Serving) -> Panel:
    kv = serving.kv_cache
    rows = [["This model", f"{kv.bytes_per_token:,.0f}", f"{kv.bytes_per_token_per_gpu:,.0f}"]]
    caption = f"Bytes for each token, in {serving.settings['kv_precision']}."
    if kv.gqa_bytes_per_token and kv.gqa_bytes_per_token_per_gpu:
        rows.append(["With GQA", f"{kv.gqa_bytes_per_token:,.0f}", f"{kv.gqa_bytes_per_token_per_gpu:,.0f}"])
        caption += " MLA's latent is whole on every TP rank, where GQA's heads are shared out."
    table = DataTable(["", ">One copy", f">On a GPU, with tp={serving.decode.tp}"], rows)
    return Panel("serving-cache", "The KV cache", caption, table=table, wide=False)


def _step(pool: PoolStep, side: str, work: str) -> Panel:
    parts = words.step_parts(pool)
    labels = [f"{seconds(value)} · {value / pool.step_s:.0%}" for value in parts.values()]
    colours = [TIME.get(name, TIME["compute"]) for name in parts]
    bars = row_bars([1000 * value for value in parts.values()], colours, labels)
    x = axis("time in one step (ms)", range=[0, 1400 * max(parts.values())], fixedrange=True, showgrid=False)
    drawn = chart([bars], x, rows_axis([words.STEP_LABELS.get(name, name) for name in parts]), HEIGHT)
    caption = f"An estimated {seconds(pool.step_s)} for {work}" + ", in two halves that take turns" * pool.ep_overlap
    return Panel(f"serving-{side}", f"A step of {side}", f"{caption}.", drawn, wide=False)


def panels(serving: Serving) -> list[Panel]:
    chunk = f"{serving.settings['prefill_chunk']:,} tokens in each attention group"
    return [
        batches(serving),
        prices(serving),
        _step(serving.decode, "decode", plural(serving.batch, "sequence")),
        _step(serving.prefill, "prefill", chunk),
        memory(serving),
        cache(serving),
    ]
