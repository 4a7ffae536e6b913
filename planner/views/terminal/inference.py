"""A serving deployment on one screen, and the words that its report shares."""

from itertools import zip_longest
from pathlib import PurePath

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.studies.serving.result import PoolStep, Serving
from planner.views.format.settings import key_names
from planner.views.format.text import bar, columns, data, figure, labelled, plural, seconds, small_print
from planner.views.terminal.run import KERNEL_LABELS, TIME_LABELS

STEP_LABELS = KERNEL_LABELS | TIME_LABELS
MEMORY_LABELS = {"weights": "weights", "kv_cache": "KV cache", "activations": "activations", "reserve": "reserve"}
NEGLIGIBLE = 0.0005  # of a step

Rows = list[tuple[str, str | Text]]


def usd(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${figure(amount)}"


def title(serving: Serving) -> str:
    system = PurePath(serving.scenario["cluster"]["system"]).name
    return f"{serving.model} served on {serving.gpus:,} × {system}"


def _degrees(pool: PoolStep) -> str:
    degrees = {"tp": pool.tp, "dp": pool.dp, "ep": pool.ep, "etp": pool.etp}
    split = " ".join(f"{axis}={n}" for axis, n in degrees.items() if n > 1)
    return plural(pool.gpus, "GPU") + (split and f" ({split})")


def instance_words(serving: Serving) -> str:
    if serving.settings["pools"] == "together":
        return f"{_degrees(serving.decode)}, for both prefill and decode"
    return f"decode on {_degrees(serving.decode)}; prefill on {_degrees(serving.prefill)}"


def precision_words(serving: Serving) -> str:
    keys = serving.settings
    experts = keys.get("expert_precision", keys["precision"])
    apart = "" if experts == keys["precision"] else f", experts in {experts}"
    return f"{data(serving.weight_bytes)} in {keys['precision']}{apart}"


def request_words(serving: Serving) -> str:
    keys = serving.settings
    cached = f" ({100 * keys['prefix_cache_hits']:.4g}% cached)" * bool(keys["prefix_cache_hits"])
    drafts = f"; {keys['accepted_len']:g} tokens a step from {plural(keys['draft_tokens'], 'draft')}"
    return f"{keys['input_len']:,} tokens in{cached}, {keys['output_len']:,} out{drafts * bool(keys['draft_tokens'])}"


def cache_words(serving: Serving) -> str:
    cache, precision = serving.kv_cache, serving.settings["kv_precision"]
    words = f"{cache.bytes_per_token:,.0f} bytes a token in {precision}"
    if cache.gqa_bytes_per_token:
        words += f"; GQA would take {cache.gqa_bytes_per_token:,.0f}"
    if serving.decode.tp > 1:
        words += f". Each TP rank keeps {cache.bytes_per_token_per_gpu:,.0f}"
        words += f"; with GQA, {cache.gqa_bytes_per_token_per_gpu:,.0f}" if cache.gqa_bytes_per_token_per_gpu else ""
    return words


def memory_words(serving: Serving) -> str:
    if serving.fits:
        return f"a batch of {serving.batch:,}, with room for {serving.largest_batch:,}"
    name, pool = (
        ("prefill", serving.prefill) if serving.decode.fits else (f"a batch of {serving.batch:,}", serving.decode)
    )
    room = f"; there is room for {serving.largest_batch:,}" if serving.largest_batch and not serving.decode.fits else ""
    return f"{name} needs {pool.needed_gib:,.1f} of {pool.capacity_gib:,.1f} GiB a GPU{room}"


def margin_words(serving: Serving) -> str:
    cost = serving.cost
    if cost.margin is None or cost.break_even_utilisation is None:
        return ""
    even = cost.break_even_utilisation
    ends = f"80% interval {cost.margin_low:.0%} to {cost.margin_high:.0%}; " * (cost.margin_low != cost.margin_high)
    return ends + (f"breaks even at {even:.0%} utilisation" if even <= 1 else "loses money at any utilisation")


def own(serving: Serving, side: str) -> str:
    return " (measured)" * (side in serving.measured)


def step_parts(pool: PoolStep) -> dict[str, float]:
    parts = sorted(pool.breakdown_s.items(), key=lambda part: -part[1])
    return {name: value for name, value in parts if value > NEGLIGIBLE * pool.step_s}


def notes(serving: Serving) -> list[tuple[str, str]]:
    assumed = [("Assumed", ", ".join(key_names(serving.assumed)))] * bool(serving.assumed)
    return [("Accuracy", serving.accuracy), *assumed, *(("Warning", warning) for warning in serving.warnings)]


def _speeds(serving: Serving) -> Rows:
    verdict = ("fits", "bold green") if serving.fits else ("does not fit", "bold red")
    prefill = f"{figure(serving.prefill_tokens_per_s_per_gpu)} tokens/s/GPU{own(serving, 'prefill')}"
    decode = f"{figure(serving.decode_tokens_per_s_per_gpu)} tokens/s/GPU{own(serving, 'decode')}"
    user = f", {figure(serving.tokens_per_s_per_user)} tokens/s per user"
    if serving.settings["pools"] == "together":
        user += f", or {figure(serving.served_tokens_per_s_per_user)} with the stops for prefill"
    both = f"{figure(serving.total_tokens_per_s_per_gpu)} tokens/s/GPU in and out"
    low, high = serving.total_low_tokens_per_s_per_gpu, serving.total_high_tokens_per_s_per_gpu
    ends = f" (80% interval {figure(low)} to {figure(high)})" * (low != high)
    return [
        ("Memory", Text.assemble(verdict, f": {memory_words(serving)}")),
        ("Prefill", Text.assemble((prefill, "bold"), f", {seconds(serving.first_token_s)} to the first token")),
        ("Decode", Text.assemble((decode, "bold"), user)),
        ("Overall", f"{both}{ends}; prefill takes {serving.prefill_share:.0%} of GPU time"),
    ]


def _costs(serving: Serving) -> Rows:
    cost, keys = serving.cost, serving.settings
    ours = f"{usd(cost.usd_per_million_input)} in, {usd(cost.usd_per_million_output)} out"
    terms = f"at {usd(cost.usd_per_gpu_hour)} a GPU-hour and {keys['utilisation']:.0%} utilisation"
    rows: Rows = [("Cost", Text.assemble((ours, "bold"), f", per million tokens\n{terms}"))]
    if cost.list_usd_per_million_input is not None and cost.list_usd_per_million_output is not None:
        listed = f"{usd(keys['list_usd_per_million_input'])} in"
        if cost.list_usd_per_million_input != keys["list_usd_per_million_input"]:
            listed += f" ({usd(cost.list_usd_per_million_input)} with cache hits)"
        margin = "" if cost.margin is None else f"\na margin of {cost.margin:.0%}: {margin_words(serving)}"
        rows.append(("List price", f"{listed}, {usd(cost.list_usd_per_million_output)} out{margin}"))
    return rows


def _breakdowns(serving: Serving) -> Table:
    pool, table = serving.decode, columns("Decode step", ">ms", "", "Memory", ">GiB", "")
    times = [
        (STEP_LABELS.get(name, name), f"{s * 1000:,.1f}", bar(s / pool.step_s)) for name, s in step_parts(pool).items()
    ]
    sizes = [(MEMORY_LABELS[name], f"{gib:,.1f}", bar(gib / pool.needed_gib)) for name, gib in pool.memory_gib.items()]
    for time, size in zip_longest(times, sizes):
        table.add_row(*(time or ("",) * 3), *(size or ()))
    return table


def _batches(serving: Serving) -> Table:
    table = columns(">Batch", ">Tokens/s/GPU", ">Per user", ">Per million out", "")
    for point in serving.curve:
        rates = (figure(point.decode_tokens_per_s_per_gpu), figure(point.served_tokens_per_s_per_user))
        mark = "← this batch" + ", estimated" * bool(serving.measured) if point.batch == serving.batch else ""
        table.add_row(f"{point.batch:,}", *rates, usd(point.usd_per_million_output), mark)
    return table


def inference_screen(serving: Serving) -> RenderableType:
    asked = [
        ("Instance", instance_words(serving)),
        ("Request", request_words(serving)),
        ("Weights", precision_words(serving)),
        ("KV cache", cache_words(serving)),
    ]
    top = labelled([*asked, ("", ""), *_speeds(serving), *_costs(serving)])
    small = small_print(notes(serving))
    return Group(Text(title(serving), style="bold"), top, "", _breakdowns(serving), "", _batches(serving), "", small)
