"""The screen of `planner inference`, and the phrases that its report shares."""

from pathlib import PurePath

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.studies.serving.result import Edge, PoolStep, Serving
from planner.views.format.settings import key_names
from planner.views.format.text import (
    BLANK_ROW,
    LabelledRow,
    PlainRows,
    Rows,
    bar,
    bold,
    columns,
    data,
    figure,
    fit_verdict,
    labelled,
    plural,
    seconds,
    side_by_side,
    small_print,
    warning_row,
)
from planner.views.terminal.run import KERNEL_LABELS, TIME_LABELS

STEP_LABELS = KERNEL_LABELS | TIME_LABELS
MEMORY_LABELS = {
    "weights": "weights",
    "kv_cache": "KV cache",
    "kv_transfer": "KV in transit",
    "activations": "activations",
    "reserve": "reserve",
}
NEGLIGIBLE_SHARE = 0.0005  # of a step: a smaller part is left out of the breakdown


def inference_screen(serving: Serving) -> RenderableType:
    rows: Rows = [
        ("Instance", instance_words(serving)),
        ("Request", request_words(serving)),
        ("Weights", precision_words(serving)),
        ("KV cache", cache_words(serving)),
        BLANK_ROW,
        ("Memory", Text.assemble(fit_verdict(serving.fits), f": {memory_words(serving)}")),
        _prefill_row(serving),
        _decode_row(serving),
        _overall_row(serving),
        _cost_row(serving),
        *_list_price_rows(serving),
    ]
    if serving.edge:
        rows.append(warning_row(serving.edge.warning))
    return Group(
        bold(title(serving)),
        labelled(rows),
        *(("", beside_table(serving.edge)) if serving.edge else ()),
        "",
        _breakdowns(serving.decode),
        "",
        _batches_table(serving),
        "",
        small_print(note for note in notes(serving) if not (serving.edge and note[1] == serving.edge.warning)),
    )


# Phrases


def usd(amount: float) -> str:
    """To the cent or, under ten cents, to three significant digits."""
    if amount >= 0.1:
        return f"${amount:,.2f}"
    return f"${figure(amount)}"


def title(serving: Serving) -> str:
    system = PurePath(serving.scenario["cluster"]["system"]).name
    return f"{serving.model} served on {serving.gpus:,} × {system}"


def pool_words(pool: PoolStep) -> str:
    degrees = {"tp": pool.tp, "dp": pool.dp, "ep": pool.ep, "etp": pool.etp}
    parallelism = " ".join(f"{axis}={degree}" for axis, degree in degrees.items() if degree > 1)
    text = plural(pool.gpus, "GPU")
    if parallelism:
        text += f" ({parallelism})"
    return text


def instance_words(serving: Serving) -> str:
    if serving.settings["pools"] == "together":
        return f"{pool_words(serving.decode)}, for both prefill and decode"
    return f"decode on {pool_words(serving.decode)}; prefill on {pool_words(serving.prefill)}"


def precision_words(serving: Serving) -> str:
    precision = serving.settings["precision"]
    expert_precision = serving.settings.get("expert_precision", precision)
    text = f"{data(serving.weight_bytes)} in {precision}"
    if expert_precision != precision:
        text += f", experts in {expert_precision}"
    return text


def request_words(serving: Serving) -> str:
    settings = serving.settings
    text = f"{settings['input_len']:,} tokens in"
    if settings["prefix_cache_hits"]:
        text += f" ({100 * settings['prefix_cache_hits']:.4g}% cached)"
    text += f", {settings['output_len']:,} out"
    if settings["draft_tokens"]:
        text += f"; {settings['accepted_len']:g} tokens a step from {plural(settings['draft_tokens'], 'draft')}"
    return text


def cache_words(serving: Serving) -> str:
    cache = serving.kv_cache
    text = f"{cache.bytes_per_token:,.0f} bytes a token in {serving.settings['kv_precision']}"
    if cache.state_bytes_per_sequence:
        text += f", counting a state of {data(cache.state_bytes_per_sequence)} for each sequence"
    if cache.gqa_bytes_per_token:
        text += f"; GQA would take {cache.gqa_bytes_per_token:,.0f}"
    if serving.decode.tp > 1:
        text += f". Each TP rank keeps {cache.bytes_per_token_per_gpu:,.0f}"
        if cache.gqa_bytes_per_token_per_gpu:
            text += f"; with GQA, {cache.gqa_bytes_per_token_per_gpu:,.0f}"
    return text


def memory_words(serving: Serving) -> str:
    """The batch that there is room for, or which pool does not fit."""
    batch = f"a batch of {serving.batch:,}"
    if serving.fits:
        return f"{batch}, with room for {serving.largest_batch:,}"
    if serving.decode.fits:
        return f"prefill {_needs_words(serving.prefill)}"
    text = f"{batch} {_needs_words(serving.decode)}"
    if serving.largest_batch:
        text += f"; there is room for {serving.largest_batch:,}"
    return text


def _needs_words(pool: PoolStep) -> str:
    return f"needs {pool.needed_gib:,.1f} of {pool.capacity_gib:,.1f} GiB a GPU"


def margin_words(serving: Serving) -> str:
    """The interval of the margin, and the utilisation at which it is zero. Empty without a list price."""
    cost = serving.cost
    if cost.margin is None or cost.break_even_utilisation is None:
        return ""
    phrases = []
    if cost.margin_low != cost.margin_high:
        phrases.append(f"80% interval {cost.margin_low:.0%} to {cost.margin_high:.0%}")
    if cost.break_even_utilisation <= 1:
        phrases.append(f"breaks even at {cost.break_even_utilisation:.0%} utilisation")
    else:
        phrases.append("loses money at any utilisation")
    return "; ".join(phrases)


