"""The top of a step's page: the job in one line, the headline numbers, the advice, and the changes from a baseline."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from planner.files.tree import Tree, flattened
from planner.sim.result import Result
from planner.studies.step.advice_result import Advice
from planner.views.figures.panel import MISSING, Card, DataTable, Panel, labelled_notes
from planner.views.format.leads import chance, measured_gains, speed_interval
from planner.views.format.phrases import gpus_and_system, interval, model_size, needed_memory, price
from planner.views.format.settings import layout_words, value_text
from planner.views.format.text import count, figure, plural, seconds
from planner.views.terminal.run import OPTIMIZERS, thin_support_text

NO_CHANGE = "no change"
BASELINE_HEADERS = ("", ">Baseline", ">Now", ">Now against baseline")
MIN_CHANGE = 5e-4  # a smaller one would be shown as 0.0%


class CardMetric(NamedTuple):
    """The number behind a card, by which it is compared with a baseline's."""

    read: Callable[[Result], float | None]
    higher_is_better: bool = False


CARD_METRICS = {
    "memory": CardMetric(lambda result: result.memory.needed_gib),
    "step": CardMetric(lambda result: result.step.time_s),
    "speed": CardMetric(lambda result: result.step.tokens_per_s_per_gpu, higher_is_better=True),
    "mfu": CardMetric(lambda result: result.step.mfu, higher_is_better=True),
    "optimizer": CardMetric(lambda result: result.optimizer.time_s),
    "days": CardMetric(lambda result: result.run.days if result.run else None),
    "cost": CardMetric(lambda result: result.run.cost_usd if result.run else None),
}


def title(result: Result) -> str:
    return f"{result.model.name} on {gpus_and_system(result.scenario)}"


def subtitle(result: Result) -> str:
    training = result.scenario.training
    batch = f"{training.global_batch:,} × {training.seq_len:,} tokens a step in {training.precision}"
    footprint = nodes_and_racks(result.cluster.nodes, result.cluster.racks)
    return " · ".join([model_size(result), batch, footprint, layout_words(result)])


def nodes_and_racks(nodes: int, racks: int) -> str:
    return f"{plural(nodes, 'node')} in {plural(racks, 'rack')}"


def fit_words(fits: bool) -> str:
    return "fits" if fits else "does not fit"


def percent_change(ratio: float) -> str:
    """A ratio to a baseline as a signed percentage: 1.25 is "+25.0%"."""
    change = ratio - 1
    if abs(change) >= MIN_CHANGE:
        return f"{change:+.1%}".replace("-", "−")
    return NO_CHANGE


def memory_card(fits: bool, note: str) -> Card:
    if fits:
        return Card("memory", "Memory", "Fits", note, tone="good")
    return Card("memory", "Memory", "Does not fit", note, tone="bad")


def cards(result: Result, baseline: Result | None = None) -> list[Card]:
    """The headline numbers, each with its change from the baseline if there is one."""
    plain_cards = _step_cards(result) + _whole_run_cards(result)
    if baseline is None:
        return plain_cards
    return [_with_change(card, result, baseline) for card in plain_cards]


def _step_cards(result: Result) -> list[Card]:
    memory = result.memory
    step = result.step
    optimizer = result.optimizer
    step_note = f"80% interval {interval(step)}"
    if not result.fits:
        step_note += ", if it had the memory"
    mfu_note = f"of BF16 peak, at {figure(step.model_tflops_per_gpu)}\N{NO-BREAK SPACE}TFLOP/s"
    optimizer_note = f"{seconds(optimizer.communication_s)} communicating"
    return [
        memory_card(result.fits, f"needs {memory.needs_text}"),
        Card("step", "Step time", seconds(step.time_s), step_note),
        Card("speed", "Tokens/s/GPU", figure(step.tokens_per_s_per_gpu), f"{count(step.tokens)} tokens a step"),
        Card("mfu", "MFU", f"{step.mfu:.1%}", mfu_note),
        Card("optimizer", f"{OPTIMIZERS[optimizer.name]} step", seconds(optimizer.time_s), optimizer_note),
    ]


def _whole_run_cards(result: Result) -> list[Card]:
    run = result.run
    tokens = result.scenario.training.tokens
    if not (run and tokens):
        return [Card("days", "Days and cost", MISSING, "set training.tokens to see them")]
    return [
        Card("days", "Days", figure(run.days), f"for {count(tokens)} tokens with no failures"),
        Card("cost", "Cost", f"${count(run.cost_usd)}", f"with no failures, at {price(result.scenario)}"),
    ]


