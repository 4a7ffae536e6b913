"""The Dash app: one callback that turns any event into the next state, one for deferred parts, and the downloads."""

import threading
from dataclasses import replace
from importlib import resources
from typing import Any, TypedDict

import dash
import flask
from dash import ClientsideFunction, Dash, Input, Output, ctx, no_update
from plotly.offline import get_plotlyjs, get_plotlyjs_version

from planner.files.errors import ScenarioError
from planner.files.read import MAX_BYTES
from planner.views.dashboard import controls, deferred
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.searches import Searches
from planner.views.dashboard.sidebar import component_id, page_layout
from planner.views.dashboard.state import LocalScenarios, State
from planner.views.figures.panel import Panel
from planner.views.report.html import fragment

MENUS = [controls.SCENARIO, *controls.KEYS]
CONTROLS = [*MENUS, controls.OTHERS]
PLOTLY_ROUTE = f"/plotly-{get_plotlyjs_version()}.js"


class ShownInBrowser(TypedDict):
    """What one browser was last sent. The browser keeps it, so that the server needs no sessions."""

    values: dict[str, Any]  # of each control
    options: dict[str, int]  # a hash of each menu's options, so that they are sent again only if they change
    good: str  # the query of the last state that had an answer; empty on a new page


def make_app(offered: LocalScenarios, first: State, version: str) -> Dash:
    """`first` is the state that an address with no query shows."""
    static_folder = resources.files("planner.views.report") / "static"
    server = flask.Flask(__name__, static_folder=str(static_folder))
    # Against DNS rebinding: another site's page cannot reach this one by pointing its own name at this machine.
    server.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    server.config["MAX_CONTENT_LENGTH"] = 4 * MAX_BYTES
    app = Dash(
        __name__,
        server=server,  # type: ignore[arg-type]  # Dash documents a Flask app here, but its annotation leaves it out
        title="moe-planner",
        update_title=None,
        external_stylesheets=["/static/page.css"],
        external_scripts=[PLOTLY_ROUTE, "/static/page.js"],
    )
    app.layout = page_layout()
    pages = Pages(offered)
    _add_page_callback(app, pages, first)
    _add_deferred_callback(app, pages)
    _add_routes(server, pages, version)
    return app


def _add_page_callback(app: Dash, pages: Pages, first: State) -> None:
    @app.callback(
        output={
            "address": Output("url", "search"),
            "page": Output("page", "data"),
            "shown": Output("shown", "data"),
            "upload": Output("upload", "contents"),
            "values": {name: Output(component_id(name), "value") for name in CONTROLS},
            "options": {name: Output(component_id(name), "options") for name in MENUS},
        },
        inputs={
            "query": Input("url", "search"),
            "values": {name: Input(component_id(name), "value") for name in CONTROLS},
            "file_names": dash.State("upload", "filename"),
            "file_contents": Input("upload", "contents"),
            "shown": dash.State("shown", "data"),
        },
        running=[(Output("busy", "hidden"), False, True)],
    )
    def update(
        query: str,
        values: dict[str, Any],
        file_names: list[str],
        file_contents: list[str] | None,
        shown: ShownInBrowser | None,
    ) -> dict[str, Any]:
        shown = shown or ShownInBrowser(values={}, options={}, good="")
        files = []
        if file_contents and "upload.contents" in ctx.triggered_prop_ids:
            files = list(zip(file_names, file_contents, strict=True))
        state, problem = _next_state(query or first.query, values, shown, files, pages)
        outputs = _redraw(pages, state, problem, values, shown)

        # An address that was followed is left as it is, or the Back button would only ever return to it.
        followed = "url.search" in ctx.triggered_prop_ids or not shown["good"]
        outputs["address"] = no_update if followed else state.query
        outputs["upload"] = None if file_contents else no_update  # cleared, so that the same file can come again
        return outputs

    app.clientside_callback(ClientsideFunction("planner", "show"), Input("page", "data"))


