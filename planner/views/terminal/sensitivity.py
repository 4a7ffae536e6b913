"""The screen of `planner sensitivity`: the verdict, a tornado of the largest factors, and what has no bar."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from planner.studies.assumptions.result import Factor, Sensitivity
from planner.views.format import assumptions as words
from planner.views.format.text import PlainRows, bold, columns, plural, small_print

UNDER_A_KEY = "Under a key are its value now, and where its range comes from."
MOST_FACTORS = 10
LONGEST_KEY = 35
BAR_WIDTH = 6  # on each side of the axis


def sensitivity_screen(found: Sensitivity, every_factor: bool) -> RenderableType:
    top = words.job_rows(found)
    if found.versus:
        top += [("Verdict", words.verdict(found, found.versus)), *words.verdict_rows(found, found.versus, every_factor)]
    parts: list[RenderableType] = [bold(words.title(found)), small_print(top), ""]

    factors = words.with_effect(found)
    drawn = factors if every_factor else factors[:MOST_FACTORS]
    if drawn:
        parts += [_tornado(found, drawn), "", Text(f"{words.legend(found)} {UNDER_A_KEY}"), ""]
    rows: PlainRows = []
    if smaller := factors[len(drawn) :]:
        text = f"{plural(len(smaller), 'more factor')}, of at most {smaller[0].size:.1%}, which --all lists."
        rows.append(("Smaller", text))
    rows += [*words.problem_rows(found), *words.no_effect_rows(found, in_full=every_factor), *words.caveat_rows(found)]
    return Group(*parts, small_print(_without_repeated_labels(rows)))


def _tornado(found: Sensitivity, factors: Sequence[Factor]) -> Table:
    """Two lines for a factor: its low end beside its key, and its high end beside where the two come from."""
    table = columns("Assumption", ">Value", ">Step", ">Cost", "")
    table.columns[-1].no_wrap = True
    table.columns[-1].min_width = 2 * BAR_WIDTH + 1
    full_scale = max((factor.size for factor in factors if factor.kind != "price"), default=factors[0].size)
    for factor in factors:
        about = Text(f"{words.setting(factor.value)}; {factor.origin}", "dim")
        captions: list[RenderableType] = [
            Text(_broken_at_a_dot(words.label(found, factor))),
            Padding(about, (0, 0, 0, 2)),
        ]
        effects = (factor.effect_low, factor.effect_high)
        for caption, (value, step, cost), effect in zip(captions, words.levels(found, factor), effects, strict=True):
            bar = _bar(effect / full_scale)
            table.add_row(caption, words.setting(value), words.percent(step), words.percent(cost), bar)
    return table


def _broken_at_a_dot(label: str) -> str:
    """A key that is too long for its column would otherwise be cut inside a word."""
    if len(label.split()[0]) <= LONGEST_KEY:
        return label
    cut = label.rfind(".", 0, LONGEST_KEY) + 1
    return f"{label[:cut]}\n  {label[cut:]}"


def _bar(share: float) -> Text:
    """A bar to the left or the right of an axis, for a share of the full scale. A price's runs off it, as an arrow."""
    blocks = "█" * round(abs(share) * BAR_WIDTH)
    if len(blocks) > BAR_WIDTH:
        shaft = "█" * (BAR_WIDTH - 1)
        blocks = f"◀{shaft}" if share < 0 else f"{shaft}▶"
    if share < 0:
        return Text.assemble(((blocks or "▕").rjust(BAR_WIDTH), "cyan"), "│")
    if share > 0:
        return Text.assemble(" " * BAR_WIDTH, "│", (blocks or "▏", "cyan"))
    return Text(" " * BAR_WIDTH + "│")


def _without_repeated_labels(rows: PlainRows) -> PlainRows:
    """A warning keeps its label, which gives it its colour."""
    shown = []
    previous = ""
    for label, text in rows:
        shown.append(("" if label == previous != "Warning" else label, text))
        previous = label
    return shown
