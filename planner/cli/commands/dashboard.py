"""The live page. Dash is imported only when it runs."""

import gc
from contextlib import suppress
from pathlib import PurePath
from typing import Annotated

import typer

import planner
from planner.cli.options import SetOption, scenario_argument
from planner.spec.loading.scenario import parse_settings, read_scenario


def dashboard(
    scenario: Annotated[str, scenario_argument()] = "composer-2.5",
    settings: SetOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")] = 8050,
) -> None:
    """Serve live what-ifs to a browser on this machine.

    Example: planner dashboard composer-2.5 --set training.tokens=1T
    """
    overrides = parse_settings(settings or ())
    written = read_scenario(scenario, overrides).written
    from planner.views.dashboard.app import make_app
    from planner.views.dashboard.server import HOST, listening
    from planner.views.dashboard.state import State, is_shipped

    first, offered = State(scenario).changed(overrides), {}
    try:
        names_files = first.read({}).written != written  # a file may be called as a shipped model is
    except planner.ScenarioError:
        names_files = True
    if names_files:  # which the page knows only as this one scenario
        name = PurePath(scenario).name + " (changed)" * is_shipped("scenario", PurePath(scenario).name)
        first, offered = State(name), {name: written}
    with listening(make_app(offered, first, planner.__version__), port) as server, suppress(KeyboardInterrupt):
        # A timeline makes objects by the hundred thousand, and each collection would walk all of Dash again.
        gc.freeze()
        gc.set_threshold(100_000)
        print(f"The dashboard is at http://{HOST}:{server.port}/{first.query}\nCtrl-C stops it.", flush=True)
        server.serve_forever()
