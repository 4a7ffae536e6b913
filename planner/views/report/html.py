"""Rendering with Jinja. The templates escape all text, so a user's text is never read as HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from planner.spec.scenario import FORMAT
from planner.views.figures.panel import Card, Panel

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("planner.views.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # compact, and with the keys left in order


@dataclass(frozen=True)
class Headline:
    """The top of a page, which gives the answer before any figure."""

    title: str
    subtitle: str = ""
    cards: Sequence[Card] = ()
    lead: str = ""  # one sentence, under the cards
    notes: Sequence[tuple[str, str]] = ()  # small print, as a label and its text


@dataclass(frozen=True)
class Report:
    """A whole page: the command that made it, its headline, and the panels under each heading."""

    command: str
    headline: Headline
    sections: Mapping[str, Sequence[Panel]] = field(default_factory=dict)


def fragment(macro: str, *arguments: Any) -> str:
    """The HTML that one macro of parts.html makes."""
    macros = TEMPLATES.get_template("parts.html").module
    return str(getattr(macros, macro)(*arguments))


def document(report: Report, version: str) -> str:
    """A report as one HTML file, with its styles, its script and Plotly inside it."""
    from plotly.offline import get_plotlyjs

    return TEMPLATES.get_template("report.html").render(
        report=report,
        version=version,
        format=FORMAT,
        css=_static_file("page.css"),
        script=_static_file("page.js"),
        plotly=Markup(get_plotlyjs()),
    )


def _static_file(name: str) -> Markup:
    path = resources.files("planner.views.report") / "static" / name
    return Markup(path.read_text(encoding="utf-8"))
