"""A comparison: a card for each alternative, and each case's bars and tables."""

from planner.studies.sweeps.compare_result import Alternative, Case, Comparison
from planner.views.figures import side_by_side
from planner.views.figures.headline import percent_change
from planner.views.figures.panel import MISSING, Card, DataTable, Panel
from planner.views.format.settings import value_text
from planner.views.format.text import figure
from planner.views.format.verdicts import no_effect_texts, tally, verdict_text
from planner.views.terminal.compare import FIGURES, LEAD_ROWS, SEARCH_LABEL, lead_cell_or_blank, search_cell

MAX_CARDS = 12
COLUMNS_BESIDE_BASELINE = 4


def label_of(alternative: Alternative, case: Case) -> str:
    return " · ".join(name for name in (alternative.name, case.name) if name)


def cards(comparison: Comparison) -> list[Card]:
    """Each alternative's throughput against its case's baseline. Too many alternatives get no cards at all."""
    shown: list[Card] = []
    for case in comparison.cases:
        for alternative in case.alternatives:
            shown.append(_card(str(len(shown)), alternative, case))
    if len(shown) > MAX_CARDS:
        return []
    return shown


def _card(card_id: str, alternative: Alternative, case: Case) -> Card:
    label = label_of(alternative, case)
    if alternative.result is None:
        return Card(card_id, label, "Illegal", note="", tone="bad")
    if not alternative.result.fits:
        return Card(card_id, label, "Does not fit", note="", tone="bad")
    change = "baseline"
    if alternative.name != case.baseline:
        change = percent_change(alternative.ratios["tokens_per_s_per_gpu"])
    throughput = figure(alternative.figures["tokens_per_s_per_gpu"])
    note = f"tokens/s/GPU, at ${figure(alternative.figures['usd_per_billion_tokens'])} a billion tokens"
    if alternative.proven is False:
        note += "; layout not proven"
    return Card(card_id, label, throughput, note, change=change)


def panels(case: Case, id_prefix: str) -> list[Panel]:
    shown = []
    results = {alternative.name: alternative.result for alternative in case.alternatives if alternative.result}
    if results:
        shown += side_by_side.panels(results, id_prefix)
    caption = _table_caption(case)
    for number, columns in enumerate(columns_by_table(case)):
        shown.append(Panel(f"{id_prefix}-table-{number}", "Side by side", caption, table=_table(case, columns)))
    return shown


def _table_caption(case: Case) -> str:
    errors = [f"{alternative.name}: {alternative.error}" for alternative in case.alternatives if alternative.error]
    caption = " ".join([*errors, *(f"No effect: {text}" for text in no_effect_texts(case))])
    if case.baseline:
        return f"{verdict_text(case)} Changes are from {case.baseline}. {caption}"
    return caption


def verdicts_panel(comparison: Comparison) -> Panel:
    rows = [[case.name, verdict_text(case)] for case in comparison.cases]
    return Panel("verdicts", "Who wins, and why", tally(comparison), table=DataTable(["Case", "Verdict"], rows))


def columns_by_table(case: Case) -> list[list[Alternative]]:
    """Divide the alternatives among tables that are narrow enough for the page. Each starts with the baseline."""
    baseline, *others = sorted(case.alternatives, key=lambda alternative: alternative.name != case.baseline)
    if not others:
        return [[baseline]]
    starts = range(0, len(others), COLUMNS_BESIDE_BASELINE)
    return [[baseline, *others[start : start + COLUMNS_BESIDE_BASELINE]] for start in starts]


def _table(case: Case, columns: list[Alternative]) -> DataTable:
    """Whether each alternative fits, its metrics, and then the settings in which they differ."""
    rows = [["Fits"] + [_fit_cell(alternative) for alternative in columns]]
    for metric, (label, _) in FIGURES.items():
        if any(metric in alternative.figures for alternative in case.alternatives):
            cells = [_metric_cell(alternative, metric, case) for alternative in columns]
            rows.append([label, *cells])
            if metric == "time_s":
                rows += _lead_rows(case, columns)
    if any(alternative.gap is not None for alternative in case.alternatives):
        rows.append([SEARCH_LABEL, *(search_cell(alternative) or MISSING for alternative in columns)])
    for key in columns[0].settings:
        cells = [_setting_cell(alternative, key) for alternative in columns]
        rows.append([key, *cells])
    headers = [f">{alternative.name}" for alternative in columns]
    return DataTable(["", *headers], rows)


def _lead_rows(case: Case, columns: list[Alternative]) -> list[list[str]]:
    return [
        [f"Step: {label}", *(lead_cell_or_blank(case, one, cell).replace("-", "−") for one in columns)]
        for label, cell in LEAD_ROWS.items()
    ]


def _fit_cell(alternative: Alternative) -> str:
    if alternative.result is None:
        return "illegal"
    if alternative.result.fits:
        return "yes"
    return "no"


def _metric_cell(alternative: Alternative, metric: str, case: Case) -> str:
    if metric not in alternative.figures:
        return MISSING
    _, format_value = FIGURES[metric]
    cell = format_value(alternative.figures[metric])
    ratio = alternative.ratios.get(metric, 1)
    if alternative.name != case.baseline and ratio != 1:
        cell += f" ({percent_change(ratio)})"
    return cell


def _setting_cell(alternative: Alternative, key: str) -> str:
    value = alternative.settings[key]
    if value is None:
        return MISSING
    return value_text(value)
