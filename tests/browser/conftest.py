"""Real Chromium, and a real `planner dashboard` on a free port of 127.0.0.1."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
TIMEOUT_MS = 120_000  # generous, since no test is about speed


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("PLANNER_CHROMIUM") or next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("PLANNER_NEED_BROWSER") else pytest.skip
        stop("no browser: install Chromium, or set PLANNER_CHROMIUM to its path")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        # An emulated GPU is slower than none.
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@contextmanager
def serving(*words, folder=None):
    """Run `planner dashboard` with these arguments, and give its address."""
    command = [sys.executable, "-m", "planner", "dashboard", "--port", "0", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, **pipes) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline() or server.stderr.read())[0]
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Traceback" not in server.stderr.read()


@pytest.fixture(scope="module")
def site(browser):
    with serving() as address:
        yield address


@pytest.fixture
def serve():
    return serving


@pytest.fixture(scope="module")
def context(browser):
    """One for all tests, so that Plotly is fetched and compiled once."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(TIMEOUT_MS)
    return context


@pytest.fixture
def page(context):
    """A test fails on any error in the console, any dialog, and any request that is not to the dashboard.

    One that breaks the connection on purpose sets `page.may_lose_requests`.
    """
    page, faults = context.new_page(), []
    local = ("http://127.0.0.1:", "file:", "data:", "blob:")
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: (faults.append("a dialog opened"), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
    yield page
    page.close()
    if hasattr(page, "may_lose_requests"):
        faults = [fault for fault in faults if not fault.startswith("Failed to load resource")]
    assert faults == []
