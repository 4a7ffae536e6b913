"""The Dash app and the server's routes. The server only passes work on to worker processes, so it always answers."""

import secrets
import select
import socket
from importlib import resources

import dash
import flask
from dash import ClientsideFunction, Dash, Input
from plotly.offline import get_plotlyjs, get_plotlyjs_version

from planner.views.dashboard.sidebar import MAX_UPLOAD_BYTES, MENU_IDS, page_layout
from planner.views.dashboard.state import LocalScenarios, State
from planner.views.dashboard.tasks import LANE_OF_ACTION, Reply, Tasks

PLOTLY_ROUTE = f"/plotly-{get_plotlyjs_version()}.js"
POLL_S = 0.4  # the longest that a request waits for a task, since a browser has only six connections for all its tabs


def make_app(offered: LocalScenarios, first: State, version: str) -> Dash:
    """`first` is the state that an address with no query shows."""
    static_folder = resources.files("planner.views.report") / "static"
    server = flask.Flask(__name__, static_folder=str(static_folder))
    # Against DNS rebinding: another site's page cannot reach this one by pointing its own name at this machine.
    server.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    server.config["MAX_CONTENT_LENGTH"] = MAX_UPLOAD_BYTES * 3 // 2  # uploads come in base 64
    app = Dash(
        __name__,
        server=server,  # type: ignore[arg-type]  # Dash documents a Flask app here, but its annotation leaves it out
        title="moe-planner",
        update_title=None,
        external_stylesheets=["/static/page.css"],
        external_scripts=[PLOTLY_ROUTE, "/static/page.js"],
    )
    app.layout = page_layout()
    app.clientside_callback(ClientsideFunction("planner", "chosen"), [Input(menu, "value") for menu in MENU_IDS])
    app.clientside_callback(
        ClientsideFunction("planner", "uploaded"), Input("upload", "contents"), dash.State("upload", "filename")
    )

    @server.get(PLOTLY_ROUTE)
    def plotly() -> flask.Response:
        return flask.Response(get_plotlyjs(), mimetype="text/javascript", headers={"Cache-Control": "max-age=86400"})

    tasks = Tasks(offered=offered, first=first, version=version)
    _add_task_routes(server, tasks)
    _add_download_route(server, tasks)
    return app


def _add_task_routes(server: flask.Flask, tasks: Tasks) -> None:
    """What assets/tasks.js talks to. A POST must be JSON, which another site's page cannot send here."""

    @server.post("/tasks/<ticket>/<action>")
    def submit(ticket: str, action: str) -> Reply:
        arguments = flask.request.get_json()
        if action == "stop":
            tasks.stop(ticket)
            return {}
        if action not in LANE_OF_ACTION or not isinstance(arguments, dict):
            flask.abort(400)
        tasks.submit(ticket, action, arguments)
        return tasks.reply(ticket, POLL_S)

    @server.get("/tasks/<ticket>")
    def poll(ticket: str) -> Reply:
        return tasks.reply(ticket, POLL_S)

    @server.delete("/tasks/<ticket>")
    def cancel(ticket: str) -> Reply:
        tasks.cancel(ticket)
        return {}


def _add_download_route(server: flask.Flask, tasks: Tasks) -> None:
    @server.get("/download/<what>")
    def download(what: str) -> flask.Response:
        ticket = secrets.token_hex()
        tasks.submit(ticket, "download", {"what": what, "query": flask.request.query_string.decode(errors="replace")})
        reply = tasks.reply(ticket, POLL_S)
        while "progress" in reply and not _client_has_gone():
            reply = tasks.reply(ticket, POLL_S)
        tasks.cancel(ticket)
        if "refused" in reply:
            return flask.Response(reply["refused"], 400, mimetype="text/plain")
        if "answer" not in reply:
            return flask.Response(reply.get("failed"), 503, mimetype="text/plain")
        file_name, text = reply["answer"]
        headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
        return flask.Response(text, mimetype="application/octet-stream", headers=headers)


def _client_has_gone() -> bool:
    connection = flask.request.environ.get("werkzeug.socket")
    try:
        has_news = connection and select.select([connection], [], [], 0)[0]
        return bool(connection and has_news and not connection.recv(1, socket.MSG_PEEK))
    except OSError:
        return True