def _next_state(
    query: str, values: dict[str, Any], shown: ShownInBrowser, files: list[tuple[str, str]], pages: Pages
) -> tuple[State, str]:
    """The state after an event and no message, or else the state before it and why the event was refused."""
    state = State()
    try:
        state = State.parse(query)
        if files:
            return pages.diagnoses.with_uploads(state, files), ""
        if "url.search" in ctx.triggered_prop_ids:
            return state, ""
        edits = _edited_controls(values, shown["values"])
        edited = controls.apply_edits(state, edits)
        if controls.OTHERS in edits:
            edited.read(pages.offered)  # refuse an unreadable value here, since no control could show or undo it
        return edited, ""
    except ScenarioError as error:
        return state, str(error)


def _edited_controls(values: dict[str, Any], shown_values: dict[str, Any]) -> dict[str, Any]:
    """The controls that differ from what was last sent.

    Those that triggered the callback would not do, because Dash drops a request when a later one overtakes it.
    """
    return {name: value for name, value in values.items() if value not in (None, shown_values.get(name, value))}


def _redraw(pages: Pages, state: State, problem: str, values: dict[str, Any], shown: ShownInBrowser) -> dict[str, Any]:
    """The callback's outputs for the main area and the controls. A control that is already right is left alone."""
    fallbacks = [replace(state, changes={})]
    if shown["good"]:
        fallbacks.insert(0, State.parse(shown["good"]))
    page_html, good = pages.html(state, fallbacks, problem)

    wanted = controls.contents(state, pages.offered)
    if good != state.job and not shown["good"]:
        # A new page at a bad address: the controls that it cannot fill show the answer that is drawn instead.
        wanted = controls.contents(good, pages.offered) | wanted

    now_shown = ShownInBrowser(values=dict(values), options=dict(shown["options"]), good=good.query)
    new_values: dict[str, Any] = dict.fromkeys(CONTROLS, no_update)
    new_options: dict[str, Any] = dict.fromkeys(MENUS, no_update)
    for name, control in wanted.items():
        if control.value != values[name]:
            new_values[name] = control.value
            now_shown["values"][name] = control.value
        options_hash = hash(str(control.options)) % 2**40  # small enough to be exact in JavaScript
        if name in MENUS and options_hash != shown["options"].get(name):
            new_options[name] = control.options
            now_shown["options"][name] = options_hash
    return {"page": {"html": page_html}, "shown": now_shown, "values": new_values, "options": new_options}


def _add_deferred_callback(app: Dash, pages: Pages) -> None:
    searches = Searches()
    locks = {part: threading.Lock() for part in deferred.PARTS}

    def render(part: str, state: State, command: str) -> deferred.PartReply:
        if part == "search":
            return deferred.search_part(pages, searches, state, command)
        if not locks[part].acquire(timeout=0.1):
            # The browser asks again if it still wants this part, so work for earlier states does not pile up.
            return deferred.PartReply(html="", progress="waiting")
        try:
            return deferred.PARTS[part](pages, state)
        finally:
            locks[part].release()

    @app.callback(Output("reply", "data"), Input("ask", "data"), prevent_initial_call=True)
    def reply(ask: dict[str, str]) -> dict[str, str]:
        try:
            answer = render(ask["part"], State.parse(ask["query"]), ask["command"])
        except ScenarioError as error:
            refusal = Panel("refused", ask["part"].title(), str(error))
            answer = deferred.PartReply(fragment("panels", [refusal]))
        return ask | answer._asdict()

    app.clientside_callback(ClientsideFunction("planner", "reply"), Input("reply", "data"))


def _add_routes(server: flask.Flask, pages: Pages, version: str) -> None:
    @server.get(PLOTLY_ROUTE)
    def plotly() -> flask.Response:
        return flask.Response(get_plotlyjs(), mimetype="text/javascript", headers={"Cache-Control": "max-age=86400"})

    @server.get("/download/<what>")
    def download(what: str) -> flask.Response:
        try:
            state = State.parse(flask.request.query_string.decode(errors="replace"))
            file_name, text = deferred.download(pages, state, what, version)
        except ScenarioError as error:
            return flask.Response(str(error), 400, mimetype="text/plain")
        headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
        return flask.Response(text, mimetype="application/octet-stream", headers=headers)
