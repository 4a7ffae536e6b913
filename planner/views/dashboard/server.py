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
    """The socket is bound here, because Werkzeug answers a busy port by ending the process."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        bound = socket.create_server((HOST, port))
    except OSError as error:
        why = "another program is using it" if error.errno == errno.EADDRINUSE else "this user may not listen on it"
        raise refuse("--port", port, why, ["another port, or --port 0 for any free one"]) from None
    with bound, make_server(HOST, port, app.server, threaded=True, fd=bound.fileno()) as server:
        yield server
