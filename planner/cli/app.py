"""The commands."""

import json
import os
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

import planner
from planner.cli import completion
from planner.cli.commands import accuracy as measured
from planner.cli.commands import dashboard, export, inference, plan
from planner.cli.commands import search as capacity
from planner.cli.commands import sweep as what_ifs
from planner.cli.flags import Asked, takes_scenario
from planner.cli.options import AsJson, Force, ScenarioName, SetOption, load
from planner.cli.output import answer, next_step, say
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.write import check_writable, write_text
from planner.mesh.shared_vs_independent import both_ways
from planner.sim.timeline import timeline
from planner.spec.loading.catalog import FOLDERS
from planner.studies.step.advice import advice_on
from planner.views.terminal import catalog
from planner.views.terminal.mesh import mesh_screen
from planner.views.terminal.run import optimizer_screen, run_screen
from planner.views.trace import chrome_trace

ANY_NAME = completion.of(*FOLDERS, studies=True, files=False)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _version(asked: bool) -> None:
    if asked:
        print(f"planner {planner.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Plan the training of a large model: does it fit, how long is a step, and what holds it back?

    Start with: planner run composer-2.5
    """


def _is_file(source: object, path: Path) -> bool:
    return isinstance(source, str) and os.path.realpath(source) == os.path.realpath(path)


@app.command()
@takes_scenario()
def run(
    asked: Asked,
    as_json: AsJson = False,
    advice: Annotated[
        bool | None, typer.Option("--advice/--no-advice", help="Simulate changes that would help. Off with --json.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace, for ui.perfetto.dev.")
    ] = None,
    report: ReportFile = None,
    force: Force = False,
) -> None:
    """Simulate one training step.

    Example: planner run composer-2.5 --set training.tokens=1T
    """
    check_report(report, force)
    loaded = planner.load(*asked)
    if trace and (trace.suffix.lower() in (".toml", ".yaml", ".yml") or _is_file(asked.source, trace)):
        raise ScenarioError(f"--trace {trace}: that is a scenario's name. Try trace.json.")
    result = planner.simulate(loaded)
    if loaded.written["search"]:
        say("note: [search] is for `planner search` and `planner size`. This step has the scenario's own layout.")
    if trace:
        write_text(trace, json.dumps(chrome_trace(timeline(loaded)), separators=(",", ":")))
        say(f"Wrote {trace}; open it at ui.perfetto.dev.")
    advised = advice_on(result) if advice or (advice is None and not as_json) else None
    if report:
        write_report(report, "run", result, advice_on(result) if advice is None and as_json else advised or [])
    tree = result.to_dict() | ({} if advised is None else {"advice": [one.to_dict() for one in advised]})
    answer(as_json, tree, lambda: run_screen(result, advised))


@app.command()
def muon(scenario: ScenarioName, settings: SetOption = None, as_json: AsJson = False) -> None:
    """Show the optimizer step in detail.

    Example: planner muon composer-2.5 --set layout.expert_shard=64
    """
    result = planner.simulate(load(scenario, settings))
    tree = {
        key: value for key, value in result.to_dict().items() if key in ("scenario", "optimizer", "fits", "warnings")
    }
    answer(as_json, tree, lambda: optimizer_screen(result))


@app.command()
def mesh(
    cp: Annotated[int, typer.Option(help="Context-parallel degree.")] = 1,
    ep: Annotated[int, typer.Option(help="Expert-parallel degree.")] = 1,
    tp: Annotated[int, typer.Option(help="Tensor-parallel degree.")] = 1,
    pp: Annotated[int, typer.Option(help="Pipeline stages.")] = 1,
    etp: Annotated[int, typer.Option(help="Tensor-parallel degree of the experts.")] = 1,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="Draw this many GPUs, not the smallest mesh.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the smallest mesh and its rank groups.

    Example: planner mesh --cp 2 --ep 8
    """
    sides = both_ways({"cp": cp, "ep": ep, "tp": tp, "pp": pp, "etp": etp}, gpus)
    answer(as_json, {kind: side.to_dict() for kind, side in sides.items()}, lambda: mesh_screen(sides))


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """List what ships, by name.

    These are scenarios, models, systems, stacks and studies.

    Example: planner list
    """
    everything = catalog.listing()
    answer(as_json, everything, lambda: catalog.list_screen(everything))


@app.command()
def show(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A name from `planner list`.", autocompletion=ANY_NAME)],
    as_json: AsJson = False,
) -> None:
    """Print one shipped item with its sources.

    Example: planner show b300
    """
    found = catalog.item(name)
    if as_json:
        answer(as_json, found, str)
    else:
        print(catalog.item_toml(found), end="", flush=True)


@app.command()
def init(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="Where to write it; standard output if absent.")
    ] = None,
    force: Force = False,
) -> None:
    """Write a commented starter scenario.

    Example: planner init job.toml
    """
    text = resources.files("planner.cli").joinpath("starter.toml").read_text(encoding="utf-8")
    if file is None:
        print(text, end="", flush=True)
        return
    check_writable(file, ".toml", force)
    write_text(file, text)
    print(next_step(file))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a scenario, for editors.

    Example: planner schema
    """
    from planner.spec.schema import json_schema

    print(json.dumps(json_schema(), indent=2), flush=True)


app.command()(capacity.search)
app.command()(capacity.size)
app.command()(what_ifs.sweep)
app.command()(what_ifs.compare)
app.command()(plan.plan)
app.command()(inference.inference)
app.command()(export.export)
app.command()(dashboard.dashboard)
app.command()(measured.validate)
app.command()(measured.calibrate)
