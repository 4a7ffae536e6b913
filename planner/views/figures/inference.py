"""A serving deployment: speed against batch size, cost against list price, memory, and where a step's time goes."""

from planner.studies.serving.result import BatchPoint, Edge, PoolStep, Serving
from planner.views.figures import colours, plots
from planner.views.figures.headline import memory_card
from planner.views.figures.panel import Card, DataTable, Panel
from planner.views.figures.plots import Spec
from planner.views.figures.step import memory_rows, memory_waterfall
from planner.views.format.text import figure, plural, seconds
from planner.views.terminal.inference import (
    MEMORY_LABELS,
    STEP_LABELS,
    beside_headers,
    beside_rows,
    instance_words,
    margin_words,
    measured_mark,
    memory_parts,
    memory_words,
    precision_words,
    request_words,
    step_parts,
    usd,
)

HEIGHT_PX = 250
MEMORY_COLOURS = {
    "weights": colours.MEMORY["weights"],
    "kv_cache": colours.SERIES[2],
    "kv_transfer": colours.SERIES[3],
    "activations": colours.MEMORY["activations"],
    "reserve": colours.MEMORY["slack"],
}


def subtitle(serving: Serving) -> str:
    return " · ".join([instance_words(serving), request_words(serving), precision_words(serving)])


def cards(serving: Serving) -> list[Card]:
    cost = serving.cost
    prefill_note = f"tokens/s/GPU{measured_mark(serving, 'prefill')}"
    decode_note = f"tokens/s/GPU{measured_mark(serving, 'decode')}"
    user_note = f"tokens/s; the first after {seconds(serving.first_token_s)}"
    cost_note = f"and {usd(cost.usd_per_million_input)} per million in"
    if serving.edge:
        cost_note += "; on a cliff"
    shown = [
        memory_card(serving.fits, memory_words(serving)),
        Card("prefill", "Prefill", figure(serving.prefill_tokens_per_s_per_gpu), prefill_note),
        Card("decode", "Decode", figure(serving.decode_tokens_per_s_per_gpu), decode_note),
        Card("user", "Each user", figure(serving.served_tokens_per_s_per_user), user_note),
        Card("cost", "Per million out", usd(cost.usd_per_million_output), cost_note, "bad" if serving.edge else ""),
    ]
    if cost.margin is not None:
        tone = _margin_tone(cost.margin, cost.margin_low)
        shown.append(Card("margin", "Margin", f"{cost.margin:.0%}", margin_words(serving), tone))
    return shown


def _margin_tone(margin: float, margin_low: float | None) -> str:
    """A margin is good only if the low end of its interval is positive too."""
    if margin_low is not None and margin_low > 0:
        return "good"
    if margin > 0:
        return ""
    return "bad"


def panels(serving: Serving) -> list[Panel]:
    decode_work = plural(serving.batch, "sequence")
    prefill_work = f"{serving.settings['prefill_chunk']:,} tokens in each attention group"
    return [
        *([_edge_panel(serving.edge)] if serving.edge else []),
        _batches_panel(serving),
        _prices_panel(serving),
        _step_panel("decode", serving.decode, decode_work),
        _step_panel("prefill", serving.prefill, prefill_work),
        _memory_panel(serving),
        _kv_cache_panel(serving),
    ]


def _edge_panel(edge: Edge) -> Panel:
    table = DataTable(beside_headers(edge), beside_rows(edge))
    return Panel("serving-edge", "Beside the cliff", "The same deployment, with one small change.", table=table)


def _batches_panel(serving: Serving) -> Panel:
    """The trade between a GPU's throughput and a user's speed, as the batch size varies."""
    this_deployment = plots.scatter(
        "markers",
        name=f"this deployment{measured_mark(serving, 'decode')}",
        x=[serving.served_tokens_per_s_per_user],
        y=[serving.decode_tokens_per_s_per_gpu],
        marker={"color": colours.INK, "symbol": "circle-open", "size": 15, "line": {"width": 2}},
        hoverinfo="skip",
    )
    chart = plots.chart(
        [_batch_curve(serving), this_deployment],
        x_axis=plots.axis("tokens/s per user", rangemode="tozero"),
        y_axis=plots.axis("decode tokens/s/GPU", rangemode="tozero"),
        showlegend=True,
    )
    floor = serving.settings.get("min_tokens_per_s_per_user")
    if floor:
        chart["layout"]["shapes"] = [plots.vertical_line(floor, colours.ALARM)]
        chart["layout"]["annotations"] = [plots.vertical_line_label(" floor", floor, colours.ALARM, at_top=False)]
    caption = "A larger batch is cheaper, and slower for each user."
    if serving.settings["pools"] == "together":
        caption += " A user's rate includes the stops for prefill."
    return Panel("serving-batches", "Speed for a GPU against speed for a user", caption, chart, wide=False)


def _batch_curve(serving: Serving) -> Spec:
    points = serving.curve
    return plots.scatter(
        "lines+markers+text",
        name="estimate, by batch",
        x=[point.served_tokens_per_s_per_user for point in points],
        y=[point.decode_tokens_per_s_per_gpu for point in points],
        text=[_batch_label(point.batch, serving.batch) for point in points],
        textposition="top right",
        textfont={"color": colours.MUTED},
        cliponaxis=False,
        line={"color": colours.ACCENT},
        **plots.hover([_batch_tooltip(point) for point in points]),
    )


