"""The dashboard's main area for a state: the headline, and the panels of the open tab."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from planner.files.errors import ScenarioError, refuse
from planner.sim.result import Result
from planner.studies.programme.result import Plan
from planner.studies.serving.result import Serving
from planner.views.dashboard.answers import Answer, Answers
from planner.views.dashboard.remedies import reset
from planner.views.dashboard.state import State
from planner.views.figures import mesh_grid, tabs
from planner.views.figures.panel import Panel
from planner.views.report import baselines
from planner.views.report.html import Headline, Report, fragment
from planner.views.report.pages import inference_report, plan_report, step_headline

TABS = (
    "Overview",
    "Timeline",
    "Optimizer",
    "Mesh",
    "Network",
    "Sensitivity",
    "Plan",
    "Serving",
    "Search",
    "Launch",
    "Diagnosis",
)
VIEWS = [tab.lower() for tab in TABS]  # as an address names them
# What is shown while a deferred part is being computed.
PLACEHOLDERS = {
    "advice": Panel("waiting", "Advice", "Simulating changes…"),
    "timeline": Panel("waiting", "Streams and stages", "Tracing the step…"),
    "optimizer": Panel("waiting", "The optimizer step", "Simulating shard widths…"),
    "mesh": Panel("waiting", mesh_grid.TITLE, "Simulating shard widths…"),
    "sensitivity": Panel("waiting", "What the cost turns on", "Varying each assumption…"),
    "deployments": Panel("waiting", "The cheapest deployments", "Searching…"),
    "modes": Panel("waiting", "Modes side by side", "Planning each mode of RL…"),
    "launch": Panel("waiting", "Launch settings", "Writing them…"),
    "diagnosis": Panel("waiting", "Diagnosis", "Simulating each cause…"),
}
NO_LENGTH = "A plan needs a length. Choose Tokens to train, or a scenario with phases."
USUAL_TOKENS = "1T"


class DeferredPart(NamedTuple):
    """A slow part of a page, which the browser asks for once the rest is drawn."""

    part: str
    query: str
    placeholder: Sequence[Panel] = ()


@dataclass
class Page:
    """What the `live` macro of parts.html draws. Each dictionary has an address for each label."""

    view: str
    tabs: dict[str, str]
    problem: str
    is_refused: bool  # the state has no answer, so the browser asks for remedies
    actions: dict[str, str]
    downloads: dict[str, str] = field(default_factory=dict)
    headline: Headline | None = None
    panels: Sequence[Panel] = ()
    offers: dict[str, str] = field(default_factory=dict)  # under the panels
    deferred: DeferredPart | None = None


class Pages(Answers):
    """Renders states."""

    def html(self, state: State, fallbacks: Sequence[State], problem: str) -> tuple[str, State | None]:
        """The main area, and the job whose answer it shows: the state's, or else the first of `fallbacks` with one.

        The page gives one message: `problem` if there is one, or else the first error that is met here.
        """
        if state.view not in VIEWS:
            problem = problem or str(refuse("view", state.view, "no such tab", VIEWS))
            state = state.in_view(State.view)
        good, answer, error_text = self._first_answered([one.in_view(state.view) for one in (state, *fallbacks)])
        page = Page(
            view=state.view,
            tabs={tab: state.in_view(tab.lower()).query for tab in TABS},
            problem=problem or error_text,
            is_refused=bool(error_text),
            actions=self._actions(state, good),
        )
        if good and answer:
            self._draw(page, state.with_job(good), answer)
        if state.view == "search":  # a search replaces the layout, so it can start from a state that is illegal
            page.deferred = DeferredPart("search", state.query)
            page.downloads["Report"] = f"/download/report{state.query}"
        return fragment("live", page), good

    def _first_answered(self, states: Sequence[State]) -> tuple[State | None, Answer | None, str]:
        """The job of the first state that has an answer, that answer, and the error of the first that has none."""
        first_error = ""
        for state in states:
            try:
                return state.job, self.for_view(state), first_error
            except ScenarioError as error:
                first_error = first_error or str(error)
        return None, None, first_error

    def _actions(self, state: State, good: State | None) -> dict[str, str]:
        actions = {}
        if good and good != state.job:
            actions["Back to it"] = state.with_job(good).query
        if state.changes and (unchanged := reset(state, self.offered)) != state:
            actions["Reset"] = unchanged.query
        if good:
            actions["Pin as baseline"] = replace(state, baseline=good.query).query
        if state.baseline:
            actions["Unpin"] = replace(state, baseline="").query
        return actions

    def _draw(self, page: Page, drawn: State, answer: Answer) -> None:
        """Put the answer of the state `drawn` on the page."""
        if isinstance(answer, Result):
            pinned, why_none = self.baseline_for_view(drawn.in_view(State.view))
            baseline = pinned if isinstance(pinned, Result) else None
            page.headline = _noting(step_headline(answer, baseline), why_none)
            page.panels = _immediate_panels(drawn.view, answer, baseline)
            if drawn.view == "plan":
                page.offers = {f"Plan {USUAL_TOKENS} tokens": drawn.changed({"training.tokens": USUAL_TOKENS}).query}
            if baseline is None:
                drawn = replace(drawn, baseline="")
        else:
            report = self.report(drawn, answer)
            page.headline = report.headline
            page.panels = shown_panels(report)
        if (part := slow_part(drawn.view, answer)) in PLACEHOLDERS:
            page.deferred = DeferredPart(part, drawn.query, [PLACEHOLDERS[part]])
        page.downloads = {"Scenario": f"/download/scenario{drawn.query}", "Report": f"/download/report{drawn.query}"}

    def report(self, state: State, answer: Plan | Serving) -> Report:
        """The report of the state's plan or deployment, against the baseline's if one is pinned."""
        baseline, why_none = self.baseline_for_view(state)
        if isinstance(answer, Plan):
            report = plan_report(answer, self.goodput(state, answer))
            if isinstance(baseline, Plan):
                return baselines.plan_against(report, answer, baseline)
            if baseline:
                why_none = "It has no length, and so no plan."
        else:
            report = inference_report(answer)
            if isinstance(baseline, Serving):
                return baselines.serving_against(report, answer, baseline)
        return replace(report, headline=_noting(report.headline, why_none))


def slow_part(view: str, answer: Answer) -> str:
    """The name of the part that follows the page. Most are named after their views, and not all views have one."""
    if isinstance(answer, Serving):
        return "deployments"
    if isinstance(answer, Plan) and any(phase.rl for phase in answer.phases):
        return "modes"
    return "advice" if view == "overview" else view


def shown_panels(report: Report) -> list[Panel]:
    """A report's panels but for its scenario, which the page offers as a download."""
    return [panel for heading, section in report.sections.items() if heading != "Scenario" for panel in section]


def _noting(headline: Headline, why_no_baseline: str) -> Headline:
    if not why_no_baseline:
        return headline
    return replace(headline, notes=[("Baseline", f"Not compared. {why_no_baseline}"), *headline.notes])


def _immediate_panels(view: str, result: Result, baseline: Result | None) -> list[Panel]:
    """The panels that are quick enough to come with the page. Only what the open tab needs is simulated."""
    match view:
        case "overview":
            return tabs.overview_tab(result, baseline)
        case "mesh":
            return tabs.mesh_tab(result)
        case "network":
            return tabs.network_tab(result)
        case "plan":
            return [Panel("refused", "Plan", NO_LENGTH)]
        case "timeline" | "optimizer" | "sensitivity" | "search" | "launch" | "diagnosis":
            return []
    raise ValueError(f"unknown view {view!r}")
