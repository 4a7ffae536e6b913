"""How many GPUs: the smallest mesh, the fewest that fit, the fewest that meet a target, and the cheapest."""

from planner.sim.result import Result
from planner.studies.search.result import Sizing
from planner.views.figures import headline, side_by_side
from planner.views.figures.panel import MISSING, DataTable, Panel, labelled_notes
from planner.views.format.settings import layout_words
from planner.views.format.text import plural
from planner.views.terminal.size import gap_rows, results_by_title, verdict_parts


def verdict(sizing: Sizing) -> str:
    return " ".join(verdict_parts(sizing))


def panels(sizing: Sizing) -> list[Panel]:
    results = results_by_title(sizing)
    if not results:
        return []
    caption = ""
    if sizing.cheapest:
        caption += "The cheapest takes the fewest GPU-hours."
    if sizing.smallest_mesh:
        caption += f" The smallest mesh is {plural(sizing.smallest_mesh, 'GPU')}, which says nothing about memory."
    notes = gap_rows(sizing) + labelled_notes("Note", sizing.notes)
    summary = Panel("counts", "How many GPUs", caption, table=_table(results), notes=notes)
    by_label = {f"{result.scenario.cluster.gpus:,} GPUs: {name.lower()}": result for name, result in results.items()}
    return [summary, *side_by_side.panels(by_label, id_prefix="counts")]


def _table(results: dict[str, Result]) -> DataTable:
    """A column for each GPU count."""
    columns = [_cells_by_label(result) for result in results.values()]
    rows = []
    for label in columns[0]:
        cells = [column[label] for column in columns]
        rows.append([label, *cells])
    return DataTable(["", *results], rows)


def _cells_by_label(result: Result) -> dict[str, str]:
    cells = {
        "GPUs": f"{result.scenario.cluster.gpus:,} in {plural(result.cluster.nodes, 'node')}",
        "Memory": f"{result.memory.needed_gib:,.1f} of {result.memory.capacity_gib:,.1f} GiB",
    }
    for card in headline.cards(result):
        if card.id != "memory" and card.value != MISSING:
            cells[card.label] = card.value
    cells["Layout"] = layout_words(result)
    return cells
