"""The Typer application: it registers the commands, in the order in which `--help` lists them."""

from typing import Annotated

import typer

from planner.cli.commands import (
    accuracy,
    catalog,
    dashboard,
    diagnose,
    export,
    importing,
    inference,
    plan,
    run,
    search,
    sensitivity,
    sweep,
)
from planner.cli.output import print_version

# Typer imports Pydantic to validate any value that is not a plain bool, and its built-in flags default to None.
# With these defaults, `planner COMMAND --help` does not wait for that import.
BUILT_IN_FLAG_DEFAULTS = {"help": False, "install_completion": False, "show_completion": False}

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"default_map": BUILT_IN_FLAG_DEFAULTS},
)


def _on_version(requested: bool) -> None:
    if requested:
        print_version()
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_on_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Plan the training of a large model: does it fit, how long is a step, and what holds it back?

    Start with: planner run composer-2.5
    """


app.command()(run.run)
app.command()(run.muon)
app.command()(run.mesh)
app.command("list")(catalog.list_shipped)
app.command()(catalog.show)
app.command()(catalog.init)
app.command()(catalog.schema)
app.command()(search.search)
app.command()(search.size)
app.command()(sweep.sweep)
app.command()(sweep.compare)
app.command()(sensitivity.sensitivity)
app.command()(plan.plan)
app.command()(inference.inference)
app.command()(export.export)
app.command("import")(importing.import_files)
app.command()(dashboard.dashboard)
app.command()(diagnose.diagnose)
app.command()(accuracy.validate)
app.command()(accuracy.calibrate)
