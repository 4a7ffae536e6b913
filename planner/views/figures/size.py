"""How many GPUs: the smallest mesh, the fewest that fit, the fewest that meet a target, and the cheapest."""

from planner.sim.result import Result
from planner.studies.search.result import Sizing
from planner.views.figures import headline
from planner.views.figures.compare import side_by_side
from planner.views.figures.style import DataTable, Panel
from planner.views.format.settings import layout_words
from planner.views.format.text import plural
from planner.views.terminal.search import counts, targets


def verdict(sizing: Sizing) -> str:
    start = f"{sizing.gpus:,} GPUs are the fewest that" if sizing.gpus else "No GPU count will"
    return f"{start} {targets(sizing)}"


def _cells(result: Result) -> dict[str, str]:
    cards = {card.label: card.value for card in headline.cards(result) if card.id != "memory" and card.value != "–"}
    return {
        "GPUs": f"{result.scenario.cluster.gpus:,} in {plural(result.cluster.nodes, 'node')}",
        "Memory": f"{result.memory.needed_gib:,.1f} of {result.memory.capacity_gib:,.1f} GiB",
        **cards,
        "Layout": layout_words(result),
    }


def panels(sizing: Sizing) -> list[Panel]:
    results = counts(sizing)
    if not results:
        return []
    columns = [_cells(result) for result in results.values()]
    table = DataTable(["", *results], [[label, *(column[label] for column in columns)] for label in columns[0]])
    caption = "The cheapest takes the fewest GPU-hours." if sizing.cheapest else ""
    if sizing.smallest_mesh:
        caption += f" The smallest mesh is {plural(sizing.smallest_mesh, 'GPU')}, which says nothing about memory."
    bars = {f"{result.scenario.cluster.gpus:,} GPUs: {name.lower()}": result for name, result in results.items()}
    return [
        Panel("counts", "How many GPUs", caption, table=table, notes=[("Note", note) for note in sizing.notes]),
        *side_by_side(bars, "counts"),
    ]
