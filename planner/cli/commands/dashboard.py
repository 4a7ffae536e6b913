"""The `dashboard` command, which serves the live page."""

import signal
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
    from planner.spec.loading.scenario import parse_settings

    first_state, offered = _first_page(scenario, parse_settings(settings or ()))

    # Dash is slow to import, so bad input is refused first.
    from planner.views.dashboard.app import make_app
    from planner.views.dashboard.server import HOST, listening
    from planner.views.dashboard.tasks import start_fork_server

    app = make_app(offered, first_state, planner.__version__)
    with listening(app, port) as server, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers' temporary folder is removed
        start_fork_server()
        print(f"The dashboard is at http://{HOST}:{server.port}/{first_state.query}\nCtrl-C stops it.", flush=True)
        server.serve_forever()


def _first_page(scenario: str, overrides: dict[str, Any]) -> tuple["State", "LocalScenarios"]:
    """The state that the page opens with, and the scenarios that its menu offers beside the shipped ones.

    The page reads no paths, so it gets a scenario that uses files already read, as one more entry in its menu. The
    overrides go into the address, unless they name files too.
    """
    from planner.spec.loading.scenario import read_keys, read_scenario
    from planner.spec.loading.serving import read_served
    from planner.views.dashboard.state import State, is_shipped

    written = read_keys(scenario, overrides)
    name = PurePath(scenario).name
    if is_shipped("scenario", name):
        name += " (changed)"
    ways: list[tuple[State, LocalScenarios]] = [
        (State(scenario).changed(overrides), {}),
        (State(name).changed(overrides), {name: dict(read_keys(scenario))}),
    ]
    first: tuple[State, LocalScenarios] = (State(name), {name: dict(written)})
    for state, offered in reversed(ways):
        with suppress(ScenarioError):
            if read_keys(*state.inputs(offered)) == written:  # they differ if a file has the name of a shipped model
                first = state, offered

    state, offered = first
    state = state.opened(offered)
    if state.view == "serving":
        read_served(scenario, overrides)
    else:
        read_scenario(scenario, overrides)
    return state, offered
