"""The commands about one training step: `run`, `muon` and `mesh`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

import planner
from planner.cli.flags import ScenarioArguments, takes_scenario
from planner.cli.options import AsJson, Force, ScenarioName, SetOption, load
from planner.cli.output import answer, say
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.write import write_text

MUON_JSON_KEYS = ("scenario", "optimizer", "fits", "warnings")


@takes_scenario()
def run(
    arguments: ScenarioArguments,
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
    from planner.studies.step.advice import advice_on
    from planner.views.terminal.run import run_screen

    check_report(report, force)
    scenario = planner.load(arguments.source, arguments.overrides)
    if trace:
        _check_trace_name(trace, arguments.source)
    result = planner.simulate(scenario)
    if scenario.written["search"]:
        say("note: [search] is for `planner search` and `planner size`. This step has the scenario's own layout.")
    if str(scenario.written["layout"].get("vpp")) == "1" and scenario.layout.vpp > 1:
        say(f"note: layout.vpp = 1 is not used. {scenario.layout.schedule} always has vpp = {scenario.layout.vpp}.")
    if trace:
        _write_trace(trace, scenario)

    # Without --advice or --no-advice, the screen and the report have advice, and the JSON does not.
    print_advice = not as_json if advice is None else advice
    report_advice = report is not None and advice is not False
    suggestions = []
    if print_advice or report_advice:
        suggestions = advice_on(result)
    write_report(report, "run", result, suggestions)

    tree = result.to_dict()
    if print_advice:
        tree["advice"] = [suggestion.to_dict() for suggestion in suggestions]
    answer(as_json, tree, lambda: run_screen(result, suggestions if print_advice else None))


def _check_trace_name(trace: Path, source: object) -> None:
    """A trace replaces a file without `--force`, so refuse a name that is a scenario's, or looks like one."""
    is_the_scenario = isinstance(source, str) and os.path.realpath(source) == os.path.realpath(trace)
    if is_the_scenario or trace.suffix.lower() in (".toml", ".yaml", ".yml"):
        raise ScenarioError(f"--trace {trace}: that is a scenario's name. Try trace.json.")


def _write_trace(path: Path, scenario: "planner.Scenario") -> None:
    from planner.sim.timeline import timeline
    from planner.views.trace import chrome_trace

    trace = chrome_trace(timeline(scenario))
    write_text(path, json.dumps(trace, separators=(",", ":")))
    say(f"Wrote {path}; open it at ui.perfetto.dev.")


def muon(scenario: ScenarioName, settings: SetOption = None, as_json: AsJson = False) -> None:
    """Show the optimizer step in detail.

    Example: planner muon composer-2.5 --set layout.expert_shard=64
    """
    from planner.views.terminal.run import optimizer_screen

    result = planner.simulate(load(scenario, settings))
    tree = {key: value for key, value in result.to_dict().items() if key in MUON_JSON_KEYS}
    answer(as_json, tree, lambda: optimizer_screen(result))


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
    from planner.mesh.shared_vs_independent import both_ways
    from planner.views.terminal.mesh import mesh_screen

    degrees: dict[str, object] = {"cp": cp, "ep": ep, "tp": tp, "pp": pp, "etp": etp}
    meshes = both_ways(degrees, gpus)
    tree = {kind: one.to_dict() for kind, one in meshes.items()}
    answer(as_json, tree, lambda: mesh_screen(meshes))
