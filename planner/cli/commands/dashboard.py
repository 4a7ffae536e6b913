"""The `dashboard` command, which serves the live page."""

import gc
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

import typer

import planner
from planner.cli.options import SetOption, scenario_argument
from planner.files.errors import ScenarioError

if TYPE_CHECKING:
    from planner.views.dashboard.state import LocalScenarios, State


def dashboard(
    scenario: Annotated[str, scenario_argument()] = "composer-2.5",
    settings: SetOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")] = 8050,
) -> None:
    """Serve live what-ifs to a browser on this machine.

    Example: planner dashboard composer-2.5 --set training.tokens=1T
    """
    from planner.spec.loading.scenario import parse_settings, read_scenario

    overrides = parse_settings(settings or ())
    written = read_scenario(scenario, overrides).written

    # Dash is slow to import, so bad input is refused first.
    from planner.views.dashboard.app import make_app
    from planner.views.dashboard.server import HOST, listening

    first_state, offered = _first_page(scenario, overrides, written)
    app = make_app(offered, first_state, planner.__version__)
    with listening(app, port) as server, suppress(KeyboardInterrupt):
        # A timeline makes hundreds of thousands of objects, and each garbage collection would walk all of Dash again.
        gc.freeze()
        gc.set_threshold(100_000)
        print(f"The dashboard is at http://{HOST}:{server.port}/{first_state.query}\nCtrl-C stops it.", flush=True)
        server.serve_forever()


def _first_page(scenario: str, overrides: dict[str, Any], written: dict[str, Any]) -> tuple["State", "LocalScenarios"]:
    """The state that the page opens with, and the scenarios that its menu offers beside the shipped ones.

    The page reads no paths. If shipped names and overrides alone give the keys in `written`, they go into the address.
    Otherwise the scenario uses files, and the page gets it already read, as one more entry in its menu.
    """
    from planner.views.dashboard.state import State, is_shipped

    state = State(scenario).changed(overrides)
    with suppress(ScenarioError):
        if state.read({}).written == written:  # they differ if a file has the name of a shipped model
            return state, {}

    name = PurePath(scenario).name
    if is_shipped("scenario", name):
        name += " (changed)"
    return State(name), {name: written}
