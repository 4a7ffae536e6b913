"""The templates. They escape all text, so that a user's text stays text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from planner.spec.scenario import FORMAT
from planner.views.figures.style import Card, Panel

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("planner.views.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


@dataclass(frozen=True)
class Headline:
    """The answer, which comes first. `lead` is a sentence, and `notes` are small print under a label each."""

    title: str
    subtitle: str = ""
    cards: Sequence[Card] = ()
    lead: str = ""
    notes: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Report:
    command: str
    headline: Headline
    sections: Mapping[str, Sequence[Panel]] = field(default_factory=dict)


def part(name: str, *arguments: Any) -> str:
    """What one macro of parts.html makes."""
    return str(getattr(TEMPLATES.get_template("parts.html").module, name)(*arguments))


def document(report: Report, version: str) -> str:
    """One file, with Plotly inside it."""
    from plotly.offline import get_plotlyjs

    static = resources.files("planner.views.report") / "static"
    css, script = (Markup((static / name).read_text(encoding="utf-8")) for name in ("page.css", "page.js"))
    inside = {"css": css, "script": script, "plotly": Markup(get_plotlyjs())}
    return TEMPLATES.get_template("report.html").render(report=report, version=version, format=FORMAT, **inside)