def _batch_label(batch: int, own_batch: int) -> str:
    """A batch size near the deployment's own gets no label, since the two would overlap."""
    if batch != own_batch and 0.6 < batch / own_batch < 1.7:
        return ""
    return f" {batch:,}"


def _batch_tooltip(point: BatchPoint) -> str:
    return (
        f"batch {point.batch:,}<br>"
        f"{figure(point.decode_tokens_per_s_per_gpu)} tokens/s/GPU<br>"
        f"{figure(point.served_tokens_per_s_per_user)} tokens/s per user<br>"
        f"{usd(point.usd_per_million_output)} per million"
    )


def _prices_panel(serving: Serving) -> Panel:
    cost = serving.cost
    title = "Cost"
    traces = [_price_bars("cost", colours.ACCENT, cost.usd_per_million_input, cost.usd_per_million_output)]
    list_input_usd = cost.list_usd_per_million_input
    list_output_usd = cost.list_usd_per_million_output
    if list_input_usd is not None and list_output_usd is not None:
        title += " against list price"
        traces.append(_price_bars("list price", colours.BASELINE, list_input_usd, list_output_usd))

    highest_usd = max(max(trace["x"]) for trace in traces)
    chart = plots.chart(
        traces,
        x_axis=plots.axis("US dollars per million tokens", range=[0, 1.2 * highest_usd or 1], fixedrange=True),
        y_axis=plots.row_axis(["input", "output"]),
        showlegend=True,
        barmode="group",
        bargap=0.4,
    )
    caption = f"At {usd(cost.usd_per_gpu_hour)} a GPU-hour and {serving.settings['utilisation']:.0%} utilisation."
    if serving.settings["prefix_cache_hits"]:
        caption += " Input is the mean over cached and fresh tokens."
    return Panel("serving-prices", title, caption, chart, wide=False)


def _price_bars(name: str, colour: str, input_usd: float, output_usd: float) -> Spec:
    labels = [usd(input_usd), usd(output_usd)]
    return plots.labelled_bars([input_usd, output_usd], colour, labels, name=name, width=0.3)


def _step_panel(stage: str, pool: PoolStep, work: str) -> Panel:
    """Where one step of "prefill" or "decode" goes. `work` says what the step processes."""
    parts_s = step_parts(pool)
    bars = plots.labelled_bars(
        values=[1000 * time_s for time_s in parts_s.values()],
        colour=[colours.TIME.get(part, colours.TIME["compute"]) for part in parts_s],  # the other parts are kernels
        labels=[f"{seconds(time_s)} · {time_s / pool.step_s:.0%}" for time_s in parts_s.values()],
    )
    axis_end_ms = 1400 * max(parts_s.values())  # with room for the longest bar's label
    x_axis = plots.axis("time in one step (ms)", range=[0, axis_end_ms], fixedrange=True, showgrid=False)
    y_axis = plots.row_axis([STEP_LABELS.get(part, part) for part in parts_s])
    chart = plots.chart([bars], x_axis, y_axis, HEIGHT_PX)
    caption = f"An estimated {seconds(pool.step_s)} for {work}"
    if pool.ep_overlap:
        caption += ", in two halves that take turns"
    return Panel(f"serving-{stage}", f"A step of {stage}", f"{caption}.", chart, wide=False)


def _memory_panel(serving: Serving) -> Panel:
    """The memory of a decode GPU, or of a prefill GPU if that is the one that does not fit."""
    if serving.decode.fits and not serving.fits:
        stage, pool = "prefill", serving.prefill
    else:
        stage, pool = "decode", serving.decode
    parts_gib = memory_parts(pool)
    sizes_gib = list(parts_gib.values())
    capacity_gib = pool.capacity_gib
    axis_end_gib = 1.05 * max(capacity_gib, pool.needed_gib)

    capacity_label = plots.vertical_line_label(
        f"capacity {capacity_gib:,.1f}", capacity_gib, colours.ALARM, at_top=True
    )
    if pool.needed_gib < 2 * capacity_gib:  # the line is in the right half, so its label goes to its left
        capacity_label["xanchor"] = "right"
    chart = plots.chart(
        [memory_waterfall(sizes_gib, [MEMORY_COLOURS[part] for part in parts_gib])],
        x_axis=plots.axis(plots.MEMORY_AXIS_TITLE, range=[0, axis_end_gib], fixedrange=True),
        y_axis=memory_rows([MEMORY_LABELS[part] for part in parts_gib], sizes_gib),
        height_px=HEIGHT_PX,
        shapes=[plots.vertical_line(capacity_gib, colours.ALARM)],
        annotations=[capacity_label],
    )
    caption = f"A GPU that does {stage}, with every sequence at its full length."
    return Panel("serving-memory", "Where the memory goes", caption, chart, wide=False)


def _kv_cache_panel(serving: Serving) -> Panel:
    cache = serving.kv_cache
    rows = [["This model", f"{cache.bytes_per_token:,.0f}", f"{cache.bytes_per_token_per_gpu:,.0f}"]]
    caption = f"Bytes for each token, in {serving.settings['kv_precision']}."
    if cache.gqa_bytes_per_token and cache.gqa_bytes_per_token_per_gpu:
        rows.append(["With GQA", f"{cache.gqa_bytes_per_token:,.0f}", f"{cache.gqa_bytes_per_token_per_gpu:,.0f}"])
        caption += " MLA's latent is whole on every TP rank, where GQA's heads are shared out."
    table = DataTable(["", ">One copy", f">On a GPU, with tp={serving.decode.tp}"], rows)
    return Panel("serving-cache", "The KV cache", caption, table=table, wide=False)
