"""The Dash app: a sidebar of controls, and one callback from whatever happened to the next state."""

import threading
from dataclasses import replace
from importlib import resources
from typing import Any

import flask
from dash import ClientsideFunction, Dash, Input, Output, ctx, dcc, html, no_update
from dash import State as Now
from plotly.offline import get_plotlyjs, get_plotlyjs_version

from planner.files.errors import ScenarioError
from planner.files.read import MAX_BYTES
from planner.views.dashboard import controls, deferred
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.searches import Searches
from planner.views.dashboard.state import Offered, State
from planner.views.dashboard.uploads import with_uploads
from planner.views.figures.style import Panel
from planner.views.report.html import part

MENUS = [controls.SCENARIO, *controls.KEYS]
CONTROLS = [*MENUS, controls.OTHERS]


def _id(control: str) -> str:
    return "control-" + control.replace(".", "-")


def _field(control: str, label: str) -> html.Div:
    wide = control in ("model", controls.SCENARIO)
    menu = dcc.Dropdown(id=_id(control), options=[], clearable=False, searchable=control == "model", maxHeight=320)
    return html.Div([html.Label(label, htmlFor=_id(control)), menu], className="field" + " wide" * wide)


def _layout() -> html.Div:
    others = dcc.Input(id=_id(controls.OTHERS), value="", debounce=True, placeholder="stack.loss=fused layout.vpp=2")
    sidebar = [
        html.P("moe-planner", className="brand"),
        _field(controls.SCENARIO, "Scenario"),
        html.Div(dcc.Upload("Upload a scenario, config.json or profile", id="upload", multiple=True), className="wide"),
    ]
    for group, fields in controls.GROUPS.items():
        sidebar += [html.H2(group), *(_field(key, label) for key, label in fields.items())]
    sidebar += [
        html.Div([html.Label("Any other keys", htmlFor=_id(controls.OTHERS)), others], className="field wide"),
        html.P(f"In a menu, {controls.CONFLICT} marks a value that needs a second change.", className="small"),
    ]
    stores = [dcc.Store(id=name) for name in ("page", "shown", "ask", "reply")]
    return html.Div(
        [
            dcc.Location(id="url", refresh=False),
            *stores,
            html.Div(id="busy", hidden=True),
            html.Aside(sidebar),
            html.Main(id="main"),
        ],
        id="app",
    )


def _next(query: str, values: dict[str, Any], shown: dict[str, Any], files: Any, offered: Offered) -> tuple[State, str]:
    """The state after an event, or the one before it and why the event was refused."""
    state, cause = State(), ctx.triggered_prop_ids
    try:
        state = State.parse(query)
        if "upload.contents" in cause and files[1]:
            return with_uploads(state, zip(*files, strict=True), offered), ""
        if "url.search" in cause:
            return state, ""
        # Against what was shown, not by what fired: Dash drops a request that a later one overtakes.
        moved = {name: value for name, value in values.items() if value not in (None, shown.get(name, value))}
        after = controls.moved(state, moved)
        if controls.OTHERS in moved:  # no control could show or undo a value that cannot be read
            after.read(offered)
        return after, ""
    except ScenarioError as error:
        return state, str(error)


