"""The screen of `planner inference --search`, and the phrases that its report shares."""

from pathlib import PurePath

from rich.console import Group, RenderableType

from planner.studies.serving.result import Serving, ServingSearch
from planner.views.format.text import Rows, bold, columns, figure, labelled, plural, small_print, warning_row
from planner.views.terminal.inference import (
    beside_table,
    instance_words,
    memory_words,
    notes,
    precision_words,
    request_words,
    usd,
)

HEADERS = [">GPUs", ">TP", ">EP", "Prefill", ">Batch", ">Per user", ">Per million out", ">1,000 requests", ""]
INSTANCE_KEYS = ("gpus", "tp", "ep", "pools", "prefill_gpus", "prefill_tp", "prefill_ep")


def search_screen(found: ServingSearch) -> RenderableType:
    featured = found.featured
    rows: Rows = [
        ("Request", request_words(featured)),
        ("Weights", precision_words(featured)),
        ("Searched", searched_words(found)),
        ("Cheapest" if found.best else "Closest", verdict(found)),
    ]
    edge = featured.edge
    if edge:
        rows.append(warning_row(edge.warning))
    table = columns(*HEADERS)
    table.padding = (0, 1, 0, 0)
    for row in ranking_rows(found):
        table.add_row(*row)
    small = [note for note in notes(featured) if not (edge and note[1] == edge.warning)]
    return Group(
        bold(title(found)),
        labelled(rows),
        "",
        table,
        *(("", beside_table(edge)) if edge else ()),
        "",
        small_print([("Its keys", keys_words(featured)), *small]),
    )


def title(found: ServingSearch) -> str:
    featured = found.featured
    system = PurePath(featured.scenario["cluster"]["system"]).name
    if found.best:
        return f"The cheapest way to serve {featured.model} on {system}"
    problem = "keeps to the floor" if featured.fits else "fits"
    return f"No deployment of {featured.model} on {system} {problem}"


def searched_words(found: ServingSearch) -> str:
    text = plural(found.deployments, "deployment")
    if found.pinned:
        text += " with " + " ".join(f"{key.removeprefix('inference.')}={value}" for key, value in found.pinned.items())
    floor = found.featured.settings.get("min_tokens_per_s_per_user")
    if floor:
        return f"{text}, for at least {floor:g} tokens/s per user"
    return f"{text}, at any speed: inference.min_tokens_per_s_per_user sets a floor"


def verdict(found: ServingSearch) -> str:
    featured, cost = found.featured, found.featured.cost
    text = instance_words(featured)
    if not featured.fits:
        return f"{text}: {memory_words(featured)}"
    if not found.best:
        return f"{text}: {figure(featured.served_tokens_per_s_per_user)} tokens/s per user"
    text += f": {usd(cost.usd_per_million_input)} in and {usd(cost.usd_per_million_output)} out, per million tokens"
    if cost.margin is not None:
        text += f"; a margin of {cost.margin:.0%} (80% interval {cost.margin_low:.0%} to {cost.margin_high:.0%})"
    return text


def keys_words(serving: Serving) -> str:
    """The `[inference]` keys that give a deployment."""
    return " ".join(f"{key}={serving.settings[key]}" for key in INSTANCE_KEYS if key in serving.settings)


def ranking_rows(found: ServingSearch) -> list[list[str]]:
    """Under `HEADERS`: the cheapest, and the scenario's own deployment."""
    shown = found.best or [found.featured]
    own = found.own
    if own and not any(_is_same(own, serving) for serving in shown):
        shown = [*shown, own]
    return [_row(serving, is_own=own is not None and _is_same(own, serving)) for serving in shown]


def _is_same(one: Serving, other: Serving) -> bool:
    return (one.prefill, one.decode, one.batch) == (other.prefill, other.decode, other.batch)


def _row(serving: Serving, is_own: bool) -> list[str]:
    decode = serving.decode
    floor = serving.settings.get("min_tokens_per_s_per_user", 0)
    marks = ["yours"] if is_own else []
    if not serving.fits:
        marks.append("no room")
    elif serving.served_tokens_per_s_per_user < floor:
        marks.append("slow")
    elif serving.edge:
        marks.append("cliff")
    return [
        f"{decode.gpus:,}",
        str(decode.tp),
        str(decode.ep),
        "shared" if serving.settings["pools"] == "together" else plural(serving.prefill.gpus, "GPU"),
        f"{serving.batch:,}",
        figure(serving.served_tokens_per_s_per_user),
        usd(serving.cost.usd_per_million_output),
        usd(1000 * serving.cost.usd_per_request),
        ", ".join(marks),
    ]