def _with_change(card: Card, result: Result, baseline: Result) -> Card:
    metric = CARD_METRICS[card.id]
    value = metric.read(result)
    baseline_value = metric.read(baseline)
    if not (value and baseline_value):
        return card
    if card.id == "memory" and result.fits != baseline.fits:
        change = f"the baseline {fit_words(baseline.fits)}"
        return card._replace(change=change, trend="good" if result.fits else "bad")
    change = percent_change(value / baseline_value)
    if change == NO_CHANGE or not _is_fair_comparison(card, result, baseline):
        trend = ""
    elif (value > baseline_value) == metric.higher_is_better:
        trend = "good"
    else:
        trend = "bad"
    return card._replace(change=change, trend=trend)


def _is_fair_comparison(card: Card, result: Result, baseline: Result) -> bool:
    """Whether a change may be called better or worse.

    A job that does not fit cannot reach its speed, and a step or a run is no better for being short if it has fewer
    tokens. Nor is it better to need less of a smaller GPU.
    """
    if card.id == "memory":
        return result.memory.capacity_gib == baseline.memory.capacity_gib
    if card.id in ("days", "cost") and result.scenario.training.tokens != baseline.scenario.training.tokens:
        return False
    if card.id == "step" and result.step.tokens != baseline.step.tokens:
        return False
    return result.fits and baseline.fits


def advice_panel(suggestions: Sequence[Advice], links: Sequence[str] = ()) -> Panel:
    """`links` has the dashboard address that loads each suggestion. A report has none."""
    rows = [
        [
            advice.text,
            seconds(advice.result.step.time_s),
            percent_change(1 + advice.gain),
            speed_interval(advice.lead).replace("-", "−"),
            chance(advice.chance_faster),
            needed_memory(advice.result.memory),
        ]
        for advice in suggestions
    ]
    table = DataTable(["Try", ">Step", ">Throughput", ">80% interval", ">Chance faster", ">Needs"], rows, links)
    caption = "Each change was simulated." if suggestions else "No single change that was tried helps."
    return Panel(
        "advice", "Advice", caption, table=table, notes=labelled_notes("Measured", measured_gains(suggestions))
    )


def evidence_panel(result: Result) -> Panel:
    rows = [[run.id, f"{run.error:+.1%}".replace("-", "−"), run.source] for run in result.evidence.nearest]
    table = DataTable(["Nearest published runs", ">Error", "Source"], rows)
    caption = "The cross-validated error in step time. It is positive if the planner predicts too long a step."
    notes = [("Unmeasured", "; ".join(result.evidence.unmeasured))] if result.evidence.unmeasured else []
    if result.evidence.thin:
        notes.append(("Thinly measured", thin_support_text(result)))
    return Panel("evidence", "Evidence", caption, table=table, notes=notes)


def differences_panel(result: Result, baseline: Result) -> Panel:
    """The scenario keys that differ from the baseline's, and then the headline numbers of both."""
    rows = _differing_key_rows(result, baseline)
    baseline_values = {card.id: card.value for card in cards(baseline)}
    for card in cards(result, baseline):
        if card.id == "memory":
            rows.append([card.label, _memory_cell(baseline), _memory_cell(result), card.change])
        elif card.change:
            rows.append([card.label, baseline_values[card.id], card.value, card.change])
    table = DataTable(BASELINE_HEADERS, rows)
    return Panel("differences", "Against the baseline", table=table)


def _memory_cell(result: Result) -> str:
    return f"{needed_memory(result.memory)}, {fit_words(result.fits)}"


def _differing_key_rows(result: Result, baseline: Result) -> list[list[str]]:
    # Two different models would differ in nearly every key, so they are told apart by name alone.
    same_model = result.model.name == baseline.model.name
    before = _resolved_keys(baseline, with_model_keys=same_model)
    after = _resolved_keys(result, with_model_keys=same_model)
    rows = []
    for key in before | after:
        old_text = _key_cell(before, key)
        new_text = _key_cell(after, key)
        if old_text != new_text:
            rows.append([key, old_text, new_text, ""])
    return rows


def _resolved_keys(result: Result, with_model_keys: bool) -> Tree:
    keys = flattened(result.scenario.to_dict() | {"about": {}, "model": result.model.name})
    if with_model_keys:
        keys |= flattened(result.scenario.model.model_dump(), "model.")
    return keys


def _key_cell(keys: Tree, key: str) -> str:
    if key not in keys:
        return MISSING
    return value_text(keys[key])