def _callbacks(app: Dash, pages: Pages, first: State) -> None:
    @app.callback(
        output={
            "address": Output("url", "search"),
            "page": Output("page", "data"),
            "shown": Output("shown", "data"),
            "upload": Output("upload", "contents"),
            "values": {name: Output(_id(name), "value") for name in CONTROLS},
            "options": {name: Output(_id(name), "options") for name in MENUS},
        },
        inputs={
            "query": Input("url", "search"),
            "values": {name: Input(_id(name), "value") for name in CONTROLS},
            "files": (Now("upload", "filename"), Input("upload", "contents")),
            "shown": Now("shown", "data"),
        },
        running=[(Output("busy", "hidden"), False, True)],
    )
    def update(query: str, values: dict[str, Any], files: Any, shown: dict[str, Any] | None) -> dict[str, Any]:
        shown = shown or {"values": {}, "options": {}, "good": ""}
        state, problem = _next(query or first.query, values, shown["values"], files, pages.offered)
        earlier = [State.parse(shown["good"])] if shown["good"] else []
        text, good = pages.html(state, [*earlier, replace(state, changes={})], problem)
        made = controls.properties(good, pages.offered) if good != state.job and not earlier else {}
        made |= controls.properties(state, pages.offered)
        now = values | {name: control["value"] for name, control in made.items()}
        offers = {name: hash(str(made[name]["options"])) % 2**40 for name in MENUS if name in made}
        stale = [name for name in offers if offers[name] != shown["options"].get(name)]
        # An address that was followed is left as it is, or the Back button would only ever return to it.
        followed = "url.search" in ctx.triggered_prop_ids or not shown["good"]
        return {
            "address": no_update if followed else state.query,
            "page": {"html": text},
            "shown": {"values": now, "options": shown["options"] | offers, "good": good.query},
            "upload": None if files[1] else no_update,
            "values": {name: no_update if now[name] == values[name] else now[name] for name in CONTROLS},
            "options": {name: made[name]["options"] if name in stale else no_update for name in MENUS},
        }

    app.clientside_callback(ClientsideFunction("planner", "show"), Input("page", "data"))


def _slow_callbacks(app: Dash, pages: Pages) -> None:
    searches, turns = Searches(), {name: threading.Lock() for name in deferred.PARTS}

    @app.callback(Output("reply", "data"), Input("ask", "data"), prevent_initial_call=True)
    def reply(ask: dict[str, str]) -> dict[str, str]:
        try:
            state, progress = State.parse(ask["query"]), ""
            if ask["part"] == "search":
                text, progress = deferred.searching(pages, searches, state, ask["command"])
            elif (turn := turns[ask["part"]]).acquire(timeout=0.1):
                try:
                    text = deferred.PARTS[ask["part"]](pages, state)
                finally:
                    turn.release()
            else:  # the browser asks again if it still wants this, so work for states gone by does not pile up
                text, progress = "", "waiting"
        except ScenarioError as error:
            text, progress = part("panels", [Panel("refused", ask["part"].title(), str(error))]), ""
        return ask | {"html": text, "progress": progress}

    app.clientside_callback(ClientsideFunction("planner", "reply"), Input("reply", "data"))


def _routes(server: flask.Flask, pages: Pages, version: str) -> None:
    @server.get(f"/plotly-{get_plotlyjs_version()}.js")
    def plotly() -> flask.Response:
        return flask.Response(get_plotlyjs(), mimetype="text/javascript", headers={"Cache-Control": "max-age=86400"})

    @server.get("/download/<what>")
    def download(what: str) -> flask.Response:
        try:
            state = State.parse(flask.request.query_string.decode(errors="replace"))
            name, text = deferred.download(pages, state, what, version)
        except ScenarioError as error:
            return flask.Response(str(error), 400, mimetype="text/plain")
        saved = {"Content-Disposition": f'attachment; filename="{name}"'}
        return flask.Response(text, mimetype="application/octet-stream", headers=saved)


def make_app(offered: Offered, first: State, version: str) -> Dash:
    """`first` is what an address with no query shows."""
    static = str(resources.files("planner.views.report") / "static")
    server = flask.Flask(__name__, static_folder=static)
    # Another site's page cannot reach this one by pointing its own name at this machine.
    server.config |= {"TRUSTED_HOSTS": ["127.0.0.1", "localhost"], "MAX_CONTENT_LENGTH": 4 * MAX_BYTES}
    app = Dash(
        __name__,
        server=server,  # type: ignore[arg-type]  # Dash documents a Flask app here, but its annotation leaves it out
        title="moe-planner",
        update_title=None,
        external_stylesheets=["/static/page.css"],
        external_scripts=[f"/plotly-{get_plotlyjs_version()}.js", "/static/page.js"],
    )
    app.layout = _layout()
    pages = Pages(offered)
    _callbacks(app, pages, first)
    _slow_callbacks(app, pages)
    _routes(server, pages, version)
    return app
