"""The answer first: the job in a line, the headline figures, and how they differ from a baseline's."""

from collections.abc import Callable, Sequence

from planner.files.tree import flattened
from planner.sim.result import Result
from planner.studies.step.advice_result import Advice
from planner.views.figures.style import Card, DataTable, Panel
from planner.views.format.phrases import gpus_and_system, interval, model_size, price
from planner.views.format.settings import layout_words, value_text
from planner.views.format.text import count, figure, plural, seconds
from planner.views.terminal.run import OPTIMIZERS

# Each card's quantity, and whether more of it is better.
MEASURES: dict[str, tuple[Callable[[Result], float | None], bool]] = {
    "memory": (lambda r: r.memory.needed_gib, False),
    "step": (lambda r: r.step.time_s, False),
    "speed": (lambda r: r.step.tokens_per_s_per_gpu, True),
    "mfu": (lambda r: r.step.mfu, True),
    "optimizer": (lambda r: r.optimizer.time_s, False),
    "days": (lambda r: r.run.days if r.run else None, False),
    "cost": (lambda r: r.run.cost_usd if r.run else None, False),
}


def title(result: Result) -> str:
    return f"{result.model.name} on {gpus_and_system(result.scenario)}"


def subtitle(result: Result) -> str:
    training, cluster = result.scenario.training, result.cluster
    batch = f"{training.global_batch:,} × {training.seq_len:,} tokens a step in {training.precision}"
    room = f"{plural(cluster.nodes, 'node')} in {plural(cluster.racks, 'rack')}"
    return " · ".join([model_size(result), batch, room, layout_words(result)])


def percent_change(value: float, base: float) -> str:
    return f"{value / base - 1:+.1%}".replace("-", "−") if abs(value / base - 1) >= 5e-4 else "no change"


def cards(result: Result, baseline: Result | None = None) -> list[Card]:
    memory, step, optimizer = result.memory, result.step, result.optimizer
    needs = f"needs {memory.needed_gib:,.1f} of {memory.capacity_gib:,.1f} GiB a GPU"
    spread = f"80% interval {interval(step)}"
    busy = f"{seconds(optimizer.communication_s)} communicating"
    made = [
        Card("memory", "Memory", "Fits" if result.fits else "Does not fit", needs, "good" if result.fits else "bad"),
        Card("step", "Step time", seconds(step.time_s), spread + ("" if result.fits else ", if it had the memory")),
        Card("speed", "Tokens/s/GPU", figure(step.tokens_per_s_per_gpu), f"{count(step.tokens)} tokens a step"),
        Card(
            "mfu",
            "MFU",
            f"{step.mfu:.1%}",
            f"of BF16 peak, at {figure(step.model_tflops_per_gpu)}\N{NO-BREAK SPACE}TFLOP/s",
        ),
        Card("optimizer", f"{OPTIMIZERS[optimizer.name]} step", seconds(optimizer.time_s), busy),
        *_whole_run(result),
    ]
    return [_against(card, result, baseline) for card in made] if baseline else made


def _whole_run(result: Result) -> list[Card]:
    run, scenario = result.run, result.scenario
    if not (run and scenario.training.tokens):
        return [Card("days", "Days and cost", "–", "set training.tokens to see them")]
    return [
        Card("days", "Days", figure(run.days), f"for {count(scenario.training.tokens)} tokens with no failures"),
        Card("cost", "Cost", f"${count(run.cost_usd)}", f"at {price(scenario)}"),
    ]


def _against(card: Card, result: Result, baseline: Result) -> Card:
    measure, more_is_better = MEASURES[card.id]
    value, base = measure(result), measure(baseline)
    if not (value and base):
        return card
    change = percent_change(value, base)
    trend = "" if change == "no change" else "good" if (value > base) == more_is_better else "bad"
    real = card.id == "memory" or (result.fits and baseline.fits)  # a speed that cannot be had is no better
    alike = card.id != "step" or result.step.tokens == baseline.step.tokens  # nor is a step that does less
    return card._replace(change=change, trend=trend if real and alike else "")


def advice(found: Sequence[Advice], links: Sequence[str] = ()) -> Panel:
    rows = [
        [
            one.text,
            seconds(one.result.step.time_s),
            percent_change(1 + one.gain, 1),
            f"{one.result.memory.needed_gib:,.1f} GiB",
        ]
        for one in found
    ]
    caption = "Each change was simulated." if found else "No single change that was tried helps."
    return Panel(
        "advice", "Advice", caption, table=DataTable(["Change", ">Step", ">Throughput", ">Needs"], rows, links)
    )


def _differing_keys(results: list[Result]) -> list[list[str]]:
    """A row for each resolved key on which the scenarios disagree."""
    trees = [flattened(r.scenario.to_dict() | {"about": {}, "model": r.model.name}) for r in results]
    if len({r.model.name for r in results}) == 1:
        trees = [t | flattened(r.scenario.model.model_dump(), "model.") for t, r in zip(trees, results, strict=True)]
    keys = dict.fromkeys(key for tree in trees for key in tree)
    rows = [[key, *(value_text(tree[key]) if key in tree else "–" for tree in trees)] for key in keys]
    return [row for row in rows if len(set(row[1:])) > 1]


def differences(result: Result, baseline: Result) -> Panel:
    was = {card.id: card for card in cards(baseline)}
    rows = [[*row, ""] for row in _differing_keys([baseline, result])]
    for card in cards(result, baseline):
        if card.id == "memory":
            sizes = (
                f"{r.memory.needed_gib:,.1f} GiB, {'fits' if r.fits else 'does not fit'}" for r in (baseline, result)
            )
            rows.append([card.label, *sizes, card.change])
        elif card.change:
            rows.append([card.label, was[card.id].value, card.value, card.change])
    return Panel("differences", "Against the baseline", table=DataTable(["", ">Baseline", ">Now", ">Change"], rows))