def measured_mark(serving: Serving, side: str) -> str:
    """A mark for a rate that the user measured, to follow the number. `side` is "prefill" or "decode"."""
    if side in serving.measured:
        return " (measured)"
    return ""


def step_parts(pool: PoolStep) -> dict[str, float]:
    """The seconds of each part of a step that is not negligible, longest first."""
    parts = sorted(pool.breakdown_s.items(), key=lambda part: -part[1])
    return {name: time_s for name, time_s in parts if time_s > NEGLIGIBLE_SHARE * pool.step_s}


def memory_parts(pool: PoolStep) -> dict[str, float]:
    """The GiB of each part of the memory that the pool has."""
    return {name: gib for name, gib in pool.memory_gib.items() if gib}


def beside_rows(edge: Edge) -> list[list[str]]:
    """Under `beside_headers`, the answers on either side of a cliff."""
    return [
        [
            " ".join(f"{key.removeprefix('inference.')}={value:g}" for key, value in one.changes.items()),
            f"{one.batch:,}",
            figure(one.served_tokens_per_s_per_user),
            usd(one.usd_per_million_output),
            "" if one.margin is None else f"{one.margin:.0%}",
        ][: len(beside_headers(edge))]
        for one in edge.beside
    ]


def beside_headers(edge: Edge) -> list[str]:
    margin = [] if edge.beside[0].margin is None else [">Margin"]
    return ["Beside it", ">Batch", ">Per user", ">Per million out", *margin]


def notes(serving: Serving) -> PlainRows:
    rows = [("Accuracy", serving.accuracy)]
    if serving.assumed:
        rows.append(("Assumed", ", ".join(key_names(serving.assumed))))
    rows += [("Warning", warning) for warning in serving.warnings]
    return rows


# The screen's rows and tables


def _prefill_row(serving: Serving) -> LabelledRow:
    rate = f"{figure(serving.prefill_tokens_per_s_per_gpu)} tokens/s/GPU{measured_mark(serving, 'prefill')}"
    latency = f", {seconds(serving.first_token_s)} to the first token"
    return "Prefill", Text.assemble((rate, "bold"), latency)


def _decode_row(serving: Serving) -> LabelledRow:
    rate = f"{figure(serving.decode_tokens_per_s_per_gpu)} tokens/s/GPU{measured_mark(serving, 'decode')}"
    per_user = f", {figure(serving.tokens_per_s_per_user)} tokens/s per user"
    if serving.settings["pools"] == "together":
        per_user += f", or {figure(serving.served_tokens_per_s_per_user)} with the stops for prefill"
    return "Decode", Text.assemble((rate, "bold"), per_user)


def _overall_row(serving: Serving) -> LabelledRow:
    low = serving.total_low_tokens_per_s_per_gpu
    high = serving.total_high_tokens_per_s_per_gpu
    rate = f"{figure(serving.total_tokens_per_s_per_gpu)} tokens/s/GPU in and out"
    if low != high:
        rate += f" (80% interval {figure(low)} to {figure(high)})"
    return "Overall", f"{rate}; prefill takes {serving.prefill_share:.0%} of GPU time"


def _cost_row(serving: Serving) -> LabelledRow:
    cost = serving.cost
    prices = f"{usd(cost.usd_per_million_input)} in, {usd(cost.usd_per_million_output)} out"
    terms = f"at {usd(cost.usd_per_gpu_hour)} a GPU-hour and {serving.settings['utilisation']:.0%} utilisation"
    return "Cost", Text.assemble((prices, "bold"), f", per million tokens\n{terms}")


def _list_price_rows(serving: Serving) -> Rows:
    """The list price and the margin on it, if the scenario gives one."""
    cost = serving.cost
    if cost.list_usd_per_million_input is None or cost.list_usd_per_million_output is None:
        return []
    uncached_input_usd = serving.settings["list_usd_per_million_input"]
    text = f"{usd(uncached_input_usd)} in"
    if cost.list_usd_per_million_input != uncached_input_usd:
        text += f" ({usd(cost.list_usd_per_million_input)} with cache hits)"
    text += f", {usd(cost.list_usd_per_million_output)} out"
    if cost.margin is not None:
        text += f"\na margin of {cost.margin:.0%}: {margin_words(serving)}"
    return [("List price", text)]


def _breakdowns(pool: PoolStep) -> Table:
    """Where a decode step's time goes, beside what the memory holds."""
    time_rows = []
    for name, time_s in step_parts(pool).items():
        label = STEP_LABELS.get(name, name)
        time_rows.append((label, f"{time_s * 1000:,.1f}", bar(time_s / pool.step_s)))
    memory_rows = []
    for name, gib in memory_parts(pool).items():
        memory_rows.append((MEMORY_LABELS[name], f"{gib:,.1f}", bar(gib / pool.needed_gib)))
    return side_by_side(("Decode step", ">ms", ""), time_rows, ("Memory", ">GiB", ""), memory_rows)


def beside_table(edge: Edge) -> Table:
    table = columns(*beside_headers(edge))
    for row in beside_rows(edge):
        table.add_row(*row)
    return table


def _batches_table(serving: Serving) -> Table:
    """Throughput against each user's speed, as the batch grows."""
    table = columns(">Batch", ">Tokens/s/GPU", ">Per user", ">Per million out", "")
    for point in serving.curve:
        mark = ""
        if point.batch == serving.batch:
            mark = "← this batch"
            if serving.measured:
                mark += ", estimated"
        table.add_row(
            f"{point.batch:,}",
            figure(point.decode_tokens_per_s_per_gpu),
            figure(point.served_tokens_per_s_per_user),
            usd(point.usd_per_million_output),
            mark,
        )
    return table
