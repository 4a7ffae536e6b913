"""Serving the app, to this machine only."""

import errno
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from dash import Dash
from werkzeug.serving import BaseWSGIServer, make_server

from planner.files.errors import refuse

HOST = "127.0.0.1"


@contextmanager
def listening(app: Dash, port: int) -> Iterator[BaseWSGIServer]:
    """A server that is bound to the port and not yet serving. Port 0 takes any free one."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with _bind(port) as bound, make_server(HOST, port, app.server, threaded=True, fd=bound.fileno()) as server:
        yield server


def _bind(port: int) -> socket.socket:
    """Werkzeug could bind the socket itself, but it answers a busy port by ending the process."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = "this user may not listen on it"
        if error.errno == errno.EADDRINUSE:
            reason = "another program is using it"
        raise refuse("--port", port, reason, ["another port, or --port 0 for any free one"]) from None
